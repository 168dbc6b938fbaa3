"""The training rows of a stack of networks, and their products with its first layer."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from bedwatch.models.common.sparse_products import add_sparse_gradient, add_sparse_products


@dataclass(frozen=True)
class Examples:
    inputs: Tensor
    """[row, input], on the training device."""
    target: np.ndarray
    fold: np.ndarray
    sparse_inputs: csr_array | None = None
    """Further inputs, which follow those of `inputs`. Only on a CPU."""

    def gather_inputs(self, rows: np.ndarray) -> Tensor:
        """Return all inputs of `rows`, as [*rows.shape, input]."""
        parts = [self.inputs.index_select(0, torch.from_numpy(rows.ravel()).to(self.inputs.device))]
        if self.sparse_inputs is not None:
            parts.append(torch.from_numpy(self.sparse_inputs[rows.ravel()].toarray()))
        return torch.cat(parts, 1).unflatten(0, rows.shape)

    def multiply_inputs(self, rows: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
        """Multiply the inputs of `rows` [slot, row] by `mask` [row, input], then by `weight` [slot, input, unit]."""
        inputs = self.inputs.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        inputs.mul_(mask[:, : inputs.shape[2]])
        if self.sparse_inputs is None:
            return inputs @ weight
        products: Tensor = _SparseLayer.apply(weight, inputs, self.sparse_inputs, rows.numpy(), mask.numpy())
        return products


def load_inputs(dense: np.ndarray, sparse: csr_array, device: str) -> tuple[Tensor, csr_array | None]:
    """Return `inputs` and `sparse_inputs` for `Examples`. A GPU gets all as dense: CUDA graphs need fixed shapes."""
    if device == "cpu":
        return torch.from_numpy(dense), sparse
    inputs = torch.zeros(len(dense), dense.shape[1] + sparse.shape[1], device=device)
    inputs[:, : dense.shape[1]] = torch.from_numpy(dense).to(device)
    counts, columns, values = (
        torch.from_numpy(array).to(device) for array in (np.diff(sparse.indptr), sparse.indices, sparse.data)
    )
    inputs[torch.repeat_interleave(counts.long()), columns.long() + dense.shape[1]] = values
    return inputs, None


class _SparseLayer(torch.autograd.Function):
    """The product of dense inputs, followed by masked rows of a sparse matrix, with each slot's weight."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, dense: Tensor, sparse: csr_array, rows: np.ndarray, mask: np.ndarray
    ) -> Tensor:
        ctx.arguments = weight.shape, dense, sparse, rows, mask
        products = dense @ weight[:, : dense.shape[2]]
        for slot_products, slot_rows, slot_weight in zip(products.numpy(), rows, weight.detach().numpy(), strict=True):
            add_sparse_products(slot_products, sparse, slot_rows, slot_weight, mask)
        return products

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (shape, dense, sparse, rows, mask), gradient = ctx.arguments, gradients[0].contiguous()
        weight_gradient = torch.zeros(shape)
        for slot, total in enumerate(weight_gradient):
            torch.mm(dense[slot].T, gradient[slot], out=total[: dense.shape[2]])
            add_sparse_gradient(total.numpy(), sparse, rows[slot], gradient[slot].numpy(), mask)
        return weight_gradient, None, None, None, None
