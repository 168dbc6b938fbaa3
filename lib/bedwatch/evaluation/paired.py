"""Compares a model with a comparator at the times that both scored, on the model's outcome."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from bedwatch.evaluation.decisions import LabeledScores
from bedwatch.evaluation.protocols import build_sample, count_separate_periods, split_periods
from bedwatch.evaluation.series import ScoreSeries
from bedwatch.labels import Labels, make_hour_keys
from bedwatch.statistics import alarms, intervals
from bedwatch.statistics.alarms import MAX_COVERED_HOURS, compute_covered_hours, list_score_gaps
from bedwatch.statistics.discrimination import resample_discrimination
from bedwatch.statistics.distribution import Distribution
from bedwatch.statistics.metrics import Metric, Sample, SampleSize
from bedwatch.statistics.pairing import match_score_times, select_matching_thresholds
from bedwatch.statistics.partitions import Partitions
from bedwatch.study.settings import Study

PAIRED_COLUMNS = ("stay", "patient", "hours", "period", "risk", "alert")
"""The columns that `build_pairs` reads."""
_SIDES, _AREAS = ("risk", "comparator_risk"), ("auroc", "auprc")
type _RowSelector = Callable[[LabeledScores, np.ndarray], np.ndarray]
"""From a mask of alerts to the indices of the rows that count."""


def build_pairs(scores: pl.DataFrame, comparator_scores: pl.DataFrame, labels: Labels) -> pl.DataFrame:
    """Return a labelled row for each pair, at the later of its two times. Both inputs are sorted by stay and time.

    The rows have the model's columns, `comparator_risk`, `comparator_alert` and `comparator_lag_hours`.
    """
    max_lag_hours = min(labels.target.horizon_hours or np.inf, MAX_COVERED_HOURS)
    first_keys, second_keys = (make_hour_keys(rows["stay"], rows["hours"]) for rows in (scores, comparator_scores))
    pairs = match_score_times(first_keys, second_keys, max_lag_hours * 3600.0)
    model_rows, comparator_rows = (
        scores.select(PAIRED_COLUMNS)[pairs[:, 0]],
        comparator_scores.select(PAIRED_COLUMNS)[pairs[:, 1]],
    )
    rows = model_rows.with_columns(
        *(pl.max_horizontal(name, comparator_rows[name]) for name in ("hours", "period")),
        comparator_risk=comparator_rows["risk"],
        comparator_alert=comparator_rows["alert"],
        comparator_lag_hours=pl.col("hours") - comparator_rows["hours"],
    )
    return labels.add_labels(rows).drop_nulls("label")


def compare_scores(
    pairs: Partitions[pl.DataFrame], model: ScoreSeries, comparator: ScoreSeries, study: Study
) -> Iterator[Metric]:
    """Yield each side's metrics on `pairs`, from `build_pairs`, and their differences. `stratum` is the comparator."""
    size, stay_count, total_lag, risks, gaps = pairs.compute_summary(
        lambda rows: (
            SampleSize.from_frame(rows),
            rows["stay"].n_unique(),
            float(rows["comparator_lag_hours"].sum()),
            Distribution.from_values(rows["comparator_risk"]),
            list_score_gaps(rows["stay"].to_numpy(), rows["hours"].to_numpy()),
        )
    )
    pooled = _Comparison(size, comparator.name, study.seed)
    yield pooled.make_metric("paired_stays", stay_count)
    if not size.has_both_outcomes:
        yield from pooled.compare_areas([], [])
        return
    # With a horizon, a single period has too few cases.
    yield from _compare_areas(
        pairs, comparator.name, study.seed, 0 if model.target.horizon_hours else count_separate_periods(study)
    )
    yield pooled.make_metric("comparator_lag_hours", total_lag / size.scores)
    yield from pooled.compare_net_benefit(pairs, model, comparator)
    if model.has_alerts:
        yield from pooled.compare_sensitivity(pairs, risks, gaps, study.alerts.silence_hours)


def _compare_areas(
    pairs: Partitions[pl.DataFrame], comparator_name: str, seed: int, last_period: int
) -> Iterator[Metric]:
    """Compare the pooled areas, and those of each period up to `last_period`."""

    def build_samples(rows: pl.DataFrame) -> Iterator[tuple[tuple[int | None, str], Sample]]:
        for side in _SIDES:
            yield (None, side), build_sample(rows, side)
            for period, sample in split_periods(last_period, rows, side) if last_period else ():
                yield (period, side), sample

    def resample_areas(_: object, sample: Sample) -> tuple[SampleSize, list[np.ndarray]]:
        draws = resample_discrimination(sample.renumber_patients(), seed) if sample.has_both_outcomes else []
        return sample.size, draws[: len(_AREAS)]

    periods = [None, *range(1, last_period + 1)]
    areas = pairs.aggregate_by_key(
        [(period, side) for period in periods for side in _SIDES], build_samples, resample_areas
    )
    for period in (period for period in periods if (period, "risk") in areas):
        (size, model_draws), (_, comparator_draws) = (areas[period, side] for side in _SIDES)
        metrics = _Comparison(size, comparator_name, seed).compare_areas(model_draws, comparator_draws)
        yield from (replace(metric, period=period) for metric in metrics)


