"""Versions in service, upkeep, and forgetting a patient."""

import shutil
import stat
import subprocess
from datetime import UTC, datetime, timedelta

import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError
from pyspark.errors import PySparkException

import bedwatch
from bedwatch.errors import BedwatchError
from bedwatch.ingest.forgotten import ForgottenPatients
from bedwatch.notebook import Output
from bedwatch.registry.model_files import get_promoted_version
from bedwatch.stages import Pipeline
from bedwatch.storage.runs import Run, get_last_run, list_runs
from bedwatch.storage.tables import TableStore
from bedwatch.storage.transactions import Transaction
from bedwatch.study.loading import load_study
from commands import SECRET, list_files_with, run_command
from deliveries import assert_same_tables, count_recomputed_stays, get_ingest_counts, read_sorted_rows, run_scoring
from extracts import START
from servers import wait_until
from shell import VENV_ENVIRONMENT


def test_a_version_is_compared_promoted_and_rolled_back(nicu, tmp_path):
    out = shutil.copytree(nicu.store.output_directory, tmp_path / "out")
    stage, first = ("nicu", "--out", out, "--model", "crib2"), get_promoted_version(out, "crib2")
    other = ("--set", "alerts.sensitivity=0.3")
    assert "fitted with other settings of alerts" in run_command("run", *stage, *other)
    run_command("train", *stage, *other, "--no-promote")
    [second] = {path.name for path in (out / "models/crib2").iterdir()} - {first, "current"}
    assert get_promoted_version(out, "crib2") == first
    assert {first, second} <= set(run_command("models", "list", "--out", out).split())

    lines = [line.split() for line in run_command("models", "compare", "crib2", second[:8], "--out", out).splitlines()]
    assert ["alerts.sensitivity", "0.3", "0.85"] in lines
    assert ["alerts.per_100_patient_days", "20.0"] in lines
    metrics = pl.DataFrame(nicu.store.read_table("metrics")).filter(
        model="crib2", metric="auroc", protocol="prospective"
    )
    auroc = metrics.filter(pl.col("stratum").is_null(), pl.col("period").is_null())["value"].item()
    assert next(line for line in lines if line[0] == "auroc").count(f"{auroc:.3f}") == 2

    run_command("models", "promote", "crib2", second, "--out", out)
    run_command("score", *stage)
    assert set(Output(out).table("scores", model="crib2")["model_version"]) == {second}
    inputs = Output(out).sql("FROM runs WHERE stage = 'score' AND counts->>'version' = ?", second)
    assert "rolling_features" in inputs["table_versions"].item()

    assert first in run_command("models", "rollback", "crib2", "--out", out)
    assert "no other version" in run_command("models", "rollback", "crib2", "--out", out, exit_code=1)
    assert "names 0 versions" in run_command("models", "promote", "crib2", "../x", "--out", out, exit_code=1)
    run_command("run", *stage, *other, "--retrain")
    assert get_promoted_version(out, "crib2") not in (None, first)


def test_a_model_that_no_longer_fits_the_study_is_refused_before_any_work(picu):
    changes = ["periods.hours=12", "drug_classes={opioids: [morphine]}"]
    with pytest.raises(BedwatchError, match=r"was 6.0 in training and is 12.0 here; the drug class .* --retrain"):
        Pipeline(load_study("picu", changes), picu.store.output_directory).run()


def open_table(store, name, version=None):
    return DeltaTable(store.output_directory / "tables" / name, version)


def test_compaction_and_vacuum_change_no_row_and_make_nothing_stale(picu, extract, tmp_path):
    out = tmp_path / "out"
    for stay in range(4):
        store = run_scoring(
            picu, extract.add_stay(stay).add_vital("Heart Rate", 90, "bpm", 1, stay=stay).write(), out
        ).store
    before, old_version = shutil.copytree(out, tmp_path / "before"), store.get_version("scores")
    assert len(open_table(store, "scores").file_uris()) == 8
    run_command("compact", "--out", out)
    assert [len(open_table(store, name).file_uris()) for name in ("records", "scores")] == [1, 1]
    run_command("vacuum", "--out", out)
    assert len(open_table(store, "scores", old_version).to_pyarrow_dataset().to_table()) == 32
    run_command("vacuum", "--out", out, "--keep-days", 0)
    assert len(list(out.glob("tables/scores/*.parquet"))) == 1

    assert_same_tables(store, before)
    assert count_recomputed_stays(run_scoring(picu, extract.directory, out)) == {}
    assert set(count_recomputed_stays(run_scoring(picu, extract.add_stay(9).write(), out)).values()) == {1}
    assert_same_tables(store, run_scoring(picu, extract.directory, tmp_path / "whole").store)


