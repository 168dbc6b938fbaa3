"""Monitoring of the models in service, and comparison of mortality between hospitals or units."""

import math
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from pydantic_core import to_json

from bedwatch.backends.selection import connect_store
from bedwatch.errors import BedwatchError
from bedwatch.evaluation.mortality import PERIOD_LABELS, Period
from bedwatch.registry.unseen_patients import load_scoring_model
from bedwatch.stages.featurize import get_as_of
from bedwatch.stages.monitor import ModelStatus, monitor_model
from bedwatch.storage.paths import StoragePath, parse_path
from bedwatch.storage.runs import Run, get_last_run
from bedwatch.storage.tables import TableStore, as_store
from bedwatch.study.section import format_unknown_name
from bedwatch.study.settings import Study

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import SparkSession

    from bedwatch.stages.benchmark import Grouping

_MAX_PRINTED_SIGNALS = 20


@dataclass(frozen=True)
class MonitoringResult:
    """The metrics of each model's issued scores, each graded against its limits. It holds no patient's data."""

    as_of: datetime
    models: list[ModelStatus]

    @property
    def failures(self) -> list[str]:
        """The metrics that are past a limit, as `model.metric`."""
        return [
            f"{status.model}.{row.metric}" for status in self.models for row in status.metrics if row.grade == "missed"
        ]

    def to_json(self) -> str:
        return to_json({"failures": self.failures} | asdict(self), indent=1).decode()


def monitor_models(
    study: Study,
    store: TableStore,
    *,
    models: list[str] | None = None,
    hospital_id: str | None = None,
    models_from: TableStore | StoragePath | str | None = None,
    spark: SparkSession | None = None,
) -> MonitoringResult:
    """Evaluate `issued_scores` against the outcomes known since, with the window and limits of `study.monitoring`.

    Args:
        study: Its `as_of` is the time of the evaluation. By default that of the last run, or else the host's clock.
        store: Is only read, so a run may be in progress.
        models: By default the study's models that have been scored, without the comparators if there are others.
        hospital_id: Only this hospital's stays.
        models_from: The store of the models, if scoring used another's.
        spark: The session, for tables that need one.

    Raises:
        BedwatchError: If a model has issued no score, or a name is unknown.
    """
    store, model_store = _connect_stores(study, store, models_from, spark)
    names = [run.subject for run in _find_score_runs(study, store, models)]
    names = [name for name in names if models or not study.is_comparator(name)] or names
    now = _find_as_of(study, store, names[0]) or datetime.now(UTC)
    return MonitoringResult(now, [monitor_model(store, study, model_store, name, now, hospital_id) for name in names])


@dataclass(frozen=True, repr=False)
class BenchmarkResult:
    """Standardised mortality ratios, and the files that show them."""

    table: pd.DataFrame
    """A row for each hospital or unit and period, and for each over the period `all`. No count is suppressed."""
    exclusion_counts: dict[str, int]
    """The admissions that were not used, by reason."""
    signals: list[str]
    notes: list[str]
    page_path: StoragePath

    @property
    def table_path(self) -> StoragePath:
        return self.page_path.with_suffix(".csv")

    def __repr__(self) -> str:
        """The summary that the command prints."""
        signals = self.signals[:_MAX_PRINTED_SIGNALS] or ["none"]
        signals += ["the page lists more"] * (len(self.signals) > _MAX_PRINTED_SIGNALS)
        lines = [*(("signal", signal) for signal in signals), ("table", self.table_path), ("page", self.page_path)]
        return "\n".join([*self.notes, *(f"{title:<10}{text}" for title, text in lines)])


