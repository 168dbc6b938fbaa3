"""Sample entropy (Richman and Moorman 2000) with m = 2, comparing 64 pairs of templates in each operation."""

import numba
import numpy as np

_ONE, _TOP_BIT = np.uint64(1), np.uint64(63)


def compute_sample_entropy(values: np.ndarray, tolerance: float, order: np.ndarray | None = None) -> float:
    """Templates match if corresponding `values` differ by at most `tolerance`. NaN if none of length 3 match.

    `order` is `np.argsort(values)`, if the caller has computed it.
    """
    pairs, triples = _count_matches(values, np.argsort(values) if order is None else order, tolerance)
    return np.log(pairs / triples) if triples else np.nan


@numba.njit(cache=True, nogil=True)
def _count_matches(values: np.ndarray, order: np.ndarray, tolerance: float) -> tuple[int, int]:
    """Count the template pairs i < j that match at length 2, and at length 3. `order` sorts `values`."""
    count = len(values)
    word_count = count // 64 + 2
    # A level is a distinct value. Bit j of near[v] is set if value j is within `tolerance` of level v.
    near, level = np.empty((count, word_count), np.uint64), np.empty(count, np.int64)
    bits, level_count, upper, lower = np.zeros(word_count, np.uint64), 0, 0, 0
    for rank in range(count):
        value = values[order[rank]]
        if rank == 0 or value != values[order[rank - 1]]:
            while upper < count and values[order[upper]] - value <= tolerance:
                bits[order[upper] >> 6] ^= _ONE << np.uint64(order[upper] & 63)
                upper += 1
            while value - values[order[lower]] > tolerance:
                bits[order[lower] >> 6] ^= _ONE << np.uint64(order[lower] & 63)
                lower += 1
            for word in range(word_count):
                near[level_count, word] = bits[word]
            level_count += 1
        level[order[rank]] = level_count - 1

    pairs, triples = 0, 0
    for i in range(1, count - 2):
        first, second, third = near[level[i]], near[level[i + 1]], near[level[i + 2]]
        for word in range((i >> 6) + 1):
            pair_mask = first[word] & (second[word] >> _ONE | second[word + 1] << _TOP_BIT)
            if word == i >> 6:
                pair_mask &= (_ONE << np.uint64(i & 63)) - _ONE  # only the templates before this one
            pairs += _count_bits(pair_mask)
            triples += _count_bits(pair_mask & (third[word] >> np.uint64(2) | third[word + 1] << np.uint64(62)))
    return pairs, triples


@numba.njit(cache=True, inline="always")
def _count_bits(word: np.uint64) -> int:
    """Population count. LLVM recognizes this pattern and emits one instruction."""
    word -= (word >> _ONE) & np.uint64(0x5555555555555555)
    word = (word & np.uint64(0x3333333333333333)) + ((word >> np.uint64(2)) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return int(np.int64((word * np.uint64(0x0101010101010101)) >> np.uint64(56)))
