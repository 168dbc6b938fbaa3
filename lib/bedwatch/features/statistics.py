"""Each variable's count, mean, SD, minimum, maximum and last value in each period, with carry-forward."""

import numba
import numpy as np


@numba.njit(cache=True, nogil=True, error_model="numpy")
def compute_period_statistics(
    row_offsets: np.ndarray,
    end_second: np.ndarray,
    period_seconds: int,
    series_stay: np.ndarray,
    series_variable: np.ndarray,
    series_offsets: np.ndarray,
    observed: np.ndarray,
    available: np.ndarray,
    value: np.ndarray,
    statistics: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fill `statistics`, of shape [variable, statistic, row]. Return each series' first result and its row (-1 if none
    counts), and the second of each row's latest observation of any variable.

    A result counts in the period in which it became available. An empty period takes the latest observation available
    by then, and NaN before the first. A series whose variable is -1 is skipped.
    """
    for variable in range(len(statistics)):
        for statistic in range(6):
            statistics[variable, statistic].fill(0 if statistic in (0, 2) else np.nan)
    first_value = np.zeros(len(series_stay), np.float32)
    first_row = np.full(len(series_stay), -1)
    last_observed = np.full(len(end_second), np.nan)

    max_rows = 0
    for stay in range(len(row_offsets) - 1):  # Numba takes 3 s to compile np.diff
        max_rows = max(max_rows, row_offsets[stay + 1] - row_offsets[stay])
    count, newest = np.empty(max_rows, np.int64), np.empty(max_rows, np.int64)
    mean, squares, low, high = (np.empty(max_rows), np.empty(max_rows), np.empty(max_rows), np.empty(max_rows))
    for series in range(len(series_stay)):
        if series_variable[series] < 0:
            continue
        base = row_offsets[series_stay[series]]
        periods = row_offsets[series_stay[series] + 1] - base
        count[:periods] = 0
        first, last_second = np.int64(-1), end_second[base + periods - 1]
        # Unsigned indices need no wraparound check, and a 32-bit division is the fastest.
        for i in range(np.uint64(series_offsets[series]), np.uint64(series_offsets[series + 1])):
            second, result = available[i], value[i]
            if second > last_second:
                continue
            index = np.uint32(max(second - 1, 0)) // np.uint32(period_seconds)
            if first < 0 or second < available[first]:
                first, first_value[series], first_row[series] = np.int64(i), result, base + index
            count[index] += 1
            if count[index] == 1:
                mean[index], squares[index], low[index], high[index], newest[index] = result, 0.0, result, result, i
                continue
            delta = result - mean[index]  # Welford's update, exact for equal values
            mean[index] += delta / count[index]
            squares[index] += delta * (result - mean[index])
            low[index], high[index] = min(low[index], result), max(high[index], result)
            if observed[i] > observed[newest[index]] or second >= available[newest[index]]:
                newest[index] = i

        output = statistics[series_variable[series]]
        latest = -1
        for p in range(periods):
            row = base + p
            if count[p]:
                output[0, row], output[1, row], output[3, row], output[4, row] = count[p], mean[p], low[p], high[p]
                output[2, row] = np.sqrt(squares[p] / max(count[p] - 1, 1))
                if latest < 0 or observed[newest[p]] >= observed[latest]:
                    latest = newest[p]
            elif latest >= 0:
                output[1, row] = output[3, row] = output[4, row] = value[latest]
            if latest >= 0:
                output[5, row] = value[latest]
                last_observed[row] = np.fmax(last_observed[row], observed[latest])
    return first_value, first_row, last_observed
