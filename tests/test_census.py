"""`bedwatch census` on stores: its contents, rewriting, permissions and erasure; and simulated open stays."""

import re
import shutil
import stat
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import polars as pl
import pyarrow.dataset as ds
import pytest
from polars.testing import assert_frame_equal

import bedwatch
from bedwatch.errors import BedwatchError
from bedwatch.stages import Pipeline, census_files, follow
from bedwatch.storage.permissions import get_export_mode
from bedwatch.storage.tables import TableStore
from commands import SECRET, list_files_with, run_command
from deliveries import run_scoring
from exports import write_files

AS_OF = datetime(2026, 3, 2, 7, tzinfo=UTC)
FILES = {
    "admissions": f"""
        hospital_id,stay_id,patient_id,admitted_at,discharged_at,age_days,sex,disposition
        a,1,{SECRET},2026-03-01 07:00,,1826,F,
        a,2,calm,2026-03-01 07:00,2026-03-03 07:00,1826,M,Discharged
        a,3,gone,2026-02-27 07:00,2026-03-01 07:00,1826,M,Discharged
        b,1,new,2026-03-02 06:00,,1826,F,
        """,
    "locations": """
        hospital_id,stay_id,entered_at,unit,bed
        a,1,2026-03-01 07:00,Ward 1,A1
        a,2,2026-03-01 07:00,Ward 2,B1
        a,2,2026-03-02 09:00,Ward 2,B2
        a,3,2026-02-27 07:00,Ward 3,C1
        """,
    "vitals": """
        hospital_id,stay_id,observed_at,charted_at,name,value,unit
        a,1,2026-03-02 06:00,2026-03-02 06:00,HR,155,bpm
        a,1,2026-03-02 06:00,2026-03-02 06:00,RR,35,/min
        a,2,2026-03-01 23:00,2026-03-01 23:00,HR,90,bpm
        a,2,2026-03-02 06:30,2026-03-02 08:00,HR,135,bpm
        a,3,2026-02-28 06:00,2026-02-28 06:00,HR,90,bpm
        """,
    "events": "hospital_id,stay_id,occurred_at,event\n",
}


def list_rows(file):
    """Return the text of each patient's row."""
    rows = re.findall(r"<tr class=.*?</tr>", file.read_text(), re.DOTALL)
    return [" ".join(re.sub(r"<.*?>|&nbsp;", " ", row).split()) for row in rows]


def get_mode(file):
    return stat.S_IMODE(file.stat().st_mode)


@pytest.fixture(scope="module")
def scored(ward, tmp_path_factory):
    data = write_files(tmp_path_factory.mktemp("census") / "data", **FILES)
    return run_scoring(ward, data, data.parent / "out", ["pews"], as_of=AS_OF)


@pytest.fixture
def store(scored, tmp_path):
    return TableStore(shutil.copytree(scored.store.output_directory, tmp_path / "out"))


def test_the_command_lists_who_was_in_at_the_reference_time(store):
    output = run_command("census", "--out", store.output_directory)
    assert re.search(r"census.html: 3 in now, \d with an alert, 1 stale, 1 unscored", output)
    first, second, third = list_rows(store.output_directory / "census.html")
    # At 5 years, a heart rate of 155 has 4 points and a respiratory rate of 35 has 1.
    assert re.fullmatch(f"Ward 1 A1 Hospital a {SECRET} stay 1 5 y, F, day 2 .* HR 155 RR 35 PEWS 5 1 h ago", first)
    assert re.fullmatch(r"Ward 2 B1 Hospital a calm .* Stale First score PEWS 0 \* 8 h ago 8 h ago", second)
    assert re.fullmatch("No recorded unit Hospital b new .* Unscored .* No results", third)


