"""The current time for the stays that have calendar timestamps."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    from bedwatch.study.settings import Limits


@dataclass(frozen=True)
class ReferenceTime:
    now: datetime | None = None
    is_set: bool = False
    """If the user set `now`, no later row is scored. Host time only adds periods, as shifted dates can exceed it."""

    def to_seconds(self, rows: pa.RecordBatch | pa.Table) -> np.ndarray:
        """Return the seconds from each row's `started_at` to `now`; NaN if either is missing."""
        if self.now is None:
            return np.full(len(rows), np.nan)
        started = rows["started_at"].cast(pa.int64()).to_numpy(zero_copy_only=False)
        return np.floor(self.now.timestamp() - started / 1e6)

    def get_end_seconds(self, rows: pa.RecordBatch) -> np.ndarray:
        """Return each row's last scorable second: the stay's end, or a user-set `now` if that is earlier."""
        length = np.round(rows["length_hours"].fill_null(np.inf).to_numpy() * 3600)
        return np.fmin(length, self.to_seconds(rows)) if self.is_set else length

    def drop_future_rows(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        if not self.is_set:
            return rows
        return rows.filter(~(np.round(rows["hours"].to_numpy() * 3600) > self.to_seconds(rows)))

    def get_reference_seconds(
        self, records: pa.RecordBatch, last_data: np.ndarray, period: int, max_gap: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each stay's reference second, the second that its periods must reach, and whether it is open then.

        An open stay's reference is a user-set `now`; otherwise the later of `last_data` and the end of the last whole
        `period` by host time. A stay without data for over `max_gap` seconds of host time stops at `last_data`.
        """
        length, now = np.round(records["length_hours"].to_numpy(zero_copy_only=False) * 3600), self.to_seconds(records)
        if self.is_set:
            reference = np.fmin(length, now.clip(0))
        else:
            period_end = now // period * period
            open_until = np.fmax(last_data, np.where(period_end > last_data + max_gap, 0, period_end))
            reference = np.where(np.isnan(length), open_until, length)
        reference = np.where(np.isnan(reference), last_data, reference)
        return reference, np.fmin(reference, last_data + max_gap), reference != length

    def find_stale_stays(self, prior: ReferenceTime, stays: pa.Table, period: int | None, limits: Limits) -> pa.Table:
        """Return the `stays` whose features can have changed since `prior`. Host time affects only periods."""
        started, ended = pc.field("started_at"), pc.field("ended_at")
        if self == prior or not (self.now and prior.now):
            return stays.slice(0, 0)
        if times := [time.now for time in (self, prior) if time.is_set and time.now]:
            stays = stays.filter(started.is_valid() & (ended.is_null() | (ended > min(times))))
            return stays.filter(started <= max(times)) if len(times) == 2 else stays
        if period is None:
            return stays.slice(0, 0)
        oldest = prior.now - timedelta(days=limits.longest_stay_days + 2 * limits.longest_silence_days)
        stays = stays.filter(ended.is_null() & (started >= oldest) & (started <= max(self.now, prior.now)))
        return stays.filter(self.to_seconds(stays) // period != prior.to_seconds(stays) // period)


NO_REFERENCE_TIME = ReferenceTime()
