"""The training loop of all networks. A subclass of `TrainingRun` supplies the batches, the loss and the validation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from bedwatch.models.common.cuda_graphs import CudaGraphRunner
from bedwatch.models.interface import ProgressCallback, ignore_progress


class Optimizer(Protocol):
    """The members of a PyTorch optimizer that the loop uses."""

    param_groups: list[dict[str, Any]]

    def step(self) -> Any: ...


class TrainingRun(ABC):
    """The optimization state of one network, or of one stack of networks."""

    max_gradient_norm: float | None = None

    def __init__(self, optimizer: Optimizer, step_count: int, validation_interval: int) -> None:
        self.optimizer, self.step_count, self.validation_interval = optimizer, step_count, validation_interval
        self.step, self.is_stopped = 0, False
        self.weights: list[Tensor] = optimizer.param_groups[0]["params"]
        # The gradients are views of one buffer, whose address stays fixed as a CUDA graph requires.
        sizes = [weight.numel() for weight in self.weights]
        self._gradient = torch.zeros(sum(sizes), device=self.weights[0].device)
        for weight, gradient in zip(self.weights, self._gradient.split(sizes), strict=True):
            weight.grad = gradient.view_as(weight)
        self.runner = CudaGraphRunner(self._gradient.device)

    @abstractmethod
    def load_batch(self) -> Sequence[Tensor]:
        """Return the arguments of `compute_loss` for `self.step`, which counts from 1."""

    @abstractmethod
    def compute_loss(self, *batch: Tensor) -> Tensor:
        """Return the scalar loss. It runs in a CUDA graph, so it must not read a tensor's value on the host."""

    @abstractmethod
    def finish_step(self) -> None:
        """Update what follows the optimizer's step, such as a moving average or a learning rate."""

    def validate_weights(self) -> None:  # noqa: B027
        """Select the best weights so far. Setting `is_stopped` ends the run early."""

    def update_weights(self, *batch: Tensor) -> None:
        gradients = torch.autograd.grad(self.compute_loss(*batch), self.weights)
        torch.cat([gradient.flatten() for gradient in gradients], out=self._gradient)
        if self.max_gradient_norm:
            self._gradient.mul_((self.max_gradient_norm / (self._gradient.norm() + 1e-6)).clamp(max=1))
        self.optimizer.step()


def train_networks(runs: Sequence[TrainingRun], on_progress: ProgressCallback = ignore_progress) -> None:
    """Train `runs` to completion. Their steps are interleaved, so that on a GPU their streams run concurrently."""
    for run in runs:
        run.runner.wait_for_current_stream()
    while active_runs := [run for run in runs if run.step < run.step_count and not run.is_stopped]:
        for run in active_runs:
            run.step += 1
            with run.runner.select_stream(), torch.enable_grad():
                run.runner.run(run.update_weights, *run.load_batch())
                run.finish_step()
        due_runs = [run for run in active_runs if run.step % run.validation_interval == 0 or run.step == run.step_count]
        for run in due_runs:
            with run.runner.select_stream(), torch.no_grad():
                run.validate_weights()
        if due_runs:
            on_progress(sum(run.step for run in runs) / sum(run.step_count for run in runs))
    for run in runs:
        run.runner.sync_stream()
