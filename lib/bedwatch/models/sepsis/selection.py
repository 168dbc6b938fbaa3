"""What is fitted before the classifier, inside each fold: scaling, the Mann-Whitney filter, and pruning or PCA."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bedwatch.models.sepsis.settings import Reduction

STEP_HOURS = 6
_SIGNIFICANCE, _CORRELATION, _VARIANCE = 0.05, 0.9, 0.95


@dataclass(frozen=True)
class Selection:
    kept: np.ndarray
    """The indices of the selected features. The name is a stored key."""
    origin: np.ndarray
    mixing: np.ndarray
    """[selected feature, input]"""

    @classmethod
    def fit(
        cls,
        changes: np.ndarray,
        label: np.ndarray,
        lead_hours: np.ndarray,
        candidates: np.ndarray,
        reduction: Reduction,
    ) -> Self:
        """Select from the feature indices `candidates`."""
        selected = select_significant(changes, label, lead_hours, candidates)
        if reduction == "pruning" and len(selected) > 1:
            selected = selected[find_uncorrelated(changes[:, selected])]
        values = changes[:, selected].astype(np.float64)
        low, span = values.min(0), np.ptp(values, axis=0)
        scaling = np.diag(1 / np.where(span > 0, span, 1))
        if reduction == "pruning":
            return cls(selected, low, scaling)
        _, sizes, axes = np.linalg.svd((values - values.mean(0)) @ scaling, full_matrices=False)
        needed = np.searchsorted(np.cumsum(sizes**2), _VARIANCE * sizes @ sizes) + 1
        return cls(selected, values.mean(0), scaling @ axes[:needed].T)

    def transform_features(self, changes: np.ndarray) -> np.ndarray:
        return self.transform_selected(changes[:, self.kept])

    def transform_selected(self, changes: np.ndarray) -> np.ndarray:
        """Like `transform_features`, for `changes` that have only the columns `kept`."""
        return (changes - self.origin) @ self.mixing


def select_significant(
    changes: np.ndarray, label: np.ndarray, lead_hours: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """Return the feature indices among `candidates` that vary and pass `find_significant`; at least one."""
    varied = candidates[np.ptp(changes[:, candidates], axis=0) > 0]
    return varied[find_significant(changes[:, varied], label, lead_hours)] if len(varied) else candidates[:1]


def find_significant(changes: np.ndarray, label: np.ndarray, lead_hours: np.ndarray) -> np.ndarray:
    """Return a mask of the features that differ by `label` in the last 6 hours, 12 hours and so on, or else of all."""
    from scipy.stats import mannwhitneyu  # scoring does without it

    passes = np.ones(changes.shape[1], bool)
    for hours in np.arange(0, max(lead_hours.max(), 1), STEP_HOURS) + STEP_HOURS:
        cases, controls = (changes[(lead_hours <= hours) & mask] for mask in (label, ~label))
        if len(cases) and len(controls):
            passes &= mannwhitneyu(cases, controls, method="asymptotic").pvalue < _SIGNIFICANCE
    return passes if passes.any() else ~passes


def find_uncorrelated(changes: np.ndarray) -> list[int]:
    """Return the feature indices, without those that correlate strongly with an earlier selected one."""
    is_correlated = np.abs(np.corrcoef(changes.T)) >= _CORRELATION
    selected: list[int] = []
    for feature in range(len(is_correlated)):
        if not is_correlated[feature, selected].any():
            selected.append(feature)
    return selected