def benchmark_mortality(
    study: Study,
    store: TableStore,
    *,
    by: Grouping = "hospital",
    period: Period = "quarter",
    hour: float | None = None,
    model: str | None = None,
    deaths_per_false_signal: float = 2000,
    page_path: StoragePath | str | None = None,
    models_from: TableStore | StoragePath | str | None = None,
    spark: SparkSession | None = None,
) -> BenchmarkResult:
    """Compare deaths in hospital with those that a model expects, and write a page and a CSV table.

    Args:
        study: Gives the cohort. With `as_of`, by default that of the last run, only the stays that had ended count.
        store: Its tables are only read.
        by: `hospital`, or the `unit` at `hour`.
        period: `month`, `quarter`, `year` or `all`: the calendar periods, in UTC, of the stays' ends.
        hour: When the risk is taken, since the stay's start. By default the end of the first period.
        model: By default the study's first scored model of death in hospital, comparators last.
        deaths_per_false_signal: A CUSUM signals falsely at most once in this many expected deaths, on average.
        page_path: An .html file; by default `benchmark.html` in the output directory. The table is written beside it.
        models_from: The store of the model, if scoring used another's.
        spark: The session, for tables that need one.

    Raises:
        BedwatchError: For an invalid argument, or if no admission has a risk from a fit that did not train on it.
    """
    from bedwatch.report.benchmark import write_benchmark
    from bedwatch.stages.benchmark import GROUP_COLUMNS, build_benchmark

    hour, path = (
        study.period_hours if hour is None else hour,
        parse_path(page_path or store.output_directory / "benchmark.html"),
    )
    for name, value, is_valid, expected in (
        ("by", by, by in GROUP_COLUMNS, " or ".join(GROUP_COLUMNS)),
        ("period", period, period in PERIOD_LABELS, " or ".join(PERIOD_LABELS)),
        ("hour", hour, 0 < hour < math.inf, "a number above 0"),
        ("deaths_per_false_signal", deaths_per_false_signal, 1 <= deaths_per_false_signal <= 1e9, "1 to 1e9"),
        ("page_path", str(path), path.suffix.lower() == ".html", "a name that ends in .html"),
        (
            "page_path",
            str(path),
            path.resolve() != store.output_directory / "report.html",
            "a file other than the report",
        ),
    ):
        if not is_valid:
            raise BedwatchError(f"`{name}` is {value!r}; expected {expected}")
    store, model_store = _connect_stores(study, store, models_from, spark)
    runs = _find_score_runs(study, store, [model] if model else None)
    run = min(
        runs, key=lambda run: (not study.get_target(run.subject).is_death_in_hospital, study.is_comparator(run.subject))
    )
    stored = load_scoring_model(model_store, run.subject, run.counts["version"])
    study = study.model_copy(update={"as_of": _find_as_of(study, store, stored.name)})
    benchmark = build_benchmark(store, study, stored, by, period, float(hour), deaths_per_false_signal)
    write_benchmark(store, study, benchmark, path)
    table = benchmark.comparison.rows.to_pandas()
    return BenchmarkResult(table, benchmark.exclusion_counts, benchmark.list_signals(), benchmark.notes, path)


def _connect_stores(
    study: Study, store: TableStore, models_from: TableStore | StoragePath | str | None, spark: SparkSession | None
) -> tuple[TableStore, TableStore]:
    """Return snapshots of `store` and of the store that holds its models."""
    (store := connect_store(store, study.spark, spark)).require_tables()
    return store, as_store(models_from).load_snapshot(spark=store.spark) if models_from else store


def _find_score_runs(study: Study, store: TableStore, models: list[str] | None) -> list[Run]:
    """Return the last run of `score` for each of `models`, by default for those of the study that have one."""
    for name in models or ():
        if name not in study.models:
            raise BedwatchError(format_unknown_name("model", name, study.models))
    runs = {name: get_last_run(store, "score", name) for name in models or study.models}
    if not (any(runs.values()) and (all(runs.values()) or not models)):
        missing = ", ".join(name for name, run in runs.items() if not run) or "a model of the study"
        raise BedwatchError(f"{store.output_directory} has no scores of {missing}; `bedwatch run` writes them")
    return list(filter(None, runs.values()))


def _find_as_of(study: Study, store: TableStore, model: str) -> datetime | None:
    """Return the study's `as_of`, or else the one that the model's features were last built with."""
    feature_run = get_last_run(store, "featurize", study.get_feature_table(model))
    return study.as_of or (get_as_of(feature_run) if feature_run else None)
