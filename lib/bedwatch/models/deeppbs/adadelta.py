"""Adadelta on one flat buffer.

`torch.optim.Adadelta` runs a dozen operations for each of a network's 50 small tensors, and imports `torch._dynamo`.
"""

import torch
from torch import Tensor

_DECAY, _EPSILON = 0.9, 1e-6


class FlatAdadelta:
    """Equals `torch.optim.Adadelta` with its default `rho` and `eps`. A CUDA graph can capture `step`."""

    def __init__(self, weights: list[Tensor], learning_rate: float, weight_decay: float) -> None:
        self.param_groups = [{"params": weights}]
        self._learning_rate, self._weight_decay = learning_rate, weight_decay
        sizes = [weight.numel() for weight in weights]
        self.state, self._scratch = (weights[0].new_zeros(2, sum(sizes)) for _ in range(2))
        """`state` has the moving averages of the squared gradient and of the squared update."""
        updates = self._scratch[0].split(sizes)
        self._updates = [update.view_as(weight) for update, weight in zip(updates, weights, strict=True)]

    @torch.no_grad()
    def step(self) -> None:
        """Update each weight from its `grad`, which must be set."""
        weights = self.param_groups[0]["params"]
        (squared_gradient, squared_update), (update, factor) = self.state, self._scratch
        torch._foreach_copy_(self._updates, [weight.grad for weight in weights if weight.grad is not None])
        torch._foreach_add_(self._updates, weights, alpha=self._weight_decay)
        squared_gradient.mul_(_DECAY).addcmul_(update, update, value=1 - _DECAY)
        torch.add(squared_update, _EPSILON, out=factor)
        update.mul_(factor.div_(squared_gradient + _EPSILON).sqrt_())
        squared_update.mul_(_DECAY).addcmul_(update, update, value=1 - _DECAY)
        torch._foreach_add_(weights, self._updates, alpha=-self._learning_rate)
