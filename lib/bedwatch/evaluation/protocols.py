"""The metrics of one protocol's labelled scores: pooled, by period, by case stratum and by patient subgroup."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import polars as pl

from bedwatch.evaluation import decisions
from bedwatch.evaluation.calibration import (
    compute_observed_over_expected,
    fit_calibration_curve,
    fit_calibration_line,
    measure_calibration,
)
from bedwatch.evaluation.folds import TEST_FOLD
from bedwatch.evaluation.risk_intervals import summarize_risk_intervals
from bedwatch.evaluation.trajectories import compute_trajectories, measure_volatility
from bedwatch.models.interface import Target
from bedwatch.schemas import DEATH
from bedwatch.statistics.discrimination import compute_curves, measure_discrimination
from bedwatch.statistics.metrics import MergeableMetrics, Metric, Sample, SampleSize
from bedwatch.statistics.partitions import Partitions
from bedwatch.study.settings import Study

HEADLINE_HOUR = 48
_MIN_SEPARATE_PERIODS = 30
"""Periods after these, and after HEADLINE_HOUR, hold few patients and count only in the pooled metrics."""
_HOURS_BEFORE = 48


def count_separate_periods(study: Study) -> int:
    """Return the number of periods that have metrics of their own."""
    return max(_MIN_SEPARATE_PERIODS, math.ceil(HEADLINE_HOUR / study.period_hours))


def build_sample(scores: pl.DataFrame, risk_column: str = "risk") -> Sample:
    return _build_unsorted_sample(scores, risk_column).sort_by_risk()


def split_sample(
    scores: pl.DataFrame, codes: Iterable[pl.Series], risk_column: str = "risk"
) -> Iterator[tuple[tuple[str, int], Sample]]:
    """Yield a sample for each name and value in `codes`, which give each of `scores` a small non-negative integer."""
    order = scores[risk_column].arg_sort().to_numpy()  # sorted once, so that every subset is sorted too
    sample = _build_unsorted_sample(scores, risk_column)[order]
    for column in codes:
        code = column.to_numpy()
        code = code.astype(np.min_scalar_type(code.max(initial=0)))[order]  # small dtypes use radix sort
        for level, rows in enumerate(np.split(np.argsort(code, kind="stable"), np.cumsum(np.bincount(code))[:-1])):
            if len(rows):
                yield (column.name, level), sample[rows]


def _build_unsorted_sample(scores: pl.DataFrame, risk_column: str) -> Sample:
    risk, label, patient, alert = (scores[name].to_numpy() for name in (risk_column, "label", "patient", "alert"))
    fold = scores[TEST_FOLD].to_numpy() if TEST_FOLD in scores else None
    return Sample(risk, label, patient, alert, np.ones(len(scores), np.int32), fold)


@dataclass(frozen=True)
class ProtocolEvaluator:
    """Its methods take labelled scores, sorted by stay and time. At least one partition must have a score."""

    study: Study
    target: Target
    is_probability: bool = True
    """If not, the metrics that need a probability are omitted."""
    has_alerts: bool = True
    """If not, the metrics of `alert` are omitted."""

    def evaluate_pooled(
        self, scores: Partitions[pl.DataFrame], with_net_benefit: bool = False, threshold: float | None = None
    ) -> Iterator[Metric]:
        """`threshold` is the one in use, for the net benefit."""

        def measure_sample(_: None, sample: Sample) -> Iterator[Metric]:
            yield from (*measure_discrimination(sample, self.study.seed), *compute_curves(sample))
            if self.is_probability:
                yield from (*measure_calibration(sample), *fit_calibration_curve(sample))
                yield compute_observed_over_expected(sample)
                yield from decisions.measure_net_benefit(sample, threshold) if with_net_benefit else ()
            yield from decisions.measure_alert_rates(sample) if self.has_alerts else ()

        yield from _measure_samples(scores, [None], lambda rows: [(None, build_sample(rows))], measure_sample)
        yield from decisions.measure_utility(scores, self.study.alerts) if self.has_alerts else ()

    def evaluate_over_time(self, scores: Partitions[pl.DataFrame], per_change: bool) -> Iterator[Metric]:
        is_death_risk = self.target.outcomes == (DEATH,) and self.is_probability
        yield from measure_volatility(scores, per_change) if is_death_risk else ()
        if strata := dict(_iter_case_strata(self.target)):
            yield from _measure_samples(scores, list(strata), partial(_split_cases, strata), self._measure_case_stratum)
        if self.target.horizon_hours:
            yield from scores.compute_summary(_measure_pre_event_alerts).metrics if self.has_alerts else ()
            return  # a single period has too few cases to evaluate
        last_period = count_separate_periods(self.study)
        period_metrics = _measure_samples(
            scores, range(1, last_period + 1), partial(split_periods, last_period), self._measure_period
        )
        yield from (
            *period_metrics,
            *summarize_risk_intervals(period_metrics, scores.compute_summary(SampleSize.from_frame).cases),
        )
        yield from compute_trajectories(scores, last_period) if is_death_risk else ()

    def evaluate_alerts(self, scores: Partitions[pl.DataFrame], threshold: float | None) -> Iterator[Metric]:
        alarms = decisions.measure_alarms(scores, self.study.alerts, threshold, self.is_probability)
        yield from (metric for metric in alarms if self.has_alerts or metric.stratum != decisions.IN_USE)
        if self.has_alerts and not self.target.horizon_hours:
            yield from decisions.measure_alert_timing(scores)

    def evaluate_subgroups(self, scores: Partitions[pl.DataFrame], levels: Mapping[str, Sequence[str]]) -> list[Metric]:
        """`levels` has the values of each grouping variable, whose column in `scores` holds their indices."""
        names = [name for name, values in levels.items() if list(values) != ["unknown"]]

        def measure_subgroup(key: tuple[str, int], sample: Sample) -> Iterator[Metric]:
            (name, level), sample = key, sample.renumber_patients()
            metrics = list(islice(measure_discrimination(sample, self.study.seed), 2))
            if self.is_probability:
                metrics += [*fit_calibration_line(sample), compute_observed_over_expected(sample)]
            metrics += decisions.measure_alert_rates(sample) if self.has_alerts else ()
            for row in metrics:
                yield replace(row, metric=f"subgroup_{row.metric}", stratum=f"{name} {levels[name][level]}")

        keys = [(name, level) for name in names for level in range(len(levels[name]))]
        return _measure_samples(scores, keys, lambda rows: split_sample(rows, rows.select(names)), measure_subgroup)

    def _measure_case_stratum(self, stratum: str, sample: Sample) -> Iterator[Metric]:
        return (replace(area, stratum=stratum) for area in islice(measure_discrimination(sample, self.study.seed), 2))

    def _measure_period(self, period: int, sample: Sample) -> Iterator[Metric]:
        metrics = list(measure_discrimination(sample := sample.renumber_patients(), self.study.seed))
        metrics += measure_calibration(sample) if self.is_probability else ()
        return (replace(metric, period=period) for metric in metrics)


def split_periods(last_period: int, scores: pl.DataFrame, risk_column: str = "risk") -> Iterator[tuple[int, Sample]]:
    """Yield the sample of each period up to `last_period`."""
    scores = scores.filter(pl.col("period") <= last_period)
    return ((period, sample) for (_, period), sample in split_sample(scores, [scores["period"]], risk_column))


def _measure_samples[K](
    scores: Partitions[pl.DataFrame],
    keys: Sequence[K],
    build_samples: Callable[[pl.DataFrame], Iterable[tuple[K, Sample]]],
    measure_sample: Callable[[K, Sample], Iterator[Metric]],
) -> list[Metric]:
    by_key = scores.aggregate_by_key(keys, build_samples, lambda key, sample: list(measure_sample(key, sample)))
    return [metric for metrics in by_key.values() for metric in metrics]


def _measure_pre_event_alerts(scores: pl.DataFrame) -> MergeableMetrics:
    pre_event = scores.select("patient", "alert", "lead_hours").filter(
        pl.col("lead_hours").is_between(0, _HOURS_BEFORE, "right")
    )
    rates = pre_event.group_by(hour=pl.col("lead_hours").ceil()).agg(
        pl.col("alert").mean(), pl.len(), pl.col("patient").n_unique()
    )
    metrics = [
        Metric("alert_share_before", rate, count, count, point=hour, cases=cases)
        for hour, rate, count, cases in rates.sort("hour").rows()
    ]
    return MergeableMetrics(metrics, are_means=True)


def _split_cases(strata: dict[str, pl.Expr], scores: pl.DataFrame) -> Iterator[tuple[str, Sample]]:
    scores = scores.sort("risk", maintain_order=True)
    sample = _build_unsorted_sample(scores, "risk")
    for stratum, in_stratum in strata.items():
        yield stratum, sample[scores.select((~pl.col("label") | in_stratum).fill_null(False)).to_series().to_numpy()]


def _iter_case_strata(target: Target) -> Iterator[tuple[str, pl.Expr]]:
    """Yield strata of cases by next outcome and by lead time. Each stratum is evaluated against all controls."""
    for outcome in target.outcomes if len(target.outcomes) > 1 else ():
        yield f"outcome {outcome}", pl.col("outcome") == outcome
    horizon = math.ceil(target.horizon_hours or 0)
    step = 1 if horizon <= 12 else 6 * math.ceil(horizon / 72)
    for start in range(0, horizon, step):
        within = pl.col("lead_hours").is_between(start, start + step, "right" if start else "both")
        yield f"{start} to {start + step} h before", within
