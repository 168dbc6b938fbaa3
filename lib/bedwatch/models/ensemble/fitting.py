"""Cross-validates each learner, blends and calibrates on those scores, and then fits on all training patients."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from bedwatch.models.alerts import alert_threshold
from bedwatch.models.common.parallel import map_tasks, map_threads, scale_progress
from bedwatch.models.ensemble.additive_training import AdditiveTrainer
from bedwatch.models.ensemble.blend import SOURCE, Blend, Member, load_member
from bedwatch.models.ensemble.boosting import BoostingTrainer
from bedwatch.models.ensemble.cohort import Cohort
from bedwatch.models.ensemble.settings import EnsembleSettings
from bedwatch.models.ensemble.weighting import compute_prior_weights, fit_blend_weights, select_learners
from bedwatch.models.interface import Fit, Parts, ProgressCallback, TrainingRows, WorkerGroup
from bedwatch.statistics.metrics import Metric
from bedwatch.study.settings import Study

_EXPLAINED_BLOCKS, _THRESHOLD_BLOCKS = 4, 24
_BY_COST = ("trees", "network", "random_trees", "additive")
"""The longest tasks start first, which balances the workers."""
_ALL = "all"
"""The fold name of a final fit, which holds nothing out."""


def fit_ensemble(
    settings: EnsembleSettings, study: Study, rows: TrainingRows, team: WorkerGroup, source: Blend | None = None
) -> Fit:
    """Fit the learners on `rows`, and blend them with each other and with `source`, another site's model."""
    cohort = Cohort.read(settings, study, rows, source.inputs if source else None)
    blend, held_out = fit_blend(cohort, settings, study.seed, team, source and source.replace_inputs(cohort.inputs))
    if team.rank:
        return Fit(Parts(), 0)  # only rank 0's result is stored
    time_steps = cohort.time_steps
    is_evaluated = (time_steps["is_evaluated"] & time_steps["label"].is_not_null()).to_numpy()
    label = time_steps["label"].filter(is_evaluated).to_numpy()
    size = len(label), int(label.sum())
    figures = [
        *(
            Metric("search_auroc", roc_auc_score(label, log_odds[is_evaluated]), *size, stratum=name)
            for name, log_odds in held_out.items()
        ),
        *(
            Metric("importance", importance, *size, stratum=name)
            for name, importance in _compute_importances(blend, cohort)
        ),
    ]
    weights = ", ".join(f"{name.replace('_', ' ')} {weight:.2f}" for name, weight in blend.weights.items())
    risks = expit(held_out["blend"])
    threshold = alert_threshold(study.alerts, rows.labels, time_steps.filter(is_evaluated), risks[is_evaluated])
    if study.alerts.per_100_patient_days:
        # The final learners can spread their risks more widely than the folds' did, which would exceed the budget.
        final_risks = _score_sample(blend, cohort)
        is_sampled = is_evaluated & ~np.isnan(final_risks)
        risks = np.where(time_steps["label"].fill_null(False), risks, final_risks)[is_sampled]  # cases are overfitted
        if len(risks):
            threshold = max(threshold, alert_threshold(study.alerts, rows.labels, time_steps.filter(is_sampled), risks))
    return Fit(
        blend.to_parts(),
        threshold,
        cohort.counts | {"inputs": len(cohort.inputs.descriptions)},
        [f"Cross-validation chose these weights: {weights}.", *cohort.notes],
        [figure.to_row("prospective") for figure in figures],
    )


