"""Evaluation by cross-validation over all patients."""

import hashlib
import shutil

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from scipy.special import expit, logit
from sklearn.metrics import average_precision_score, roc_auc_score

import bedwatch
from bedwatch.errors import BedwatchError
from bedwatch.evaluation.calibration import fit_calibration_line
from bedwatch.evaluation.decisions import IN_USE
from bedwatch.evaluation.reading import build_score_scan
from bedwatch.registry.model_files import load_held_out_models
from bedwatch.simulation.ward import simulate_ward
from bedwatch.statistics.discrimination import measure_discrimination
from bedwatch.statistics.metrics import Sample
from bedwatch.study.loading import load_study
from bedwatch.study.settings import Split
from bedwatch.study.splits import assign_folds, assign_test_folds, is_test
from commands import list_files_with, run_command
from deliveries import assert_same_tables
from sites import Site, get_training_patients, register_probes  # noqa: F401

SETTINGS = ("split.folds=3", "models={comparator_probe: {}}")
PATIENTS = range(1000, 1120)


def compute_fold(patient_id):
    return int(int.from_bytes(hashlib.sha256(f"test fold:0:{patient_id}".encode()).digest()[:4]) / 2**32 * 3)


def compute_within_fold_auroc(label, risk, fold):
    folds = [fold == index for index in np.unique(fold) if len(set(label[fold == index])) == 2]
    pair_counts = [label[rows].sum() * (~label[rows]).sum() for rows in folds]
    return np.average([roc_auc_score(label[rows], risk[rows]) for rows in folds], weights=pair_counts)


def compute_expected_auroc(scores):
    fold = np.array([compute_fold(patient) for patient in scores["patient_id"]])
    return compute_within_fold_auroc(scores["died"].to_numpy(), scores["risk"].to_numpy(), fold)


@pytest.fixture(scope="module")
def validated(tmp_path_factory, register_probes):  # noqa: F811
    site = Site(tmp_path_factory.mktemp("validated")).write_extracts(PATIENTS)
    return site, site.run_stage("run", *SETTINGS)


def test_folds_are_stable_disjoint_and_independent_of_inner_folds():
    ids, split = pa.chunked_array([[f"p{number}" for number in range(600)]]), Split(folds=3)
    folds = assign_test_folds(ids, split)
    assert folds.tolist() == [compute_fold(patient) for patient in ids.to_pylist()]
    assert not is_test(ids, split).any()
    assert (is_test(ids, Split(folds=3, test_fold=2)) == (folds == 1)).all()
    assert set(assign_folds(ids, split, 3)[folds != 0]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("split.folds=1", "greater than or equal to 2"),
        ("split={folds: 5, test_share: 0.2}", "choose one of folds and test_share"),
        ("split={folds: 3, test_fold: 4}", "`folds` must be at least that"),
        ("split.test_fold=1", "`folds` must be at least that"),
    ],
)
def test_invalid_fold_settings_are_rejected(setting, message):
    with pytest.raises(BedwatchError, match=message):
        load_study("ward", [setting])


def test_the_auroc_is_not_biased_by_the_folds_intercepts():
    rng = np.random.default_rng(0)
    label, fold, signal = rng.random(300) < 0.08, rng.integers(5, size=300), rng.normal(size=300)
    label[fold == 4] = False
    prevalence = np.array([label[fold != index].mean() for index in fold])
    assert roc_auc_score(label, prevalence) < 0.4
    auroc = next(measure_discrimination(Sample.from_scores(prevalence, label, np.arange(300), fold=fold), 0))
    assert auroc.value == 0.5

    risk = expit(logit(prevalence) + signal + label)
    auroc, auprc, *_ = measure_discrimination(Sample.from_scores(risk, label, np.arange(300), fold=fold), 0)
    assert auroc.value == pytest.approx(compute_within_fold_auroc(label, risk, fold))
    assert auroc.low < auroc.value < auroc.high
    assert auprc.value == pytest.approx(average_precision_score(label, risk))