@dataclass(frozen=True)
class _Comparison:
    size: SampleSize
    comparator_name: str
    seed: int

    def make_metric(
        self,
        name: str,
        value: float | None,
        low: float | None = None,
        high: float | None = None,
        point: float | None = None,
    ) -> Metric:
        return self.size.make_metric(name, value, low, high, self.comparator_name, point)

    def compare_areas(self, model_draws: list[np.ndarray], comparator_draws: list[np.ndarray]) -> Iterator[Metric]:
        if not self.size.has_both_outcomes:
            yield from (self.make_metric(f"{name}_difference", None) for name in _AREAS)
            return
        for name, first, second in zip(_AREAS, model_draws, comparator_draws, strict=True):
            yield from self._compare_draws(name, first, second)

    def compare_net_benefit(
        self, pairs: Partitions[pl.DataFrame], model: ScoreSeries, comparator: ScoreSeries
    ) -> Iterator[Metric]:
        """At the model's threshold. A comparator that is no probability of this outcome alerts by its own rule."""
        if not (model.is_probability and (threshold := model.threshold) and threshold < 1):
            return
        if comparator.is_probability and comparator.has_target(model.target):
            comparator_alert = pl.col("comparator_risk") >= threshold
        elif not comparator.has_alerts:
            return
        else:
            comparator_alert = pl.col("comparator_alert")

        def sum_gains(rows: pl.DataFrame) -> np.ndarray:
            gains = np.where(rows["label"].to_numpy(), 1, -threshold / (1 - threshold))
            totals = (gains * alert.to_numpy() for alert in rows.select("alert", comparator_alert))
            return intervals.sum_by_block(rows["patient"].to_numpy(), *totals, None)

        model_totals, comparator_totals, row_counts = self._resample_totals(pairs.compute_summary(sum_gains))
        with np.errstate(invalid="ignore"):
            draws = model_totals / row_counts, comparator_totals / row_counts
        yield from self._compare_draws("net_benefit", *draws, threshold)

    def compare_sensitivity(
        self, pairs: Partitions[pl.DataFrame], risks: Distribution, gaps: Distribution, silence_hours: float
    ) -> Iterator[Metric]:
        """Give the comparator, whose distribution is `risks`, as many alerts as the model, and then as many alarms."""
        scores = pairs.map_partitions(
            lambda rows: (LabeledScores.from_frame(rows), rows["alert"].to_numpy(), rows["comparator_risk"].to_numpy())
        )
        compare_at_equal_count = partial(self._compare_at_equal_count, scores, risks)
        yield from compare_at_equal_count(
            "sensitivity",
            lambda _, alert: np.flatnonzero(alert),
            lambda labeled, alert: np.flatnonzero(alert & labeled.label),
            self.size.scores,
        )
        yield from compare_at_equal_count(
            "events_caught",
            lambda labeled, alert: np.flatnonzero(
                alarms.mark_alarms(labeled.stay, labeled.hours, alert, silence_hours)
            ),
            lambda labeled, alert: labeled.find_first_rows(np.flatnonzero(alert & labeled.label)),
            scores.compute_summary(lambda part: compute_covered_hours(part[0].stay, part[0].hours, gaps).sum() / 2400),
        )

    def _compare_at_equal_count(
        self,
        scores: Partitions[tuple[LabeledScores, np.ndarray, np.ndarray]],
        risks: Distribution,
        name: str,
        find_alarms: _RowSelector,
        find_detections: _RowSelector,
        exposure: float,
    ) -> Iterator[Metric]:
        """`scores` have the model's alerts and the comparator's risks. `point` is the alarms per unit of `exposure`.

        Where no threshold gives a draw the model's count, as with whole points, the comparator's detections are
        interpolated between the two nearest: the expectation of a random choice between them.
        """

        def count_alarms(thresholds: np.ndarray) -> np.ndarray:
            return scores.compute_summary(
                lambda part: np.array([len(find_alarms(part[0], part[2] >= threshold)) for threshold in thresholds])
            )

        alarm_count = scores.compute_summary(lambda part: len(find_alarms(*part[:2])))
        thresholds = select_matching_thresholds(risks, count_alarms, alarm_count)

        def count_by_block(part: tuple[LabeledScores, np.ndarray, np.ndarray]) -> np.ndarray:
            labeled, model_alert, risk = part
            alerts = model_alert, *(risk >= threshold for threshold in thresholds)
            return np.concatenate(
                [
                    labeled.count_by_block(find_alarms(labeled, alert), find_detections(labeled, alert))
                    for alert in alerts
                ]
            )

        by_block = scores.compute_summary(count_by_block)
        (alarm_counts, model_counts), *curve = self._resample_totals(by_block).reshape(len(thresholds) + 1, 2, -1)
        curves, case_counts = np.transpose(curve), curve[-1][1]  # at the lowest threshold, every score alerts
        comparator_counts = np.array([np.interp(count, *curves[draw]) for draw, count in enumerate(alarm_counts)])
        with np.errstate(invalid="ignore"):
            draws = model_counts / case_counts, comparator_counts / case_counts
        # The bootstrap understates the variance of a threshold that so few patients reach.
        has_interval = np.count_nonzero(by_block[0]) >= intervals.MIN_CASES
        for metric in self._compare_draws(name, *draws, alarm_counts[0] / exposure):
            yield metric if has_interval else replace(metric, low=None, high=None)

    def _compare_draws(
        self, name: str, model_draws: np.ndarray, comparator_draws: np.ndarray, point: float | None = None
    ) -> Iterator[Metric]:
        """Draw 0 is the estimate. Both sides have the same patients' weights in each draw."""
        yield self.make_metric(f"paired_{name}", model_draws[0], point=point)
        yield self.make_metric(f"comparator_{name}", comparator_draws[0], point=point)
        interval = intervals.estimate_difference(model_draws - comparator_draws, self.size.cases)
        yield self.make_metric(f"{name}_difference", *interval, point)

    def _resample_totals(self, by_block: np.ndarray) -> np.ndarray:
        return intervals.resample_totals(by_block[:, by_block.any(axis=0)], self.seed)
