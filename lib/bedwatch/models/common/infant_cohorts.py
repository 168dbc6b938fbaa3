"""The inclusion and exclusion rules of the two papers on preterm mortality."""

from typing import Any

import numpy as np
import polars as pl

from bedwatch.features.stream_tables import STEP_SECONDS
from bedwatch.models.common.infants import PRETERM_LIMITS, PUBLISHED_HOURS, PUBLISHED_TARGET
from bedwatch.models.common.published import CohortRules, apply_cohort_rules, has_enough_patients
from bedwatch.models.interface import TrainingRows
from bedwatch.study.settings import Study

_COMMON_RULES: CohortRules = {
    "Born at 32 weeks or more": pl.col("gestation_weeks") >= PRETERM_LIMITS["gestation_weeks"],
    "No readable monitor data, or outside the study's cohort": pl.col("monitored_hours").is_null(),
}
FENG_RULES: CohortRules = _COMMON_RULES | {
    "Birth weight of 1,500 g or more": pl.col("birth_weight_g") >= 1500,
    "Readmitted after an earlier stay": pl.col("is_readmission"),
    "Cyanotic heart disease": pl.lit(None, pl.Boolean),  # no table holds diagnoses
    "Under 6 hours of monitor data": pl.col("monitored_hours") < 6,
}
"""Feng et al. 2021: DeepPBSMonitor and its comparators."""
LEE_RULES: CohortRules = _COMMON_RULES | {
    f"Under {PUBLISHED_HOURS} hours of monitor data": pl.col("monitored_hours") < PUBLISHED_HOURS
}
"""Lee et al. 2021: the random forest and its comparators."""


def select_published_steps(
    source: TrainingRows, study: Study, steps: pl.DataFrame, rules: CohortRules
) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Return a mask of the `steps` whose stay meets `rules`, and the rows of `metrics` that count the exclusions.

    The mask is all false if the `published` protocol does not apply, or if too few deaths or survivors remain.
    """
    if "published" not in study.protocols or source.labels.target != PUBLISHED_TARGET:
        return np.zeros(len(steps), bool), []
    blocks = pl.concat(
        pl.DataFrame(batch.select(["stay", "steps"])).select("stay", pl.col("steps").list.len())
        for batch in source.batches(["steps"])
    )
    durations = blocks.group_by("stay").agg(monitored_hours=pl.col("steps").sum() * STEP_SECONDS / 3600)
    is_later_stay = pl.col("started_at") > pl.col("started_at").min().over("patient_id")
    stays = source.read_stays().with_columns(is_readmission=(pl.len().over("patient_id") > 1) & is_later_stay)
    stays, counts = apply_cohort_rules(stays.join(durations, on="stay", how="left"), rules, "Training stays")
    is_selected = steps["stay"].is_in(stays["stay"].implode()).to_numpy()
    return is_selected & has_enough_patients(steps.filter(is_selected)), [row.to_row("published") for row in counts]
