"""A risk-adjusted CUSUM chart for a rise in the odds of an outcome."""

import math
from itertools import accumulate

import numpy as np
from scipy import optimize

ODDS_RATIO = 2
"""The rise that the chart is most sensitive to."""


def compute_cusum_threshold(events_per_false_signal: float) -> float:
    """Return the threshold that signals falsely at most once in this many expected events, whatever the risks.

    By Wald's bound, a run to the threshold h accumulates a Kullback-Leibler divergence of at least exp(h) - h - 1 on
    average. A patient's divergence is at most their risk times ODDS_RATIO - 1 - log(ODDS_RATIO).
    """
    divergence = events_per_false_signal * (ODDS_RATIO - 1 - math.log(ODDS_RATIO))
    return optimize.brentq(lambda threshold: math.expm1(threshold) - threshold - divergence, 0, 50)


def compute_cusum(outcome: np.ndarray, risk: np.ndarray, threshold: float) -> np.ndarray:
    """Return the cumulative log-likelihood ratio after each patient. It restarts from 0 after reaching `threshold`."""
    weights = outcome * math.log(ODDS_RATIO) - np.log1p(risk * (ODDS_RATIO - 1))
    totals = accumulate(weights.tolist(), lambda total, weight: max(total * (total < threshold) + weight, 0), initial=0)
    return np.fromiter(totals, np.float64)[1:]
