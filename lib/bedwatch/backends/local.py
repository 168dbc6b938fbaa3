"""The local backend: Arrow batches on this process's threads, and delta-rs. Shuffles spill, so memory is bounded."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
from deltalake import DeltaTable, write_deltalake

from bedwatch.backends.arrow_writer import is_plain_table, write_with_arrow
from bedwatch.backends.interface import PARTITION_ID, Kernel, MultiOutputKernel, split_by_partition
from bedwatch.backends.spill import Segment, SpillFile
from bedwatch.schemas import STAY_KEY, pad_table
from bedwatch.storage.access import DELETE_MARKER, build_key_condition
from bedwatch.storage.delta_rs import DeltaRsTables, get_commit_options, get_file_sizes, get_writer_properties
from bedwatch.storage.scans import count_file_rows, invert_filter, iter_file_batches, match_keys
from bedwatch.storage.tables import TableStore
from bedwatch.threads import limit_native_threads, map_in_threads

_MIN_PARTITION_BYTES, _BYTES_PER_BATCH, _MAX_ROWS_PER_BATCH = 1 << 20, 16 << 20, 500_000
_MAX_COMBINED_BYTES = 8 << 20
"""A replacement of fewer bytes is written by one task, so that increments do not multiply a table's files."""


@dataclass(frozen=True)
class LocalRows:
    partitions: Sequence[Callable[[], Iterator[pa.Table]]]
    schema: pa.Schema
    spilled_bytes: int | None = None
    """Set once the rows have been computed."""

    def iter_batches(self) -> Iterator[pa.Table]:
        for read_partition in self.partitions:
            yield from read_partition()


