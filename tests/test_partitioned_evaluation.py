"""Evaluation over several partitions: exact merges, the error of binned ones, and the same metrics on each backend."""

import shutil

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from polars.testing import assert_frame_equal
from scipy import stats
from scipy.special import expit, logit
from sklearn import metrics

from bedwatch.backends.local import LocalBackend
from bedwatch.evaluation.calibration import compute_observed_over_expected, fit_calibration_line
from bedwatch.evaluation.paired import compare_scores
from bedwatch.evaluation.protocols import build_sample
from bedwatch.stages import Pipeline
from bedwatch.stages.partitions import BackendPartitions, BackendReader
from bedwatch.statistics.discrimination import measure_discrimination
from bedwatch.statistics.distribution import Distribution, run_mann_whitney
from bedwatch.statistics.metrics import Sample
from bedwatch.statistics.partitions import SinglePartition
from bedwatch.storage.runs import get_last_run
from bedwatch.storage.tables import TableStore
from bedwatch.training.rows import TableRows
from paired_cohorts import STUDY, build_series, simulate_pairs

METRIC_KEY = ["model", "protocol", "metric", "period", "stratum", "point"]
DEPENDS_ON_TIE_ORDER = "^(group|line_|hosmer_lemeshow|risk_intervals)"


def merge_samples(scores, partition_count, step=1):
    """Merge the samples of each partition, two at a time, in the order that `step` gives."""
    parts = [
        build_sample(scores.filter(pl.col("patient") % partition_count == index)) for index in range(partition_count)
    ]
    merged, *others = parts[::step]
    for part in others:
        merged = Sample.merge_parts([merged, part])
    return merged


@pytest.fixture
def force_bins(monkeypatch):
    monkeypatch.setattr("bedwatch.statistics.bins.MAX_EXACT_VALUES", 1000)


def test_a_small_merged_sample_matches_scikit_learn():
    scores = simulate_pairs(0, 3000)
    auroc, auprc, *_ = measure_discrimination(merge_samples(scores, 5), 0)
    assert auroc.value == pytest.approx(metrics.roc_auc_score(scores["label"], scores["risk"]), abs=1e-12)
    assert auprc.value == pytest.approx(metrics.average_precision_score(scores["label"], scores["risk"]), abs=1e-12)
    assert (auroc.n, auroc.cases) == (len(scores), scores.filter("label")["patient"].n_unique())


@pytest.mark.parametrize(
    "risk",
    [
        pl.col("risk"),
        pl.col("risk").clip(0.05),
        1 - (1 - pl.col("risk")) / 1e6,
        pl.col("risk") + 1000,
        pl.col("risk") - 0.1,
    ],
    ids=["probabilities", "a large tie", "near 1", "points in a narrow range", "signed points"],
)
def test_a_binned_sample_is_within_its_error_bound_in_any_order_of_merging(force_bins, risk):
    scores = simulate_pairs(1, 20_000).with_columns(risk=risk)
    sample, reverse = merge_samples(scores, 3), merge_samples(scores, 3, -1)
    assert np.array_equal(sample.count, reverse.count)
    assert sample.risk == pytest.approx(reverse.risk, rel=1e-12)
    assert 2048 <= len(np.unique(sample.risk)) <= 4097
    assert sample.patient.max() < 256

    cases, controls = (
        np.bincount(np.unique(sample.risk, return_inverse=True)[1], sample.count * mask)
        for mask in (sample.outcome, ~sample.outcome)
    )
    bound = cases @ controls / cases.sum() / controls.sum() / 2
    auroc, auprc, *_ = measure_discrimination(sample, 0)
    assert auroc.value == pytest.approx(metrics.roc_auc_score(scores["label"], scores["risk"]), abs=min(bound, 1e-4))
    assert auprc.value == pytest.approx(metrics.average_precision_score(scores["label"], scores["risk"]), abs=1e-3)
    assert (auroc.n, auroc.cases) == (len(scores), scores.filter("label")["patient"].n_unique())


