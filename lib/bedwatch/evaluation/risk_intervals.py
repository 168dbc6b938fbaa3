"""The CI-M paper's composite calibration, over the risk groups of all periods."""

from collections.abc import Iterator, Sequence

import numpy as np

from bedwatch.statistics.metrics import Metric

SIGNIFICANCE = 0.05


def fit_line(x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Return the `slope`, `intercept` and `r2` of the least-squares line. `r2` is NaN if `y` is constant."""
    (x_variance, covariance), (_, y_variance) = np.cov(x, y, bias=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        slope = covariance / x_variance
        return {"slope": slope, "intercept": y.mean() - slope * x.mean(), "r2": slope * covariance / y_variance}


def summarize_risk_intervals(period_metrics: Sequence[Metric], case_count: int) -> Iterator[Metric]:
    """Yield the fraction of the groups in `period_metrics` whose outcomes are as expected, and a line through them."""
    expected, observed, p_values = (
        np.array([row.value for row in period_metrics if row.metric == name], float)
        for name in ("group_expected", "group_observed", "group_p")
    )
    if not len(expected):
        return
    values = {"as_expected": np.mean(p_values > SIGNIFICANCE)} | fit_line(expected, observed)
    for name, value in values.items():
        yield Metric(f"risk_intervals_{name}", value, len(expected), 0, cases=case_count)
