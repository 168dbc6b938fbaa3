"""The metrics of a model in service: those that need outcomes, and those that are known as soon as a score is."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.evaluation import drift
from bedwatch.evaluation.calibration import compute_observed_over_expected, fit_calibration_line
from bedwatch.evaluation.decisions import measure_alarms
from bedwatch.evaluation.issued import DELAY_HOURS, Window
from bedwatch.evaluation.protocols import build_sample
from bedwatch.features.channels import Channels
from bedwatch.models.interface import RISK, Reference
from bedwatch.registry.model_files import StoredModel
from bedwatch.statistics.alarms import mark_alarms, sum_patient_days
from bedwatch.statistics.discrimination import measure_discrimination
from bedwatch.statistics.intervals import estimate_ratio
from bedwatch.statistics.metrics import Metric
from bedwatch.statistics.partitions import SinglePartition
from bedwatch.storage.blocks import BLOCK_SECONDS
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Study


def measure_outcomes(scores: pl.DataFrame, study: Study) -> Iterator[Metric]:
    """Yield the discrimination, calibration and detection of labelled `scores`, sorted by stay and time."""
    if scores.is_empty():
        return
    sample = build_sample(scores)
    yield from islice(measure_discrimination(sample, study.seed), 2)
    yield from (compute_observed_over_expected(sample), *fit_calibration_line(sample))
    alarms = measure_alarms(SinglePartition(scores), study.alerts, None, with_curve=False)
    yield from (metric for metric in alarms if metric.metric in ("events_caught", "alarm_ppv"))


def measure_activity(scores: pl.DataFrame, study: Study) -> Iterator[Metric]:
    """Yield the alarm rate, input coverage and delay of `scores`, sorted by `number` and time. No outcome is used."""
    if len(rows := scores.filter("in_cohort")):
        stay, hours, alert, patient = (rows[name].to_numpy() for name in ("number", "hours", "alert", "patient"))
        alarm_counts = np.bincount(patient, mark_alarms(stay, hours, alert, study.alerts.silence_hours))
        value, low, high = estimate_ratio(alarm_counts, sum_patient_days(stay, hours, patient) / 100)
        yield Metric("alarms_per_100_days", value, len(rows), int(alarm_counts.sum()), low, high)
    if len(rows := scores.drop_nulls("input_coverage")):
        yield Metric("input_coverage", rows.select(pl.mean("input_coverage")).item(), len(rows), 0)
    if len(scores):
        yield Metric("median_delay_hours", scores.select(DELAY_HOURS.median()).item(), len(scores), 0)


def measure_window_drift(
    store: TableStore,
    study: Study,
    stored: StoredModel,
    reference: Reference,
    stays: pl.DataFrame,
    scores: pl.DataFrame,
    window: Window,
) -> Iterator[Metric]:
    """Yield the drift from `reference` of the risks of `scores`, and of the inputs of `stays` during `window`.

    Time steps are selected, not stays: the stays admitted in the window would over-represent a stay's first hours.
    """
    if scores.is_empty():
        return
    has_hours = "hours" in store.get_schema(stored.table).names
    second = ds.field("hours") * 3600 if has_hours else ds.field("block") * BLOCK_SECONDS
    time = ds.field("started_at").cast(pa.int64()) / 10**6 + second.cast(pa.float64())
    in_window = (time > window.start.timestamp()) & (time <= window.end.timestamp())
    inputs = drift.sample_inputs(store, stored.table, study, stays, in_window)
    names = Channels.from_study(stored.table, study).list_input_channels(stored.build_model().columns())
    scores = scores.filter(~pl.col("is_provisional").fill_null(False))
    values = {RISK: (scores["number"].to_numpy(), scores[RISK].to_numpy())}
    values |= drift.get_static_values(stays.filter(window.match_times("started_at")))
    values |= {name: inputs[name] for name in names if name in inputs}
    for metric in drift.measure_drift(values, reference, stays.with_columns(window=pl.lit("")), ("window",)):
        yield replace(metric, stratum=None)
