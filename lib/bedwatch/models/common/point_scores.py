"""Calibrates a clinical score's points on the training patients."""

from collections.abc import Callable

import numpy as np
import polars as pl

from bedwatch.labels import Labels
from bedwatch.models.alerts import alert_threshold
from bedwatch.models.common.cases import count_cases
from bedwatch.models.interface import Fit, Parts
from bedwatch.models.logistic import calibrated, fitted_line
from bedwatch.study.settings import Alerts


def fit_point_score(
    points: np.ndarray,
    rows: pl.DataFrame,
    labels: Labels,
    alerts: Alerts,
    outcome: str,
    step: float = 1,
    format_limit: Callable[[float], str] = "from {:.3g} points".format,
) -> Fit:
    """Fit the array `line` to the `points` of the labelled `rows`. The threshold lies half a `step` below a score.

    Raises BedwatchError if either class has too few patients.
    """
    counts, notes = count_cases(rows, outcome)
    risk = calibrated(line := fitted_line(points, rows["label"].to_numpy()), points)
    is_alert = risk >= alert_threshold(alerts, labels, rows, risk)
    min_points = points.min(where=is_alert, initial=points.max() + step)
    threshold = float(calibrated(line, np.array(min_points - step / 2)))
    return Fit(Parts(arrays={"line": line}), threshold, counts, [*notes, f"It alerts {format_limit(min_points)}."])
