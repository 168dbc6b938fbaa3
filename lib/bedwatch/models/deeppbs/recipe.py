"""The paper's training recipe: Adadelta, clipping, a moving average, resampled epochs and model selection."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from bedwatch.models.common.cuda_graphs import Dropout, copy_to_device
from bedwatch.models.common.training_loop import TrainingRun
from bedwatch.models.deeppbs.adadelta import FlatAdadelta
from bedwatch.models.deeppbs.layouts import PADDED
from bedwatch.models.deeppbs.losses import NO_LABEL
from bedwatch.models.deeppbs.networks import Batch, Network
from bedwatch.models.deeppbs.settings import RecipeSettings
from bedwatch.models.deeppbs.steps import Steps
from bedwatch.models.deeppbs.windows import Windows
from bedwatch.storage.paths import StoragePath, write_atomically

CLIP_NORM = 5.0
AVERAGE_DECAY = 0.999
VALIDATION_INTERVAL = 50
_INITIALIZATION_LOCK = threading.Lock()
"""Layers draw their initial weights from PyTorch's global generator."""


@dataclass(frozen=True)
class Task:
    cases: Windows
    """Windows that hold an alert step."""
    controls: Windows
    cases_per_epoch: int
    controls_per_epoch: int
    alert_weight: float
    validation: Windows
    seed: tuple[int, ...]

    @property
    def max_length(self) -> int:
        return max(self.cases.max_length, self.controls.max_length)


def get_alert_weight(label: np.ndarray, draws: Sequence[tuple[Windows, int]], factor: float) -> float:
    """Return `factor` times the expected ratio of quiet to alert steps, when each count is drawn from its windows."""
    alerts_before = np.append(0, np.cumsum(label))
    alert_count = step_count = 0.0
    for windows, count in draws:
        probability = count / max(len(windows), 1)
        alert_count += probability * (alerts_before[windows.end] - alerts_before[windows.start]).sum()
        step_count += probability * (windows.end - windows.start).sum()
    return float(factor * max(step_count - alert_count, 1) / max(alert_count, 1))


def get_average_decay(updates: int) -> float:
    """Return the decay after `updates`. Without warm-up, half of the initial weights would remain after 600."""
    return min(AVERAGE_DECAY, (1 + updates) / (10 + updates))


def compute_accuracy_times_recall(alert: np.ndarray, label: np.ndarray) -> float:
    """Return accuracy times recall, or accuracy alone if `label` has no positives."""
    return float((alert == label).mean() * (alert[label].mean() if label.any() else 1)) if len(label) else 0.0


def iter_batches(task: Task, settings: RecipeSettings) -> Iterator[Windows]:
    rng = np.random.default_rng(task.seed)
    both = task.cases + task.controls
    for _ in range(settings.epochs):
        cases = rng.choice(len(task.cases), task.cases_per_epoch, replace=False)
        controls = len(task.cases) + rng.choice(len(task.controls), task.controls_per_epoch, replace=False)
        epoch = rng.permutation(np.concatenate([cases, controls]))
        for first in range(0, len(epoch), settings.batch_size):
            yield both[epoch[first : first + settings.batch_size]]


class RecipeRun(TrainingRun):
    """The training state of one network.

    Each step seeds its dropout from the step number, so a run resumed from `checkpoint` equals an uninterrupted one.
    """

    max_gradient_norm = CLIP_NORM
    optimizer: FlatAdadelta

    def __init__(
        self,
        build: Callable[[], Network],
        task: Task,
        steps: Steps,
        label: np.ndarray,
        settings: RecipeSettings,
        device: str = "cpu",
        checkpoint: StoragePath | None = None,
    ) -> None:
        self.task, self.steps, self.label, self.device, self._checkpoint = task, steps, label, device, checkpoint
        self.seed = int(np.random.default_rng(task.seed).integers(2**31))
        with _INITIALIZATION_LOCK, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            self._network = build().to(device)
        self._average, self.best = (copy.deepcopy(self._network).to(device) for _ in range(2))  # `to` packs LSTMs
        self._averaged = _list_float_tensors(self._average), _list_float_tensors(self._network)

        weights: list[Tensor] = [weight for weight in self._network.parameters() if weight.requires_grad]
        optimizer = FlatAdadelta(weights, settings.learning_rate, settings.weight_decay)
        batch_count = -(-(task.cases_per_epoch + task.controls_per_epoch) // settings.batch_size)
        super().__init__(optimizer, settings.epochs * batch_count, VALIDATION_INTERVAL)
        self.best_score = 0.0
        if checkpoint and checkpoint.is_file():
            self._load_checkpoint(checkpoint)
        self._batches = islice(iter_batches(task, settings), self.step, None)
        Dropout.set_generator(self._network.train(), self.runner.generator)
        self._padded_to = task.max_length if self.runner.is_gpu else 0  # a CUDA graph replays one shape
        self._layout, self._buffer = PADDED, torch.empty(0, device=device)

    def load_batch(self) -> list[Tensor]:
        self.runner.generator.manual_seed(self.seed + self.step)
        batch, step = self.steps.build_batch(next(self._batches), self.device, self._padded_to, self._buffer)
        labels = copy_to_device(np.where(step < 0, NO_LABEL, self.label[step]), self.device)
        self._layout = batch.layout  # constant on a GPU, so it need not be an input of the CUDA graph
        return [batch.steps, batch.statics, batch.lengths, labels]

    def compute_loss(self, *batch: Tensor) -> Tensor:
        steps, statics, lengths, labels = batch
        return self._network.compute_loss(Batch(steps, statics, lengths, self._layout), labels, self.task.alert_weight)

    @torch.no_grad()
    def finish_step(self) -> None:
        torch._foreach_lerp_(*self._averaged, 1 - get_average_decay(self.step))

    def validate_weights(self) -> None:
        """Select the averaged network if it is the best so far, and write the checkpoint."""
        windows = self.task.validation
        alert = self.steps.predict_log_odds([self._average], windows, self.device) > 0
        is_labelled = (label := self.label[windows.list_scored_steps()]) != NO_LABEL
        if (score := compute_accuracy_times_recall(alert[is_labelled], label[is_labelled] == 1)) >= self.best_score:
            torch._foreach_copy_(_list_float_tensors(self.best), _list_float_tensors(self._average))
            self.best_score = score
        if self._checkpoint:
            self._save_checkpoint(self._checkpoint)

    def _list_state(self) -> list[Tensor]:
        weights = (
            tensor.detach()
            for network in (self._network, self._average, self.best)
            for tensor in _list_float_tensors(network)
        )
        return [*weights, self.optimizer.state]

    def _save_checkpoint(self, file: StoragePath) -> None:
        """Write the state as one tensor: copying hundreds from a GPU would take as long as several updates."""
        state = torch.cat([tensor.flatten() for tensor in self._list_state()]).cpu()
        progress = torch.tensor([self.step, self.best_score], dtype=torch.float64)
        write_atomically(file, safetensors.torch.save({"state": state, "progress": progress}))

    def _load_checkpoint(self, file: StoragePath) -> None:
        saved = safetensors.torch.load(file.read_bytes())
        state = self._list_state()
        for tensor, values in zip(state, saved["state"].split([tensor.numel() for tensor in state]), strict=True):
            tensor.copy_(values.view_as(tensor))
        self.step, self.best_score = int(saved["progress"][0]), float(saved["progress"][1])


def _list_float_tensors(network: Network) -> list[Tensor]:
    """Return the weights and the normalisation statistics of `network`."""
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]
