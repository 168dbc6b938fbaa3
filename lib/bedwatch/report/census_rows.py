"""The rows of a census: the stays in hospital at a reference time, each with what was known by then.

Times are hours since the stay's start. No row later than a stay's `cutoff_hours` is used.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from bedwatch.features.cohort import list_stay_rules
from bedwatch.schemas import STAY_KEY
from bedwatch.study.settings import Cohort

TREND_HOURS = 24
VITAL_SIGNS = {
    "heart_rate": ("heart_rate", "monitor_heart_rate"),
    "respiratory_rate": ("respiratory_rate", "monitor_respiratory_rate"),
    "systolic_pressure": ("systolic_pressure", "cuff_systolic_pressure"),
    "diastolic_pressure": ("diastolic_pressure", "cuff_diastolic_pressure"),
    "spo2": ("spo2", "monitor_spo2"),
    "temperature": ("temperature",),
}
"""Each column of vital signs has the latest result of these variables."""
_MAX_HOURS_AHEAD = 1
"""An hourly mean is dated at its hour's end. Data further ahead of the clock have shifted dates or a wrong zone."""
_TOLERANCE_HOURS = 1e-6


@dataclass(frozen=True)
class StalenessLimits:
    data_hours: float
    score_hours: float


def select_current_stays(stays: pl.DataFrame, deaths: pl.DataFrame, now: datetime, is_as_of: bool) -> pl.DataFrame:
    """Return the `stays` of the patients who are in hospital and alive at `now`, with `now_hours` and `cutoff_hours`.

    `deaths` are rows of `outcomes`. Unless `is_as_of`, an open stay counts with all its rows even if they are dated
    after `now`, as it does in scoring.
    """
    now_hours, is_open = pl.col("now_hours"), pl.col("length_hours").is_null()
    stays = stays.with_columns(now_hours=(pl.lit(now) - pl.col("started_at")).dt.total_milliseconds() / 3_600_000)
    is_unbounded = now_hours.is_null() | (is_open & (not is_as_of))
    stays = stays.with_columns(cutoff_hours=pl.when(is_unbounded).then(float("inf")).otherwise(now_hours))
    stays = stays.filter(pl.col("cutoff_hours") >= 0, is_open | (pl.col("length_hours") > now_hours))
    deaths = stays.join(deaths.select(*STAY_KEY, "hours"), on=STAY_KEY)
    has_died = (pl.col("hours") <= pl.col("cutoff_hours")).fill_null(is_open)
    return stays.join(deaths.filter(has_died), on=STAY_KEY, how="anti")


def select_available_rows(rows: pl.DataFrame, stays: pl.DataFrame, time_column: str = "hours") -> pl.DataFrame:
    """Return the `rows` of `stays` up to each one's `cutoff_hours`, with its `now_hours`, sorted by `time_column`."""
    rows = rows.join(stays.select(*STAY_KEY, "now_hours", "cutoff_hours"), on=STAY_KEY)
    return rows.filter(pl.col(time_column) <= pl.col("cutoff_hours") + _TOLERANCE_HOURS).sort(time_column)


def add_locations(stays: pl.DataFrame, locations: pl.DataFrame) -> pl.DataFrame:
    latest = select_available_rows(locations, stays, "start_hours").group_by(STAY_KEY).agg(pl.col("unit", "bed").last())
    return stays.join(latest, on=STAY_KEY, how="left")


