"""The grid search, with its folds distributed over a worker group, and the final forest."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score

from bedwatch.features.stream_tables import flatten_steps, get_rolling_seconds
from bedwatch.labels import make_second_keys
from bedwatch.models.alerts import alert_threshold
from bedwatch.models.common import infants
from bedwatch.models.common.infant_cohorts import LEE_RULES, select_published_steps
from bedwatch.models.common.parallel import map_tasks, scale_progress
from bedwatch.models.common.published import compute_published_metrics
from bedwatch.models.common.trees import Trees, convert_vote_to_log_odds
from bedwatch.models.interface import Fit, ProgressCallback, Serializable, TrainingRows, WorkerGroup
from bedwatch.models.logistic import calibrated, fitted_line
from bedwatch.models.preterm_forest.inputs import ROWS_PER_STEP, build_feature_matrix, fill_missing, list_features
from bedwatch.models.preterm_forest.settings import ForestSettings
from bedwatch.statistics.metrics import Metric
from bedwatch.study.settings import Study

_MAX_ROWS_PER_CLASS = 200_000
_AUROC_TOLERANCE = 0.002
"""The smallest forest whose AUROC is this near the best is chosen."""


@dataclass(frozen=True)
class _Rows:
    matrix: np.ndarray
    stay: np.ndarray
    label: np.ndarray


def fit_forest(
    model_class: Callable[..., Serializable],
    settings: ForestSettings,
    study: Study,
    source: TrainingRows,
    team: WorkerGroup,
) -> Fit:
    steps = infants.read_labelled_steps(source, study, settings.folds, statics=settings.statics)
    balanced, at_steps = _read_samples(source, steps, settings.statics, study.seed)
    names, target = list_features(settings.statics), source.labels.target
    means = infants.compute_column_means(at_steps)
    at_steps, inputs = fill_missing(at_steps, means), fill_missing(balanced.matrix, means)
    step_fold, outcome = steps["fold"].to_numpy(), steps["label"].to_numpy()
    fold = step_fold[np.searchsorted(steps["stay"].to_numpy(), balanced.stay)]

    def fit_trees(rows: np.ndarray, depth: int, trees: int, thread_count: int = 1) -> RandomForestClassifier:
        size = min(settings.rows_a_tree, int(rows.sum()))
        forest = RandomForestClassifier(
            trees, max_depth=depth, max_samples=size, random_state=study.seed, n_jobs=thread_count
        )
        return forest.fit(inputs[rows], balanced.label[rows])

    # One forest a fold serves the whole grid: its first trees, truncated in depth, are the smaller forests.
    grid = sorted(
        itertools.product(set(settings.depths), set(settings.trees)), key=lambda cell: (cell[0] * cell[1], cell)
    )
    votes = np.zeros((len(grid), len(steps)), np.float32)

    def predict_fold(held_out: int, _: ProgressCallback) -> np.ndarray | float:
        is_held_out, is_training = step_fold == held_out, fold != held_out
        if not (is_held_out.any() and 0 < balanced.label[is_training].sum() < is_training.sum()):
            return 0
        trees = Trees.from_estimators(fit_trees(is_training, max(settings.depths), max(settings.trees)).estimators_)
        return np.array(
            [trees.predict_mean(at_steps[is_held_out], depth, slice(count)) for depth, count in grid], np.float32
        )

    results = map_tasks(team, predict_fold, range(settings.folds), scale_progress(team.report_progress, 0, 0.9))
    for held_out, fold_votes in enumerate(results):
        votes[:, step_fold == held_out] = fold_votes
    aurocs = np.array([roc_auc_score(outcome, vote) for vote in votes])
    best_index = int(np.argmax(aurocs >= aurocs.max() - _AUROC_TOLERANCE))
    (depth, count), vote = grid[best_index], votes[best_index]

    forest = fit_trees(np.ones(len(fold), bool), depth, count, team.thread_count)
    # The steps have the true prevalence, so the calibration also corrects for the balanced sample.
    line = fitted_line(convert_vote_to_log_odds(vote), outcome)
    final_trees = Trees.from_estimators(forest.estimators_)
    size = (len(steps), int(outcome.sum()))
    figures = [
        *(
            Metric("search_auroc", a, *size, stratum=f"depth {d}, {n} trees")
            for (d, n), a in zip(grid, aurocs, strict=True)
        ),
        *(
            Metric("importance", importance, *size, stratum=name)
            for name, importance in zip(names, forest.feature_importances_, strict=True)
        ),
    ]
    return Fit(
        model_class(final_trees, depth, means, line, settings.statics).to_parts(),
        alert_threshold(study.alerts, source.labels, steps, calibrated(line, convert_vote_to_log_odds(vote))),
        infants.count_cohort(steps, target) | {"depth": depth, "trees": count},
        [f"The grid search chose {count} trees of depth {depth}."],
        [figure.to_row("prospective") for figure in figures]
        + _evaluate_published(source, study, steps.with_columns(vote=vote)),
        {"The top of one tree": "\n".join(final_trees.format_lines(names, min(depth, 4)))},
    )


def _read_samples(
    source: TrainingRows, steps: pl.DataFrame, statics: Collection[str], seed: int
) -> tuple[_Rows, np.ndarray]:
    """Return a class-balanced sample of 10-second rows, and the row at the end of each of `steps`."""
    cases, controls = (ROWS_PER_STEP * len(steps.filter(label=value)) for value in (True, False))
    sample_size = min(cases, controls, _MAX_ROWS_PER_CLASS)
    keys = make_second_keys(steps["stay"].to_numpy(), steps["second"].to_numpy())
    at_steps = np.empty((len(steps), len(list_features(statics))), np.float32)
    parts = []
    for batch in source.batches(["steps", *list_features(statics)]):
        row, step = flatten_steps(batch)
        stay, matrix = batch["stay"].to_numpy()[row], build_feature_matrix(batch, statics)
        index, is_labelled = infants.locate_steps(keys, stay, step)
        at_steps[index[is_labelled]] = matrix[ROWS_PER_STEP - 1 :: ROWS_PER_STEP][is_labelled]

        second, stay = get_rolling_seconds(step), np.repeat(stay, ROWS_PER_STEP)
        label = source.labels.at(stay, second / 3600)["label"]
        is_case, key = label.fill_null(False).to_numpy(), make_second_keys(stay, second)
        # Drawn from the row's key, so that the sample does not depend on the table's file layout.
        draw = pl.Series(key).hash(seed).to_numpy() / 2**64
        is_sampled = np.repeat(is_labelled, ROWS_PER_STEP) & label.is_not_null().to_numpy()
        is_sampled &= draw < sample_size / np.where(is_case, cases, controls)
        parts.append((key[is_sampled], matrix[is_sampled], stay[is_sampled], is_case[is_sampled]))
    key, *columns = map(np.concatenate, zip(*parts, strict=True))
    return _Rows(*(column[np.argsort(key)] for column in columns)), at_steps


def _evaluate_published(source: TrainingRows, study: Study, steps: pl.DataFrame) -> list[dict[str, Any]]:
    """Evaluate the paper's cohort: by each step's vote, and by each infant's majority over its last 6 hours."""
    is_selected, exclusions = select_published_steps(source, study, steps, LEE_RULES)
    steps = steps.filter(is_selected)
    last_hours = steps.filter(pl.col("to_end") < infants.HORIZON_HOURS).group_by("stay", "patient", maintain_order=True)
    stays = last_hours.agg(label=pl.col("died").first(), vote=(pl.col("vote") > 0.5).mean())
    return exclusions + [
        figure
        for evaluation_unit, rows in (("moment", steps), ("infant", stays))
        for figure in compute_published_metrics(
            study, evaluation_unit, rows, rows["vote"].to_numpy(), rows["vote"].to_numpy() > 0.5
        )
    ]