def test_a_binned_sample_retains_its_calibration_and_whole_points(force_bins):
    scores = simulate_pairs(2, 20_000, is_rounded=True)
    fit = sm.Logit(scores["label"].to_numpy(), sm.add_constant(logit(scores["risk"].to_numpy()))).fit(disp=0)
    sample = merge_samples(scores, 3)
    assert [row.value for row in fit_calibration_line(sample)] == pytest.approx(fit.params, abs=1e-4)
    assert compute_observed_over_expected(sample).value == pytest.approx(scores["label"].sum() / scores["risk"].sum())
    points = scores.with_columns(risk="comparator_risk", alert="comparator_alert")
    auroc = next(measure_discrimination(merge_samples(points, 3), 0))
    assert auroc.value == pytest.approx(metrics.roc_auc_score(points["label"], points["risk"]), abs=1e-12)


@pytest.mark.slow
def test_the_intervals_of_binned_samples_have_95_percent_coverage(force_bins):
    def measure_sample(seed, patient_count):
        sample = merge_samples(simulate_pairs(seed, patient_count), 2)
        auroc, auprc, *_ = measure_discrimination(sample, 0)
        return auroc, auprc, *fit_calibration_line(sample), compute_observed_over_expected(sample)

    truth, trials = measure_sample(10**6, 500_000), [measure_sample(seed, 2000) for seed in range(300)]
    coverage = np.mean(
        [[row.low <= true.value <= row.high for row, true in zip(trial, truth, strict=True)] for trial in trials],
        axis=0,
    )
    assert coverage == pytest.approx([0.95] * 5, abs=0.035)


def test_a_merged_distribution_matches_numpy_exactly_or_within_a_bin(monkeypatch):
    values, fractions = expit(np.random.default_rng(0).normal(size=20_000) * 3), [0, 0.013, 0.5, 0.99, 1]
    parts = [Distribution.from_values(part) for part in np.array_split(np.append(values, np.nan), 3)]
    assert Distribution.merge_parts(parts).compute_quantiles(fractions) == pytest.approx(
        np.quantile(values, fractions), rel=1e-12
    )
    monkeypatch.setattr("bedwatch.statistics.bins.MAX_EXACT_VALUES", 8000)
    binned = Distribution.merge_parts(parts)
    assert len(binned.values) <= 8000
    assert binned.compute_quantiles(fractions) == pytest.approx(np.quantile(values, fractions), rel=2**-8)
    assert (binned.size, binned.total) == pytest.approx((len(values), values.sum()))


@pytest.mark.parametrize(("size", "decimals"), [(4, 9), (4, 0), (200, 9), (200, 0)])
def test_the_mann_whitney_test_matches_scipy(size, decimals):
    rng = np.random.default_rng(size)
    first, second = (rng.normal(mean, size=count).round(decimals) for mean, count in ((0, size), (0.2, 300)))
    actual = run_mann_whitney(*map(Distribution.from_values, (first, second)))
    assert actual == pytest.approx(stats.mannwhitneyu(first, second).pvalue)


def test_the_paired_metrics_of_several_partitions_are_those_of_one(tmp_path):
    pairs, backend = (
        simulate_pairs(3, 600).with_columns(test_fold=pl.col("patient") % 5),
        LocalBackend(TableStore(tmp_path)),
    )
    partitions = BackendPartitions.from_kernel(
        backend,
        backend.create_dataset(pa.table({"index": range(4)})),  # the last partition is empty
        lambda batches: (pairs.filter(pl.col("patient") % 3 == rows["index"][0].as_py()) for rows in batches),
    )
    sides = build_series("ours", horizon_hours=None), build_series("theirs")
    actual, expected = (
        pl.DataFrame([row.to_row("") for row in compare_scores(rows, *sides, STUDY)], infer_schema_length=None)
        for rows in (partitions, SinglePartition(pairs))
    )
    assert "events_caught_difference" in actual["metric"]
    assert_frame_equal(actual, expected, rel_tol=1e-9)


def evaluate_copy(pipeline, directory, model, spark=None):
    """Return the metrics and the run's counts of `model`, evaluated in a copy of the pipeline's output directory."""
    shutil.copytree(pipeline.store.output_directory, directory)
    store = TableStore(directory, spark=spark)
    Pipeline(pipeline.study, store, models=[model]).evaluate()
    store = TableStore(directory)
    rows = pl.DataFrame(store.read_table("metrics")).filter(model=model)
    return rows.sort(METRIC_KEY), get_last_run(store, "evaluate", model).counts


