"""Backward compatibility: every later release reads the tables and models that a release stored."""

import json
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow.dataset as ds
import pytest
from deltalake import DeltaTable
from scipy.special import expit, logit

import bedwatch
from bedwatch import schemas
from bedwatch.errors import BedwatchError
from bedwatch.features.sepsis_table import SEPSIS_SCHEMA
from bedwatch.features.vital_set_table import VITAL_SET_SCHEMA
from bedwatch.fingerprints import compute_fingerprint
from bedwatch.notebook import Output
from bedwatch.registry.model_files import load_model
from bedwatch.stages import Pipeline
from bedwatch.storage.blocks import SIGNAL_BLOCKS
from bedwatch.storage.tables import TableStore
from bedwatch.study.loading import load_study
from bedwatch.study.model_plugins import MODELS
from bedwatch.training.rows import TableRows
from commands import list_files_with

ROW_COUNTS = {
    "picu": {
        "metrics": 1708,
        "outcomes": 0,
        "period_features": 100,
        "records": 3,
        "rejects": 4,
        "runs": 4,
        "scores": 100,
        "stays": 3,
    },
    "nicu": {
        "metrics": 339,
        "outcomes": 0,
        "records": 2,
        "rejects": 2,
        "rolling_features": 2,
        "runs": 13,
        "scores": 104,
        "segments": 2,
        "signals": 2,
        "stays": 2,
    },
    "sepsis": {
        "episodes": 1,
        "metrics": 136,
        "outcomes": 1,
        "records": 2,
        "rejects": 0,
        "runs": 4,
        "scores": 4,
        "sepsis_features": 4,
        "signals": 2,
        "stays": 2,
    },
    "ensemble": {
        "episodes": 0,
        "metrics": 102,
        "outcomes": 0,
        "reasons": 309,
        "records": 3,
        "rejects": 0,
        "runs": 4,
        "scores": 103,
        "stays": 3,
        "vital_sets": 103,
    },
    "ward": {
        "episodes": 0,
        "metrics": 184,
        "outcomes": 0,
        "records": 3,
        "rejects": 0,
        "runs": 6,
        "scores": 206,
        "stays": 3,
        "vital_sets": 103,
    },
}
SCHEMAS = {
    name: getattr(schemas, name.upper())
    for name in ("stays", "records", "outcomes", "episodes", "rejects", "scores", "reasons", "metrics", "runs")
}
SCHEMAS |= {"signals": SIGNAL_BLOCKS, "sepsis_features": SEPSIS_SCHEMA, "vital_sets": VITAL_SET_SCHEMA}

ADDED_COLUMNS = (
    "cases",
    "point",
    "is_provisional",
    "input_coverage",
    "hours_since_last_measurement",
    "run_id",
    "table_states",
)
"""Columns that `metrics` and `scores` gain when they are next written."""


