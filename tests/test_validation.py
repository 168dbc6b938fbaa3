"""Splits by hospital and date, leaving hospitals out, recalibration and reasons."""

import shutil
from datetime import UTC, date, datetime

import polars as pl
import pyarrow as pa
import pytest
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from bedwatch.errors import BedwatchError
from bedwatch.registry.model_files import load_left_out_models, load_model
from bedwatch.simulation.ward import simulate_ward
from bedwatch.stages import Pipeline
from bedwatch.study.loading import load_study
from bedwatch.study.settings import Split
from bedwatch.study.splits import select_training_stays
from bedwatch.training.holdouts import group_hospitals, validate_split

KEY = ["hospital_id", "stay_id", "hours"]


def make_timestamp(day):
    return day and datetime(2020, 1, day, tzinfo=UTC)


STAYS = pa.Table.from_pylist(
    [
        {
            "hospital_id": hospital,
            "patient_id": patient,
            "started_at": make_timestamp(start),
            "ended_at": make_timestamp(end),
        }
        for hospital, patient, start, end in [
            ("A", "1", 1, 3),
            ("A", "2", 4, 12),
            ("A", "3", 5, None),
            ("B", "4", 6, 9),
            ("B", "1", 10, 11),
            ("C", "5", 20, 22),
        ]
    ]
)


def test_training_uses_other_hospitals_or_stays_ended_before_the_split_date():
    by_hospital, by_date = Split(test_hospitals=["B"]), Split(test_from=date(2020, 1, 10))
    assert select_training_stays(STAYS, by_hospital)["patient_id"].to_pylist() == ["1", "2", "3", "5"]
    assert select_training_stays(STAYS, by_date)["patient_id"].to_pylist() == ["1", "4"]
    assert [validate_split(STAYS, split)[0][:31] for split in (by_hospital, by_date)] == [
        "1 of 2 held-out stays are not j"
    ] * 2


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (Split(test_hospitals=["b"]), "unknown hospital 'b'"),
        (Split(test_hospitals=["A", "B", "C"]), "no training stays"),
        (Split(test_from=date(2021, 1, 1)), "no test stays"),
    ],
)
def test_an_infeasible_split_is_rejected(split, message):
    with pytest.raises(BedwatchError, match=message):
        validate_split(STAYS, split)


def test_a_split_by_date_requires_dates():
    undated = STAYS.set_column(2, "started_at", pa.nulls(6, pa.timestamp("us", "UTC")))
    with pytest.raises(BedwatchError, match="needs dates, and 6 stays have none"):
        validate_split(undated, Split(test_from=date(2020, 1, 10)))


def test_many_hospitals_are_left_out_in_even_groups():
    rule = {"leave_one_hospital_out": True, "test_share": 0}
    assert group_hospitals(STAYS, Split(**rule)) == [["A"], ["B"], ["C"]]
    assert group_hospitals(STAYS, Split(**rule, most_refits=2)) == [["A"], ["B", "C"]]


def read_model_rows(pipeline, name, model):
    rows = pl.DataFrame(pipeline.store.read_table(name)).filter(model=model)
    return rows.sort(KEY) if "hours" in rows.columns else rows


def train_on_copy(ward, tmp_path, *overrides):
    shutil.copytree(ward.store.output_directory, tmp_path / "copy")
    pipeline = Pipeline(load_study("ward", overrides), tmp_path / "copy", models=["pews"])
    pipeline.run(retrain=True)
    return pipeline, pl.DataFrame(pipeline.store.read_table("stays"))


def test_a_split_by_date_tests_on_later_patients_and_trains_on_earlier_stays(ward, tmp_path):
    split_date = pl.DataFrame(ward.store.read_table("stays"))["started_at"].quantile(0.7).date()
    pipeline, stays = train_on_copy(ward, tmp_path, f"split.test_from={split_date}")
    later = stays.filter(pl.col("started_at").min().over("patient_id").dt.date() >= split_date)
    scores = read_model_rows(pipeline, "scores", "pews")
    assert set(scores.filter(split="test")["stay_id"]) == set(later["stay_id"]) & set(scores["stay_id"])
    ended = stays.filter(pl.col("ended_at").dt.date() < split_date)
    assert 0.9 * len(ended) < load_model(pipeline.store.output_directory, "pews").fit.counts["stays"] <= len(ended)


