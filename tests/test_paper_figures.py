"""The metrics behind the papers' figures, against independently computed values."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from bedwatch.evaluation.risk_intervals import summarize_risk_intervals
from bedwatch.evaluation.trajectories import bin_risk_changes
from bedwatch.features.sepsis_table import SEPSIS_COLUMNS
from bedwatch.models.common.shapley import compute_interaction_values
from bedwatch.models.sepsis.grid import correlate_features
from bedwatch.models.sepsis.windows import Windows
from bedwatch.models.ward.inputs import NAMES
from bedwatch.models.ward.shap_metrics import compute_shap_metrics
from bedwatch.statistics.metrics import Metric


def test_a_product_is_shared_between_the_pairs_of_its_factors():
    def compute_output(x):
        return 2 * x[:, 0] * x[:, 1] + x[:, 1] * x[:, 2] * x[:, 3] + np.exp(x[:, 4])

    values = compute_interaction_values(compute_output, np.array([[1.0, 2, 3, 5, 1]]), np.zeros(5))[0]
    expected = np.zeros((5, 5))
    expected[0, 1], expected[[1, 1, 2], [2, 3, 3]] = 2 * 1 * 2, 2 * 3 * 5 / 2
    assert values == pytest.approx(expected + expected.T, abs=1e-9)


def test_the_ward_metrics_find_the_interacting_pair_and_its_direction():
    matrix = np.random.default_rng(0).uniform(-1, 1, (400, 9))
    spo2, interval = NAMES.index("spo2"), NAMES.index("minutes_since_previous")
    metrics = compute_shap_metrics(lambda x: x[:, spo2] * x[:, interval] + x[:, 0], matrix, np.arange(400) < 200, 0)
    metrics = pl.DataFrame(map(vars, metrics), infer_schema_length=None)
    interactions = metrics.filter(metric="shap_interaction")
    centred = matrix - matrix.mean(0)
    assert len(interactions) == 36
    assert interactions.filter(pl.col("value") > 1e-9).select("stratum", "value").rows() == [
        ("minutes_since_previous, spo2", pytest.approx(np.abs(centred[:, spo2] * centred[:, interval]).mean()))
    ]
    low, high = (metrics.filter(stratum=f"spo2, {level} minutes_since_previous")["value"] for level in ("low", "high"))
    assert low[0] > 0.1 > -0.1 > low[4]
    assert high[4] > 0.1 > -0.1 > high[0]


def test_the_correlation_matrix_has_each_pair_of_significant_features():
    rng, label = np.random.default_rng(0), np.arange(200) % 2 == 0
    changes = pd.DataFrame(rng.normal(size=(100, 52)).repeat(2, 0), columns=list(SEPSIS_COLUMNS))
    names = ["hrv_sdnn", "hrv_lf", "spo2_sd"]
    changes[names] += np.outer(label, [3, -3, 2])
    actual = {row.stratum: row.value for row in correlate_features(Windows(changes.to_numpy(), label, np.ones(200)))}
    pairs = [(names[1], names[0]), (names[2], names[0]), (names[2], names[1])]
    assert actual == pytest.approx({f"{a}, {b}": changes[a].corr(changes[b]) for a, b in pairs})


def test_the_risk_intervals_of_all_periods_match_manual_calculation():
    groups = [(0.1, 0.1, 0.9), (0.2, 0.4, 0.05), (0.3, 0.4, 0.06), (0.4, 0.7, 0.5)]
    names = ("group_expected", "group_observed", "group_p")
    metrics = [Metric(name, value, 10, 1) for group in groups for name, value in zip(names, group, strict=True)]
    summary = {row.metric.removeprefix("risk_intervals_"): row.value for row in summarize_risk_intervals(metrics, 20)}
    assert summary == pytest.approx({"as_expected": 0.75, "slope": 1.8, "intercept": -0.05, "r2": 0.9})
    assert list(summarize_risk_intervals([], 0)) == []


def test_the_histograms_of_largest_changes_count_each_stay_once():
    risks = {0: [0.1, 0.11, 0.16, 0.13], 1: [0.1, 0.9], 2: [0.5, 0.49]}
    scores = pl.DataFrame({"stay": list(risks), "died": [True, True, False], "risk": list(risks.values())}).explode(
        "risk"
    )
    rows = [row for row in bin_risk_changes(scores) if row.value and row.metric.startswith("largest")]
    assert [(row.metric, row.stratum, row.point, row.value) for row in rows] == [
        ("largest_rise_share", "deaths", 0.05, 0.5),
        ("largest_rise_share", "deaths", 0.19, 0.5),
        ("largest_fall_share", "deaths", 0.03, 1),
        ("largest_fall_share", "survivors", 0.01, 1),
    ]
