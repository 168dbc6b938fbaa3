"""Adapts a fitted model's risks and threshold to another hospital, without changing its ranking."""

from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import expit

from bedwatch.labels import Labels
from bedwatch.models.alerts import alert_threshold
from bedwatch.models.common.cases import count_cases
from bedwatch.models.interface import Fit
from bedwatch.models.logistic import calibrated, fit_penalised_logistic, to_log_odds
from bedwatch.study.settings import Alerts

_PRIOR_SD = np.array([0.5, 0.2])
"""The prior SDs of the changes in intercept and slope between hospitals."""
_PRIOR_CASES = 200


def recalibrate_fit(fit: Fit, scores: pl.DataFrame, labels: Labels, alerts: Alerts, training_alerts: Alerts) -> Fit:
    """Return `fit` recalibrated to the labelled local `scores`. `training_alerts` is its original alert rule."""
    counts, _ = count_cases(scores, "the outcome")
    log_odds, label = to_log_odds(scores["risk"].to_numpy()), scores["label"].to_numpy()
    # A stay's scores are highly correlated, so the prior is scaled by the positive rows per case.
    repeats, centre = label.sum() / counts["cases"], log_odds[label].mean()
    design = np.column_stack([np.ones(len(label)), log_odds - centre])
    level, slope = fit_penalised_logistic(design, label, repeats / _PRIOR_SD**2, np.array([centre, 1.0]))
    slope = max(slope, 0.05)  # a negative slope would reverse the ranking
    coefficients = np.array([level - slope * centre, slope])
    threshold = alert_threshold(alerts, labels, scores, calibrated(coefficients, log_odds))
    if alerts.utility and alerts.utility == training_alerts.utility:
        # The break-even risk is similar across hospitals, so a noisy local estimate is shrunk to the original.
        local_weight = counts["cases"] / (counts["cases"] + _PRIOR_CASES)
        threshold = float(
            expit(to_log_odds(np.array([threshold, fit.alert_threshold])) @ [local_weight, 1 - local_weight])
        )
    note = f"A typical case's odds are multiplied by {np.exp(level - centre):.2f}, and the slope by {slope:.2f}."
    intercept_before, slope_before = fit.recalibration or (0, 1)
    combined_coefficients = [float(coefficients[0] + slope * intercept_before), float(slope * slope_before)]
    return replace(
        fit, alert_threshold=threshold, counts=counts, notes=[note], figures=[], recalibration=combined_coefficients
    )
