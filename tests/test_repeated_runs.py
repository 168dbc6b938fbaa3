"""A run with nothing new does no work, and the state of increments stays bounded."""

import shutil
import sys
from datetime import UTC, datetime, timedelta

import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable

from bedwatch.report import files, page
from bedwatch.schemas import ID_COLUMNS
from bedwatch.stages import Pipeline, changes
from bedwatch.storage.runs import Run, get_last_run
from bedwatch.storage.tables import TableStore
from bedwatch.storage.transactions import Transaction
from extracts import SMALL_PICU
from shell import ROOT, run_subprocess


@pytest.fixture
def store(picu, tmp_path, monkeypatch):
    """A copy of a finished store, whose reports hold only the number of renderings so far."""
    render_counts = iter(range(1, 100))
    monkeypatch.setattr(page, "render_report", lambda *_: str(next(render_counts)))
    return TableStore(shutil.copytree(picu.store.output_directory, tmp_path / "out"))


def read_render_count(store):
    return int((store.output_directory / "report.html").read_text().split()[0])


def test_the_report_is_rendered_only_when_it_or_its_inputs_change(picu, store, monkeypatch):
    report, study = store.output_directory / "report.html", picu.study
    for expected_count, make_change in enumerate(
        [
            report.unlink,
            lambda: report.write_bytes(report.read_bytes().replace(b"1", b"7", 1)),
            lambda: report.chmod(0o666),
            lambda: DeltaTable(store.output_directory / "tables/metrics").update({"cases": "cases + 1"}),
            Transaction(store.load_snapshot(), Run("compact")).record_run,
            lambda: monkeypatch.setattr(files, "__version__", "99"),
        ],
        start=1,
    ):
        make_change()
        for _ in range(2):
            files.write_report(store, study)
            assert read_render_count(store) == expected_count
    files.write_report(store, study.model_copy(update={"report": study.report.model_copy(update={"identify": True})}))
    assert read_render_count(store) == 7


def test_a_run_with_nothing_new_writes_nothing_and_imports_no_kernel_library(picu, store):
    Pipeline(picu.study, store).run()
    render_count, runs_version = read_render_count(store), store.get_version("runs")
    script = (
        "import sys; from bedwatch.cli import app; app(standalone_mode=False); "
        "print(sorted({'duckdb', 'matplotlib', 'numba', 'pyspark', 'scipy', 'sklearn', 'torch'} & set(sys.modules)))"
    )
    arguments = ["run", "picu", "--out", store.output_directory, *(f"--set={setting}" for setting in SMALL_PICU)]
    result = run_subprocess(sys.executable, "-c", script, *arguments, PYTHONPATH=str(ROOT / "lib"))
    assert result.stdout.splitlines()[-1] == "[]", result.stderr
    assert (read_render_count(store), store.get_version("runs")) == (render_count, runs_version)


def test_the_last_run_is_found_before_and_after_compaction(tmp_path):
    store, start = TableStore(tmp_path).load_snapshot(), datetime(2026, 1, 1, tzinfo=UTC)
    assert get_last_run(store, "score", "a") is None
    for index, subject in enumerate("abab"):
        run = Run("score", subject, counts={"index": index}, started_at=start + timedelta(milliseconds=index))
        Transaction(store, run).record_run()
        assert get_last_run(store, "score", subject).counts == {"index": index}
    store.access.optimize_table("runs", 1 << 20)
    store = store.load_snapshot()
    get_last_run(store, "score", "a").notes.append("only in this copy")
    last_runs = [get_last_run(store, "score", subject) for subject in "ab"]
    assert [(run.counts["index"], run.notes) for run in last_runs] == [(2, []), (3, [])]
    assert get_last_run(store, "train", "a") is None


def test_pruned_changes_give_the_recent_stays_or_else_a_full_refresh(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "_COMMITS_PER_PRUNING", 6)
    monkeypatch.setattr(changes, "_MIN_RETAINED_ROWS", 3)
    store, versions = TableStore(tmp_path).load_snapshot(), [None]
    for index in range(7):
        transaction, stay = Transaction(store, Run("ingest")), pl.DataFrame({name: [str(index)] for name in ID_COLUMNS})
        transaction.write_rows("stays", pa.table({"stay_id": [str(index)]}), "true")
        changes.record_changes(transaction, "stays", versions[-1], stay)
        transaction.record_run()
        versions.append(transaction.run.run_id)

    # The sixth increment left the last three, and the seventh was appended.
    store = store.load_snapshot()
    assert len(store.open_dataset("changes").files) == 2
    assert sorted(changes.find_changed_stays(store, "stays", versions[3])["stay_id"]) == ["3", "4", "5", "6"]
    assert changes.find_changed_stays(store, "stays", versions[6])["stay_id"].to_list() == ["6"]
    assert changes.find_changed_stays(store, "stays", versions[2]) is None
