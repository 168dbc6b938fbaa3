"""A mergeable distribution of values, for quantiles and rank tests in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bedwatch.statistics import bins

_MAX_EXACT_TEST_SIZE = 8


@dataclass(frozen=True)
class Distribution:
    """Beyond `MAX_EXACT_VALUES` distinct values, `merge_parts` replaces each with the smallest value in its bin."""

    values: np.ndarray
    """In ascending order."""
    counts: np.ndarray
    total: float = 0
    """The sum of the original values."""
    bin_shift: int = 0

    @classmethod
    def from_values(cls, values: ArrayLike) -> Self:
        """NaN and null values are omitted."""
        values = np.asarray(values, np.float64)
        values = values[~np.isnan(values)]
        return cls(*np.unique(values, return_counts=True), values.sum())

    @classmethod
    def merge_parts(cls, parts: Sequence[Self]) -> Self:
        values, counts = (np.concatenate([getattr(part, name) for part in parts]) for name in ("values", "counts"))
        order = np.argsort(values, kind="stable")
        keys, shift = bins.assign_bins(values[order], bins.MAX_EXACT_VALUES, max(part.bin_shift for part in parts))
        starts = np.flatnonzero(np.diff(keys, prepend=~keys[:1]))
        total = sum(part.total for part in parts)
        return cls(values[order[starts]], np.add.reduceat(counts[order], starts), total, shift)

    @cached_property
    def size(self) -> int:
        return int(self.counts.sum())

    def get_order_statistics(self, ranks: ArrayLike) -> np.ndarray:
        """Return the values at `ranks`, which count from 0 in ascending order."""
        return self.values[np.searchsorted(np.cumsum(self.counts), ranks, "right")]

    def compute_quantiles(self, fractions: ArrayLike, interpolate: bool = True) -> np.ndarray:
        """As NumPy's `quantile` with the method `linear` or, without `interpolate`, `lower`."""
        ranks = np.asarray(fractions) * (self.size - 1)
        lower, upper = self.get_order_statistics([np.floor(ranks), np.ceil(ranks)])
        return lower + (upper - lower) * (ranks % 1) if interpolate else lower

    def count_at_least(self, thresholds: ArrayLike) -> np.ndarray:
        return self.size - np.append(0, np.cumsum(self.counts))[np.searchsorted(self.values, thresholds)]


def run_mann_whitney(first: Distribution, second: Distribution) -> float:
    """Return the two-sided p value, as SciPy's `mannwhitneyu` does for the original values."""
    _, index = np.unique(np.append(first.values, second.values), return_inverse=True)
    tie_sizes = np.bincount(index, np.append(first.counts, second.counts))
    if min(first.size, second.size) <= _MAX_EXACT_TEST_SIZE and tie_sizes.max() == 1:
        from scipy import stats  # slow to import

        return stats.mannwhitneyu(first.values, second.values).pvalue
    size, pair_count = float(first.size + second.size), float(first.size) * second.size
    centred_ranks = np.cumsum(tie_sizes) - (tie_sizes + size) / 2
    deviation = abs(centred_ranks[index[: len(first.values)]] @ first.counts)
    variance = pair_count / 12 * (size + 1 - (tie_sizes**3 - tie_sizes).sum() / (size * (size - 1)))
    return min(1, 2 * special.ndtr((0.5 - deviation) / np.sqrt(variance))) if variance > 0 else 1
