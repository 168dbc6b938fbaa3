"""The vital-sign items of Bedside PEWS (Parshuram et al. 2009), calibrated on the training patients."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.models.common.point_scores import fit_point_score
from bedwatch.models.interface import Fit, Parts, Scores, TrainingRows, WorkerGroup
from bedwatch.models.logistic import calibrated
from bedwatch.models.ward.sets import WardModel, WardSettings, add_ages
from bedwatch.study.settings import Study

_AGES_FROM = [0.25, 1, 4, 12]
_POINTS = np.array([1, 2, 4])
# [age, points, (low, high)]: the points apply at or beyond either. The published "<50" and ">150" are 49 and 151.
_LIMITS = {
    "heart_rate": [
        [[110, 150], [90, 180], [80, 190]],
        [[100, 150], [80, 170], [70, 180]],
        [[90, 120], [70, 150], [60, 170]],
        [[70, 110], [60, 130], [50, 151]],
        [[60, 100], [49, 120], [40, 140]],
    ],
    "systolic_pressure": [
        [[60, 80], [50, 100], [45, 130]],
        [[80, 100], [70, 120], [60, 150]],
        [[90, 110], [75, 125], [65, 160]],
        [[90, 120], [80, 140], [70, 170]],
        [[100, 130], [85, 150], [75, 190]],
    ],
    "respiratory_rate": [
        [[29, 61], [19, 81], [15, 91]],
        [[24, 51], [19, 71], [15, 81]],
        [[19, 41], [15, 61], [12, 71]],
        [[19, 31], [14, 41], [10, 51]],
        [[11, 17], [10, 23], [9, 30]],
    ],
}


def compute_pews_points(sets: pl.DataFrame) -> np.ndarray:
    """Return each row's score from 0 to 14, using values rounded to integers. A missing item scores 0."""
    band = np.digitize(sets["years"].to_numpy(), _AGES_FROM)
    values = {name: np.floor(sets[name].to_numpy()[:, None] + 0.5) for name in (*_LIMITS, "spo2")}
    points = (values["spo2"] <= [94, 90]).sum(1)
    for name, limits in _LIMITS.items():
        age_limits = np.array(limits)[band]
        points += (_POINTS * ((values[name] <= age_limits[..., 0]) | (values[name] >= age_limits[..., 1]))).max(1)
    return points


@dataclass(frozen=True)
class Pews(WardModel):
    Settings = WardSettings
    is_comparator = True

    line: np.ndarray

    @classmethod
    def fit(cls, settings: WardSettings, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        _, sets = add_ages(rows.read())
        return fit_point_score(compute_pews_points(sets), sets, rows.labels, study.alerts, "a critical event")

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        return cls(parts.arrays["line"])

    def scores(self, features: pa.Table) -> Scores:
        row, sets = add_ages(features)
        return Scores(row, sets["hours"].to_numpy(), calibrated(self.line, compute_pews_points(sets)))
