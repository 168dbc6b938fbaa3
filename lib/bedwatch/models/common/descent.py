"""Trains a stack of networks: class-balanced cross-entropy, dropout, L2 and early stopping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from bedwatch.models.common.adam import FusedAdam
from bedwatch.models.common.cuda_graphs import copy_to_device
from bedwatch.models.common.examples import Examples
from bedwatch.models.common.stack import forward, from_first_layer, separate_folds
from bedwatch.models.common.training_loop import TrainingRun, train_networks
from bedwatch.models.interface import ProgressCallback

_VALIDATION_COUNT = 20
_MAX_STALE_VALIDATIONS = 6
_MASK_OFFSET_COUNT = 1 << 16


@dataclass(frozen=True)
class Schedule:
    steps: int
    learning_rate: float
    weight_decay: float
    batch_size: int
    dropout: float
    input_dropout: float = 0
    validation_rows: int = 8192
    """Per slot and class."""


def train_stack(
    initial_weights: Sequence[np.ndarray],
    examples: Examples,
    rows_by_slot: dict[int, np.ndarray],
    schedule: Schedule,
    seed: int,
    on_progress: ProgressCallback,
) -> list[np.ndarray]:
    """Train a copy of `initial_weights` on each slot's row indices, and return the weights of the whole stack.

    A slot's result depends on `seed` and its key in `rows_by_slot`, but not on the other slots.
    """
    run = _StackRun(initial_weights, examples, rows_by_slot, schedule, seed)
    train_networks([run], on_progress)
    return [weight.cpu().numpy() for weight in run.best_weights]


class _BalancedSampler:
    """Draws half of each slot's rows from each class, which equals class weighting at less cost for a rare outcome."""

    def __init__(self, examples: Examples, slots: Sequence[np.ndarray], fold_count: int) -> None:
        pools = [rows[examples.target[rows] == label] for rows in slots for label in (False, True)]
        self._sizes = np.array([len(pool) for pool in pools]).reshape(-1, 2, 1)
        self._starts = np.cumsum(self._sizes).reshape(self._sizes.shape) - self._sizes
        self._rows = np.concatenate([*pools, [0]]).astype(np.int64)
        self._examples, self._folds = examples, np.arange(fold_count)[:, None]

    def sample_rows(self, quantiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map `quantiles` [slot, class, draw] in [0, 1) to row indices and loss weights, both [slot, row]."""
        rows = self._rows[self._starts + (quantiles * self._sizes).astype(np.int64)]
        weight = np.broadcast_to((self._sizes > 0) / np.float32(rows[0].size), rows.shape)
        return rows.reshape(len(rows), -1), weight.reshape(len(rows), -1)

    def build_training_batch(self, quantiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return row indices [slot, row], and loss weights [slot, fold, row] that are 0 in a row's own fold."""
        rows, weight = self.sample_rows(quantiles)
        return rows, weight[:, None] * (self._examples.fold[rows][:, None] != self._folds)

    def build_validation_batch(self, draw_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the held-out row indices and loss weights of each slot and fold, both [slot * fold, row].

        Each slot and class gives `draw_count` evenly spaced rows. Repeated rows are merged, and padding has weight 0.
        """
        quantiles, groups = (np.arange(draw_count) + 0.5) / draw_count, []
        for rows, weight in zip(*self.sample_rows(quantiles), strict=True):
            distinct_rows, inverse = np.unique(rows, return_inverse=True)
            totals = np.bincount(inverse, weight)
            groups += [
                (distinct_rows[mask], totals[mask]) for mask in self._examples.fold[distinct_rows] == self._folds
            ]
        shape = len(groups), max(len(rows) for rows, _ in groups)
        padded_rows, padded_weight = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
        for index, (rows, weight) in enumerate(groups):
            padded_rows[index, : len(rows)], padded_weight[index, : len(rows)] = rows, weight
        return padded_rows, padded_weight


class _MaskBuffer:
    """Dropout masks, as views at random offsets of one buffer. Drawing a new mask costs as much as its layer."""

    def __init__(
        self, shape: tuple[int, ...], probability: float, rng: np.random.Generator, device: torch.device
    ) -> None:
        self._shape, self._size, self._rng = shape, math.prod(shape), rng
        is_retained = rng.random(self._size + _MASK_OFFSET_COUNT, np.float32) >= probability
        self._buffer = torch.from_numpy(is_retained / np.float32(1 - probability)).to(device)

    def draw_mask(self) -> Tensor:
        return self._buffer.narrow(0, int(self._rng.integers(_MASK_OFFSET_COUNT)), self._size).view(self._shape)


class _StackRun(TrainingRun):
    def __init__(
        self,
        initial_weights: Sequence[np.ndarray],
        examples: Examples,
        rows_by_slot: dict[int, np.ndarray],
        schedule: Schedule,
        seed: int,
    ) -> None:
        device, slot_count, fold_count = examples.inputs.device, len(rows_by_slot), initial_weights[1].shape[1]
        self.best_weights, self._average, weights = (
            [torch.from_numpy(np.repeat(weight, slot_count, axis=0)).to(device) for weight in initial_weights]
            for _ in range(3)
        )
        optimizer = FusedAdam(
            [weight.requires_grad_() for weight in weights], schedule.learning_rate, schedule.weight_decay
        )
        super().__init__(optimizer, schedule.steps, max(1, schedule.steps // _VALIDATION_COUNT))
        self._examples, self._device, self._draw_count = examples, device, max(1, schedule.batch_size // 2)
        self._slot_rngs = [np.random.default_rng([seed, slot]) for slot in rows_by_slot]
        self._target = torch.arange(2.0, device=device).repeat_interleave(self._draw_count)
        # The slots are independent, so they can share the masks.
        rng, row_count = np.random.default_rng(seed).spawn(1)[0], 2 * self._draw_count
        self._masks = [
            _MaskBuffer((row_count, weights[0].shape[1]), schedule.input_dropout, rng, device),
            *(
                _MaskBuffer((fold_count, row_count, layer.shape[2]), schedule.dropout, rng, device)
                for layer in weights[2::2]
            ),
        ]
        self._sampler = _BalancedSampler(examples, list(rows_by_slot.values()), fold_count)
        rows, weight = self._sampler.build_validation_batch(schedule.validation_rows)
        target_and_weight = (
            copy_to_device(array[:, None], device).float() for array in (examples.target[rows], weight)
        )
        self._validation_batch = examples.gather_inputs(rows), *target_and_weight
        self._best_loss, self._stale_count = self._compute_validation_loss(), torch.zeros(slot_count, device=device)

    def load_batch(self) -> list[Tensor]:
        quantiles = np.stack([rng.random((2, self._draw_count)) for rng in self._slot_rngs])
        batch = [copy_to_device(array, self._device) for array in self._sampler.build_training_batch(quantiles)]
        return batch + [buffer.draw_mask() for buffer in self._masks]

    def compute_loss(self, *batch: Tensor) -> Tensor:
        rows, weight, input_mask, *layer_masks = batch
        products = self._examples.multiply_inputs(rows, input_mask, self.weights[0])
        logits = from_first_layer(self.weights, products, lambda units: units * layer_masks.pop(0))
        return cross_entropy(logits, self._target.expand_as(logits), weight, reduction="sum")

    @torch.no_grad()
    def finish_step(self) -> None:
        rate = max(1 / (2 * self.validation_interval), min(1.0, 4 / self.step))
        torch._foreach_lerp_(self._average, self.weights, rate)

    def validate_weights(self) -> None:
        loss = self._compute_validation_loss()
        is_better = (loss < self._best_loss) & (self._stale_count < _MAX_STALE_VALIDATIONS)
        for best, average in zip(self.best_weights, self._average, strict=True):
            torch.where(is_better.view(-1, *[1] * (best.ndim - 1)), average, best, out=best)
        self._best_loss = loss.where(is_better, self._best_loss)
        self._stale_count = (self._stale_count + 1) * ~is_better
        self.is_stopped = bool(self._stale_count.min() >= _MAX_STALE_VALIDATIONS)

    def _compute_validation_loss(self) -> Tensor:
        """Return the moving average's loss per slot, summed over folds: one fold has too few cases to stop on."""
        inputs, target, weight = self._validation_batch
        losses = cross_entropy(forward(separate_folds(self._average), inputs), target, weight, reduction="none")
        return losses.view(len(self._slot_rngs), -1).sum(1)
