"""The `runs` table: what each stage did, and from which inputs."""

import json
import re
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import pyarrow.dataset as ds

from bedwatch.package import __version__
from bedwatch.storage.run_index import match_runs
from bedwatch.storage.scans import read_matching_rows
from bedwatch.storage.states import RUN_ID_PREFIX
from bedwatch.storage.tables import TableStore

JSON_COLUMNS = ("counts", "study", "table_versions")


@dataclass
class Run:
    """A row of `runs`. Its fields are the table's documented columns."""

    stage: str
    subject: str = ""
    signature: str = ""
    counts: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    study: dict[str, Any] = field(default_factory=dict)
    table_versions: dict[str, int] = field(default_factory=dict)
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    seconds: float = 0.0
    bedwatch_version: str = __version__
    run_id: str = field(default_factory=lambda: RUN_ID_PREFIX + uuid.uuid4().hex[:16])


def list_scored_models(store: TableStore) -> list[str]:
    names = set(store.read_table("runs", ["subject"], ds.field("stage") == "score")["subject"].to_pylist())
    return sorted(name for name in names if re.fullmatch(r"[a-z][a-z0-9_]*", name))


def list_runs(store: TableStore, stage: str, subject: str = "") -> list[Run]:
    """Return the runs of `stage` for `subject`, the latest first."""
    if not store.has_table("runs"):
        return []
    rows = read_matching_rows(store.open_dataset("runs"), None, match_runs(stage, subject))
    return list(map(_parse_run, rows.sort_by([("started_at", "descending")]).to_pylist()))


def get_last_run(store: TableStore, stage: str, subject: str = "") -> Run | None:
    return _parse_run(row) if (row := store.read_last_run((stage, subject))) else None


def _parse_run(row: dict[str, Any]) -> Run:
    columns = (name for name in row if name in Run.__annotations__)
    return Run(**{name: json.loads(row[name]) if name in JSON_COLUMNS else row[name] for name in columns})
