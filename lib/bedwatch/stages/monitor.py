"""Evaluates the scores that a model has issued in service, against the study's limits. It writes nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.evaluation import issued
from bedwatch.evaluation.issued import ServicePeriod, Window
from bedwatch.evaluation.monitoring import measure_activity, measure_outcomes, measure_window_drift
from bedwatch.labels import read_label_tables
from bedwatch.models.interface import RISK
from bedwatch.registry.compatibility import add_model_variables
from bedwatch.registry.model_files import StoredModel
from bedwatch.registry.population import get_population
from bedwatch.registry.unseen_patients import load_scoring_model, match_unseen_scores
from bedwatch.report.verdict import LARGE_DRIFT, Grade, get_ratio_limits, grade_interval
from bedwatch.schemas import DEATH, STAY_KEY
from bedwatch.stages.staleness import get_run_clock
from bedwatch.statistics.intervals import MIN_CASES
from bedwatch.statistics.metrics import Metric
from bedwatch.storage.runs import get_last_run
from bedwatch.storage.tables import TableStore
from bedwatch.study.section import format_unknown_name
from bedwatch.study.settings import Study

_BUDGET_FACTOR = 1.5
_WITHOUT_INTERVAL = ("input_coverage", "hours_since_last_score", "drift")
_MAX_DELAY_FRACTION = 0.1
"""Of the horizon. With a longer delay, the scores shortly before a death are often never issued."""


@dataclass(frozen=True)
class MonitoredMetric:
    metric: str
    value: float | None
    low: float | None
    high: float | None
    """The limits of the 95% interval."""
    n: int
    """The scores behind it; for drift, the stays."""
    cases: int | None
    """The patients with the outcome."""
    minimum: float | None
    maximum: float | None
    grade: Grade | None
    """`missed` if the entire interval is past a limit, and `met` if it is within them. None without a limit."""


@dataclass(frozen=True)
class ModelStatus:
    """The graded metrics of one model version's issued scores."""

    model: str
    version: str
    in_service_since: datetime
    score_window: Window
    """Of the alarm rate, input coverage, delay and drift."""
    outcome_window: Window | None
    """Of the other metrics: the scores' times if the target has a horizon, else the stays' ends. None while empty."""
    metrics: list[MonitoredMetric]
    notes: list[str]


def monitor_model(
    store: TableStore, study: Study, model_store: TableStore, name: str, now: datetime, hospital_id: str | None
) -> ModelStatus:
    """Evaluate the version of the model `name` that was in service at `now`, from what was known by then."""
    if not (service := ServicePeriod.find_latest(store, name, now)):
        raise BedwatchError(
            f"{name} had issued no score in {store.output_directory} by {now:%Y-%m-%d %H:%M} UTC; `issued_scores` "
            "gains rows when `bedwatch run` scores stays that are still open"
        )
    stored = load_scoring_model(model_store, name, service.version)
    study.validate_outcomes(name, target := stored.target)
    score_window, outcome_window = _plan_windows(store, study, stored, service, now)
    all_stays, outcomes, episodes = map(pl.DataFrame, read_label_tables(store))
    stays = _select_stays(all_stays, hospital_id, Window(outcome_window.start, score_window.end))
    scores, stride = service.read_scores(store, stays.select(*STAY_KEY, "number", "patient", "ended_at"))

    matured = issued.select_matured_scores(scores, target, outcome_window)
    matured = matured.join(stays.select("number", "patient_id", *STAY_KEY), on="number")
    unseen = matured.filter(match_unseen_scores(store, stored))
    labels = issued.build_labels((stays, outcomes, episodes), study, target, score_window.end)
    labeled, recent = issued.label_scores(unseen, labels), scores.filter(score_window.match_times("scored_for"))
    reference = get_population(stored, model_store, with_fingerprints=False).reference
    last_issue_time = service.last_issue_time
    if hospital_id:  # one hospital's deliveries can stop while the others' continue
        last_issue_time = scores.select(pl.max("issue_time")).item() or min(outcome_window.start, last_issue_time)
    metrics = [
        *measure_outcomes(labeled, study),
        *measure_activity(recent, study),
        Metric("hours_since_last_score", (now - last_issue_time) / timedelta(hours=1), len(recent), 0),
        *measure_window_drift(
            store, add_model_variables(stored, study), stored, reference, stays, recent, score_window
        ),
    ]

    exclusion_counts = {
        "have no calendar times, and are in no window": all_stays["started_at"].null_count(),
        "count in no outcome metric: the model may have trained on their patients": matured["number"].n_unique()
        - unseen["number"].n_unique(),
        "count in no outcome metric: they ended without a known outcome": unseen.join(
            labels.stays, on=STAY_KEY, how="anti"
        )["number"].n_unique(),
    }
    notes = [f"{count:,} stays {reason}." for reason, count in exclusion_counts.items() if count]
    notes += [f"Only one in {stride} patients is evaluated, to limit memory use."] * (stride > 1)
    notes += _describe_gaps(metrics, stored, RISK in reference)
    limits = _get_limits(study, stored)
    return ModelStatus(
        name,
        service.version,
        service.first_issue_time,
        score_window,
        outcome_window if outcome_window.start < outcome_window.end else None,
        [_grade_metric(metric, limits) for metric in metrics],
        notes,
    )