@pytest.fixture
def skip_report(monkeypatch):
    monkeypatch.setattr("bedwatch.stages.evaluate.write_report", lambda *_: None)


@pytest.mark.parametrize(("cohort", "model"), [("picu", "cim"), ("ward", "ward_ann")])
def test_several_partitions_give_the_estimates_of_one(cohort, model, request, tmp_path, monkeypatch, skip_report):
    pipeline = request.getfixturevalue(cohort)
    expected, expected_counts = evaluate_copy(pipeline, tmp_path / "one", model)
    monkeypatch.setattr("bedwatch.evaluation.reading.MAX_LOCAL_STAYS", pipeline.store.count_rows("stays") - 1)
    actual, counts = evaluate_copy(pipeline, tmp_path / "three", model)
    assert not actual.select("low").equals(expected.select("low"))  # the patients have other bootstrap weights
    is_exact = ~pl.col("metric").str.contains(DEPENDS_ON_TIE_ORDER) & (pl.col("protocol") != "provisional")
    assert_frame_equal(*(rows.filter(is_exact).drop("low", "high") for rows in (actual, expected)), rel_tol=1e-7)
    assert_frame_equal(actual.select(METRIC_KEY), expected.select(METRIC_KEY))
    widths = (actual["high"] - actual["low"]) / (expected["high"] - expected["low"])
    assert widths.filter(widths.is_finite()).quantile([0.01, 0.99]) == pytest.approx([1, 1], abs=0.3)
    for key in ("stays", "cases", "examples", "exclusions"):
        assert counts[key] == expected_counts[key]


def test_a_partition_without_intensive_care_excludes_its_stays_from_the_published_cohort(
    picu, tmp_path, monkeypatch, skip_report
):
    """Only one stay has care settings, so two of the three partitions have none."""
    scores = pl.DataFrame(picu.store.read_table("scores")).filter(model="cim", split="test")
    stay_id = scores.filter("in_cohort")["stay_id"].min()
    pipeline = Pipeline(picu.study, shutil.copytree(picu.store.output_directory, tmp_path / "out"), models=["cim"])
    read_partitions = BackendReader.partition_by_patient

    def clear_care_settings(rows):
        is_retained = pl.col("stay_id") == stay_id
        return rows.with_columns(pl.col("icu_hours") * is_retained, had_nicu=False)

    def partition_by_patient(reader, scans, _, build):
        def build_partition(tables, index):
            return build(tables | {"period_features": clear_care_settings(tables["period_features"])}, index)

        return read_partitions(reader, scans, 3, build_partition)

    monkeypatch.setattr(BackendReader, "partition_by_patient", partition_by_patient)
    pipeline.evaluate()
    rows = pl.DataFrame(pipeline.store.read_table("metrics")).filter(model="cim", stratum="No intensive care")
    assert rows.filter(metric="cohort_unchecked")["value"].item() == 0
    assert rows.filter(metric="cohort_excluded").select(pl.col("n") - pl.col("value")).item() == 1


@pytest.mark.slow
def test_spark_gives_the_metrics_of_the_local_backend(picu, spark, tmp_path, monkeypatch, skip_report):
    monkeypatch.setattr("bedwatch.evaluation.reading.MAX_LOCAL_STAYS", picu.store.count_rows("stays") - 1)
    pipeline = Pipeline(picu.study.model_copy(update={"protocols": ["prospective"]}), picu.store)
    (expected, _), (actual, _) = (
        evaluate_copy(pipeline, tmp_path / name, "cim", session)
        for name, session in (("local", None), ("spark", spark))
    )
    assert_frame_equal(actual, expected, rel_tol=1e-7)


def test_training_loads_the_labels_of_only_the_sampled_stays(picu):
    settings = picu.study.models["cim"].model_copy(update={"most_moments": 5000})
    study = picu.study.model_copy(update={"models": picu.study.models | {"cim": settings}})
    rows, all_rows = (TableRows.from_store(picu.store, "cim", side) for side in (study, picu.study))
    assert len(rows.label_tables[0]) < len(all_rows.label_tables[0]) / 5
    columns = ["stay_id", "hours", "label", "lead_hours", "is_typical"]
    actual, expected = (pl.DataFrame(side.sample_stays(5000).read().select(columns)) for side in (rows, all_rows))
    assert actual["label"].any()
    assert_frame_equal(actual, expected)
