"""PyTorch's fused Adam, through its functional API.

Constructing a `torch.optim.Optimizer` imports `torch._dynamo`, which takes longer than a small network's whole fit.
"""

import torch
from torch import Tensor
from torch.optim.adam import adam


class FusedAdam:
    """Equals `torch.optim.Adam` with `fused=True`, or `AdamW` if `is_decoupled`. A CUDA graph can capture `step`."""

    def __init__(
        self, weights: list[Tensor], learning_rate: float | Tensor, weight_decay: float, is_decoupled: bool = False
    ) -> None:
        self.param_groups = [{"params": weights}]
        self._learning_rate, self._weight_decay, self._is_decoupled = learning_rate, weight_decay, is_decoupled
        self._first_moments, self._second_moments = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
        self._step_counts = [torch.zeros((), device=weight.device) for weight in weights]

    @torch.no_grad()
    def step(self) -> None:
        """Update each weight from its `grad`, which must be set."""
        weights = self.param_groups[0]["params"]
        adam(
            weights,
            [weight.grad for weight in weights if weight.grad is not None],
            self._first_moments,
            self._second_moments,
            [],
            self._step_counts,
            fused=True,
            decoupled_weight_decay=self._is_decoupled,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._learning_rate,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
