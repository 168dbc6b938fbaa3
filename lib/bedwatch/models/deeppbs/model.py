"""A fitted DeepPBSMonitor or step network: an imputer, a network for each fold, and a calibration."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from bedwatch.features.stream_tables import SEGMENTS, VALID_RANGES, flatten_steps
from bedwatch.labels import make_hour_keys, make_second_keys
from bedwatch.models.common import infants
from bedwatch.models.common.attribution import Contribution, ExplainedModel, build_explanation, describe_static
from bedwatch.models.common.feature_rows import get_stay_numbers
from bedwatch.models.deeppbs import windows
from bedwatch.models.deeppbs.settings import DeepPbsSettings, RecipeSettings, StepDnnSettings
from bedwatch.models.deeppbs.windows import Sampling, Windows
from bedwatch.models.interface import Explanation, Fit, Parts, Scores, TrainingRows, WorkerGroup
from bedwatch.models.logistic import calibrated
from bedwatch.schemas import STAY_KEY
from bedwatch.study.settings import Study

# PyTorch is imported where it is used: every command that names these models loads this file.
if TYPE_CHECKING:
    from bedwatch.models.deeppbs.networks import Network
    from bedwatch.models.deeppbs.steps import Steps


class SegmentModel(infants.InfantModel):
    Settings: ClassVar[type[RecipeSettings]]
    feature_set = SEGMENTS
    trains_on = "gpus"

    def __init__(self, parts: Parts) -> None:
        self.settings: Any = self.Settings.model_validate(parts.facts["settings"])
        self._parts, self._device = parts, "cpu"
        self._networks: list[Network] = []

    @staticmethod
    @abstractmethod
    def build_network(settings: Any, causal: bool) -> Network: ...

    @staticmethod
    @abstractmethod
    def build_sampling(settings: Any, stay: np.ndarray, second: np.ndarray, causal: bool) -> Sampling: ...

    @classmethod
    def fit(cls, settings: RecipeSettings, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        from bedwatch.models.deeppbs.fitting import CrossValidation

        return CrossValidation(cls, settings, study, rows, team).fit()

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        return cls(parts)

    def columns(self) -> list[str]:
        return [*STAY_KEY, "block", "steps", "segments", *infants.list_static_columns(self.settings.statics)]

    def move_to(self, device: str) -> None:
        self._device = device

    def scores(self, features: pa.Table) -> Scores:
        row, second = flatten_steps(features)
        networks, evaluation = self._load_networks(), self._build_evaluation_windows(features)
        log_odds = [steps.predict_log_odds(networks, evaluation, self._device) for steps in self._iter_draws(features)]
        return Scores(row, second / 3600, calibrated(self._parts.arrays["line"], np.mean(log_odds, axis=0)))

    def _load_networks(self) -> list[Any]:
        """Return each fold's network, on the scoring device."""
        import torch

        if not self._networks:
            for fold in range(self.settings.folds):
                self._networks.append(network := self.build_network(self.settings, causal=True))
                network.load_state_dict(
                    {name: torch.tensor(array) for name, array in self._parts.get(f"fold{fold}").items()}
                )
        return [network.to(self._device) for network in self._networks]

    def _build_evaluation_windows(self, features: pa.Table) -> Windows:
        row, second = flatten_steps(features)
        return self.build_sampling(self.settings, get_stay_numbers(features)[row], second, causal=True).evaluation

    def _iter_draws(self, features: pa.Table) -> Iterator[Steps]:
        """Yield the imputed steps of `features`, once for each of the imputer's draws."""
        import torch

        from bedwatch.models.deeppbs.imputers import Imputer
        from bedwatch.models.deeppbs.steps import Steps, iter_row_segments

        row, second = flatten_steps(features)
        statics = infants.read_statics(features, self.settings.statics)
        statics = infants.encode_statics(statics, self._parts.arrays["usual"])[row]
        imputer = Imputer.from_parts(self._parts)
        for draw in range(imputer.draws):
            filled = (
                imputer.fill_gaps(segments, statics[span, :2], second[span], draw)
                for span, segments in iter_row_segments(features)
            )
            yield Steps(torch.cat([torch.from_numpy(block).flatten(1).half() for block in filled]), statics)


