"""Tracking on a real MLflow server, and exported pyfunc models. conftest.py disables MLflow's telemetry."""

import json
import os
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.dataset as ds
import pytest

import bedwatch
from bedwatch import BedwatchError
from bedwatch.registry.model_files import load_model
from bedwatch.stages.mlflow_import import import_mlflow
from bedwatch.storage.spark_tables import set_session_properties
from commands import SECRET, list_files_with, run_command
from servers import HOST, Servers, find_free_port, wait_for_port
from shell import ROOT, run_subprocess

STAY_KEY = ["hospital_id", "stay_id"]
KEY = [*STAY_KEY, "hours"]
PEWS_ONLY = ["models.ward_ann=null", "split.test_share=0.3"]


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading a model prepends its code
    return import_mlflow()


def build_guarded_environment(mlflow, log):
    """Return the variables of a subprocess that has MLflow, and refuses and logs any request beyond loopback."""
    paths = [ROOT / "tests/network_guard", Path(mlflow.__file__).parents[1]]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "NETWORK_GUARD_LOG": str(log)}


def test_importing_mlflow_disables_its_telemetry(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")
    assert import_mlflow().environment_variables.MLFLOW_DISABLE_TELEMETRY.get() is True


def test_without_mlflow_an_export_is_refused_and_a_run_completes(ward, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(BedwatchError, match="install bedwatch with its extra `mlflow`"):
        bedwatch.export_model(ward.store, "pews", tmp_path / "model")
    store = bedwatch.TableStore(shutil.copytree(ward.store.output_directory, tmp_path / "out"))
    study = bedwatch.load_study("ward", [*PEWS_ONLY, f"mlflow.tracking_uri=http://user:{SECRET}@{HOST}"])
    assert "Not logged to MLflow: MLflow is not installed" in bedwatch.train_models(study, store).notes[-1]
    assert SECRET not in repr(study) + str(store.read_table("runs").to_pylist())
    assert not list_files_with(store.output_directory / "models")


@pytest.mark.slow
def test_a_fit_is_logged_once_without_patient_data_even_after_an_outage(mlflow, ward_data, tmp_path):
    data = shutil.copytree(ward_data, tmp_path / f"data-{SECRET}")
    for file in data.glob("*.parquet"):
        rows = pl.read_parquet(file)
        ids = (pl.format(f"{SECRET}{{}}", name).alias(name) for name in ("stay_id", "patient_id") if name in rows)
        rows.with_columns(ids).write_parquet(file)
    port, store = find_free_port(), bedwatch.TableStore(tmp_path / "out")
    uri, report = f"http://{HOST}:{port}", "report={single_stays: true, identify: true}"
    study = bedwatch.load_study("ward", [*PEWS_ONLY, f"mlflow.tracking_uri={uri}", report])
    result = bedwatch.run_pipeline(study, store, data=data)
    assert "Not logged to MLflow: MlflowException" in result.notes[-1]
    assert SECRET in result.report_path.read_text()

    (directory := tmp_path / "server").mkdir()
    with Servers() as servers:
        servers.start(
            f"python -m mlflow server --host {HOST} --port {port} --workers 1 --backend-store-uri sqlite:///runs.db",
            directory,
            MLFLOW_DISABLE_TELEMETRY="true",
            MLFLOW_MODEL_CATALOG_URI="",
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
            **build_guarded_environment(mlflow, log := tmp_path / "guard.log"),
        )
        wait_for_port(port)
        for _ in range(2):
            assert not any("MLflow" in note for note in bedwatch.run_pipeline(study, store).notes)
        client = mlflow.MlflowClient(uri)
        experiment_ids = [client.get_experiment_by_name("bedwatch-ward").experiment_id]
        (run,) = client.search_runs(experiment_ids)
        assert (run.info.status, run.data.tags["bedwatch.model_version"]) == ("FINISHED", result.model_versions["pews"])
        assert run.data.params["split.test_share"] == "0.3"
        auroc = result.headline_metrics["pews"]["AUROC over all periods"]
        assert [metric.value for metric in client.get_metric_history(run.info.run_id, "prospective/auroc")] == [auroc]
        assert run.data.metrics["prospective/auroc_low"] < auroc
        assert "prospective/alarms_per_100_days" in run.data.metrics

        other_study = bedwatch.load_study("ward", [*PEWS_ONLY, f"mlflow.tracking_uri={uri}", "split.seed=1"])
        bedwatch.train_models(other_study, store, promote=False)
        assert {run.data.params["split.seed"] for run in client.search_runs(experiment_ids)} == {"0", "1"}
    (logged_report,) = directory.rglob("report.html")
    assert f"{auroc:.3f}" in logged_report.read_text()
    assert "Single stays" not in logged_report.read_text()
    assert not list_files_with(directory)
    assert {line.split()[0] for line in log.read_text().splitlines()} == {"loaded"}


def read_first_stays(pipeline, model, stay_count=12):
    """Return the feature rows of some scored stays, shuffled, and their stored scores."""
    scores = pipeline.store.read_table("scores", [*KEY, "risk", "alert"], ds.field("model") == model).to_pandas()
    stay_ids = sorted(set(scores["stay_id"]))[:stay_count]
    table = bedwatch.load_model(pipeline.store, model).feature_table
    features = pipeline.store.read_table(table, None, ds.field("stay_id").isin(stay_ids))
    return features.take(np.random.default_rng(0).permutation(len(features))), scores[scores["stay_id"].isin(stay_ids)]


def group_stays(features):
    groups = {key: rows.to_dict("records") for key, rows in features.to_pandas().groupby(STAY_KEY)}
    return pd.DataFrame({"features": list(groups.values())}, pd.MultiIndex.from_tuples(groups, names=STAY_KEY))


def assert_same_scores(scores, expected):
    scores, expected = (frame.sort_values(KEY, ignore_index=True)[expected.columns] for frame in (scores, expected))
    assert len(expected) > 10
    pd.testing.assert_frame_equal(scores.astype(expected.dtypes), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("cohort", "model"),
    [
        ("picu", "ensemble"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("picu", "cim"), ("ward", "ward_ann"), ("nicu", "deeppbs"), ("nicu", "sepsis")]
        ),
    ],
)
def test_an_exported_model_gives_the_stored_scores(mlflow, cohort, model, request, tmp_path):
    pipeline = request.getfixturevalue(cohort)
    output = run_command(
        "models", "export", model, "--out", pipeline.store.output_directory, "--to", tmp_path / "model"
    )
    loaded = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    assert f"Exported {model} {loaded.metadata.metadata['model_version']}" in output
    features, expected = read_first_stays(pipeline, model)
    scores = loaded.predict(group_stays(features)).explode(["hours", "risk", "alert"]).dropna()
    assert_same_scores(scores.reset_index(), expected)


@pytest.fixture(scope="module")
def exported(picu, tmp_path_factory):
    bedwatch.export_model(picu.store, "ensemble", directory := tmp_path_factory.mktemp("export"))
    return directory


def test_an_export_is_private_and_has_no_fingerprints_sources_or_pickles(picu, exported):
    assert stat.S_IMODE(exported.stat().st_mode) == 0o700
    assert len(load_model(picu.store.output_directory, "ensemble").fit.population.fingerprints)
    stripped = load_model(exported / "data/fit", "ensemble")
    assert (stripped.fit.population, list(stripped.provenance.study)) == (None, ["models"])
    assert not list(exported.rglob("*.pkl"))
    assert "bedwatch" not in (exported / "requirements.txt").read_text()
    with pytest.raises(BedwatchError, match="already exists"):
        bedwatch.export_model(picu.store, "ensemble", exported)


def test_each_input_row_is_scored_alone_and_invalid_rows_are_refused(mlflow, picu, exported):
    loaded = mlflow.pyfunc.load_model(str(exported))
    stays = sorted(group_stays(read_first_stays(picu, "ensemble")[0])["features"], key=len)
    stay = sorted(stays[-1], key=lambda row: row["hours"])
    adult = [row | {"age_years": 70} for row in stay]
    whole, prefix, outside, empty = loaded.predict(pd.DataFrame({"features": [stay, stay[:3], adult, []]}))["risk"]
    assert (len(whole), prefix, outside, empty) == (len(stay), pytest.approx(whole[:3], rel=1e-5), [], [])

    for value, message in (
        (stay + stays[0], "rows of several stays"),
        (stay[0], "must be a list of one stay's feature rows"),
        ([{name: value for name, value in stay[0].items() if name != "lactate_last"}], "have no lactate_last"),
        ([stay[0] | {"lactate_last": SECRET}], "lack the column types of period_features$"),
    ):
        with pytest.raises(BedwatchError, match=message):
            loaded.predict(pd.DataFrame({"features": [value]}))


@pytest.mark.slow
def test_an_export_runs_on_its_bundled_code_and_sends_no_request(mlflow, picu, exported, tmp_path):
    features, expected = read_first_stays(picu, "ensemble", 1)
    (tmp_path / "stay.json").write_text(json.dumps(features.to_pylist(), default=str))
    source = f"""
import json, sys, mlflow, pandas
stays = pandas.DataFrame({{"features": [json.load(open({str(tmp_path / "stay.json")!r}))]}})
risks = mlflow.pyfunc.load_model({str(exported)!r}).predict(stays)["risk"][0]
print(json.dumps([sys.modules["bedwatch"].__file__, "ray" in sys.modules, risks]))
"""
    result = run_subprocess(sys.executable, "-c", source, **build_guarded_environment(mlflow, tmp_path / "guard.log"))
    assert result.returncode == 0, result.stderr
    package_file, has_ray, risks = json.loads(result.stdout)
    assert Path(package_file).is_relative_to(exported) and not has_ray
    assert risks == pytest.approx(expected.sort_values("hours")["risk"].tolist(), rel=1e-5)
    assert "refused" not in (tmp_path / "guard.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("cohort", "model"), [("picu", "ensemble"), ("nicu", "deeppbs")])
def test_a_spark_udf_gives_the_stored_scores_of_a_model_that_looks_back(
    mlflow, spark, cohort, model, request, tmp_path
):
    from pyspark.sql import functions as F

    pipeline = request.getfixturevalue(cohort)
    bedwatch.export_model(pipeline.store, model, tmp_path / "model")
    features, expected = read_first_stays(pipeline, model)
    predict = mlflow.pyfunc.spark_udf(spark, str(tmp_path / "model"))
    stays = spark.createDataFrame(features).groupBy(*STAY_KEY).agg(F.collect_list(F.struct("*")).alias("features"))
    scores = stays.withColumn("scores", predict("features"))
    scores = scores.select(*STAY_KEY, F.inline(F.arrays_zip("scores.hours", "scores.risk", "scores.alert")))
    with set_session_properties(spark, {"spark.sql.execution.arrow.maxRecordsPerBatch": "5"}):
        assert_same_scores(scores.toPandas(), expected)
