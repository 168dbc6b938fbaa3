"""Writes a plain Delta table's Parquet files with Arrow inside the tasks, and commits them with delta-rs.

Wide rows cost several times as much through the JVM or the writer of delta-rs, and each commit of delta-spark takes
about 2 s of planning. The commit is made against the version that was opened, so it fails if any other comes first.
"""

import json
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import DeltaTable
from deltalake.transaction import AddAction, RemoveAction

from bedwatch.backends.interface import Backend
from bedwatch.errors import BedwatchError
from bedwatch.storage.access import STATISTICS_COLUMNS
from bedwatch.storage.delta_rs import get_commit_options
from bedwatch.storage.paths import StoragePath, create_file, list_directory, remove_path

_ROW_GROUP_BYTES = 32 << 20
_ADD_FILES = pa.schema([("path", pa.string()), ("size", pa.int64()), ("statistics", pa.string())])


def is_plain_table(table: DeltaTable) -> bool:
    """Whether a write only adds and removes files: the table has no partitions, constraints or change feed."""
    return table.protocol().min_writer_version <= 2 and not table.metadata().partition_columns


def find_model_files(table: DeltaTable, models: Collection[str]) -> list[str] | None:
    """Return the files with the rows of `models`, or None if their statistics allow another model's rows in one."""
    paths = []
    for file in pa.table(table.get_add_actions(flatten=True)).to_pylist():
        low, high = file.get("min.model"), file.get("max.model")
        if low is None or high is None:
            return None
        if any(low <= model <= high for model in models):
            if low != high:
                return None
            paths.append(file["path"])
    return paths


def write_with_arrow[D](
    backend: Backend[D],
    table: DeltaTable,
    directory: StoragePath,
    data: D,
    schema: pa.Schema,
    run_id: str,
    replaced_files: Sequence[str] | None = None,
) -> None:
    """Commit `data` instead of `replaced_files`; by default, instead of all rows and with `schema`."""
    prefix = f"part-{uuid.uuid4().hex[:12]}"
    try:
        files = backend.collect_rows(backend.map_batches(data, partial(_write_files, directory, prefix), _ADD_FILES))
    except BaseException:
        with suppress(OSError):  # on a full disk, the next run needs the space
            for name in filter(lambda name: name.startswith(prefix), list_directory(directory)):
                remove_path(directory / name)
        raise
    now_ms = round(time.time() * 1000)
    actions: list[AddAction | RemoveAction] = [
        *(AddAction(file["path"], file["size"], {}, now_ms, True, file["statistics"]) for file in files.to_pylist()),
        *(RemoveAction(path, True, now_ms) for path in replaced_files or ()),
    ]
    if replaced_files is None:
        table.create_write_transaction(actions, "overwrite", schema, **get_commit_options(run_id))
    elif actions:
        table.create_write_transaction(actions, "append", table.schema(), **get_commit_options(run_id))


def _write_files(directory: StoragePath, prefix: str, batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Write a file for each set of columns among `batches`."""
    if isinstance(directory, Path) and not (directory / "_delta_log").is_dir():
        raise BedwatchError(
            f"a worker cannot see {directory}; on a cluster, --out must be storage that all nodes share"
        )
    files: dict[tuple[str, ...], _ParquetFile] = {}
    with ExitStack() as open_files:
        for rows in filter(len, batches):
            if (columns := tuple(rows.column_names)) not in files:
                path = directory / f"{prefix}-{uuid.uuid4().hex[:16]}.parquet"
                files[columns] = _ParquetFile(path, rows.schema, open_files)
            files[columns].add_rows(rows)
        added_files = [file.finish_file() for file in files.values()]
    yield pa.Table.from_pylist(added_files, _ADD_FILES)


class _ParquetFile:
    def __init__(self, path: StoragePath, schema: pa.Schema, open_files: ExitStack) -> None:
        self._name, self._schema, self._stream = path.name, schema, open_files.enter_context(create_file(path))
        self._writer = open_files.enter_context(pq.ParquetWriter(self._stream, schema, **_choose_encoding(schema)))
        self._pending: list[pa.Table] = []
        self._row_count, self._pending_bytes = 0, 0
        self._values: dict[str, set[str]] = {name: set() for name in STATISTICS_COLUMNS if name in schema.names}

    def add_rows(self, rows: pa.Table) -> None:
        for name, values in self._values.items():
            values.update(pc.unique(rows[name]).to_pylist())
        self._pending.append(rows if rows.schema == self._schema else rows.cast(self._schema))
        self._row_count += len(rows)
        self._pending_bytes += rows.get_total_buffer_size()
        if self._pending_bytes >= _ROW_GROUP_BYTES:
            self._flush_rows()

    def finish_file(self) -> dict[str, Any]:
        self._flush_rows()
        self._writer.close()
        statistics = {
            "numRecords": self._row_count,
            "minValues": {name: min(values) for name, values in self._values.items()},
            "maxValues": {name: max(values) for name, values in self._values.items()},
            "nullCount": dict.fromkeys(self._values, 0),
        }
        return {"path": self._name, "size": self._stream.tell(), "statistics": json.dumps(statistics)}

    def _flush_rows(self) -> None:
        if self._pending:
            self._writer.write_table(pa.concat_tables(self._pending))
        self._pending, self._pending_bytes = [], 0


def _choose_encoding(schema: pa.Schema) -> dict[str, Any]:
    """Dictionaries and statistics of floats or packed arrays would take most of the time, and gain little."""

    def iter_text_paths(path: str, data_type: pa.DataType) -> Iterator[str]:
        if pa.types.is_struct(data_type):
            for field in data_type:
                yield from iter_text_paths(f"{path}.{field.name}", field.type)
        elif pa.types.is_list(data_type):
            yield from iter_text_paths(f"{path}.list.element", data_type.value_type)
        elif data_type in (pa.string(), pa.large_string()):
            yield path

    return {
        "use_dictionary": [path for field in schema for path in iter_text_paths(field.name, field.type)],
        "write_statistics": [name for name in (*STATISTICS_COLUMNS, "period") if name in schema.names],
        "compression": "snappy",
        "write_batch_size": 16_384,
        "store_schema": False,
    }
