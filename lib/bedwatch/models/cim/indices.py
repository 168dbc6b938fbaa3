"""The criticality index: the output of each period's networks."""

import numpy as np
from scipy.sparse import csr_array

from bedwatch.models.common.sparse_products import add_sparse_products
from bedwatch.models.common.stack import from_first_layer

_ROWS_PER_CHUNK = 256
"""A chunk's activations stay in the processor's cache."""


def compute_fold_indices(
    weights: list[np.ndarray], slot: np.ndarray, inputs: np.ndarray, drugs: csr_array
) -> np.ndarray:
    """Return [fold, row]: each row's index from the networks of its `slot`. The columns of `drugs` follow `inputs`."""
    indices, width = np.empty((weights[1].shape[1], len(slot))), inputs.shape[1]
    for number in np.unique(slot):
        layers = [weight[number : number + 1].astype(inputs.dtype, copy=False) for weight in weights]
        slot_rows = np.flatnonzero(slot == number)
        for start in range(0, len(slot_rows), _ROWS_PER_CHUNK):
            rows = slot_rows[start : start + _ROWS_PER_CHUNK]
            selection = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows  # a slice is no copy
            products = inputs[selection] @ layers[0][0, :width]
            add_sparse_products(products, drugs, rows, layers[0][0])
            indices[:, selection] = from_first_layer(layers, products[None])[0]
    return indices
