"""Compiled searches in the results and drug orders of a batch of stays. Times are seconds since a stay's start.

A query is a stay, a window of observation times from `since` to `until` inclusive, and the time `now`. It sees only
the rows that are available by `now`. Stay i has the rows from `starts[i]` up to `ends[i]`, in order of observation.
"""

import numba
import numpy as np

NEVER = 2**31 - 1


@numba.njit(cache=True, nogil=True, inline="always")
def _find_first_after(observed: np.ndarray, low: int, high: int, second: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        if observed[middle] <= second:
            low = middle + 1
        else:
            high = middle
    return low


@numba.njit(cache=True, nogil=True)
def find_ranges(
    starts: np.ndarray, ends: np.ndarray, observed: np.ndarray, stay: np.ndarray, since: np.ndarray, until: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index range of each query's window, whatever the availability of its results."""
    low, high = np.empty(len(stay), np.int64), np.empty(len(stay), np.int64)
    for query in range(len(stay)):
        low[query] = _find_first_after(observed, starts[stay[query]], ends[stay[query]], since[query] - 1)
        high[query] = _find_first_after(observed, low[query], ends[stay[query]], until[query])
    return low, high


@numba.njit(cache=True, nogil=True)
def expand_ranges(
    available: np.ndarray, low: np.ndarray, high: np.ndarray, now: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the query and the index of each available result in the ranges."""
    size = (high - low).sum()
    queries, indices, count = np.empty(size, np.int64), np.empty(size, np.int64), 0
    for query in range(len(low)):
        for index in range(low[query], high[query]):
            if available[index] <= now[query]:
                queries[count], indices[count] = query, index
                count += 1
    return queries[:count], indices[:count]


@numba.njit(cache=True, nogil=True)
def find_last_results(
    starts: np.ndarray,
    ends: np.ndarray,
    observed: np.ndarray,
    available: np.ndarray,
    stay: np.ndarray,
    since: np.ndarray,
    until: np.ndarray,
    now: np.ndarray,
) -> np.ndarray:
    """Return the index of each window's last result, or -1. Of several at one time, the last reported counts."""
    indices = np.full(len(stay), -1, np.int64)
    for query in range(len(stay)):
        start, best = starts[stay[query]], -1
        for index in range(_find_first_after(observed, start, ends[stay[query]], until[query]) - 1, start - 1, -1):
            if observed[index] < (since[query] if best < 0 else observed[best]):
                break
            if available[index] <= now[query] and (best < 0 or available[index] > available[best]):
                best = index
        indices[query] = best
    return indices


@numba.njit(cache=True, nogil=True)
def find_maxima(queries: np.ndarray, values: np.ndarray, query_count: int) -> np.ndarray:
    """Return the highest of each query's `values`, or NaN."""
    maxima = np.full(query_count, np.nan)
    for index, query in enumerate(queries):
        if values[index] > maxima[query] or np.isnan(maxima[query]):
            maxima[query] = values[index]
    return maxima


@numba.njit(cache=True, nogil=True)
def compute_hourly_rates(
    observed: np.ndarray,
    available: np.ndarray,
    amount: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    since: np.ndarray,
    now: np.ndarray,
    min_seconds: float,
) -> np.ndarray:
    """Return the amount per hour in each range, or NaN if its results span under `min_seconds`.

    The rate starts at the last result by `since`, or else at the range's first. That result's own amount is excluded.
    """
    rates = np.full(len(low), np.nan)
    for query in range(len(low)):
        first, last, total = NEVER, NEVER, 0.0
        for index in range(low[query], high[query]):
            if available[index] > now[query]:
                continue
            last = observed[index]
            if first == NEVER or last <= max(since[query], first):
                first = last
            else:
                total += amount[index]
        if last > first and last - first >= min_seconds:
            rates[query] = total / (last - first) * 3600
    return rates


@numba.njit(cache=True, nogil=True)
def find_exposure(
    offsets: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    available: np.ndarray,
    ongoing: np.ndarray,
    dose_seconds: int,
    stay: np.ndarray,
    since: np.ndarray,
    until: np.ndarray,
    now: np.ndarray,
) -> np.ndarray:
    """Return whether an order runs at any time in each window. A stop is unknown before it happens."""
    is_exposed = np.zeros(len(stay), np.bool_)
    for query in range(len(stay)):
        for index in range(offsets[stay[query]], offsets[stay[query] + 1]):
            if available[index] > now[query] or start[index] > until[query]:
                continue
            end = stop[index] if stop[index] <= now[query] else NEVER if ongoing[index] else start[index]
            if end == start[index]:
                end += dose_seconds
            if end > since[query]:
                is_exposed[query] = True
                break
    return is_exposed
