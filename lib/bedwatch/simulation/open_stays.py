"""Simulated stays that are still open: whole stays that span a reference time, without what follows it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

import numpy as np
import polars as pl

from bedwatch.errors import BedwatchError

_END_COLUMNS = ("discharged_at", "discharged_dt_tm", "stopped_at", "med_stopped_dt_tm", "med_discontinued_dt_tm")
_OUTCOME_COLUMNS = ("disposition", "discharge_disposition_id", "discharge_caresetting_id")
_ELAPSED_FRACTIONS = (0.05, 0.95)


@dataclass(frozen=True)
class OpenStays:
    count: int
    reference_seconds: int
    """Seconds since 1970."""

    @classmethod
    def from_arguments(cls, open_stay_count: int, open_at: datetime | None) -> Self:
        """`open_at` is by default the host's time, and in UTC if it has no zone."""
        if open_stay_count < 0:
            raise BedwatchError(f"`open_stay_count` is {open_stay_count}; expected 0 or more")
        time = open_at or datetime.now(UTC)
        return cls(open_stay_count, int((time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()))

    def draw_starts(self, length_hours: np.ndarray | float, rng: np.random.Generator) -> np.ndarray:
        """Return the start, in seconds since 1970, of each stay of `length_hours` that spans the reference time."""
        elapsed_minutes = rng.uniform(*_ELAPSED_FRACTIONS, np.shape(length_hours)) * length_hours * 60
        return self.reference_seconds - 60 * np.asarray(elapsed_minutes, np.int64)

    def truncate_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return `rows` as an export at the reference time has them: without later rows, ends and dispositions."""
        time = datetime.fromtimestamp(self.reference_seconds, UTC).replace(tzinfo=None)
        rows = rows.with_columns(
            *(pl.when(pl.col(name) <= time).then(name) for name in _END_COLUMNS if name in rows),
            *(pl.lit(None, rows.schema[name]).alias(name) for name in _OUTCOME_COLUMNS if name in rows),
        )
        is_later = [pl.col(name) > time for name, data_type in rows.schema.items() if data_type == pl.Datetime]
        return rows.filter(~pl.any_horizontal(pl.lit(False), *is_later).fill_null(False))
