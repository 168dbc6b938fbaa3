"""Products of selected rows of a CSR matrix. SciPy's product is not vectorised, and copies the rows."""

import numba
import numpy as np
from scipy.sparse import csr_array

_NO_MASK = np.empty((0, 0), np.float32)


def add_sparse_products(
    products: np.ndarray, matrix: csr_array, rows: np.ndarray, weights: np.ndarray, mask: np.ndarray = _NO_MASK
) -> None:
    """Add `(matrix[rows] * mask) @ weights` to `products`. `matrix` holds only the trailing inputs of `weights`."""
    first_input = len(weights) - matrix.shape[1]
    _accumulate(products, weights, rows, matrix.indptr, matrix.indices, matrix.data, mask, first_input, False)


def add_sparse_gradient(
    weight_gradient: np.ndarray, matrix: csr_array, rows: np.ndarray, gradient: np.ndarray, mask: np.ndarray
) -> None:
    """Add `(matrix[rows] * mask).T @ gradient` to the trailing inputs of `weight_gradient`."""
    first_input = len(weight_gradient) - matrix.shape[1]
    _accumulate(weight_gradient, gradient, rows, matrix.indptr, matrix.indices, matrix.data, mask, first_input, True)


@numba.njit(cache=True, nogil=True, fastmath={"contract"})
def _accumulate(
    totals: np.ndarray,
    factors: np.ndarray,
    rows: np.ndarray,
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    mask: np.ndarray,
    first_input: int,
    is_transposed: bool,
) -> None:
    for index in range(len(rows)):
        for item in range(offsets[rows[index]], offsets[rows[index] + 1]):
            column = first_input + columns[item]
            value = values[item] * mask[index, column] if mask.size else values[item]
            if value:
                target, source = (column, index) if is_transposed else (index, column)
                for unit in range(totals.shape[1]):
                    totals[target, unit] += value * factors[source, unit]
