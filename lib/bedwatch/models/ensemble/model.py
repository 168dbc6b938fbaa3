"""A fitted ensemble: its inputs, its learners, and the weights that blend them into a calibrated risk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, override

import numpy as np
import pyarrow as pa

from bedwatch.models.ensemble.settings import EnsembleSettings
from bedwatch.models.interface import Explanation, Fit, Model, Parts, Scores, TrainingRows, WorkerGroup

# The kernels are imported where they are used: every command that names this model loads this file.
if TYPE_CHECKING:
    from bedwatch.models.ensemble.blend import Blend
    from bedwatch.study.settings import Study


@dataclass(frozen=True)
class Ensemble(Model):
    Settings = EnsembleSettings
    trains_on = "cores"
    looks_back = True
    explains = True
    can_adapt = True
    required_statics = ("age_years",)
    follows_alert_rule = True

    blend: Blend

    @classmethod
    def table(cls, settings: EnsembleSettings) -> str:
        return settings.features

    @classmethod
    def get_max_time_steps(cls, settings: EnsembleSettings) -> int:
        return settings.most_moments

    @classmethod
    def can_train_on_gpu(cls, settings: EnsembleSettings, rows: TrainingRows) -> bool:
        from bedwatch.models.ensemble.weighting import select_learners

        max_case_count = rows.labels.onsets["stay"].n_unique()  # the cohort's rules may exclude some
        return "network" in select_learners(max_case_count, settings.learners)

    @classmethod
    def fit(cls, settings: EnsembleSettings, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        from bedwatch.models.ensemble.fitting import fit_ensemble

        return fit_ensemble(settings, study, rows, team)

    def adapt(self, settings: EnsembleSettings, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        from bedwatch.models.ensemble.fitting import fit_ensemble

        return fit_ensemble(settings, study, rows, team, self.blend)

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        from bedwatch.models.ensemble.blend import Blend

        return cls(Blend.from_parts(parts))

    def columns(self) -> list[str]:
        return self.blend.inputs.reader.columns()

    def scores(self, features: pa.Table) -> Scores:
        timeline, row = self.blend.inputs.reader.build_timeline(features)
        risk = np.empty(len(row))
        for block in timeline.iter_blocks():
            risk[block] = self.blend.score_block(timeline, block)[0]
        return Scores(row, timeline.hours, risk)

    @override
    def score_and_explain(
        self, features: pa.Table, select: Callable[[Scores], np.ndarray]
    ) -> Iterator[tuple[Scores, list[tuple[Scores, Explanation]]]]:
        timeline, row = self.blend.inputs.reader.build_timeline(features)
        for block in timeline.iter_blocks():
            risk, explain_scores = self.blend.score_block(timeline, block)
            is_selected = select(scores := Scores(row[block], timeline.hours[block], risk))
            subset = Scores(scores.row[is_selected], scores.hours[is_selected], scores.risk[is_selected])
            yield scores, [(subset, explain_scores(is_selected))] if is_selected.any() else []
