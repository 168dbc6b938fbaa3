"""Alarm burden, decision curves, subgroups, drift, and the coverage of confidence intervals."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

from bedwatch.evaluation import description, drift
from bedwatch.evaluation.calibration import compute_observed_over_expected, fit_calibration_curve, fit_calibration_line
from bedwatch.evaluation.decisions import (
    IN_USE,
    measure_alarms,
    measure_alert_rates,
    measure_alert_timing,
    measure_net_benefit,
)
from bedwatch.evaluation.protocols import ProtocolEvaluator, build_sample
from bedwatch.labels import Labels
from bedwatch.models.interface import Target
from bedwatch.statistics import intervals
from bedwatch.statistics.discrimination import compute_curves, measure_discrimination
from bedwatch.statistics.metrics import Sample
from bedwatch.statistics.partitions import SinglePartition
from bedwatch.study.loading import load_study
from bedwatch.study.settings import Alerts, Cohort


def test_alarm_burden_matches_a_worked_example():
    """Scores every 2 hours, a horizon of 6 and 4 hours of silence. Stay 0 has events at 13 and 25, stay 1 at 25."""
    hours = np.arange(2.0, 25, 2)
    alerts = {0: [2, 4, 8, 10, 12], 1: [18], 2: [6, 8, 10]}
    leads = [np.where(hours < 13, 13, 25) - hours, 25 - hours, hours * np.nan]
    scores = pl.concat(
        pl.DataFrame(
            {"hours": hours, "lead_hours": lead, "label": lead <= 6, "alert": np.isin(hours, alerts[stay])}
        ).with_columns(stay=stay, patient=stay, risk=0.1 + 0.5 * pl.col("alert"))
        for stay, lead in enumerate(leads)
    )
    results = [
        result
        for result in measure_alarms(SinglePartition(scores), Alerts(silence_hours=4), 0.6)
        if result.stratum == IN_USE
    ]
    # The alarms are at 2, 8 and 12; at 18; and at 6 and 10. That is in three days.
    # Those at 8 and 12 are true. The run from hour 8 detects the first event: 4 and 8 are `silence_hours` apart.
    assert {result.metric: result.value for result in results} == pytest.approx(
        {
            "events_caught": 1 / 3,
            "lead_hours": 5,
            "alarms_per_100_days": 200,
            "false_alarms_per_100_days": 400 / 3,
            "alarm_ppv": 1 / 3,
            "number_needed_to_evaluate": 3,
        }
    )
    assert results[0].events == 3


def measure_single_stay(hours, alert_hours, event_hour):
    """Return the metrics at the model's threshold for one stay with a horizon of 6 hours."""
    lead = event_hour - np.array(hours, float)
    scores = pl.DataFrame({"hours": np.array(hours, float), "lead_hours": lead, "label": lead <= 6})
    scores = scores.with_columns(stay=0, patient=0, risk=0.5, alert=np.isin(hours, alert_hours))
    results = measure_alarms(SinglePartition(scores), Alerts(), 0.5)
    return {result.metric: result.value for result in results if result.stratum == IN_USE}


@pytest.mark.parametrize(
    ("hours", "alert_hours", "expected"),
    [
        pytest.param([1, 13, 15, 17, 18.5], [13, 15, 17, 18.5], (1, 7, 1), id="a run from before the horizon"),
        pytest.param([1, 13, 14, 15], [13, 15], (1, 7, 1), id="a suppressed alert"),
        pytest.param([1, 7, 13, 19], [1, 7, 13, 19], (1, 19, 1), id="a long run"),
        pytest.param([1, 7, 13, 19], [1, 13, 19], (1, 7, 2 / 3), id="an earlier run that ends"),
        pytest.param([1, 13, 19], [13], (0, None, 0), id="a run that ends before the horizon"),
    ],
)
def test_an_early_warning_is_a_true_alarm(hours, alert_hours, expected):
    results = measure_single_stay(hours, alert_hours, 20)
    assert (results["events_caught"], results["lead_hours"], results["alarm_ppv"]) == pytest.approx(expected)


