"""Each feature minus the infant's baseline: the median of its first 48 hours, or of the hours so far."""

import numba
import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.features.sepsis_table import HRV_FEATURES, SEPSIS_COLUMNS, WINDOW_SECONDS
from bedwatch.models.common.feature_rows import get_stay_numbers
from bedwatch.schemas import STAY_KEY

BASELINE_HOURS = 48
COLUMNS = [*STAY_KEY, "hours", "hrv_source", *SEPSIS_COLUMNS]


def compute_changes(features: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the changes [row, feature], with 0 for a gap, and which rows contribute to a baseline.

    `features` must be sorted by stay and time. A feature's 48 hours start with its first value. Variability from beats
    and from a monitor's averaged rate differ widely, so they have separate baselines.
    """
    rows = pl.DataFrame(features.select(COLUMNS))
    from_beats = rows["hrv_source"].eq_missing("beats")
    values = rows.select(list(SEPSIS_COLUMNS)).to_numpy(order="fortran").astype(np.float32, copy=False).T
    out, in_baseline = _compute_changes(
        values, get_stay_numbers(features), rows["hours"].to_numpy(), from_beats.to_numpy(), len(HRV_FEATURES)
    )
    return out.T, in_baseline


@numba.njit(cache=True, nogil=True)
def _compute_changes(
    values: np.ndarray, stay: np.ndarray, hours: np.ndarray, from_beats: np.ndarray, hrv_features: int
) -> tuple[np.ndarray, np.ndarray]:
    out, in_baseline = np.zeros(values.shape, np.float32), np.zeros(len(stay), np.bool_)
    ordered = np.empty((2, BASELINE_HOURS * 3600 // WINDOW_SECONDS))
    counts, since = np.zeros(2, np.int64), np.zeros(2)
    for feature in range(len(values)):
        for row, value in enumerate(values[feature]):
            if row == 0 or stay[row] != stay[row - 1]:
                counts[:] = 0
            if np.isnan(value):
                continue
            source = int(from_beats[row] and feature < hrv_features)
            sorted_values, count = ordered[source], counts[source]
            if count == 0:
                since[source] = hours[row]
            if hours[row] - since[source] < BASELINE_HOURS and count < len(sorted_values):
                index = count
                while index and sorted_values[index - 1] > value:
                    sorted_values[index], index = sorted_values[index - 1], index - 1
                sorted_values[index], count, in_baseline[row] = value, count + 1, True
                counts[source] = count
            out[feature, row] = value - (sorted_values[(count - 1) // 2] + sorted_values[count // 2]) / 2
    return out, in_baseline
