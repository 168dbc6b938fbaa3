"""Bins of equal relative width, whose number is bounded. They are nested, so the order of merging does not matter."""

import numpy as np

MAX_EXACT_VALUES = 1 << 18
"""A merged `Sample` of up to this many scores, or `Distribution` of up to this many distinct values, is exact."""


def assign_bins(values: np.ndarray, max_bins: int, min_shift: int) -> tuple[np.ndarray, int]:
    """Return each value's bin, and the fewest low bits, from `min_shift`, to drop so as to leave at most `max_bins`.

    Between 0.5 and 1 the width is relative to 1 - value, so that bins of probabilities are about even in log odds.
    """
    is_near_one = (values > 0.5) & (values < 1)
    keys = np.where(is_near_one, (values.clip(0, 1) - 1) * 2.0**1000, values + 0.0).view(np.uint64)
    sorted_keys, shift = np.sort(keys), min_shift
    differences = sorted_keys[1:] ^ sorted_keys[:-1]
    if len(differences) >= max_bins:
        shift = max(shift, int(np.partition(differences, -max_bins)[-max_bins]).bit_length())
    return keys >> np.uint64(shift), shift
