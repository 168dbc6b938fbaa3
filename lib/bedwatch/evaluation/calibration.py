"""Calibration: the logistic slope, and the paper's grouped line, risk groups and Hosmer-Lemeshow test."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy import special

from bedwatch.evaluation.risk_intervals import SIGNIFICANCE, fit_line
from bedwatch.models.logistic import fit_penalised_logistic, to_log_odds
from bedwatch.statistics import intervals
from bedwatch.statistics.metrics import Metric, Sample

HOSMER_LEMESHOW_GROUP = 250
LINE_GROUPS = 10
_MAX_UNBINNED_ROWS = 50_000
_CURVE_POINTS, _ROWS_PER_BLOCK = 40, 1_000_000


def measure_calibration(sample: Sample) -> Iterator[Metric]:
    values = {"mean_risk": sample.risk, "outcome_rate": sample.outcome, "brier": (sample.risk - sample.outcome) ** 2}
    yield from (sample.size.make_metric(name, np.average(rows, weights=sample.count)) for name, rows in values.items())
    yield from fit_calibration_line(sample)
    yield from _run_hosmer_lemeshow(sample)
    yield from _fit_grouped_line(sample)


def compute_observed_over_expected(sample: Sample) -> Metric:
    totals = map(sample.sum_by_patient, (sample.outcome, sample.risk))
    return sample.size.make_metric("observed_over_expected", *intervals.estimate_ratio(*totals))


def fit_calibration_line(sample: Sample) -> Iterator[Metric]:
    names = ("calibration_intercept", "calibration_slope")
    sample = _align_folds(sample)
    cases, controls = sample.risk[sample.outcome], sample.risk[~sample.outcome]
    # With complete separation of cases and controls, the slope is infinite.
    if not sample.has_both_outcomes or cases.min() >= controls.max() or controls.min() >= cases.max():
        yield from (sample.size.make_metric(name, None) for name in names)
        return
    fitted, covariance = _fit_logistic(
        sample, lambda log_odds: np.column_stack([np.ones(len(log_odds)), log_odds]), 1e-9
    )
    for name, value, error in zip(names, fitted, np.sqrt(np.diag(covariance)), strict=True):
        yield sample.size.make_metric(name, value, value - intervals.Z * error, value + intervals.Z * error)


def _align_folds(sample: Sample) -> Sample:
    """Shift each fold's log odds to the pooled mean, since the refits' intercepts would bias the slope downwards."""
    if sample.fold is None or not sample.size.scores:
        return sample
    log_odds = to_log_odds(sample.risk)
    fold_means = np.bincount(sample.fold, log_odds * sample.count) / np.bincount(sample.fold, sample.count).clip(1)
    deviations = (log_odds - fold_means[sample.fold]).round(9)  # so that constant risks stay exactly constant
    risk = special.expit(deviations + np.average(log_odds, weights=sample.count))
    return replace(sample, risk=risk, fold=None).sort_by_risk()


def fit_calibration_curve(sample: Sample) -> Iterator[Metric]:
    """The observed frequency at each predicted risk, by a restricted cubic spline of the log odds with three knots."""
    if not sample.has_both_outcomes:
        return
    lowest, highest = sample.risks.compute_quantiles([0.01, 0.99])
    knots = np.quantile(to_log_odds(np.array([lowest, highest])), [0.25, 0.5, 0.75])
    if knots[1] - knots[0] < 1e-3:
        return

    def build_design(log_odds: np.ndarray) -> np.ndarray:
        spline_term = sum(
            weight * np.maximum(log_odds - knot, 0) ** 3 for weight, knot in zip((1, -2, 1), knots, strict=True)
        )
        return np.column_stack([np.ones(len(log_odds)), log_odds, spline_term / (knots[2] - knots[0]) ** 2])

    fitted, covariance = _fit_logistic(sample, build_design, 1e-3)
    design = build_design(to_log_odds(points := np.linspace(lowest, highest, _CURVE_POINTS)))
    margins = intervals.Z * np.sqrt(((design @ covariance) * design).sum(1).clip(0))
    for point, centre, margin in zip(points, design @ fitted, margins, strict=True):
        value, low, high = special.expit([centre, centre - margin, centre + margin])
        yield sample.size.make_metric("calibration_curve", value, low, high, point=point)


def _fit_logistic(
    sample: Sample, build_design: Callable[[np.ndarray], np.ndarray], ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """Regress the outcome on `build_design` of the log odds. Return the coefficients and clustered covariance."""
    log_odds = to_log_odds(sample.risk)
    (case_logits, case_rows), (control_logits, control_rows) = (
        _bin_log_odds(log_odds[mask], sample.count[mask]) for mask in (sample.outcome, ~sample.outcome)
    )
    repeats, design = np.append(case_rows, control_rows), build_design(np.append(case_logits, control_logits))
    outcome, identity = np.arange(len(repeats)) < len(case_logits), np.eye(design.shape[1])[1]
    fitted = fit_penalised_logistic(design, outcome, np.full(len(identity), ridge), identity, repeats=repeats)
    # The sandwich estimate, with each patient's scores as one cluster.
    risk = special.expit(design @ fitted)
    bread = np.linalg.pinv((design.T * (repeats * risk * (1 - risk))) @ design)
    by_patient = np.zeros((len(fitted), sample.patient.max() + 1))
    for first in range(0, len(log_odds), _ROWS_PER_BLOCK):
        terms = build_design(log_odds[rows := slice(first, first + _ROWS_PER_BLOCK)])
        residual = (sample.outcome[rows] - special.expit(terms @ fitted)) * sample.count[rows]
        by_patient += [np.bincount(sample.patient[rows], residual * term, by_patient.shape[1]) for term in terms.T]
    return fitted, bread @ by_patient @ by_patient.T @ bread


def _bin_log_odds(log_odds: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted `log_odds` and their weights. Above _MAX_UNBINNED_ROWS, return means of bins of width 0.001."""
    if len(log_odds) <= _MAX_UNBINNED_ROWS:
        return log_odds, count
    starts = np.flatnonzero(np.diff(np.floor(log_odds * 1000), prepend=-np.inf))
    sizes = np.add.reduceat(count, starts, dtype=np.int64)
    return np.add.reduceat(log_odds * count, starts) / sizes, sizes


