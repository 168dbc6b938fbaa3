"""The half-hour windows that a classifier is trained on."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from bedwatch.features.sepsis_table import SEPSIS_COLUMNS
from bedwatch.models.sepsis.selection import Selection
from bedwatch.models.sepsis.settings import Reduction, Signals

_CONTROLS_PER_CASE = 4


@dataclass(frozen=True)
class Windows:
    changes: np.ndarray
    label: np.ndarray
    lead_hours: np.ndarray
    """The time to onset, or to a control's pseudo-onset; 0 if there is neither."""

    @classmethod
    def from_rows(cls, rows: pl.DataFrame, changes: np.ndarray) -> Self:
        """Select the rows of `changes` that `rows["index"]` names."""
        return cls(changes[rows["index"].to_numpy()], rows["label"].to_numpy(), rows["lead_hours"].to_numpy())

    def __getitem__(self, indices: np.ndarray) -> Self:
        return type(self)(*(part[indices] for part in vars(self).values()))

    @property
    def has_both_labels(self) -> bool:
        return 0 < self.label.sum() < len(self.label)

    def sample_rows(self, max_rows: int, seed: int) -> Self:
        rng = np.random.default_rng(seed)
        cases, controls = (rng.permutation(np.flatnonzero(rows)) for rows in (self.label, ~self.label))
        controls = controls[: _CONTROLS_PER_CASE * len(cases)]
        fraction = min(1, max_rows / (len(cases) + len(controls)))
        return self[np.sort(np.concatenate([rows[: int(np.ceil(fraction * len(rows)))] for rows in (cases, controls)]))]

    def fit_selection(self, reduction: Reduction, signals: Signals = "all") -> Selection:
        is_candidate = [signals == "all" or name.startswith(tuple(signals.split("+"))) for name in SEPSIS_COLUMNS]
        return Selection.fit(self.changes, self.label, self.lead_hours, np.flatnonzero(is_candidate), reduction)
