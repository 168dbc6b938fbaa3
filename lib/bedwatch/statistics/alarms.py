"""Alarm counts and the utility of alerts. Inputs are sorted by stay and time."""

import numba
import numpy as np

from bedwatch.statistics.distribution import Distribution
from bedwatch.study.settings import Utility

MAX_COVERED_HOURS = 24


def list_score_gaps(stay: np.ndarray, hours: np.ndarray) -> Distribution:
    """Return the hours between each stay's consecutive scores."""
    return Distribution.from_values(np.diff(hours)[stay[1:] == stay[:-1]])


def compute_covered_hours(stay: np.ndarray, hours: np.ndarray, gaps: Distribution | None = None) -> np.ndarray:
    """Return each score's monitored hours: the gap since the previous score, or the median gap for a stay's first.

    For one partition of a cohort, `gaps` is the whole cohort's `list_score_gaps`.
    """
    gaps, has_previous = gaps or list_score_gaps(stay, hours), np.diff(stay.astype(np.int64), prepend=-1) == 0
    median_gap = gaps.compute_quantiles(0.5) if gaps.size else MAX_COVERED_HOURS
    return np.minimum(np.where(has_previous, np.diff(hours, prepend=0), median_gap), MAX_COVERED_HOURS)


def sum_patient_days(stay: np.ndarray, hours: np.ndarray, patient: np.ndarray) -> np.ndarray:
    """Return the monitored days of each patient number, up to the largest in `patient`."""
    return np.bincount(patient, compute_covered_hours(stay, hours)) / 24


@numba.njit(cache=True, nogil=True)
def mark_alarms(stay: np.ndarray, hours: np.ndarray, alert: np.ndarray, silence_hours: float) -> np.ndarray:
    """Return a mask of the alerts that come at least `silence_hours` after their stay's previous alarm."""
    is_alarm, last = np.zeros(len(stay), np.bool_), -1
    for row in range(len(stay)):
        if alert[row] and (last < 0 or stay[last] != stay[row] or hours[row] - hours[last] > silence_hours - 1e-6):
            is_alarm[row], last = True, row
    return is_alarm


def find_run_starts(
    stay: np.ndarray, hours: np.ndarray, alerts: np.ndarray, onset: np.ndarray, silence_hours: float
) -> np.ndarray:
    """For each of the rows `alerts`, return the index in `alerts` at which its run starts.

    A run continues to the next score, or to any alert within `silence_hours`. It ends at the event, whose
    hour is each row's `onset`.
    """
    gaps = np.diff(hours[alerts])
    is_next = (np.diff(alerts) == 1) & (gaps <= MAX_COVERED_HOURS)
    has_passed_onset = (hours[alerts[:-1]] < onset[alerts[:-1]]) & (onset[alerts[:-1]] < hours[alerts[1:]])
    is_continued = (np.diff(stay[alerts]) == 0) & (is_next | (gaps < silence_hours - 1e-6)) & ~has_passed_onset
    starts = np.arange(len(alerts))
    starts[1:][is_continued] = 0
    return np.maximum.accumulate(starts)


def compute_alert_gains(utility: Utility, label: np.ndarray, lead_hours: np.ndarray) -> np.ndarray:
    """Return the utility of an alert minus that of no alert. A case with NaN `lead_hours` counts as at `best_hours`."""
    lead = np.where(np.isnan(lead_hours), np.where(label, utility.best_hours, np.inf), lead_hours)
    early = (utility.earliest_hours - lead) / (utility.earliest_hours - utility.best_hours)
    lateness = (utility.best_hours - np.minimum(lead, utility.best_hours)) / (
        utility.best_hours + utility.latest_hours_after
    )
    late = np.where(lateness <= 1, 1 - lateness + utility.missed_cost * lateness, 0)
    return np.where(lead >= utility.best_hours, np.maximum(early, -utility.false_cost), late)