class DeepPBSMonitor(SegmentModel, ExplainedModel):
    Settings = DeepPbsSettings
    looks_back = True
    finds_turning_points = True

    @staticmethod
    def build_network(settings: DeepPbsSettings, causal: bool) -> Network:
        from bedwatch.models.deeppbs.networks import DeepPbsNetwork

        return DeepPbsNetwork(settings, causal)

    @staticmethod
    def build_sampling(settings: DeepPbsSettings, stay: np.ndarray, second: np.ndarray, causal: bool) -> Sampling:
        if not causal:
            return Sampling(last := windows.build_published_windows(stay, second), last, 1 / 6, 0.1153)
        # A training window starts at any block, so an alert may occur at any position in it.
        context = settings.context_blocks
        training, evaluation = (
            windows.build_block_windows(stay, second, 0, context),
            windows.build_block_windows(stay, second, context, 0),
        )
        return Sampling(training, evaluation, 1.5, 0.5, weighs_epoch=True)

    def context(self, stay_so_far: pa.Table) -> np.ndarray:
        return super().context(stay_so_far)[-self.settings.context_blocks :]

    def scores(self, features: pa.Table) -> Scores:
        from bedwatch.models.deeppbs.turning_points import (
            OUTPUT_COUNT,
            combine_turning_points,
            predict_with_turning_points,
        )

        row, second = flatten_steps(features)
        predict = partial(predict_with_turning_points, self._load_networks())
        arguments = predict, OUTPUT_COUNT * self.settings.folds, self._build_evaluation_windows(features), self._device
        outputs = np.hstack([steps.map_windows(*arguments) for steps in self._iter_draws(features)])
        log_odds, *detections = (outputs[:, index::OUTPUT_COUNT] for index in range(OUTPUT_COUNT))
        turning_points = combine_turning_points(second, *detections)
        return Scores(row, second / 3600, calibrated(self._parts.arrays["line"], log_odds.mean(1)), turning_points)

    def explain_scores(self, features: pa.Table, scores: Scores) -> Explanation:
        from bedwatch.models.deeppbs.reasons import WindowExplainer
        from bedwatch.models.deeppbs.steps import iter_row_segments

        # Each row is one block, and has one window. Only the scored rows and their context are imputed again.
        rows = np.unique((np.unique(scores.row)[:, None] - np.arange(self.settings.context_blocks + 1)).clip(0))
        features, score_row = features.take(rows), np.searchsorted(rows, scores.row)
        row, second = flatten_steps(features)
        step = np.searchsorted(make_second_keys(row, second), make_hour_keys(score_row, scores.hours))
        evaluation = self._build_evaluation_windows(features)
        evaluation = evaluation[np.isin(row[evaluation.scored_start], score_row)]

        names, arrays, group_count = self.settings.statics, self._parts.arrays, len(infants.RACES) + 1
        race_fractions = arrays.get("race_fractions", np.full(group_count, 1 / group_count))
        reference = infants.encode_reference_statics(arrays["usual"], race_fractions, names)
        explainer = WindowExplainer(self._load_networks(), reference, names, self._device)
        by_draw = [explainer.compute_attributions(steps, evaluation) for steps in self._iter_draws(features)]
        intercept, slope = arrays["line"]
        attributions = slope * np.mean(by_draw, axis=0)[:, np.searchsorted(evaluation.list_scored_steps(), step)]
        (of_time,), of_statics, of_signals = np.split(attributions, [1, -len(VALID_RANGES)])

        # Without the stored fractions there is no valid reference for race, so its attribution is left in `other`.
        described = [name for name in names if name != "race" or "race_fractions" in arrays]
        latest = np.concatenate([segments[:, :, -1] for _, segments in iter_row_segments(features)])[step]
        contributions = [
            describe_static("hours", of_time, scores.hours),
            *infants.describe_statics(described, of_statics, infants.read_statics(features, names)[score_row].T),
            *(
                Contribution(name, "{label}, recent course, latest value", "{unit}", attribution, value, name)
                for name, attribution, value in zip(VALID_RANGES, of_signals, latest.T, strict=True)
            ),
        ]
        return build_explanation(intercept + slope * explainer.compute_baseline(), contributions)


class StepDnn(SegmentModel):
    Settings = StepDnnSettings

    @staticmethod
    def build_network(settings: StepDnnSettings, causal: bool) -> Network:
        from bedwatch.models.deeppbs.networks import StepNetwork

        return StepNetwork(settings)

    @staticmethod
    def build_sampling(settings: StepDnnSettings, stay: np.ndarray, second: np.ndarray, causal: bool) -> Sampling:
        steps = windows.build_step_windows(second, None if causal else windows.build_published_windows(stay, second))
        return Sampling(steps, steps, 1)
