"""The public API."""

import logging

import pandas as pd
import polars as pl
import pytest

import bedwatch
from bedwatch import BedwatchError, TableStore
from bedwatch.storage.spark_tables import set_session_properties
from deliveries import run_scoring

KEY = ["hospital_id", "stay_id", "hours"]
STUDY = bedwatch.load_study("picu")


def sort_rows(frame):
    return frame.sort_values(KEY, ignore_index=True)


@pytest.fixture(scope="module")
def output(picu, small_picu_data, tmp_path_factory):
    return bedwatch.Output(run_scoring(picu, small_picu_data, tmp_path_factory.mktemp("api")).store)


@pytest.fixture
def frames():
    stays = pd.DataFrame({"hospital_id": ["a"], "stay_id": [1], "age_years": [4.0], "length_hours": [12.0]})
    events = pd.DataFrame(
        {"variable": "lactate", "value": [2.0, 6.0, 6.0], "observed_hours": [1, 5, 5], "available_hours": [0, 7, 8]}
    )
    return events.assign(hospital_id="a", stay_id=1), stays


def test_every_public_name_is_documented():
    for name in set(bedwatch.__all__) - {"__version__"}:
        assert getattr(bedwatch, name).__doc__, name


def test_the_stages_return_their_counts_and_log_them(ward_data, tmp_path, caplog):
    study, store = bedwatch.load_study("ward", ["models.ward_ann=null", "split.test_share=0.3"]), TableStore(tmp_path)
    with caplog.at_level(logging.INFO, "bedwatch"):
        ingested = bedwatch.ingest_sources(study, store, data=ward_data)
    assert ingested.stay_count == store.count_rows("stays") == 1500
    assert "1,500 simulated stays" in caplog.text
    row_count = bedwatch.build_features(study, store).feature_row_counts["vital_sets"]
    assert bedwatch.train_models(study, store).model_versions == {"pews": bedwatch.load_model(store, "pews").version}
    assert bedwatch.score_patients(study, store).score_counts == {"pews": row_count}
    evaluated = bedwatch.evaluate_models(study, store)
    assert evaluated.headline_metrics["pews"]["AUROC over all periods"] > 0.7
    assert evaluated.report_path.is_file()
    assert repr(bedwatch.run_pipeline(study, store)).count("up to date") == 5


def test_a_result_counts_once_and_from_when_it_was_available(frames):
    features = bedwatch.compute_period_features(*frames, STUDY)
    assert features[["stay_id", "hours", "lactate_count", "lactate_mean"]].to_numpy().tolist() == [
        ["1", 6, 1, 2],
        ["1", 12, 1, 6],
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"variable": "lactat"}, "did you mean 'lactate'"),
        ({"value": 900}, "3 rows of `events` have lactate outside"),
        ({"value": "high"}, "the column value of `events` has type"),
        ({"available_hours": None}, "3 rows of `events` have no `available_hours`"),
        ({"stay_id": 2}, "3 rows of `events` belong to no row of `stays`"),
        ({"observed_hours": 1e9}, "hours from their stay's start"),
    ],
)
def test_invalid_events_are_refused(frames, changes, message):
    with pytest.raises(BedwatchError, match=message):
        bedwatch.compute_period_features(frames[0].assign(**changes), frames[1], STUDY)


def test_a_missing_column_or_a_repeated_stay_is_refused(frames):
    events, stays = frames
    with pytest.raises(BedwatchError, match="`events` has no column available_hours"):
        bedwatch.compute_period_features(events.drop(columns="available_hours"), stays, STUDY)
    with pytest.raises(BedwatchError, match="have `age_years` outside 0 to 120"):
        bedwatch.compute_period_features(events, stays.assign(age_years=-4), STUDY)
    with pytest.raises(BedwatchError, match="expected a pandas or Spark DataFrame"):
        bedwatch.compute_period_features(pl.DataFrame(events), pl.DataFrame(stays), STUDY)
    with pytest.raises(BedwatchError, match="1 rows of `stays` repeat"):
        bedwatch.compute_period_features(events, pd.concat([stays, stays]), STUDY)


@pytest.mark.parametrize("model_name", ["cim", "ensemble"])
def test_pandas_frames_in_any_order_give_the_stored_features_and_risks(picu, output, model_name):
    events, stays, spans = (output.table(name).sample(frac=1, random_state=0) for name in ("events", "stays", "spans"))
    features = bedwatch.compute_period_features(events, stays, STUDY, spans)
    pd.testing.assert_frame_equal(sort_rows(features), sort_rows(output.table("period_features")), check_dtype=False)

    shuffled = features.sample(frac=1, random_state=1)
    risks = bedwatch.load_model(picu.store, model_name).predict_risk(shuffled)
    pd.testing.assert_frame_equal(risks[KEY], shuffled[KEY])
    expected = sort_rows(output.table("scores", model=model_name))[risks.columns]
    pd.testing.assert_frame_equal(sort_rows(risks), expected, rtol=1e-5)


def test_spark_frames_give_the_stored_risks(picu, output, spark):
    events, stays, spans = (spark.createDataFrame(output.table(name)) for name in ("events", "stays", "spans"))
    with set_session_properties(spark, {"spark.sql.execution.arrow.maxRecordsPerBatch": "1000"}):
        features = bedwatch.compute_period_features(events, stays, STUDY, spans)
        risks = bedwatch.load_model(picu.store, "ensemble").predict_risk(features).toPandas()
    expected = sort_rows(output.table("scores", model="ensemble"))[risks.columns]
    pd.testing.assert_frame_equal(sort_rows(risks), expected, rtol=1e-5)


def test_a_patient_outside_the_models_population_has_no_risk(picu, frames):
    features = bedwatch.compute_period_features(frames[0], frames[1].assign(age_years=70), STUDY)
    model = bedwatch.load_model(picu.store, "cim")
    assert model.predict_risk(features)["risk"].isna().tolist() == [True, True]
    assert model.predict_risk(features, allow_other_populations=True)["risk"].between(0, 1).tolist() == [True, True]
    with pytest.raises(BedwatchError, match="`features` has no column lactate_mean"):
        model.predict_risk(features.drop(columns="lactate_mean"))


def test_a_store_refuses_another_location_than_the_recorded_one(picu):
    with pytest.raises(BedwatchError, match=r"not in main\.risk"):
        TableStore(picu.store.output_directory, catalog="main.risk")
    with pytest.raises(BedwatchError, match="not both"):
        TableStore("out", catalog="main.risk", table_root="hdfs://host/risk")
