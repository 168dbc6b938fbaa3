"""An additive model: the log odds are a sum of piecewise-linear functions, one of each column."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bedwatch.models.ensemble.prediction import Prediction
from bedwatch.models.ensemble.scaling import Scaling
from bedwatch.models.interface import Parts


@dataclass(frozen=True)
class AdditiveModel:
    functions: Scaling
    """Each has a mean of about 0 in training."""
    intercept: float

    @classmethod
    def from_parts(cls, parts: Parts, name: str) -> Self:
        return cls(Scaling(**parts.get(f"{name}_functions")), **parts.get(name))

    def add_to_parts(self, parts: Parts, name: str) -> None:
        parts.put(f"{name}_functions", **vars(self.functions))
        parts.put(name, intercept=self.intercept)

    def remap_columns(self, new_indices: np.ndarray) -> Self:
        return replace(self, functions=self.functions.remap_columns(new_indices))

    def predict_block(self, matrix: np.ndarray, stay: np.ndarray) -> Prediction:
        terms, columns = self.functions(matrix).T, self.functions.columns
        return Prediction(self.intercept + terms.sum(0), lambda is_selected: (columns, terms.compress(is_selected, 1)))

    def compute_baseline(self) -> float:
        return self.intercept
