"""The paper's cases, controls and exclusions. They use whole stays, so only `published` applies them."""

import numpy as np
import polars as pl

from bedwatch.features.sepsis_table import WINDOW_SECONDS
from bedwatch.ingest.episodes import get_order_end
from bedwatch.labels import Labels
from bedwatch.models.common.published import CohortRules, apply_cohort_rules
from bedwatch.models.sepsis.settings import Grid
from bedwatch.schemas import HOURS_PER_YEAR
from bedwatch.statistics.metrics import Metric

_MIN_COURSE_HOURS = 48
_AGE_HOURS = pl.col("age_years").fill_null(0) * HOURS_PER_YEAR
"""At the stay's start."""


def select_published_windows(rows: pl.DataFrame, labels: Labels, hours: int, seed: int) -> pl.DataFrame:
    """Select the `hours` before each infant's first onset or, for a control, before a random time after day 3."""
    rows = rows.filter(~pl.col("in_episode"))
    onsets = labels.onsets.group_by("stay").agg(onset=pl.col("hours").min())
    is_old_enough = _AGE_HOURS + pl.col("hours") >= labels.from_age_hours
    controls = rows.join(onsets, on="stay", how="anti", maintain_order="left").filter(is_old_enough)
    drawn = controls.with_columns(draw=np.random.default_rng(seed).random(len(controls))).sort("draw")
    pseudo_onsets = drawn.unique("stay", keep="first").select("stay", onset="hours")
    ends = pl.concat([onsets.with_columns(label=True), pseudo_onsets.with_columns(label=False)])
    rows = rows.drop("label").join(ends, on="stay", maintain_order="left")
    rows = rows.with_columns(lead_hours=pl.col("onset") - pl.col("hours"))
    return rows.filter(pl.col("lead_hours").is_between(0, hours, "right"))


def select_published_cohort(
    rows: pl.DataFrame, stays: pl.DataFrame, labels: Labels, antibiotics: list[str], grid: Grid, seed: int
) -> tuple[pl.DataFrame, list[Metric]]:
    """Return the `select_published_windows` of the infants that meet the paper's rules, and the exclusion counts.

    `stays` is the result of `TrainingRows.read_stays`. `antibiotics` lists the drug classes that count as such.
    """
    windows = select_published_windows(rows, labels, max(grid.windows), seed)
    drugs = (
        stays.select("stay", "age_years", "length_hours", "spans").explode("spans").unnest("spans").filter(kind="drug")
    )
    start, end = pl.col("start") / 3600, pl.min_horizontal(get_order_end() / 3600, "length_hours")
    courses = (
        drugs.filter(pl.col("drug_class").is_in(antibiotics))
        .group_by("stay")
        .agg(
            course_hours=end.max() - start.min(),
            is_treated_late=((_AGE_HOURS + start).round(6) >= labels.from_age_hours).any(),
        )
    )
    recordings = rows.group_by("stay").agg(recording_start=pl.col("hours").min() - WINDOW_SECONDS / 3600)
    for columns in (courses, recordings, labels.onsets.group_by("stay").agg(onset=pl.col("hours").min())):
        stays = stays.join(columns, on="stay", how="left")

    is_case, has_orders = (
        pl.col("stay").is_in(labels.onsets["stay"].implode()),
        pl.lit(bool(antibiotics and len(drugs))),
    )
    is_untreated, is_short_course = (
        ~pl.col("is_treated_late").fill_null(False),
        pl.col("course_hours").round(6) < _MIN_COURSE_HOURS,
    )
    rules: CohortRules = {
        "No monitor data, or outside the study's cohort or the model's population": pl.col("recording_start").is_null(),
        "Onset without an antibiotic order after day 3": is_case & pl.when(has_orders).then(is_untreated),
        f"Onset in the first {grid.min_recording_hours:g} hours of monitor data": is_case
        & (pl.col("onset") - pl.col("recording_start") < grid.min_recording_hours),
        f"Control with antibiotics for under {_MIN_COURSE_HOURS} hours": ~is_case
        & pl.when(has_orders).then(is_short_course.fill_null(False)),
        "No half hour before the onset or, for a control, before a time after day 3": ~pl.col("stay").is_in(
            windows["stay"].implode()
        ),
    }
    stays, counts = apply_cohort_rules(stays, rules, "Training stays")
    return windows.filter(pl.col("stay").is_in(stays["stay"].implode())), counts
