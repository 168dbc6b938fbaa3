"""The Spark backend gives the local backend's tables, and its DataFrame transformations are right."""

import shutil
from datetime import UTC, datetime

import polars as pl
import pyarrow as pa
import pytest
from chispa import assert_df_equality
from deltalake import DeltaTable

import bedwatch
from bedwatch.backends.pandas_udfs import map_in_pandas
from bedwatch.backends.spark import add_delete_markers, group_stay_rows, select_matching_rows
from bedwatch.backends.spark_inputs import conform_frame
from bedwatch.simulation.nicu import simulate_nicu
from bedwatch.simulation.picu import simulate_picu
from bedwatch.simulation.ward import simulate_ward
from bedwatch.stages import Pipeline
from bedwatch.storage.spark_frames import to_arrow_schema
from bedwatch.storage.spark_tables import set_session_properties
from bedwatch.study.model_plugins import MODELS
from deliveries import assert_same_tables, count_recomputed_stays, get_ingest_counts, run_scoring
from shell import run_subprocess
from timelines import SCORE_NAMES

KEYS = "hospital_id string, stay_id string"


def test_rows_are_selected_by_their_whole_key_and_null_matches_null(spark):
    rows = spark.createDataFrame([("a", "1", 1), ("b", "1", 2), ("a", None, 3), ("a", "2", 4)], f"{KEYS}, n int")
    keys = spark.createDataFrame([("a", "1"), ("a", "1"), ("a", None)], KEYS)
    expected = spark.createDataFrame([("a", "1", 1), ("a", None, 3)], rows.schema)
    assert_df_equality(select_matching_rows(rows, keys), expected, ignore_row_order=True)


def test_a_merge_source_has_a_marker_for_each_key(spark):
    rows, keys = (
        spark.createDataFrame([("a", "1", 1)], f"{KEYS}, n int"),
        spark.createDataFrame([("2",)], "stay_id string"),
    )
    expected = spark.createDataFrame(
        [("a", "1", 1, None), (None, "2", None, True)], f"{KEYS}, n int, _is_delete_marker boolean"
    )
    assert_df_equality(add_delete_markers(rows, keys), expected)


def test_a_stays_rows_come_together_and_in_order(spark):
    rows = [("a", "1", 12), ("b", "1", 6), ("a", "1", 6), ("a", "2", 6)]
    frame, expected = (spark.createDataFrame(values, f"{KEYS}, hours int") for values in (rows, sorted(rows)))
    assert_df_equality(group_stay_rows(frame, "hours", 1), expected)


def test_a_users_frame_is_cast_and_padded(spark):
    schema = pa.schema([("stay_id", pa.string()), ("sex", pa.string()), ("age_years", pa.float64())])
    frame = spark.createDataFrame([(3, 7, "other")], "age_years int, stay_id long, unused string")
    expected = spark.createDataFrame([("7", None, 3.0)], "stay_id string, sex string, age_years double")
    assert_df_equality(conform_frame(frame, schema), expected)


def test_a_pandas_udf_preserves_nested_columns_and_the_repeated_autumn_hour(spark):
    times = [datetime(2021, 11, 7, hour, 30, tzinfo=UTC) for hour in (5, 6)]  # both 01:30 in New York
    rows = [
        (times[0], [("a", None, None, [1.5, 2.5]), ("b", 2**31 - 1, True, [])]),
        (times[1], []),
        (None, [(None, 3, False, [4.0])]),
    ]
    schema = "time timestamp, items array<struct<name string, stop int, ongoing boolean, value array<double>>>"
    frame = spark.createDataFrame(rows, schema).coalesce(1)
    output_schema = pa.schema([to_arrow_schema(frame.schema).field("time"), ("items", pa.string())])

    def describe_items(batches):
        for batch in batches:
            texts = [str([tuple(item.values()) for item in items]) for items in batch["items"].to_pylist()]
            yield pa.table({"time": batch["time"], "items": texts})

    expected = spark.createDataFrame([(time, str(items)) for time, items in rows], "time timestamp, items string")
    with set_session_properties(spark, {"spark.sql.session.timeZone": "America/New_York"}):
        assert_df_equality(map_in_pandas(frame, describe_items, output_schema), expected)


def test_a_pandas_udf_returns_a_table_of_several_chunks(spark):
    def repeat_rows(batches):
        return (pa.concat_tables([rows, rows]) for rows in batches)

    frame = spark.createDataFrame([("a",), ("b",)], "name string").coalesce(1)
    rows = map_in_pandas(frame, repeat_rows, to_arrow_schema(frame.schema)).collect()
    assert sorted(row.name for row in rows) == ["a", "a", "b", "b"]


def test_the_cohorts_cover_every_model(picu, nicu, ward):
    """test_hypotension.py compares the backends for `latest_pressure`."""
    assert {*picu.study.models, *nicu.study.models, *ward.study.models, *SCORE_NAMES, "latest_pressure"} == set(MODELS)


