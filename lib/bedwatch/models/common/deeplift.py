"""Attributes the output of a stack of ReLU networks to its inputs, by DeepLIFT's rescale rule."""

from collections.abc import Sequence

import numpy as np

_ROWS_PER_CHUNK = 256
"""A chunk's activations stay in the processor's cache."""


def compute_stack_attributions(
    weights: Sequence[np.ndarray], slot: int, inputs: np.ndarray, reference: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the attributions [row, input] of the folds' mean output in `slot`, and that output for `reference`.

    A row's attributions sum to its output minus the output for `reference` [input].
    """
    first_weight, first_bias, *layers = (weight[slot].astype(np.float64) for weight in weights)
    fold_count, _, width = first_bias.shape
    attributions, reference_output = np.empty(inputs.shape), np.nan
    for start in range(0, max(len(inputs), 1), _ROWS_PER_CHUNK):
        rows = np.vstack([reference, inputs[start : start + _ROWS_PER_CHUNK]])
        units = (rows @ first_weight).reshape(len(rows), fold_count, width).swapaxes(0, 1) + first_bias
        slopes = []
        for weight, bias in zip(layers[::2], layers[1::2], strict=True):
            activations, change = np.maximum(units, 0), units - units[:, :1]
            derivative = (units > 0).astype(np.float64)
            slopes.append(np.divide(activations - activations[:, :1], change, derivative, where=change != 0))
            units = activations @ weight + bias
        multipliers, reference_output = np.full(units.shape, 1 / fold_count), units[:, 0, 0].mean()
        for weight, slope in zip(layers[-2::-2], reversed(slopes), strict=True):
            multipliers = (multipliers @ weight.mT) * slope
        multipliers = multipliers.swapaxes(0, 1).reshape(len(rows), -1) @ first_weight.T
        attributions[start : start + _ROWS_PER_CHUNK] = (multipliers * (rows - reference))[1:]
    return attributions, float(reference_output)
