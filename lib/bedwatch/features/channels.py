"""The measurements of each feature table, as named channels with values at a stay's time steps."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from bedwatch.clinical.thresholds import is_abnormal
from bedwatch.features.period_table import STATISTICS, list_statistic_columns
from bedwatch.features.sepsis_table import HRV_FEATURES, OTHER_SIGNALS, SEPSIS_FEATURES, SIGNAL_FEATURES
from bedwatch.features.stream_tables import (
    ROLLING_FEATURES,
    ROLLING_SECONDS,
    SEGMENTS,
    STEP_SECONDS,
    VALID_RANGES,
    flatten_steps,
)
from bedwatch.features.vital_set_table import VITAL_SETS, VITALS
from bedwatch.schemas import PERIOD_FEATURES, SEVERITY_SCORES
from bedwatch.storage.blocks import unpack_array
from bedwatch.study.outcome_definitions import DefinitionSettings
from bedwatch.study.settings import Study

DisplayLabels = dict[str, tuple[str, str]]
"""Each channel's display label and unit."""
ChannelStatistics = dict[str, np.ndarray]
"""Each channel's [STATISTICS, time step]. Without a new value, `count` is 0 and `last` may be carried forward."""
COUNT, LAST = STATISTICS.index("count"), STATISTICS.index("last")
LATEST = ("count", "last")
LAB_TESTS = "lab_tests"

_PRESSURES = {name: f"any_{name}" for name in ("systolic_pressure", "diastolic_pressure", "mean_pressure")}
_DERIVED: dict[str, tuple[str, str, str, Callable[..., np.ndarray], str]] = {
    "shock_index": ("Heart rate over systolic pressure", "", "heart_rate", np.divide, "systolic_pressure"),
    "pulse_pressure": ("Pulse pressure", "mmHg", "systolic_pressure", np.subtract, "diastolic_pressure"),
    "bun_over_creatinine": ("Urea nitrogen over creatinine", "", "bun", np.divide, "creatinine"),
    "po2_over_fio2": ("PO2 over inspired oxygen", "mmHg", "po2", np.divide, "fio2"),
    "spo2_over_fio2": ("Pulse oximetry over inspired oxygen", "%", "spo2", np.divide, "fio2"),
}


