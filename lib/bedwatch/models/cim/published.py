"""The rows that the paper evaluates. Its rules use whole stays, so they cannot be applied prospectively."""

import numpy as np
import polars as pl
import pyarrow.dataset as ds

from bedwatch.labels import Labels, make_hour_keys
from bedwatch.models.common.published import CohortRules, apply_cohort_rules
from bedwatch.schemas import STAY_KEY
from bedwatch.statistics.metrics import Metric
from bedwatch.storage.scans import iter_joined_batches
from bedwatch.study.settings import Cohort

_FIRST_HOUR, _LAST_HOUR, _MAX_AGE_YEARS = 6, 180, 22


def select_published_rows(
    cohort: Cohort, scores: pl.DataFrame, features: ds.Dataset, labels: Labels
) -> tuple[pl.DataFrame, list[Metric]]:
    """Return the `scores` of periods 2 to 30, including one cut short by the stay's end, and the exclusion counts."""
    stays = labels.stays.filter(pl.col("stay").is_in(scores["stay"].unique().implode()))
    columns = ["hours", "icu_hours", "had_nicu", "any_icu_hours", "any_had_nicu"]
    rows = pl.concat(iter_joined_batches(features, columns, None, stays.select(*STAY_KEY, "stay")))
    has_settings = pl.lit(bool(rows["any_icu_hours"].any() or rows["any_had_nicu"].any()))
    is_evaluated = pl.col("hours").is_between(_FIRST_HOUR, _LAST_HOUR, "right") & (
        (pl.col("icu_hours") > 0) | ~has_settings
    )
    totals = rows.group_by("stay").agg(
        pl.col("icu_hours").sum(), pl.col("had_nicu").any(), has_period=is_evaluated.any()
    )
    icu_hours, had_nicu = (pl.when(has_settings).then(name) for name in ("icu_hours", "had_nicu"))
    hospital_days, icu_days = cohort.published_hospital_days, cohort.published_icu_days
    rules: CohortRules = {
        f"Aged {_MAX_AGE_YEARS} years or more": pl.col("age_years") >= _MAX_AGE_YEARS,
        "Neonatal intensive care": had_nicu,
        "No intensive care": icu_hours == 0,
        f"Over {hospital_days:g} days in hospital": pl.col("length_hours") > hospital_days * 24,
        f"Over {icu_days:g} days of intensive care": icu_hours > icu_days * 24,
        f"No period of intensive care between hours {_FIRST_HOUR} and {_LAST_HOUR}": ~pl.col("has_period"),
    }
    stays, counts = apply_cohort_rules(stays.join(totals, on="stay"), rules, "Scored test stays")
    rows = rows.filter(is_evaluated, pl.col("stay").is_in(stays["stay"].implode()))
    selected_keys, keys = (
        np.sort(make_hour_keys(rows["stay"], rows["hours"])),
        make_hour_keys(scores["stay"], scores["hours"]),
    )
    is_selected = np.append(selected_keys, -1)[np.searchsorted(selected_keys, keys)] == keys
    return scores.filter(is_selected).with_columns(label="died"), counts
