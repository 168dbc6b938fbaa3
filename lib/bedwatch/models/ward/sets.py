"""What the ward models share: the outcome, the age at each vital-sign set, and the paper's row selection."""

from typing import TYPE_CHECKING, override

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import Field

from bedwatch.features.vital_set_table import VITAL_SETS, VITALS
from bedwatch.models.common.published import CohortRules, apply_cohort_rules
from bedwatch.models.interface import Model, TargetSettings
from bedwatch.schemas import HOURS_PER_YEAR
from bedwatch.statistics.metrics import Metric
from bedwatch.study.settings import Study

if TYPE_CHECKING:
    import pyarrow.dataset as ds

    from bedwatch.labels import Labels

_HOURS_AFTER_CPR, _MAX_AGE_YEARS = 0.5, 18


class WardSettings(TargetSettings):
    outcomes: list[str] = Field(default=["cpr", "icu_transfer", "death"], min_length=1)
    """Any of these is a critical event."""
    horizon_hours: float = Field(default=6, gt=0, le=720)


class WardModel(Model):
    feature_set = VITAL_SETS
    required_statics = ("age_years",)
    follows_alert_rule = True
    published_columns = ()

    def columns(self) -> list[str]:
        return ["hours", "age_years", "sex", *VITALS, "minutes_since_previous"]

    @classmethod
    @override
    def select_published_cohort(
        cls, study: Study, scores: pl.DataFrame, features: ds.Dataset, labels: Labels
    ) -> tuple[pl.DataFrame, list[Metric]]:
        return select_published_sets(scores, labels)


def add_ages(features: pa.Table) -> tuple[np.ndarray, pl.DataFrame]:
    """Return the indices of the rows with a known age, and those rows with a `years` column."""
    sets = pl.DataFrame(features).with_columns(years=pl.col("age_years") + pl.col("hours") / HOURS_PER_YEAR)
    return np.flatnonzero(sets["years"].is_not_null()), sets.drop_nulls("years")


def select_published_sets(sets: pl.DataFrame, labels: Labels) -> tuple[pl.DataFrame, list[Metric]]:
    """Return the paper's rows with its labels, and the exclusion counts.

    Cases are the sets within the horizon before an event, or half an hour after CPR and not after death. Controls are
    the last set of each stay without an event.
    """
    cpr = labels.onsets.filter(outcome="cpr").select("stay", cpr_hours="hours")
    sets = sets.join_asof(cpr, left_on="hours", right_on="cpr_hours", by="stay", check_sortedness=False)
    age_years, death_hours = (
        pl.lit(labels.stays[name]).gather(pl.col("stay")) for name in ("age_years", "death_hours")
    )
    is_alive = (pl.col("hours") <= death_hours).fill_null(True)
    after_cpr = (pl.col("hours") - pl.col("cpr_hours") <= _HOURS_AFTER_CPR).fill_null(False) & is_alive
    is_case = after_cpr | (pl.col("lead_hours") <= labels.target.horizon_hours).fill_null(False)
    has_event, is_last = (
        pl.col("stay").is_in(labels.onsets["stay"].implode()),
        pl.col("hours") == pl.col("hours").max().over("stay"),
    )
    rules: CohortRules = {
        f"Aged {_MAX_AGE_YEARS} years or more at admission": age_years >= _MAX_AGE_YEARS,
        "In a stay with an event, and not a case": has_event & ~is_case,
        "In a stay without an event, and not its last set": ~has_event & ~is_last,
    }
    sets, counts = apply_cohort_rules(sets, rules, "Test patients' sets of vital signs")
    sets = sets.with_columns(
        label=is_case,
        outcome=pl.when(after_cpr).then(pl.lit("cpr")).otherwise("outcome"),
        lead_hours=pl.when(~after_cpr).then("lead_hours"),
    )
    return sets, counts
