"""Reconciles a table's Delta history with what the `runs` table has recorded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bedwatch.storage.access import Commit, TableDetail

RUN_ID_PREFIX = "bedwatch-"
ERASURE_SUFFIX = "-erasure"
"""Ends the run id of `forget`. Its commits are visible at once, and make no stage stale."""
_MAINTENANCE_OPERATIONS = (
    "CREATE TABLE",
    "OPTIMIZE",
    "VACUUM",
    "REORG",
    "SET TBLPROPERTIES",
    "UNSET TBLPROPERTIES",
    "ADD COLUMN",
    "CHANGE COLUMN",
    "UPDATE FIELD METADATA",
    "UPDATE TABLE METADATA",
    "ADD CONSTRAINT",
    "DROP CONSTRAINT",
    "ADD FEATURE",
    "UPGRADE PROTOCOL",
    "COMPUTE STATS",
    "CLUSTER BY",
)
"""Prefixes of the operations that change no row."""


@dataclass(frozen=True)
class TableState:
    table_id: str
    version: int
    """The Delta version that readers open."""
    data_version: str | None = None
    """Changes when the rows do, and not on OPTIMIZE or VACUUM. None until a completed write."""
    untracked_change: str | None = None
    """The latest change by another writer or an interrupted run. A stage recomputes all stays when it differs."""


def get_run_id(commit: Commit) -> str | None:
    return commit.user_metadata if (commit.user_metadata or "").startswith(RUN_ID_PREFIX) else None


def is_data_change(commit: Commit) -> bool:
    if run_id := get_run_id(commit):
        return not run_id.endswith(ERASURE_SUFFIX)
    return not commit.operation.startswith(_MAINTENANCE_OPERATIONS)


def advance_state(state: TableState, detail: TableDetail, commits: Sequence[Commit]) -> TableState:
    """Return `state` after the table's later `commits`, none of which a run has recorded.

    Readers see other writers' commits, but stop before the first commit of an incomplete run.
    """
    by_version = {commit.version: commit for commit in commits}
    # A commit that has expired from the log may have changed anything.
    later = [
        by_version.get(version, Commit(version, "", None)) for version in range(state.version + 1, detail.version + 1)
    ]
    changes = list(filter(is_data_change, later))
    version = next((commit.version - 1 for commit in changes if get_run_id(commit)), detail.version)
    state = replace(state, version=version)
    for commit in changes:
        marker = f"{detail.table_id}:{commit.version}"
        state = replace(
            state, untracked_change=marker, data_version=marker if commit.version <= version else state.data_version
        )
    return state
