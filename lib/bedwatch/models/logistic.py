"""Logistic regression with a quadratic penalty on each coefficient's distance from a prior."""

import numpy as np
from scipy.special import expit, logit

_ROWS_PER_BLOCK = 16_384
"""A block's temporary arrays stay in the processor's cache."""


def to_log_odds(risk: np.ndarray) -> np.ndarray:
    return logit(np.clip(risk, 1e-12, 1 - 1e-12))


def compute_log_loss(log_odds: np.ndarray, outcome: np.ndarray, repeats: np.ndarray | int = 1) -> float:
    margin = np.where(outcome, -log_odds, log_odds)
    return float((repeats * (np.maximum(margin, 0) + np.log1p(np.exp(-np.abs(margin))))).sum())  # logaddexp is slower


def fit_penalised_logistic(
    design: np.ndarray,
    outcome: np.ndarray,
    penalty: np.ndarray,
    prior: np.ndarray,
    start: np.ndarray | None = None,
    repeats: np.ndarray | int = 1,
) -> np.ndarray:
    """Minimise the log loss plus sum(penalty * (coefficients - prior)²) / 2, by Newton's method with step halving."""
    design, weights = np.asfortranarray(design), np.broadcast_to(repeats, len(design))

    def evaluate_cost(coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the cost at `coefficients`, its gradient and its Hessian."""
        gradient, hessian = penalty * (coefficients - prior), np.diag(penalty)
        cost = float(gradient @ (coefficients - prior)) / 2
        for first in range(0, len(design), _ROWS_PER_BLOCK):
            block = design[rows := slice(first, first + _ROWS_PER_BLOCK)]
            risk = expit(log_odds := block @ coefficients)
            cost += compute_log_loss(log_odds, outcome[rows], weights[rows])
            gradient = gradient + block.T @ (weights[rows] * (risk - outcome[rows]))
            hessian = hessian + (block.T * (weights[rows] * risk * (1 - risk))) @ block
        return cost, gradient, hessian

    coefficients = prior if start is None else start
    cost, gradient, hessian = evaluate_cost(coefficients)
    for _ in range(100):
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < 1e-4:
            return coefficients - step
        while (evaluation := evaluate_cost(coefficients - step))[0] > cost:
            step /= 2
        coefficients, (cost, gradient, hessian) = coefficients - step, evaluation
    return coefficients


def fitted_line(score: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Return the intercept and slope that map `score` to the log odds of `outcome`. The slope is kept positive."""
    design = np.column_stack([np.ones(len(score)), score])
    line = fit_penalised_logistic(design, outcome, np.array([1e-6, 1.0]), np.zeros(2))
    return line if line[1] > 0 else fit_penalised_logistic(design, outcome, np.array([1e-6, 1e12]), np.array([0, 1e-3]))


def calibrated(line: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return the risk for each `score`, given `line`, the intercept and slope from `fitted_line`."""
    return expit(line[0] + line[1] * score.astype(np.float64))
