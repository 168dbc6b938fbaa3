"""Fits the sepsis model, with its folds distributed over a worker group."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from bedwatch.features.sepsis_table import SEPSIS_COLUMNS
from bedwatch.models.alerts import alert_threshold
from bedwatch.models.common.cases import assign_stratified_folds, count_cases
from bedwatch.models.common.parallel import map_tasks
from bedwatch.models.interface import Fit, ProgressCallback, Serializable, TrainingRows, WorkerGroup
from bedwatch.models.logistic import calibrated, fitted_line
from bedwatch.models.sepsis import baseline, classifiers
from bedwatch.models.sepsis.cohort import select_published_cohort
from bedwatch.models.sepsis.grid import evaluate_grid
from bedwatch.models.sepsis.selection import Selection
from bedwatch.models.sepsis.settings import SepsisSettings
from bedwatch.models.sepsis.windows import Windows
from bedwatch.statistics.metrics import Metric
from bedwatch.study.settings import Study


def fit_sepsis(
    model_class: Callable[..., Serializable],
    settings: SepsisSettings,
    study: Study,
    source: TrainingRows,
    team: WorkerGroup,
) -> Fit:
    features = source.read(unlabelled_too=True)  # a baseline takes every half hour, treated or not
    all_rows = pl.DataFrame(
        features.select(["patient_id", "stay", "hours", "age_years", "label", "lead_hours", "in_episode"])
    ).with_row_index()
    counts, notes = count_cases(all_rows.drop_nulls("label"), settings.outcome)
    changes, _ = baseline.compute_changes(features)
    rows = all_rows.drop_nulls("label").with_columns(
        pl.when("label").then("lead_hours").otherwise(0).alias("lead_hours")
    )
    windows, fold = Windows.from_rows(rows, changes), assign_stratified_folds(rows, settings.folds, study.seed)

    def fit_scorer(subset: Windows) -> tuple[Selection, Any, dict[str, Any]]:
        sample = subset.sample_rows(settings.most_rows, study.seed)
        inputs = (selection := sample.fit_selection(settings.reduction)).transform_features(sample.changes)
        estimator = classifiers.fit_classifier(settings.classifier, inputs, sample.label, study.seed)
        return selection, estimator, classifiers.export_classifier(settings.classifier, estimator, inputs, sample.label)

    def predict_fold(number: int, on_progress: ProgressCallback) -> np.ndarray | float:
        is_held_out = fold == number
        if not (is_held_out.any() and windows[~is_held_out].has_both_labels):
            return 0
        selection, _, arrays = fit_scorer(windows[~is_held_out])
        return classifiers.predict_log_odds(
            settings.classifier, arrays, selection.transform_features(windows.changes[is_held_out])
        )

    held_out = np.zeros(len(rows))
    for number, log_odds in enumerate(map_tasks(team, predict_fold, range(settings.folds))):
        held_out[fold == number] = log_odds
    # The held-out scores have the true prevalence, so the calibration also corrects for the sampling of controls.
    line = fitted_line(held_out, windows.label)
    selection, estimator, arrays = fit_scorer(windows)

    is_published_forest = (settings.classifier, settings.reduction) == ("forest", "pruning")
    sample, forest = windows.sample_rows(settings.most_rows, study.seed), estimator if is_published_forest else None
    figures = _compute_importances(sample, forest, study.seed) if team.rank == 0 else []
    if "published" in study.protocols:
        antibiotics = rule.drug_classes if (rule := study.outcomes.get(settings.outcome)) else []
        published_rows, exclusions = select_published_cohort(
            all_rows, source.read_stays(), source.labels, antibiotics, settings.grid, study.seed
        )
        figures += [count.to_row("published") for count in exclusions]
        figures += evaluate_grid(published_rows, changes, settings, study.seed, team)
    threshold = alert_threshold(study.alerts, source.labels, rows, calibrated(line, held_out))
    counts |= {"features": len(selection.kept)}
    return Fit(model_class(selection, settings.classifier, arrays, line).to_parts(), threshold, counts, notes, figures)


def _compute_importances(windows: Windows, forest: Any | None, seed: int) -> list[dict[str, Any]]:
    """Return a forest's importances on the pruned features, as in the paper, whichever classifier scores.

    `forest` is that forest if it is already fitted to `windows`.
    """
    selection, names = windows.fit_selection("pruning"), list(SEPSIS_COLUMNS)
    if forest is None:
        forest = classifiers.fit_classifier(
            "forest", selection.transform_features(windows.changes), windows.label, seed
        )
    size = len(windows.label), int(windows.label.sum())
    return [
        Metric("importance", importance, *size, stratum=names[index]).to_row("prospective")
        for index, importance in zip(selection.kept, forest.feature_importances_, strict=True)
    ]