def test_first_score_and_last_day_alerts_match_a_worked_example():
    alerts = {0: [True, False, False], 1: [True, False, True], 2: [False, True, False], 3: [True, False, False]}
    scores = pl.concat(
        pl.DataFrame({"alert": alert, "lead_hours": [60.0, 30, 10]}).with_columns(
            stay=stay, patient=stay, label=stay < 2, risk=0.5
        )
        for stay, alert in alerts.items()
    )
    results = {
        (result.metric, result.stratum): result.value for result in measure_alert_timing(SinglePartition(scores))
    }
    assert results == {
        ("first_score_alerts", "cases"): 1,
        ("first_score_alerts", "controls"): 0.5,
        ("events_caught_in_last_24_hours", IN_USE): 0.5,
    }


def test_a_stay_with_an_unscored_event_is_not_a_control():
    """Stay 0 has a score 2 hours before its event, stay 1 only 9 hours before, and stay 2 has no event."""
    stays = pl.DataFrame({"number": [0, 1, 2]}).with_columns(stay="number", patient="number", test=True, scored=True)
    onsets = pl.DataFrame({"stay": [0, 0, 1], "hours": [10.0, 30, 10]})
    labels = Labels(Target(horizon_hours=6), stays, onsets, pl.DataFrame())
    evaluated = stays.with_columns(
        hours=pl.Series([8.0, 1, 1]), lead_hours=pl.Series([2.0, 9, None]), label=pl.col("stay") == 0
    )
    statuses = description.add_cohort_status(stays, evaluated, labels)
    assert {
        result.stratum: result.value for result in description.count_cohort_flow(statuses, Cohort()) if result.value
    } == {
        "With the outcome, but no score to judge before it": 1,
        "Test, without the outcome": 1,
        "Test, with the outcome": 1,
    }
    assert description.count_unscored_events(statuses, evaluated, labels).value == 2


def test_the_calibration_curve_recovers_a_simulated_miscalibration():
    scores = simulate_cohort(0, 20_000).with_columns(pl.col("risk") / 2)
    # Towards a predicted risk of 0.5 the true log odds are unbounded, which no spline follows.
    curve = [result for result in fit_calibration_curve(build_sample(scores)) if result.point < 0.3]
    assert [result.value for result in curve] == pytest.approx([2 * result.point for result in curve], abs=0.04)
    assert all(result.low < result.value < result.high for result in curve)


def test_net_benefit_matches_a_worked_example():
    sample = Sample.from_scores(np.array([0.1, 0.2, 0.3, 0.6, 0.05]), np.array([0, 1, 0, 1, 0], bool), np.arange(5))
    in_use = {result.metric: result.value for result in measure_net_benefit(sample, 0.2) if result.stratum == IN_USE}
    assert in_use == pytest.approx(
        {"net_benefit": (2 - 1 / 4) / 5, "net_benefit_of_all": (2 - 3 / 4) / 5, "net_benefit_over_all": 2 / 4 / 5}
    )


def simulate_cohort(seed, patient_count):
    """Return calibrated scores. Those of one patient are correlated and have the same outcome."""
    rng = np.random.default_rng(seed)
    died, score_counts = rng.random(patient_count) < 0.12, rng.integers(1, 12, patient_count)
    patient = np.repeat(np.arange(patient_count), score_counts)
    signal = 1.4 * died[patient] + 0.8 * rng.normal(size=patient_count)[patient] + 0.6 * rng.normal(size=len(patient))
    risk, score_index = (
        expit(logit(0.12) + 1.4 * signal - 0.98),
        np.arange(len(patient)) - np.searchsorted(patient, patient),
    )
    lead = np.where(
        died[patient], 6.0 * (score_counts[patient] - score_index) + rng.random(patient_count)[patient] * 6, np.nan
    )
    rows = {"patient": patient, "stay": patient, "number": patient, "hours": 6.0 * score_index, "lead_hours": lead}
    return pl.DataFrame(rows | {"risk": risk, "label": died[patient], "alert": risk > 0.2})


