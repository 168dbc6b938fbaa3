"""Boosted trees, trained by LightGBM and stored as arrays."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numba
import numpy as np

from bedwatch.models.common.trees import Trees
from bedwatch.models.ensemble.prediction import Prediction
from bedwatch.models.interface import Parts

if TYPE_CHECKING:
    import lightgbm

DEPTH = 8
_MISSING_VALUE = -1e30
"""Below every threshold."""


@dataclass(frozen=True)
class BoostedTrees:
    trees: Trees
    imputed_columns: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    medians: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """What replaces a missing value in each of `imputed_columns`. In the others, it is below every threshold."""

    @classmethod
    def from_booster(cls, booster: lightgbm.Booster, columns: np.ndarray, count: int) -> Self:
        """Convert the first `count` trees of `booster`. `columns` maps its inputs to rows of the full matrix."""
        nodes: list[Any] = []

        def add_node(node: dict[str, Any]) -> int:
            nodes.append(None)
            index = len(nodes) - 1
            if "leaf_value" in node:
                nodes[index] = (0, 0.0, (index, index), node["leaf_value"])
            else:
                children = add_node(node["left_child"]), add_node(node["right_child"])
                nodes[index] = (columns[node["split_feature"]], node["threshold"], children, node["internal_value"])
            return index

        roots = np.array([add_node(tree["tree_structure"]) for tree in booster.dump_model(count)["tree_info"]])
        feature, threshold, children, value = map(np.array, zip(*nodes, strict=True))
        return cls(Trees(roots, feature.astype(np.int32), threshold, children.astype(np.int32), value * len(roots)))

    @classmethod
    def from_parts(cls, parts: Parts, name: str) -> Self:
        return cls(Trees(**parts.get(name)), **parts.get(f"{name}_imputation"))

    def add_to_parts(self, parts: Parts, name: str) -> None:
        parts.put(name, **vars(self.trees))
        parts.put(f"{name}_imputation", imputed_columns=self.imputed_columns, medians=self.medians)

    def remap_columns(self, new_indices: np.ndarray) -> Self:
        trees = replace(self.trees, feature=new_indices[self.trees.feature].astype(np.int32))
        return replace(self, trees=trees, imputed_columns=new_indices[self.imputed_columns])

    def predict_block(self, matrix: np.ndarray, stay: np.ndarray) -> Prediction:
        columns, trees, defaults = self._used_columns
        inputs = fill_missing_values(matrix, columns, defaults)
        return Prediction(
            trees.predict_mean(inputs.T, DEPTH),
            lambda is_selected: (columns, trees.compute_attributions(inputs.compress(is_selected, 1).T, DEPTH).T),
        )

    def compute_baseline(self) -> float:
        return float(self.trees.value[self.trees.roots].mean())

    @cached_property
    def _used_columns(self) -> tuple[np.ndarray, Trees, np.ndarray]:
        """Return the columns that have a split, the trees on only those, and each one's value where it is missing."""
        columns, feature = np.unique(self.trees.feature, return_inverse=True)
        defaults = list_defaults(columns, self.imputed_columns, self.medians)
        return columns.astype(np.int64), replace(self.trees, feature=feature.astype(np.int32)), defaults


def list_defaults(columns: np.ndarray, imputed_columns: np.ndarray, medians: np.ndarray) -> np.ndarray:
    """Return the replacement for a missing value in each of `columns`."""
    medians_by_column = dict(zip(imputed_columns, medians, strict=True))
    return np.array([medians_by_column.get(column, _MISSING_VALUE) for column in columns], np.float32)


@numba.njit(cache=True, nogil=True)
def fill_missing_values(matrix: np.ndarray, columns: np.ndarray, defaults: np.ndarray) -> np.ndarray:
    """Return `columns` of `matrix` [column, time step], with each one's default for NaN."""
    out = np.empty((len(columns), matrix.shape[1]), np.float32)
    for index in range(len(columns)):
        values, result, default = matrix[columns[index]], out[index], defaults[index]
        for time_step in range(len(values)):
            result[time_step] = default if np.isnan(values[time_step]) else values[time_step]
    return out