def test_each_hospital_is_evaluated_by_a_model_trained_without_it(ward, tmp_path):
    pipeline, stays = train_on_copy(ward, tmp_path, "split.leave_one_hospital_out=true")
    stored, scores = (
        load_model(pipeline.store.output_directory, "pews"),
        read_model_rows(pipeline, "left_out_scores", "pews"),
    )
    models_by_hospital = {
        model.provenance.study["split"]["test_hospitals"][0]: model
        for model in load_left_out_models(pipeline.store.output_directory, stored)
    }
    assert set(models_by_hospital) == set(stays["hospital_id"])
    assert sum(model.fit.counts["stays"] for model in models_by_hospital.values()) == 3 * stored.fit.counts["stays"]
    versions = scores.select("hospital_id", "model_version").unique().rows()
    assert dict(versions) == {hospital: model.version for hospital, model in models_by_hospital.items()}
    assert scores.select(KEY).equals(read_model_rows(pipeline, "scores", "pews").select(KEY))
    aurocs = read_model_rows(pipeline, "metrics", "pews").filter(
        pl.col("metric").str.ends_with("auroc"), protocol="left_out"
    )
    assert set(aurocs["stratum"]) == {None, *(f"hospital {name}" for name in models_by_hospital)}

    default_split = Pipeline(load_study("ward"), pipeline.store.output_directory, models=["pews"])
    default_split.run(retrain=True)
    assert read_model_rows(default_split, "left_out_scores", "pews").is_empty()


def test_a_recalibrated_model_persists_across_runs(ward, tmp_path):
    simulate_ward(tmp_path / "local", 600, seed=5, hospital_count=1, event_factor=75)
    study, out = load_study("ward", ["alerts.sensitivity=0.5"]), tmp_path / "out"
    local = Pipeline(study, out, tmp_path / "local", ["ward_ann"], models_from=ward.store.output_directory)
    local.recalibrate()
    stored, original = load_model(out, "ward_ann"), load_model(ward.store.output_directory, "ward_ann")
    features = local.store.read_table("vital_sets").sort_by([(key, "ascending") for key in KEY])
    before, scores = original.build_model().scores(features).risk, read_model_rows(local, "scores", "ward_ann")
    intercept, slope = stored.fit.recalibration
    assert scores["risk"].to_numpy() == pytest.approx(expit(intercept + slope * logit(before)))
    assert scores["risk"].mean() > 1.3 * before.mean()
    assert (scores["alert"] == (scores["risk"] >= stored.fit.alert_threshold)).all()
    assert 0.1 < (scores["split"] == "test").mean() < 0.3

    Pipeline(study, out, models=["ward_ann"]).run()
    assert load_model(out, "ward_ann").version == stored.version
    with pytest.raises(BedwatchError, match="has a fitted 'pews' model of its own"):
        Pipeline(
            study,
            ward.store.output_directory,
            models=["pews"],
            models_from=shutil.copytree(ward.store.output_directory, tmp_path / "b"),
        ).recalibrate()


def test_recalibrating_on_training_patients_is_rejected(ward, tmp_path):
    shutil.copytree(ward.store.output_directory / "tables", tmp_path / "tables")
    with pytest.raises(BedwatchError, match="may have learnt from"):
        Pipeline(load_study("ward"), tmp_path, models=["pews"], models_from=ward.store.output_directory).recalibrate()
    assert not (tmp_path / "models").exists()


def test_every_alert_has_reasons_that_add_up_to_its_risk(picu):
    alerts, reasons = (
        read_model_rows(picu, "scores", "ensemble").filter("alert"),
        read_model_rows(picu, "reasons", "ensemble"),
    )
    totals = reasons.group_by(KEY, maintain_order=True).agg(pl.col("log_odds").sum())
    assert totals.select(KEY).equals(alerts.select(KEY))
    assert expit(totals["log_odds"].to_numpy()) == pytest.approx(alerts["risk"].to_numpy())

    features = pl.DataFrame(picu.store.read_table("period_features"))
    latest = reasons.filter(
        pl.col("reason").str.ends_with(", latest"), pl.col("input").is_in(picu.study.periods.variables)
    )
    latest = latest.join(features, on=KEY)
    assert len(latest) > 100
    for row in latest.head(300).to_dicts():
        variable = picu.study.variables[row["input"]]
        assert (row["value"], row["unit"]) == (row[f"{row['input']}_last"], variable.unit)
        assert row["reason"] == f"{variable.label}, latest"


def test_the_ensemble_discriminates_on_test_patients(picu):
    scores = read_model_rows(picu, "scores", "ensemble").filter("in_cohort", split="test")
    scores = scores.join(pl.DataFrame(picu.store.read_table("stays")), on=KEY[:2]).drop_nulls("died")
    assert roc_auc_score(scores["died"], scores["risk"]) > 0.75
