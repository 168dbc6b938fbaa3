"""The network's nine inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from bedwatch.models.common.attribution import Contribution, describe_category, describe_static
from bedwatch.models.interface import Parts
from bedwatch.models.ward.age_curves import BY_AGE, AgeCurves

NAMES = ["age", "sex", *(f"{name}_z" for name in BY_AGE), "temperature", "spo2", "minutes_since_previous"]


@dataclass(frozen=True)
class Inputs:
    curves: AgeCurves
    usual: np.ndarray
    """The training means, which impute missing values. The name is a stored key."""
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def fit(cls, sets: pl.DataFrame) -> Self:
        curves = AgeCurves.fit(sets["years"].to_numpy(), sets.select(BY_AGE).to_numpy(), sets["stay"].to_numpy())
        raw = pl.DataFrame(_build_raw_inputs(sets, curves)).fill_nan(None)
        return cls(curves, *(statistic.fill_null(0).to_numpy()[0] for statistic in (raw.mean(), raw.min(), raw.max())))

    def build_matrix(self, sets: pl.DataFrame) -> np.ndarray:
        """Return [row, input], clipped to the training range and scaled to [0, 1]."""
        return self.scale_inputs(_build_raw_inputs(sets, self.curves))

    def scale_inputs(self, raw: np.ndarray) -> np.ndarray:
        """Impute, clip and scale `raw`, whose last axis is the inputs."""
        span = np.where(self.high > self.low, self.high - self.low, np.inf)
        return ((np.where(np.isnan(raw), self.usual, raw) - self.low) / span).clip(0, 1)

    def add_to_parts(self, parts: Parts) -> None:
        parts.put("curves", **vars(self.curves))
        parts.put("inputs", usual=self.usual, low=self.low, high=self.high)

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        return cls(AgeCurves(**parts.get("curves")), **parts.get("inputs"))


def describe_inputs(attributions: np.ndarray, sets: pl.DataFrame) -> Iterator[Contribution]:
    """Yield the contributions for `attributions` [input, row of `sets`]. Values are as charted, not z-scores."""
    of_age, of_sex, *of_vitals, of_interval = attributions
    yield describe_static("age_years", of_age, sets["years"].to_numpy())
    sexes = ("female", "male")
    yield from describe_category("sex", of_sex, sexes, [sets["sex"].eq_missing(sex).to_numpy() for sex in sexes])
    for name, attribution in zip((*BY_AGE, "temperature", "spo2"), of_vitals, strict=True):
        label = "{label}, for age" if name in BY_AGE else "{label}"
        yield Contribution(name, label, "{unit}", attribution, sets[name].to_numpy(), name)
    yield describe_static("minutes_since_previous", of_interval, sets["minutes_since_previous"].to_numpy())


def _build_raw_inputs(sets: pl.DataFrame, curves: AgeCurves) -> np.ndarray:
    values = (
        sets.select("years", pl.col("sex") == "male", *BY_AGE, *NAMES[-3:]).cast(pl.Float64).to_numpy(writable=True)
    )
    values[:, 2:6] = curves.compute_z_scores(values[:, 0], values[:, 2:6])
    return values
