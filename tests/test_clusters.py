"""Object storage, and Spark and Ray clusters whose nodes share no directory and lack bedwatch. All on loopback."""

import os
import secrets
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pandas.testing import assert_frame_equal

import bedwatch
from bedwatch.notebook import Output
from bedwatch.progress import Progress
from bedwatch.simulation.nicu import simulate_nicu
from bedwatch.stages import Pipeline
from bedwatch.storage.paths import list_directory, parse_path, write_atomically
from bedwatch.storage.tables import TableStore
from deliveries import assert_same_tables, count_recomputed_stays, run_scoring
from extracts import SMALL_PICU
from servers import HOST, Servers, create_virtualenv, find_free_port, wait_for_port, wait_until
from shell import BIN, ROOT, assert_one_line_error, run_subprocess


@pytest.fixture
def servers():
    with Servers() as servers:
        yield servers


@pytest.fixture(scope="module")
def object_store():
    with Servers() as servers, pytest.MonkeyPatch.context() as patched:
        for name, value in (access := servers.start_object_store()).items():
            patched.setenv(name, value)
        yield access


def uploaded(directory, url):
    there = parse_path(url)
    for file in (file for file in directory.rglob("*") if file.is_file()):
        (there / str(file.relative_to(directory))).write_bytes(file.read_bytes())
    return there


@pytest.mark.slow
def test_extracts_tables_and_models_on_object_storage(picu, object_store, extract, tmp_path):
    out = uploaded(picu.store.output_directory / "models", "s3://lake/in service/models").parent
    data = uploaded(
        extract.add_stay(1).add_stay(2, person="two").add_vital("Heart Rate", 90, "bpm", 1).write(), "s3://lake/data"
    )
    Pipeline(picu.study, out, data, ["cim"]).run()
    assert (out / "report.html").is_file()

    late = extract.add_vital("Heart Rate", 190, "bpm", 7).write() / "hf_f_clinical_event.csv"
    write_atomically(data / late.name, late.read_bytes())
    (again := Pipeline(picu.study, out, None, ["cim"])).featurize()
    again.score()
    assert set(count_recomputed_stays(again).values()) == {1}
    here = run_scoring(picu, extract.directory, tmp_path / "out", ["cim"]).store
    assert_same_tables(TableStore(out), here, excluded=("runs", "metrics", "scores"))

    bedwatch.forget_patient(store := TableStore(out), "two", drop_history=True)
    bedwatch.compact_tables(store)
    bedwatch.vacuum_tables(store, 0)
    risks = "SELECT risk FROM scores WHERE stay_id = '1' ORDER BY hours"
    alone, together = (Output(location).sql(risks)["risk"].tolist() for location in (str(out), here.output_directory))
    assert alone == pytest.approx(together, rel=1e-12)
    assert (store.count_rows("scores"), len(list_directory(store.output_directory / "tables" / "scores"))) == (4, 2)
    assert_one_line_error(
        run_subprocess("bedwatch", "ingest", "picu", "--data", data, "--out", "s3://none/out", **object_store),
        "no such bucket",
    )


@pytest.mark.slow
def test_recordings_on_object_storage(nicu, object_store, tmp_path):
    simulate_nicu(tmp_path / "data", 3, seed=1, hours=8)
    there = run_scoring(
        nicu, uploaded(tmp_path / "data", "s3://lake/infants"), parse_path("s3://lake/nicu"), ["deeppbs"]
    )
    assert_same_tables(there.store, run_scoring(nicu, tmp_path / "data", tmp_path / "out", ["deeppbs"]).store)


@pytest.mark.slow
def test_of_two_runs_on_object_storage_one_fails_cleanly(picu, object_store, extract, tmp_path):
    out, data = parse_path("s3://lake/contended"), extract.add_stay(1).write()
    run_scoring(picu, data, out, ["cim"])
    extract.add_stay(2).write()
    barrier = threading.Barrier(2)

    class SynchronizedProgress(Progress):
        def track_stage(self, title):
            barrier.wait(60)  # both have planned on the same versions
            return super().track_stage(title)

    with ThreadPoolExecutor(2) as executor:
        futures = [
            executor.submit(bedwatch.ingest_sources, picu.study, TableStore(out), progress=SynchronizedProgress())
            for _ in range(2)
        ]
    errors = [str(error) for future in futures if (error := future.exception())]
    assert errors == [f"another bedwatch run is writing to {out}"]
    assert_same_tables(
        run_scoring(picu, data, out, ["cim"]).store, run_scoring(picu, data, tmp_path / "clean", ["cim"]).store
    )


