import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import special, stats
from sklearn import metrics

from bedwatch.evaluation.calibration import fit_calibration_line, measure_calibration
from bedwatch.evaluation.trajectories import compute_trajectories, measure_volatility
from bedwatch.models.crib2 import compute_crib2_risk
from bedwatch.statistics.discrimination import measure_discrimination
from bedwatch.statistics.metrics import Sample
from bedwatch.statistics.partitions import SinglePartition


def index_metrics(results):
    return {(result.metric, result.stratum) if result.stratum else result.metric: result for result in results}


def simulate_scores(seed, row_count=3000, decimals=12):
    rng = np.random.default_rng(seed)
    risk = np.clip(rng.beta(1, 6, row_count).round(decimals), 0.001, 0.999)
    return risk, rng.random(row_count) < risk**1.2, rng.integers(0, row_count // 3, row_count)


@pytest.mark.parametrize("decimals", [1, 2, 12])
def test_discrimination_metrics_match_scikit_learn_with_and_without_ties(decimals):
    risk, outcome, patient = simulate_scores(decimals, decimals=decimals)
    results = index_metrics(measure_discrimination(Sample.from_scores(risk, outcome, patient), 0))
    assert results["auroc"].value == pytest.approx(metrics.roc_auc_score(outcome, risk))
    assert results["auprc"].value == pytest.approx(metrics.average_precision_score(outcome, risk))
    _, sensitivities, thresholds = metrics.roc_curve(outcome, risk, drop_intermediate=False)
    alert = risk >= thresholds[np.argmax(sensitivities >= 0.85)]
    assert {
        name: results[name, "sensitivity 0.85"].value for name in ("specificity", "precision", "f1", "mcc", "npv")
    } == pytest.approx(
        {
            "specificity": metrics.recall_score(~outcome, ~alert),
            "precision": metrics.precision_score(outcome, alert),
            "f1": metrics.f1_score(outcome, alert),
            "mcc": metrics.matthews_corrcoef(outcome, alert),
            "npv": metrics.precision_score(~outcome, ~alert),
        }
    )


def test_repeating_each_patients_score_does_not_narrow_the_interval():
    risk, outcome, _ = simulate_scores(0, 500)
    patient = np.arange(500)
    once, repeated = (
        index_metrics(
            measure_discrimination(Sample.from_scores(*(np.tile(a, n) for a in (risk, outcome, patient))), 0)
        )["auroc"]
        for n in (1, 20)
    )
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high))
    assert once.low < once.value < once.high


def test_calibration_metrics_match_statsmodels_and_direct_sums():
    risk, outcome, patient = simulate_scores(1)
    results = index_metrics(measure_calibration(Sample.from_scores(risk, outcome, patient)))
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": patient, "use_correction": False}}
    fit = sm.Logit(outcome, sm.add_constant(special.logit(risk))).fit(disp=0, **clustered)
    slope = results["calibration_slope"]
    assert [slope.value, slope.low, slope.high] == pytest.approx([fit.params[1], *fit.conf_int()[1]], abs=1e-4)

    observed, expected = (values[np.argsort(risk, kind="stable")].reshape(10, 300).sum(1) for values in (outcome, risk))
    regression = sm.OLS(observed / 300, sm.add_constant(expected / 300)).fit()
    assert [results[f"line_{name}"].value for name in ("intercept", "slope", "r2")] == pytest.approx(
        [*regression.params, regression.rsquared]
    )
    chi2 = ((observed - expected) ** 2 / expected + (observed - expected) ** 2 / (300 - expected)).sum()
    assert results["hosmer_lemeshow_chi2"].value == pytest.approx(chi2)
    assert results["hosmer_lemeshow_p"].value == pytest.approx(stats.chi2.sf(chi2, 10))
    lower_tail = stats.binomtest(int(observed[9]), 300, expected[9] / 300, alternative="less").pvalue
    assert results["group_p", "group 10"].value == pytest.approx(2 * lower_tail)


def test_a_single_class_gives_null_metrics():
    sample = Sample.from_scores(np.array([0.1, 0.2]), np.array([False, False]), np.array([1, 2]))
    results = index_metrics([*measure_discrimination(sample, 0), *measure_calibration(sample)])
    assert [results[name].value for name in ("auroc", "calibration_slope", "hosmer_lemeshow_p")] == [None] * 3


SCORES = pl.DataFrame(
    {
        "stay": [1, 1, 1, 1, 2, 2, 3, 3, 3],
        "period": [1, 2, 3, 4, 1, 2, 1, 2, 3],
        "died": [True] * 6 + [False] * 3,
        "risk": [0.1, 0.2, 0.5, 0.4, 0.6, 0.7, 0.05, 0.06, 0.02],
    }
)


def test_volatility_matches_a_worked_example():
    by_change, by_stay = (
        index_metrics(measure_volatility(SinglePartition(SCORES), each_change)) for each_change in (True, False)
    )
    assert by_change["mean_rise", "deaths"].value == pytest.approx((0.1 + 0.3 + 0.1) / 3)
    assert by_stay["mean_rise", "deaths"].value == pytest.approx((0.2 + 0.1) / 2)
    assert by_stay["largest_rise", "deaths"].value == pytest.approx((0.3 + 0.1) / 2)
    assert by_stay["largest_fall", "survivors"].value == pytest.approx(0.04)
    assert by_stay["largest_rise_p"].value == pytest.approx(2 / 3)  # one of three ranks, on either side


def test_trajectories_match_a_worked_example():
    results = {
        (result.stratum, result.period): result.value for result in compute_trajectories(SinglePartition(SCORES), 30)
    }
    assert (results["high-risk deaths", 2], results["low-risk deaths", 3]) == (0.7, 0.5)


@pytest.mark.parametrize("max_points", range(12, 28))
def test_many_discrete_scores_recover_the_calibration_coefficients(max_points):
    """The range of these log odds is an integer multiple of the bin width used to pool them."""
    rng = np.random.default_rng(max_points)
    risk = compute_crib2_risk(rng.integers(0, max_points + 1, 120_000))
    sample = Sample.from_scores(risk, rng.random(len(risk)) < risk, np.arange(len(risk)))
    assert [result.value for result in fit_calibration_line(sample)] == pytest.approx([0, 1], abs=0.06)
