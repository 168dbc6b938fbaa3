"""Small-cell suppression, because the report is shared more widely than the tables."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class CountFormatter:
    min_count: int

    def format_count(self, count: float) -> str:
        return f"<{self.min_count}" if self._is_small(count) else f"{round(count):,}"

    def format_rounded(self, count: float) -> str:
        """Round a `count` whose difference from another reported count could be under `min_count`."""
        if count < self.min_count or self.min_count == 1:
            return self.format_count(count)
        step = 10 * -(-self.min_count // 10)
        return f"about {step * round(count / step):,}"

    def format_parts(self, counts: Sequence[float]) -> list[str]:
        """Format `counts` whose total is also reported, so that a suppressed one cannot be derived by subtraction."""
        complement = self._find_complement(counts)
        return [self.format_rounded(n) if i == complement else self.format_count(n) for i, n in enumerate(counts)]

    def format_percents(self, counts: Sequence[float], digits: int = 0) -> list[str]:
        """Format `counts` as percentages. A small count becomes a bound, and its complement is rounded or bounded."""
        complement, total = self._find_complement(counts), sum(counts) or 1

        def format_percent(index: int, count: float) -> str:
            if self._is_small(count):
                return self.format_count(count)
            if index != complement:
                return f"{count / total:.{digits}%}"
            if 20 * self.min_count <= total:  # a step of 5% then spans every small count
                return f"about {5 * round(20 * count / total)}%"
            minimum = count + sum(filter(self._is_small, counts)) - (self.min_count - 1)
            return f"≥{max(math.floor(100 * minimum / total), 0)}%"

        return list(itertools.starmap(format_percent, enumerate(counts)))

    def mask_text(self, note: str) -> str:
        pattern = r"\b\d[\d,]*(?= (?:of (?:[\d,]+|these) )?(?:training |held-out )?(?:patients|stays))"
        return re.sub(pattern, lambda match: self.format_count(int(match[0].replace(",", ""))), note)

    def _find_complement(self, counts: Sequence[float]) -> int | None:
        """Return the index of the largest count if the sum of the small counts is under `min_count`, else None."""
        return counts.index(max(counts)) if self._is_small(sum(filter(self._is_small, counts))) else None

    def _is_small(self, count: float) -> bool:
        return 0 < count < self.min_count
