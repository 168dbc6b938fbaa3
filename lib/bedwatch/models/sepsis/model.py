"""A fitted sepsis model: the infant's baseline, a selection of features, a classifier and its calibration."""

from dataclasses import dataclass
from typing import Any, Self, override

import numpy as np
import pyarrow as pa

from bedwatch.features.sepsis_table import SEPSIS_FEATURES
from bedwatch.models.common.attribution import ExplainedModel
from bedwatch.models.common.infants import PRETERM_LIMITS
from bedwatch.models.interface import Explanation, Fit, Parts, Scores, Target, TrainingRows, WorkerGroup
from bedwatch.models.logistic import calibrated
from bedwatch.models.sepsis import baseline, classifiers
from bedwatch.models.sepsis.reasons import explain_changes
from bedwatch.models.sepsis.selection import Selection
from bedwatch.models.sepsis.settings import ClassifierName, SepsisSettings
from bedwatch.study.settings import Study

_MIN_FITS_FOR_PROCESSES = 1500
"""About a minute of classifier fits on one core, half of which repays the start of two Ray workers."""


@dataclass(frozen=True)
class Sepsis(ExplainedModel):
    Settings = SepsisSettings
    feature_set = SEPSIS_FEATURES
    trains_on = "cores"
    upper_limits = PRETERM_LIMITS
    follows_alert_rule = True
    looks_back = True

    selection: Selection
    classifier: ClassifierName
    arrays: dict[str, Any]
    line: np.ndarray

    @classmethod
    def target(cls, settings: SepsisSettings) -> Target:
        return Target((settings.outcome,), settings.horizon_hours)

    @classmethod
    @override
    def should_use_processes(cls, settings: SepsisSettings, study: Study) -> bool:
        grid = settings.grid
        fit_count = len(grid.list_cells()) * grid.repeats * settings.folds * len(grid.classifiers)
        return "published" in study.protocols and fit_count >= _MIN_FITS_FOR_PROCESSES

    @classmethod
    def fit(cls, settings: SepsisSettings, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        from bedwatch.models.sepsis.fitting import fit_sepsis

        return fit_sepsis(cls, settings, study, rows, team)

    def to_parts(self) -> Parts:
        parts = Parts({"name": self.classifier}, {"line": self.line})
        parts.put("selection", **vars(self.selection))
        parts.put("classifier", **self.arrays)
        return parts

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        return cls(
            Selection(**parts.get("selection")), parts.facts["name"], parts.get("classifier"), parts.arrays["line"]
        )

    def columns(self) -> list[str]:
        return baseline.COLUMNS

    def context(self, stay_so_far: pa.Table) -> np.ndarray:
        return np.flatnonzero(baseline.compute_changes(stay_so_far)[1])

    def scores(self, features: pa.Table) -> Scores:
        inputs = self.selection.transform_features(baseline.compute_changes(features)[0])
        risk = calibrated(self.line, classifiers.predict_log_odds(self.classifier, self.arrays, inputs))
        return Scores(np.arange(len(features)), features["hours"].to_numpy(), risk)

    def explain_scores(self, features: pa.Table, scores: Scores) -> Explanation:
        def predict_log_odds(changes: np.ndarray) -> np.ndarray:
            inputs = self.selection.transform_selected(changes)
            return self.line[0] + self.line[1] * classifiers.predict_log_odds(self.classifier, self.arrays, inputs)

        changes = baseline.compute_changes(features)[0][np.ix_(scores.row, self.selection.kept)]
        return explain_changes(predict_log_odds, changes, self.selection.kept)
