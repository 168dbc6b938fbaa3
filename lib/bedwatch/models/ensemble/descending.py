"""Trains the recurrent networks on concatenated sequences of time steps."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy, pad

from bedwatch.models.common.adam import FusedAdam
from bedwatch.models.common.cuda_graphs import copy_to_device, draw_dropout_mask, lock_gpu
from bedwatch.models.common.training_loop import TrainingRun, train_networks
from bedwatch.models.ensemble.cohort import Cohort
from bedwatch.models.ensemble.recurrent import (
    RecurrentNetwork,
    forward,
    initialize_weights,
    mark_continuations,
    run_recurrence,
)
from bedwatch.models.ensemble.settings import EnsembleSettings
from bedwatch.models.interface import ProgressCallback

_ASPECTS = (
    "latest",
    "first",
    "mean",
    "sd",
    "shift",
    "since",
    "rate",
    "short_count",
    "long_mean",
    "long_min",
    "long_max",
)
_MAX_SEQUENCE_LENGTH, _SEQUENCES_PER_BATCH, _MAX_ROWS_PER_BATCH = 128, 64, 2048
_MIN_BATCHES_PER_EPOCH = 30
"""Gives a small cohort enough updates."""
_LEARNING_RATE, _WEIGHT_DECAY, _INPUT_DROPOUT, _DROPOUT = 2e-3, 0.1, 0.1, 0.3


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, decay: Tensor, increment: Tensor) -> Tensor:
        states = torch.from_numpy(run_recurrence(decay.detach().numpy(), increment.detach().numpy(), False))
        ctx.save_for_backward(decay, states)
        return states

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        decay, states = ctx.saved_tensors
        increment_gradient = torch.from_numpy(
            run_recurrence(decay.detach().numpy(), gradients[0].contiguous().numpy(), True)
        )
        return increment_gradient * pad(states[:, :-1], (0, 0, 1, 0)), increment_gradient


def scan_recurrence(decay: Tensor, increment: Tensor) -> Tensor:
    """Compute `Recurrence` on a GPU, as a parallel prefix scan over [network, time step, unit].

    `decay` must be 0 at the start of each sequence, and no sequence may exceed _MAX_SEQUENCE_LENGTH time steps.
    """
    for shift in (2**power for power in range((min(_MAX_SEQUENCE_LENGTH, increment.shape[1]) - 1).bit_length())):
        earlier_decay, earlier_increment = (pad(tensor[:, :-shift], (0, 0, shift, 0)) for tensor in (decay, increment))
        decay, increment = decay * earlier_decay, torch.addcmul(increment, decay, earlier_increment)
    return increment


class _Examples(NamedTuple):
    """The sampled time steps, on the training device."""

    inputs: Tensor
    target: Tensor
    weight: Tensor


class RecurrentTrainer:
    def __init__(self, cohort: Cohort, settings: EnsembleSettings, seed: int, device: str = "cpu") -> None:
        timeline, rng = cohort.timeline, np.random.default_rng(seed)
        sequence = np.cumsum(timeline.get_positions() % _MAX_SEQUENCE_LENGTH == 0) - 1
        weight = cohort.sample_weights(sequence, settings.most_rows, rng)
        sample, is_sampled = cohort.time_steps.filter(weight > 0), weight > 0

        scaling = cohort.fit_scaling(_ASPECTS, is_sampled, rng)
        importance = cohort.priors.importance[scaling.columns]
        self._scaling = scaling.multiply_scores(importance / np.sqrt(np.mean(importance**2)))
        parts = (self._scaling(matrix) for _, matrix in cohort.iter_matrices(is_sampled))
        scaled_inputs = torch.cat([torch.from_numpy(part).half() for part in parts])
        target = torch.tensor(sample["target"].fill_null(0).to_numpy()).float()
        loss_weight = torch.from_numpy(weight[is_sampled] * sample["label"].is_not_null().to_numpy()).float()
        self._prior_log_odds = np.float32(torch.logit(target @ loss_weight / loss_weight.sum(), 1e-6))
        self._examples = _Examples(scaled_inputs.to(device), target.to(device), loss_weight.to(device))
        self._sequence, self._fold = np.unique(sequence[is_sampled], return_inverse=True)[1], sample["fold"].to_numpy()
        self._settings, self._seed, self._device = settings, seed, device

    def fit_fold(self, fold: int, on_progress: ProgressCallback) -> RecurrentNetwork:
        rows, rng = np.flatnonzero(self._fold != fold), np.random.default_rng([self._seed, fold + 1])
        dropout_seed, sequence_count = int(rng.integers(2**62)), self._sequence[-1] + 1
        weights = initialize_weights(self._examples.inputs.shape[1], self._settings.networks, rng)
        weights[-1] += self._prior_log_odds
        batch_size = min(_SEQUENCES_PER_BATCH * len(self._sequence) / sequence_count, _MAX_ROWS_PER_BATCH)
        batch_count = min(len(rows), max(_MIN_BATCHES_PER_EPOCH, int(len(rows) / batch_size)))

        def iter_batches() -> Iterator[list[Tensor]]:
            for _ in range(self._settings.epochs):
                order = np.argsort(rng.permutation(sequence_count)[self._sequence[rows]], kind="stable")
                for batch in np.array_split(rows[order], batch_count):
                    is_continuation = mark_continuations(self._sequence[batch])
                    yield [copy_to_device(array, self._device) for array in (batch, is_continuation)]

        def train_weights() -> list[np.ndarray]:
            step_count = self._settings.epochs * batch_count
            run = _RecurrentRun(weights, self._examples, iter_batches(), step_count, dropout_seed)
            train_networks([run], on_progress)
            return [weight.detach().cpu().numpy() for weight in run.weights]

        with lock_gpu(self._device):  # the run's CUDA graphs are also destroyed under the lock
            return RecurrentNetwork(self._scaling, train_weights())

    def fit_final(self, folds: Iterable[RecurrentNetwork], on_progress: ProgressCallback) -> RecurrentNetwork:
        return self.fit_fold(-1, on_progress)


class _RecurrentRun(TrainingRun):
    """AdamW with a linear warm-up and decay, and no validation."""

    def __init__(
        self,
        weights: list[np.ndarray],
        examples: _Examples,
        batches: Iterator[list[Tensor]],
        step_count: int,
        seed: int,
    ) -> None:
        device, is_gpu = examples.inputs.device, examples.inputs.is_cuda
        tensors = [torch.from_numpy(weight).to(device).requires_grad_() for weight in weights]
        # A CUDA graph would replay a float as a constant, so the learning rate is a tensor.
        self._learning_rate = torch.zeros((), dtype=torch.float32 if is_gpu else torch.float64, device=device)
        optimizer = FusedAdam(tensors, self._learning_rate, _WEIGHT_DECAY, is_decoupled=True)
        super().__init__(optimizer, step_count, validation_interval=10)
        self._examples, self._batches, self._generator = examples, batches, self.runner.generator.manual_seed(seed)
        self.finish_step()

    def load_batch(self) -> list[Tensor]:
        return next(self._batches)

    def compute_loss(self, *batch: Tensor) -> Tensor:
        rows, is_continuation = batch
        inputs, target, weight = (tensor[rows] for tensor in self._examples)
        run_sequences = scan_recurrence if self.runner.is_gpu else Recurrence.apply

        def average_units(units: Tensor, gate_logits: Tensor) -> Tensor:
            gate = gate_logits.sigmoid()
            return run_sequences((1 - gate) * is_continuation, gate * units)

        def apply_dropout(units: Tensor) -> Tensor:
            return units * draw_dropout_mask(units.shape, _DROPOUT, self._generator)

        # An input is dropped for a whole sequence, because the running average would restore a single time step.
        sequence = (~is_continuation[:, 0]).cumsum(0) - 1
        mask_count = len(rows) if self.runner.is_gpu else int(sequence[-1]) + 1  # a CUDA graph has fixed shapes
        mask = draw_dropout_mask((mask_count, inputs.shape[1]), _INPUT_DROPOUT, self._generator)
        log_odds = forward(self.weights, inputs.float() * mask[sequence], average_units, apply_dropout)[0]
        return cross_entropy(log_odds, target.expand_as(log_odds), weight)

    def finish_step(self) -> None:
        """Set the learning rate of the next step."""
        factor = min(10 * (self.step + 1), self.step_count - self.step) / self.step_count
        self._learning_rate.fill_(_LEARNING_RATE * factor)
