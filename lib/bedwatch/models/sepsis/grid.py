"""The `published` protocol: the paper's comparison of classifiers, training windows, signals and reductions."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from scipy import stats
from sklearn.metrics import roc_auc_score

from bedwatch.features.sepsis_table import SEPSIS_COLUMNS
from bedwatch.models.alerts import find_sensitivity_threshold
from bedwatch.models.common.cases import assign_stratified_folds
from bedwatch.models.common.parallel import map_tasks
from bedwatch.models.interface import ProgressCallback, WorkerGroup
from bedwatch.models.sepsis import classifiers
from bedwatch.models.sepsis.selection import STEP_HOURS, select_significant
from bedwatch.models.sepsis.settings import Cell, Grid, Reduction, SepsisSettings, Signals
from bedwatch.models.sepsis.windows import Windows
from bedwatch.statistics.metrics import Metric

_ROC = "false positives at "


def evaluate_grid(
    rows: pl.DataFrame, changes: np.ndarray, settings: SepsisSettings, seed: int, team: WorkerGroup
) -> list[dict[str, Any]]:
    """Return each metric's mean over repeated cross-validation, with folds grouped by patient."""
    grid, windows = settings.grid, Windows.from_rows(rows, changes)
    if not windows.has_both_labels:
        return []
    folds = [assign_stratified_folds(rows, settings.folds, (seed, repeat)) for repeat in range(grid.repeats)]

    def evaluate_fold(task: tuple[Cell, np.ndarray, int], _: ProgressCallback) -> list[tuple[str, int, str, float]]:
        (hours, signals, reduction), fold, held_out = task
        within = windows.lead_hours <= hours
        training, test = (windows[within & mask] for mask in (fold != held_out, fold == held_out))
        if not (training.has_both_labels and test.has_both_labels):
            return []
        trials = _evaluate_classifiers(
            training.sample_rows(settings.most_rows, seed), test, signals, reduction, grid, seed
        )
        return [
            (f"{name}, {hours} h, {signals}, {reduction}", hours, metric, value)
            for name, metric, value in trials
            if not metric.startswith(_ROC) or task[0] == tasks[0][0]
        ]

    tasks = list(itertools.product(grid.list_cells(), folds, range(settings.folds)))
    # scikit-learn holds the GIL on samples this small, so threads would only distort `fit_seconds`.
    results = map_tasks(team, evaluate_fold, tasks, team.report_progress, use_threads=False)
    schema = {"stratum": pl.String, "hours": pl.Int64, "metric": pl.String, "value": pl.Float64}
    trials = pl.DataFrame(list(itertools.chain.from_iterable(results)), schema, orient="row")
    figures = []
    for (stratum, hours, metric), group in trials.sort(trials.columns).group_by(
        "stratum", "hours", "metric", maintain_order=True
    ):
        label = windows.label[windows.lead_hours <= hours]
        mean, low, high = compute_mean_with_interval(
            group["value"].to_numpy(), settings.folds, np.inf if metric == "fit_seconds" else 1
        )
        figure = Metric(f"grid_{metric}", mean, len(label), int(label.sum()), low, high, stratum)
        if metric.startswith(_ROC):
            sensitivity, classifier = float(metric.removeprefix(_ROC)), stratum.split(",")[0]
            figure = Metric("fitted_roc", mean, figure.n, figure.events, stratum=classifier, point=sensitivity)
        figures.append(figure)
    cases = rows.filter("label")["patient_id"].n_unique()
    return [
        replace(figure, cases=cases).to_row("published")
        for figure in (*figures, *_summarize_time_courses(windows), *correlate_features(windows))
    ]


def _summarize_time_courses(windows: Windows) -> Iterator[Metric]:
    """Yield each feature's standardized mean and Mann-Whitney p-value, per 6 hours before onset."""
    scaled, step = windows.changes / np.maximum(windows.changes.std(0), 1e-9), np.ceil(windows.lead_hours / STEP_HOURS)
    for number in np.unique(step):
        cases, controls = (scaled[(step == number) & mask] for mask in (windows.label, ~windows.label))
        if len(cases) and len(controls):
            p_values = stats.mannwhitneyu(cases, controls, method="asymptotic").pvalue
            figure = partial(Metric, n=len(cases) + len(controls), events=len(cases), point=float(number * STEP_HOURS))
            for name, *means, p_value in zip(SEPSIS_COLUMNS, cases.mean(0), controls.mean(0), p_values, strict=True):
                yield from (
                    figure("course", mean, stratum=f"{name}, {group}")
                    for mean, group in zip(means, ("cases", "controls"), strict=True)
                )
                yield figure("course_p", p_value, stratum=name)


def correlate_features(windows: Windows) -> Iterator[Metric]:
    """Yield Pearson's correlation for each pair of the features that pass the Mann-Whitney filter."""
    selected = select_significant(windows.changes, windows.label, windows.lead_hours, np.arange(len(SEPSIS_COLUMNS)))
    if len(selected) < 2:
        return
    names, size = np.array(list(SEPSIS_COLUMNS))[selected], (len(windows.label), int(windows.label.sum()))
    for row, correlations in enumerate(np.corrcoef(windows.changes[:, selected].T)):
        for name, value in zip(names, correlations[:row], strict=False):
            yield Metric("feature_correlation", value, *size, stratum=f"{names[row]}, {name}", point=row)


def compute_mean_with_interval(
    values: np.ndarray, folds: int, highest: float
) -> tuple[float, float | None, float | None]:
    """Return the mean and its 95% interval, corrected for overlapping training sets (Nadeau and Bengio 2003)."""
    if len(values) < 2:
        return values[0], None, None
    error = np.sqrt(values.var(ddof=1) * (1 / len(values) + 1 / (folds - 1)))
    mean, margin = values.mean(), stats.t.ppf(0.975, len(values) - 1) * error
    return mean, max(mean - margin, 0), min(mean + margin, highest)


def _evaluate_classifiers(
    training: Windows, test: Windows, signals: Signals, reduction: Reduction, grid: Grid, seed: int
) -> Iterator[tuple[str, str, float]]:
    selection = training.fit_selection(reduction, signals)
    inputs = selection.transform_features(training.changes)
    if not np.ptp(inputs):
        return  # the monitors did not record this signal
    # The paper evaluates the training rows too, to show overfitting, but only with all signals.
    samples = {"": test} | ({"training_": training} if signals == "all" else {})
    for name in dict.fromkeys(grid.classifiers):
        start = time.perf_counter()
        estimator = classifiers.fit_classifier(name, inputs, training.label, seed)
        yield name, "fit_seconds", time.perf_counter() - start
        arrays = classifiers.export_classifier(name, estimator, inputs, training.label)
        for prefix, sample in samples.items():
            score = classifiers.predict_log_odds(name, arrays, selection.transform_features(sample.changes))
            alert = score > 0
            yield name, f"{prefix}auroc", roc_auc_score(sample.label, score)
            yield name, f"{prefix}accuracy", (alert == sample.label).mean()
            yield name, f"{prefix}recall", alert[sample.label].mean()
            yield name, f"{prefix}precision", sample.label[alert].sum() / max(alert.sum(), 1)
            for sensitivity in () if prefix else np.arange(1, 21) / 20:
                yield (
                    name,
                    f"{_ROC}{sensitivity}",
                    np.mean(score[~sample.label] >= find_sensitivity_threshold(sensitivity, score[sample.label])),
                )