def test_every_write_carries_its_run_and_no_log_holds_an_id(picu, extract, tmp_path):
    run_scoring(
        picu,
        extract.add_stay(SECRET, person=SECRET).add_stay(1).add_vital("Heart Rate", 90, "bpm", 1).write(),
        out := tmp_path / "out",
    )
    store = run_scoring(picu, extract.add_lab("Sodium", 150, "mEq/L", 7, 8, stay=SECRET).write(), out).store
    assert [file for file in list_files_with(out) if "_delta_log" in file.parts] == []
    commits = [commit for commit in open_table(store, "scores").history() if commit["operation"] != "CREATE TABLE"]
    runs = Output(out).sql("FROM runs WHERE stage = 'score' ORDER BY started_at DESC")
    assert [commit["userMetadata"] for commit in commits] == runs["run_id"].tolist()
    assert commits[0]["operationParameters"]["mode"] == "Append"


@pytest.mark.parametrize("is_on_spark", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_forgotten_patient_leaves_every_file_and_never_returns(picu, extract, tmp_path, spark, is_on_spark):
    stay, out = f"{SECRET}-1", tmp_path / "out"
    extract.add_stay(1).add_stay(stay, person=SECRET, end=None, outcome=None).add_lab(
        "Sodium", 140, "mEq/L", 1, 2, stay=stay
    )
    extract.add_lab("Sodium", 9999, "mEq/L", 3, 4, stay=stay).add_lab("Sodium", 141, "mEq/L", 1, 2, stay=f"{SECRET}-2")
    store = run_scoring(picu, extract.write(), out).store
    open_table(store, "scores").create_checkpoint()
    run_scoring(
        picu,
        extract.add_lab("Sodium", 120, "mEq/L", 1, 2).add_lab("Sodium", 150, "mEq/L", 7, 8, stay=stay).write(),
        out,
    )
    others, before = read_sorted_rows(store, "scores").filter(stay_id="1"), datetime.now(UTC)

    assert "--yes" in run_command("forget", SECRET, "--out", out, exit_code=1)
    assert "no stay has that patient" in run_command("forget", "nobody", "--out", out, "--yes", exit_code=1)
    assert len(Output(out, before).table("stays")) == 2
    assert (
        bedwatch.forget_patient(store, SECRET, drop_history=True, spark=spark if is_on_spark else None).stay_count == 1
    )
    assert list_files_with(out, stay) == []
    assert "issued_scores" in run_command("sql", "--out", out, "--at", before.isoformat(), "FROM scores", exit_code=1)
    assert read_sorted_rows(store, "scores").equals(others)
    versions = [commit["version"] for commit in open_table(store, "scores").history()]
    for version in versions:
        by_spark = spark.read.format("delta").option("versionAsOf", version).load(str(out / "tables/scores"))
        assert (
            by_spark.count()
            == len(by_spark.collect())
            == len(open_table(store, "scores", version).to_pyarrow_dataset().to_table())
            == 8
        )
    with pytest.raises(DeltaError):
        open_table(store, "scores", min(versions) - 1)
    with pytest.raises(PySparkException):
        spark.read.format("delta").option("versionAsOf", min(versions) - 1).load(str(out / "tables/scores")).collect()
    assert count_recomputed_stays(run_scoring(picu, extract.directory, out)) == {}

    # Their next stay's result came before the stay did.
    after = datetime.now(UTC)
    again = run_scoring(picu, extract.add_stay(f"{SECRET}-2", person=SECRET).add_stay(3).write(), out)
    assert list_files_with(out) == []
    assert set(read_sorted_rows(store, "scores")["stay_id"]) == {"1", "3"}
    assert set(Output(out, after).table("scores")["stay_id"]) == {"1"}
    counts = get_ingest_counts(again)
    assert (counts["reasons"], counts["read"], counts["kept"]) == ({"forgotten": 6}, 9, 3)


def test_a_killed_forget_finishes_when_it_is_run_again(picu, extract, tmp_path):
    run_scoring(
        picu,
        extract.add_stay(1).add_stay(SECRET, person=SECRET).add_vital("Heart Rate", 90, "bpm", 1).write(),
        out := tmp_path / "out",
        ["cim"],
    )
    process = subprocess.Popen(["bedwatch", "forget", SECRET, "--out", out, "--yes"], env=VENV_ENVIRONMENT)
    log_size = len(list(out.glob("tables/records/_delta_log/*.json")))
    wait_until(lambda: len(list(out.glob("tables/records/_delta_log/*.json"))) != log_size)
    process.kill()
    process.wait()
    run_command("forget", SECRET, "--out", out, "--yes")
    assert list_files_with(out) == []
    assert count_recomputed_stays(run_scoring(picu, extract.directory, out, ["cim"])) == {}
    assert set(read_sorted_rows(run_scoring(picu, extract.directory, out, ["cim"]).store, "scores")["stay_id"]) == {"1"}


def test_a_patient_who_is_left_only_in_the_issued_scores_can_be_forgotten(picu, extract, tmp_path):
    extract.add_stay(1).add_vital("Heart Rate", 90, "bpm", 1).add_stay(SECRET, person=SECRET, end=None, outcome=None)
    run_scoring(picu, extract.write(), out := tmp_path / "out", ["cim"])
    extract.rows["hf_f_encounter"].pop()
    run_scoring(picu, extract.write(), out, ["cim"])
    run_command("vacuum", "--out", out, "--keep-days", 0)
    assert SECRET in set(Output(out).table("issued_scores")["patient_id"])
    run_command("forget", SECRET, "--out", out, "--yes")
    assert list_files_with(out) == []


def test_a_stay_that_a_delivery_assigns_to_a_forgotten_patient_costs_no_history(picu, extract, tmp_path):
    extract.add_stay(1).add_vital("Heart Rate", 90, "bpm", 1).add_stay(2, person="gone").add_stay(
        SECRET, person="other"
    )
    run_scoring(picu, extract.write(), out := tmp_path / "out", ["cim"])
    run_command("forget", "gone", "--out", out, "--yes")
    before = datetime.now(UTC)
    extract.rows["hf_f_encounter"].pop()
    pipeline = run_scoring(picu, extract.add_stay(SECRET, person="gone").write(), out, ["cim"])
    assert "until `bedwatch forget` is repeated" in pipeline.runs[0].notes[-1]
    assert [set(Output(out, at).table("scores")["stay_id"]) for at in (None, before)] == [{"1"}, {"1", SECRET}]
    run_command("forget", "gone", "--out", out, "--yes")
    assert list_files_with(out) == []


def test_forget_refuses_an_append_only_table_before_any_change(extract, tmp_path):
    run_command("ingest", "picu", "--data", extract.add_stay(1, person="one").write(), "--out", out := tmp_path / "out")
    open_table(TableStore(out), "stays").alter.set_table_properties({"delta.appendOnly": "true"})
    assert "'stays' has delta.appendOnly" in run_command("forget", "one", "--out", out, "--yes", exit_code=1)
    assert len(Output(out).table("records")) == 1


def test_an_earlier_time_does_not_read_a_table_that_was_rebuilt(extract, tmp_path):
    arguments = ("ingest", "picu", "--data", extract.add_stay(1).write(), "--out", out := tmp_path / "out")
    run_command(*arguments)
    before = datetime.now(UTC)
    shutil.rmtree(out / "tables/stays")
    extract.add_stay(2).write()
    run_command(*arguments)
    with pytest.raises(BedwatchError, match="'stays' has been dropped since"):
        Output(out, before).table("stays")


def test_issued_scores_keep_what_was_first_issued(picu, extract, tmp_path):
    def score_at(hours):
        as_of = START.replace(tzinfo=UTC) + timedelta(hours=hours)
        return run_scoring(picu, extract.write(), tmp_path / "out", ["cim"], as_of=as_of).store

    extract.add_stay(1, end=None, outcome=None).add_vital("Heart Rate", 90, "bpm", 1).add_stay(2, end=8).add_stay(
        3, person="three", end=40
    )
    first = read_sorted_rows(score_at(13), "scores").filter(stay_id="1")
    extract.add_vital("Heart Rate", 210, "bpm", 7)  # delivered late
    store = score_at(18)
    run_command("vacuum", "--out", store.output_directory, "--keep-days", 0)
    assert set(read_sorted_rows(store, "issued_scores")["stay_id"]) == {"1", "3"}
    run_command("forget", "three", "--out", store.output_directory, "--yes")

    issued, current = read_sorted_rows(store, "issued_scores"), read_sorted_rows(store, "scores").filter(stay_id="1")
    assert issued.select("stay_id", "hours", "is_provisional").rows() == [
        ("1", 6, False),
        ("1", 12, False),
        ("1", 13, True),
        ("1", 18, False),
    ]
    assert issued["risk"].to_list() == [*first["risk"], current["risk"][-1]]
    assert current["risk"][1] != first["risk"][1]
    assert issued["issued_at"].rank("dense").to_list() == [1, 1, 1, 2]


def test_one_hospitals_patient_is_forgotten_and_anothers_of_the_same_number_is_not(picu, extract, tmp_path):
    for hospital in (1, 2):
        extract.add_stay(7, person="7", hospital=hospital).add_vital(
            "Heart Rate", 90, "bpm", 1, stay=7, hospital=hospital
        )
    store = run_scoring(picu, extract.write(), tmp_path / "out", ["cim"]).store
    run_command("forget", "7", "--hospital", "2", "--yes", "--out", store.output_directory)
    run_scoring(picu, extract.write(), store.output_directory, ["cim"])
    assert read_sorted_rows(store, "period_features").select("hospital_id", "heart_rate_mean").unique().rows() == [
        ("1", 90)
    ]


def test_the_output_is_private_in_a_new_an_empty_or_a_used_directory(picu, extract, tmp_path):
    data = extract.add_stay().write()
    for name in ("empty", "used"):
        (tmp_path / name).mkdir(0o755)
    (tmp_path / "used/notes.txt").touch()
    for name in ("new", "empty", "used"):
        Pipeline(picu.study, tmp_path / name, data).ingest()
    Pipeline(picu.study, tmp_path / "used", data, ["cim"], picu.store.output_directory).run()
    ours = [tmp_path / "new", tmp_path / "empty", *(tmp_path / "used").glob("[a-mo-z]*")]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in ours} == {0}
    assert stat.S_IMODE((tmp_path / "used").stat().st_mode) == 0o755


