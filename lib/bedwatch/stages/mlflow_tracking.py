"""Logs each model version to an MLflow server: its settings, pooled metrics and report, and no patient data."""

import os
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING

import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.evaluation.decisions import IN_USE
from bedwatch.package import __version__
from bedwatch.registry.model_files import StoredModel, load_model
from bedwatch.report.page import render_report
from bedwatch.report.privacy import CountFormatter
from bedwatch.report.results import suppress_small_samples
from bedwatch.stages.compare import flatten_settings, get_fit_settings
from bedwatch.stages.context import StageContext
from bedwatch.stages.mlflow_import import import_mlflow
from bedwatch.storage.runs import Run
from bedwatch.training.telemetry import override_environment

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

_VERSION_TAG, _EVALUATION_TAG = "bedwatch.model_version", "bedwatch.evaluation"
_POOLED_METRICS = ["auroc", "auprc", "brier", "calibration_intercept", "calibration_slope", "observed_over_expected"]
_POOLED_METRICS += ["alert_sensitivity", "alert_false_positive_rate", "utility"]
_ALARM_METRICS = ["alarms_per_100_days", "alarm_ppv", "events_caught"]
_DEFAULT_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # MLflow's default waits minutes for a server that is down
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # the URL can hold a password
}


def log_model_runs(context: StageContext) -> None:
    """Log the fits and evaluations of `context.runs` that the server lacks, also those that were up to date.

    A failure becomes a note on the last of them, so that the server's outage neither loses a fit nor stops scoring.
    """
    stages = ("train", "recalibrate", "evaluate")
    runs = [run for run in context.runs if run.stage in stages and run.subject in context.study.models]
    if not runs or context.foreign_store:
        return
    try:
        with override_environment({name: os.environ.get(name, value) for name, value in _DEFAULT_ENVIRONMENT.items()}):
            _log_runs(context, runs)
    except Exception as error:
        if os.environ.get("BEDWATCH_DEBUG"):
            raise
        # Another library's message can quote the URI, with its credentials.
        cause = error if isinstance(error, BedwatchError) else f"{type(error).__name__}; check `mlflow.tracking_uri`"
        runs[-1].notes.append(f"Not logged to MLflow: {cause}. The next run logs the versions in service.")


def _log_runs(context: StageContext, runs: list[Run]) -> None:
    store, study = context.store, context.study
    client = import_mlflow().MlflowClient(study.mlflow.tracking_uri)
    experiment = client.get_experiment_by_name(name := study.mlflow.experiment or f"bedwatch-{study.name}")
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
    report_settings = study.report.model_copy(update={"single_stays": False, "identify": False})
    get_report = cache(lambda: render_report(store, study.model_copy(update={"report": report_settings})))
    for run in runs:
        stored = load_model(store.output_directory, run.subject, run.counts["version"])
        tracked = _get_tracked_run(client, experiment_id, stored, CountFormatter(study.report.smallest_count))
        if run.stage == "evaluate" and tracked.data.tags.get(_EVALUATION_TAG) != run.run_id:
            _log_evaluation(client, tracked, dict(_iter_metrics(context, stored)), get_report)
            client.set_tag(tracked.info.run_id, _EVALUATION_TAG, run.run_id)  # last, so that a failed upload is retried


def _get_tracked_run(
    client: MlflowClient, experiment_id: str, stored: StoredModel, formatter: CountFormatter
) -> MlflowRun:
    """Return the MLflow run of `stored`. Create it, with the fit's settings, if there is none."""
    from mlflow.entities import Param

    matches = client.search_runs([experiment_id], f"tags.`{_VERSION_TAG}` = '{stored.version}'", max_results=1)
    tags = {"bedwatch.model": stored.name, _VERSION_TAG: stored.version, "bedwatch.version": __version__}
    tracked = (
        matches[0]
        if matches
        else client.create_run(experiment_id, tags=tags, run_name=f"{stored.name} {stored.version}")
    )
    if tracked.info.status != "FINISHED":
        counts = {key: stored.fit.counts[key] for key in ("stays", "deaths", "cases") if key in stored.fit.counts}
        settings = get_fit_settings(stored) | {
            "periods": stored.provenance.study.get("periods"),
            "training": {key: formatter.format_count(count) for key, count in counts.items()},
            "alert_threshold": stored.fit.alert_threshold,
        }
        client.log_batch(tracked.info.run_id, params=[Param(*pair) for pair in flatten_settings(settings)])
        client.set_terminated(tracked.info.run_id)
    return tracked


def _log_evaluation(
    client: MlflowClient, tracked: MlflowRun, metrics: dict[str, float], get_report: Callable[[], str]
) -> None:
    from mlflow.entities import Metric

    timestamp = round(time.time() * 1000)
    client.log_batch(tracked.info.run_id, metrics=[Metric(key, value, timestamp, 0) for key, value in metrics.items()])
    client.log_text(tracked.info.run_id, get_report(), "report.html")


def _iter_metrics(context: StageContext, stored: StoredModel) -> Iterator[tuple[str, float]]:
    """Yield the pooled metrics and the limits of their intervals, unless the report would suppress them."""
    metric, stratum = pl.col("metric"), pl.col("stratum")
    is_logged = (metric.is_in(_POOLED_METRICS) & stratum.is_null()) | (
        metric.is_in(_ALARM_METRICS) & (stratum == IN_USE)
    )
    rows = pl.DataFrame(context.store.read_table("metrics")).filter(
        is_logged, pl.col("period").is_null(), model=stored.name
    )
    for row in suppress_small_samples(rows, context.study.report.smallest_count).iter_rows(named=True):
        for column, suffix in (("value", ""), ("low", "_low"), ("high", "_high")):
            if row[column] is not None:
                yield f"{row['protocol']}/{row['metric']}{suffix}", row[column]
