"""Kills, interrupts, a full disk and other writers, through the commands and on both backends."""

import shutil
import signal
import subprocess
import threading
from contextlib import suppress

import psutil
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from deltalake.exceptions import DeltaError
from filelock import FileLock

from bedwatch import Output
from commands import ON_SPARK, read_files, run_command
from deliveries import assert_same_tables
from servers import filter_non_loopback, list_addresses, wait_until
from shell import VENV_ENVIRONMENT, assert_one_line_error, run_subprocess

SPARK = pytest.param(ON_SPARK, id="spark", marks=pytest.mark.slow)
BACKENDS = [pytest.param((), id="local"), SPARK]


def list_arguments(picu, data, out):
    return "picu", "--data", data, "--out", out, "--models-from", picu.store.output_directory, "--model", "cim"


def update_scores(picu, data, out, *options):
    return "".join(run_command(stage, *list_arguments(picu, data, out), *options) for stage in ("featurize", "score"))


def start_command(tmp_path, *arguments):
    with (tmp_path / "output.txt").open("w") as output:
        # A background job inherits an ignored SIGINT, which a terminal's does not.
        command = ["env", "--default-signal=INT", "bedwatch", *map(str, arguments)]
        return psutil.Popen(command, env=VENV_ENVIRONMENT, stdout=output, stderr=subprocess.STDOUT)


def find_children(parent, text):
    matches = []
    for process in parent.children(recursive=True):
        with suppress(psutil.Error):
            matches += [process] * (text in " ".join(process.cmdline()))
    return matches


