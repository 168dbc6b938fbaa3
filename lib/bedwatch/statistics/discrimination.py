"""Discrimination: AUROC, AUPRC, their curves, and the paper's metrics at fixed sensitivities."""

from collections.abc import Iterator

import numba
import numpy as np

from bedwatch.statistics.intervals import MIN_CASES, from_draws, get_bootstrap_weights
from bedwatch.statistics.metrics import Metric, Sample

SENSITIVITIES = (0.85, 0.90, 0.95)
_AT_SENSITIVITY = ("specificity", "precision", "f1", "mcc", "npv")
_NAMES = [("auroc", None), ("auprc", None)] + [
    (metric, f"sensitivity {sensitivity:.2f}") for sensitivity in SENSITIVITIES for metric in _AT_SENSITIVITY
]


def measure_discrimination(sample: Sample, seed: int) -> Iterator[Metric]:
    """Yield AUROC, then AUPRC, then the metrics at each of SENSITIVITIES. `seed` sets the bootstrap's weights."""
    if not sample.has_both_outcomes:
        yield from (sample.size.make_metric(metric, None, stratum=stratum) for metric, stratum in _NAMES)
        return
    for (metric, stratum), draws in zip(_NAMES, resample_discrimination(sample, seed), strict=True):
        value, low, high = from_draws(draws[0], draws[1:]) if sample.size.cases >= MIN_CASES else (draws[0], None, None)
        yield sample.size.make_metric(metric, value, low, high, stratum)


def resample_discrimination(sample: Sample, seed: int) -> list[np.ndarray]:
    """Return the bootstrap draws of each metric of `measure_discrimination`. Draw 0 is the estimate."""
    pairs, precisions, positives, negatives, true, false = _scan_sample(sample, seed)
    pair_counts = positives * negatives
    if sample.fold is not None:
        # A fold with more cases leaves fewer to its refit, whose risks are then lower: pairs across folds are biased.
        scans = [_scan_sample(sample[sample.fold == fold], seed) for fold in np.unique(sample.fold)]
        pairs, pair_counts = np.sum([(scan[0], scan[2] * scan[3]) for scan in scans], axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        estimates = [pairs / pair_counts, precisions / positives]
        for tp, fp in zip(true, false, strict=True):
            tn, fn = negatives - fp, positives - tp
            correlation = (tp * tn - fp * fn) / np.sqrt((tp + fp) * positives * negatives * (tn + fn))
            estimates += [tn / negatives, tp / (tp + fp), 2 * tp / (2 * tp + fp + fn), correlation, tn / (tn + fn)]
    return estimates


def compute_curves(sample: Sample) -> Iterator[Metric]:
    """The false-positive rate and the precision at each percent of sensitivity."""
    if not sample.has_both_outcomes:
        return
    cases, percents, size = sample.case_risks, np.arange(1, 101), sample.size
    thresholds = cases.get_order_statistics(size.events + (-percents * size.events // 100))
    alerts, true = (risks.count_at_least(thresholds) for risks in (sample.risks, cases))
    points = {"false_positive_rate": (alerts - true) / (size.scores - size.events), "curve_precision": true / alerts}
    for metric, values in points.items():
        for point, value in zip(percents / 100, values, strict=True):
            yield sample.size.make_metric(metric, value, stratum=f"sensitivity {point:.2f}", point=point)


def _scan_sample(sample: Sample, seed: int) -> tuple[np.ndarray, ...]:
    patient, weights = sample.patient.astype(np.uint32), get_bootstrap_weights(seed)
    return _scan_thresholds(sample.risk, sample.outcome, patient, sample.count, weights, np.array(SENSITIVITIES))


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _scan_thresholds(
    risk: np.ndarray,
    outcome: np.ndarray,
    patient: np.ndarray,
    count: np.ndarray,
    weights: np.ndarray,
    sensitivities: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Lower the threshold past every score in the ascending `risk`, for all bootstrap draws of `weights` at once."""
    n_blocks, n_draws = weights.shape
    positives = np.zeros(n_draws)
    for case in np.flatnonzero(outcome):
        for draw in range(n_draws):
            positives[draw] += weights[patient[case] % n_blocks, draw] * count[case]
    true, false, pairs, precisions = (np.zeros(n_draws), np.zeros(n_draws), np.zeros(n_draws), np.zeros(n_draws))
    true_at, false_at = np.zeros((len(sensitivities), n_draws)), np.zeros((len(sensitivities), n_draws))
    controls, tie_counts = np.zeros(n_draws, count.dtype), np.zeros((2, n_draws), count.dtype)
    last = len(risk) - 1
    while last >= 0:
        first, has_case = last, outcome[last]
        while first > 0 and risk[first - 1] == risk[last]:
            first -= 1
            has_case |= outcome[first]
        for row in range(first, last + 1):
            counts = tie_counts[np.int64(outcome[row])] if has_case else controls
            patient_weights, repeats = weights[patient[row] % n_blocks], count[row]
            for draw in range(n_draws):
                counts[draw] += patient_weights[draw] * repeats
        last = first - 1
        if not has_case and last >= 0:
            continue
        for draw in range(n_draws):
            tied, cases = tie_counts[0, draw], tie_counts[1, draw]
            pairs[draw] += controls[draw] * true[draw] + tied * (true[draw] + cases / 2)
            true[draw] += cases
            false[draw] += controls[draw] + tied
            precisions[draw] += cases * true[draw] / max(true[draw] + false[draw], 1)
            controls[draw] = tie_counts[0, draw] = tie_counts[1, draw] = 0
        for index in range(len(sensitivities)):
            for draw in range(n_draws):
                if true_at[index, draw] < sensitivities[index] * positives[draw] - 1e-9:
                    true_at[index, draw], false_at[index, draw] = true[draw], false[draw]
    return pairs, precisions, positives, false, true_at, false_at
