"""The periods of a batch of stays, concatenated as rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Grid:
    seconds: int
    """The length of a period."""
    offsets: np.ndarray
    """Stay i has the rows from offsets[i] up to offsets[i + 1]."""
    stay: np.ndarray
    period: np.ndarray
    """Numbered from 1. A period includes its end, and period 1 also includes all earlier times."""
    end_second: np.ndarray
    """The second that a row describes: its period's end, or the stay's reference second if that comes first."""

    @classmethod
    def from_stays(cls, reference: np.ndarray, follow_up: np.ndarray, seconds: int) -> Self:
        """Give each stay periods of `seconds`, through the one that contains its `follow_up` second."""
        counts = np.maximum(np.ceil(follow_up / seconds), 1).astype(np.int64)
        offsets = np.concatenate([[0], np.cumsum(counts)])
        stay = np.repeat(np.arange(len(counts)), counts)
        period = np.arange(offsets[-1]) - offsets[stay] + 1
        return cls(seconds, offsets, stay, period, np.fmin(period * seconds, reference[stay]).astype(np.int64))

    def __len__(self) -> int:
        return len(self.stay)

    def find_first_rows(self, stay: np.ndarray, available: np.ndarray) -> np.ndarray:
        """Return the first row of each `stay` that ends at or after `available`, or the stay's end offset if none."""
        row = self.offsets[stay] + np.maximum(available.astype(np.int64) - 1, 0) // self.seconds
        end = self.offsets[stay + 1]
        return np.where(available <= self.end_second[end - 1], row, end)

    def has_occurred(self, stay: np.ndarray, available: np.ndarray) -> np.ndarray:
        """For each row, whether any event of its stay is `available` by the row's end."""
        first = self.offsets[1:].copy()
        np.minimum.at(first, stay, self.find_first_rows(stay, available))
        return np.arange(len(self)) >= first[self.stay]
