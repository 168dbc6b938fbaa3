"""Fits `ward_ann`: the prospective model and the published design are independent tasks."""

from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl
import torch

from bedwatch.models.alerts import alert_threshold
from bedwatch.models.common.cases import assign_stratified_folds, count_cases
from bedwatch.models.common.descent import Schedule, train_stack
from bedwatch.models.common.examples import Examples
from bedwatch.models.common.parallel import map_tasks
from bedwatch.models.common.published import compute_published_metrics, has_enough_patients
from bedwatch.models.common.stack import compute_fold_log_odds, initialize_weights
from bedwatch.models.interface import Fit, Parts, ProgressCallback, Serializable, TrainingRows, WorkerGroup
from bedwatch.models.logistic import calibrated, fitted_line
from bedwatch.models.ward.inputs import NAMES, Inputs
from bedwatch.models.ward.sets import add_ages, select_published_sets
from bedwatch.models.ward.settings import WardAnnSettings
from bedwatch.models.ward.shap_metrics import compute_shap_metrics
from bedwatch.study.settings import Study


def fit_network(
    model_class: Callable[..., Serializable],
    settings: WardAnnSettings,
    study: Study,
    source: TrainingRows,
    team: WorkerGroup,
) -> Fit:
    _, all_sets = add_ages(source.read(unlabelled_too=True))
    sets = all_sets.drop_nulls("label")
    counts, notes = count_cases(sets, "a critical event")
    inputs = Inputs.fit(sets)
    samples = {"prospective": sets}
    if "published" in study.protocols and has_enough_patients(
        sample := select_published_sets(all_sets, source.labels)[0]
    ):
        samples["published"] = sample.with_columns(patient=pl.col("patient_id").rank("dense"))
    matrices = {protocol: inputs.build_matrix(sample).astype(np.float32) for protocol, sample in samples.items()}

    def fit_protocol(protocol: str, on_progress: ProgressCallback) -> Parts:
        arguments = (samples[protocol], matrices[protocol], settings, study.seed, team.device, on_progress)
        return team.kept(protocol, partial(_train_networks, *arguments))

    parts, *published = map_tasks(
        team, fit_protocol, list(samples), team.report_progress, use_threads=team.device == "cpu"
    )
    weights, held_out = parts.get_list("layers"), parts.arrays["held_out"]
    matrix, label = matrices["prospective"], sets["label"].to_numpy()
    # The held-out scores have the true prevalence, so the calibration also corrects for the balanced batches.
    coefficients = fitted_line(held_out, label)

    def predict_log_odds(rows: np.ndarray) -> np.ndarray:
        return coefficients[1] * compute_fold_log_odds(weights, rows).mean(0)

    figures = [
        figure.to_row("prospective") for figure in compute_shap_metrics(predict_log_odds, matrix, label, study.seed)
    ]
    if published:
        sample, score = samples["published"], published[0].arrays["held_out"]
        alert = calibrated(fitted_line(score, sample["label"].to_numpy()), score) >= 0.5
        figures += compute_published_metrics(study, "charted set", sample, score, alert)
    threshold = alert_threshold(study.alerts, source.labels, sets, calibrated(coefficients, held_out))
    return Fit(model_class(inputs, weights, coefficients).to_parts(), threshold, counts, notes, figures)


def _train_networks(
    sets: pl.DataFrame,
    matrix: np.ndarray,
    settings: WardAnnSettings,
    seed: int,
    device: str,
    on_progress: ProgressCallback,
) -> Parts:
    """Return a stack with a network per fold as `layers`, and each row's out-of-fold log odds as `held_out`."""
    fold = assign_stratified_folds(sets, settings.folds, seed)
    # Outliers compress typical values into a small part of [0, 1], where Adam converges slowly. So the first layer
    # is trained on standardized inputs, and the standardization is then folded into its weights.
    mean, sd = matrix.mean(0, np.float64).astype(np.float32), matrix.std(0, np.float64).astype(np.float32)
    sd[sd < 1e-6] = 1
    examples = Examples(torch.from_numpy((matrix - mean) / sd).to(device), sets["label"].to_numpy(), fold)
    start = initialize_weights(len(NAMES), settings.hidden, settings.folds, np.random.default_rng(seed))
    schedule = Schedule(settings.steps, settings.learning_rate, 0, settings.batch_size, settings.dropout)
    weights = train_stack(start, examples, {0: np.arange(len(sets))}, schedule, seed, on_progress)
    weights[0] = weights[0] / sd[:, None]
    weights[1] = weights[1] - (mean @ weights[0]).reshape(weights[1].shape)
    parts = Parts(arrays={"held_out": compute_fold_log_odds(weights, matrix)[fold, np.arange(len(sets))]})
    parts.put_list("layers", weights)
    return parts
