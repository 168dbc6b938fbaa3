"""Pairs two series of scores in time, and finds the thresholds at which a series has another's alarm count."""

from collections.abc import Callable

import numba
import numpy as np

from bedwatch.statistics.distribution import Distribution

_THRESHOLDS_PER_PASS = 64
_RANK_FACTORS = np.exp(np.linspace(-1, 1, 21))
"""The thresholds between which a bootstrap draw interpolates, as multiples of the estimate's number of alerts."""


@numba.njit(cache=True, nogil=True)
def match_score_times(first: np.ndarray, second: np.ndarray, max_lag_seconds: float) -> np.ndarray:
    """Return [pair, side]: the indices of the paired scores in `first` and `second`, sorted keys of stay and second.

    A pair forms as soon as both sides have an unpaired score, from the latest of each, so it depends on no later
    score. The two are at most `max_lag_seconds` apart, and at most half the longer of their gaps to their own side's
    previous scores: otherwise two series of equal frequency could be paired almost a whole gap apart.
    """
    pairs = np.empty((min(len(first), len(second)), 2), np.int64)
    pair_count = first_end = second_end = first_paired = second_paired = 0
    while first_end < len(first) or second_end < len(second):
        is_first_next = second_end == len(second) or (first_end < len(first) and first[first_end] < second[second_end])
        now = first[first_end] if is_first_next else second[second_end]
        while first_end < len(first) and first[first_end] == now:
            first_end += 1
        while second_end < len(second) and second[second_end] == now:
            second_end += 1
        if first_end > first_paired and second_end > second_paired:
            left, right = first_end - 1, second_end - 1
            # Keys of different stays are over 2**31 apart, so a stay's first score has no limit from its gap.
            gap = max(first[left] - first[left - 1], second[right] - second[right - 1]) if left and right else np.inf
            if abs(first[left] - second[right]) <= min(max_lag_seconds, gap / 2):
                pairs[pair_count, 0], pairs[pair_count, 1] = left, right
                pair_count, first_paired, second_paired = pair_count + 1, first_end, second_end
    return pairs[:pair_count]


def select_matching_thresholds(
    risks: Distribution, count_alarms: Callable[[np.ndarray], np.ndarray], alarm_count: float
) -> np.ndarray:
    """Return descending thresholds around the highest of `risks` that raises `alarm_count`, and the two extremes.

    `count_alarms` gives the count at each of several thresholds, since each call is a pass over the scores.
    """
    descending = np.append(np.inf, risks.values[::-1])
    low, high = 0, len(descending)
    while low < high:
        indices = np.unique(np.linspace(low, high - 1, _THRESHOLDS_PER_PASS).astype(int))
        is_enough = count_alarms(descending[indices]) >= alarm_count
        low, high = indices[~is_enough].max(initial=low - 1) + 1, indices[is_enough].min(initial=high)
    rank = risks.count_at_least(descending[low - 1]) + 1 if low else 0
    ranks = np.array([rank - 1, rank, *rank * _RANK_FACTORS, risks.size]).round().astype(int).clip(0, risks.size)
    return np.append(np.inf, np.unique(risks.get_order_statistics(risks.size - ranks[ranks > 0]))[::-1])
