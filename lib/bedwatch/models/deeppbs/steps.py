"""Imputed steps, in memory or on disk, and their batches and predictions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from bedwatch.features.stream_tables import STEP_SECONDS, VALID_RANGES
from bedwatch.models.common.cuda_graphs import copy_to_device, disable_tf32
from bedwatch.models.deeppbs.layouts import PADDED, PackedLayout
from bedwatch.models.deeppbs.networks import STEP_VALUES, Batch, Network
from bedwatch.models.deeppbs.windows import Windows
from bedwatch.storage.blocks import unpack_array

_STEPS_PER_BATCH = {"cpu": 4096, "cuda": 131_072}
_STEPS_PER_COPY = 128
"""The half-precision copy of this many steps stays in a CPU's cache."""


def iter_row_segments(features: pa.Table) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each row's slice of the table's steps, and its segments [step, signal, second]."""
    first = 0
    for cell in features["segments"]:
        halves = torch.from_numpy(np.array(unpack_array(cell, np.float16)))  # PyTorch widens these ten times faster
        segments = halves.float().numpy().reshape(-1, len(VALID_RANGES), STEP_SECONDS)
        yield slice(first, first := first + len(segments)), segments


@dataclass(frozen=True)
class Steps:
    values: torch.Tensor
    """[step, STEP_VALUES] in half precision. It may be mapped from a file far larger than memory."""
    statics: np.ndarray
    """[step, column of `encode_statics`]"""

    def build_batch(
        self, windows: Windows, device: str, max_length: int = 0, buffer: torch.Tensor | None = None
    ) -> tuple[Batch, np.ndarray]:
        """Return the batch of `windows`, and the step index or -1 at each [window, position] of a network's output.

        The output is padded to at least `max_length` steps. So is the batch, unless `device` is the CPU.
        The batch's steps overwrite any `buffer`, which grows as required: a new one would cost a page fault per 4 kB.
        """
        lengths = windows.end - windows.start
        position = np.arange(lengths.max(initial=max_length) + 1)
        step = np.where(position < lengths[:, None], windows.start[:, None] + position, -1)
        layout = PackedLayout(step, lengths) if device == "cpu" else PADDED
        source = layout.distinct_steps if isinstance(layout, PackedLayout) else step
        values = self._read_values(source.ravel(), device, buffer).view(*source.shape, STEP_VALUES)
        statics = np.column_stack([self.statics[windows.start], np.log1p(windows.hours_before) / 3]).astype(np.float32)
        return Batch(values, copy_to_device(statics, device), copy_to_device(lengths, device), layout), step

    def _read_values(self, step: np.ndarray, device: str, buffer: torch.Tensor | None) -> torch.Tensor:
        """Return the single-precision values of the indices `step`, with zeros for -1."""
        shape = len(step), STEP_VALUES
        values = torch.empty(shape, device=device) if buffer is None else buffer.resize_(shape)
        index = copy_to_device(np.maximum(step, 0), self.values.device)
        chunk_size = _STEPS_PER_COPY if device == "cpu" else len(step)
        for target, chunk in zip(values.split(chunk_size), index.split(chunk_size), strict=True):
            target.copy_(self.values.index_select(0, chunk).to(device))
        return values.index_fill_(0, copy_to_device(np.flatnonzero(step < 0), device), 0)

    def predict_log_odds(self, networks: Sequence[Network], windows: Windows, device: str) -> np.ndarray:
        """Return the mean log odds of `networks` for each of `windows.list_scored_steps()`."""

        def predict_batch(batch: Batch) -> torch.Tensor:
            return torch.stack([network.eval()(batch) for network in networks]).mean(0).diff()

        return self.map_windows(predict_batch, 1, windows, device)[:, 0]

    @torch.no_grad()
    def map_windows(
        self, function: Callable[[Batch], torch.Tensor], output_count: int, windows: Windows, device: str
    ) -> np.ndarray:
        """Return [scored step of `windows`, output]. `function` maps a batch to [window, step, `output_count`].

        If windows have the same start, `function` must be causal: only the longest of them is computed.
        """
        windows = windows.merge_prefixes()
        size = max(1, _STEPS_PER_BATCH[torch.device(device).type] // windows.max_length)
        parts, buffer = [np.zeros((0, output_count), np.float32)], torch.empty(0) if device == "cpu" else None

        def map_batch(subset: Windows) -> np.ndarray:
            batch, step = self.build_batch(subset, device, buffer=buffer)
            outputs: np.ndarray = function(batch).cpu().numpy()[step >= subset.scored_start[:, None]]
            return outputs

        for first in range(0, len(windows), size):
            with disable_tf32(device):  # it also locks the GPU, so that only one thread's batch occupies its memory
                parts.append(map_batch(windows[first : first + size]))
        return np.concatenate(parts)
