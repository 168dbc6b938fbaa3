"""Hours of exposure to drugs or to a care setting, from the data available at the end of each period."""

from dataclasses import dataclass

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bedwatch.features.grid import Grid

SINGLE_DOSE_SECONDS = 3600
_NEVER = 2**31 - 1


@dataclass(frozen=True)
class Exposure:
    """An entry for each row and group that the stay has been exposed to so far, in order of row and group."""

    offsets: np.ndarray
    """Row i has the entries from offsets[i] up to offsets[i + 1]."""
    group: pa.Array
    hours: np.ndarray
    periods: np.ndarray
    fraction: np.ndarray


def compute_exposure(grid: Grid, spans: pa.Table, group: str) -> Exposure:
    """Aggregate `spans` by their column `group`. Overlapping spans of one `name` merge; different names add up."""
    (groups, group_code), (_, name_code) = _encode_strings(spans[group]), _encode_strings(spans["name"])
    stay = spans["stay"].to_numpy()
    start, stop, available = (
        pc.fill_null(spans[key], _NEVER).to_numpy().astype(np.int64) for key in ("start", "stop", "available")
    )
    order = np.lexsort([start, (stay * len(groups) + group_code) * (name_code.max(initial=0) + 1) + name_code])
    stay, group_code, period_counts = stay[order], group_code[order], np.diff(grid.offsets)
    run_starts = np.flatnonzero(np.diff(stay * len(groups) + group_code, prepend=-1))
    columns = (column[order] for column in (name_code, start, stop, available, spans["ongoing"].to_numpy()))
    seconds, max_periods = np.zeros(period_counts[stay[run_starts]].sum(), np.int64), period_counts.max()
    _sum_exposed_seconds(seconds, grid.offsets, grid.end_second, grid.seconds, max_periods, run_starts, stay, *columns)
    offsets, code, *amounts = _build_row_entries(grid.offsets, stay[run_starts], group_code[run_starts], seconds)
    return Exposure(offsets, groups.take(code), *amounts)


def _encode_strings(strings: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Return the sorted distinct `strings`, and each string's index among them."""
    distinct = pc.unique(strings).sort()
    return distinct, pc.index_in(strings, distinct).to_numpy().astype(np.int64)


@numba.njit(cache=True, nogil=True)
def _sum_exposed_seconds(
    seconds: np.ndarray,
    row_offsets: np.ndarray,
    end_second: np.ndarray,
    period_seconds: int,
    max_periods: int,
    run_starts: np.ndarray,
    stay: np.ndarray,
    name: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    available: np.ndarray,
    ongoing: np.ndarray,
) -> None:
    """Add to `seconds` the exposed seconds per period of each run of spans of one stay and group, concatenated."""
    covered, covered_by, filled = np.empty(max_periods, np.int64), np.empty(max_periods, np.int64), 0
    for run, first in enumerate(run_starts):
        last = run_starts[run + 1] if run + 1 < len(run_starts) else len(stay)
        base, end = row_offsets[stay[first]], row_offsets[stay[first] + 1]
        total, filled = seconds[filled : filled + end - base], filled + end - base
        covered_by[: end - base] = -1
        for i in range(first, last):
            # An order that stops as it starts is a single dose.
            is_single = stop[i] == start[i] or (stop[i] == _NEVER and not ongoing[i])
            span_end = start[i] + SINGLE_DOSE_SECONDS if is_single else stop[i]
            for p in range(max(available[i] - 1, 0) // period_seconds, end - base):
                now, period_start = end_second[base + p], p * period_seconds
                if available[i] > now or period_start >= span_end:
                    break
                # Before its stop time, an order is indistinguishable from one that has no stop time.
                until = span_end if span_end <= now or ongoing[i] else start[i] + SINGLE_DOSE_SECONDS
                until = min(until, now)
                since = max(start[i], period_start, covered[p] if covered_by[p] == name[i] else 0)
                if until > since:
                    total[p] += until - since
                    covered[p], covered_by[p] = until, name[i]


@numba.njit(cache=True, nogil=True)
def _build_row_entries(
    row_offsets: np.ndarray, stay: np.ndarray, group: np.ndarray, seconds: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the fields of `Exposure`, from the `stay`, `group` and `seconds` of each run of spans."""
    offsets, cursor = np.zeros(row_offsets[-1] + 1, np.int32), 0
    for stay_index in stay:
        was_exposed = False
        for row in range(row_offsets[stay_index], row_offsets[stay_index + 1]):
            was_exposed |= seconds[cursor] > 0
            offsets[row + 1] += was_exposed
            cursor += 1
    for row in range(1, len(offsets)):  # Numba takes 2 s to compile the assignment of an array to a slice
        offsets[row] += offsets[row - 1]

    groups, periods = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.int32)
    hours, fractions = np.empty(offsets[-1], np.float32), np.empty(offsets[-1], np.float32)
    next_entry, cursor = offsets.copy(), 0
    for run, stay_index in enumerate(stay):
        exposed = 0
        for period, row in enumerate(range(row_offsets[stay_index], row_offsets[stay_index + 1]), 1):
            exposed += seconds[cursor] > 0
            if exposed:
                entry = next_entry[row]
                groups[entry], hours[entry] = group[run], seconds[cursor] / 3600
                periods[entry], fractions[entry] = exposed, exposed / period
                next_entry[row] += 1
            cursor += 1
    return offsets, groups, hours, periods, fractions
