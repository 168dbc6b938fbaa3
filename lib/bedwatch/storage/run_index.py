"""Finds the latest rows of one version of `runs` with a single scan of its files."""

from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.storage.scans import iter_file_batches

type RunKey = tuple[str, str]
"""A run's `stage` and `subject`."""


def match_runs(stage: str, subject: str) -> ds.Expression:
    return (ds.field("stage") == stage) & (ds.field("subject") == subject)


class RunIndex:
    def __init__(self, runs: ds.Dataset) -> None:
        self._schema, self._files = runs.schema, {file.path: file for file in runs.get_fragments()}
        columns = runs.to_table(["stage", "subject", "started_at", "__filename"]).sort_by("started_at").to_pydict()
        self._locations: dict[RunKey, tuple[datetime, str]] = {
            (stage, subject): (started_at, path)
            for stage, subject, started_at, path in zip(*columns.values(), strict=True)
        }
        self._rows: dict[RunKey, pa.Table] = {}

    def read_last_row(self, key: RunKey | None = None) -> dict[str, Any] | None:
        """Return the row that started last, among those with `key` or else among all; None if there is none."""
        key = key or max(self._locations, key=self._locations.__getitem__, default=None)
        if key not in self._locations:
            return None
        if key not in self._rows:
            started_at, path = self._locations[key]
            # A Delta log's statistics round times down.
            where = match_runs(*key) & (ds.field("started_at") >= started_at - timedelta(seconds=1))
            batches = iter_file_batches(self._files[path], self._schema, where=where, is_selective=True)
            self._rows[key] = pa.Table.from_batches(batches).sort_by([("started_at", "descending")]).slice(0, 1)
        return self._rows[key].to_pylist()[0]
