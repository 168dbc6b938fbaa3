"""Selects and labels rows of `issued_scores`, so that the outcomes that are still unknown bias no metric."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

import polars as pl
import pyarrow.dataset as ds

from bedwatch.labels import Labels
from bedwatch.schemas import STAY_KEY
from bedwatch.storage.scans import iter_joined_batches
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Study
from bedwatch.study.targets import Target

_TABLE = "issued_scores"
_COLUMNS = ["hours", "scored_for", "risk", "alert", "split", "in_cohort", "is_provisional", "input_coverage"]
_MAX_SCORES = 12_000_000
"""Above this many scores in the windows, only every n-th patient is monitored, to limit memory use."""
_ISSUE_TIME = pl.coalesce("as_of", "issued_at")
"""When a score was issued, by the clock of the data."""
DELAY_HOURS = (pl.col("issue_time") - pl.col("scored_for")).dt.total_seconds() / 3600


@dataclass(frozen=True)
class Window:
    """The times after `start`, up to and including `end`."""

    start: datetime
    end: datetime

    def match_times(self, column: str) -> pl.Expr:
        return pl.col(column).is_between(self.start, self.end, "right")


@dataclass(frozen=True)
class ServicePeriod:
    """An unbroken sequence of runs in which one version of a model issued scores."""

    model: str
    version: str
    first_issue_time: datetime
    last_issue_time: datetime

    @classmethod
    def find_latest(cls, store: TableStore, model: str, now: datetime) -> Self | None:
        """Return the last period of `model` up to `now`, or None if it had issued no score by then."""
        if not store.has_table(_TABLE):
            return None
        columns = ["model_version", "issued_at", "as_of"]
        dataset = store.open_dataset(_TABLE, ["model", *columns])
        batches = [pl.DataFrame(batch).unique() for batch in dataset.to_batches(columns, ds.field("model") == model)]
        runs = pl.concat([pl.DataFrame(dataset.schema.empty_table().select(columns)), *batches])
        runs = runs.with_columns(issue_time=_ISSUE_TIME).filter(pl.col("issue_time") <= now).sort("issued_at")
        if runs.is_empty():
            return None
        sequence_id = pl.col("model_version").rle_id()
        times = runs.filter(sequence_id == sequence_id.max())["issue_time"].sort()
        return cls(model, runs["model_version"][-1], times[0], times[-1])

    def read_scores(self, store: TableStore, stays: pl.DataFrame) -> tuple[pl.DataFrame, int]:
        """Return the version's scores of `stays` up to `last_issue_time`, and the stride of the patients retained.

        The rows are sorted by `number` and `hours`, and have the other columns of `stays` and `issue_time`.
        """
        columns = [*_COLUMNS, "issued_at", "as_of"]
        dataset = store.open_dataset(_TABLE, ["model", "model_version", *STAY_KEY, *columns])
        where = (ds.field("model") == self.model) & (ds.field("model_version") == self.version)
        where &= ds.field("stay_id").isin(stays["stay_id"].to_arrow())
        stride = max(1, math.ceil(dataset.count_rows(filter=where) / _MAX_SCORES))
        batches = iter_joined_batches(dataset, columns, where, stays.filter(pl.col("patient") % stride == 0))
        scores = pl.concat(batch.with_columns(issue_time=_ISSUE_TIME).drop("issued_at", "as_of") for batch in batches)
        return scores.filter(pl.col("issue_time") <= self.last_issue_time).sort("number", "hours"), stride


def get_outcome_delay(study: Study, target: Target) -> timedelta:
    """Return the time until an outcome is in the extracts. A sepsis definition dates an onset from later treatment."""
    if (days := study.monitoring.outcome_delay_days) is None:
        days = 7 if any(study.outcomes[name].infection for name in target.outcomes if name in study.outcomes) else 1
    return timedelta(days=days)


def build_labels(
    tables: tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame], study: Study, target: Target, now: datetime
) -> Labels:
    """Return the labels that were known at `now`, from `stays`, `outcomes` and `episodes`.

    A stay that is open then is censored then, as by a transfer, so that its scores are labelled once their horizon
    has passed.
    """
    stays, outcomes, episodes = tables
    is_open = pl.col("length_hours").is_null() | (pl.col("ended_at") > now)
    open_stays = stays.filter(is_open).with_columns(
        length_hours=(now - pl.col("started_at")).dt.total_seconds() / 3600, died=False, transferred=True
    )
    stays = pl.concat([stays.filter(~is_open), *([open_stays] if target.horizon_hours else [])])
    future_outcomes = outcomes.join(open_stays, on=STAY_KEY, how="semi").filter(
        (pl.col("occurred_at") > now).fill_null(True)
    )
    outcomes = outcomes.join(future_outcomes, on=[*STAY_KEY, "outcome", "hours"], how="anti", nulls_equal=True)
    arrow_tables = stays.to_arrow(), outcomes.to_arrow(), episodes.to_arrow()
    return Labels.from_tables(*arrow_tables, study.model_copy(update={"as_of": None}), target)


def select_matured_scores(scores: pl.DataFrame, target: Target, window: Window) -> pl.DataFrame:
    """Return the `scores` of `window` whose inclusion does not depend on how soon their outcome came.

    With a horizon, those are the scores for the window's times, which must end a horizon before the data do. Without
    one, they are all scores of the stays that ended in the window: each stay ends once, however long it is. The
    scores for the window's times whose stays have already ended would under-represent long stays.
    """
    return scores.filter("in_cohort", window.match_times("scored_for" if target.horizon_hours else "ended_at"))


def label_scores(scores: pl.DataFrame, labels: Labels) -> pl.DataFrame:
    """Return the `scores` that have a label, sorted by stay and time. An alert issued after its outcome is cleared."""
    scores = labels.add_labels(labels.join_stays(scores)).drop_nulls("label").sort("stay", "hours")
    is_late = pl.col("label") & pl.col("lead_hours").is_between(0, DELAY_HOURS, "left")
    return scores.with_columns(alert=pl.col("alert") & ~is_late.fill_null(False))
