"""A run's commits. Each carries the run's id, and the append to `runs` is the commit point of them all.

Nothing is undone after a failure: readers stay at the recorded versions, and the next run recomputes the tables.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa

from bedwatch.errors import BedwatchError, ConcurrentRunError
from bedwatch.schemas import FORMAT_VERSION, RUNS, STATE_TABLES
from bedwatch.storage.access import FORMAT_PROPERTY, Commit, TableDetail, build_table_properties, list_commits_since
from bedwatch.storage.runs import JSON_COLUMNS, Run
from bedwatch.storage.states import TableState, get_run_id, is_data_change
from bedwatch.storage.tables import TableStore

_MAX_ATTEMPTS = 4
_RUNS_PER_COMPACTION, _RUNS_FILE_BYTES = 40, 1 << 20


@dataclass(frozen=True)
class Transaction:
    store: TableStore
    """A snapshot. It moves to each version that this transaction writes."""
    run: Run

    def commit_table(self, name: str, schema: pa.Schema, write: Callable[[], None], is_changed: bool = True) -> None:
        """Create or widen the table, and call `write`, which must make one commit with the run's id.

        Unless `is_changed`, the data version stays the same, so that later stages remain current. `write` is retried
        if another tool commits first. Raises ConcurrentRunError if another run has written the table.
        """
        state, planned = self._prepare_table(name, schema)
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            detail, _ = self._list_new_commits(name, planned)
            try:
                write()
                break
            except Exception:
                _, commits = self._list_new_commits(name, detail)
                if attempt == _MAX_ATTEMPTS or not commits or any(map(get_run_id, commits)):
                    raise
        detail, commits = self._list_new_commits(name, planned)
        state = replace(state, version=detail.version)
        if is_changed:
            state = replace(state, data_version=self.run.run_id)
        if any(is_data_change(commit) and not get_run_id(commit) for commit in commits):
            marker = f"{detail.table_id}:{detail.version}"
            state = replace(state, data_version=marker, untracked_change=marker)
        self.store.set_state(name, state, detail)

    def write_rows(self, name: str, rows: pa.Table, replace_where: str | None = None) -> None:
        """Append a few `rows` from this process. `replace_where` is recorded in the log, so it must hold no id."""
        self.commit_table(
            name, rows.schema, lambda: self.store.access.write_rows(name, rows, self.run.run_id, replace_where)
        )

    def record_run(self) -> None:
        run, states = self.run, self.store.get_recordable_states()
        run.seconds = (datetime.now(UTC) - run.started_at).total_seconds()
        if last_run := self.store.read_last_run():
            # Runs are ordered by their start, and another host's clock may be ahead.
            run.started_at = max(run.started_at, last_run["started_at"] + timedelta(microseconds=1))
        run.table_versions = {
            name: state.version
            for name, state in sorted(states.items())
            if state.data_version and name not in STATE_TABLES
        }
        row = {name: json.dumps(value) if name in JSON_COLUMNS else value for name, value in vars(run).items()}
        row["table_states"] = json.dumps({name: asdict(state) for name, state in states.items()})
        self.write_rows("runs", pa.Table.from_pylist([row], RUNS))
        if self.store.get_version("runs") % _RUNS_PER_COMPACTION == 0:
            self.store.access.optimize_table("runs", _RUNS_FILE_BYTES)

    def _prepare_table(self, name: str, schema: pa.Schema) -> tuple[TableState, TableDetail]:
        """Return the state and the latest version on which this run was planned."""
        store, properties = self.store, build_table_properties(schema)
        state, detail = store.get_state(name), store.get_detail(name)
        if not (state and detail):
            if store.access.describe_table(name):
                raise ConcurrentRunError(store.output_directory)
            store.access.create_table(name, schema, properties)
            detail = store.access.describe_table(name)
            assert detail
            return TableState(detail.table_id, detail.version, None, store.get_untracked_change(name)), detail
        if FORMAT_PROPERTY not in detail.properties:
            raise BedwatchError(
                f"the table '{name}' of {store.output_directory} lacks the property {FORMAT_PROPERTY}, "
                "so bedwatch does not own it; rename it or, if it replaces bedwatch's table, set the property to "
                f"{FORMAT_VERSION}"
            )
        if missing_properties := {key: value for key, value in properties.items() if key not in detail.properties}:
            store.access.set_properties(name, missing_properties)
        existing_columns = store.access.get_schema(name).names
        if missing_columns := [column for column in schema if column.name not in existing_columns]:
            store.access.add_columns(name, pa.schema(missing_columns))
        return state, detail

    def _list_new_commits(self, name: str, since: TableDetail) -> tuple[TableDetail, list[Commit]]:
        """Return the latest version and the commits after `since`. Raises ConcurrentRunError for another run's."""
        commits = list_commits_since(self.store.access, name, since.version)
        if any(get_run_id(commit) not in (None, self.run.run_id) for commit in commits):
            raise ConcurrentRunError(self.store.output_directory)
        return replace(since, version=commits[0].version) if commits else since, commits
