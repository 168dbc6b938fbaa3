"""Blends the learners' log odds into one risk, and attributes that risk to the inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numba
import numpy as np
from scipy.special import expit

from bedwatch.models.common.attribution import sum_attributions
from bedwatch.models.ensemble.additive import AdditiveModel
from bedwatch.models.ensemble.boosted import BoostedTrees
from bedwatch.models.ensemble.inputs import Inputs
from bedwatch.models.ensemble.prediction import Prediction
from bedwatch.models.ensemble.recurrent import RecurrentNetwork
from bedwatch.models.ensemble.timeline import Timeline
from bedwatch.models.interface import Explanation, Parts

Member = AdditiveModel | BoostedTrees | RecurrentNetwork
SOURCE = "source"
"""The blend of another site's model, and the prefix of its members' names."""
_MEMBER_CLASSES: dict[str, type[Member]] = {"additive": AdditiveModel, "network": RecurrentNetwork}


def load_member(parts: Parts, name: str) -> Member:
    return _MEMBER_CLASSES.get(name.split("_")[-1], BoostedTrees).from_parts(parts, name)


@dataclass(frozen=True)
class Blend:
    inputs: Inputs
    members: dict[str, Member]
    weights: dict[str, float]
    intercept: float

    def predict_block(self, matrix: np.ndarray, stay: np.ndarray) -> Prediction:
        predictions = [
            (self.weights[name], member.predict_block(matrix, stay)) for name, member in self.members.items()
        ]

        def compute_attributions(is_selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            total = np.zeros((len(matrix), is_selected.sum()))
            for weight, prediction in predictions:
                _add_attributions(total, weight, *prediction.compute_attributions(is_selected))
            return np.arange(len(matrix)), total

        log_odds = np.sum([weight * prediction.log_odds for weight, prediction in predictions], axis=0)
        return Prediction(self.intercept + log_odds, compute_attributions)

    def score_block(self, timeline: Timeline, block: slice) -> tuple[np.ndarray, Callable[[np.ndarray], Explanation]]:
        """Return the risks of `block`, and a function that explains those that a mask selects."""
        prediction = self.predict_block(matrix := self.inputs.build_matrix(timeline, block), timeline.stay[block])

        def explain_scores(is_selected: np.ndarray) -> Explanation:
            attributions, values = prediction.compute_attributions(is_selected)[1], matrix.compress(is_selected, 1)
            return sum_attributions(self._baseline, self.inputs.descriptions, attributions, values)

        return expit(prediction.log_odds), explain_scores

    @cached_property
    def _baseline(self) -> float:
        return self.intercept + sum(self.weights[name] * each.compute_baseline() for name, each in self.members.items())

    def replace_inputs(self, inputs: Inputs) -> Self:
        """Return the same model on `inputs`, which include its own."""
        new_indices = inputs.find_columns(self.inputs)
        members = {name: member.remap_columns(new_indices) for name, member in self.members.items()}
        return replace(self, inputs=inputs, members=members)

    def add_source(self, source: Self, weight: float) -> Self:
        """Add `weight` times the log odds of `source`, which has the same inputs."""
        members = self.members | {f"{SOURCE}_{name}": member for name, member in source.members.items()}
        weights = self.weights | {f"{SOURCE}_{name}": weight * value for name, value in source.weights.items()}
        return replace(self, members=members, weights=weights, intercept=self.intercept + weight * source.intercept)

    def to_parts(self) -> Parts:
        parts = Parts({"weights": self.weights, "intercept": self.intercept})
        self.inputs.add_to_parts(parts)
        for name, member in self.members.items():
            member.add_to_parts(parts, name)
        return parts

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        weights = parts.facts["weights"]
        members = {name: load_member(parts, name) for name in weights}
        return cls(Inputs.from_parts(parts), members, weights, parts.facts["intercept"])


@numba.njit(cache=True, nogil=True)
def _add_attributions(total: np.ndarray, weight: float, columns: np.ndarray, attributions: np.ndarray) -> None:
    """Compute `total[columns] += weight * attributions` without temporary arrays."""
    for index, column in enumerate(columns):
        for score in range(total.shape[1]):
            total[column, score] += weight * attributions[index, score]