@pytest.mark.parametrize("is_on_spark", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_table_with_a_change_feed_gets_the_same_rows(picu, extract, tmp_path, request, is_on_spark):
    spark = request.getfixturevalue("spark") if is_on_spark else None
    store = run_scoring(
        picu, extract.add_stay(1).add_vital("Heart Rate", 90, "bpm", 1).write(), out := tmp_path / "out", ["cim"]
    ).store
    for name in ("records", "period_features", "scores"):
        open_table(store, name).alter.set_table_properties({"delta.enableChangeDataFeed": "true"})
    version = open_table(store, "scores").version()
    assert set(
        count_recomputed_stays(run_scoring(picu, extract.add_stay(2).write(), out, ["cim"], spark)).values()
    ) == {1}
    assert set(pa.table(open_table(store, "scores").load_cdf(version + 1))["stay_id"].to_pylist()) == {"2"}
    bedwatch.build_features(picu.study, store, afresh=True, spark=spark)
    assert open_table(store, "records").metadata().configuration["delta.enableChangeDataFeed"] == "true"
    assert_same_tables(store, run_scoring(picu, extract.directory, tmp_path / "clean", ["cim"]).store)


def test_a_later_releases_list_of_the_forgotten_is_refused(tmp_path):
    (tmp_path / "forgotten.json").write_text('{"format_version": 2}')
    with pytest.raises(BedwatchError, match="from a later bedwatch"):
        ForgottenPatients.load(TableStore(tmp_path))


def test_the_last_run_of_each_subject_is_found_among_compacted_ones(tmp_path):
    store = TableStore(tmp_path)
    for number in range(45):
        Transaction(
            store.load_snapshot(), Run("score", "rare" if number in (2, 7) else "usual", counts={"number": number})
        ).record_run()
    assert len(open_table(store, "runs").file_uris()) == 6
    assert [get_last_run(store, "score", name).counts["number"] for name in ("rare", "usual")] == [7, 44]
    assert [run.counts["number"] for run in list_runs(store, "score", "rare")] == [7, 2]
    assert get_last_run(store, "train", "usual") is None