def test_the_calibration_slope_is_not_biased_by_the_folds_intercepts():
    # In each fold, 1 of 5 low scores and 4 of 5 high scores are cases, so calibrated log odds differ by 2 log 4.
    label, is_high = np.tile(np.isin(np.arange(10), [0, 5, 6, 7, 8]), 2), np.tile(np.arange(10) >= 5, 2)
    fold, patient = np.repeat([0, 1], 10), np.arange(20)
    risk = expit(np.log(4) * is_high - 2 * fold)
    assert list(fit_calibration_line(Sample.from_scores(risk, label, patient, fold=fold)))[-1].value == pytest.approx(
        2, 1e-3
    )
    constant = Sample.from_scores(0.1 + 0.2 * fold, label, patient, fold=fold)
    assert [metric.value for metric in fit_calibration_line(constant)] == [None, None]


def test_each_patient_is_scored_by_the_refit_without_their_fold(validated):
    site, _ = validated
    stored, scores, everyone = site.load_model(), site.read_scores("held_out_scores"), {f"p{n}" for n in PATIENTS}
    assert get_training_patients(stored) == everyone
    assert set(site.read_scores()["split"]) == {"train"}
    assert scores.select("stay_id", "hours").equals(site.read_scores().select("stay_id", "hours"))
    refits = load_held_out_models(site.out, stored)
    assert len({refit.fit.alert_threshold for refit in (stored, *refits)}) == 4
    for index, refit in enumerate(refits):
        rows, fold = scores.filter(model_version=refit.version), {p for p in everyone if compute_fold(p) == index}
        assert set(rows["patient_id"]) == fold
        assert get_training_patients(refit) == everyone - fold
        assert (rows["alert"] == (rows["risk"] >= refit.fit.alert_threshold)).all()


def test_the_metrics_summary_and_report_use_out_of_fold_scores(validated):
    site, summary = validated
    scores = site.read_scores("held_out_scores").filter("in_cohort")
    expected_auroc, died, alert = compute_expected_auroc(scores), scores["died"].to_numpy(), scores["alert"].to_numpy()
    assert 0.6 < expected_auroc < 0.9
    for metric, stratum in (
        ("auroc", None),
        ("paired_auroc", "comparator_probe"),
        ("comparator_auroc", "comparator_probe"),
    ):
        assert site.read_metric(metric, stratum)["value"] == pytest.approx(expected_auroc)
    assert site.read_metric("brier")["value"] == pytest.approx(((scores["risk"] - died) ** 2).mean())
    odds = (threshold := site.load_model().fit.alert_threshold) / (1 - threshold)
    expected_benefit = ((alert & died).sum() - odds * (alert & ~died).sum()) / len(died)
    assert site.read_metric("net_benefit", IN_USE)["value"] == pytest.approx(expected_benefit)
    assert site.read_metric("auroc", "cut at random", protocol="provisional")["value"] < 0.9

    assert "probe on 120 stays in 3-fold cross-validation" in summary
    assert f"AUROC over all periods {expected_auroc:.3f}" in summary
    assert "split.folds" not in summary
    assert "probe, comparator_probe: evaluated on all patients by 3-fold cross-validation" in site.read_report()
    assert f"Out of fold: AUROC {expected_auroc:.3f}" in site.read_report()


def test_a_delivery_adds_out_of_fold_scores_and_forget_erases_them(validated, tmp_path):
    site = validated[0].copy_to(tmp_path / "site").write_extracts([*PATIENTS, 1987])
    assert "for 1 new or changed stays" in site.run_stage("run", *SETTINGS, "--model", "probe").split("\nscore")[1]
    refit = load_held_out_models(site.out, site.load_model())[compute_fold("p1987")]
    scores = site.read_scores("held_out_scores")
    assert set(scores.filter(patient_id="p1987")["model_version"]) == {refit.version}
    assert scores.filter(pl.col("patient_id") != "p1987").equals(validated[0].read_scores("held_out_scores"))
    run_command("forget", "p1987", "--out", site.out, "--yes")
    assert not list_files_with(site.out, "p1987")


