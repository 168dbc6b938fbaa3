"""Outcome labels. They are joined to features only here, for training and evaluation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from bedwatch.schemas import DEATH, EPISODES, HOURS_PER_YEAR, STAY_KEY
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Split, Study
from bedwatch.study.splits import select_training_stays
from bedwatch.study.targets import Target

_NEVER = 2**31 - 1
"""A second later than any stay's end."""


@dataclass(frozen=True)
class Labels:
    target: Target
    stays: pl.DataFrame
    """The stays whose outcome is recorded, sorted by STAY_KEY. The column `stay` is the row index."""
    onsets: pl.DataFrame
    """The target's `outcome`s in those stays, in order of `stay` and `hours`."""
    episodes: pl.DataFrame
    from_age_hours: float = 0
    present: tuple[str, ...] = ()
    """The outcomes whose episodes count as cases."""

    @classmethod
    def read(cls, store: TableStore, study: Study, target: Target, training_only: bool = False) -> Self:
        return cls.from_tables(*read_label_tables(store), study, target, training_only)

    @classmethod
    def from_tables(
        cls,
        stays: pa.Table,
        outcomes: pa.Table,
        episodes: pa.Table,
        study: Study,
        target: Target,
        training_only: bool = False,
        left_out: tuple[str, ...] = (),
    ) -> Self:
        """Apply `study.as_of` and, with `training_only`, `study.split`. `left_out` names hospitals to exclude."""
        if study.as_of:  # the outcome of a stay that is open at `as_of` is unavailable
            stays = stays.filter(ds.field("started_at").is_null() | (ds.field("ended_at") <= study.as_of))
        if training_only:
            stays = select_training_stays(stays, study.split)
        if left_out:
            stays = select_training_stays(stays, Split(test_hospitals=list(left_out)))
        if study.list_undefined(target.outcomes):  # an undefined outcome is missing for every stay, not negative
            stays = stays.slice(0, 0)
        if all(name in study.outcomes and study.outcomes[name].definition for name in target.outcomes):
            # Measurements need no disposition. Without one, what follows the stay is unknown, as after a transfer.
            transferred = pc.coalesce(stays["transferred"], stays["died"].is_null())
            stays = stays.drop_columns("transferred").append_column("transferred", transferred)
        min_age = min(study.outcomes[name].from_age_hours if name in study.outcomes else 0 for name in target.outcomes)
        present = tuple(name for name, rule in study.outcomes.items() if rule.present_is_case)
        frames = pl.DataFrame(stays), pl.DataFrame(outcomes), pl.DataFrame(episodes)
        return cls.from_frames(target, *frames, min_age, present)

    @classmethod
    def from_frames(
        cls,
        target: Target,
        stays: pl.DataFrame,
        outcomes: pl.DataFrame,
        episodes: pl.DataFrame,
        from_age_hours: float = 0,
        present: tuple[str, ...] = (),
    ) -> Self:
        has_outcome = pl.col("died").is_not_null()
        if DEATH not in target.outcomes:  # a source may record the disposition but not death
            has_outcome |= pl.col("transferred").is_not_null()
            has_outcome &= pl.col("length_hours").is_not_null()
        stays = stays.filter(has_outcome).select(*STAY_KEY, "age_years", "length_hours", "died", "transferred")
        deaths = outcomes.filter(outcome=DEATH).select(*STAY_KEY, death_hours="hours")
        stays = stays.join(deaths, on=STAY_KEY, how="left").sort(STAY_KEY).with_row_index("stay")

        def select_rows(rows: pl.DataFrame, *times: str) -> pl.DataFrame:
            rows = rows.filter(pl.col("outcome").is_in(target.outcomes)).join(stays, on=STAY_KEY)
            return rows.select("stay", *times, "outcome").sort("stay", *times, "outcome", nulls_last=True)

        onsets, episodes = select_rows(outcomes, "hours"), select_rows(episodes, "start_hours", "end_hours")
        return cls(target, stays, onsets, episodes, from_age_hours, present)

    def join_stays(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the `rows` that belong to `stays`, in their order, with the columns `stay` and `died` added."""
        return rows.join(self.stays.select(*STAY_KEY, "stay", "died"), on=STAY_KEY, maintain_order="left")

    def at(self, stay: np.ndarray, hours: np.ndarray) -> pl.DataFrame:
        """Return `label`, the next `outcome`, the `lead_hours` to it and `in_episode`, for each `stay` and `hours`.

        The label is null at the onset, during an episode and after death, when nothing is left to predict; where the
        horizon reaches past a transfer, or the outcome has no time; and where it ends before `from_age_hours`.
        An episode of a `present` outcome is a case instead, with the time since its onset as a negative lead.
        """
        now, horizon, onsets = make_hour_keys(stay, hours), self.target.horizon_hours, self._onset_keys
        index = np.searchsorted(onsets, now)
        present_since = self._find_episode_start(now, present=True)
        start_index = np.searchsorted(onsets, present_since)
        is_present = onsets[start_index] == present_since
        index = np.where(is_present, start_index, index)
        has_onset, lead = onsets[index] >> 32 == stay, (onsets[index] - now) / 3600
        is_timed = onsets[index] % 2**32 < _NEVER

        in_episode = (self._find_episode_start(now, present=False) >= 0) | ((present_since >= 0) & ~is_present)
        label, is_unknown = has_onset, in_episode | ((lead == 0) & ~is_present)
        death_hours, transfer_hours, age, untimed = (column[stay] for column in self._censoring_columns)
        is_unknown |= now > make_hour_keys(stay, death_hours)  # the recorded discharge can be hours after a death
        if horizon is not None:
            label = has_onset & (lead <= horizon)
            is_unknown |= ~label & (untimed | ((transfer_hours - hours).round(9) < horizon))
            is_unknown |= (age + hours + horizon).round(6) < self.from_age_hours
        outcome = self.onsets["outcome"].extend_constant(None, 1).gather(np.where(has_onset, index, len(self.onsets)))
        rows = pl.DataFrame({"label": label, "outcome": outcome, "lead_hours": lead, "in_episode": in_episode})
        has_label, has_lead = pl.lit(~is_unknown), pl.lit(has_onset & is_timed)
        return rows.with_columns(pl.when(has_label).then("label"), pl.when(has_lead).then("lead_hours"))

    def add_labels(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the columns of `at` to `rows`, which must have `stay` and `hours`."""
        return rows.with_columns(self.at(rows["stay"].to_numpy(), rows["hours"].to_numpy()))

    @cached_property
    def _onset_keys(self) -> np.ndarray:
        return np.append(make_hour_keys(self.onsets["stay"], self.onsets["hours"]), np.iinfo(np.int64).max)

    @cached_property
    def _episode_keys(self) -> dict[bool, tuple[np.ndarray, np.ndarray]]:
        """By whether the outcome is in `present`: each episode's start key, and the running maximum of the end keys."""
        keys, times = {}, ("start_hours", "end_hours")
        for present in (True, False):
            rows = self.episodes.filter(pl.col("outcome").is_in(self.present) == present)
            starts, ends = (np.append(-1, make_hour_keys(rows["stay"], rows[name])) for name in times)
            keys[present] = starts, np.maximum.accumulate(ends)
        return keys

    def _find_episode_start(self, now: np.ndarray, present: bool) -> np.ndarray:
        """Return the start key of the latest episode at each key in `now`, or -1 outside any episode."""
        starts, ends = self._episode_keys[present]
        latest = np.searchsorted(starts, now, "right") - 1
        return np.where(ends[latest] >= now, starts[latest], -1)

    @cached_property
    def _censoring_columns(self) -> list[np.ndarray]:
        """For each stay: the hours of death and of a transfer, the age in hours, and whether an outcome has no time."""
        stays = self.stays.select(
            "death_hours",
            lost=pl.when(pl.col("transferred") & ~pl.col("died").fill_null(False)).then("length_hours"),
            age=pl.col("age_years").fill_null(0) * HOURS_PER_YEAR,
            untimed=pl.col("stay").is_in(self.onsets.filter(pl.col("hours").is_null())["stay"].implode()),
        )
        return [column.to_numpy() for column in stays]


def read_label_tables(store: TableStore) -> tuple[pa.Table, pa.Table, pa.Table]:
    """Return `stays`, `outcomes` and `episodes`."""
    episodes = store.read_table("episodes") if store.has_table("episodes") else EPISODES.empty_table()
    return store.read_table("stays"), store.read_table("outcomes"), episodes


def make_second_keys(stay: np.ndarray | pl.Series, second: np.ndarray) -> np.ndarray:
    """Pack `stay` and `second` into int64 keys that sort by stay, then time."""
    return (np.asarray(stay, np.int64) << 32) + second.astype(np.int64)


def split_second_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Invert `make_second_keys`. A second can be negative."""
    stay = (keys + 2**31) >> 32
    return stay, keys - (stay << 32)


def make_hour_keys(stay: np.ndarray | pl.Series, hours: np.ndarray | pl.Series) -> np.ndarray:
    """As `make_second_keys`, for a time in `hours`. A null time sorts last in its stay."""
    second = np.nan_to_num(np.asarray(hours, np.float64) * 3600, nan=_NEVER).round().clip(0, _NEVER)
    return make_second_keys(stay, second)
