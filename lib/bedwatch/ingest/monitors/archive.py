"""A source of monitor recordings: its files, and the stays that they belong to."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.fingerprints import compute_fingerprint
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.files import DataFile, FileSplit, MissingFileError, split_file
from bedwatch.ingest.monitors.recordings import read_first_timestamp, read_stay_keys, read_time_range
from bedwatch.ingest.monitors.wfdb_records import list_record_parts
from bedwatch.ingest.reader import Reader
from bedwatch.ingest.times import from_epoch_seconds
from bedwatch.study.mapping import MonitorSource
from bedwatch.study.settings import Study

_KEY_SCHEMA = {"file": pl.UInt32, "hospital_id": pl.String, "stay_id": pl.String}
_STAY_SCHEMA = _KEY_SCHEMA | {"start_ms": pl.Int64, "end_ms": pl.Int64}
_REFERENCE_SCHEMA = _KEY_SCHEMA | {"detail": pl.String}


class Archive(Reader):
    """Reads which stays each recording refers to. The samples are read later, once the stays are resolved."""

    def __init__(self, name: str, source: MonitorSource, study: Study, files: Sequence[DataFile]) -> None:
        self.name, self.source, self.variables, self.limits = name, source, study.variables, study.limits
        files_by_name = {file.name: file for file in files}
        self._record_parts = {
            file.name: [
                files_by_name[path]
                for part in list_record_parts(file.path)
                if (path := posixpath.join(posixpath.dirname(file.name), part)) in files_by_name and path != file.name
            ]
            for file in files
            if file.is_wfdb and file.name.casefold().endswith(".hea")
        }
        """The signal files and segments of each WFDB header. A segment is not a separate recording."""
        part_names = {part.name for parts in self._record_parts.values() for part in parts}
        record_names = {header[:-4] for header in self._record_parts}
        matching_files = [file for file in files if re.search(source.files, file.name, re.IGNORECASE)]
        self.recordings = [
            file
            for file in matching_files
            if file.name not in part_names
            # Any other file named after a record contains its annotations.
            and (file.is_wfdb or file.is_readable or posixpath.splitext(file.name)[0] not in record_names)
        ]
        if not self.recordings:
            raise BedwatchError(f"no recording in the data directory matches sources.{name}.files: {source.files}")
        self.claimed_names = part_names | {file.name for file in matching_files}
        self.tables = {name: self.recordings}
        self._file_counts = Counter(map(self.parse_ids, self.recordings if source.own_stays else ()))

    def get_fingerprint(self, table: str, file: DataFile) -> str:
        is_one_of_several = self._file_counts[self.parse_ids(file)] > 1
        return (
            "".join(part.change_token for part in (file, *self._record_parts.get(file.name, ())))
            + "+" * is_one_of_several
        )

    def list_splits(self, table: str, file: DataFile) -> Iterable[FileSplit]:
        return [FileSplit(file, 1)]

    def list_sample_splits(self, file: DataFile) -> list[FileSplit]:
        try:
            splits = list(split_file(file))
        except MissingFileError:
            raise
        except BedwatchError:
            return [FileSplit(file, 1)]  # `read_fragments` will reject it
        if len(splits) > 1 and self.source.own_stays:  # times count from the first row, so one task reads it all
            groups = tuple(group for split in splits for group in split.row_groups)
            return [FileSplit(file, sum(split.row_count for split in splits), groups)]
        return splits

    def parse_ids(self, file: DataFile) -> tuple[str | None, str | None]:
        """Return the hospital and stay ids that `stay_in_name` matches in the path of `file`."""
        match = re.search(self.source.stay_in_name, file.name)
        return (match.groupdict().get("hospital"), match["stay"]) if match else (None, None)

    def read(self, table: str, splits: Sequence[tuple[int, FileSplit]]) -> Iterator[StagedRows]:
        stay_rows = [
            (file, *self.parse_ids(split.file), *self._read_stay_limits(split.file))
            for file, split in splits
            if split.file.is_readable or split.file.name in self._record_parts
        ]
        stays = pl.DataFrame(stay_rows, _STAY_SCHEMA, orient="row")
        staged = StagedRows()
        references = [
            (file, *key, compute_fingerprint(self.get_fingerprint(table, split.file)))
            for file, split in splits
            for key in self._list_stay_keys(split.file)
        ]
        staged.add_rows("recordings", pl.DataFrame(references, _REFERENCE_SCHEMA, orient="row").with_columns(rows=0))
        staged.add_rows(
            "stays",
            stays.filter(pl.col("stay_id").is_not_null() & self.source.own_stays).with_columns(
                pl.col("hospital_id").fill_null("unknown"),
                rows=0,
                patient_id="stay_id",
                zone=pl.lit("UTC"),
                has_calendar=False,
                start=from_epoch_seconds(pl.col("start_ms") / 1000),
                end=from_epoch_seconds(pl.col("end_ms") / 1000),
            ),
        )
        yield staged

    def _read_stay_limits(self, file: DataFile) -> tuple[int | None, int | None]:
        """Return the start and end of `file` in milliseconds, each only if its stay's depends on it."""
        # `read_fragments` will reject a file that raises BedwatchError. One without rows has no split.
        with suppress(BedwatchError, IndexError):
            if self.source.whole_stays:
                return read_time_range(self.list_sample_splits(file)[0], self.source) or (None, None)
            if self._file_counts[self.parse_ids(file)] > 1:  # the stay starts with its earliest file
                return read_first_timestamp(self.list_sample_splits(file)[0], self.source), None
        return None, None

    def _list_stay_keys(self, file: DataFile) -> Iterable[tuple[str | None, str | None]]:
        """Return the hospital and stay ids in `file`: at least one pair, (None, None) if it has no ids."""
        path_ids = self.parse_ids(file)
        if file.is_wfdb or self.source.own_stays:
            return [path_ids]
        try:
            keys = {key for split in self.list_sample_splits(file) for key in read_stay_keys(split, self.source)}
        except MissingFileError:
            raise
        except BedwatchError:
            return [(None, None)]  # `read_fragments` will reject it
        return {(hospital or path_ids[0], stay) for hospital, stay in keys} or [path_ids]
