"""The comparator for hypotension: the mean arterial pressure of the last 5 minutes, calibrated."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.features.channels import Channels, get_time_steps
from bedwatch.features.stream_tables import ROLLING_FEATURES
from bedwatch.models.common.point_scores import fit_point_score
from bedwatch.models.interface import Fit, Model, Parts, Scores, TargetSettings, TrainingRows, WorkerGroup
from bedwatch.models.logistic import calibrated
from bedwatch.study.settings import Study

_CHANNELS = Channels(ROLLING_FEATURES, {"mean_pressure_mean_5min": ("Mean arterial pressure", "mmHg")}, [])
_RESOLUTION_MMHG = 0.001


@dataclass(frozen=True)
class LatestPressure(Model):
    """Its points are minus the pressure. A step without a valid arterial sample gets no risk."""

    Settings = TargetSettings
    feature_set = ROLLING_FEATURES
    follows_alert_rule = True
    is_comparator = True

    line: np.ndarray

    @classmethod
    def fit(cls, settings: TargetSettings, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        parts = [pl.DataFrame(schema={"stay": pl.UInt32, "patient_id": str, "hours": float, "points": float})]
        for batch in rows.batches(_CHANNELS.columns()):
            row, hours, points = _read_points(batch)
            stays = pl.DataFrame(batch.select(["stay", "patient_id"]))
            parts.append(stays[row].with_columns(hours=hours, points=points))
        steps = rows.labels.add_labels(pl.concat(parts).sort("stay", "hours")).drop_nulls("label")
        return fit_point_score(
            steps["points"].to_numpy(),
            steps,
            rows.labels,
            study.alerts,
            "the outcome and an arterial pressure",
            _RESOLUTION_MMHG,
            lambda points: f"at {-points:.3g} mmHg or less",
        )

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        return cls(parts.arrays["line"])

    def columns(self) -> list[str]:
        return _CHANNELS.columns()

    def scores(self, features: pa.Table) -> Scores:
        row, hours, points = _read_points(features)
        return Scores(row, hours, calibrated(self.line, points))


def _read_points(features: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row index, hours and points of each step that has a pressure."""
    (row, hours), (pressure,) = get_time_steps(features), _CHANNELS.get_latest_values(features)
    is_valid = ~np.isnan(pressure)
    return row[is_valid], hours[is_valid], -pressure[is_valid].astype(np.float64)
