"""Whether a model beats its comparators, by the paired difference in AUROC."""

from dataclasses import dataclass

from bedwatch.report.results import Results, Row
from bedwatch.report.verdict import Grade

_GRADE_LABELS: dict[Grade, str] = {
    "missed": "Worse",
    "unsure": "Not shown to be better",
    "met": "Better",
    "unknown": "Not compared",
}
"""In order of precedence, so that a model is better than its best comparator only if it is better than every one."""


@dataclass(frozen=True)
class Comparison:
    results: Results
    comparator: str
    details: Row
    """Its entry of `comparators` in the evaluation's counts."""

    def get_row(self, metric: str) -> Row:
        return self.results.get_row(metric, self.comparator)

    @property
    def difference(self) -> Row:
        return self.get_row("auroc_difference")

    @property
    def grade(self) -> Grade:
        row = self.difference
        if row.get("value") is None or row["low"] is None:
            return "unknown"
        return "met" if row["low"] > 0 else "missed" if row["high"] < 0 else "unsure"

    @property
    def label(self) -> str:
        return _GRADE_LABELS[self.grade]


def rank_comparisons(results: Results) -> list[Comparison]:
    """Return the model's comparisons, its least favourable first. Their rows can differ, so no AUROC is ranked."""
    comparisons = [Comparison(results, *item) for item in results.evaluation.counts.get("comparators", {}).items()]
    return sorted(
        comparisons, key=lambda item: (list(_GRADE_LABELS).index(item.grade), item.difference.get("value") or 0)
    )
