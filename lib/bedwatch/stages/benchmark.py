"""Compares the mortality of hospitals or units with a model's risks, and writes the table and the page."""

from collections.abc import Iterator
from typing import Literal

import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.evaluation.admissions import EXCLUSIONS, IN_SAMPLE, RISK_SOURCES, add_units, read_admissions
from bedwatch.evaluation.mortality import MortalityComparison, Period
from bedwatch.registry.model_files import StoredModel
from bedwatch.report.benchmark import Benchmark
from bedwatch.report.privacy import CountFormatter
from bedwatch.schemas import PERIOD_TABLES
from bedwatch.statistics.intervals import estimate_count_ratios
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Study

type Grouping = Literal["hospital", "unit"]
GROUP_COLUMNS = {"hospital": ["hospital_id"], "unit": ["hospital_id", "unit"]}
_REMEDY = "To use them, cross-validate: `bedwatch run --retrain` with `split.folds: 5`"


def build_benchmark(
    store: TableStore,
    study: Study,
    stored: StoredModel,
    by: Grouping,
    period: Period,
    hour: float,
    deaths_per_false_signal: float,
) -> Benchmark:
    """Raises BedwatchError if `stored` gives no risk of death in hospital at `hour`, or no admission can be used."""
    if not stored.target.is_death_in_hospital:
        raise BedwatchError(
            f"a mortality ratio needs the risk of death in hospital, which {stored.name} does not predict"
        )
    if stored.table in PERIOD_TABLES and hour % study.period_hours:
        raise BedwatchError(f"`hour` is {hour:g}; expected the end of a period, a multiple of {study.period_hours:g}")
    admissions = read_admissions(store, study, stored, hour)
    if (included := admissions.filter(pl.col("exclusion").is_null())).is_empty():
        reasons = " ".join(_describe_exclusions(admissions, hour, CountFormatter(1)))
        raise BedwatchError(f"no admission can be used. {reasons}")
    if by == "unit":
        included = add_units(store, included, hour)
    formatter = CountFormatter(study.report.smallest_count)
    return Benchmark(
        stored.name,
        stored.version,
        by,
        hour,
        deaths_per_false_signal,
        MortalityComparison.from_admissions(included, GROUP_COLUMNS[by], period, deaths_per_false_signal),
        dict(admissions["exclusion"].drop_nulls().value_counts().sort("exclusion").rows()),
        [
            *_describe_sources(included, len(admissions), formatter),
            *_describe_exclusions(admissions, hour, formatter),
            *_describe_limitations(included, formatter),
        ],
    )


def _describe_sources(included: pl.DataFrame, stay_count: int, formatter: CountFormatter) -> Iterator[str]:
    counts = {description: len(included.filter(source=table)) for table, description in RISK_SOURCES.items()}
    sources = "; ".join(f"{formatter.format_count(count)} {text}" for text, count in counts.items() if count)
    yield f"{formatter.format_count(len(included))} of {stay_count:,} admissions are used. Their risks: {sources}."


def _describe_exclusions(admissions: pl.DataFrame, hour: float, formatter: CountFormatter) -> Iterator[str]:
    for reason, description in EXCLUSIONS.items():
        if len(rows := admissions.filter(exclusion=reason)):
            deaths = f" ({formatter.format_count(len(rows.filter('died')))} died)" * (
                reason in ("ended_early", "no_score")
            )
            remedy = f" {_REMEDY}." * (reason == IN_SAMPLE)
            yield f"Not used: {formatter.format_count(len(rows))} that {description.format(hour=hour)}{deaths}.{remedy}"


def _describe_limitations(included: pl.DataFrame, formatter: CountFormatter) -> Iterator[str]:
    if undated_count := included["ended_at"].null_count():
        yield f"{formatter.format_count(undated_count)} admissions have no end date, so are in no period and no CUSUM."
    (ratio,), (low,), (high,) = estimate_count_ratios(
        *(included.select(pl.sum(name))[name].to_numpy() for name in ("died", "risk"))
    )
    if not low <= 1 <= high:
        yield (
            f"Over all admissions the ratio is {ratio:.2f}, so the model expects too {'few' if low > 1 else 'many'} "
            "deaths. Each ratio and each CUSUM compares with the model, and shares that difference."
        )
