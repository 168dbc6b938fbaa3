"""Clinical utility: decision curves, and the alarm burden per detected event."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from bedwatch.statistics import intervals
from bedwatch.statistics.alarms import (
    compute_alert_gains,
    compute_covered_hours,
    find_run_starts,
    list_score_gaps,
    mark_alarms,
)
from bedwatch.statistics.distribution import Distribution
from bedwatch.statistics.metrics import Metric, Sample, SampleSize
from bedwatch.statistics.partitions import Partitions
from bedwatch.study.settings import Alerts

IN_USE = "in use"
"""The stratum of the metrics at the model's alert threshold."""
_ROUND_THRESHOLDS = [float(f"{digit}e{power}") for power in range(-6, 0) for digit in (1, 2, 3, 5, 7)]
_FINAL_WINDOW_HOURS = 24
_CURVE_POINTS, _MAX_THRESHOLDS = 40, 15
type _AlarmCounts = tuple[np.ndarray, Distribution]
"""The alarms, true alarms and detected events of each block of patients, and those events' lead times."""


def measure_alert_rates(sample: Sample) -> Iterator[Metric]:
    for name, mask in (("alert_sensitivity", sample.outcome), ("alert_false_positive_rate", ~sample.outcome)):
        totals = map(sample.sum_by_patient, (mask & sample.alert, mask))
        yield sample.size.make_metric(name, *intervals.estimate_proportion(*totals))


def measure_net_benefit(sample: Sample, threshold: float | None) -> Iterator[Metric]:
    """Net benefit per score: true positives minus false positives times the threshold's odds (Vickers, Elkin 2006)."""
    if not sample.has_both_outcomes:
        return
    cases, size = sample.case_risks, sample.size
    highest = min(max(float(cases.compute_quantiles(0.9)), 3 * size.events / size.scores), 0.95)
    points = np.linspace(0, highest, _CURVE_POINTS + 1)
    for point, alerts, true in zip(
        points, sample.risks.count_at_least(points), cases.count_at_least(points), strict=True
    ):
        for name, tp, total in (("net_benefit", true, alerts), ("net_benefit_of_all", size.events, size.scores)):
            yield sample.size.make_metric(name, (tp - (total - tp) * point / (1 - point)) / size.scores, point=point)
    if threshold is None or threshold >= 1:
        return
    gains = np.where(sample.outcome, 1, -threshold / (1 - threshold))
    is_alert = sample.risk >= threshold if sample.fold is None else sample.alert  # each fold has its own threshold
    benefit, treat_all = (sample.sum_by_patient(gains * alert) for alert in (is_alert, True))
    totals = {"net_benefit": benefit, "net_benefit_of_all": treat_all, "net_benefit_over_all": benefit - treat_all}
    for name, by_patient in totals.items():
        interval = intervals.estimate_signed_ratio(by_patient, sample.sum_by_patient(1))
        yield sample.size.make_metric(name, *interval, IN_USE, threshold)


