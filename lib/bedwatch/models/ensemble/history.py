"""Summaries of each channel's past at each time step: level, extremes, trend, recency and frequency."""

import numba
import numpy as np

from bedwatch.models.ensemble.timeline import Timeline

_WHOLE_STAY = {
    "latest": "latest",
    "since": "time since the last measurement",
    "count": "number of measurements so far",
    "rate": "number of measurements per hour",
    "first": "first",
    "mean": "mean so far",
    "min": "lowest so far",
    "max": "highest so far",
    "sd": "SD so far",
    "step": "change from the one before",
    "shift": "latest less the mean so far",
}
_RECENT = {
    "count": "number of measurements",
    "mean": "mean",
    "min": "lowest",
    "max": "highest",
    "sd": "SD",
    "change": "change",
}
ASPECTS = _WHOLE_STAY | {
    f"{window}_{name}": f"{label} in the last {{{window}:g}} h"
    for window in ("short", "long")
    for name, label in _RECENT.items()
}
"""Each aspect's display label, in the kernel's order."""
_FIRST_RECENT, _ASPECTS_PER_WINDOW = len(_WHOLE_STAY), len(_RECENT)


def compute_history(
    timeline: Timeline, block: slice, mask: np.ndarray, column_indices: np.ndarray, windows: np.ndarray
) -> np.ndarray:
    """Return [column, time step] for the time steps that `mask` selects from a `block` of whole stays.

    `column_indices` [channel, aspect] holds each summary's column, or -1. The static features follow those columns.
    Missing values are NaN.
    """
    statics, width = timeline.statics[block][mask], column_indices.max(initial=-1) + 1
    out = np.empty((width + statics.shape[1], len(statics)), np.float32)
    out[width:] = statics.T
    ends = np.searchsorted(timeline.channel, np.arange(len(column_indices) + 1, dtype=np.int32))
    # Copies, because Numba compiles again for read-only arrays.
    arguments = (timeline.stay[block], timeline.hours[block].copy(), mask.copy(), windows.copy())
    for channel in np.flatnonzero(column_indices.max(1) >= 0):
        time_step = timeline.time_step[ends[channel] : ends[channel + 1]]
        rows = slice(time_step.searchsorted(block.start), time_step.searchsorted(block.stop))
        readings = timeline.readings[ends[channel] :][rows]
        _fill_history(*arguments, time_step[rows] - block.start, readings, column_indices[channel].copy(), out)
    return out


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _fill_history(
    stay: np.ndarray,
    hours: np.ndarray,
    mask: np.ndarray,
    windows: np.ndarray,
    time_step: np.ndarray,
    readings: np.ndarray,
    column_indices: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each aspect of one channel to its row of `out` in `column_indices`, unless that is -1."""
    count, mean, sd, low, high, latest = (
        readings[:, 0],
        readings[:, 1],
        readings[:, 2],
        readings[:, 3],
        readings[:, 4],
        readings[:, 5],
    )
    # Running totals about the stay's first mean, which keeps their precision.
    total, sums, squares = np.zeros(len(time_step) + 1), np.zeros(len(time_step) + 1), np.zeros(len(time_step) + 1)
    now, oldest = np.empty(len(column_indices)), np.zeros(len(windows), np.int64)
    start, end, column, lowest, highest, began = 0, 0, 0, np.inf, -np.inf, 0.0
    summarized_end = 0
    for row in range(len(stay)):
        if row == 0 or stay[row] != stay[row - 1]:
            start, lowest, highest, began = end, np.inf, -np.inf, hours[row]
            oldest[:] = end
            total[end] = sums[end] = squares[end] = 0
            now[:] = np.nan
            now[2] = now[3] = now[_FIRST_RECENT] = now[_FIRST_RECENT + _ASPECTS_PER_WINDOW] = 0
        if end < len(time_step) and time_step[end] == row:
            offset = np.float64(mean[end]) - mean[start]
            total[end + 1], sums[end + 1] = total[end] + count[end], sums[end] + count[end] * offset
            squares[end + 1] = squares[end] + count[end] * offset**2 + (count[end] - 1) * np.float64(sd[end]) ** 2
            lowest, highest, end = min(lowest, low[end]), max(highest, high[end]), end + 1
        if not mask[row]:
            continue
        if end > start:
            value, centre, n = np.float64(latest[end - 1]), np.float64(mean[start]), total[end]
            now[1], now[3] = hours[row] - hours[time_step[end - 1]], n / (hours[row] - began + 1)
            has_new_reading, summarized_end = end != summarized_end, end
            if has_new_reading:
                now[0], now[2], now[4], now[5], now[6], now[7] = (
                    value,
                    n,
                    centre,
                    centre + sums[end] / n,
                    lowest,
                    highest,
                )
                now[8] = _compute_sd(n, sums[end], squares[end])
                now[9] = value - latest[end - 2] if end - start > 1 else np.nan
                now[10] = value - now[5] if n > 1 else np.nan
            for window in range(len(windows)):
                has_changed = has_new_reading
                while oldest[window] < end and hours[row] - hours[time_step[oldest[window]]] > windows[window] - 1e-6:
                    oldest[window] += 1
                    has_changed = True
                if not has_changed:
                    continue
                since, at = oldest[window], _FIRST_RECENT + _ASPECTS_PER_WINDOW * window
                now[at] = n = total[end] - total[since]
                if since == end:  # no reading in the window: carry the last value forward
                    now[at + 1] = now[at + 2] = now[at + 3] = value
                    now[at + 4] = now[at + 5] = np.nan
                    continue
                minimum, maximum = low[since], high[since]
                for reading in range(since + 1, end):
                    minimum, maximum = min(minimum, low[reading]), max(maximum, high[reading])
                now[at + 1], now[at + 2], now[at + 3] = centre + (sums[end] - sums[since]) / n, minimum, maximum
                now[at + 4] = _compute_sd(n, sums[end] - sums[since], squares[end] - squares[since])
                now[at + 5] = value - (latest[since - 1] if since > start else centre) if total[end] > 1 else np.nan
        for aspect in range(len(column_indices)):
            if column_indices[aspect] >= 0:
                out[np.uint64(column_indices[aspect]), np.uint64(column)] = now[aspect]
        column += 1


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _compute_sd(count: float, total: float, squares: float) -> float:
    return np.sqrt(max(squares - total**2 / count, 0) / (count - 1)) if count > 1 else np.nan
