"""Builds a model's `Explanation` from additive contributions to the log odds of its scores."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np
import pyarrow as pa

from bedwatch.models.interface import Explanation, Model, Scores

STATIC_LABELS = {
    "hours": ("Time in this stay", "h"),
    "age_years": ("Age", "years"),
    "gestation_weeks": ("Gestation at birth", "weeks"),
    "birth_weight_g": ("Birth weight", "g"),
    "ventilated": ("Ventilated so far", ""),
    "had_icu": ("Intensive care so far", ""),
    "icu_hours": ("Intensive care in this period", "h"),
    "minutes_since_previous": ("Time between the last two sets of vital signs", "min"),
}
"""The display label and unit of each numeric input that is not one of the study's variables."""
CATEGORY_LABELS = {"sex": "Sex", "race": "Race", "unit_type": "Admitting unit"}
_SCORES_PER_BLOCK = 4096
_MIN_SECANT_WIDTH = 1e-9


@dataclass(frozen=True)
class Contribution:
    """One aspect of an input, such as its mean, with an `attribution` in log odds and a `value` for each score."""

    input_name: str
    label: str
    unit: str
    attribution: np.ndarray
    value: np.ndarray
    variable: str | None = None
    """The study's variable that fills the placeholders `{label}` and `{unit}` in `label` and `unit`."""


class ExplainedModel(Model):
    """A model that scores a batch, and then explains the selected scores in blocks of bounded size."""

    explains = True

    @abstractmethod
    def explain_scores(self, features: pa.Table, scores: Scores) -> Explanation:
        """Explain `scores`, a non-empty, ordered subset of the scores of `features`."""

    @override
    def score_and_explain(
        self, features: pa.Table, select: Callable[[Scores], np.ndarray]
    ) -> Iterator[tuple[Scores, Iterable[tuple[Scores, Explanation]]]]:
        scores = self.scores(features)
        selected = np.flatnonzero(select(scores))
        blocks = (selected[start : start + _SCORES_PER_BLOCK] for start in range(0, len(selected), _SCORES_PER_BLOCK))
        subsets = (Scores(scores.row[block], scores.hours[block], scores.risk[block]) for block in blocks)
        yield scores, ((subset, self.explain_scores(features, subset)) for subset in subsets)


def build_explanation(baseline: float, contributions: Iterable[Contribution]) -> Explanation:
    aspects = list(contributions)
    explanation = sum_attributions(
        baseline,
        [(aspect.input_name, aspect.label, aspect.unit) for aspect in aspects],
        np.array([aspect.attribution for aspect in aspects], np.float64),
        np.array([aspect.value for aspect in aspects], np.float64),
    )
    return replace(explanation, variables=[aspect.variable for aspect in aspects])


def sum_attributions(
    baseline: float, aspects: Sequence[tuple[str, str, str]], attributions: np.ndarray, values: np.ndarray
) -> Explanation:
    """Sum `attributions` [aspect, score] by input. An input is described by its aspect with the largest attribution.

    Each of `aspects` is an input's name, a label and a unit.
    """
    from bedwatch.models.common.input_sums import sum_by_input  # loading a study imports no Numba

    indices: dict[str, int] = {}
    input_index = np.array([indices.setdefault(name, len(indices)) for name, _, _ in aspects])
    totals, largest = sum_by_input(attributions, input_index, len(indices))
    largest_values = np.take_along_axis(values, largest, 0).astype(np.float64)
    return Explanation(
        baseline, list(indices), totals.T, [aspect[1:] for aspect in aspects], largest.T, largest_values.T
    )


def describe_static(name: str, attribution: np.ndarray, value: np.ndarray) -> Contribution:
    """Return the contribution of the input `name`, a key of STATIC_LABELS."""
    return Contribution(name, *STATIC_LABELS[name], attribution, value)


def describe_category(
    name: str, attribution: np.ndarray, categories: Sequence[str], indicators: Sequence[np.ndarray]
) -> list[Contribution]:
    """Assign the `attribution` of the input `name` to each score's category, as marked by boolean `indicators`."""
    is_other = ~np.reshape(indicators, (len(categories), len(attribution))).any(0)
    return [
        Contribution(name, f"{CATEGORY_LABELS[name]} is {category}", "", attribution * is_member, is_member)
        for category, is_member in zip([*categories, "other or unknown"], [*indicators, is_other], strict=True)
    ]


def compute_secant_slopes(
    function: Callable[[np.ndarray], np.ndarray], values: np.ndarray, reference: np.ndarray | float
) -> np.ndarray:
    """Return the slope of the elementwise `function` from `reference` to each of `values`.

    Attributions that sum to `values - reference`, multiplied by it, sum to the change in the function's output.
    """
    start = np.broadcast_to(reference, values.shape)
    end = np.where(np.abs(values - start) < _MIN_SECANT_WIDTH, start + _MIN_SECANT_WIDTH, values)
    return (function(end) - function(start)) / (end - start)
