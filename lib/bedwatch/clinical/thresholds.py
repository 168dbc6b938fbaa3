"""The outcome `threshold`: times in which a value is abnormal for a fraction of some duration."""

import numpy as np

from bedwatch.labels import make_second_keys, split_second_keys
from bedwatch.study.outcome_definitions import DefinitionSettings

type Intervals = tuple[np.ndarray, np.ndarray]
"""Start and end keys, as from `make_second_keys`, in order. An interval excludes its end."""

_DEFAULT_GAP_MINUTES = 120
_MAX_JITTER_FACTOR = 1.5


def find_variable_intervals(
    rule: DefinitionSettings, stay: np.ndarray, second: np.ndarray, value: np.ndarray
) -> Intervals:
    """Return the abnormal intervals of results that are sorted by `stay` and `second`."""
    max_gap = round((rule.max_gap_minutes or _DEFAULT_GAP_MINUTES) * 60)
    return _find_intervals(make_second_keys(stay, second), is_abnormal(rule, value), max_gap, max_gap)


def find_signal_intervals(rule: DefinitionSettings, values: np.ndarray, max_hold_seconds: int) -> Intervals:
    """Return the abnormal intervals, as indices, of `values`: one for each second, with NaN between samples."""
    second = np.flatnonzero(~np.isnan(values))
    if rule.max_gap_minutes:
        max_gap = hold = round(rule.max_gap_minutes * 60)
    else:
        hold = int(np.median(np.diff(second))) if len(second) > 1 else 1
        max_gap = int(hold * _MAX_JITTER_FACTOR)
    abnormal_mask = is_abnormal(rule, values[second])
    return _find_intervals(second, abnormal_mask, min(max_gap, max_hold_seconds), min(hold, max_hold_seconds))


def is_abnormal(rule: DefinitionSettings, values: np.ndarray) -> np.ndarray:
    """The limits take the type of `values`, so that a float32 sample equals the limit that it was written as."""
    limits = [
        (rule.below, np.less),
        (rule.at_most, np.less_equal),
        (rule.above, np.greater),
        (rule.at_least, np.greater_equal),
    ]
    return np.all([compare(values, limit) for limit, compare in limits if limit is not None], axis=0)


def _find_intervals(keys: np.ndarray, abnormal_mask: np.ndarray, max_gap: int, hold: int) -> Intervals:
    """A sample lasts until the next one if that is within `max_gap` seconds, and otherwise for `hold`."""
    gaps = np.diff(keys, append=keys[-1:] + max_gap + 1)
    starts, ends = keys[abnormal_mask], (keys + np.where(gaps <= max_gap, gaps, hold))[abnormal_mask]
    return _merge_intervals(starts, ends)


def _merge_intervals(starts: np.ndarray, ends: np.ndarray) -> Intervals:
    """Merge the intervals that overlap or touch."""
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    is_first = starts > np.append(starts[:1] - 1, ends[:-1])
    return starts[is_first], ends[np.roll(is_first, -1)]


def find_sustained_intervals(rule: DefinitionSettings, intervals: Intervals, stay_seconds: np.ndarray) -> Intervals:
    """Return the abnormal time of each window that has enough of it, from its first abnormal value to its last.

    `stay_seconds` has each stay's length, or NaN while it is open. No value lasts beyond it.
    """
    stay, _ = split_second_keys(intervals[0])
    stay_ends = make_second_keys(stay, np.nan_to_num(stay_seconds[stay], nan=2**30).round())
    is_in_stay = intervals[0] <= stay_ends
    starts, ends = _merge_intervals(intervals[0][is_in_stay], np.minimum(intervals[1], stay_ends)[is_in_stay])
    duration, totals = max(round(rule.minutes * 60), 1), np.append(0, np.cumsum(ends - starts))
    # Sliding a window to an interval's start, or until it barely reaches its last interval, loses no abnormal time.
    window_starts, index = np.append(starts, starts + 1 - duration), np.tile(np.arange(len(starts)), 2)
    first = np.minimum(np.searchsorted(ends, window_starts, "right"), index)
    last = np.searchsorted(starts, window_starts + duration) - 1
    outside = (window_starts - starts[first]).clip(0) + (ends[last] - window_starts - duration).clip(0)
    is_sustained = totals[last + 1] - totals[first] - outside >= rule.minutes * 60 * rule.fraction - 1e-6
    return _merge_intervals(starts[first[is_sustained]], ends[last[is_sustained]])
