"""Decision trees as arrays: stored without pickle, and faster to evaluate than in scikit-learn or LightGBM."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numba
import numpy as np
from scipy.special import logit


@dataclass(frozen=True)
class Trees:
    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    children: np.ndarray
    """[node, (at or below, above)]; a leaf's children are the leaf itself."""
    value: np.ndarray
    """Of every node: the regression mean, or the fraction of the positive class."""

    @classmethod
    def from_estimators(cls, estimators: Sequence[Any]) -> Self:
        trees = [estimator.tree_ for estimator in estimators]
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        children = [
            root
            + np.where(tree.children_left < 0, np.arange(tree.node_count), [tree.children_left, tree.children_right]).T
            for root, tree in zip(roots, trees, strict=True)
        ]
        return cls(
            roots,
            np.concatenate([np.maximum(tree.feature, 0) for tree in trees]).astype(np.int32),
            np.concatenate([tree.threshold for tree in trees]),
            np.ascontiguousarray(np.concatenate(children), np.int32),
            np.concatenate([tree.value[:, 0, -1] for tree in trees]),
        )

    def predict_mean(self, inputs: np.ndarray, depth: int, trees: slice = slice(None)) -> np.ndarray:
        """Return the mean prediction of `trees` for `inputs` [row, input], truncated to `depth`.

        Trees grow greedily, so a truncated tree equals one that was trained with that maximum depth.
        """
        by_feature = np.ascontiguousarray(inputs.T, np.float32)
        return _predict_mean(
            by_feature, self.roots[trees], self.feature, self.threshold, self.children, self.value, depth
        )

    def compute_attributions(self, inputs: np.ndarray, depth: int) -> np.ndarray:
        """Return [row, input]: each split's change in value, credited to its input (Saabas's method).

        A row's attributions plus the mean root value equal `predict_mean`.
        """
        by_feature = np.ascontiguousarray(inputs.T, np.float32)
        return _compute_attributions(
            by_feature, self.roots, self.feature, self.threshold, self.children, self.value, depth
        ).T

    def format_lines(self, names: Sequence[str], depth: int, node: int = 0, indent: str = "") -> Iterator[str]:
        """Yield the first tree as indented text."""
        if depth == 0 or self.children[node, 0] == node:
            yield f"{indent}vote {self.value[node]:.2f}"
            return
        for sign, child in zip(("<=", ">"), self.children[node], strict=True):
            yield f"{indent}{names[self.feature[node]]} {sign} {self.threshold[node]:.4g}"
            yield from self.format_lines(names, depth - 1, child, f"{indent}    ")


def convert_vote_to_log_odds(vote: np.ndarray) -> np.ndarray:
    """Return log odds that stay finite for a unanimous `vote`."""
    return logit(0.005 + 0.99 * vote)


@numba.njit(cache=True, nogil=True)
def _predict_mean(
    inputs: np.ndarray,
    roots: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    children: np.ndarray,
    value: np.ndarray,
    depth: int,
) -> np.ndarray:
    """Traverse each tree level by level for 256 rows at a time, which pipelines the loads and fits the cache."""
    total = np.zeros(inputs.shape[1])
    nodes = np.empty(256, np.uint32)
    for first in range(0, len(total), len(nodes)):
        count = min(len(nodes), len(total) - first)
        block = inputs[:, first : first + count].copy()
        for root in roots:
            nodes[:] = root
            for _ in range(depth):
                for row in range(count):
                    node = nodes[row]
                    nodes[row] = children[node, np.uint32(block[np.uint32(feature[node]), row] > threshold[node])]
            for row in range(count):
                total[first + row] += value[nodes[row]]
    return total / len(roots)


@numba.njit(cache=True, nogil=True)
def _compute_attributions(
    inputs: np.ndarray,
    roots: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    children: np.ndarray,
    value: np.ndarray,
    depth: int,
) -> np.ndarray:
    """Traverse like `_predict_mean`. A leaf is its own child, so extra levels add 0."""
    attributions = np.empty(inputs.shape)
    nodes = np.empty(64, np.uint32)
    for first in range(0, inputs.shape[1], len(nodes)):
        count = min(len(nodes), inputs.shape[1] - first)
        block, sums = inputs[:, first : first + count].copy(), np.zeros((len(inputs), count))
        for root in roots:
            nodes[:] = root
            for _ in range(depth):
                for row in range(count):
                    node = nodes[row]
                    split = np.uint32(feature[node])
                    nodes[row] = children[node, np.uint32(block[split, row] > threshold[node])]
                    sums[split, row] += value[nodes[row]] - value[node]
        for column in range(len(sums)):  # a slice assignment takes seconds to compile
            for row in range(count):
                attributions[column, first + row] = sums[column, row] / len(roots)
    return attributions