def test_a_hospital_or_a_unit_narrows_the_census(store, tmp_path):
    file = tmp_path / "census.html"
    assert bedwatch.write_census(store, file, hospital_id="b").patient_count == 1
    assert bedwatch.write_census(store, file, unit="Ward 3").patient_count == 0
    result = bedwatch.write_census(store, file, unit="WARD 2", stale_hours=9)
    assert (result.patient_count, result.stale_count) == (1, 0)
    assert "with no recorded unit: 1." in file.read_text()
    assert SECRET not in file.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "Wrad 1"}, "unknown unit 'Wrad 1'"),
        ({"hospital_id": "b", "unit": "Ward 1"}, "no stay has a unit"),
        ({"hospital_id": "z"}, "unknown hospital 'z'; choose from a, b"),
        ({"model": "pew"}, "did you mean 'pews'"),
        ({"stale_hours": float("nan")}, "`stale_hours` is nan"),
        ({"path": "labs.csv"}, "expected an .html file"),
    ],
)
def test_invalid_options_write_nothing(store, options, message):
    with pytest.raises(BedwatchError, match=message):
        bedwatch.write_census(store, **options)
    assert list(store.output_directory.glob("*census*")) == []


def test_scoring_rewrites_only_the_files_that_are_still_its_censuses(ward, scored, store, tmp_path):
    files = [bedwatch.write_census(store, tmp_path / f"{name}.html", unit="Ward 2").path for name in "abc"]
    files[0].chmod(0o640)
    files[1].write_text("another page")
    files[2].unlink()
    copy = TableStore(shutil.copytree(store.output_directory, tmp_path / "copy"))
    data, later = scored.context.data_directory, AS_OF + timedelta(hours=3)
    run_scoring(ward, data, copy, ["pews"], as_of=later)
    assert list_rows(files[0])[0].startswith("Ward 2 B1")
    with pytest.raises(BedwatchError, match=r"erased from the tables, but not from a file\. The census .*a\.html"):
        bedwatch.forget_patient(copy, "calm", drop_history=True)
    run_scoring(ward, data, store, ["pews"], as_of=later)
    assert re.fullmatch("Ward 2 B2 .* HR 135 PEWS 2 . 3.5 h ago", *list_rows(files[0]))
    assert (get_mode(files[0]), files[1].read_text(), files[2].exists()) == (0o640, "another page", False)