def _plan_windows(
    store: TableStore, study: Study, stored: StoredModel, service: ServicePeriod, now: datetime
) -> tuple[Window, Window]:
    """Return the score window and the outcome window. Neither passes the last run, after which nothing is known."""
    feature_run = get_last_run(store, "featurize", stored.table)
    last_run_time = max((feature_run and get_run_clock(feature_run).now) or now, service.last_issue_time)
    end, horizon = min(now, last_run_time), timedelta(hours=stored.target.horizon_hours or 0)
    length, outcome_end = (
        timedelta(days=study.monitoring.window_days),
        end - issued.get_outcome_delay(study, stored.target) - horizon,
    )
    # A version's first run also issues its open stays' earlier periods, which are selected by having lasted so long.
    first_time = service.first_issue_time - timedelta(hours=study.period_hours)
    outcome_start = max(outcome_end - length, first_time)
    return Window(max(end - length, first_time), end), Window(outcome_start, max(outcome_start, outcome_end))


def _select_stays(stays: pl.DataFrame, hospital_id: str | None, window: Window) -> pl.DataFrame:
    """Return the `stays` that overlap `window`, with the indices `number` and `patient`."""
    if stays["started_at"].is_null().all():
        raise BedwatchError("monitoring needs calendar times, and no stay has a `started_at`")
    if hospital_id is not None:
        if hospital_id not in stays["hospital_id"]:
            raise BedwatchError(format_unknown_name("hospital", hospital_id, stays["hospital_id"].unique()))
        stays = stays.filter(hospital_id=hospital_id)
    stays = stays.filter(pl.col("started_at") <= window.end, (pl.col("ended_at") > window.start).fill_null(True))
    return stays.sort(STAY_KEY).with_row_index("number").with_columns(patient=pl.col("patient_id").rank("dense") - 1)


def _get_limits(study: Study, stored: StoredModel) -> dict[str, tuple[float | None, float | None]]:
    """Return the minimum and maximum of each metric that has one."""

    def get_setting(name: str, default: float | None) -> float | None:
        return default if (value := getattr(study.monitoring, name)) is None else value

    has_alert_rule = stored.model_class.follows_alert_rule or stored.fit.recalibration
    budget = stored.provenance.study["alerts"].get("per_100_patient_days") if has_alert_rule else None
    ratio_limits = get_ratio_limits(study.monitoring.calibration_within or study.report.calibration_within)
    return {
        "auroc": (get_setting("min_auroc", study.report.least_auroc), None),
        "observed_over_expected": ratio_limits,
        "calibration_slope": ratio_limits,
        "alarms_per_100_days": (
            None,
            get_setting("max_alarms_per_100_patient_days", budget and _BUDGET_FACTOR * budget),
        ),
        "input_coverage": (get_setting("min_input_coverage", study.scoring.min_input_coverage), None),
        "hours_since_last_score": (None, study.monitoring.max_hours_since_last_score),
        "drift": (None, get_setting("max_drift", LARGE_DRIFT)),
    }


def _grade_metric(metric: Metric, limits: dict[str, tuple[float | None, float | None]]) -> MonitoredMetric:
    key, row = "drift" if metric.metric.startswith("drift_") else metric.metric, metric.to_row("")
    if metric.cases is not None and metric.cases < MIN_CASES:
        row |= {"low": None, "high": None}
    (minimum, maximum), grade = limits.get(key, (None, None)), None
    if (minimum, maximum) != (None, None):
        interval = row | dict.fromkeys(("low", "high"), row["value"]) if key in _WITHOUT_INTERVAL else row
        grade = grade_interval(interval, -math.inf if minimum is None else minimum, maximum or math.inf)
    estimates = row["value"], row["low"], row["high"]
    return MonitoredMetric(metric.metric, *estimates, metric.n, metric.cases, minimum, maximum, grade)


def _describe_gaps(metrics: list[Metric], stored: StoredModel, has_risk_reference: bool) -> Iterator[str]:
    """Yield a note for each group of metrics that is absent, or that the timing of the runs distorts."""
    by_name, target = {metric.metric: metric for metric in metrics}, stored.target
    if "auroc" not in by_name:
        yield "No score of the outcome window has a known outcome yet, so there is no discrimination or calibration."
    if not (delay := by_name.get("median_delay_hours")):
        yield "No score was issued for the score window."
        return
    if not has_risk_reference:
        yield "The risks' drift is unknown until `bedwatch evaluate` has run where this version was fitted."
    elif f"drift_{RISK}" not in by_name:
        yield "The score window has too few stays to measure the risks' drift."
    if DEATH in target.outcomes and (delay.value or 0) > _MAX_DELAY_FRACTION * (target.horizon_hours or math.inf):
        yield (
            f"Half of the scores were issued {delay.value:.1f} hours late or more, against a horizon of "
            f"{target.horizon_hours:g}. A patient who dies between two runs gets no score for that time, so fewer "
            "outcomes are observed than expected. Run more often."
        )
