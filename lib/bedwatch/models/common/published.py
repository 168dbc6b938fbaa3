"""Applies a paper's cohort rules, and evaluates its design by cross-validation on the training patients."""

from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from bedwatch.models.common.cases import MIN_PATIENTS
from bedwatch.statistics.metrics import Metric, Sample
from bedwatch.study.settings import Study

CONFUSION = {
    "true_positives": (True, True),
    "false_negatives": (True, False),
    "false_positives": (False, True),
    "true_negatives": (False, False),
}
type CohortRules = dict[str, pl.Expr]
"""Exclusion rules by label, in order of application. A rule is null for a row that lacks the data to evaluate it."""


def apply_cohort_rules(rows: pl.DataFrame, rules: CohortRules, row_label: str) -> tuple[pl.DataFrame, list[Metric]]:
    """Return the `rows` that no rule excludes, and the counts for `metrics`. `row_label` says what a row is.

    A row is counted under the first rule that excludes it. A rule that is null for a row retains it, as unchecked.
    """
    counts = [Metric("cohort_size", len(rows), len(rows), 0, stratum=row_label)]
    for number, (label, rule) in enumerate(rules.items(), 1):
        is_excluded = rows.with_columns(is_excluded=rule)["is_excluded"]
        for name, count in (("cohort_excluded", is_excluded.sum()), ("cohort_unchecked", is_excluded.null_count())):
            counts.append(Metric(name, int(count), len(rows), 0, stratum=label, point=number))
        rows = rows.filter(~is_excluded.fill_null(False))
    return rows, counts


def has_enough_patients(rows: pl.DataFrame) -> bool:
    """Whether `rows` have enough patients with a positive `label`, and enough without one, for cross-validation."""
    case_count = rows.filter("label")["patient_id"].n_unique()
    return min(case_count, rows["patient_id"].n_unique() - case_count) >= MIN_PATIENTS


def compute_published_metrics(
    study: Study, evaluation_unit: str, rows: pl.DataFrame, score: np.ndarray, alert: np.ndarray
) -> list[dict[str, Any]]:
    """Return `metrics` rows for `rows` with `label` and `patient`, if `study` has the `published` protocol."""
    from bedwatch.statistics.discrimination import compute_curves, measure_discrimination  # Numba is slow to import

    outcome = rows["label"].to_numpy()
    sample = Sample.from_scores(score, outcome, rows["patient"].to_numpy())
    if "published" not in study.protocols or not sample.has_both_outcomes:
        return []
    values = {
        "accuracy": (alert == outcome).mean(),
        "recall": alert[outcome].mean(),
        "specificity": 1 - alert[~outcome].mean(),
    }
    values |= {name: np.sum((outcome == case) & (alert == alerted)) for name, (case, alerted) in CONFUSION.items()}
    figures = [
        *islice(measure_discrimination(sample, study.seed), 2),
        *(sample.size.make_metric(name, value) for name, value in values.items()),
        *(
            replace(point, metric="fitted_roc")
            for point in compute_curves(sample)
            if point.metric == "false_positive_rate"
        ),
    ]
    return [figure.to_row("published") | {"stratum": evaluation_unit} for figure in figures]
