"""Chooses the learners, and weights them: by the number of cases a priori, and then by their out-of-fold scores."""

from collections.abc import Sequence

import numpy as np

from bedwatch.models.ensemble.blend import SOURCE
from bedwatch.models.logistic import fit_penalised_logistic

_MIN_CASES = {"additive": 0, "trees": 0, "random_trees": 500, "network": 100}
"""With fewer cases, a learner does not improve the blend."""
_ADDITIVE_CASES, _SOURCE_CASES = 140, 60
"""The numbers of cases at which `additive` has half the local prior weight, and another site's model half of all."""
_SLOPE_SD, _WEIGHT_SD = 0.2, 0.15
"""The prior SDs of a factor on all the weights, and of each weight."""
_MIN_WEIGHT = 1e-3


def select_learners(case_count: int, requested: Sequence[str] | None = None) -> list[str]:
    """Return the distinct `requested` learners, or by default those that help with `case_count` cases."""
    defaults = (name for name, min_cases in _MIN_CASES.items() if case_count >= min_cases)
    return list(dict.fromkeys(requested or defaults))


def compute_prior_weights(names: Sequence[str], case_count: int) -> np.ndarray:
    """Return weights that sum to 1. Those of `additive` and of `SOURCE` are larger the fewer the cases."""
    weights = np.array([name not in ("additive", SOURCE) for name in names], np.float64)
    for name, half_cases in (("additive", _ADDITIVE_CASES), (SOURCE, _SOURCE_CASES)):
        if name in names:
            weights[names.index(name)] = (weights.sum() or 1) * np.sqrt(half_cases / case_count)
    return weights / weights.sum()


def fit_blend_weights(
    log_odds: np.ndarray, label: np.ndarray, case_count: float, prior_weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the intercept and non-negative weights for `log_odds` [time step, learner], shrunk to `prior_weights`."""
    is_active, centre = np.ones(log_odds.shape[1], bool), log_odds.mean(0)
    while True:
        active, expected = (log_odds - centre)[:, is_active], prior_weights[is_active] / prior_weights[is_active].sum()
        design = np.column_stack([np.ones(len(label)), active @ expected, active])
        # A stay's scores are highly correlated, so the prior is scaled by the positive rows per case.
        penalty = label.sum() / case_count / np.array([1e3, _SLOPE_SD, *[_WEIGHT_SD] * len(expected)]) ** 2
        prior = np.array([np.log(label.mean()), 1, *np.zeros(len(expected))])
        level, slope, *deviations = fit_penalised_logistic(design, label, penalty, prior)
        weights = np.zeros(len(is_active))
        weights[is_active] = slope * expected + deviations
        if weights[is_active].min() > 0 or len(expected) == 1:
            weights[is_active] = np.maximum(weights[is_active], _MIN_WEIGHT)
            return float(level - weights @ centre), weights
        is_active[np.argmin(np.where(is_active, weights, np.inf))] = False
