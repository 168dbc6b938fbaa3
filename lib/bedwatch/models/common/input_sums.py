"""The kernel of `sum_attributions`."""

import numba
import numpy as np


@numba.njit(cache=True, nogil=True)
def sum_by_input(attributions: np.ndarray, input_index: np.ndarray, input_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each input's total and its first largest aspect, as [input, score]."""
    shape = input_count, attributions.shape[1]
    totals, maxima, largest = np.zeros(shape), np.empty(shape), np.empty(shape, np.int64)
    is_seen = np.zeros(input_count, np.bool_)
    for aspect, index in enumerate(input_index):
        is_first, is_seen[index] = not is_seen[index], True
        for score in range(shape[1]):
            attribution = attributions[aspect, score]
            is_largest = is_first | (attribution > maxima[index, score])
            totals[index, score] += attribution
            maxima[index, score] = attribution if is_largest else maxima[index, score]
            largest[index, score] = aspect if is_largest else largest[index, score]
    return totals, largest
