"""95% confidence intervals whose sampling unit is the patient, not the score."""

from bisect import bisect_left
from functools import cache

import numpy as np
from scipy import special

from bedwatch.statistics.distribution import Distribution

Interval = tuple[float | None, float | None, float | None]
"""An estimate, and its lower and upper confidence limits."""
Z = 1.959964
MIN_CASES = 5
"""With fewer patients who have the outcome, an interval is unreliable and is omitted."""
_RESAMPLES, PATIENT_BLOCKS = 255, 16_384


@cache
def get_bootstrap_weights(seed: int) -> np.ndarray:
    """Return Poisson weights as [patient number modulo PATIENT_BLOCKS, draw]. Draw 0 is the unweighted sample.

    Blocks of patients are as independent as patients are, and keep this table in the CPU cache.
    """
    weights = np.random.default_rng(seed).poisson(1, (PATIENT_BLOCKS, _RESAMPLES + 1)).astype(np.uint8)
    weights[:, 0] = 1
    return weights


def from_draws(value: float, draws: np.ndarray) -> Interval:
    """For a `value` in [0, 1]. The SD of `draws` is taken in log odds, which are near normal even with few cases."""
    draws = draws[np.isfinite(draws)]
    if len(draws) < _RESAMPLES / 2:
        return value, None, None
    if not (0 < value < 1 and draws.min() > 0 and draws.max() < 1):
        return value, np.quantile(draws, 0.025), np.quantile(draws, 0.975)
    margin = Z * special.logit(draws).std(ddof=1)
    return value, special.expit(special.logit(value) - margin), special.expit(special.logit(value) + margin)


def sum_by_block(patient: np.ndarray, *quantities: np.ndarray | None) -> np.ndarray:
    """Return [quantity, block]: the sums by `patient` modulo PATIENT_BLOCKS. A quantity of None counts the rows."""
    block = (patient % PATIENT_BLOCKS).astype(np.intp)
    return np.array([np.bincount(block, values) for values in quantities], np.float64)


def resample_totals(by_block: np.ndarray, seed: int) -> np.ndarray:
    """Sum the result of `sum_by_block` with each draw's bootstrap weights. Returns [quantity, draw]."""
    return by_block @ get_bootstrap_weights(seed)[: by_block.shape[1]].astype(np.float64)


def estimate_difference(draws: np.ndarray, case_count: int) -> Interval:
    """Return `draws[0]` with Student's interval from the SD of the other draws, for `case_count` patients' cases."""
    value, draws = float(draws[0]), draws[1:][np.isfinite(draws[1:])]
    if case_count < MIN_CASES or len(draws) < _RESAMPLES / 2:
        return value, None, None
    margin = special.stdtrit(case_count - 1, 0.975) * draws.std(ddof=1)
    return value, value - margin, value + margin


def estimate_ratio(totals: np.ndarray, bases: np.ndarray) -> Interval:
    """Estimate sum(`totals`) / sum(`bases`), from one entry per patient, with an interval on the log scale."""
    if not bases.sum():
        return None, None, None
    value = float(totals.sum() / bases.sum())
    if (patients := np.count_nonzero(totals)) < MIN_CASES:
        return value, None, None
    margin = special.stdtrit(patients - 1, 0.975) * _compute_standard_error(totals, bases) / value
    return value, value * np.exp(-margin), value * np.exp(margin)


def estimate_signed_ratio(totals: np.ndarray, bases: np.ndarray) -> Interval:
    """As `estimate_ratio`, with a symmetric interval, since `totals` may be negative."""
    if not bases.sum():
        return None, None, None
    value, margin = float(totals.sum() / bases.sum()), Z * _compute_standard_error(totals, bases)
    return (value, value - margin, value + margin) if np.count_nonzero(bases) >= MIN_CASES else (value, None, None)


def estimate_proportion(successes: np.ndarray, trials: np.ndarray) -> Interval:
    """Wilson's interval from per-patient counts, with the effective sample size under clustering by patient."""
    if not trials.sum():
        return None, None, None
    value, error = float(successes.sum() / trials.sum()), _compute_standard_error(successes, trials)
    patients = np.count_nonzero(trials)
    if patients < MIN_CASES:
        return value, None, None
    shrinkage = Z**2 / (min(value * (1 - value) / error**2, trials.sum()) if error else patients)
    margin = np.sqrt(shrinkage * value * (1 - value) + shrinkage**2 / 4)
    return value, (value + shrinkage / 2 - margin) / (1 + shrinkage), (value + shrinkage / 2 + margin) / (1 + shrinkage)


def estimate_count_ratios(observed: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each ratio of `observed` to `expected`, and the limits of its exact Poisson interval."""
    low = np.where(observed > 0, special.gammaincinv(observed, 0.025), 0)
    return observed / expected, low / expected, special.gammaincinv(observed + 1, 0.975) / expected


def estimate_median(values: Distribution) -> Interval:
    """Estimate the median of independent `values`, with an interval from their order statistics."""
    if not (size := values.size):
        return None, None, None
    rank = bisect_left(range(size), 0.025, key=lambda count: special.bdtr(count, size, 0.5))
    median, (low, high) = (
        float(values.compute_quantiles(0.5)),
        values.get_order_statistics([rank - 1, size - max(rank, 1)]),
    )
    return (median, low, high) if rank else (median, None, None)


def _compute_standard_error(totals: np.ndarray, bases: np.ndarray) -> float:
    return float(np.linalg.norm(totals - totals.sum() / bases.sum() * bases) / bases.sum())
