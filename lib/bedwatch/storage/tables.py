"""`TableStore`: an output directory and its Delta tables, as the last completed stage left them."""

import copy
import json
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.errors import BedwatchError
from bedwatch.schemas import FORMAT_VERSION, TABLE_NAMES
from bedwatch.storage.access import FORMAT_PROPERTY, TableAccess, TableDetail, list_commits_since
from bedwatch.storage.delta_rs import DeltaRsTables
from bedwatch.storage.locations import TableLocation
from bedwatch.storage.migrations import label_journaled_commits, read_table_states
from bedwatch.storage.paths import StoragePath, is_url, parse_path, write_atomically
from bedwatch.storage.run_index import RunIndex, RunKey
from bedwatch.storage.spark_frames import quote_schema_name
from bedwatch.storage.states import TableState, advance_state

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_LOCATION_FILE = "store.json"


class TableStore:
    """Where a study's tables, models and report are stored.

    Args:
        output_directory: A path or URL for the models and the report and, by default, the tables. With `catalog`, it
            defaults to `_bedwatch` under the schema's location.
        catalog: `schema` or `catalog.schema`, to store the tables in Spark's catalogue.
        table_root: A URI that only the Spark cluster need reach, to store the tables there.
        spark: The session for `catalog` or `table_root`; by default the active one.

    The output directory records `catalog` and `table_root` at the first write, so later calls can omit them.

    Raises:
        BedwatchError: If the arguments contradict each other, or what the output directory has recorded.
    """

    def __init__(
        self,
        output_directory: str | StoragePath | None = None,
        *,
        catalog: str | None = None,
        table_root: str | None = None,
        spark: SparkSession | None = None,
    ) -> None:
        if catalog and table_root:
            raise BedwatchError("expected `catalog` or `table_root`, not both")
        if table_root and not is_url(table_root):
            raise BedwatchError(f"`table_root` is {table_root!r}; expected a URI such as hdfs://HOST/PATH")
        self.spark = spark
        self.output_directory = parse_path(output_directory or self._find_schema_directory(catalog)).resolve()
        self.location = self._resolve_location(TableLocation(catalog, table_root))
        self.scratch_directory: StoragePath | None = None
        """Set while this process holds the write lock."""
        self._temporary_directories: list[tempfile.TemporaryDirectory] = []  # shared with its snapshots
        self._is_snapshot = False
        self._details: dict[str, TableDetail | None] = {}
        self._states: dict[str, TableState | None] = {}
        self._datasets: dict[tuple[str, int], ds.Dataset] = {}
        self._run_indexes: dict[int, RunIndex] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TableStore) and str(self.output_directory) == str(other.output_directory)

    def __hash__(self) -> int:
        return hash(str(self.output_directory))

    def __repr__(self) -> str:
        return f"TableStore({str(self.output_directory)!r})"

    @property
    def needs_spark(self) -> bool:
        """Whether the tables are in a catalogue or at a `table_root`, where only Spark reads them."""
        return self.location != TableLocation(table_root=str(self.output_directory))

    @cached_property
    def access(self) -> TableAccess:
        if not self.needs_spark:
            return DeltaRsTables(self.output_directory)
        from bedwatch.storage.spark_tables import SparkTables

        return SparkTables(self._get_session(), self.location, self.get_scratch_directory)

    def load_snapshot(self, at: datetime | None = None, spark: SparkSession | None = None) -> Self:
        """Return a copy that reads each table at one version: that of the last stage completed, or by `at`."""
        snapshot = copy.copy(self)
        for name in ("access", "recorded_states"):
            vars(snapshot).pop(name, None)
        snapshot.spark, snapshot.scratch_directory, snapshot._is_snapshot = spark or self.spark, None, True
        snapshot._details, snapshot._states, snapshot._datasets, snapshot._run_indexes = {}, {}, {}, {}
        if at:
            snapshot._pin_versions(at if at.tzinfo else at.replace(tzinfo=UTC))
        return snapshot

    def get_snapshot(self) -> Self:
        """Return this store if it is a snapshot, and otherwise a new one."""
        return self if self._is_snapshot else self.load_snapshot()

    def list_tables(self) -> list[str]:
        """Return the names of the analysts' tables, including any that users have put under `tables/`."""
        store = self.get_snapshot()
        return [name for name in store.access.list_tables() if store.has_table(name)]

    def has_table(self, name: str) -> bool:
        return bool((state := self.get_state(name)) and state.data_version)

    def read_table(self, name: str, columns: list[str] | None = None, where: ds.Expression | None = None) -> pa.Table:
        """Read `columns`, by default all, of the rows that match `where`. Raises BedwatchError if there is no table."""
        return self.open_dataset(name, columns if where is None else None).to_table(columns=columns, filter=where)

    def open_dataset(self, name: str, columns: Sequence[str] | None = None) -> ds.Dataset:
        """Return the table as an Arrow dataset with at least `columns`; by default all."""
        store = self.get_snapshot()
        key = name, store.get_version(name)
        if store.needs_spark:
            return store.access.open_dataset(*key, columns)
        if key not in store._datasets:
            store._datasets[key] = store.access.open_dataset(*key)
        return store._datasets[key]

    def read_last_run(self, key: RunKey | None = None) -> dict[str, Any] | None:
        """Return the row of `runs` that started last, among those with `key` or else among all."""
        if not (store := self.get_snapshot()).has_table("runs"):
            return None
        if (version := store.get_version("runs")) not in store._run_indexes:
            store._run_indexes = {version: RunIndex(store.open_dataset("runs"))}
        return store._run_indexes[version].read_last_row(key)

    def get_schema(self, name: str) -> pa.Schema:
        return self.access.get_schema(name, self.get_version(name))

    def count_rows(self, name: str) -> int:
        return self.access.count_rows(name, self.get_version(name))

    def get_version(self, name: str) -> int:
        store = self.get_snapshot()
        if not ((state := store.get_state(name)) and state.data_version):
            raise BedwatchError(f"{self.output_directory} has no table '{name}' yet")
        if not (detail := store.get_detail(name)) or detail.table_id != state.table_id:
            raise BedwatchError(f"the table '{name}' has been dropped since, with its earlier versions")
        return state.version

    def get_data_version(self, name: str) -> str | None:
        return state.data_version if (state := self.get_state(name)) else None

    def get_untracked_change(self, name: str) -> str | None:
        if state := self.get_state(name):
            return state.untracked_change
        dropped = self.get_snapshot().recorded_states.get(name)
        return dropped.table_id if dropped else None

    def is_incomplete(self, name: str) -> bool:
        """Whether the table's latest version is from a run that has not completed."""
        store = self.get_snapshot()
        state, detail = store.get_state(name), store.get_detail(name)
        return bool(state and detail and state.version < detail.version)

    def is_owned(self, name: str) -> bool:
        """Whether bedwatch created the table. A user's copy of one has the format property too, but another name."""
        detail = self.get_detail(name) if name in TABLE_NAMES else None
        return bool(detail and FORMAT_PROPERTY in detail.properties)

    def list_owned_tables(self) -> list[str]:
        """Return the names of bedwatch's tables, including the ledger's and those of an incomplete run."""
        return list(filter(self.get_snapshot().is_owned, TABLE_NAMES))

    def require_tables(self) -> list[str]:
        if not (names := self.list_tables()):
            raise BedwatchError(f"{self.output_directory} has no tables; `bedwatch run` writes them")
        return names

    def get_detail(self, name: str) -> TableDetail | None:
        """Describe the table's latest version when this snapshot first opened it."""
        store = self.get_snapshot()
        if name not in store._details:
            detail = store.access.describe_table(name)
            if detail and (format_version := int(detail.properties.get(FORMAT_PROPERTY, 0))) > FORMAT_VERSION:
                raise BedwatchError(
                    f"table '{name}' has format {format_version}, from a later bedwatch; upgrade to open it"
                )
            store._details[name] = detail
        return store._details[name]

    def get_state(self, name: str) -> TableState | None:
        store = self.get_snapshot()
        if name not in store._states:
            store._states[name] = store._resolve_state(name)
        return store._states[name]

    def set_state(self, name: str, state: TableState, detail: TableDetail | None) -> None:
        """Make a snapshot read a version that its own transaction has written."""
        self._states[name], self._details[name] = state, detail

    def refresh_state(self, name: str) -> None:
        """Move a snapshot past the commits that have been made since it opened the table."""
        if name != "runs" and (state := self.get_state(name)):
            self.recorded_states[name] = state
            del self._states[name], self._details[name]
            self.get_state(name)

    def get_recordable_states(self) -> dict[str, TableState]:
        states = self.recorded_states | {name: state for name, state in self._states.items() if state}
        return {name: state for name, state in states.items() if name in TABLE_NAMES and name != "runs"}

    def save_location(self) -> None:
        if self.needs_spark:
            write_atomically(self.output_directory / _LOCATION_FILE, json.dumps(asdict(self.location)).encode())

    @cached_property
    def recorded_states(self) -> dict[str, TableState]:
        """The states in the latest row of `runs`."""
        return read_table_states(row, self.output_directory) if (row := self.read_last_run()) else {}

    def _resolve_state(self, name: str) -> TableState | None:
        if name != "runs":
            _ = self.recorded_states  # read first, so that it cannot be ahead of the table's detail
        if not (detail := self.get_detail(name)):
            return None
        if name == "runs" or not self.is_owned(name):
            return TableState(detail.table_id, detail.version, f"{detail.table_id}:{detail.version}")
        state = self.recorded_states.get(name)
        if not state or state.table_id != detail.table_id or state.version > detail.version:
            state = TableState(detail.table_id, -1, untracked_change=state.table_id if state else None)
        if state.version == detail.version:
            return state
        commits = list_commits_since(self.access, name, state.version)
        detail = self._details[name] = replace(detail, version=commits[0].version)
        return advance_state(state, detail, label_journaled_commits(commits, self.output_directory))

    def _pin_versions(self, at: datetime) -> None:
        columns = ["stage", "started_at", "seconds", "table_versions", "table_states", "counts"]
        runs = self.read_table("runs", [name for name in columns if name in self.get_schema("runs").names]).to_pylist()
        for run in runs:
            run["ended_at"] = run["started_at"] + timedelta(seconds=run["seconds"])
        if not (completed := [run for run in runs if run["ended_at"] <= at]):
            raise BedwatchError(f"no run in {self.output_directory} completed by {at.isoformat()}")
        erasures = [
            run["ended_at"]
            for run in runs
            if run["stage"] == "forget" and json.loads(run["counts"]).get("is_history_dropped")
        ]
        if erasures and at < max(erasures):
            raise BedwatchError(
                f"`forget` dropped the versions from before {max(erasures).isoformat()}; the table `issued_scores` "
                "has each score of an open stay as it was first issued"
            )
        states = read_table_states(max(completed, key=lambda run: run["started_at"]), self.output_directory)
        self._states |= {name: states.get(name) for name in TABLE_NAMES if name != "runs"}

    def _get_session(self) -> SparkSession:
        from pyspark.sql import SparkSession

        if not (spark := self.spark or SparkSession.getActiveSession()):
            raise BedwatchError("tables in a catalogue or at a `table_root` need a Spark session; pass `spark`")
        return spark

    def get_scratch_directory(self) -> StoragePath:
        if self.scratch_directory:
            return self.scratch_directory
        if not self._temporary_directories:
            self._temporary_directories.append(tempfile.TemporaryDirectory(prefix="bedwatch-"))
        return Path(self._temporary_directories[0].name)

    def _find_schema_directory(self, catalog: str | None) -> str:
        if not catalog:
            raise BedwatchError("expected `output_directory` or `catalog`")
        (spark := self._get_session()).sql(f"CREATE SCHEMA IF NOT EXISTS {quote_schema_name(catalog)}")
        details = {row[0]: row[1] for row in spark.sql(f"DESCRIBE SCHEMA {quote_schema_name(catalog)}").collect()}
        if not details.get("Location"):
            raise BedwatchError(f"the schema {catalog} has no location for the models; pass `output_directory`")
        return f"{details['Location']}/_bedwatch"

    def _resolve_location(self, requested: TableLocation) -> TableLocation:
        default, file = TableLocation(table_root=str(self.output_directory)), self.output_directory / _LOCATION_FILE
        if file.is_file():
            recorded = TableLocation(**json.loads(file.read_bytes()))
        elif requested == TableLocation() or (self.output_directory / "tables" / "runs").is_dir():
            recorded = default
        else:
            return requested
        if requested not in (TableLocation(), recorded):
            raise BedwatchError(
                f"the tables of {self.output_directory} are in {recorded.catalog or recorded.table_root}, not in "
                f"{requested.catalog or requested.table_root}; choose another output directory"
            )
        return recorded


def as_store(store_or_path: TableStore | StoragePath | str) -> TableStore:
    return store_or_path if isinstance(store_or_path, TableStore) else TableStore(store_or_path)


def require_columns(table: str, existing_columns: Iterable[str], required_columns: Iterable[str]) -> None:
    if missing_columns := sorted(set(required_columns) - set(existing_columns)):
        raise BedwatchError(
            f"{table} has no column {missing_columns[0]}; if an earlier release built it, run `bedwatch featurize`"
        )
