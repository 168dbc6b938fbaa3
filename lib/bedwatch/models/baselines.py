"""Comparators without vital signs: static features only, and elapsed time only."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa
from scipy.special import expit

from bedwatch.features.stream_tables import ROLLING_FEATURES, flatten_steps
from bedwatch.models.alerts import alert_threshold
from bedwatch.models.common import infants
from bedwatch.models.common.infant_cohorts import FENG_RULES, LEE_RULES, select_published_steps
from bedwatch.models.common.published import CohortRules, compute_published_metrics
from bedwatch.models.interface import Fit, Parts, Scores, TrainingRows, WorkerGroup
from bedwatch.models.logistic import fit_penalised_logistic
from bedwatch.study.section import Section
from bedwatch.study.settings import Study

_FOLD_COUNT = 5


def _fit_logistic(inputs: np.ndarray, outcome: np.ndarray, ridge: float) -> np.ndarray:
    penalty = np.array([1e-6, *[ridge] * inputs.shape[1]])
    return fit_penalised_logistic(
        np.column_stack([np.ones(len(inputs)), inputs]), outcome, penalty, np.zeros(len(penalty))
    )


def _predict_risk(coefficients: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    return expit(coefficients[0] + (inputs * coefficients[1:]).sum(1))


def _predict_held_out_risk(inputs: np.ndarray, rows: pl.DataFrame, ridge: float) -> np.ndarray:
    outcome, fold = rows["label"].to_numpy(), rows["fold"].to_numpy()
    risk = np.empty(len(rows))
    for is_held_out in (fold == held_out for held_out in np.unique(fold)):
        risk[is_held_out] = _predict_risk(
            _fit_logistic(inputs[~is_held_out], outcome[~is_held_out], ridge), inputs[is_held_out]
        )
    return risk


@dataclass(frozen=True)
class _StepLogistic(infants.InfantModel):
    Settings: ClassVar[type[Section]] = Section
    feature_set = ROLLING_FEATURES
    cohort_rules: ClassVar[CohortRules]

    static_means: np.ndarray
    coefficients: np.ndarray
    last_second: int
    """The latest time in the training data. Later times are clipped to it."""
    statics: Sequence[str]

    @staticmethod
    @abstractmethod
    def build_inputs(statics: np.ndarray, second: np.ndarray) -> np.ndarray: ...

    @staticmethod
    @abstractmethod
    def evaluate_published(study: Study, steps: pl.DataFrame, statics: np.ndarray) -> list[dict]: ...

    @classmethod
    def fit(cls, settings: Section, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        names = settings.statics if isinstance(settings, infants.StaticSettings) else infants.STATIC_COLUMNS
        steps = infants.read_labelled_steps(rows, study, _FOLD_COUNT, statics=names)
        static_means = infants.compute_static_means(steps)
        statics = infants.encode_statics(steps["statics"].to_numpy(), static_means)
        inputs, outcome = cls.build_inputs(statics, steps["second"].to_numpy()), steps["label"].to_numpy()
        # Each death contributes this many positive rows, so this is a unit penalty per death.
        ridge = infants.HORIZON_HOURS * 12
        threshold = alert_threshold(study.alerts, rows.labels, steps, _predict_held_out_risk(inputs, steps, ridge))
        parts = Parts(
            {"last_second": steps["second"].max(), "statics": names},
            {"usual": static_means, "coefficients": _fit_logistic(inputs, outcome, ridge)},
        )
        in_cohort, figures = select_published_steps(rows, study, steps, cls.cohort_rules)
        if in_cohort.any():
            figures += cls.evaluate_published(study, steps.filter(in_cohort), statics[in_cohort])
        return Fit(parts, threshold, infants.count_cohort(steps), figures=figures)

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        statics = parts.facts.get("statics", infants.STATIC_COLUMNS)
        return cls(parts.arrays["usual"], parts.arrays["coefficients"], parts.facts["last_second"], statics)

    def columns(self) -> list[str]:
        return ["steps", *infants.list_static_columns(self.statics)]

    def scores(self, features: pa.Table) -> Scores:
        row, second = flatten_steps(features)
        statics = infants.encode_statics(infants.read_statics(features, self.statics), self.static_means)[row]
        return Scores(
            row,
            second / 3600,
            _predict_risk(self.coefficients, self.build_inputs(statics, np.minimum(second, self.last_second))),
        )


class StaticLogistic(_StepLogistic):
    Settings = infants.StaticSettings
    cohort_rules = LEE_RULES

    @staticmethod
    def build_inputs(statics: np.ndarray, second: np.ndarray) -> np.ndarray:
        return statics

    @staticmethod
    def evaluate_published(study: Study, steps: pl.DataFrame, statics: np.ndarray) -> list[dict]:
        last = (steps["to_end"] == 0).to_numpy()
        stays = steps.filter(last).with_columns(label="died")
        risk = _predict_held_out_risk(statics[last], stays, 1)
        return compute_published_metrics(study, "infant", stays, risk, risk >= 0.5)


class Clock(_StepLogistic):
    required_statics = ()
    cohort_rules = FENG_RULES

    @staticmethod
    def build_inputs(statics: np.ndarray, second: np.ndarray) -> np.ndarray:
        time = np.log1p(second / 3600) - 3
        return np.column_stack([time, time**2])

    @staticmethod
    def evaluate_published(study: Study, steps: pl.DataFrame, statics: np.ndarray) -> list[dict]:
        """Predict from the step's position in a window that ends with the stay, which an RNN can also count."""
        window = steps.filter(pl.col("to_end") < infants.PUBLISHED_HOURS)
        hours = window.select(pl.col("to_end").max().over("stay") - pl.col("to_end")).to_numpy()
        risk = _predict_held_out_risk(hours, window, 1)
        return compute_published_metrics(
            study, "5-minute step", window, risk, risk >= window["label"].to_numpy().mean()
        )