@pytest.mark.slow
def test_the_jobs_by_spark_submit_and_ray_job_submit(picu, picu_data, object_store, servers, tmp_path):
    python, scratch = create_virtualenv(tmp_path / "node"), servers.enter_context(tempfile.TemporaryDirectory())
    spark_port, ray_port, jobs_port, agent_port = (find_free_port() for _ in range(4))
    node = {
        "SPARK_LOCAL_IP": HOST,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": scratch,  # Ray's sockets need short paths
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "GLOO_SOCKET_IFNAME": "lo",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    assert "No module named 'bedwatch'" in run_subprocess(python, "-c", "import bedwatch").stderr

    master, deploy = f"spark://{HOST}:{spark_port}", "spark-class org.apache.spark.deploy"
    quiet = {"SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false"}
    servers.start(f"{deploy}.master.Master -h {HOST} -p {spark_port} --webui-port 0", **node, **quiet)
    wait_for_port(spark_port)
    for worker in ("one", "two"):
        servers.start(f"{deploy}.worker.Worker {master} -h {HOST} --webui-port 0 -c 1 -d {tmp_path / worker}", **node)
    data, out = uploaded(picu_data, "s3://lake/picu"), parse_path("s3://lake/cluster")
    study = ("picu", "--out", out, *(word for setting in SMALL_PICU for word in ("--set", setting)))

    def by_spark(job, *more):
        pythons = (
            "--conf",
            f"spark.pyspark.python={python}",
            "--conf",
            f"spark.pyspark.driver.python={BIN / 'python'}",
        )
        result = run_subprocess(
            "spark-submit", "--master", master, *pythons, f"jobs/{job}.py", *study, *more, **node | object_store
        )
        assert result.returncode == 0, result.stdout + result.stderr

    by_spark("featurize", "--data", data)
    assert all(list((tmp_path / worker).glob("app-*")) for worker in ("one", "two"))

    on_node = node | object_store | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    shutil.copy(ROOT / "conf/ray/ray_bootstrap_config.yaml", scratch)
    on_node |= {"HOME": scratch, "RAY_USAGE_STATS_REPORT_URL": ""}
    servers.start(f"{python} {ROOT / 'tests/ray_nodes.py'} {ray_port} {jobs_port} {agent_port}", tmp_path, **on_node)
    wait_for_port(jobs_port)
    wait_for_port(agent_port)
    wait_until(lambda: "2.0 CPU" in run_subprocess("ray", "status", "--address", f"{HOST}:{ray_port}", **node).stdout)
    for directory in ("lib", "conf", "jobs"):
        shutil.copytree(
            ROOT / directory, tmp_path / "checkout" / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
    submit = ("ray", "job", "submit", "--address", f"http://{HOST}:{jobs_port}", "--working-dir", tmp_path / "checkout")
    result = run_subprocess(*submit, "--", "env", "PYTHONPATH=lib", "python", "jobs/train.py", *study, **node)
    assert result.returncode == 0, result.stdout + result.stderr

    by_spark("score")
    by_spark("evaluate")
    for name in ("scores", "reasons"):
        ours, theirs = (
            Output(location).table(name).drop(columns="model_version")
            for location in (out, picu.store.output_directory)
        )
        key = [column for column in ("model", "stay_id", "hours", "input") if column in ours]
        assert_frame_equal(
            ours.sort_values(key, ignore_index=True), theirs.sort_values(key, ignore_index=True), rtol=1e-5, atol=1e-7
        )  # the fixture was fitted without Ray

    nobody = f"{HOST}:{find_free_port()}"
    for stage, setting, message in (
        ("score", f"spark.master=spark://{nobody}", "no Spark master answers"),
        ("train", f"ray.address={nobody}", "no Ray cluster answers"),
        ("train", "split.test_share=0.995", "too few patients"),
    ):
        assert_one_line_error(
            run_subprocess("bedwatch", stage, *study, "--afresh", "--set", setting, **object_store), message
        )