def test_a_small_test_set_gets_a_recommendation_and_versions_compare_on_shared_patients(validated, tmp_path):
    site, validated_version = validated[0].copy_to(tmp_path / "site"), validated[0].load_model().version
    summary = site.run_stage("run", "--retrain", "--model", "probe")
    assert summary.count("use `run --retrain --set split.folds=5`") == 1
    assert site.read_scores("held_out_scores").is_empty()

    rows = {row[""]: row for row in bedwatch.compare_model_versions(site.store, "probe", validated_version)}
    shared = validated[0].read_scores("held_out_scores").filter("in_cohort")
    shared = shared.join(site.read_scores().filter(split="test"), on="stay_id", how="semi")
    assert rows["auroc"][validated_version].startswith(f"{compute_expected_auroc(shared):.3f}")
    origins = {row["version"]: row["origin"] for row in bedwatch.list_model_versions(site.store)}
    assert (origins[validated_version], origins[site.load_model().version]) == ("cross-validated in 3 folds", None)


def test_recalibration_is_fitted_inside_each_fold(validated, tmp_path):
    site = Site(tmp_path).write_extracts(range(1500, 1580))
    summary = site.run_stage("recalibrate", "--models-from", validated[0].out, "split.folds=3")
    assert "probe on 80 stays in 3-fold cross-validation" in summary
    scores, line = site.read_scores("held_out_scores"), validated[0].load_model().fit.parts.arrays["line"]
    scores = scores.join(pl.DataFrame(site.store.read_table("period_features")), on=["stay_id", "hours"])
    for refit in load_held_out_models(site.out, site.load_model()):
        rows, (intercept, slope) = scores.filter(model_version=refit.version), refit.fit.recalibration
        assert refit.fit.counts["stays"] == 80 - rows["stay_id"].n_unique()
        expected_risks = expit(intercept + slope * (line[0] + line[1] * rows["heart_rate_last"].to_numpy()))
        assert rows["risk"].to_numpy() == pytest.approx(expected_risks, rel=1e-5)
    assert "is recalibrated, which --final would discard" in site.run_stage("train", "--final", exit_code=1)


def test_folds_with_too_few_cases_are_named(tmp_path):
    cases = [n for n in range(200) if np.random.default_rng(n).random() < 0.25]
    controls = [n for n in range(30) if n not in cases]
    cases_by_fold = [[n for n in cases if compute_fold(f"p{n}") == fold][:3] for fold in range(2)]
    site = Site(tmp_path).write_extracts([*controls, *cases_by_fold[0], *cases_by_fold[1][:2]])
    error = site.run_stage("run", "split.folds=3", exit_code=1)
    assert "in the refit of probe without fold 1 of split.folds=3: too few patients to fit: 2 training" in error
    assert not (site.out / "models").exists()
    site.write_extracts([*controls, *cases_by_fold[0], *cases_by_fold[1]])
    assert "1 of 3 folds have no score before an outcome" in site.run_stage("run", "split.folds=3")


def test_a_comparator_is_read_once_for_all_models(validated, tmp_path, monkeypatch):
    site, scans = validated[0].copy_to(tmp_path / "site"), []
    monkeypatch.setattr(
        "bedwatch.evaluation.evaluate.build_score_scan", lambda *args: scans.append(args) or build_score_scan(*args)
    )
    site.run_stage("run", *SETTINGS, "models={rigid_probe: {}}")
    assert scans == [(table, ["comparator_probe", "probe", "rigid_probe"]) for table in ("scores", "held_out_scores")]
    assert site.read_metric("auroc", model="comparator_probe") == validated[0].read_metric(
        "auroc", model="comparator_probe"
    )


@pytest.mark.slow
def test_spark_gives_the_local_backends_tables(spark, tmp_path):
    simulate_ward(tmp_path / "data", 200, seed=1, event_factor=100)
    study = load_study("ward", ["models.ward_ann=null", "split={folds: 3, leave_one_hospital_out: true}"])
    local_store, spark_store = (bedwatch.TableStore(tmp_path / name) for name in ("local", "spark"))
    bedwatch.build_features(study, local_store, data=tmp_path / "data")
    bedwatch.train_models(study, local_store)
    shutil.copytree(tmp_path / "local", tmp_path / "spark")
    for store, session in ((local_store, None), (spark_store, spark)):
        bedwatch.score_patients(study, store, spark=session)
        bedwatch.evaluate_models(study, store, spark=session)
    assert spark_store.count_rows("held_out_scores") == spark_store.count_rows("vital_sets")
    assert_same_tables(spark_store, local_store)