@pytest.fixture(params=ROW_COUNTS)
def store(request, tmp_path):
    for file in Path(__file__).with_name("released").glob("format-*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extractall(tmp_path, filter="data")
    return TableStore(tmp_path / request.param)


def test_released_tables_have_all_rows_and_current_columns(store):
    assert {name: len(store.read_table(name)) for name in store.list_tables()} == ROW_COUNTS[
        store.output_directory.name
    ]
    for name in set(store.list_tables()) & set(SCHEMAS):
        assert (
            set(SCHEMAS[name].names) - set(ADDED_COLUMNS)
            <= set(store.read_table(name).schema.names)
            <= set(SCHEMAS[name].names)
        )


def test_released_models_reproduce_their_stored_scores(store):
    assert_same_scores(store)


def assert_same_scores(store):
    scores = pl.DataFrame(store.read_table("scores")).sort("stay_id", "hours")
    for (name,), stored in scores.partition_by("model", as_dict=True).items():
        features = store.read_table(load_model(store.output_directory, name).table)
        features = features.sort_by(
            [(key, "ascending") for key in ("stay_id", "block", "hours") if key in features.column_names]
        )
        risk = load_model(store.output_directory, name).build_model().scores(features).risk
        if recalibration := load_model(store.output_directory, name).fit.recalibration:
            risk = expit(recalibration[0] + recalibration[1] * logit(risk))
        assert risk == pytest.approx(stored["risk"].to_numpy(), rel=1e-4)
    assert set(scores["model"]) == {path.name for path in (store.output_directory / "models").iterdir()}


@pytest.mark.parametrize("store", ["ward"], indirect=True)
def test_current_settings_have_the_released_fingerprints(store):
    """Otherwise the next run would ingest again, and replace the models."""
    stored, current = (
        load_model(store.output_directory, "pews").provenance.study,
        load_study("ward", ["split.test_share=0", "alerts.sensitivity=0.7"]),
    )
    for block in ("split", "alerts", "outcomes", "cohort"):
        assert compute_fingerprint(getattr(current, block)) == compute_fingerprint(stored[block])


@pytest.mark.parametrize("store", ["picu"], indirect=True)
def test_a_released_store_can_be_scored_and_evaluated_without_extracts(store):
    pipeline = Pipeline(load_study("picu"), store.output_directory)
    assert Output(store.output_directory).sql("FROM period_scores")["is_provisional"].isna().all()
    pipeline.score()
    pipeline.evaluate()
    assert pipeline.runs[0].notes[0].startswith("'ensemble' is left out")
    with pytest.raises(BedwatchError, match="if an earlier release built it, run `bedwatch featurize`"):
        next(TableRows.from_store(store, "ensemble", pipeline.study).batches(["heart_rate_last"]))
    assert store.count_rows("scores") == ROW_COUNTS["picu"]["scores"]
    assert store.read_table("metrics").schema.names == schemas.METRICS.names
    assert "<td>Stays</td><td>&lt;11</td>" in (store.output_directory / "report.html").read_text()


def test_forget_compact_and_vacuum_work_on_released_tables(store):
    patient = store.read_table("stays")["patient_id"][0].as_py()
    patient_tables = [name for name in store.list_tables() if "patient_id" in store.open_dataset(name).schema.names]
    expected_counts = {
        name: len(store.read_table(name, where=ds.field("patient_id") != patient)) for name in patient_tables
    }
    bedwatch.forget_patient(store, patient, drop_history=True)
    bedwatch.compact_tables(store)
    for name in patient_tables:
        for commit in DeltaTable(path := store.output_directory / "tables" / name).history():
            assert (
                patient
                not in DeltaTable(path, commit["version"]).to_pyarrow_dataset().to_table()["patient_id"].to_pylist()
            )
    # The released logs and checksum files have these ids in their statistics.
    for text in (f'_id\\\\":\\\\"{patient}\\\\"', f'_id\\":\\"{patient}\\"'):
        assert list_files_with(store.output_directory / "tables", text) == []
    bedwatch.vacuum_tables(store, 0)
    assert {name: len(store.read_table(name)) for name in patient_tables} == expected_counts


@pytest.fixture(scope="module")
def f4e3707_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("f4e3707")
    for file in Path(__file__).with_name("released").glob("f4e3707-*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(params=["picu", "nicu", "ward"])
def f4e3707_sample(request, f4e3707_directory, tmp_path):
    """A copy of the sample's `out` and `data`, with the contents of its `sample.json`."""
    directory = shutil.copytree(f4e3707_directory / request.param, tmp_path / "sample")
    return directory, json.loads((directory / "sample.json").read_text())


def test_the_samples_of_f4e3707_cover_every_model_of_that_release(f4e3707_directory):
    names = {path.name for path in f4e3707_directory.glob("*/out/models/*")}
    assert len(names) == 11
    assert names <= set(MODELS)


def test_the_models_of_f4e3707_reproduce_their_stored_scores(f4e3707_sample):
    assert_same_scores(TableStore(f4e3707_sample[0] / "out"))


def test_an_output_of_f4e3707_can_be_run_again_with_the_same_results(f4e3707_sample):
    directory, manifest = f4e3707_sample
    preset, *settings = (argument.removeprefix("--set=") for argument in manifest["arguments"])
    queries = {
        "stays": "FROM stays ORDER BY stay_id",
        "scores": "SELECT model, model_version, stay_id, hours, risk FROM scores ORDER BY ALL",
    }
    before = {name: Output(directory / "out").sql(query) for name, query in queries.items()}
    assert before["stays"].query("ended_at.isna()")["stay_id"].tolist() == [manifest["open_stay"]]

    (pipeline := Pipeline(load_study(preset, settings), directory / "out", directory / "data")).run()
    assert pipeline.runs[0].counts["reasons"]["forgotten"] > 0
    assert pipeline.store.has_table("locations")
    after = {name: Output(directory / "out").sql(query) for name, query in queries.items()}
    assert manifest["forgotten_patient"] not in after["stays"]["patient_id"].tolist()
    # The open stay's unfinished period is now scored as of its latest data.
    is_complete = Output(directory / "out").sql(
        "SELECT model, model_version, stay_id, hours, NOT is_provisional AS ok FROM scores ORDER BY ALL"
    )["ok"]
    assert set(after["scores"][~is_complete]["stay_id"]) <= {manifest["open_stay"]}
    before["scores"], after["scores"] = (tables["scores"][is_complete] for tables in (before, after))
    for name in queries:
        pd.testing.assert_frame_equal(after[name], before[name], rtol=1e-4)


@pytest.mark.parametrize("f4e3707_sample", ["nicu"], indirect=True)
def test_the_ledger_of_f4e3707_detects_a_missing_file(f4e3707_sample):
    directory, manifest = f4e3707_sample
    (directory / f"data/monitors/{manifest['open_stay']}.parquet").unlink()
    with pytest.raises(BedwatchError, match="missing since the last ingest: 1 unnamed file;"):
        Pipeline(load_study("nicu"), directory / "out", directory / "data").ingest()


def test_a_model_of_f4e3707_can_be_promoted_before_any_run(f4e3707_sample):
    store = TableStore(f4e3707_sample[0] / "out")
    for directory in (store.output_directory / "models").iterdir():
        version = load_model(store.output_directory, directory.name).version
        assert bedwatch.promote_model(store, directory.name, version) == version


@pytest.mark.parametrize("f4e3707_sample", ["ward"], indirect=True)
def test_a_stage_that_f4e3707_left_incomplete_is_hidden_and_then_recomputed(f4e3707_sample):
    directory, manifest = f4e3707_sample
    stays = Output(out := directory / "out").table("stays")
    (out / ".pending").write_text("{}")
    DeltaTable(out / "tables/stays").delete()
    assert Output(out).table("stays").equals(stays)
    preset, *settings = (argument.removeprefix("--set=") for argument in manifest["arguments"])
    Pipeline(load_study(preset, settings), out, directory / "data").ingest()
    assert (DeltaTable(out / "tables/stays").count(), (out / ".pending").exists()) == (len(stays), False)


def test_an_output_of_0_3_0_keeps_its_scores_and_needs_no_extracts_that_have_been_archived(tmp_path):
    with tarfile.open(Path(__file__).with_name("released") / "0.3.0-ward.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert_same_scores(TableStore(out := tmp_path / "ward/out"))
    preset, *settings = json.loads((tmp_path / "ward/sample.json").read_text())["arguments"]
    study = load_study(preset, [setting.removeprefix("--set=") for setting in settings])
    stays = Output(out).table("stays")
    Pipeline(study, out).run()
    assert Output(out).table("stays").equals(stays)
    assert_same_scores(TableStore(out))
    with pytest.raises(BedwatchError, match=r"was fitted by release 0\.3\.0"):
        bedwatch.train_models(study, TableStore(out), final=True)


def test_an_output_of_0_4_0_gives_the_same_scores_and_reasons_after_a_delivery_and_a_full_refresh(tmp_path):
    with tarfile.open(Path(__file__).with_name("released") / "0.4.0-picu.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    manifest, out, data = (
        json.loads((tmp_path / "picu/sample.json").read_text()),
        tmp_path / "picu/out",
        tmp_path / "picu/data",
    )
    preset, *settings = (argument.removeprefix("--set=") for argument in manifest["arguments"])
    queries = {
        "SELECT stay_id, started_at, ended_at FROM stays ORDER BY ALL": 0,
        "SELECT model, model_version, stay_id, hours, risk FROM scores ORDER BY ALL": 1e-9,
        "SELECT model, stay_id, hours, rank, input, reason, value, log_odds FROM reasons ORDER BY ALL": 1e-5,
    }
    expected = {query: Output(out).sql(query) for query in queries}
    study, labs = load_study(preset, settings), pl.read_parquet(data / "hf_f_lab_procedure.parquet")
    labs[:5].write_parquet(data / "hf_f_lab_procedure.parquet")
    labs[5:].write_parquet(data / "hf_f_lab_procedure_late.parquet")
    Pipeline(study, out, data).run()
    bedwatch.score_patients(study, TableStore(out), afresh=True)
    for query, tolerance in queries.items():
        pd.testing.assert_frame_equal(Output(out).sql(query), expected[query], rtol=tolerance, atol=tolerance)
