"""A fitted forest: a prediction every 10 seconds, and their mean every 5 minutes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, override

import numpy as np
import pyarrow as pa

from bedwatch.features.stream_tables import ROLLING_FEATURES, flatten_steps, get_rolling_seconds
from bedwatch.labels import make_hour_keys, make_second_keys
from bedwatch.models.common import infants
from bedwatch.models.common.attribution import ExplainedModel
from bedwatch.models.common.trees import Trees, convert_vote_to_log_odds
from bedwatch.models.interface import Explanation, Fit, Parts, Scores, TrainingRows, WorkerGroup
from bedwatch.models.logistic import calibrated
from bedwatch.models.preterm_forest.inputs import ROWS_PER_STEP, build_feature_matrix, fill_missing, list_features
from bedwatch.models.preterm_forest.reasons import explain_steps
from bedwatch.models.preterm_forest.settings import ForestSettings
from bedwatch.study.settings import Study


@dataclass(frozen=True)
class PretermForest(infants.InfantModel, ExplainedModel):
    Settings = ForestSettings
    feature_set = ROLLING_FEATURES
    trains_on = "cores"

    trees: Trees
    depth: int
    means: np.ndarray
    line: np.ndarray
    """The intercept and slope that calibrate the log odds of the forest's vote."""
    statics: Sequence[str] = tuple(infants.STATIC_COLUMNS)

    @classmethod
    def fit(cls, settings: ForestSettings, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        from bedwatch.models.preterm_forest.fitting import fit_forest  # scoring does without scikit-learn

        return fit_forest(cls, settings, study, rows, team)

    def to_parts(self) -> Parts:
        parts = Parts()
        parts.put("trees", **vars(self.trees))
        parts.put("forest", depth=self.depth, means=self.means, line=self.line, statics=self.statics)
        return parts

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        return cls(Trees(**parts.get("trees")), **parts.get("forest"))

    def columns(self) -> list[str]:
        return ["steps", *list_features(self.statics)]

    def scores(self, features: pa.Table) -> Scores:
        row, second = flatten_steps(features)
        return Scores(row, second / 3600, self._predict_risk(features).reshape(-1, ROWS_PER_STEP).mean(1))

    def explain_scores(self, features: pa.Table, scores: Scores) -> Explanation:
        rows, row_index = np.unique(scores.row, return_inverse=True)
        features = features.take(rows)
        is_selected = np.isin(make_second_keys(*flatten_steps(features)), make_hour_keys(row_index, scores.hours))
        matrix = build_feature_matrix(features, self.statics).T.compress(np.repeat(is_selected, ROWS_PER_STEP), 1).T
        attributions = self.trees.compute_attributions(fill_missing(matrix.copy("K"), self.means), self.depth)
        root_vote = self.trees.value[self.trees.roots].mean()
        return explain_steps(matrix, attributions, root_vote, self._calibrate_vote, self.statics)

    @classmethod
    @override
    def get_detail_table(cls, settings: ForestSettings) -> str | None:
        return "forest_predictions" if settings.keep_predictions else None

    @override
    def predict_detailed_scores(self, features: pa.Table) -> Scores:
        row, second = flatten_steps(features)
        return Scores(np.repeat(row, ROWS_PER_STEP), get_rolling_seconds(second) / 3600, self._predict_risk(features))

    def _predict_risk(self, features: pa.Table) -> np.ndarray:
        vote = self.trees.predict_mean(
            fill_missing(build_feature_matrix(features, self.statics), self.means), self.depth
        )
        return self._calibrate_vote(vote)

    def _calibrate_vote(self, vote: np.ndarray) -> np.ndarray:
        return calibrated(self.line, convert_vote_to_log_odds(vote))
