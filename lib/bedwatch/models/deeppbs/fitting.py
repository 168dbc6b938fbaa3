"""Cross-validation and the hyperparameter sweep, distributed over a worker group."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from bedwatch.features.stream_tables import VALID_RANGES, flatten_steps
from bedwatch.fingerprints import compute_fingerprint
from bedwatch.labels import make_second_keys
from bedwatch.models.alerts import alert_threshold
from bedwatch.models.common import infants
from bedwatch.models.common.infant_cohorts import FENG_RULES, select_published_steps
from bedwatch.models.common.parallel import map_tasks, scale_progress
from bedwatch.models.common.published import compute_published_metrics
from bedwatch.models.common.training_loop import train_networks
from bedwatch.models.deeppbs.imputers import Imputer
from bedwatch.models.deeppbs.losses import NO_LABEL
from bedwatch.models.deeppbs.networks import STEP_VALUES, Network
from bedwatch.models.deeppbs.recipe import RecipeRun, Task, get_alert_weight
from bedwatch.models.deeppbs.settings import ImputerName, RecipeSettings
from bedwatch.models.deeppbs.steps import Steps, iter_row_segments
from bedwatch.models.deeppbs.windows import Sampling, Windows
from bedwatch.models.interface import Fit, Parts, ProgressCallback, TrainingRows, WorkerGroup
from bedwatch.models.logistic import calibrated, fitted_line
from bedwatch.statistics.metrics import Metric
from bedwatch.study.settings import Study

_IMPUTER_ROWS = 200_000
_VALIDATION_CONTROLS_PER_CASE = 3
_MAX_CONCURRENT_STEPS = 65_536
_MAX_CONCURRENT_RUNS = 8


class Architecture(Protocol):
    """The members of a model class that cross-validation uses."""

    @property
    def looks_back(self) -> bool: ...

    def build_network(self, settings: Any, causal: bool) -> Network: ...

    def build_sampling(self, settings: Any, stay: np.ndarray, second: np.ndarray, causal: bool) -> Sampling: ...


@dataclass(frozen=True)
class Fold:
    weights: dict[str, np.ndarray]
    score: float
    steps: np.ndarray
    """The indices of the held-out steps."""
    log_odds: np.ndarray


class CrossValidation:
    def __init__(
        self, model: Architecture, settings: RecipeSettings, study: Study, source: TrainingRows, team: WorkerGroup
    ) -> None:
        self._model, self._settings, self._study, self._source, self._team = model, settings, study, source, team
        self._rows = infants.read_labelled_steps(
            source, study, settings.folds, statics=settings.statics, with_context=model.looks_back
        )
        self._stay, self._second, self._fold = (self._rows[name].to_numpy() for name in ("stay", "second", "fold"))
        self._label = self._rows["label"].fill_null(False).to_numpy()
        self._is_labelled = self._rows["label"].is_not_null().to_numpy()
        self._in_published_cohort, self._exclusions = select_published_steps(source, study, self._rows, FENG_RULES)
        self._is_published = bool(self._in_published_cohort.any())
        self._static_means = infants.compute_static_means(self._rows)
        self._statics = infants.encode_statics(self._rows["statics"].to_numpy(), self._static_means).astype(np.float32)
        self._imputed: dict[ImputerName, tuple[Imputer, Steps]] = {}
        self._samplings: dict[str, Sampling] = {}
        self._rounds_done, self._rounds = 0, max(1, len(settings.sweep)) + self._is_published

    def fit(self) -> Fit:
        settings, folds, figures = self._run_sweep()
        log_odds = self._collect_held_out(folds)
        line = fitted_line(log_odds[self._is_labelled], self._label[self._is_labelled])
        parts = Parts({"settings": settings.model_dump(mode="json")}, {"usual": self._static_means, "line": line})
        parts.arrays["race_fractions"] = infants.compute_race_fractions(self._rows)
        self._get_imputed_steps(settings.imputer)[0].add_to_parts(parts)
        for number, fold in enumerate(folds):
            parts.put(f"fold{number}", **fold.weights)

        if self._is_published:
            (published,) = self._cross_validate([settings], causal=False)
            evaluation = np.sort(np.concatenate([fold.steps for fold in published]))
            score = self._collect_held_out(published)[evaluation]
            figures += compute_published_metrics(self._study, "5-minute step", self._rows[evaluation], score, score > 0)
            for number, fold in enumerate(published, 1):
                arguments = (self._rows[fold.steps], fold.log_odds, fold.log_odds > 0)
                figures += compute_published_metrics(self._study, f"5-minute step, fold {number}", *arguments)
        selected_values = ", ".join(f"{name} {getattr(settings, name)}" for name in self._settings.sweep)
        return Fit(
            parts,
            alert_threshold(self._study.alerts, self._source.labels, self._rows, calibrated(line, log_odds)),
            infants.count_cohort(self._rows, self._source.labels.target),
            [f"The sweep chose {selected_values}."] if selected_values else [],
            figures + self._exclusions,
        )

    def _run_sweep(self) -> tuple[RecipeSettings, list[Fold], list[dict[str, Any]]]:
        """Tune one setting at a time by the folds' mean accuracy times recall, as in the paper."""
        best, figures = self._settings.with_value("sweep", {}), []
        results: dict[str, list[Fold]] = {}
        for name, values in self._settings.sweep.items():
            candidates = [best.with_value(name, value) for value in values] or [best]
            new_candidates = [candidate for candidate in candidates if compute_fingerprint(candidate) not in results]
            results |= zip(
                map(compute_fingerprint, new_candidates), self._cross_validate(new_candidates, causal=True), strict=True
            )
            scores = [
                float(np.mean([fold.score for fold in results[compute_fingerprint(candidate)]]))
                for candidate in candidates
            ]
            for candidate, score in zip(candidates, scores, strict=True):
                figure = Metric("search_accuracy_x_recall", score, len(self._label), int(self._label.sum()))
                figures.append(replace(figure, stratum=f"{name} {getattr(candidate, name)}").to_row("prospective"))
            best = candidates[int(np.argmax(scores))]
        return best, results.get(compute_fingerprint(best)) or self._cross_validate([best], causal=True)[0], figures

    def _collect_held_out(self, folds: list[Fold]) -> np.ndarray:
        log_odds = np.zeros(len(self._label))
        for fold in folds:
            log_odds[fold.steps] = fold.log_odds
        return log_odds

    def _cross_validate(self, candidates: list[RecipeSettings], causal: bool) -> list[list[Fold]]:
        """Train every fold of every candidate, and return the results as [candidate][fold]."""
        team, folds = self._team, range(self._settings.folds)
        results: dict[tuple[int, int], Fold] = {}

        def fit_group(group: list[tuple[int, int]], on_progress: ProgressCallback) -> dict[tuple[int, int], Fold]:
            runs = {(index, fold): self.create_run(candidates[index], fold, causal) for index, fold in group}
            train_networks(list(runs.values()), on_progress)
            return {key: self._evaluate_fold(run, candidates[key[0]], key[1], causal) for key, run in runs.items()}

        # One imputer's steps are held at a time. The caches are filled before the threads read them.
        for imputer in dict.fromkeys(candidate.imputer for candidate in candidates):
            self._get_imputed_steps(imputer)
            keys = [
                (index, fold)
                for index, settings in enumerate(candidates)
                if settings.imputer == imputer
                for fold in folds
            ]
            size = min(self._count_concurrent_runs(candidates, causal), -(-len(keys) // team.size))
            groups = [keys[start : start + size] for start in range(0, len(keys), size)]
            start, end = (
                (self._rounds_done + count / (len(candidates) * len(folds))) / self._rounds
                for count in (len(results), len(results) + len(keys))
            )
            on_progress = scale_progress(team.report_progress, start, end)
            for result in map_tasks(team, fit_group, groups, on_progress, use_threads=team.device == "cpu"):
                results |= result
        self._rounds_done += 1
        self._samplings.clear()
        return [[results[index, fold] for fold in folds] for index in range(len(candidates))]

    def _count_concurrent_runs(self, candidates: list[RecipeSettings], causal: bool) -> int:
        """Return how many runs to interleave: small batches underuse a GPU, and large ones fill its memory."""
        steps = max(
            settings.batch_size * self._get_sampling(settings, causal).training.max_length for settings in candidates
        )
        return (
            1 if self._team.device == "cpu" else int(np.clip(_MAX_CONCURRENT_STEPS // steps, 1, _MAX_CONCURRENT_RUNS))
        )

    def _get_sampling(self, settings: RecipeSettings, causal: bool) -> Sampling:
        if (key := compute_fingerprint(settings, causal)) not in self._samplings:
            sampling = self._model.build_sampling(settings, self._stay, self._second, causal)
            self._samplings[key] = sampling if causal else sampling.select_windows(self._in_published_cohort)
        return self._samplings[key]

    def create_run(self, settings: RecipeSettings, fold: int, causal: bool) -> RecipeRun:
        directory = self._team.checkpoint_directory
        return RecipeRun(
            lambda: self._model.build_network(settings, causal),
            self._create_task(self._get_sampling(settings, causal), self._fold == fold, (self._study.seed, fold)),
            self._get_imputed_steps(settings.imputer)[1],
            np.where(self._is_labelled, self._label, NO_LABEL),
            settings,
            self._team.device,
            directory / f"{compute_fingerprint(settings, fold, causal)}.safetensors" if directory else None,
        )

    def _evaluate_fold(self, run: RecipeRun, settings: RecipeSettings, fold: int, causal: bool) -> Fold:
        windows = self._get_sampling(settings, causal).evaluation
        evaluation = windows[self._fold[windows.scored_start] == fold]
        weights = {name: tensor.cpu().numpy() for name, tensor in run.best.state_dict().items()}
        log_odds = run.steps.predict_log_odds([run.best], evaluation, run.device)
        return Fold(weights, run.best_score, evaluation.list_scored_steps(), log_odds)

    def _create_task(self, sampling: Sampling, is_held_out: np.ndarray, seed: tuple[int, int]) -> Task:
        alerts_before, labels_before = (np.append(0, np.cumsum(mask)) for mask in (self._label, self._is_labelled))

        def split_windows(windows: Windows, held_out: bool) -> tuple[Windows, Windows]:
            windows = windows[is_held_out[windows.scored_start] == held_out]
            is_case, has_label = (
                counts[windows.end] > counts[windows.scored_start] for counts in (alerts_before, labels_before)
            )
            return windows[is_case], windows[has_label & ~is_case]

        cases, controls = split_windows(sampling.training, False)
        # An epoch has a case window per stay with the outcome or, with single-step windows, every positive step.
        is_single = sampling.training.max_length == 1
        cases_per_epoch = len(cases) if is_single else len(np.unique(self._stay[cases.start]))
        controls_per_epoch = min(len(controls), max(1, round(cases_per_epoch * sampling.controls_per_case)))
        # The paper has one window per stay. The number of prospective windows grows with the length of stay.
        counts = (cases_per_epoch, controls_per_epoch) if sampling.weighs_epoch else (len(cases), len(controls))
        draws = list(zip((cases, controls), counts, strict=True))
        weight = get_alert_weight(self._label, draws, sampling.alert_weight) if sampling.alert_weight else 1

        validation_cases, validation_controls = split_windows(sampling.evaluation, True)
        sample = np.random.default_rng(seed).permutation(len(validation_controls))[
            : _VALIDATION_CONTROLS_PER_CASE * max(len(validation_cases), 4)
        ]
        return Task(
            cases,
            controls,
            cases_per_epoch,
            controls_per_epoch,
            float(weight),
            validation_cases + validation_controls[sample],
            seed,
        )

    def _get_imputed_steps(self, name: ImputerName) -> tuple[Imputer, Steps]:
        """Return the imputer `name` and its steps, which are memory-mapped so that a cohort may exceed RAM."""
        if name not in self._imputed:
            self._imputed.clear()
            stride = -(-len(self._label) // _IMPUTER_ROWS)
            samples = np.empty((len(self._label), len(VALID_RANGES)), np.float32)
            for index, segments in self._iter_segments():
                samples[index] = segments[:, :, -1]
            imputer = Imputer.fit(name, samples[::stride], self._statics[::stride, :2], self._study.seed)
            with tempfile.TemporaryFile() as file:
                values = torch.from_numpy(np.memmap(file, np.float16, "w+", shape=(len(self._label), STEP_VALUES)))
            for index, segments in self._iter_segments():
                # In multiple imputation each stay is seen in one of the draws.
                draw = int(self._stay[index[0]]) % imputer.draws
                filled = imputer.fill_gaps(segments, self._statics[index, :2], self._second[index], draw)
                values[index] = torch.from_numpy(filled).flatten(1).half()
            device = self._team.device
            fits_device = device != "cpu" and values.nbytes < torch.cuda.mem_get_info(device)[0] / 4
            self._imputed[name] = imputer, Steps(values.to(device) if fits_device else values, self._statics)
        return self._imputed[name]

    def _iter_segments(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices and the segments of each block's labelled steps."""
        keys = make_second_keys(self._stay, self._second)
        for batch in self._source.batches(["steps", "segments"]):
            row, second = flatten_steps(batch)
            index, is_labelled = infants.locate_steps(keys, batch["stay"].to_numpy()[row], second)
            for span, segments in iter_row_segments(batch):
                if is_labelled[span].any():
                    yield index[span][is_labelled[span]], segments[is_labelled[span]]
