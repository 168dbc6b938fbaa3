"""Plans an ingest: reading tasks over file splits, then packing tasks over partitions of the stays."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch import schemas
from bedwatch.fingerprints import compute_fingerprint
from bedwatch.ingest import account
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.external_scores import ScoreReader
from bedwatch.ingest.files import SIMULATED_MARKER, DataFile, FileSplit, compute_task_count, list_files
from bedwatch.ingest.levels import UNIT_STATISTICS
from bedwatch.ingest.mapped_files import MappedReader
from bedwatch.ingest.meds import MedsReader
from bedwatch.ingest.monitors.archive import Archive
from bedwatch.ingest.packing import STAY_TIMING, pack_tables
from bedwatch.ingest.physionet2012 import PhysioNet2012Reader
from bedwatch.ingest.physionet2019 import PhysioNet2019Reader
from bedwatch.ingest.reader import Reader
from bedwatch.package import __version__
from bedwatch.storage.paths import StoragePath
from bedwatch.study.mapping import MonitorSource
from bedwatch.study.settings import Study

OUTPUTS = {
    "stays": schemas.STAYS,
    "records": schemas.RECORDS,
    "outcomes": schemas.OUTCOMES,
    "episodes": schemas.EPISODES,
    "locations": schemas.LOCATIONS,
    "external_scores": schemas.EXTERNAL_SCORES,
    "rejects": schemas.REJECTS,
    "tallies": account.ROW_COUNTS,
    "levels": UNIT_STATISTICS,
    "clocks": STAY_TIMING,
}
_READERS: dict[str, Callable[..., Reader]] = {
    "tables": MappedReader,
    "meds": MedsReader,
    "physionet2012": PhysioNet2012Reader,
    "physionet2019": PhysioNet2019Reader,
}
_LARGE_FILE_BYTES = 200_000
ROWS_PER_TASK = 2_000_000
SOURCE_FILES = {
    "source": pl.String,
    "source_table": pl.String,
    "file": pl.String,
    "file_id": pl.Int64,
    "fingerprint": pl.String,
}

ReadingTask = tuple[Reader, str, list[tuple[int, FileSplit]]]
_SPLIT = pa.struct(
    [("file_index", pa.int64()), ("rows", pa.int64()), ("row_groups", pa.list_(pa.int32())), ("first_row", pa.int64())]
)


def hash_ingest_settings(study: Study) -> str:
    """Hash the settings that determine which tables the same files produce."""
    return compute_fingerprint(
        study.ingested_sources, study.variables, study.drug_classes, study.drug_routes, study.outcomes, study.limits
    )


class Extracts:
    def __init__(
        self, study: Study, data_directory: StoragePath | None, database_files: Sequence[DataFile] = ()
    ) -> None:
        """`database_files` are in a subdirectory for each source that is a database."""
        files = list_files(data_directory) if data_directory else []
        self._study = study
        self.file_names = {file.name for file in files}
        """The name of every file under `data_directory`, whether a table uses it or not."""

        def select_files(name: str) -> list[DataFile]:
            source = study.sources[name]
            if database_files and getattr(source, "jdbc", None):
                return [file for file in database_files if file.name.startswith(f"{name}/")]
            selected = (
                [f for f in files if PurePosixPath(f.name).is_relative_to(source.folder)] if source.folder else files
            )
            return [replace(file, encoding=source.encoding) for file in selected] if source.encoding else selected

        readers: dict[str, Reader] = {
            name: _READERS[source.format](source, study, [file for file in select_files(name) if not file.is_wfdb])
            for name, source in study.sources.items()
            if not isinstance(source, MonitorSource)
        }
        for name, score in study.external_scores.items():
            readers[score.get_source_name(name)] = ScoreReader(name, score, data_directory, files)
        claimed = set().union(*(reader.claimed_names for reader in readers.values()))
        self.archives = [
            Archive(name, source, study, [f for f in select_files(name) if f.name not in claimed and not f.is_delta])
            for name, source in study.sources.items()
            if isinstance(source, MonitorSource)
        ]
        readers |= {archive.name: archive for archive in self.archives}
        claimed = claimed.union(*(archive.claimed_names for archive in self.archives))
        self.unclaimed_files = [file.name for file in files if file.name not in claimed]
        self.simulated = any((parent / SIMULATED_MARKER).is_file() for parent in {file.path.parent for file in files})
        self.files = [item for reader in readers.values() for item in reader.tables.items()]
        self.patient_tables = {table for source in study.sources.values() for table in source.list_patient_tables()}
        """The tables whose rows can be assigned to a stay by patient and time."""
        self._unbounded_tables = [table for reader in readers.values() for table in reader.list_tables_beyond_stays()]
        tables = (item for source in study.sources.values() for item in getattr(source, "tables", {}).items())
        self._optional_json_tables = [name for name, table in tables if table.optional and table.paths]
        self.dictionary_files = [
            (name, table, file.name)
            for name, reader in readers.items()
            for table, group in reader.dictionary_files.items()
            for file in group
        ]
        """The source, table and name of each dictionary file."""

        self._tables: list[tuple[Reader, str, list[tuple[int, DataFile]]]] = []
        self._large_files: dict[int, str] = {}
        file_rows: list[tuple[str, str, str, int, str]] = []
        for name, reader in readers.items():
            for table, group in reader.tables.items():
                self._tables.append((reader, table, list(enumerate(group, len(file_rows)))))
                # One invalid file among thousands of per-patient files must not stop the ingest.
                min_size = min(_LARGE_FILE_BYTES, sum(file.size for file in group) / 200)
                for file in group:
                    file_id = account.compute_file_id(table, file.name)
                    fingerprint = compute_fingerprint(reader.get_fingerprint(table, file))
                    file_rows.append((name, table, file.name, file_id, fingerprint))
                    if file.size >= min_size and reader not in self.archives:
                        self._large_files[file_id] = file.name
        # Two sources can read one file as tables of one name, which are then removed and restaged together.
        joined_fingerprint = pl.col("fingerprint").str.join().over("file_id")
        self.source_files = pl.DataFrame(file_rows, SOURCE_FILES, orient="row").with_columns(joined_fingerprint)
        """The `file` column of staged rows is a row index into this table."""
        self.retained_files = self.source_files.clear()
        fingerprints = self.source_files["fingerprint"].to_list()
        self.fingerprint = compute_fingerprint(
            hash_ingest_settings(study), fingerprints, self.dictionary_files, study.missing_files, __version__
        )

    def add_retained_files(self, files: pl.DataFrame) -> None:
        """Append to `source_files` the missing `files` whose staged rows stay in the ledger."""
        self.retained_files = files.select(list(SOURCE_FILES))
        self.source_files = pl.concat([self.source_files, self.retained_files])

    def list_splits(self, file_ids: Container[int] | None = None) -> list[ReadingTask]:
        """Return the file splits of each table, restricted to `file_ids` unless that is None."""
        ids = self.source_files["file_id"].to_list()
        tables: list[ReadingTask] = []
        for reader, table, files in self._tables:
            selected = [(index, file) for index, file in files if file_ids is None or ids[index] in file_ids]
            splits = [(index, split) for index, file in selected for split in reader.list_splits(file)]
            tables.append((reader, table, splits))
        return tables

    @staticmethod
    def plan_tasks(tables: list[ReadingTask], core_count: int, rows_per_task: int = ROWS_PER_TASK) -> list[ReadingTask]:
        total_rows = sum(split.row_count for *_, splits in tables for _, split in splits)
        target_rows = total_rows / compute_task_count(total_rows, rows_per_task, core_count)
        tasks: list[ReadingTask] = []
        for reader, table, splits in tables:
            row_count = math.inf
            for index, split in splits:
                if row_count >= target_rows:
                    tasks.append((reader, table, []))
                    row_count = 0
                tasks[-1][2].append((index, split))
                row_count += split.row_count
        return sorted(tasks, key=lambda task: -sum(split.row_count for _, split in task[2]))

    def iter_files(self) -> Iterator[tuple[int, Reader, str, DataFile]]:
        """Yield each file's index in `source_files`, with its reader and table."""
        for reader, table, files in self._tables:
            yield from ((index, reader, table, file) for index, file in files)

    def decode_tasks(self, batches: Iterable[pa.Table]) -> Iterator[ReadingTask]:
        """Invert `encode_tasks`."""
        files = {index: (reader, table, file) for index, reader, table, file in self.iter_files()}
        for rows in (rows for batch in batches for rows in batch["splits"].to_pylist()):
            reader, table, _ = files[rows[0]["file_index"]]
            splits = []
            for row in rows:
                index, row_groups = row["file_index"], tuple(row["row_groups"])
                splits.append((index, FileSplit(files[index][2], row["rows"], row_groups, row["first_row"])))
            yield reader, table, splits

    def sum_row_counts(self, row_counts: ds.Dataset) -> pl.DataFrame:
        return account.sum_row_counts(row_counts, self._large_files)

    def find_errors(self, row_counts: pl.DataFrame, statistics: pl.DataFrame) -> Iterator[str]:
        """Yield an error for each sign that the extracts were misread. Both arguments are sums over all stays."""
        is_monitor = pl.col("source_table").is_in([archive.name for archive in self.archives])
        # An optional resource type can have only records that are of no use, such as locations without times.
        is_unused = pl.col("source_table").is_in(self._optional_json_tables) & (pl.col("fate") == "filtered")
        table_counts = row_counts.filter(~is_monitor, ~is_unused.fill_null(False))
        yield from account.find_row_errors(table_counts, self._study.limits, self._unbounded_tables)
        yield from account.find_unit_errors(statistics, self._study)
        yield from account.find_row_errors(row_counts.filter(is_monitor), self._study.limits)


def pack_partition(staged: StagedRows, study: Study, source_files: pl.DataFrame) -> dict[str, pa.Table]:
    """Convert one partition's `staged` rows to its rows of each of OUTPUTS."""
    return pack_tables(staged, study, source_files["source"]) | account.build_tables(staged, source_files)


def encode_tasks(tasks: Iterable[ReadingTask]) -> pa.Table:
    """Return a row for each task, with its file splits."""
    splits = [
        [(index, split.row_count, split.row_groups, split.first_row) for index, split in task[2]] for task in tasks
    ]
    return pa.table({"splits": pa.array(splits, pa.list_(_SPLIT))})
