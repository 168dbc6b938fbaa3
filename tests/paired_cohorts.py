"""Simulated pairs of scores, DeLong's test, and the coverage of the paired intervals."""

import numpy as np
import polars as pl
from scipy.special import expit

from bedwatch.evaluation.paired import compare_scores
from bedwatch.evaluation.series import ScoreSeries
from bedwatch.statistics.partitions import SinglePartition
from bedwatch.study.loading import load_study
from bedwatch.study.targets import Target

STUDY = load_study("ward")
DIFFERENCES = [f"{name}_difference" for name in ("auroc", "auprc", "net_benefit", "sensitivity", "events_caught")]
THRESHOLD = 0.2


def build_series(name, threshold=THRESHOLD, horizon_hours=1000, **fields):
    """The default horizon covers every stay, and omits the metrics by period."""
    target = Target(horizon_hours=horizon_hours)
    return ScoreSeries(name=name, version="1", signature="", target=target, threshold=threshold, **fields)


def compare_pairs(pairs, model=None, comparator=None):
    metrics = compare_scores(
        SinglePartition(pairs), model or build_series("ours"), comparator or build_series("theirs"), STUDY
    )
    return {metric.metric: metric for metric in metrics if metric.period is None}


def simulate_pairs(seed, patient_count, max_scores=8, is_rounded=False, comparator_noise=1.1):
    """Two noisy views of each patient's severity, every 3 hours. Part of each view's error is constant in a stay."""
    rng = np.random.default_rng(seed)
    severity = rng.normal(size=patient_count)
    died = rng.random(patient_count) < expit(1.5 * severity - 2.7)
    score_counts = rng.integers(1, max_scores + 1, patient_count)
    patient = np.repeat(np.arange(patient_count), score_counts)
    index = np.arange(len(patient)) - np.repeat(np.cumsum(score_counts) - score_counts, score_counts)

    def simulate_view(noise):
        return severity[patient] + noise * (
            0.8 * rng.normal(size=patient_count)[patient] + 0.6 * rng.normal(size=len(patient))
        )

    ours, theirs = simulate_view(0.6), simulate_view(comparator_noise)
    risk, comparator_risk = expit(1.1 * ours - 2.5), expit(1.1 * (theirs.round() if is_rounded else theirs) - 2.5)
    columns = {
        "stay": patient,
        "patient": patient,
        "hours": 3.0 * (index + 1),
        "period": index // 2 + 1,
        "label": died[patient],
        "lead_hours": np.where(died[patient], 3.0 * (score_counts[patient] - index), np.nan),
        "risk": risk,
        "alert": risk >= THRESHOLD,
        "comparator_risk": comparator_risk,
        "comparator_alert": comparator_risk >= THRESHOLD,
    }
    return pl.DataFrame(columns).with_columns(comparator_lag_hours=0.0)


def measure_coverage(trial_count, patient_count, true_patient_count, **options):
    """Return the fraction of cohorts whose interval holds each difference, as measured in one large cohort."""
    truth = compare_pairs(simulate_pairs(10**6, true_patient_count, **options))
    trials = [compare_pairs(simulate_pairs(seed, patient_count, **options)) for seed in range(trial_count)]
    return {
        name: float(np.mean([trial[name].low <= truth[name].value <= trial[name].high for trial in trials]))
        for name in DIFFERENCES
    }


def compute_delong(label, first, second):
    """Return the difference of two correlated AUROCs and its standard error, from every pair of case and control."""
    wins = [(np.sign(risk[label][:, None] - risk[~label]) + 1) / 2 for risk in (first, second)]
    difference = wins[0] - wins[1]
    variance = sum(difference.mean(axis).var(ddof=1) / difference.shape[1 - axis] for axis in (0, 1))
    return difference.mean(), np.sqrt(variance)
