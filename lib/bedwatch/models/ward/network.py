"""The fitted `ward_ann` model: its inputs, a network per fold, and a calibration."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from bedwatch.models.common.attribution import ExplainedModel, build_explanation
from bedwatch.models.common.deeplift import compute_stack_attributions
from bedwatch.models.common.stack import compute_fold_log_odds
from bedwatch.models.interface import Explanation, Fit, Parts, Scores, TrainingRows, WorkerGroup
from bedwatch.models.logistic import calibrated
from bedwatch.models.ward.inputs import Inputs, describe_inputs
from bedwatch.models.ward.sets import WardModel, add_ages
from bedwatch.models.ward.settings import WardAnnSettings
from bedwatch.study.settings import Study


@dataclass(frozen=True)
class WardAnn(WardModel, ExplainedModel):
    Settings = WardAnnSettings
    trains_on = "gpus"

    inputs: Inputs
    weights: list[np.ndarray]
    line: np.ndarray

    @classmethod
    def fit(cls, settings: WardAnnSettings, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        from bedwatch.models.ward.fitting import fit_network  # scoring does without PyTorch

        return fit_network(cls, settings, study, rows, team)

    def to_parts(self) -> Parts:
        parts = Parts(arrays={"line": self.line})
        self.inputs.add_to_parts(parts)
        parts.put_list("network", self.weights)
        return parts

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        return cls(Inputs.from_parts(parts), parts.get_list("network"), parts.arrays["line"])

    def scores(self, features: pa.Table) -> Scores:
        row, sets = add_ages(features)
        log_odds = compute_fold_log_odds(self.weights, self.inputs.build_matrix(sets)).mean(0)
        return Scores(row, sets["hours"].to_numpy(), calibrated(self.line, log_odds))

    def explain_scores(self, features: pa.Table, scores: Scores) -> Explanation:
        _, sets = add_ages(features.take(scores.row))
        attributions, reference_output = compute_stack_attributions(
            self.weights, 0, self.inputs.build_matrix(sets), self.inputs.scale_inputs(self.inputs.usual)
        )
        intercept, slope = self.line
        return build_explanation(intercept + slope * reference_output, describe_inputs(slope * attributions.T, sets))