def fit_blend(
    cohort: Cohort, settings: EnsembleSettings, seed: int, team: WorkerGroup, source: Blend | None = None
) -> tuple[Blend, dict[str, np.ndarray]]:
    """Return the blend, and the out-of-fold log odds of each learner and of the blend at every time step."""
    learner_names = select_learners(cohort.counts["cases"], settings.learners)
    folds = cohort.time_steps.drop_nulls("label")["fold"].unique().sort().to_list()
    members: dict[tuple[str, int | str], Member] = {}
    if "network" in learner_names:
        from bedwatch.models.ensemble.descending import RecurrentTrainer  # the trees do not need PyTorch

    def create_learner(name: str, _: ProgressCallback) -> Any:
        if name == "network":
            return RecurrentTrainer(cohort, settings, seed, team.device)
        if name == "additive":
            return AdditiveTrainer(cohort, settings, seed)
        return BoostingTrainer(name, cohort, settings, seed)

    learners = dict(zip(learner_names, map_threads(create_learner, learner_names, team.thread_count), strict=True))

    def fit_member(task: tuple[str, int | str], on_progress: ProgressCallback) -> Member:
        name, fold = task

        def fit_parts() -> Parts:
            learner, fold_members = learners[name], (members[name, number] for number in folds)
            member = (
                learner.fit_final(fold_members, on_progress) if fold == _ALL else learner.fit_fold(fold, on_progress)
            )
            member.add_to_parts(parts := Parts(), name)
            return parts

        return load_member(team.kept(f"{name}-{fold}", fit_parts), name)

    def fit_members(tasks: Sequence[tuple[str, int | str]], start: float, end: float) -> None:
        results = map_tasks(team, fit_member, tasks, scale_progress(team.report_progress, start, end))
        members.update(zip(tasks, results, strict=True))

    fit_members([(name, fold) for name in sorted(learner_names, key=_BY_COST.index) for fold in folds], 0, 0.6)

    names, predictors = learner_names + [SOURCE] * bool(source), {(SOURCE, fold): source for fold in folds} | members
    log_odds = _predict_held_out(cohort, predictors, names, team)
    is_usable = cohort.time_steps["label"].is_not_null() & cohort.time_steps["is_typical"]
    typical_steps = cohort.time_steps.filter(is_usable)
    rows_by_case = typical_steps.filter("label")["stay"].unique_counts().to_numpy().astype(np.float64)
    intercept, fitted = fit_blend_weights(
        log_odds[is_usable.to_numpy()],
        typical_steps["label"].to_numpy(),
        rows_by_case.sum() ** 2 / (rows_by_case @ rows_by_case),  # Kish's effective count: long stays dominate
        compute_prior_weights(names, cohort.counts["cases"]),
    )
    weights = {name: float(weight) for name, weight in zip(names, fitted, strict=True) if weight}
    source_weight = weights.pop(SOURCE, 0)
    fit_members([(name, _ALL) for name in sorted(weights, key=_BY_COST.index)], 0.6, 0.95)
    blend = Blend(cohort.inputs, {name: members[name, _ALL] for name in weights}, weights, intercept)
    blend = blend.add_source(source, source_weight) if source and source_weight else blend
    return blend, dict(zip(names, log_odds.T, strict=True)) | {"blend": intercept + log_odds @ fitted}


def _predict_held_out(
    cohort: Cohort, members: dict[Any, Any], learner_names: list[str], team: WorkerGroup
) -> np.ndarray:
    """Return the out-of-fold log odds, as [time step, learner]."""
    timeline, fold = cohort.timeline, cohort.time_steps["fold"].to_numpy()

    def predict_block(block: slice, _: ProgressCallback) -> np.ndarray:
        log_odds = np.zeros((len(fold[block]), len(learner_names)))
        for held_out in {number for _, number in members} & set(fold[block]):
            mask = fold[block] == held_out
            matrix, stay = cohort.inputs.build_matrix(timeline, block, mask), timeline.stay[block][mask]
            log_odds[mask] = np.column_stack(
                [members[name, held_out].predict_block(matrix, stay).log_odds for name in learner_names]
            )
        return log_odds

    return np.concatenate(map_tasks(team, predict_block, list(timeline.iter_blocks(8192))))


def _score_sample(blend: Blend, cohort: Cohort) -> np.ndarray:
    """Return the final learners' risks for a sample of whole stays, and NaN at the other time steps."""
    timeline, blocks = cohort.timeline, list(cohort.timeline.iter_blocks())
    risks = np.full(len(timeline.stay), np.nan)
    for block in blocks[:: -(-len(blocks) // _THRESHOLD_BLOCKS)]:
        risks[block] = blend.score_block(timeline, block)[0]
    return risks


def _compute_importances(blend: Blend, cohort: Cohort) -> Iterator[tuple[str, float]]:
    """Return each input's mean absolute attribution, over a sample of the training stays."""
    timeline, blocks = cohort.timeline, list(cohort.timeline.iter_blocks(1024))
    explained = [
        blend.score_block(timeline, block)[1](np.ones(block.stop - block.start, bool))
        for block in blocks[:: -(-len(blocks) // _EXPLAINED_BLOCKS)]
    ]
    return zip(
        explained[0].inputs,
        np.abs(np.concatenate([explanation.shares for explanation in explained])).mean(0),
        strict=True,
    )
