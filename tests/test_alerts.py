"""Alarms, utility, thresholds and recalibration, against worked examples and simulated ground truth."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit

from bedwatch.errors import BedwatchError
from bedwatch.labels import Labels
from bedwatch.models.alerts import alert_threshold
from bedwatch.models.interface import Fit, Parts, Target
from bedwatch.models.recalibration import recalibrate_fit
from bedwatch.schemas import EPISODES
from bedwatch.statistics.alarms import compute_alert_gains, compute_covered_hours, mark_alarms
from bedwatch.study.loading import load_study
from bedwatch.study.settings import Alerts, Utility


def build_labels(died, hours=100.0):
    """Return labels for stays of `hours`, which end in death where `died` is set."""
    stays = pl.DataFrame({"stay_id": [f"{stay:06}" for stay in range(len(died))], "died": died})
    stays = stays.with_columns(hospital_id=pl.lit("1"), age_years=1.0, length_hours=hours, transferred=False)
    deaths = stays.filter("died").select("hospital_id", "stay_id", outcome=pl.lit("death"), hours="length_hours")
    return Labels.from_frames(Target(), stays, deaths, pl.DataFrame(EPISODES.empty_table()))


def test_an_alarm_suppresses_alerts_of_its_stay_for_silence_hours():
    stay, hours = np.array([0, 0, 0, 0, 0, 1, 1]), np.array([1, 2, 6.9, 7, 8, 2, 3])
    assert mark_alarms(stay, hours, np.arange(7) != 5, 6).tolist() == [1, 0, 0, 1, 0, 0, 1]
    assert mark_alarms(stay, hours, np.ones(7, bool), 0).all()


def test_covered_hours_exclude_long_gaps():
    assert compute_covered_hours(np.array([0, 0, 0, 0, 1]), np.array([50, 52, 54, 200, 9.0])).tolist() == [
        2,
        2,
        2,
        24,
        2,
    ]


def test_alert_gains_equal_the_challenge_utility_of_an_alert_minus_that_of_no_alert():
    def get_alert_utility(d):
        return max((d + 12) / 6, -0.05) if d <= -6 else (3 - d) / 9 if d <= 3 else 0

    def get_no_alert_utility(d):
        return -2 * (d + 6) / 9 if -6 < d <= 3 else 0

    d = np.arange(-20, 6, 0.5)
    assert compute_alert_gains(Utility(), d >= -6, -d) == pytest.approx(
        [get_alert_utility(offset) - get_no_alert_utility(offset) for offset in d]
    )
    assert compute_alert_gains(Utility(), np.array([False, True]), np.full(2, np.nan)).tolist() == [-0.05, 1]


def test_thresholds_by_sensitivity_and_by_alarm_budget():
    """Two stays of two days, scored every 12 hours: one alarm is 25 in 100 patient-days."""
    rows = pl.DataFrame({"stay": [0] * 4 + [1] * 4, "hours": [12.0, 24, 36, 48] * 2}).reverse()
    risk = np.array([0.1, 0.7, 0.6, 0.2, 0.3, 0.5, 0.4, 0.8])[::-1]

    def compute_threshold(**rule):
        return alert_threshold(Alerts(**rule), build_labels([False, True]), rows, risk)

    assert compute_threshold(sensitivity=0.75) == 0.4
    assert compute_threshold(per_100_patient_days=75) == 0.6
    # Alarms at hour 24 in one stay, and at 12 and 36 in the other.
    assert compute_threshold(per_100_patient_days=75, silence_hours=24) == 0.3
    assert compute_threshold(per_100_patient_days=24) > 0.8


def simulate_scores(seed, stay_count, intercept=0.0, slope=1.0):
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(-3, 1.5, stay_count)
    died = rng.random(stay_count) < expit(intercept + slope * log_odds)
    rows = pl.DataFrame({"stay": np.arange(stay_count), "hours": 94.0, "risk": expit(log_odds), "label": died})
    return rows.with_columns(patient_id=pl.col("stay")), build_labels(died)


def test_the_utility_threshold_is_the_break_even_risk():
    rows, labels = simulate_scores(0, 200_000)
    threshold = alert_threshold(Alerts(utility=Utility(false_cost=0.25)), labels, rows, rows["risk"].to_numpy())
    assert threshold == pytest.approx(0.25 / 1.25, abs=0.015)


def test_recalibration_recovers_the_coefficients_and_composes_with_earlier_ones():
    rows, labels = simulate_scores(0, 100_000, -1, 0.7)
    fit = recalibrate_fit(Fit(Parts(), 0.5), rows, labels, Alerts(sensitivity=0.8), Alerts())
    assert fit.recalibration == pytest.approx([-1, 0.7], abs=0.05)
    local_risk = expit(fit.recalibration[0] + fit.recalibration[1] * logit(rows["risk"].to_numpy()))
    assert (local_risk >= fit.alert_threshold - 1e-12)[rows["label"].to_numpy()].mean() == pytest.approx(0.8, abs=1e-3)
    second_fit = recalibrate_fit(fit, rows.with_columns(risk=local_risk), labels, Alerts(), Alerts())
    assert second_fit.recalibration == pytest.approx(fit.recalibration, abs=0.02)


def test_few_cases_give_a_stable_slope_and_too_few_are_rejected():
    slopes = [
        recalibrate_fit(Fit(Parts(), 0.5), *simulate_scores(seed, 150), Alerts(), Alerts()).recalibration[1]
        for seed in range(30)
    ]
    assert np.std(slopes) < 0.12
    with pytest.raises(BedwatchError, match="too few patients"):
        recalibrate_fit(Fit(Parts(), 0.5), *simulate_scores(0, 10), Alerts(), Alerts())


def test_recalibration_on_few_cases_preserves_the_utility_threshold():
    rule = Alerts(utility=Utility(false_cost=0.25))
    thresholds = [
        recalibrate_fit(Fit(Parts(), 0.2), *simulate_scores(seed, 200), rule, rule).alert_threshold
        for seed in range(20)
    ]
    assert thresholds == pytest.approx([0.2] * 20, abs=0.03)


def test_an_alert_rule_overrides_the_preset_and_two_rules_are_rejected():
    assert load_study("physionet2019", ["alerts.sensitivity=0.9"]).alerts == Alerts(sensitivity=0.9)
    assert load_study("nicu", ["alerts.per_100_patient_days=5"]).alerts == Alerts(per_100_patient_days=5)
    assert load_study("physionet2019", ["alerts.silence_hours=2"]).alerts.utility == Utility()
    with pytest.raises(BedwatchError, match="in alerts: choose one of sensitivity and utility"):
        load_study("picu", ["alerts={sensitivity: 0.9, utility: {}}"])
