"""Piecewise-linear functions of columns, with knots at their quantiles."""

from dataclasses import dataclass, replace
from typing import Self

import numba
import numpy as np
from scipy.special import ndtri

_KNOTS = 33


@dataclass(frozen=True)
class Scaling:
    """`fit` maps each column to a standard normal. scikit-learn's QuantileTransformer is far slower."""

    columns: np.ndarray
    knots: np.ndarray
    scores: np.ndarray
    """[column, knot], both."""
    unknown: np.ndarray
    """The score of a missing value."""

    @classmethod
    def fit(cls, matrix: np.ndarray, columns: np.ndarray, unknown: np.ndarray) -> Self:
        values = np.sort(matrix[columns])
        knots, scores = compute_knots(values, _KNOTS), np.zeros((len(columns), _KNOTS))
        for index, count in enumerate((~np.isnan(values)).sum(1)):
            if len(observed := values[index, :count].astype(np.float64)):
                ranks = np.searchsorted(observed, knots[index], "left") + np.searchsorted(
                    observed, knots[index], "right"
                )
                scores[index] = ndtri(np.clip(ranks / (2 * count), 0.003, 0.997))
        return cls(columns, knots, scores, unknown)

    def remap_columns(self, new_indices: np.ndarray) -> Self:
        return replace(self, columns=new_indices[self.columns])

    def multiply_scores(self, factors: np.ndarray) -> Self:
        return replace(self, scores=self.scores * factors[:, None], unknown=self.unknown * factors)

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        """Map `matrix` [column, time step] to [time step, input]."""
        out = np.empty((len(self.columns), matrix.shape[1]))
        _scale_columns(matrix, self.columns, *self._compute_segments(), self.unknown, out)
        return out.T

    def _compute_segments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the knots, their float32 floors, the scores, and the slope after each knot."""
        knots, scores = np.ascontiguousarray(self.knots), np.ascontiguousarray(self.scores)
        widths, rounded = np.diff(knots), knots.astype(np.float32)
        floors = np.where(rounded > knots, np.nextafter(rounded, -np.inf), rounded)
        return knots, floors, scores, np.divide(np.diff(scores), widths, np.zeros(widths.shape), where=widths > 0)


def compute_knots(values: np.ndarray, knot_count: int) -> np.ndarray:
    """Return evenly spaced quantiles of each row of `values` without its NaN, or 0. `np.nanquantile` is far slower."""
    last = np.maximum((~np.isnan(values)).sum(1, keepdims=True) - 1, 0)
    fraction, index = np.modf(last * np.linspace(0, 1, knot_count))
    index, values = index.astype(int), np.sort(values)
    low, high = (np.take_along_axis(values, at, 1).astype(np.float64) for at in (index, np.minimum(index + 1, last)))
    return np.nan_to_num(low + fraction * (high - low))


@numba.njit(cache=True, nogil=True)
def _scale_columns(
    matrix: np.ndarray,
    columns: np.ndarray,
    knots: np.ndarray,
    floors: np.ndarray,
    scores: np.ndarray,
    slopes: np.ndarray,
    unknown: np.ndarray,
    out: np.ndarray,
) -> None:
    """Find each value's segment by counting the knots below it, which vectorizes, unlike a binary search."""
    segments, starts = np.empty(matrix.shape[1], np.uint32), np.zeros((_KNOTS, 3))
    for index in range(len(columns)):
        values, limits, result = matrix[columns[index]], floors[index], out[index]
        for time_step in range(len(values)):
            value, count = values[time_step], np.uint32(0)
            for knot in range(1, _KNOTS - 1):
                count = np.uint32(count + np.uint32(value > limits[knot]))
            segments[time_step] = count if value == value else np.uint32(_KNOTS - 1)
        for knot in range(_KNOTS - 1):
            starts[knot, 0], starts[knot, 1], starts[knot, 2] = (
                knots[index, knot],
                scores[index, knot],
                slopes[index, knot],
            )
        starts[-1, 1], low, high = unknown[index], knots[index, 0], knots[index, -1]  # NaN has a flat segment
        for time_step in range(len(values)):
            value, segment = np.float64(values[time_step]), segments[time_step]
            value = value if value > low else low
            value = value if value < high else high
            result[time_step] = starts[segment, 1] + (value - starts[segment, 0]) * starts[segment, 2]
