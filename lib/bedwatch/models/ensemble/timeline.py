"""Converts any feature table to time steps with static features, and the channels' readings at them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bedwatch.features.channels import COUNT, Channels, get_time_steps
from bedwatch.features.period_table import STATISTICS
from bedwatch.features.vital_set_table import VITAL_SETS
from bedwatch.models.common.attribution import CATEGORY_LABELS, STATIC_LABELS
from bedwatch.models.common.feature_rows import encode_categories, get_stay_numbers, index_list_items
from bedwatch.schemas import PERIOD_FEATURES, STAY_KEY

CATEGORIES = ("sex", "unit_type")
_STATICS = ("age_years", "gestation_weeks", "birth_weight_g")
_STATICS_BY_TABLE = {PERIOD_FEATURES: ("ventilated", "had_icu", "icu_hours"), VITAL_SETS: ("minutes_since_previous",)}


@dataclass(frozen=True)
class Timeline:
    """Time steps sorted by stay and time, and readings sorted by channel and time step."""

    stay: np.ndarray
    hours: np.ndarray
    statics: np.ndarray
    """[time step, static feature]"""
    channel: np.ndarray
    time_step: np.ndarray
    readings: np.ndarray
    """[reading, STATISTICS]"""

    @classmethod
    def concatenate_parts(cls, parts: Sequence[Self]) -> tuple[Self, np.ndarray]:
        """Merge `parts` given in any order. Also returns each time step's index in their concatenation."""
        stay, hours, statics, channel, readings = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("stay", "hours", "statics", "channel", "readings")
        )
        order, offsets = np.lexsort([hours, stay]), np.cumsum([0, *(len(part.stay) for part in parts[:-1])])
        time_step = np.argsort(order)[
            np.concatenate([part.time_step + at for part, at in zip(parts, offsets, strict=True)])
        ]
        reading_order = np.argsort((channel.astype(np.int64) << 32) + time_step)
        return cls(
            stay[order],
            hours[order],
            statics[order],
            channel[reading_order],
            time_step[reading_order],
            readings.take(reading_order, 0),
        ), order

    def get_positions(self) -> np.ndarray:
        """Return each time step's index within its stay."""
        return np.arange(len(self.stay)) - np.searchsorted(self.stay, self.stay)

    def compute_median_age(self) -> float | None:
        """Return the median `age_years` of the stays that have one."""
        ages = self.statics[self.get_positions() == 0, 1 + _STATICS.index("age_years")]
        return None if np.isnan(ages).all() else float(np.nanmedian(ages))

    def iter_blocks(self, size: int = 1800) -> Iterator[slice]:
        """Yield slices of whole stays, of about `size` time steps each."""
        starts = np.append(np.flatnonzero(np.diff(self.stay, prepend=-1)), len(self.stay))
        edges = np.unique(starts[np.searchsorted(starts, [*range(0, len(self.stay), size), len(self.stay)])])
        return map(slice, edges[:-1], edges[1:], strict=True)


@dataclass(frozen=True)
class Reader:
    channels: Channels
    drug_classes: list[str]
    categories: dict[str, list[str]]

    def columns(self) -> list[str]:
        drugs = ["drug_classes", "drug_hours"] if self.drug_classes else []
        return [*STAY_KEY, *self._get_numeric_statics(), *CATEGORIES, *self.channels.columns(), *drugs]

    def list_input_names(self) -> list[str]:
        return [*self.channels.get_display_labels(), *self.drug_classes, *self._get_numeric_statics()]

    def describe_statics(self) -> list[tuple[str, str, str]]:
        """Return each static feature's input name, label and unit."""
        numbers = [(name, *STATIC_LABELS[name]) for name in ("hours", *self._get_numeric_statics())]
        named = ((name, value) for name, values in self.categories.items() for value in values)
        return numbers + [(name, f"{CATEGORY_LABELS[name]} is {value}", "") for name, value in named]

    def build_timeline(self, features: pa.Table, stay: np.ndarray | None = None) -> tuple[Timeline, np.ndarray]:
        """Return the timeline of `features`, and each time step's row index. `stay` defaults to the stay keys."""
        stay = get_stay_numbers(features) if stay is None else stay
        row, hours = get_time_steps(features)
        statics = [features[name].cast(pa.float64()).to_numpy() for name in self._get_numeric_statics()]
        statics += encode_categories(features, self.categories)
        parts = []
        for channel, statistics in enumerate(self.channels.compute_statistics(features).values()):
            time_step = np.flatnonzero(statistics[COUNT])
            parts.append((np.full(len(time_step), channel), time_step, statistics[:, time_step].T))
        if self.drug_classes:
            parts.append(self._read_doses(features, len(parts)))
        channels, time_steps, readings = map(np.concatenate, zip(*parts, strict=True))
        static_values = np.column_stack([hours, np.column_stack(statics)[row]]).astype(np.float32)
        readings = np.ascontiguousarray(readings, np.float32)
        return Timeline(
            stay[row].astype(np.int64), hours, static_values, channels.astype(np.int32), time_steps, readings
        ), row

    def _get_numeric_statics(self) -> tuple[str, ...]:
        return _STATICS + _STATICS_BY_TABLE.get(self.channels.table, ())

    def _read_doses(self, features: pa.Table, first_channel: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the drug channels' readings. A period's drug-hours of a class count as that many readings."""
        row, drug = index_list_items(features["drug_classes"], self.drug_classes)
        hours = pc.list_flatten(features["drug_hours"]).to_numpy()
        dose_indices = np.flatnonzero((drug >= 0) & (hours > 0))
        dose_indices = dose_indices[np.argsort(drug[dose_indices], kind="stable")]
        return (
            first_channel + drug[dose_indices],
            row[dose_indices],
            np.repeat(hours[dose_indices, None], len(STATISTICS), axis=1),
        )