def test_roc_and_precision_recall_curves_match_scikit_learn():
    scores = simulate_cohort(0, 300).with_columns(pl.col("risk").round(2))
    false_positive_rates, sensitivities, thresholds = metrics.roc_curve(
        scores["label"], scores["risk"], drop_intermediate=False
    )
    for result in list(compute_curves(build_sample(scores)))[::9]:
        index = np.argmax(sensitivities >= result.point - 1e-12)
        precision = metrics.precision_score(scores["label"], scores["risk"] >= thresholds[index])
        assert result.value == pytest.approx(
            false_positive_rates[index] if result.metric == "false_positive_rate" else precision
        )


def test_subgroup_metrics_use_only_the_scores_of_the_subgroup():
    scores = simulate_cohort(0, 2000).with_columns(sex=pl.col("number") % 2, race=0)
    levels = {"sex": ["male", "female"], "race": ["unknown"]}
    results = {
        (result.stratum, result.metric): result
        for result in ProtocolEvaluator(load_study("picu"), Target()).evaluate_subgroups(
            SinglePartition(scores), levels
        )
    }
    female = scores.filter(pl.col("number") % 2 == 1)
    assert {stratum for stratum, _ in results} == {"sex female", "sex male"}
    assert [
        results["sex female", f"subgroup_{name}"].value
        for name in ("auroc", "observed_over_expected", "alert_sensitivity")
    ] == pytest.approx(
        [
            metrics.roc_auc_score(female["label"], female["risk"]),
            female["label"].sum() / female["risk"].sum(),
            metrics.recall_score(female["label"], female["alert"]),
        ]
    )
    assert results["sex female", "subgroup_auroc"].cases == female.filter("label")["patient"].n_unique()


def test_binned_calibration_coefficients_match_statsmodels():
    scores = simulate_cohort(0, 20_000)
    fit = sm.Logit(scores["label"].to_numpy(), sm.add_constant(logit(scores["risk"].to_numpy()))).fit(disp=0)
    assert [result.value for result in fit_calibration_line(build_sample(scores))] == pytest.approx(
        fit.params, abs=1e-5
    )


def test_independent_trials_give_the_wilson_interval():
    assert intervals.estimate_proportion(np.arange(40) < 9, np.ones(40))[1:] == pytest.approx(
        proportion_confint(9, 40, method="wilson")
    )


def compute_all_metrics(scores, seed):
    sample = build_sample(scores)
    results = [
        *measure_discrimination(sample, seed),
        *fit_calibration_line(sample),
        compute_observed_over_expected(sample),
        *measure_alert_rates(sample),
    ]
    results += [result for result in measure_alarms(SinglePartition(scores), Alerts(), 0.2) if result.stratum == IN_USE]
    return {
        (result.metric, result.stratum): result
        for result in results
        if result.stratum not in ("sensitivity 0.90", "sensitivity 0.95")
    }


def test_confidence_intervals_have_95_percent_coverage():
    truth = compute_all_metrics(simulate_cohort(10**6, 300_000), 0)
    trials = [compute_all_metrics(simulate_cohort(seed, 600), 0) for seed in range(300)]
    coverage = {
        key: np.mean([trial[key].low <= true.value <= trial[key].high for trial in trials])
        for key, true in truth.items()
    }
    assert {key: fraction for key, fraction in coverage.items() if not 0.91 <= fraction <= 0.985} == {}


def test_the_stability_index_matches_a_worked_example_and_detects_missingness():
    assert drift.compute_stability_index(np.array([0.2, 0.8]), np.array([0.5, 0.5])) == pytest.approx(0.3 * np.log(4))
    rng, number = np.random.default_rng(0), np.repeat(np.arange(3000), 3)
    values = np.where(rng.random(9000) < np.where(number < 2000, 0.1, 0.6), np.nan, rng.normal(size=9000))
    stays = pl.DataFrame({"hospital": ["a"] * 1000 + ["b"] * 990 + ["tiny"] * 10 + ["c"] * 1000}).with_columns(
        month=pl.lit(None, str)
    )
    reference = drift.build_reference({"x": (number, values)}, np.arange(3000) < 1000)
    indices = {
        result.stratum: result.value for result in drift.measure_drift({"x": (number, values)}, reference, stays)
    }
    assert indices == pytest.approx({"hospital a": 0, "hospital b": 0, "hospital c": 0.5 * np.log(6 * 9 / 4)}, abs=0.1)
