"""A fitted CI-M: inputs, a network and a calibrator for each period."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, override

import numpy as np
import pyarrow as pa

from bedwatch.models.cim.settings import MIN_CLASS_SIZE, CimSettings
from bedwatch.models.common.attribution import ExplainedModel
from bedwatch.models.interface import Explanation, Fit, Parts, Scores, TrainingRows, WorkerGroup
from bedwatch.schemas import PERIOD_FEATURES

# The kernels are imported where they are used: every command that names this model loads this file.
if TYPE_CHECKING:
    import polars as pl
    import pyarrow.dataset as ds

    from bedwatch.labels import Labels
    from bedwatch.models.cim.calibration import Calibration
    from bedwatch.models.cim.inputs import Inputs
    from bedwatch.statistics.metrics import Metric
    from bedwatch.study.settings import Study


@dataclass(frozen=True)
class CriticalityIndex(ExplainedModel):
    Settings = CimSettings
    feature_set = PERIOD_FEATURES
    trains_on = "gpus"
    required_statics = ("age_years",)
    follows_alert_rule = True
    min_class_size = MIN_CLASS_SIZE

    inputs: Inputs
    weights: list[np.ndarray]
    """A slot for each period, from the first."""
    calibration: Calibration

    @classmethod
    def fit(cls, settings: CimSettings, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        from bedwatch.models.cim.fitting import fit_cim  # scoring does without PyTorch

        return fit_cim(cls, settings, study, rows, team)

    def columns(self) -> list[str]:
        return [*self.inputs.columns(), "had_icu", "hours"]

    def scores(self, features: pa.Table) -> Scores:
        return Scores(np.arange(len(features)), features["hours"].to_numpy(), self.predict_risk(features))

    def explain_scores(self, features: pa.Table, scores: Scores) -> Explanation:
        from bedwatch.models.cim.reasons import explain_rows

        return explain_rows(self.inputs, self.weights, self.calibration, features.take(scores.row))

    def predict_risk(self, features: pa.Table) -> np.ndarray:
        from bedwatch.models.cim.indices import compute_fold_indices

        # Hours beyond the last model are scored as its period would be.
        period = np.minimum(features["period"].to_numpy(), last := len(self.weights[0]))
        # Double precision makes a score independent of the other rows in its batch.
        index, order = np.empty(len(period)), np.argsort(period, kind="stable")
        inputs = (
            self.inputs.build_scaled_inputs(features, last, order),
            self.inputs.build_drug_inputs(features, last)[order],
        )
        index[order] = compute_fold_indices(self.weights, period[order] - 1, *inputs).mean(axis=0)
        return self.calibration.predict_risk(
            index, features["ventilated"].to_numpy(), features["had_icu"].to_numpy(), period
        )

    def to_parts(self) -> Parts:
        parts = Parts()
        parts.put("inputs", **vars(self.inputs))
        parts.put_list("network", self.weights)
        parts.put("spline", **vars(self.calibration.spline))
        parts.put("calibration", coefficients=self.calibration.coefficients)
        return parts

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        from bedwatch.models.cim.calibration import Calibration, Spline
        from bedwatch.models.cim.inputs import Inputs

        calibration = Calibration(Spline(**parts.get("spline")), **parts.get("calibration"))
        return cls(Inputs(**parts.get("inputs")), parts.get_list("network"), calibration)

    @classmethod
    @override
    def select_published_cohort(
        cls, study: Study, scores: pl.DataFrame, features: ds.Dataset, labels: Labels
    ) -> tuple[pl.DataFrame, list[Metric]]:
        from bedwatch.models.cim.published import select_published_rows

        if not labels.target.is_death_in_hospital:
            return scores.clear(), []
        return select_published_rows(study.cohort, scores, features, labels)
