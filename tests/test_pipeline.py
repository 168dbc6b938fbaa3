"""End-to-end tests of the stages."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from deltalake import DeltaTable
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_auc_score

from bedwatch.errors import BedwatchError
from bedwatch.registry.model_files import load_model
from bedwatch.simulation.picu import simulate_picu
from bedwatch.stages import Pipeline
from bedwatch.study.loading import load_study
from extracts import SMALL_PICU, Ingested

KEY = ["hospital_id", "stay_id", "hours"]


def read_sorted(pipeline, name):
    rows = pl.DataFrame(pipeline.store.read_table(name))
    rows = rows.filter(model="cim") if "model" in rows.columns else rows
    return rows.sort([key for key in KEY if key in rows.columns] or rows.columns)


def copy_pipeline(picu, tmp_path, *overrides, **options):
    shutil.copytree(picu.store.output_directory, tmp_path / "copy")
    return Pipeline(load_study("picu", [*SMALL_PICU, *overrides]), tmp_path / "copy", models=["cim"], **options)


def test_every_period_score_equals_the_direct_model_score(picu):
    scores, features = read_sorted(picu, "scores"), read_sorted(picu, "period_features")
    stored = load_model(picu.store.output_directory, "cim")
    assert_frame_equal(scores.select(KEY), features.select(KEY))
    assert scores["risk"].to_numpy() == pytest.approx(stored.build_model().predict_risk(features.to_arrow()), rel=1e-10)
    assert (scores["alert"] == (scores["risk"] >= stored.fit.alert_threshold)).all()
    assert (scores["period"] == features["period"]).all()
    assert scores["period"].max() > 30
    assert (
        (scores["scored_for"] - features["started_at"]).dt.total_seconds() == (scores["hours"] * 3600).round()
    ).all()
    assert scores["model_version"].unique().to_list() == [stored.version]
    assert scores.group_by("patient_id").agg(pl.col("split").n_unique())["split"].max() == 1


def test_scores_read_back_through_spark_sql_and_deltalake(picu, spark):
    path = picu.store.output_directory / "tables" / "scores"
    by_spark = pl.DataFrame(spark.sql(f"SELECT * FROM delta.`{path}`").toArrow()).sort("model", *KEY)
    assert_frame_equal(by_spark, pl.DataFrame(DeltaTable(path).to_pyarrow_dataset().to_table()).sort("model", *KEY))


def test_every_table_has_a_format_version_and_reader_version_1(picu):
    assert picu.store.list_tables() == [
        "episodes",
        "issued_scores",
        "locations",
        "metrics",
        "outcomes",
        "period_features",
        "reasons",
        "records",
        "rejects",
        "runs",
        "scores",
        "stays",
    ]
    for name in picu.store.list_tables():
        delta_table = DeltaTable(picu.store.output_directory / "tables" / name)
        assert delta_table.metadata().configuration["bedwatch.formatVersion"] == "1"
        assert delta_table.protocol().min_reader_version == 1


def test_a_model_is_stored_with_provenance_and_without_pickles(picu):
    files = sorted(path for path in (picu.store.output_directory / "models").rglob("*") if path.is_file())
    assert {file.name for file in files} == {"current", "model.json", "arrays.safetensors", "reference.json"}
    metadata = json.loads(next(file for file in files if file.name == "model.json").read_text())
    assert metadata["format_version"] == 4
    assert metadata["origin"]["study"]["split"]["test_share"] == 0.3
    assert metadata["origin"]["table_versions"]["period_features"] == picu.store.get_version("period_features")


def test_metrics_are_computed_from_test_patient_scores(picu):
    scores = read_sorted(picu, "scores").join(
        read_sorted(picu, "stays").select("stay_id", "died", "length_hours"), on="stay_id"
    )
    evaluated = scores.filter("in_cohort", ~pl.col("died") | (pl.col("hours") < pl.col("length_hours")), split="test")
    pooled = read_sorted(picu, "metrics").filter(pl.col("period").is_null(), metric="auroc")
    assert pooled.filter(protocol="prospective")["value"].item() == pytest.approx(
        roc_auc_score(evaluated["died"], evaluated["risk"])
    )
    assert pooled.filter(protocol="published")["n"].item() < len(evaluated)
    report = (picu.store.output_directory / "report.html").read_text()
    assert f"{roc_auc_score(evaluated['died'], evaluated['risk']):.3f}" in report
    assert "These patients are simulated" in report


def test_repeated_stages_add_no_duplicates(picu, tmp_path):
    rerun = copy_pipeline(picu, tmp_path, "name=<script>")
    rerun.run()
    assert [run.stage for run in rerun.runs if run.seconds] == ["evaluate"]
    for name in ("scores", "metrics"):
        assert_frame_equal(read_sorted(rerun, name), read_sorted(picu, name))
    assert "<script>" not in (rerun.store.output_directory / "report.html").read_text()


def test_metrics_are_recomputed_only_when_their_inputs_change(picu, extract, tmp_path):
    def is_evaluated(*settings):
        pipeline = Pipeline(
            load_study("picu", settings), tmp_path / "out", extract.directory, ["cim"], picu.store.output_directory
        )
        pipeline.run()
        return pipeline.runs[-1].seconds > 0

    extract.add_stay(1).add_stay(2, outcome="Expired").write()
    assert (is_evaluated(), is_evaluated()) == (True, False)
    DeltaTable(tmp_path / "out/tables/metrics").delete()
    assert is_evaluated()
    extract.rows["hf_f_encounter"].clear()
    extract.add_stay(1).add_stay(2).write()  # only a label differs
    assert is_evaluated()
    assert is_evaluated("protocols=[prospective]")


def test_stale_or_mismatched_inputs_are_rejected(picu, tmp_path):
    changed = copy_pipeline(picu, tmp_path, "periods.hours=12")
    with pytest.raises(BedwatchError, match="run `bedwatch featurize` first"):
        changed.train()
    with pytest.raises(BedwatchError, match=r"length in hours was 6.0 in training and is 12.0 here"):
        changed.score()
    with pytest.raises(BedwatchError, match="run `bedwatch score` first"):
        changed.evaluate()


@pytest.mark.parametrize("stage", ["train", "score", "evaluate"])
def test_a_later_stage_rejects_a_different_data_directory(picu, tmp_path, stage):
    with pytest.raises(BedwatchError, match="for this study and data"):
        getattr(Pipeline(picu.study, picu.store.output_directory, data=tmp_path), stage)()


def test_test_patients_and_missing_outcomes_do_not_affect_the_model(picu, tmp_path, picu_data):
    data = shutil.copytree(picu_data, tmp_path / "data")
    held_out = read_sorted(picu, "scores").filter(split="test")["stay_id"].cast(int).unique().implode()
    is_held_out = pl.col("encounter_id").is_in(held_out)
    encounters = pl.read_parquet(data / "hf_f_encounter.parquet")
    unlabelled = encounters.head(200).with_columns(pl.col("encounter_id") + 10**6, discharge_disposition_id=None)
    encounters = encounters.with_columns(
        discharge_disposition_id=pl.when(is_held_out).then(3).otherwise("discharge_disposition_id")
    )
    pl.concat([encounters, unlabelled], how="vertical_relaxed").write_parquet(data / "hf_f_encounter.parquet")
    pl.read_parquet(data / "hf_f_lab_procedure.parquet").filter(~is_held_out).write_parquet(
        data / "hf_f_lab_procedure.parquet"
    )

    other = Pipeline(picu.study, tmp_path / "out", data)
    other.featurize()
    other.train()
    for model in other.context.model_names:
        expected, actual = (load_model(pipeline.store.output_directory, model).fit for pipeline in (picu, other))
        assert (expected.parts.facts, expected.alert_threshold) == (actual.parts.facts, actual.alert_threshold)
        for name, array in expected.parts.arrays.items():
            np.testing.assert_array_equal(actual.parts.arrays[name], array)
    assert read_sorted(other, "period_features")["stay_id"].n_unique() == 3200


@pytest.mark.slow
def test_two_workers_give_the_same_quality_as_one(picu, tmp_path):
    pipelines = [copy_pipeline(picu, tmp_path / str(count), f"ray.workers={count}") for count in (2, 1)]
    for pipeline in pipelines:
        pipeline.train()
    simulate_picu(tmp_path / "others", 6000, seed=9, hospital_count=8)

    others = Ingested(tmp_path / "others")
    rows = (
        others.featurize_periods()
        .join(others["stays"].select("stay_id", "died"), on="stay_id")
        .filter("complete", "had_icu")
    )
    two, one = (load_model(pipeline.store.output_directory, "cim") for pipeline in pipelines)
    assert (two.fit.counts["workers"], one.fit.counts["workers"]) == (2, 1)
    by_two, by_one = (
        roc_auc_score(rows["died"], stored.build_model().predict_risk(rows.to_arrow())) for stored in (two, one)
    )
    assert by_two == pytest.approx(by_one, abs=0.015)
    assert 0.75 < by_two < 0.92


def test_new_patients_are_test_patients_and_cohort_rules_apply(picu, extract, tmp_path):
    extract.add_stay(1, end=14, outcome=None).add_lab("Sodium", 140, "mEq/L", 7, 8, setting="PICU")
    extract.add_stay(2, age=(40, None, None, None, None))
    extract.add_stay(3, outcome=None).add_lab("Sodium", 140, "mEq/L", 7, 8, stay=3, setting="NICU")
    pipeline = Pipeline(picu.study, tmp_path / "out", extract.write(), models_from=picu.store.output_directory)
    pipeline.run()
    assert read_sorted(pipeline, "scores").select("stay_id", "hours", "period", "split", "in_cohort").rows() == [
        ("1", 6, 1, "test", False),
        ("1", 12, 2, "test", True),
        ("1", 14, 3, "test", False),
        ("3", 6, 1, "test", False),
    ]
    assert "cannot be evaluated" in (pipeline.store.output_directory / "report.html").read_text()