@dataclass(frozen=True)
class Channels:
    table: str
    words: DisplayLabels
    """Labels of the base channels: those that the table stores."""
    laboratory: list[str]
    thresholds: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each channel of abnormal values: its `base` channel, and the `limits` that they meet."""

    @classmethod
    def from_study(cls, table: str, study: Study) -> Channels:
        by_name = {name: (variable.label, variable.unit) for name, variable in study.variables.items()}
        if table == SEPSIS_FEATURES:
            labels = {f"hrv_{name}": (f"Heart-rate variability: {text}", "") for name, text in HRV_FEATURES.items()}
            labels |= {
                f"{signal}_{name}": (f"{by_name[signal][0]}: half-hour {name}", "")
                for signal in OTHER_SIGNALS
                for name in SIGNAL_FEATURES
            }
        elif table == ROLLING_FEATURES:
            labels = {
                f"{signal}_{name}_5min": (f"{by_name[signal][0]}: 5-minute {text}", by_name[signal][1])
                for signal in study.stream_signals or VALID_RANGES
                for name, text in (("mean", "mean"), ("sd", "SD"))
            }
        else:
            periods = study.periods.variables if study.periods else []
            names = {PERIOD_FEATURES: periods, VITAL_SETS: VITALS, SEGMENTS: list(VALID_RANGES), SEVERITY_SCORES: []}
            labels = {name: by_name[name] for name in names[table]}
        return cls(table, labels, [name for name in labels if name in by_name and study.variables[name].laboratory])

    def add_thresholds(self, study: Study, outcomes: Iterable[str]) -> Channels:
        """Add a channel of abnormal values for each of `outcomes` that is a `threshold` on a base channel."""
        thresholds = {}
        for name, rule in ((name, rule) for name, rule in study.outcomes.items() if name in outcomes):
            for base in self.words.keys() & {rule.variable, rule.signal, f"{rule.signal}_mean_5min"}:
                limits = rule.model_dump(include={"below", "at_most", "above", "at_least"}, exclude_none=True)
                thresholds[f"{name}_values"] = {"base": base, "limits": limits}
        return replace(self, thresholds=thresholds)

    @property
    def has_steps(self) -> bool:
        return self.table in (SEGMENTS, ROLLING_FEATURES)

    def columns(self, statistics: tuple[str, ...] = STATISTICS) -> list[str]:
        names = ["segments"] if self.table == SEGMENTS else list(self.words)
        times = ["block", "steps"] if self.has_steps else ["hours"]
        return times + (list_statistic_columns(names, statistics) if self.table == PERIOD_FEATURES else names)

    def get_display_labels(self) -> DisplayLabels:
        """Return the labels of the base channels and of those merged or derived from them."""
        labels = dict(self.words)
        labels |= {name: (f"{labels[base][0]} by line or cuff", labels[base][1]) for name, base in self._list_merged()}
        labels |= {name: (label, unit) for name, (label, unit, *_) in self._list_derived()}
        for name, threshold in self.thresholds.items():
            label, unit = labels[threshold["base"]]
            limits = " and ".join(f"{key.replace('_', ' ')} {limit:g}" for key, limit in threshold["limits"].items())
            labels[name] = f"{label} when {limits}", unit
        return labels | ({LAB_TESTS: ("Kinds of laboratory result", "")} if self.laboratory else {})

    def compute_statistics(self, features: pa.Table) -> ChannelStatistics:
        channels = dict(self._iter_base_channels(features))
        for name, base in self._list_merged():
            invasive, cuff = channels[base], channels[f"cuff_{base}"]
            channels[name] = np.where(invasive[COUNT] > 0, invasive, cuff)
        for name, (_, _, first, combine, second) in self._list_derived():
            # Combine each new value of `first` with the last value of `second`.
            left, right = (channels.get(_PRESSURES.get(key, key), channels[key]) for key in (first, second))
            with np.errstate(all="ignore"):
                channels[name] = _to_statistics(np.where(left[COUNT] > 0, combine(left[LAST], right[LAST]), np.nan))
        for name, threshold in self.thresholds.items():
            rule, (count, last) = (
                DefinitionSettings.model_construct(**threshold["limits"]),
                channels[threshold["base"]][[COUNT, LAST]],
            )
            channels[name] = _to_statistics(np.where((count > 0) & is_abnormal(rule, last), last, np.nan))
        if self.laboratory:
            test_count = np.sum([channels[name][COUNT] > 0 for name in self.laboratory], axis=0)
            channels[LAB_TESTS] = _to_statistics(test_count)
        return channels

    def get_latest_values(self, features: pa.Table) -> np.ndarray:
        """Return [base channel, time step]: the last new value, or NaN. `features` needs only `columns(LATEST)`."""
        if not self.words:
            return np.zeros((0, len(features)))
        if self.table == PERIOD_FEATURES:
            pairs = [
                [features[key].to_numpy() for key in list_statistic_columns([name], LATEST)] for name in self.words
            ]
        else:
            pairs = [[values[COUNT], values[LAST]] for _, values in self._iter_base_channels(features)]
        return np.array([np.where(count > 0, last, np.nan) for count, last in pairs])

    def is_observed(self, features: pa.Table) -> np.ndarray:
        """Return [base channel, time step]: whether a new or carried value exists. Reads `columns(("last",))`."""
        if self.table == PERIOD_FEATURES:
            return np.array([features[f"{name}_last"].is_valid().to_numpy() for name in self.words])
        return ~np.isnan(self.get_latest_values(features))

    def list_input_channels(self, columns: list[str]) -> list[str]:
        """Return the channels that these columns of the table hold."""
        columns_by_channel = {name: {name, "segments", *list_statistic_columns([name])} for name in self.words}
        return [name for name, names in columns_by_channel.items() if not names.isdisjoint(columns)]

    def _list_merged(self) -> list[tuple[str, str]]:
        return [(name, base) for base, name in _PRESSURES.items() if {base, f"cuff_{base}"} <= self.words.keys()]

    def _list_derived(self) -> list[tuple[str, tuple]]:
        return [(name, rule) for name, rule in _DERIVED.items() if {rule[2], rule[4]} <= self.words.keys()]

    def _iter_base_channels(self, features: pa.Table) -> Iterator[tuple[str, np.ndarray]]:
        if self.table == SEGMENTS:
            summaries = np.concatenate([_summarize_segments(blob) for blob in features["segments"]], axis=2)
            yield from zip(self.words, summaries, strict=True)
            return
        for name in self.words:
            if self.table == PERIOD_FEATURES:
                yield name, np.array([features[column].to_numpy() for column in list_statistic_columns([name])])
            elif self.table == ROLLING_FEATURES:
                stride = STEP_SECONDS // ROLLING_SECONDS
                values = np.concatenate([_unpack_array(blob)[stride - 1 :: stride] for blob in features[name]])
                yield name, _to_statistics(values)
            else:
                yield name, _to_statistics(features[name].to_numpy())


def get_time_steps(features: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return each time step's row index in `features`, and its hours since the stay's start."""
    if "steps" not in features.column_names:
        return np.arange(len(features)), features["hours"].to_numpy()
    row, end_second = flatten_steps(features)
    return row, end_second / 3600


def _unpack_array(blob: pa.BinaryScalar, dtype: type = np.float32) -> np.ndarray:
    return np.asarray(unpack_array(blob, dtype))


def _to_statistics(values: np.ndarray) -> np.ndarray:
    return np.array([np.isfinite(values), values, np.zeros(len(values)), values, values, values], np.float32)


def _summarize_segments(blob: pa.BinaryScalar) -> np.ndarray:
    """Return [signal, STATISTICS, step]. Each step's last second holds the step's mean."""
    last = _unpack_array(blob, np.float16).reshape(-1, len(VALID_RANGES), STEP_SECONDS)[:, :, -1]
    return _to_statistics(last.T.ravel()).reshape(len(STATISTICS), len(VALID_RANGES), -1).swapaxes(0, 1)