@dataclass(frozen=True)
class LabeledScores:
    """Labelled scores in order of stay and time."""

    stay: np.ndarray
    hours: np.ndarray
    label: np.ndarray
    lead: np.ndarray
    patient: np.ndarray
    event: np.ndarray
    """The index of the event that an alert at this score would detect in advance, or -1."""

    @classmethod
    def from_frame(cls, scores: pl.DataFrame) -> Self:
        stay, hours, label, lead, patient = (
            scores[name].to_numpy() for name in ("stay", "hours", "label", "lead_hours", "patient")
        )
        pre_event = np.flatnonzero(label & ~(lead < 0))
        onset = np.nan_to_num((hours[pre_event] + lead[pre_event]) * 3600, nan=-1).round()
        event = np.full(len(stay), -1, np.int32)
        is_new_event = (np.diff(onset, prepend=-2) != 0) | (np.diff(stay[pre_event], prepend=-1) != 0)
        event[pre_event] = np.cumsum(is_new_event) - 1
        return cls(stay, hours, label, lead, patient, event)

    def find_first_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the first of the ascending `rows` that would detect each event."""
        rows = rows[self.event[rows] >= 0]
        return rows[np.diff(self.event[rows], prepend=-1) > 0]

    def count_by_block(self, *row_sets: np.ndarray) -> np.ndarray:
        """Return [set, block]: the count of each of `row_sets` in each block of patients."""
        block_count = int(self._block.max(initial=-1)) + 1
        return np.array([np.bincount(self._block[rows], minlength=block_count) for rows in row_sets])

    @cached_property
    def _block(self) -> np.ndarray:
        return self.patient.astype(np.intp) % intervals.PATIENT_BLOCKS


def measure_alarms(
    scores: Partitions[pl.DataFrame],
    settings: Alerts,
    threshold: float | None,
    is_probability: bool = True,
    with_curve: bool = True,
) -> Iterator[Metric]:
    """Yield alarm metrics at the model's `threshold` and, `with_curve`, at others across the cases' risks."""
    size, case_risks, gaps = scores.compute_summary(
        lambda rows: (
            SampleSize.from_frame(rows),
            Distribution.from_values(rows["risk"].filter(rows["label"])),
            list_score_gaps(rows["stay"].to_numpy(), rows["hours"].to_numpy()),
        )
    )
    others = _select_thresholds(case_risks, is_probability) if with_curve and size.events else []

    def summarize_alarms(rows: pl.DataFrame) -> tuple[np.ndarray, np.ndarray, tuple[_AlarmCounts, ...]]:
        labeled, risk = LabeledScores.from_frame(rows), rows["risk"].to_numpy()
        alerts = rows["alert"].to_numpy(), *(risk >= point for point in others)
        return (
            intervals.sum_by_block(labeled.patient, compute_covered_hours(labeled.stay, labeled.hours, gaps) / 2400),
            labeled.count_by_block(labeled.find_first_rows(np.flatnonzero(labeled.label))),
            tuple(_count_alarms(labeled, alert, settings.silence_hours) for alert in alerts),
        )

    (hundreds_of_days,), (events,), summaries = scores.compute_summary(summarize_alarms)
    strata = [(IN_USE, threshold), *((None, point) for point in others)]
    for (stratum, point), ((total, true, detected), leads) in zip(strata, summaries, strict=True):
        precision = intervals.estimate_proportion(true, total)
        estimates = {
            "events_caught": intervals.estimate_proportion(detected, events),
            "lead_hours": intervals.estimate_median(leads),
            "alarms_per_100_days": intervals.estimate_ratio(total, hundreds_of_days),
            "false_alarms_per_100_days": intervals.estimate_ratio(total - true, hundreds_of_days),
            "alarm_ppv": precision,
            "number_needed_to_evaluate": tuple(1 / ppv if ppv else None for ppv in (precision[0], *precision[:0:-1])),
        }
        if detected.any() and not leads.size:
            del estimates["lead_hours"]  # the source has no event times
        for name, (value, lower, upper) in estimates.items():
            yield Metric(
                name, value, size.scores, int(events.sum()), lower, upper, stratum, point=point, cases=size.cases
            )


def _count_alarms(labeled: LabeledScores, alert: np.ndarray, silence_hours: float) -> _AlarmCounts:
    alerts, onset = np.flatnonzero(alert), labeled.hours + labeled.lead
    starts = find_run_starts(labeled.stay, labeled.hours, alerts, onset, silence_hours)
    # An alarm is true if it, or a later alert of its run, is within the horizon.
    last_true = np.full(len(alerts), -1)
    np.maximum.at(last_true, starts[labeled.label[alerts]], alerts[labeled.label[alerts]])
    raised = np.flatnonzero(mark_alarms(labeled.stay, labeled.hours, alert, silence_hours))
    is_true, detecting = last_true[starts[np.searchsorted(alerts, raised)]] >= raised, labeled.find_first_rows(alerts)
    leads = onset[detecting] - labeled.hours[alerts[starts[np.searchsorted(alerts, detecting)]]]
    return labeled.count_by_block(raised, raised[is_true], detecting), Distribution.from_values(leads)


def _select_thresholds(case_risks: Distribution, is_probability: bool) -> list[float]:
    """Return round probabilities or, for points, the cases' deciles to two significant digits."""
    if not is_probability:
        deciles = case_risks.compute_quantiles(np.arange(1, 10) / 10, interpolate=False)
        return sorted({float(f"{points:.2g}") for points in deciles})
    low, high = case_risks.compute_quantiles([0.005, 0.97])
    return [point for point in _ROUND_THRESHOLDS if low <= point <= high][-_MAX_THRESHOLDS:]


def measure_alert_timing(scores: Partitions[pl.DataFrame]) -> Iterator[Metric]:
    """For a target without a horizon, where any alert in the stay counts as detecting the event."""
    size, totals = scores.compute_summary(lambda rows: (SampleSize.from_frame(rows), _count_timed_alerts(rows)))
    for (metric, stratum), (alerted, stay_counts, case_counts) in totals.items():
        if stay_count := int(stay_counts.sum()):
            (value, low, high), case_count = intervals.estimate_proportion(alerted, stay_counts), int(case_counts.sum())
            yield Metric(metric, value, stay_count, case_count, low, high, stratum, cases=case_count or size.cases)


def _count_timed_alerts(scores: pl.DataFrame) -> dict[tuple[str, str], np.ndarray]:
    """For each metric and stratum, return the alerted stays, all stays and cases of each block of patients."""
    stays = scores.group_by("stay").agg(
        pl.col("patient", "alert").first(),
        is_case=pl.col("label").any(),
        has_window_score=(
            is_in_window := pl.col("label") & pl.col("lead_hours").is_between(0, _FINAL_WINDOW_HOURS)
        ).any(),
        has_window_alert=(is_in_window & pl.col("alert")).any(),
    )
    subsets = {
        ("first_score_alerts", "cases"): stays.filter("is_case"),
        ("first_score_alerts", "controls"): stays.filter(~pl.col("is_case")),
        ("events_caught_in_last_24_hours", IN_USE): stays.filter("has_window_score").with_columns(
            alert="has_window_alert"
        ),
    }
    return {
        key: intervals.sum_by_block(
            rows["patient"].to_numpy(), rows["alert"].to_numpy(), None, rows["is_case"].to_numpy()
        )
        for key, rows in subsets.items()
    }


def measure_utility(scores: Partitions[pl.DataFrame], settings: Alerts) -> Iterator[Metric]:
    """Yield the utility of the `alert` column, normalized so that no alerts give 0 and optimal alerts give 1."""
    if not (utility := settings.utility):
        return

    def sum_gains(rows: pl.DataFrame) -> tuple[SampleSize, np.ndarray]:
        gains = compute_alert_gains(utility, rows["label"].to_numpy(), rows["lead_hours"].to_numpy())
        patient, alert = rows["patient"].to_numpy(), rows["alert"].to_numpy()
        return SampleSize.from_frame(rows), intervals.sum_by_block(patient, gains * alert, gains.clip(0))

    size, (achieved, best) = scores.compute_summary(sum_gains)
    yield size.make_metric("utility", *intervals.estimate_signed_ratio(achieved, best))