def build_census_rows(
    stays: pl.DataFrame, tables: Mapping[str, pl.DataFrame], cohort: Cohort, limits: StalenessLimits, is_monitored: bool
) -> pl.DataFrame:
    """Return a row for each of `stays`, by descending risk and then the unscored ones.

    `tables` has `records`, one model's `scores` and `reasons`, and `severity_scores`. If `is_monitored`, the scores
    are of monitor data, so each also shows that there were data at its time.
    """
    for summary in (
        _summarize_scores(select_available_rows(tables["scores"], stays)),
        _summarize_results(tables["records"], stays, limits.data_hours),
        _summarize_severity(select_available_rows(tables["severity_scores"], stays)),
    ):
        stays = stays.join(summary, on=STAY_KEY, how="left")
    reasons = tables["reasons"].drop_nulls("rank").sort("rank").group_by(*STAY_KEY, "hours")
    rows = stays.join(
        reasons.agg(reasons=pl.struct("input", "reason", "value", "unit")), on=[*STAY_KEY, "hours"], how="left"
    )

    last_data = pl.max_horizontal("last_observed", *["hours"] * is_monitored)
    has_clock = pl.col("now_hours") + _MAX_HOURS_AHEAD >= pl.max_horizontal(last_data, "hours", 0)
    now_hours, is_scored = pl.when(has_clock).then("now_hours"), pl.col("risk").is_not_null()
    exclusions = (
        pl.when(~rule.match_rows(pl.col).fill_null(False)).then(pl.lit(rule.exclusion_label))
        for rule in list_stay_rules(cohort)
    )
    rows = rows.with_columns(
        now_hours=now_hours,
        data_age_hours=(now_hours - last_data).clip(0),
        score_age_hours=(now_hours - pl.col("hours")).clip(0),
        has_data=last_data.is_not_null(),
        is_scored=is_scored,
        exclusion=pl.when(~is_scored).then(pl.coalesce(*exclusions, pl.lit(None, pl.String))),
    )
    # An unknown age counts as stale. A stay without data is stale once it is older than the limit.
    rows = rows.with_columns(
        pl.col("alert", "is_provisional").fill_null(False),
        is_data_stale=(pl.coalesce("data_age_hours", "now_hours") > limits.data_hours).fill_null(True),
        is_score_stale=(pl.col("score_age_hours") > limits.score_hours).fill_null(False),
    )
    rows = rows.with_columns(is_stale=pl.col("is_data_stale") | pl.col("is_score_stale"))
    return rows.sort("risk", *STAY_KEY, descending=[True, False, False], nulls_last=True)


def _summarize_scores(scores: pl.DataFrame) -> pl.DataFrame:
    """Return each stay's latest score, and its `trend`: the score in force TREND_HOURS ago, and all later ones."""
    hours = pl.col("hours")
    trend_end = pl.max_horizontal(pl.col("now_hours").first(), hours.last())
    first_hours = hours.filter(hours <= trend_end - TREND_HOURS).max().fill_null(float("-inf"))
    return scores.group_by(STAY_KEY).agg(
        pl.col("hours", "risk", "alert", "is_provisional", "input_coverage").last(),
        trend=pl.struct(hours_ago=trend_end - hours, risk="risk").filter(hours >= first_hours),
    )


def _summarize_results(records: pl.DataFrame, stays: pl.DataFrame, max_age_hours: float) -> pl.DataFrame:
    """Return each stay's `last_observed` time, and the VITAL_SIGNS that are at most `max_age_hours` old."""
    results = records.explode("series").unnest("series").explode("observed", "available", "value")
    results = select_available_rows(results.with_columns(pl.col("observed", "available") / 3600), stays, "available")
    results = results.sort("observed", "available", "variable", "value")
    is_recent = pl.col("observed") >= pl.max_horizontal("now_hours", pl.col("observed").max()) - max_age_hours
    vitals = {
        name: pl.col("value").filter(pl.col("variable").is_in(variables) & is_recent).last()
        for name, variables in VITAL_SIGNS.items()
    }
    return results.group_by(STAY_KEY).agg(last_observed=pl.col("observed").max(), **vitals)


def _summarize_severity(points: pl.DataFrame) -> pl.DataFrame:
    """Return each stay's `severity`: the latest row of each score, unless it had no input."""
    latest = points.group_by(*STAY_KEY, "score").last().filter(pl.col("input_coverage") > 0)
    severity = pl.struct("score", "points", "input_coverage", age_hours=pl.col("now_hours") - pl.col("hours"))
    return latest.group_by(STAY_KEY).agg(severity=severity)