def test_follow_rewrites_the_census_between_runs(ward, scored, store, monkeypatch):
    file, errors = bedwatch.write_census(store).path, []
    pipeline = Pipeline(scored.study, store, scored.context.data_directory, ["pews"], ward.store)
    create_pipeline = Mock(side_effect=[pipeline, KeyboardInterrupt])
    file.write_text(file.read_text().replace("calm", "outdated"))
    monkeypatch.setattr(follow, "_CENSUS_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        follow.watch_inputs(create_pipeline, lambda pipeline: None, errors.append, 0)
    assert (errors, "calm" in file.read_text()) == ([], True)


def test_forget_removes_the_patient_from_every_census(store, tmp_path):
    files = [bedwatch.write_census(store, path).path for path in (None, tmp_path / "shared/census.html")]
    assert set(files) <= set(list_files_with(tmp_path))
    bedwatch.forget_patient(store, SECRET, drop_history=True)
    assert list_files_with(tmp_path) == []
    assert [len(list_rows(file)) for file in files] == [2, 2]


def test_a_census_that_cannot_be_rewritten_is_named_by_scoring_and_deleted_by_forget(ward, scored, store, monkeypatch):
    file = bedwatch.write_census(store).path
    monkeypatch.setattr(census_files, "_write_census", Mock(side_effect=OSError(28, "No space left on device")))
    result = bedwatch.score_patients(scored.study, store, models=["pews"], models_from=ward.store)
    assert result.notes[-1] == f"The census {file} was not rewritten: the disk is full."
    bedwatch.forget_patient(store, SECRET, drop_history=True)
    assert not file.exists()


def test_a_census_that_is_written_during_forget_is_deleted(store, monkeypatch):
    register_census = census_files._register_census

    def forget_and_register(file):
        monkeypatch.undo()
        bedwatch.forget_patient(store, SECRET, drop_history=True)
        return register_census(file)

    monkeypatch.setattr(census_files, "_register_census", forget_and_register)
    with pytest.raises(BedwatchError, match="so that file was deleted"):
        bedwatch.write_census(store)
    assert list_files_with(store.output_directory) == []


def test_a_census_outside_a_private_output_directory_is_private(store, tmp_path):
    (file := tmp_path / "census.html").write_text("")
    file.chmod(0o644)
    (store.output_directory / "tables").chmod(0o755)
    assert get_mode(bedwatch.write_census(store, file).path) == 0o600


@pytest.mark.parametrize(("directory_mode", "expected"), [(0o700, 0o600), (0o750, 0o640), (0o755, 0o644)])
def test_the_export_mode_follows_the_output_directory(tmp_path, monkeypatch, directory_mode, expected):
    monkeypatch.chdir(tmp_path)  # with a relative path, pytest's private directories are not among its parents
    (tables := tmp_path.joinpath("out/tables").relative_to(tmp_path)).mkdir(parents=True)
    for directory, mode in ((tmp_path, 0o755), (tables, 0o755), (tables.parent, directory_mode)):
        directory.chmod(mode)
    assert get_export_mode(tables.parent, tmp_path / "census.html") == expected


@pytest.mark.parametrize(
    ("cohort", "options", "stay_table"),
    [("picu", {}, "hf_f_encounter"), ("ward", {}, "admissions"), ("nicu", {"hours": 2}, "infants")],
)
def test_open_stays_add_no_later_row_and_change_no_other(cohort, options, stay_table, tmp_path):
    simulate = getattr(bedwatch, f"simulate_{cohort}")
    simulate(tmp_path / "closed", 3, **options)
    simulate(tmp_path / "open", 3, **options, open_stay_count=2, open_at=AS_OF)
    for file in (tmp_path / "closed").rglob("*.parquet"):
        closed = pl.read_parquet(file)
        rows = pl.read_parquet(tmp_path / "open" / file.relative_to(tmp_path / "closed"))
        assert_frame_equal(rows.head(len(closed)).select(closed.columns), closed)
    times = [pl.read_parquet(file).select(pl.col(pl.Datetime)) for file in (tmp_path / "open").rglob("*.parquet")]
    latest = max(time for frame in times for column in frame if (time := column.max()))
    assert timedelta(0) <= AS_OF.replace(tzinfo=None) - latest < timedelta(hours=8)
    outcomes = pl.read_parquet(tmp_path / f"open/{stay_table}.parquet").select("^(discharged|.*disposition).*$")
    assert outcomes.null_count().row(0) == (2, 2)


@pytest.mark.slow
def test_every_open_stay_has_a_bed_and_reasons_without_an_alert(picu, tmp_path):
    bedwatch.simulate_picu(tmp_path / "data", 5, open_stay_count=4, open_at=AS_OF)
    store = run_scoring(picu, tmp_path / "data", tmp_path / "out", ["ensemble"], as_of=AS_OF).store
    scores = pl.DataFrame(store.read_table("scores")).filter(pl.col("alert") | (pl.col("stay_id").cast(int) > 5))
    explained = store.read_table("reasons", ["stay_id", "hours"], ds.field("input") == "baseline")
    assert_frame_equal(pl.DataFrame(explained), scores.select("stay_id", "hours"), check_row_order=False)
    file = bedwatch.write_census(store).path
    assert sorted(re.match(r"(?:PICU|Ward) (\d)", row)[1] for row in list_rows(file)) == ["1", "2", "3", "4"]
    assert file.read_text().count("<ol>") == 4


@pytest.mark.slow
def test_a_store_that_only_spark_reads_gives_the_same_census(spark, ward, scored, store, tmp_path):
    spark_store = TableStore(tmp_path / "spark", table_root=(tmp_path / "root").as_uri(), spark=spark)
    run_scoring(ward, scored.context.data_directory, spark_store, ["pews"], spark, as_of=AS_OF)
    file, expected_rows = bedwatch.write_census(spark_store).path, list_rows(bedwatch.write_census(store).path)
    assert (list_rows(file), get_mode(file)) == (expected_rows, 0o600)
    assert spark_store.count_rows("locations") == 4
