"""Table access through delta-rs, for storage that this process reaches. It needs no JVM."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, Schema, WriterProperties, write_deltalake
from deltalake.exceptions import DeltaError, DeltaProtocolError
from pyarrow.fs import SubTreeFileSystem

from bedwatch.errors import BedwatchError
from bedwatch.schemas import DESCRIPTIONS, STATE_TABLES
from bedwatch.storage.access import Commit, TableDetail
from bedwatch.storage.locations import get_relative_path
from bedwatch.storage.paths import StoragePath, get_delta_options, get_filesystem, list_directory, remove_path

_RETAIN_LOG = PostCommitHookProperties(cleanup_expired_logs=False)
_ROW_GROUP_BYTES = 8 << 20


@dataclass(frozen=True)
class DeltaRsTables:
    root: StoragePath

    def get_table_path(self, name: str) -> StoragePath:
        return self.root / get_relative_path(name)

    def open_table(self, name: str, version: int | None = None) -> DeltaTable:
        path = self.get_table_path(name)
        try:
            return DeltaTable(str(path), version=version, storage_options=get_delta_options(path))
        except DeltaError:
            if version is None:
                raise
            raise BedwatchError(f"version {version} of the table '{name}' is no longer in its log") from None

    def list_tables(self) -> list[str]:
        return [
            name for name in list_directory(self.root / "tables") if name not in STATE_TABLES and self._has_log(name)
        ]

    def describe_table(self, name: str) -> TableDetail | None:
        if not self._has_log(name):
            return None
        table = self.open_table(name)
        return TableDetail(str(table.metadata().id), table.version(), table.metadata().configuration)

    def list_commits(self, name: str, limit: int) -> list[Commit]:
        history = self.open_table(name).history(limit)
        return [Commit(entry["version"], entry.get("operation", ""), entry.get("userMetadata")) for entry in history]

    def get_schema(self, name: str, version: int | None = None) -> pa.Schema:
        return pa.schema(self.open_table(name, version).schema().to_arrow())

    def get_size_bytes(self, name: str) -> int:
        return sum(get_file_sizes(self.open_table(name)).values())

    def count_rows(self, name: str, version: int) -> int:
        return self.open_dataset(name, version).count_rows()

    def open_dataset(self, name: str, version: int, columns: Sequence[str] | None = None) -> ds.Dataset:
        try:
            return self.open_table(name, version).to_pyarrow_dataset(filesystem=self._get_filesystem(name))
        except DeltaProtocolError:
            raise BedwatchError(
                f"the table '{name}' has deletion vectors or column mapping; drop that feature"
            ) from None

    def open_all_files(self, name: str, schema: pa.Schema) -> ds.Dataset:
        """Return a dataset of every data file in the table's directory, whichever version refers to it."""
        paths = list_directory(self.get_table_path(name), recursive=True)
        files = [path for path in paths if re.fullmatch(r"(?!_delta_log/).*\.parquet", path)]
        return ds.dataset(files, schema, filesystem=self._get_filesystem(name), exclude_invalid_files=True)

    def create_table(self, name: str, schema: pa.Schema, properties: dict[str, str]) -> None:
        path = self.get_table_path(name)
        DeltaTable.create(
            str(path),
            schema,
            description=DESCRIPTIONS.get(name),
            configuration=properties,
            storage_options=get_delta_options(path),
            raise_if_key_not_exists=False,
        )

    def add_columns(self, name: str, columns: pa.Schema) -> None:
        fields = Schema.from_arrow(columns).fields
        self.open_table(name).alter.add_columns(fields, post_commithook_properties=_RETAIN_LOG)

    def set_properties(self, name: str, properties: dict[str, str]) -> None:
        self.open_table(name).alter.set_table_properties(properties, raise_if_not_exists=False)

    def write_rows(self, name: str, rows: pa.Table, run_id: str, replace_where: str | None = None) -> None:
        rows = pa.table(rows.columns, rows.column_names)  # delta-rs refuses comments that differ from the table's
        options: dict[str, Any] = (
            {"mode": "overwrite", "predicate": replace_where} if replace_where else {"mode": "append"}
        )
        write_deltalake(self.open_table(name), rows, **options, **get_commit_options(run_id))

    def optimize_table(self, name: str, target_bytes: int) -> tuple[int, int]:
        table = self.open_table(name)
        writer = get_writer_properties(table, min(target_bytes // 8, _ROW_GROUP_BYTES))
        metrics = table.optimize.compact(
            target_size=target_bytes, writer_properties=writer, post_commithook_properties=_RETAIN_LOG
        )
        return metrics["numFilesRemoved"], metrics["numFilesAdded"]

    def vacuum_table(self, name: str, retention_hours: int) -> int:
        table, cutoff_ms = self.open_table(name), (time.time() - retention_hours * 3600) * 1000
        # A checkpoint drops tombstones after 7 days, so a longer retention must name the versions that it covers.
        recent = (
            takewhile(lambda entry: entry["timestamp"] > cutoff_ms, table.history()) if retention_hours > 168 else ()
        )
        versions = [entry["version"] for entry in recent]
        deleted_files = table.vacuum(
            retention_hours,
            dry_run=False,
            enforce_retention_duration=False,
            full=True,
            keep_versions=[max(min(versions) - 1, self._get_first_version(name)), *versions] if versions else None,
            post_commithook_properties=_RETAIN_LOG,
        )
        return len(deleted_files)

    def expire_log(self, name: str) -> None:
        """Write a checkpoint, and delete the log files before it.

        This is the protocol's metadata cleanup. The libraries' own leaves checksum files, which repeat the statistics.
        """
        table, log = self.open_table(name), self.get_table_path(name) / "_delta_log"
        table.create_checkpoint()
        for file in list_directory(log):
            if (version := re.match(r"\.?(\d{20})\.", file)) and int(version[1]) < table.version():
                remove_path(log / file)

    def _get_first_version(self, name: str) -> int:
        return int(
            next(file for file in list_directory(self.get_table_path(name) / "_delta_log") if file[0].isdigit())[:20]
        )

    def _has_log(self, name: str) -> bool:
        log = self.get_table_path(name) / "_delta_log"
        return (log / f"{0:020}.json").is_file() or any(file.endswith(".json") for file in list_directory(log))

    def _get_filesystem(self, name: str) -> SubTreeFileSystem:
        filesystem, directory = get_filesystem(self.get_table_path(name))
        return SubTreeFileSystem(directory, filesystem)


def get_commit_options(run_id: str) -> dict[str, Any]:
    """Return the options of a commit that carries `run_id`, and fails if the table has changed since it was opened."""
    return {
        "commit_properties": CommitProperties({"userMetadata": run_id}, max_commit_retries=0),
        "post_commithook_properties": _RETAIN_LOG,
    }


def get_file_sizes(table: DeltaTable) -> dict[str, int]:
    """Return the bytes of each data file, by its base name."""
    actions = pa.table(table.get_add_actions())
    names = (path.rpartition("/")[2] for path in actions["path"].to_pylist())
    return dict(zip(names, actions["size_bytes"].to_pylist(), strict=True))


def get_writer_properties(table: DeltaTable, row_group_bytes: int = _ROW_GROUP_BYTES) -> WriterProperties:
    """Size row groups by bytes, since one row can hold a whole stay or hours of monitor data."""
    row_bytes = sum(get_file_sizes(table).values()) // max(table.count(), 1)
    return WriterProperties(max_row_group_size=max(1, row_group_bytes // max(row_bytes, 16)), compression="SNAPPY")
