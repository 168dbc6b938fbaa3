"""Delta tables among the extracts, read whole or by the row groups of their data files."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import pyarrow as pa
import pyarrow.dataset as ds
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError
from pyarrow.fs import SubTreeFileSystem

from bedwatch.errors import BedwatchError
from bedwatch.ingest.files import BATCH_ROWS, DataFile, FileSplit, split_file, split_row_groups
from bedwatch.storage.paths import get_delta_options, get_filesystem
from bedwatch.threads import map_in_threads

MAX_UNSPLIT_BYTES = 8 << 20
_ABSOLUTE_PATH = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*:)?/")
_READ_OPTIONS = ds.ParquetReadOptions(coerce_int96_timestamp_unit="us")
"""Spark's timestamps can exceed the range of nanoseconds, as 9999-12-31 does."""


def open_delta_table(file: DataFile, version: int | None = None) -> DeltaTable:
    try:
        return DeltaTable(str(file.path), version, storage_options=get_delta_options(file.path))
    except DeltaError:
        raise BedwatchError(f"{file.name} is not a readable Delta table") from None


def split_delta_table(file: DataFile) -> list[FileSplit]:
    """Return splits of the table's current version, with rows numbered in the order of its data files' paths."""
    if file.size <= MAX_UNSPLIT_BYTES or not _has_plain_files(table := open_delta_table(file)):
        return list(split_file(file))
    _, fragments = _list_fragments(file, version := table.version())
    splits, first_row = list[FileSplit](), 1
    for index, footer in enumerate(map_in_threads(lambda fragment: fragment.metadata, fragments)):
        splits += (replace(split, delta_file=(version, index)) for split in split_row_groups(file, footer, first_row))
        first_row += footer.num_rows
    return splits


def iter_delta_batches(split: FileSplit, columns: list[str]) -> Iterator[pa.RecordBatch]:
    if not split.delta_file:
        return iter(pa.RecordBatchReader.from_stream(open_delta_table(split.file).scan(columns)))
    version, index = split.delta_file
    schema, fragments = _list_fragments(split.file, version)
    row_groups = fragments[index].subset(row_group_ids=list(split.row_groups))
    return row_groups.to_batches(schema, columns, batch_size=BATCH_ROWS, batch_readahead=0, use_threads=False)


def _has_plain_files(table: DeltaTable) -> bool:
    """Whether the data files hold the table's rows as they are, and lie in its directory, unlike a shallow clone's."""
    protocol = table.protocol()
    if protocol.min_reader_version == 2 or not set(protocol.reader_features or ()) <= {"timestampNtz"}:
        return False  # column mapping or deletion vectors
    paths = pa.table(table.get_add_actions())["path"].to_pylist()
    return not any(map(_ABSOLUTE_PATH.match, paths))


@lru_cache(maxsize=4)
def _list_fragments(file: DataFile, version: int) -> tuple[pa.Schema, list[ds.ParquetFileFragment]]:
    """Return the table's schema and its data files in order of path. Each has its partition's values."""
    filesystem, directory = get_filesystem(file.path)
    dataset = open_delta_table(file, version).to_pyarrow_dataset(
        filesystem=SubTreeFileSystem(directory, filesystem), parquet_read_options=_READ_OPTIONS
    )
    return dataset.schema, sorted(dataset.get_fragments(), key=lambda fragment: fragment.path)
