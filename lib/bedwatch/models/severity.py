"""The scores of `severity_scores` as models: their points, calibrated on the training patients."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from bedwatch.clinical.rules import describe_ages, load_score_rules
from bedwatch.features.cohort import is_evaluated
from bedwatch.features.severity_table import SEVERITY_SCHEMA
from bedwatch.models.common.cases import TooFewPatientsError
from bedwatch.models.interface import Fit, Model, Parts, Scores, TargetSettings, TrainingRows, WorkerGroup
from bedwatch.schemas import SEVERITY_SCORES
from bedwatch.study.settings import Study

_LOG_ODDS_STEP = 1e-6


@dataclass(frozen=True)
class SeverityScore(Model):
    """A row without any input gets no risk. Nor does any row if there were too few patients to calibrate on."""

    Settings = TargetSettings
    feature_set = SEVERITY_SCORES
    follows_alert_rule = True
    is_comparator = True
    min_class_size = 0  # a preset's comparator must not stop the run of its other models
    score_name: ClassVar[str]

    line: np.ndarray | None

    @classmethod
    def fit(cls, settings: TargetSettings, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        from bedwatch.models.common.point_scores import fit_point_score  # loading a study imports no SciPy

        score = load_score_rules().scores[cls.score_name]
        where = (ds.field("score") == cls.score_name) & is_evaluated(study.cohort, ds.field, SEVERITY_SCHEMA.names)
        periods = pl.DataFrame(rows.read(where))
        if periods.is_empty():
            ages = f"ages {describe_ages(score)}"
            return Fit(Parts(), 1, notes=[f"{score.label} is not applied: it is for {ages}, and has no training row."])
        notes, periods = _describe_missing_inputs(periods, score.label), periods.filter(pl.col("input_coverage") > 0)
        points, step = periods["points"].to_numpy(), 1 if score.is_integer else _LOG_ODDS_STEP
        try:
            fit = fit_point_score(points, periods, rows.labels, study.alerts, "the outcome", step)
        except TooFewPatientsError:
            note = f"Too few training patients have {score.label} to calibrate it, so it has points but no risks."
            return Fit(Parts(), 1, notes=[*notes, f"{note} With more data, use --retrain."])
        fit.notes += notes
        return fit

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        return cls(parts.arrays.get("line"))

    def columns(self) -> list[str]:
        return ["score", "hours", "points", "input_coverage"]

    def scores(self, features: pa.Table) -> Scores:
        from bedwatch.models.logistic import calibrated

        if self.line is None:
            return Scores(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))
        is_scored = pc.and_(pc.equal(features["score"], self.score_name), pc.greater(features["input_coverage"], 0))
        row = np.flatnonzero(is_scored.fill_null(False))
        return Scores(row, features["hours"].to_numpy()[row], calibrated(self.line, features["points"].to_numpy()[row]))


def _describe_missing_inputs(periods: pl.DataFrame, label: str) -> list[str]:
    """Name the inputs that all of `periods` lack, and those that most of them lack."""
    counts = periods["missing_inputs"].explode().drop_nulls().value_counts().sort("missing_inputs").rows()
    absent = [name for name, count in counts if count == len(periods)]
    rare = [name for name, count in counts if len(periods) / 2 < count < len(periods)]
    return [f"The data lack these inputs of {label}, which score as normal: {', '.join(absent)}."] * bool(absent) + [
        f"Most of its scores lack: {', '.join(rare)}."
    ] * bool(rare)


class Phoenix(SeverityScore):
    score_name = "phoenix"


class Psofa(SeverityScore):
    score_name = "psofa"


class Pelod2(SeverityScore):
    score_name = "pelod2"


class Pim3(SeverityScore):
    score_name = "pim3"


class Nsofa(SeverityScore):
    score_name = "nsofa"


class Sofa(SeverityScore):
    score_name = "sofa"


class Qsofa(SeverityScore):
    score_name = "qsofa"


class News2(SeverityScore):
    score_name = "news2"
