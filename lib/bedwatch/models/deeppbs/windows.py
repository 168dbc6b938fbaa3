"""Windows over steps that are sorted by stay and time. Steps without monitor data are absent."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bedwatch.features.stream_tables import STEP_SECONDS
from bedwatch.labels import make_second_keys
from bedwatch.models.common.infants import PUBLISHED_HOURS
from bedwatch.storage.blocks import BLOCK_SECONDS


@dataclass(frozen=True)
class Windows:
    start: np.ndarray
    end: np.ndarray
    scored_start: np.ndarray
    """The first step that takes its score from this window. Earlier steps are context."""
    hours_before: np.ndarray
    """The time in the unit before the window."""

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, indices: np.ndarray | slice) -> Self:
        return type(self)(*(part[indices] for part in vars(self).values()))

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def max_length(self) -> int:
        return int((self.end - self.start).max(initial=1))

    def merge_prefixes(self) -> Self:
        """Merge consecutive windows with the same start and adjacent scored steps. `list_scored_steps` is unchanged."""
        is_first, is_last = np.ones((2, len(self)), bool)
        is_first[1:] = is_last[:-1] = (self.start[1:] != self.start[:-1]) | (self.scored_start[1:] != self.end[:-1])
        return replace(self[is_first], end=self.end[is_last])

    def list_scored_steps(self) -> np.ndarray:
        """Return the indices of the scored steps of all windows."""
        counts = self.end - self.scored_start
        return np.repeat(self.scored_start - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


@dataclass(frozen=True)
class Sampling:
    """The training and evaluation windows of one protocol."""

    training: Windows
    evaluation: Windows
    controls_per_case: float
    alert_weight: float | None = None
    """The positive class's weight, as a multiple of the ratio of negative to positive steps. None means 1."""
    weighs_epoch: bool = False
    """Whether that ratio is of the windows drawn for an epoch, rather than of all `training` windows."""

    def select_windows(self, is_selected: np.ndarray) -> Self:
        """Retain the windows whose first step is marked in `is_selected` [step]."""
        training, evaluation = (windows[is_selected[windows.start]] for windows in (self.training, self.evaluation))
        return replace(self, training=training, evaluation=evaluation)


def _build_windows(second: np.ndarray, start: np.ndarray, end: np.ndarray, scored_start: np.ndarray) -> Windows:
    return Windows(start, end, scored_start, (second[start] - STEP_SECONDS) / 3600)


def build_block_windows(stay: np.ndarray, second: np.ndarray, before: int, after: int) -> Windows:
    """Return a window per block, extended by `before` and `after` blocks, independently of the stay's end."""
    keys = make_second_keys(stay, (second - 1) // BLOCK_SECONDS)
    blocks, scored_start = np.unique(keys, return_index=True)
    return _build_windows(
        second, np.searchsorted(keys, blocks - before), np.searchsorted(keys, blocks + after, "right"), scored_start
    )


def build_published_windows(stay: np.ndarray, second: np.ndarray) -> Windows:
    """Return the paper's window for each stay: its last 80 hours before death or discharge."""
    keys = make_second_keys(stay, second)
    end = np.searchsorted(stay, np.unique(stay), "right")
    start = np.searchsorted(keys, keys[end - 1] - PUBLISHED_HOURS * 3600, "right")
    return _build_windows(second, start, end, start)


def build_step_windows(second: np.ndarray, within: Windows | None = None) -> Windows:
    if within is None:
        steps = np.arange(len(second))
        return _build_windows(second, steps, steps + 1, steps)
    steps = within.list_scored_steps()
    return Windows(steps, steps + 1, steps, np.repeat(within.hours_before, within.end - within.scored_start))
