"""The ensemble's input columns and their labels: aspects of channels, then static features."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bedwatch.features.channels import Channels
from bedwatch.models.ensemble.history import ASPECTS, compute_history
from bedwatch.models.ensemble.timeline import Reader, Timeline
from bedwatch.models.interface import Parts

MEASUREMENT, DRUG, STATIC = "measurement", "drug", "static"
"""The types of input."""
MIN_STAYS = 10
"""A channel that fewer training stays have is left out."""
_DRUG_ASPECTS = {
    "since": "time since the last dose",
    "count": "hours given so far",
    "short_count": "hours given in the last {short:g} h",
    "long_count": "hours given in the last {long:g} h",
}
_CUMULATIVE_ASPECTS = ("count", "rate", "first", "mean", "min", "max", "sd", "shift")
_ASPECT_UNITS = {"since": "h", "count": "", "rate": "/h", "short_count": "", "long_count": ""}


@dataclass(frozen=True)
class Inputs:
    reader: Reader
    places: np.ndarray
    """[channel, aspect]: the column index, or -1. The name is a stored key."""
    windows: np.ndarray
    uses_elapsed_time: bool = True
    is_learnable: np.ndarray | bool = True
    """[channel, aspect]: false where only another site's model may use it. Only fitting reads these two."""

    @classmethod
    def fit(
        cls, reader: Reader, timeline: Timeline, short_hours: float, long_hours: float, whole_stay: bool = True
    ) -> Self:
        drugs, stay = len(reader.drug_classes), timeline.stay[timeline.time_step]
        is_new = (np.diff(stay, prepend=-1) != 0) | (np.diff(timeline.channel, prepend=-1) != 0)
        stays = np.bincount(timeline.channel[is_new], minlength=len(reader.channels.get_display_labels()) + drugs)
        used = np.repeat((stays >= MIN_STAYS)[:, None], len(ASPECTS), axis=1)
        used[len(used) - drugs :] &= np.isin(list(ASPECTS), list(_DRUG_ASPECTS))
        used &= whole_stay | ~np.isin(list(ASPECTS), _CUMULATIVE_ASPECTS)
        return cls(reader, _number_columns(used), np.array([short_hours, long_hours], np.float64), whole_stay)

    def add_columns(self, other: Self) -> Self:
        """Add the summaries of `other`, which has the same channels and windows. They are not learnable."""
        is_used = self.places >= 0
        return replace(self, places=_number_columns(is_used | (other.places >= 0)), is_learnable=is_used)

    def build_matrix(self, timeline: Timeline, block: slice, mask: np.ndarray | None = None) -> np.ndarray:
        """Return [column, time step] for `block`, or for the time steps in it that `mask` selects."""
        mask = np.ones(block.stop - block.start, bool) if mask is None else mask
        return compute_history(timeline, block, mask, self.places, self.windows)

    def get_aspect_columns(self, aspects: tuple[str, ...]) -> np.ndarray:
        columns = np.where(self.is_learnable, self.places, -1)[:, np.isin(list(ASPECTS), aspects)]
        return columns[columns >= 0]

    @property
    def statics(self) -> np.ndarray:
        """The columns of the static features that the learners use. The elapsed time is the first static."""
        return np.arange(self.places.max(initial=-1) + 1 + (not self.uses_elapsed_time), len(self.descriptions))

    @cached_property
    def descriptions(self) -> list[tuple[str, str, str]]:
        """Each column's input, its description and its unit."""
        measured, (short, long) = self.reader.channels.get_display_labels(), self.windows
        channels = [*measured, *self.reader.drug_classes]
        descriptions = []
        for channel, aspect_index in np.argwhere(self.places >= 0):
            name, aspect = channels[channel], list(ASPECTS)[aspect_index]
            if channel < len(measured):
                label, detail, unit = measured[name][0], ASPECTS[aspect], _ASPECT_UNITS.get(aspect, measured[name][1])
            else:
                label, detail, unit = name.replace("_", " ").capitalize(), _DRUG_ASPECTS[aspect], "h"
            descriptions.append((name, f"{label}, {detail.format(short=short, long=long)}", unit))
        return descriptions + self.reader.describe_statics()

    @cached_property
    def column_names(self) -> np.ndarray:
        """Each column's input."""
        return np.array([name for name, _, _ in self.descriptions])

    @cached_property
    def column_aspects(self) -> np.ndarray:
        """Each column's key in `ASPECTS`, which is empty for a static feature."""
        aspects = np.array(list(ASPECTS))[np.nonzero(self.places >= 0)[1]]
        return np.append(aspects, [""] * (len(self.descriptions) - len(aspects)))

    @cached_property
    def column_types(self) -> np.ndarray:
        is_drug = np.isin(self.column_names, self.reader.drug_classes)
        return np.select([self.column_aspects == "", is_drug], [STATIC, DRUG], MEASUREMENT)

    def find_columns(self, other: Self) -> np.ndarray:
        """Return the index here of each column of `other`."""
        indices = {key: index for index, key in enumerate(self.descriptions)}
        return np.array([indices[key] for key in other.descriptions])

    def add_to_parts(self, parts: Parts) -> None:
        parts.put("inputs", places=self.places, windows=self.windows)
        parts.put("channels", **vars(self.reader.channels))
        parts.put("reader", drug_classes=self.reader.drug_classes, categories=self.reader.categories)

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        return cls(Reader(Channels(**parts.get("channels")), **parts.get("reader")), **parts.get("inputs"))


def _number_columns(is_used: np.ndarray) -> np.ndarray:
    return np.where(is_used, np.cumsum(is_used).reshape(is_used.shape) - 1, -1)