@pytest.mark.slow
def test_spark_gives_the_local_tables_for_severity_scores(spark, tmp_path):
    simulate_picu(data := tmp_path / "data", 600, seed=5, hospital_count=2)
    is_adult = pl.col("age_in_years") > 5
    encounters = pl.read_parquet(file := data / "hf_f_encounter.parquet")
    encounters.with_columns(pl.col("age_in_years") + 20 * is_adult).write_parquet(file)
    settings = [
        "cohort.under_years=null",
        "models={cim: null, ensemble: null}",
        "outcomes.tachycardia={definition: threshold, variable: heart_rate, above: 130}",
        *(f"models.{name}={{outcomes: [tachycardia], horizon_hours: 24}}" for name in SCORE_NAMES),
    ]
    (trained := Pipeline(bedwatch.load_study("picu", settings), tmp_path / "trained", data)).run()
    on_spark, local = (
        run_scoring(trained, data, tmp_path / name, spark=session)
        for name, session in (("spark", spark), ("local", None))
    )
    assert set(on_spark.store.read_table("scores")["model"].to_pylist()) == set(SCORE_NAMES)
    assert_same_tables(on_spark.store, local.store)


def test_spark_gives_the_local_tables_for_children_in_intensive_care(picu, spark, tmp_path):
    simulate_picu(data := tmp_path / "data", 60, seed=5, hospital_count=2)
    encounters = pl.read_parquet(file := data / "hf_f_encounter.parquet")
    encounters.with_columns(pl.when(pl.col("encounter_id") % 10 > 0).then("discharged_dt_tm")).write_parquet(file)
    on_spark, local = (
        run_scoring(picu, data, tmp_path / name, spark=session) for name, session in (("spark", spark), ("local", None))
    )
    assert_same_tables(on_spark.store, local.store)
    assert get_ingest_counts(on_spark) == get_ingest_counts(local)
    assert on_spark.store.count_rows("issued_scores") == local.store.count_rows("issued_scores") > 0

    encounters.write_parquet(file)
    on_spark, local = (
        run_scoring(picu, data, tmp_path / name, ["cim"], session)
        for name, session in (("spark", spark), ("local", None))
    )
    assert set(count_recomputed_stays(on_spark).values()) == {6}
    assert_same_tables(on_spark.store, local.store)
    commit = next(DeltaTable(tmp_path / "spark/tables/scores").history())
    assert (commit["operation"], commit["userMetadata"]) == ("MERGE", on_spark.runs[-1].run_id)
    assert "Spark" in commit["engineInfo"]


def test_spark_gives_the_local_tables_for_monitored_infants(nicu, spark, tmp_path):
    simulate_nicu(data := tmp_path / "data", 4, seed=5, hours=14)
    on_spark, local = (
        run_scoring(nicu, data, tmp_path / name, spark=session) for name, session in (("spark", spark), ("local", None))
    )
    assert_same_tables(on_spark.store, local.store)


def test_spark_gives_the_local_tables_for_wards(ward, spark, tmp_path):
    simulate_ward(data := tmp_path / "data", 30, seed=5)
    bedwatch.ingest_sources(ward.study, bedwatch.TableStore(tmp_path / "spark"), data=data)
    shutil.copytree(tmp_path / "spark", tmp_path / "local")
    on_spark, local = (
        run_scoring(ward, data, tmp_path / name, spark=session) for name, session in (("spark", spark), ("local", None))
    )
    assert_same_tables(on_spark.store, local.store)


def test_an_increment_of_a_large_table_equals_a_full_refresh(picu, picu_data, tmp_path):
    data, out = shutil.copytree(picu_data, tmp_path / "data"), tmp_path / "out"
    labs = pl.read_parquet(file := data / "hf_f_lab_procedure.parquet")
    is_late = pl.col("encounter_id") % 100 == 0
    labs.filter(~is_late).write_parquet(file)
    run_scoring(picu, data, out, ["cim"])
    labs.write_parquet(file)
    assert set(count_recomputed_stays(run_scoring(picu, data, out, ["cim"])).values()) == {
        labs.filter(is_late)["encounter_id"].n_unique()
    }
    assert {
        next(DeltaTable(out / name).history())["operation"] for name in ("ledger/entries", "tables/period_features")
    } == {"WRITE"}
    assert_same_tables(out, picu.store, excluded=("runs", "scores", "reasons", "metrics"))


def test_the_local_backend_imports_no_spark(picu, small_picu_data, tmp_path):
    script = "import sys; from bedwatch.cli import app; app(standalone_mode=False); assert 'pyspark' not in sys.modules"
    options = (
        "--data",
        small_picu_data,
        "--out",
        tmp_path,
        "--models-from",
        picu.store.output_directory,
        "--model",
        "cim",
    )
    result = run_subprocess("python", "-c", script, "run", "picu", *options, JAVA_HOME=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "report.html").is_file()
