"""The paired comparison: which scores are paired, the differences, their intervals, and the verdict."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from bedwatch.evaluation.paired import build_pairs, compare_scores
from bedwatch.labels import Labels, make_hour_keys
from bedwatch.report.ranking import rank_comparisons
from bedwatch.report.results import Results
from bedwatch.schemas import EPISODES, METRICS
from bedwatch.statistics.intervals import Z
from bedwatch.statistics.metrics import Metric
from bedwatch.statistics.pairing import match_score_times
from bedwatch.statistics.partitions import SinglePartition
from bedwatch.storage.runs import Run
from bedwatch.study.targets import Target
from paired_cohorts import STUDY, build_series, compare_pairs, compute_delong, measure_coverage, simulate_pairs


def match_hours(first, second):
    keys = (make_hour_keys(np.zeros(len(hours)), np.array(hours, float)) for hours in (first, second))
    return [(first[left], second[right]) for left, right in match_score_times(*keys, 24 * 3600.0)]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([6, 12, 18], [6, 12, 18], [(6, 6), (12, 12), (18, 18)]),
        ([6, 12, 18, 24, 30], [24], [(24, 24)]),
        ([6, 12, 18], [1], [(6, 1)]),
        ([6, 12], [4, 5.5, 6.1, 11, 12.1], [(6, 5.5), (12, 11)]),
        ([6, 12, 18], [0.1, 6.1, 12.1, 18.1], [(6, 0.1), (12, 12.1), (18, 18.1)]),
        ([30, 36], [1], []),
        ([], [1], []),
    ],
)
def test_each_score_is_paired_at_most_once_with_the_latest_of_the_other_side(first, second, expected):
    assert match_hours(first, second) == expected
    assert match_hours(second, first) == [pair[::-1] for pair in expected]


HOURS = st.sets(st.integers(0, 80), max_size=25).map(sorted)


@given(HOURS, HOURS, st.integers(0, 80))
def test_no_pair_depends_on_a_later_score(first, second, cutoff):
    earlier = ([hour for hour in hours if hour <= cutoff] for hours in (first, second))
    assert match_hours(*earlier) == [pair for pair in match_hours(first, second) if max(pair) <= cutoff]


def test_a_pair_is_within_one_stay_and_is_labelled_at_its_later_time():
    stays = pl.DataFrame({"stay_id": ["a", "b", "c"], "died": [True, False, False]}).with_columns(
        hospital_id=pl.lit("h"), age_years=5.0, length_hours=20.0, transferred=False
    )
    deaths = stays.head(1).select("hospital_id", "stay_id", outcome=pl.lit("death"), hours=20.0)
    labels = Labels.from_frames(Target(horizon_hours=6), stays, deaths, pl.DataFrame(EPISODES.empty_table()))

    def build_scores(*rows):
        scores = pl.DataFrame(rows, {"stay": pl.UInt32, "hours": pl.Float64, "risk": pl.Float64}, orient="row")
        return scores.with_columns(patient="stay", period=(pl.col("hours") / 6).ceil(), alert=False)

    # Stay 0: hour 12 is outside the horizon, and hour 15 within it. Stay 1: the scores are over a horizon apart.
    ours, theirs = (
        build_scores((0, 12, 0.1), (1, 1, 0.2), (1, 19, 0.3)),
        build_scores((0, 15, 0.7), (1, 9, 0.8), (2, 19, 0.9)),
    )
    columns = ("stay", "hours", "period", "risk", "comparator_risk", "comparator_lag_hours", "label")
    assert build_pairs(ours, theirs, labels).select(columns).rows() == [(0, 15, 3, 0.1, 0.7, -3, True)]
    assert compare_pairs(build_pairs(ours, theirs.clear(), labels))["auroc_difference"].value is None


def test_the_differences_in_area_match_scikit_learn_pooled_and_by_period():
    pairs = simulate_pairs(0, 500, is_rounded=True)
    metrics = compare_scores(
        SinglePartition(pairs), build_series("ours", horizon_hours=None), build_series("theirs"), STUDY
    )
    values = {(metric.metric, metric.period): metric.value for metric in metrics}
    for period, rows in ((None, pairs), (3, pairs.filter(period=3))):
        for name, measure in (("auroc", roc_auc_score), ("auprc", average_precision_score)):
            ours, theirs = (measure(rows["label"], rows[column]) for column in ("risk", "comparator_risk"))
            actual = [values[key, period] for key in (f"paired_{name}", f"comparator_{name}", f"{name}_difference")]
            assert actual == pytest.approx([ours, theirs, ours - theirs])


@pytest.mark.parametrize("is_rounded", [False, True])
def test_with_one_score_per_patient_the_auroc_interval_matches_delong(is_rounded):
    pairs = simulate_pairs(1, 2000, max_scores=1, is_rounded=is_rounded)
    value, error = compute_delong(*(pairs[name].to_numpy() for name in ("label", "risk", "comparator_risk")))
    row = compare_pairs(pairs)["auroc_difference"]
    assert row.value == pytest.approx(value)
    # An SD of 255 draws has a relative standard error of 4.4%.
    assert (row.high - row.low) / 2 == pytest.approx(Z * error, rel=0.13)


def test_repeating_each_score_of_a_patient_does_not_narrow_the_interval():
    pairs = simulate_pairs(2, 500, max_scores=1)
    repeated = pl.concat(pairs.with_columns(pl.col("hours") + 6 * index) for index in range(5)).sort("stay", "hours")
    single, clustered = (compare_pairs(rows)["auroc_difference"] for rows in (pairs, repeated))
    assert (clustered.low, clustered.high) == pytest.approx((single.low, single.high))


def build_worked_pairs():
    """Ten stays scored at hours 3 and 6, of which 0 to 4 die. The model alerts twice in 0 to 2, and once in 3 and 9."""
    risk = np.array([[0.5, 0.5]] * 3 + [[0.1, 0.5]] + [[0.1, 0.1]] * 5 + [[0.5, 0.1]]).ravel()
    theirs = np.array(
        [[0.9, 0.9], [0.3, 0.9], [0.3, 0.3], [0, 0], [0, 0], [0.9, 0], [0.3, 0], [0.3, 0.3], [0, 0.3], [0, 0]]
    )
    stay, hours = np.repeat(np.arange(10), 2), np.tile([3.0, 6], 10)
    columns = {"stay": stay, "patient": stay, "hours": hours, "label": stay < 5, "risk": risk, "alert": risk >= 0.2}
    return pl.DataFrame(columns | {"comparator_risk": theirs.ravel()}).with_columns(
        comparator_alert=pl.col("comparator_risk") > 0.5,
        comparator_lag_hours=0.0,
        lead_hours=pl.when("label").then(7 - pl.col("hours")),
    )


def test_net_benefit_and_sensitivities_match_a_worked_example():
    # The model has 8 alerts, 7 true, and 5 alarms that detect 4 events. The comparator has, from 0.9, 4 alerts,
    # 3 true, and 3 alarms that detect 2; from 0.3, 11 alerts, 6 true, and 7 alarms that detect 3.
    expected = {
        "paired_net_benefit": (7 - 1 / 4) / 20,
        "comparator_net_benefit": (6 - 5 / 4) / 20,
        "net_benefit_difference": 2 / 20,
        "paired_sensitivity": 7 / 10,
        "comparator_sensitivity": (3 + 3 * 4 / 7) / 10,
        "paired_events_caught": 4 / 5,
        "comparator_events_caught": 2.5 / 5,
        "events_caught_difference": 1.5 / 5,
    }
    metrics = compare_pairs(build_worked_pairs())
    assert {name: metrics[name].value for name in expected} == pytest.approx(expected)
    assert [metrics[name].point for name in ("paired_sensitivity", "paired_events_caught")] == pytest.approx([0.4, 200])


@pytest.mark.parametrize("fields", [{"horizon_hours": 6}, {"is_probability": False}])
def test_a_comparator_that_is_no_probability_of_the_outcome_has_the_net_benefit_of_its_alerts(fields):
    metrics = compare_pairs(build_worked_pairs(), comparator=build_series("theirs", **fields))
    assert metrics["comparator_net_benefit"].value == pytest.approx((3 - 1 / 4) / 20)
    assert "net_benefit_difference" not in compare_pairs(
        build_worked_pairs(), None, build_series("x", has_alerts=False, **fields)
    )


@pytest.mark.parametrize("alerting_stays", [[], [0, 1]])
def test_sensitivities_have_no_interval_if_the_model_alerts_for_too_few_patients(alerting_stays):
    metrics = compare_pairs(build_worked_pairs().with_columns(alert=pl.col("stay").is_in(alerting_stays)))
    assert metrics["paired_events_caught"].value == len(alerting_stays) / 5
    assert (metrics["sensitivity_difference"].low, metrics["events_caught_difference"].low) == (None, None)


def test_a_score_does_not_differ_from_itself():
    metrics = compare_pairs(simulate_pairs(3, 400).with_columns(comparator_risk="risk"))
    for name in ("auroc", "auprc", "net_benefit", "sensitivity"):
        assert metrics[f"{name}_difference"].value == pytest.approx(0)
    assert metrics["auroc_difference"].low == metrics["auroc_difference"].high == 0


@pytest.mark.slow
def test_the_intervals_have_95_percent_coverage():
    coverage = measure_coverage(200, 600, 60_000)
    assert {name: fraction for name, fraction in coverage.items() if not 0.9 <= fraction <= 0.99} == {}


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ({"a": (0.1, 0.05, 0.15), "b": (0.04, 0.01, 0.07)}, ("b", "Better")),
        ({"a": (0.1, -0.05, 0.25), "b": (0.04, 0.01, 0.07)}, ("a", "Not shown to be better")),
        ({"a": (-0.1, -0.25, 0.05), "b": (-0.04, -0.07, -0.01), "c": (None, None, None)}, ("b", "Worse")),
        ({"a": (0.3, None, None)}, ("a", "Not compared")),
    ],
)
def test_a_model_is_better_only_if_it_beats_every_comparator(differences, expected):
    rows = [
        Metric("auroc_difference", value, 100, 20, low, high, name).to_row("prospective")
        for name, (value, low, high) in differences.items()
    ]
    metrics = pl.DataFrame(rows, pl.DataFrame(METRICS.empty_table()).schema)
    best = rank_comparisons(Results(metrics, Run("evaluate", counts={"comparators": dict.fromkeys(differences)})))[0]
    assert (best.comparator, best.label) == expected