class LocalBackend:
    def __init__(self, store: TableStore, report_progress: Callable[[float], None] | None = None) -> None:
        self.store, self.tables, self.core_count = store, DeltaRsTables(store.output_directory), pa.cpu_count()
        self._report_progress = report_progress

    def read_table(self, name: str, columns: Sequence[str] | None = None, keys: pa.Table | None = None) -> LocalRows:
        dataset, where = self.store.open_dataset(name), None if keys is None else match_keys(keys)
        sizes = get_file_sizes(self.tables.open_table(name, self.store.get_version(name)))
        files = [(sizes.get(file.path.rpartition("/")[2], 0), file) for file in dataset.get_fragments(where)]
        groups: list[list[ds.Fragment]] = []
        group_bytes = _MIN_PARTITION_BYTES
        for size, file in sorted(files, key=lambda pair: (-pair[0], pair[1].path)):
            if group_bytes >= _MIN_PARTITION_BYTES:
                groups.append([])
                group_bytes = 0
            groups[-1].append(file)
            group_bytes += size
        schema = pa.schema(map(dataset.schema.field, columns)) if columns else dataset.schema
        read = partial(_read_files, dataset.schema, list(columns) if columns else None, where, keys is not None)
        return LocalRows([partial(read, group) for group in groups], schema)

    def create_dataset(self, rows: pa.Table) -> LocalRows:
        return LocalRows([[rows.slice(index, 1)].__iter__ for index in range(len(rows))], rows.schema)

    def concat_datasets(self, first: LocalRows, second: LocalRows) -> LocalRows:
        return LocalRows([*first.partitions, *second.partitions], first.schema)

    def map_batches(self, data: LocalRows, kernel: Kernel, schema: pa.Schema) -> LocalRows:
        return LocalRows([partial(lambda read: kernel(read()), read) for read in data.partitions], schema)

    def map_outputs(
        self, data: LocalRows, kernel: MultiOutputKernel, schemas: Mapping[str, pa.Schema], use_pandas: bool = False
    ) -> dict[str, LocalRows]:
        spill, tasks = self._spill_partitions(data, kernel)
        return {
            name: LocalRows(
                [partial(spill.iter_batches, segments[name]) for segments in tasks if name in segments],
                schema,
                sum(segment.size for segments in tasks for segment in segments.get(name, ())),
            )
            for name, schema in schemas.items()
        }

    def shuffle_rows(self, data: LocalRows, partition_count: int, order_by: Sequence[str] = ()) -> LocalRows:
        spill, tasks = self._spill_partitions(data, split_by_partition)
        partitions = [
            [segment for task in tasks for segment in task.get(index, ())] for index in range(partition_count)
        ]

        def read_partition(segments: list[Segment]) -> Iterator[pa.Table]:
            batches = spill.iter_batches(segments)
            return _sort_batches(batches, order_by) if order_by else batches

        return LocalRows([partial(read_partition, segments) for segments in partitions if segments], data.schema)

    def group_stays(self, data: LocalRows, partition_count: int, time_column: str) -> LocalRows:
        def assign_partitions(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
            for rows in batches:
                partition_ids = pl.DataFrame(rows.select(STAY_KEY)).hash_rows() % partition_count
                yield rows.append_column(PARTITION_ID, partition_ids.cast(pl.Int32).to_arrow())

        assigned = self.map_batches(data, assign_partitions, data.schema)
        return self.shuffle_rows(assigned, partition_count, [*STAY_KEY, time_column])

    def collect_rows(self, data: LocalRows) -> pa.Table:
        partitions = map_in_threads(lambda read: list(read()), data.partitions, self._report_progress)
        batches = (pad_table(rows, data.schema) for partition in partitions for rows in partition)
        return pa.concat_tables([data.schema.empty_table(), *batches])

    def write_table(self, name: str, data: LocalRows, schema: pa.Schema, keys: pa.Table | None, run_id: str) -> None:
        table, directory = self.tables.open_table(name), self.tables.get_table_path(name)
        if keys is None and is_plain_table(table):
            return write_with_arrow(self, table, directory, data, schema, run_id)
        if data.spilled_bytes is None:  # so that a kernel's error is not raised inside delta-rs
            data = self.map_outputs(data, lambda batches: ((name, rows) for rows in batches), {name: schema})[name]
        if keys is None:
            options: dict[str, Any] = get_commit_options(run_id) | {"partition_by": table.metadata().partition_columns}
            source = _stream_rows(data.iter_batches(), schema)
            return write_deltalake(table, source, mode="overwrite", schema_mode="overwrite", **options)
        if not is_plain_table(table):
            return _merge_rows(table, data, keys, run_id)
        dataset, where = self.tables.open_dataset(name, table.version()), match_keys(keys)
        files = list(dataset.get_fragments(where))
        match_counts = map_in_threads(lambda file: count_file_rows(file, dataset.schema, where), files)
        matches = [(file, count) for file, count in zip(files, match_counts, strict=True) if count]
        read_others = partial(_read_files, dataset.schema, None, invert_filter(where), False)
        others = [partial(read_others, [file]) for file, count in matches if count < file.metadata.num_rows]
        sizes = get_file_sizes(table)
        matched_bytes = sum(sizes.get(file.path.rpartition("/")[2], 0) for file, _ in matches)
        is_small = matched_bytes + (data.spilled_bytes or 0) <= _MAX_COMBINED_BYTES
        data = LocalRows([*others, *data.partitions], schema)
        data = LocalRows([data.iter_batches], schema) if is_small else data
        write_with_arrow(self, table, directory, data, schema, run_id, [file.path for file, _ in matches])

    def release_resources(self) -> None:
        """Spill files close when their rows are no longer referenced."""

    def _spill_partitions[K](
        self, data: LocalRows, kernel: Callable[[Iterator[pa.Table]], Iterator[tuple[K, pa.Table]]]
    ) -> tuple[SpillFile, list[dict[K, list[Segment]]]]:
        directory = self.store.scratch_directory
        spill = SpillFile(directory if isinstance(directory, Path) else None)

        def run_task(read: Callable[[], Iterator[pa.Table]]) -> dict[K, list[Segment]]:
            segments = defaultdict(list)
            for key, rows in kernel(read()):
                if len(rows):
                    segments[key].append(spill.append_rows(rows))
            return segments

        with limit_native_threads(1):  # each core has a task already
            return spill, map_in_threads(run_task, data.partitions, self._report_progress)


def _read_files(
    schema: pa.Schema,
    columns: list[str] | None,
    where: ds.Expression | None,
    is_selective: bool,
    files: list[ds.Fragment],
) -> Iterator[pa.Table]:
    for file in files:
        # The files of `entries` have only the columns of one kind of row.
        is_sparse = "kind" in schema.names and not file.path.count("/")
        file_columns = columns or (file.physical_schema.names if is_sparse else None)
        yield from map(
            pa.table, iter_file_batches(file, schema, file_columns, where, is_selective, _MAX_ROWS_PER_BATCH)
        )


def _sort_batches(batches: Iterable[pa.Table], order_by: Sequence[str]) -> Iterator[pa.Table]:
    rows = pa.concat_tables(batches).sort_by([(name, "ascending") for name in order_by])
    batch_size = max(1, len(rows) * _BYTES_PER_BATCH // max(rows.nbytes, 1))
    for start in range(0, len(rows), batch_size):
        yield rows.slice(start, batch_size)


def _stream_rows(batches: Iterable[pa.Table], schema: pa.Schema) -> pa.RecordBatchReader:
    schema = pa.schema(field.remove_metadata() for field in schema)
    padded = (batch for rows in batches for batch in pad_table(rows, schema).to_batches())
    return pa.RecordBatchReader.from_batches(schema, padded)


def _merge_rows(table: DeltaTable, data: LocalRows, keys: pa.Table, run_id: str) -> None:
    """The keys are rows of the source, and not part of a predicate, which the log would record.

    The MERGE of delta-rs holds its source and every unmatched file in memory, at 10 to 50 times their stored size.
    """
    markers = keys.append_column(DELETE_MARKER, pa.repeat(True, len(keys)))
    schema = pa.schema(table.schema().to_arrow()).append(markers.field(DELETE_MARKER))
    source = _stream_rows((rows for part in ([markers], data.iter_batches()) for rows in part), schema)
    condition = build_key_condition(keys.column_names, '"')
    options: dict[str, Any] = get_commit_options(run_id) | {"writer_properties": get_writer_properties(table)}
    merger = table.merge(source, condition, "source", "target", **options).when_matched_delete()
    merger.when_not_matched_insert_all(f"source.{DELETE_MARKER} IS NULL", except_cols=[DELETE_MARKER]).execute()
