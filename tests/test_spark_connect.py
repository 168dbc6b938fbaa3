"""The whole pipeline on a Spark Connect server with a Hive metastore, on loopback."""

import sys

import pytest
from pandas.testing import assert_frame_equal

import bedwatch
from bedwatch.backends.spark_session import get_spark_session
from bedwatch.simulation.ward import simulate_ward
from commands import SECRET, list_files_with, run_command
from deliveries import assert_same_tables, count_recomputed_stays, run_scoring
from servers import HOST, QUICK_JIT, Servers, find_free_port, wait_for_port

pytestmark = pytest.mark.xdist_group("connect")


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def remote(server_directory):
    properties = {
        "connect.grpc.binding.address": HOST,
        "connect.grpc.binding.port": (port := find_free_port()),
        "driver.extraJavaOptions": QUICK_JIT,
        "driver.host": HOST,
        "driver.bindAddress": HOST,
        "sql.catalogImplementation": "hive",
        "sql.session.timeZone": "America/New_York",
    }
    options = " ".join(f"--conf spark.{key}={value}" for key, value in properties.items())
    with Servers() as servers:
        command = (
            f"spark-submit --master local[2] {options} --class org.apache.spark.sql.connect.service.SparkConnectServer"
        )
        servers.start(
            command, server_directory, SPARK_LOCAL_IP=HOST, PYSPARK_PYTHON=sys.executable, OMP_NUM_THREADS="1"
        )
        wait_for_port(port)
        yield f"sc://{HOST}:{port}"


@pytest.fixture(scope="module")
def session(remote):
    session = get_spark_session(bedwatch.load_study("ward", [f"spark.remote={remote}"]).spark)
    yield session
    session.stop()  # which takes PySpark out of Connect mode


@pytest.mark.slow
def test_the_whole_pipeline_in_a_catalogue(remote, session, server_directory, tmp_path):
    simulate_ward(data := tmp_path / "data", 150, seed=2, event_factor=80)
    arguments = ("run", "ward", "--data", data, "--model", "pews", "--set", "split.test_share=0.3")
    run_command(*arguments, "--out", tmp_path / "local")
    run_command(
        *arguments, "--out", tmp_path / "out", "--catalog", "spark_catalog.risk", "--set", f"spark.remote={remote}"
    )

    assert not (tmp_path / "out/tables").exists()
    assert (server_directory / "metastore_db").is_dir()
    by_spark = session.table("risk.scores").toPandas().drop(columns=["model_version", "scored_for"])
    local = bedwatch.Output(tmp_path / "local").table("scores")[by_spark.columns]
    assert_frame_equal(
        *(rows.sort_values(["stay_id", "hours"], ignore_index=True) for rows in (by_spark, local)), check_dtype=False
    )
    queries = (
        "SELECT stay_id, started_at FROM stays ORDER BY ALL",
        "SELECT metric, stratum, period, value FROM metrics ORDER BY ALL",
    )
    for query in queries:
        outputs = (bedwatch.Output(bedwatch.TableStore(tmp_path / name, spark=session)) for name in ("out", "local"))
        assert_frame_equal(*(output.sql(query) for output in outputs))


@pytest.mark.slow
@pytest.mark.parametrize("location", ["catalog", "table_root", "output_directory"])
def test_increments_maintenance_and_erasure(picu, session, server_directory, extract, tmp_path, location):
    options = {"catalog": "service", "table_root": (server_directory / "root").as_uri()}
    directory = None if location == "catalog" else tmp_path / "out"
    store = bedwatch.TableStore(
        directory, spark=session, **{key: value for key, value in options.items() if key == location}
    )
    extract.add_stay(1).add_stay(SECRET, person=SECRET, end=None, outcome=None).add_vital(
        "Heart Rate", 90, "bpm", 1, stay=SECRET
    )
    run_scoring(picu, extract.write(), store, ["cim"])
    pipeline = run_scoring(
        picu, extract.add_stay(2).add_vital("Heart Rate", 190, "bpm", 7, stay=SECRET).write(), store, ["cim"]
    )
    assert set(count_recomputed_stays(pipeline).values()) == {2}
    assert_same_tables(store, run_scoring(picu, extract.directory, tmp_path / "local", ["cim"]).store)

    assert bedwatch.compact_tables(store).removed_file_count > 0
    assert bedwatch.forget_patient(store, SECRET, drop_history=True).stay_count == 1
    assert count_recomputed_stays(run_scoring(picu, extract.directory, store, ["cim"])) == {}
    assert set(store.read_table("scores")["stay_id"].to_pylist()) == {"1", "2"}
    for directory in (store.output_directory, server_directory / "spark-warehouse", server_directory / "root"):
        assert list_files_with(directory) == []


def test_a_server_that_does_not_answer_is_one_line(small_picu_data, tmp_path):
    arguments = ("ingest", "picu", "--data", small_picu_data, "--out", tmp_path)
    message = run_command(
        *arguments, "--set", f"spark.remote=sc://{HOST}:{find_free_port()}/;token={SECRET}", exit_code=1
    )
    assert ("no Spark Connect server answers" in message, SECRET in message) == (True, False)
