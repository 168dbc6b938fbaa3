"""The commands' exit codes, messages and processes."""

import json
import re
import shutil
import time
from contextlib import suppress

import psutil
import pytest

from bedwatch.storage.tables import TableStore
from bedwatch.study.loading import load_study
from commands import ON_SPARK, run_command
from servers import filter_non_loopback, list_addresses
from shell import BIN, ROOT, VENV_ENVIRONMENT, assert_one_line_error, run_subprocess


def test_a_missing_directory_file_column_or_model_gives_a_one_line_error(extract, tmp_path):
    def get_error(*arguments):
        (line,) = run_command(*arguments, "picu", "--out", tmp_path / "out", exit_code=1).strip().splitlines()
        return line

    data = extract.add_stay().write()
    assert "--data" in get_error("run")
    assert "no such directory" in get_error("run", "--data", tmp_path / "nowhere")
    assert "holds no fitted 'ensemble' model" in get_error("run", "--data", data, "--models-from", tmp_path)
    assert "did you mean 'cim'" in get_error("run", "--data", data, "--model", "cin")
    assert "featurize" in get_error("train")
    assert "no fitted 'ensemble' model" in get_error("score")
    assert "bedwatch score" in get_error("evaluate")
    (data / "hf_f_encounter.csv").write_text("encounter_id,patient_id\n")
    assert "hf_f_encounter.csv has no column hospital_id" in get_error("run", "--data", data)
    (data / "hf_d_unit.csv").unlink()
    assert "no CSV or Parquet file for hf_d_unit" in get_error("run", "--data", data)


def test_spark_without_java_gives_a_one_line_error(extract, tmp_path):
    run = ("bedwatch", "run", "picu", "--out", tmp_path / "out", *ON_SPARK, "--data", extract.add_stay().write())
    assert_one_line_error(run_subprocess(*run, PATH=str(BIN), JAVA_HOME=""), "Spark needs Java 25")
    assert_one_line_error(run_subprocess(*run, JAVA_HOME=str(tmp_path)), "none in JAVA_HOME")


def test_an_error_in_an_ingest_task_gives_a_one_line_error(extract, tmp_path):
    data = extract.add_stay().write()
    (data / "hf_f_medication_2.csv").write_text("encounter_id\n1\n")
    assert_one_line_error(
        run_subprocess("bedwatch", "ingest", "picu", "--data", data, "--out", tmp_path / "out"),
        "hf_f_medication_2.csv has no column",
    )
    assert TableStore(tmp_path / "out").list_tables() == []


@pytest.mark.slow
def test_spark_submit_works_in_any_host_time_zone(extract, tmp_path):
    data = extract.add_stay(end=12).add_vital("Heart Rate", 90, "bpm", 7).write()
    (tmp_path / "study.yaml").write_text(f"extends: picu\ndata: {data.name}\n")
    result = run_subprocess(
        "spark-submit", "jobs/featurize.py", tmp_path / "study.yaml", "--out", tmp_path / "out", TZ="Asia/Kolkata"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    query = "SELECT started_at::TEXT AS started, hours, heart_rate_mean FROM period_features ORDER BY hours"
    assert run_subprocess(
        "bedwatch", "sql", "--out", tmp_path / "out", "--format", "csv", query
    ).stdout.splitlines() == [
        "started,hours,heart_rate_mean",
        "2015-03-20 08:00:00+00,6.0,",
        "2015-03-20 08:00:00+00,12.0,90.0",
    ]


@pytest.mark.slow
def test_the_demo_binds_only_to_loopback_and_leaves_no_process(tmp_path):
    addresses, processes = set(), set()
    with (tmp_path / "log").open("w+") as log:
        demo = psutil.Popen(
            ["bedwatch", "demo", "--out", tmp_path / "out"], env=VENV_ENVIRONMENT, stdout=log, stderr=log
        )
        while demo.poll() is None:
            with suppress(psutil.Error):
                processes.update(current_processes := [demo, *demo.children(recursive=True)])
                addresses |= list_addresses(current_processes)
            time.sleep(0.3)
    output = (tmp_path / "log").read_text()
    assert demo.returncode == 0, output
    assert "4,000 simulated stays" in output
    names = [name for preset in ("picu", "nicu", "ward") for name in load_study(preset).models]
    assert [name for name in names if f"evaluate  {name} on" not in output] == []
    assert "AUROC over all periods" in output
    links = re.findall('href="(.*?)"', (tmp_path / "out/index.html").read_text())
    assert [(tmp_path / "out" / link).is_file() for link in links] == [True] * 6
    assert re.findall(r"census\.html: (\d+) in now", output) == ["30", "8", "30"]
    assert {"java", "raylet", "gcs_server"} <= {name for name, _ in addresses}
    assert any(name.startswith("ray::RayTrainW") for name, _ in addresses)
    assert filter_non_loopback(addresses) == []
    _, alive = psutil.wait_procs(processes, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_sql_reads_any_table_and_escapes_csv_formulas(picu):
    def run_sql(query, *options):
        return run_subprocess("bedwatch", "sql", "--out", picu.store.output_directory, *options, query)

    retained_count = picu.runs[0].counts["kept"]
    count_query = """SELECT (SELECT count(*) FROM events) + (SELECT count(*) FROM spans WHERE kind = 'drug')
                            + count(*) AS n FROM stays"""
    assert run_sql(count_query).stdout.split() == ["n", str(retained_count)]
    assert run_sql("SELECT '=1+1' AS a, -2 AS b", "--format", "csv").stdout == "a,b\n'=1+1,-2\n"
    assert "only the first 1,000 rows" in run_sql("FROM scores").stdout
    assert_one_line_error(run_sql("SELECT riks FROM scores"), '"risk"')


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("arrays.safetensors", "x", "is damaged"),
        ("model.json", json.dumps({"format_version": 99}), "from a later bedwatch"),
    ],
)
def test_an_unreadable_model_gives_a_one_line_error(picu, tmp_path, file, content, message):
    shutil.copytree(picu.store.output_directory / "models", tmp_path / "models")
    next(tmp_path.glob(f"models/ensemble/*/{file}")).write_text(content)
    assert_one_line_error(run_subprocess("bedwatch", "score", "picu", "--out", tmp_path), message)


def test_ensure_java_prints_the_install_command_if_it_cannot_install(tmp_path):
    for name, script in {"id": "echo 1000", "sudo": "exit 1", "apt-get": "exit 1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "sed").symlink_to(shutil.which("sed"))
    assert_one_line_error(
        run_subprocess(ROOT / "scripts/ensure-java", PATH=str(tmp_path), JAVA_HOME=""), "apt-get install -qy openjdk-25"
    )


def test_models_and_training_import_no_unneeded_engine():
    script = "import sys, {}; print(sorted({{'pyspark', 'ray', 'torch'}} & set(sys.modules)))"
    assert run_subprocess("python", "-c", script.format("bedwatch.models.cim.model")).stdout == "[]\n"
    assert (
        run_subprocess("python", "-c", script.format("bedwatch.stages, bedwatch.training.ray_train")).stdout
        == "['ray', 'torch']\n"
    )
