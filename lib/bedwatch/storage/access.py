"""The operations on Delta tables that a driver needs. delta-rs and delta-spark each implement them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.schemas import FORMAT_VERSION
from bedwatch.storage.scans import NULL_KEY

FORMAT_PROPERTY = "bedwatch.formatVersion"
STATISTICS_COLUMNS = ("model", "kind")
"""The only columns whose minimum and maximum a Delta log holds, so that it holds no ids."""
DELETE_MARKER = "_is_delete_marker"
"""In the source of a MERGE: true for a row that names a key to delete, and null for a row to insert."""


@dataclass(frozen=True)
class TableDetail:
    table_id: str
    version: int
    properties: dict[str, str]


@dataclass(frozen=True)
class Commit:
    version: int
    operation: str
    user_metadata: str | None


class TableAccess(Protocol):
    def list_tables(self) -> list[str]:
        """Return the names of the analysts' tables, including any that users have added."""

    def describe_table(self, name: str) -> TableDetail | None:
        """Describe the latest version; None if the table does not exist."""

    def list_commits(self, name: str, limit: int) -> list[Commit]:
        """Return up to `limit` commits, the latest first."""

    def get_schema(self, name: str, version: int | None = None) -> pa.Schema: ...

    def get_size_bytes(self, name: str) -> int: ...

    def count_rows(self, name: str, version: int) -> int: ...

    def open_dataset(self, name: str, version: int, columns: Sequence[str] | None = None) -> ds.Dataset:
        """Return a dataset of Parquet files that has at least `columns`; by default all."""

    def create_table(self, name: str, schema: pa.Schema, properties: dict[str, str]) -> None: ...

    def add_columns(self, name: str, columns: pa.Schema) -> None: ...

    def set_properties(self, name: str, properties: dict[str, str]) -> None: ...

    def write_rows(self, name: str, rows: pa.Table, run_id: str, replace_where: str | None = None) -> None:
        """Append `rows`. The same commit deletes the rows that match the SQL predicate, which the log records."""

    def optimize_table(self, name: str, target_bytes: int) -> tuple[int, int]:
        """Run OPTIMIZE, and return the numbers of files removed and added."""

    def vacuum_table(self, name: str, retention_hours: int) -> int:
        """Run VACUUM, and return the number of files deleted."""


def list_commits_since(access: TableAccess, name: str, version: int) -> list[Commit]:
    """Return the commits after `version` that are still in the log, the latest first."""
    commits = access.list_commits(name, limit := 4)
    while len(commits) == limit and commits[-1].version > version + 1:
        commits = access.list_commits(name, limit := limit * 8)
    return [commit for commit in commits if commit.version > version]


def build_table_properties(schema: pa.Schema) -> dict[str, str]:
    """Return the properties of a table that bedwatch owns."""
    columns = ",".join(name for name in STATISTICS_COLUMNS if name in schema.names)
    statistics = {"delta.dataSkippingStatsColumns": columns} if columns else {"delta.dataSkippingNumIndexedCols": "0"}
    # Opening a table replays the commits since its checkpoint, and delta-rs writes one only every 100 by default.
    log = {"delta.enableExpiredLogCleanup": "false", "delta.checkpointInterval": "10"}
    return statistics | log | {FORMAT_PROPERTY: str(FORMAT_VERSION)}


def build_key_condition(key_columns: Sequence[str], quote: str) -> str:
    """Return the SQL condition on which a MERGE joins the delete markers of `source` to `target`. Null equals null.

    The other source rows get a null key. A filter after the join would pair each with every row of its stay first.
    """

    def format_key(side: str, name: str) -> str:
        return f"coalesce(CAST({side}.{quote}{name}{quote} AS STRING), '{NULL_KEY}')"

    return " AND ".join(
        f"{format_key('target', name)} = CASE WHEN source.{DELETE_MARKER} THEN {format_key('source', name)} END"
        for name in key_columns
    )
