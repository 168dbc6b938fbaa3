"""Seeded simulations of hospitals' deaths, for the false-signal rates of the funnel plot and the CUSUM."""

import numpy as np
from scipy.special import expit

from bedwatch.statistics.cusum import compute_cusum, compute_cusum_threshold
from bedwatch.statistics.funnel import Funnel


def simulate_funnel_signals(repeat_count, hospital_count, median_expected, variation, first_ratio=1, seed=0):
    """Return [repeat, hospital, coverage of 95% or 99.8%]: whether the ratio is outside the limits.

    True ratios are log-normal, with the SD `variation` of their logarithm, and not gamma as the funnel assumes.
    """
    rng, is_outside = np.random.default_rng(seed), np.empty((repeat_count, hospital_count, 2), bool)
    for repeat in range(repeat_count):
        expected = median_expected * rng.lognormal(0, 0.5, hospital_count)
        ratios = rng.lognormal(0, variation, hospital_count)
        expected[0], ratios[0] = median_expected, ratios[0] * first_ratio
        observed = rng.poisson(ratios * expected)
        funnel = Funnel.fit(observed, expected)
        for index, coverage in enumerate((0.95, 0.998)):
            low, high = funnel.compute_limits(expected, coverage)
            is_outside[repeat, :, index] = (observed / expected <= low) | (observed / expected >= high)
    return is_outside


def simulate_cusum_signals(admission_count, mean_log_odds, deaths_per_false_signal, odds_ratio=1, seed=0):
    """Return the number of signals, and the expected deaths."""
    rng, threshold = np.random.default_rng(seed), compute_cusum_threshold(deaths_per_false_signal)
    log_odds = rng.normal(mean_log_odds, 1.3, admission_count)
    died, risk = rng.random(admission_count) < expit(log_odds + np.log(odds_ratio)), expit(log_odds)
    return int((compute_cusum(died, risk, threshold) >= threshold).sum()), risk.sum()
