"""Alert thresholds from out-of-fold risks."""

from bisect import bisect_left

import numpy as np
import polars as pl
import pyarrow as pa
from scipy.special import expit

from bedwatch.labels import Labels
from bedwatch.models.logistic import to_log_odds
from bedwatch.study.settings import Alerts

_UTILITY_BANDWIDTH = 0.25
"""The smoothing width in log odds. Utility is nearly flat near its maximum, so an unsmoothed argmax is noisy."""


def alert_threshold(alerts: Alerts, labels: Labels, rows: pl.DataFrame | pa.Table, risk: np.ndarray) -> float:
    """Return the threshold that meets the rule `alerts`, given the `risk` of each of the training `rows`.

    `rows` must have `stay` and `hours`. Those without a label in `labels` are ignored.
    """
    from bedwatch.statistics import alarms  # Numba is slow to import

    scores = pl.DataFrame(rows.select(["stay", "hours"])).with_columns(risk=risk).sort("stay", "hours")
    scores = labels.add_labels(scores).drop_nulls("label")
    stay, hours, risk, label, lead = (
        column.to_numpy() for column in scores.select("stay", "hours", "risk", "label", "lead_hours")
    )
    if alerts.utility:
        return _find_best_utility_threshold(risk, alarms.compute_alert_gains(alerts.utility, label, lead))
    if alerts.per_100_patient_days:
        max_alarms = alerts.per_100_patient_days * alarms.compute_covered_hours(stay, hours).sum() / 2400
        candidates = np.append(np.unique(risk), np.nextafter(risk.max(), 2))

        def is_within_budget(threshold: float) -> bool:
            return alarms.mark_alarms(stay, hours, risk >= threshold, alerts.silence_hours).sum() <= max_alarms

        return float(candidates[bisect_left(candidates, True, key=is_within_budget)])
    return find_sensitivity_threshold(alerts.sensitivity, risk[label])


def find_sensitivity_threshold(sensitivity: float, case_risks: np.ndarray) -> float:
    """Return the highest threshold that at least the fraction `sensitivity` of `case_risks` reach."""
    min_count = int(np.ceil(round(sensitivity * len(case_risks), 9)))
    return float(np.sort(case_risks)[-min_count])


def _find_best_utility_threshold(risk: np.ndarray, gain: np.ndarray) -> float:
    log_odds = to_log_odds(risk)
    gains, edges = np.histogram(log_odds, 1000, (log_odds.min() - 1, log_odds.max() + 1), weights=gain)
    centres = (edges[1:] + edges[:-1]) / 2
    return float(expit(centres[np.argmax(expit((centres - centres[:, None]) / (_UTILITY_BANDWIDTH / 2)) @ gains)]))