def assert_exited(processes, timeout=30):
    _, alive = psutil.wait_procs(processes, timeout=timeout)
    assert [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def list_commits(out):
    return sorted(out.glob("*/*/_delta_log/*.json"), key=lambda file: file.stat().st_mtime_ns)


def copy_before_commit(out, commit_count, copy):
    """Copy `out` as a kill would leave it after `commit_count` commits. The later commits' data files are orphans."""
    shutil.copytree(out, copy)
    for commit in list_commits(out)[commit_count:]:
        for file in (copy / commit.parent.relative_to(out)).glob(f"*{commit.stem}*"):
            file.unlink()
    return copy


def count_rows(out):
    names = Output(out).names()
    return [len(Output(out).table(name)) for name in ("stays", "records", "outcomes", "rejects") if name in names]


def write_second_delivery(extract):
    return extract.add_stay(1, end=30, outcome="Expired").add_stay(3).add_vital("Heart Rate", 9999, "bpm", 7).write()


@pytest.fixture
def first_delivery(extract):
    return extract.add_stay(1, end=None, outcome=None).add_stay(2).add_vital("Heart Rate", 90, "bpm", 1).write()


@pytest.mark.parametrize("is_first_run", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize("options", BACKENDS)
def test_a_run_that_is_killed_between_any_two_commits_rolls_forward(
    picu, extract, first_delivery, tmp_path, options, is_first_run
):
    out = tmp_path / "out"
    if not is_first_run:
        update_scores(picu, first_delivery, out)
    earlier_count, data = len(list_commits(out)), write_second_delivery(extract)
    update_scores(picu, data, out, *options)
    update_scores(picu, data, clean := tmp_path / "clean")
    commit_counts = range(earlier_count + 1, len(list_commits(out)))
    assert len(commit_counts) > 12
    for commit_count in commit_counts:
        killed = copy_before_commit(out, commit_count, tmp_path / f"killed-{commit_count}")
        assert count_rows(killed) in ([] if is_first_run else [2, 2, 0, 0], [3, 3, 1, 2])
        update_scores(picu, data, killed)
        assert_same_tables(killed, clean)


def test_a_killed_delivery_that_is_then_withdrawn_leaves_nothing(picu, first_delivery, tmp_path):
    update_scores(picu, first_delivery, out := tmp_path / "out")
    before, encounters = shutil.copytree(out, tmp_path / "before"), (first_delivery / "hf_f_encounter.csv").read_text()
    header, _, second_stay = encounters.splitlines()
    (late := first_delivery / "hf_f_encounter_late.csv").write_text(f"{header}\n9{second_stay}\n")
    run_command("ingest", *list_arguments(picu, first_delivery, out))
    killed = copy_before_commit(out, len(list_commits(out)) - 1, tmp_path / "killed")
    assert (DeltaTable(killed / "tables/stays").count(), count_rows(killed)[0]) == (3, 2)

    late.unlink()
    run_command("vacuum", "--out", killed, "--keep-days", 0)
    run_command("compact", "--out", killed)
    assert_same_tables(killed, before)
    run_command(
        "forget",
        Output(killed).table("stays", stay_id="1")["patient_id"].item(),
        "--yes",
        "--out",
        erased := shutil.copytree(killed, tmp_path / "erased"),
    )
    assert list(Output(erased).table("stays")["stay_id"]) == list(Output(erased).table("records")["stay_id"]) == ["2"]
    update_scores(picu, first_delivery, killed)
    assert DeltaTable(killed / "tables/stays").count() == 2
    assert_same_tables(killed, before)


@pytest.mark.parametrize("options", BACKENDS)
@pytest.mark.parametrize("table", ["tables/records", pytest.param("tables/scores", marks=pytest.mark.slow)])
def test_a_killed_driver_leaves_no_process_and_the_next_run_equals_a_clean_one(
    picu, small_picu_data, tmp_path, options, table
):
    arguments = ("run", *list_arguments(picu, small_picu_data, out := tmp_path / "out"))
    driver = start_command(tmp_path, *arguments, *options)
    wait_until(lambda: (out / table).exists(), 300)
    children = driver.children(recursive=True)
    driver.kill()
    assert_exited([driver, *children])
    run_command(*arguments)
    run_command("run", *list_arguments(picu, small_picu_data, tmp_path / "clean"))
    assert_same_tables(out, tmp_path / "clean")


@pytest.mark.slow
def test_a_killed_executors_tasks_run_again(picu, small_picu_data, tmp_path):
    out, master = tmp_path / "out", "spark.master=local-cluster[2,1,1024]"
    driver = start_command(tmp_path, "run", *list_arguments(picu, small_picu_data, out), "--set", master)
    for table in ("ledger/entries", "tables/period_features"):
        wait_until(lambda table=table: (out / table).exists(), 300)
        wait_until(lambda: find_children(driver, "CoarseGrainedExecutorBackend"))[0].kill()
    assert driver.wait(600) == 0, (tmp_path / "output.txt").read_text()
    run_command("run", *list_arguments(picu, small_picu_data, tmp_path / "clean"))
    assert_same_tables(out, tmp_path / "clean")


@pytest.mark.slow
def test_an_interrupt_stops_spark_and_leaves_the_tables_as_they_were(picu, tmp_path):
    out = shutil.copytree(picu.store.output_directory, tmp_path / "out")
    driver = start_command(tmp_path, "ingest", "picu", "--out", out, "--afresh", *ON_SPARK)
    wait_until(lambda: find_children(driver, "pyspark.daemon"))
    children = driver.children(recursive=True)
    addresses = list_addresses(children)
    assert ("java" in {name for name, _ in addresses}, filter_non_loopback(addresses)) == (True, [])
    driver.send_signal(signal.SIGINT)
    exit_code, output = driver.wait(60), (tmp_path / "output.txt").read_text().strip()
    assert (exit_code, output) == (130, "bedwatch: stopped; the tables are as the last whole stage left them")
    assert_exited(children)
    assert_same_tables(out, picu.store, excluded=())


@pytest.mark.parametrize("options", BACKENDS)
def test_optimize_and_vacuum_by_another_tool_during_increments_change_no_row(
    picu, extract, first_delivery, tmp_path, options
):
    update_scores(picu, first_delivery, out := tmp_path / "out")
    update_scores(picu, extract.add_stay(4).write(), out)
    is_finished = threading.Event()

    def optimize_tables():
        while not is_finished.wait(0.05):
            for path in out.glob("*/*/_delta_log"):
                with suppress(DeltaError):
                    DeltaTable(path.parent).optimize.compact()

    (thread := threading.Thread(target=optimize_tables)).start()
    try:
        for stay in (5, 6):
            assert "for 1 new or changed stays" in update_scores(picu, extract.add_stay(stay).write(), out, *options)
    finally:
        is_finished.set()
        thread.join()
    for path in out.glob("*/*/_delta_log"):
        DeltaTable(path.parent).optimize.compact()
        DeltaTable(path.parent).vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert update_scores(picu, extract.directory, out).count("up to date") == 3
    update_scores(picu, extract.directory, tmp_path / "clean")
    assert_same_tables(out, tmp_path / "clean")


@pytest.mark.parametrize("table", ["stays", "period_features", "scores"])
def test_a_users_write_is_recomputed_and_their_added_table_is_untouched(picu, first_delivery, tmp_path, table):
    update_scores(picu, first_delivery, out := tmp_path / "out")
    clean = shutil.copytree(out, tmp_path / "clean")
    write_deltalake(out / "tables/notes", pa.table({"stay_id": ["1"]}))
    notes = read_files(out / "tables/notes")
    DeltaTable(out / "tables" / table).update({"patient_id": "'edited'"})
    assert set(Output(out).table(table)["patient_id"]) == {"edited"}
    update_scores(picu, first_delivery, out)
    assert_same_tables(out, clean, excluded=("runs", "notes"))
    assert read_files(out / "tables/notes") == notes


@pytest.mark.parametrize("options", BACKENDS)
def test_a_full_disk_is_one_line_and_loses_nothing(picu, small_picu_data, first_delivery, tmp_path, options):
    if run_subprocess("unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "none", tmp_path).returncode:
        pytest.skip("this host allows no mount namespace")
    update_scores(picu, first_delivery, before := tmp_path / "before")
    (mount := tmp_path / "mount").mkdir()
    free_bytes = 400_000
    size = free_bytes + sum(4096 + len(content) for content in read_files(before).values())
    arguments = list_arguments(picu, small_picu_data, mount)
    script = 'mount -t tmpfs -o size=$1 none $2 && cp -a $3/. $2 && "${@:5}"; status=$?; cp -a $2 $4; exit $status'
    command = ("bedwatch", "featurize", *arguments, "--set", "missing_files=delete", *options)
    result = run_subprocess(
        "unshare",
        "--map-root-user",
        "--mount",
        "bash",
        "-c",
        script,
        "-",
        size,
        mount,
        before,
        out := tmp_path / "out",
        *command,
    )
    assert_one_line_error(result, "bedwatch: the disk is full")
    assert_same_tables(out, before, excluded=())
    update_scores(picu, small_picu_data, out, "--set", "missing_files=delete")
    update_scores(picu, small_picu_data, tmp_path / "clean")
    assert_same_tables(out, tmp_path / "clean")


def test_a_misread_delivery_changes_no_table(picu, extract, first_delivery, tmp_path):
    update_scores(picu, first_delivery, out := tmp_path / "out")
    before = read_files(out)
    for hour in range(200):
        extract.add_vital("Heart Rate", 9999, "bpm", hour / 10)
    assert "were rejected" in run_command("ingest", *list_arguments(picu, extract.write(), out), exit_code=1)
    assert read_files(out) == before


def test_a_second_writer_is_refused_and_a_reader_is_not(picu, first_delivery, tmp_path):
    update_scores(picu, first_delivery, out := tmp_path / "out")
    with FileLock(out / ".lock"):
        assert "another bedwatch run is writing" in run_command("run", "picu", "--out", out, exit_code=1)
        assert run_command("sql", "--out", out, "SELECT count(*) AS n FROM stays").split() == ["n", "2"]
