"""Shapley values and interaction values of any function of a few inputs."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import comb


def average_marginal_contributions(evaluate: Callable[[np.ndarray], np.ndarray], ranks: np.ndarray) -> np.ndarray:
    """Return [row, input]: the mean change in output when each input is added, over the orders `ranks` [order, input].

    `evaluate` maps boolean masks [coalition, input] to outputs [coalition, row]. It gets each mask once.
    """
    order_count, input_count = ranks.shape
    masks = ranks[:, None] < np.arange(input_count + 1)[:, None]
    coalitions, inverse = np.unique(masks.reshape(-1, input_count), axis=0, return_inverse=True)
    outputs = evaluate(coalitions)[inverse].reshape(order_count, input_count + 1, -1)
    return np.take_along_axis(np.diff(outputs, axis=1), ranks[:, :, None], 1).mean(0).T


def compute_shap_values(
    output: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, background: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return [row, input]. A row's values sum to its `output` minus the mean output of `background`.

    Each background row is interpolated to the row along one random permutation and its reverse.
    """
    input_count, values = rows.shape[1], np.zeros(rows.shape)
    for reference in background:
        permutation = rng.permutation(input_count)
        ranks = np.array([permutation, input_count - 1 - permutation])
        values += average_marginal_contributions(partial(_evaluate_coalitions, output, rows, reference), ranks)
    return values / len(background)


def compute_interaction_values(
    output: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, reference: np.ndarray
) -> np.ndarray:
    """Return [row, input, input]: each pair's exact Shapley interaction index against `reference`; 0 on the diagonal.

    It is the sum of the pair's two SHAP interaction values. `output` is evaluated for all 2**input coalitions.
    """
    input_count = rows.shape[1]
    masks = np.array(list(itertools.product([False, True], repeat=input_count)))
    outputs, values = _evaluate_coalitions(output, rows, reference, masks), np.zeros((*rows.shape, input_count))
    for first, second in itertools.combinations(range(input_count), 2):
        member_count = masks[:, [first, second]].sum(1)
        weights = (-1.0) ** member_count / ((input_count - 1) * comb(input_count - 2, masks.sum(1) - member_count))
        values[:, first, second] = values[:, second, first] = weights @ outputs
    return values


def _evaluate_coalitions(
    output: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, reference: np.ndarray, masks: np.ndarray
) -> np.ndarray:
    """Return [coalition, row]: the `output` for `rows`, with the inputs outside each mask taken from `reference`."""
    return np.array([output(np.where(mask, rows, reference)) for mask in masks])
