"""`train --final`: a refit on all patients, whose metrics remain those of the evaluated fit."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_auc_score

import bedwatch
from commands import run_command
from sites import Site, get_training_patients, register_probes  # noqa: F401

PATIENTS = range(1000, 1100)


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory, register_probes):  # noqa: F811
    (site := Site(tmp_path_factory.mktemp("evaluated")).write_extracts(PATIENTS)).run_stage("run")
    return site


@pytest.fixture(scope="module")
def final(tmp_path_factory, evaluated):
    site = evaluated.copy_to(tmp_path_factory.mktemp("final") / "site")
    return site, site.run_stage("train", "--final") + site.run_stage("run")


def test_a_final_fit_has_no_test_patients_and_keeps_the_earlier_fits_metrics(evaluated, final):
    (site, summary), earlier = final, evaluated.load_model()
    stored = site.load_model()
    assert len(get_training_patients(earlier)) < len(get_training_patients(stored)) == 100
    assert site.read_scores().select("model_version", "split").unique().rows() == [(stored.version, "train")]
    assert site.read_scores("held_out_scores").equals(evaluated.read_scores().filter(split="test"))
    metrics, earlier_metrics = (
        pl.DataFrame(each.store.read_table("metrics")).filter(~pl.col("metric").str.contains("^(drift|missing)_"))
        for each in (site, evaluated)
    )
    assert_frame_equal(metrics, earlier_metrics)

    assert f"the final fit of {earlier.version}" in summary
    assert f"probe, by its earlier fit {earlier.version}, on " in summary
    assert "other settings" not in summary
    report, auroc = site.read_report(), evaluated.read_metric("auroc")["value"]
    assert f"version {stored.version} is a final fit on all patients, and has no test patients" in report
    assert f"All other figures in this report come from the earlier fit {earlier.version}" in report
    assert "On a random 40% of the patients" in report
    rows = [(row["version"], row["last_auroc"], row["origin"]) for row in bedwatch.list_model_versions(site.store)]
    assert rows == [(earlier.version, auroc, None), (stored.version, None, f"final fit of {earlier.version}")]
    error = run_command("models", "compare", "probe", earlier.version, "--out", site.out, exit_code=1)
    assert f"no test patients; compare its earlier fit, {earlier.version}" in error


def test_new_patients_a_second_final_fit_and_a_rollback(evaluated, final, tmp_path):
    site, earlier = final[0].copy_to(tmp_path / "site").write_extracts(range(1000, 1130)), evaluated.load_model()
    assert "for 30 new or changed stays" in site.run_stage("run").split("\nscore")[1]
    assert site.read_scores().select("model_version", "split").unique().rows() == [
        (final[0].load_model().version, "train")
    ]
    held_out = site.read_scores("held_out_scores")
    assert len(held_out) > len(final[0].read_scores("held_out_scores"))
    rows = held_out.filter("in_cohort")
    assert site.read_metric("auroc")["value"] == pytest.approx(roc_auc_score(rows["died"], rows["risk"]))

    bedwatch.train_models(site.load_study(), site.store, final=True)
    assert site.load_model().fit.counts.items() >= {"stays": 130, "evaluated_version": earlier.version}.items()
    for _ in range(2):
        bedwatch.rollback_model(site.store, "probe")
    site.run_stage("score")
    assert site.read_scores().filter(split="test").equals(held_out)
    assert site.read_scores("held_out_scores").is_empty()


def test_another_directory_recognises_all_patients_of_a_final_fit(final, tmp_path):
    site = Site(tmp_path).write_extracts(range(1050, 1150))
    summary = site.run_stage("run", "--models-from", final[0].out)
    assert set(site.read_scores().filter(split="test")["patient_id"]) == {f"p{n}" for n in range(1100, 1150)}
    assert "probe on 50 test stays" in summary
    assert "split.folds" not in summary
    assert "earlier fit" not in site.read_report()


@pytest.mark.slow
def test_a_final_fit_after_a_split_by_hospital_is_evaluated_at_that_hospital(evaluated, tmp_path):
    site, setting = evaluated.copy_to(tmp_path / "site"), "split.test_hospitals=[2]"
    site.run_stage("run", "--retrain", setting)
    expected_auroc = site.read_metric("auroc")
    site.run_stage("train", "--final", setting)
    site.run_stage("run", setting)
    assert set(site.read_scores()["split"]) == {"train"}
    assert set(site.read_scores("held_out_scores")["hospital_id"]) == {"2"}
    assert site.read_metric("auroc") == expected_auroc


def test_a_final_fit_requires_an_evaluation_with_the_same_settings(evaluated, tmp_path):
    site = evaluated.copy_to(tmp_path / "site")
    for setting, message in {
        "alerts.sensitivity=0.5": "was evaluated with other settings of alerts",
        "periods.variables=[heart_rate, respiratory_rate]": "was evaluated with other settings of period_features",
        "models={rigid_probe: {}}": "has no 'rigid_probe'; run `bedwatch run` first",
    }.items():
        assert message in site.run_stage("train", "--final", setting, exit_code=1)
    assert site.load_model().version == evaluated.load_model().version
    site.run_stage("train", "seed=1")
    assert "is not one; run `bedwatch run` first" in site.run_stage("train", "--final", "seed=1", exit_code=1)
    assert "are for `train`" in site.run_stage("run", "--final", exit_code=2)