def _group_by_risk(sample: Sample, count: int) -> tuple[np.ndarray, ...]:
    """Return the first row, size, observed events and expected events of `count` equal groups, in order of risk."""
    starts = np.unique(
        np.searchsorted(np.cumsum(sample.count), -(-np.arange(count) * sample.size.scores // count), "right")
    )
    return starts, *(np.add.reduceat(sample.count * values, starts) for values in (1, sample.outcome, sample.risk))


def _run_hosmer_lemeshow(sample: Sample) -> Iterator[Metric]:
    count = min(sample.size.scores // HOSMER_LEMESHOW_GROUP, LINE_GROUPS)
    if count < 2 or not sample.has_both_outcomes:
        yield sample.size.make_metric("hosmer_lemeshow_p", None)
        return
    _, size, observed, expected = _group_by_risk(sample, count)
    statistic = np.sum((observed - expected) ** 2 / np.maximum(expected * (1 - expected / size), 1e-12))
    yield sample.size.make_metric("hosmer_lemeshow_chi2", statistic)
    # Nothing was fitted on these patients, so no degrees of freedom are lost.
    yield sample.size.make_metric("hosmer_lemeshow_p", special.chdtrc(len(size), statistic))


def _fit_grouped_line(sample: Sample) -> Iterator[Metric]:
    if sample.size.scores < LINE_GROUPS or not sample.has_both_outcomes or sample.risk[0] == sample.risk[-1]:
        yield from (sample.size.make_metric(name, None) for name in ("line_slope", "line_intercept", "line_r2"))
        return
    starts, size, observed, expected = _group_by_risk(sample, LINE_GROUPS)
    for name, estimate in fit_line(expected / size, observed / size).items():
        yield sample.size.make_metric(f"line_{name}", estimate)

    # The two-sided exact binomial test, as twice the smaller tail.
    tails = special.bdtr(observed, size, expected / size), special.bdtrc(observed - 1, size, expected / size)
    p_values = np.minimum(1, 2 * np.minimum(*tails))
    yield sample.size.make_metric("groups_as_expected", np.mean(p_values > SIGNIFICANCE))
    for group, (start, end) in enumerate(pairwise([*starts, len(sample.risk)])):
        patient, outcome, count = (column[start:end] for column in (sample.patient, sample.outcome, sample.count))
        estimates: dict[str, intervals.Interval] = {
            "group_observed": intervals.estimate_proportion(
                np.bincount(patient, outcome * count), np.bincount(patient, count)
            ),
            "group_expected": (expected[group] / size[group], None, None),
            "group_p": (p_values[group], None, None),
        }
        for name, (value, low, high) in estimates.items():
            counts = int(size[group]), int(observed[group])
            yield Metric(name, value, *counts, low, high, f"group {group + 1:02}", cases=sample.size.cases)
