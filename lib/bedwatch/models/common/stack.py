"""Many small networks as one stack, so that a step of all of them is a few batched matrix products.

A stack has slots, such as periods, and each slot has a network per fold. `forward` accepts NumPy arrays and PyTorch
tensors, so scoring runs the training code without importing PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_ROWS_PER_BATCH = 1024


def initialize_weights(inputs: int, hidden: Sequence[int], folds: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return alternating weights and biases for a stack with one slot."""
    weights = []
    for width_in, width_out in zip([inputs, *hidden], [*hidden, 1], strict=True):
        weights += [
            rng.normal(0, 1 / np.sqrt(width_in), (1, folds, width_in, width_out)),
            np.zeros((1, folds, 1, width_out)),
        ]
    # The folds share their input, so their first layers are concatenated into one matrix.
    weights[0] = weights[0].swapaxes(1, 2).reshape(1, inputs, folds * hidden[0])
    return [weight.astype(np.float32) for weight in weights]


def forward(weights: Sequence[Any], inputs: Any, drop: Callable[[Any], Any] = lambda units: units) -> Any:
    """Map `inputs` [slot, row, input] to logits [slot, fold, row]."""
    return from_first_layer(weights, inputs @ weights[0], drop)


def from_first_layer(weights: Sequence[Any], products: Any, drop: Callable[[Any], Any] = lambda units: units) -> Any:
    """Like `forward`, given `products`, the inputs multiplied by the first weight matrix."""
    slots, folds, _, width = weights[1].shape
    units = products.reshape(slots, products.shape[1], folds, width).swapaxes(1, 2) + weights[1]
    for weight, bias in zip(weights[2::2], weights[3::2], strict=True):
        units = drop(units.relu() if hasattr(units, "relu") else np.maximum(units, 0)) @ weight + bias
    return units[..., 0]


def separate_folds(weights: Sequence[Any]) -> list[Any]:
    """Return the stack with one network in each slot. That of `slot` and `fold` is at `slot * fold_count + fold`."""
    slot_count, fold_count, _, width = weights[1].shape
    first_layer = weights[0].reshape(slot_count, -1, fold_count, width).swapaxes(1, 2)
    return [
        first_layer.reshape(slot_count * fold_count, -1, width),
        *(weight.reshape(-1, 1, *weight.shape[2:]) for weight in weights[1:]),
    ]


def compute_fold_log_odds(weights: list[np.ndarray], inputs: np.ndarray) -> np.ndarray:
    """Return each fold network's log odds for `inputs`, as [fold, row]."""
    parts = np.array_split(inputs, 1 + len(inputs) // _ROWS_PER_BATCH)
    return np.concatenate([forward(weights, part[None])[0] for part in parts], axis=1)
