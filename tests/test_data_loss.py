"""The commands never modify users' tables or silently drop a file's rows, and `forget` erases exactly one patient."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from bedwatch.notebook import Output
from commands import SECRET, list_files_with, read_files, run_command
from exports import LABS, STAYS, format_labs, write_files, write_study


class Site:
    """Extracts with two files of labs, and their output directory."""

    def __init__(self, directory):
        labs = {"labs_1": format_labs("Sodium,140,mmol/L"), "labs_2": format_labs("Potassium,4,mmol/L")}
        self.data, self.out = write_files(directory / "data", visits=STAYS, **labs), directory / "out"
        self.study = write_study(directory, {"labs": LABS})

    def run(self, *arguments, exit_code=0):
        return run_command(*arguments, "--out", self.out, exit_code=exit_code)

    def ingest(self, *options, exit_code=0):
        return self.run("ingest", self.study, "--data", self.data, *options, exit_code=exit_code)

    def add_stays(self, *rows):
        """Add stays from rows of `site,visit,mrn,came,left`."""
        write_files(self.data, visits=STAYS + "".join(f"{row},2016-03-20,F,home\n" for row in rows))

    def query(self, sql):
        return sorted(Output(self.out).sql(sql).iloc[:, 0])

    def list_variables(self):
        return self.query("SELECT variable FROM events")

    def list_files_with_secret(self):
        return list_files_with(self.out)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.mark.parametrize("is_killed", [False, True])
def test_recovery_and_maintenance_do_not_modify_user_tables(site, is_killed):
    site.ingest()
    tables, rows = site.out / "tables", pa.table({"stay_id": [1, 2]})
    write_deltalake(tables / "cohort", rows)
    if is_killed:  # the journal as release 0.1 left it, with every table's version
        versions = {
            path.name: DeltaTable(path).version() for path in site.out.glob("*/*") if (path / "_delta_log").is_dir()
        }
        (site.out / ".pending").write_text(json.dumps({"token": "part-0", "versions": versions}))
    write_deltalake(tables / "cohort", rows, mode="overwrite")
    write_deltalake(tables / "notes", rows)
    shutil.copytree(tables / "stays", tables / "stays_backup")
    before = [read_files(tables / name) for name in ("cohort", "notes", "stays_backup")]
    assert site.query("SELECT stay_id FROM notes") == [1, 2]

    write_files(site.data, labs_3="visit,drawn\n")
    assert "labs_3.csv has no column" in site.ingest(exit_code=1)
    site.run("compact")
    site.run("vacuum", "--keep-days", 0)
    assert "does not own them: cohort, notes, stays_backup" in site.run("forget", "--yes", "p1")
    assert [read_files(tables / name) for name in ("cohort", "notes", "stays_backup")] == before


def test_a_user_table_with_a_reserved_name_is_not_overwritten(site):
    write_deltalake(site.out / "tables/episodes", pa.table({"number": [1]}))
    before = read_files(site.out / "tables/episodes")
    assert "bedwatch does not own it" in site.ingest(exit_code=1)
    assert read_files(site.out / "tables/episodes") == before


@pytest.mark.parametrize("options", [(), ("--afresh",), ("--set", "limits.hours_before_start=1")])
def test_a_missing_file_fails_ingest_unless_missing_files_is_set(site, options):
    site.ingest()
    (site.data / "labs_1.csv").unlink()
    message = site.ingest(*options, exit_code=1)
    assert "labs_1.csv" in message
    assert "`missing_files`" in message
    assert site.list_variables() == ["potassium", "sodium"]

    write_files(site.data, labs_3=format_labs("Chloride,99,mmol/L"))
    assert "4 rows = 4 kept" in site.ingest(*options, "--set", "missing_files=keep")
    assert site.list_variables() == ["chloride", "potassium", "sodium"]
    assert "labs_1.csv" in site.ingest(*options, exit_code=1)
    assert "3 rows = 3 kept" in site.ingest(*options, "--set", "missing_files=delete")
    assert site.list_variables() == ["chloride", "potassium"]
    site.ingest(*options)


def test_a_retained_file_that_returns_counts_once(site):
    site.ingest()
    (site.data / "labs_1.csv").unlink()
    site.ingest("--set", "missing_files=keep")
    write_files(site.data, labs_1=format_labs("Sodium,141,mmol/L"))
    assert "3 rows = 3 kept" in site.ingest()
    assert site.query("SELECT value FROM events") == [4, 141]


def test_rows_cannot_be_retained_under_another_mapping(site):
    site.ingest()
    (site.data / "labs_1.csv").unlink()
    settings = ("--set", "missing_files=keep", "--set", "sources.own.decimal=.")
    assert "needs labs_1.csv again" in site.ingest(*settings, exit_code=1)


def test_a_file_that_the_study_no_longer_maps_is_not_missing(site):
    site.ingest()
    site.ingest("--set", "sources.own.ignore=[labs_1]")
    assert site.list_variables() == ["potassium"]


@pytest.mark.parametrize("times", ["2021-03-20 08:00,2021-03-19 08:00", "soon,", ","], ids=["order", "text", "blank"])
def test_forget_covers_a_stay_that_was_rejected(site, times):
    site.add_stays(f"a,{SECRET}-1,{SECRET},{times}")
    stay_file = {f"labs/{SECRET}-1": format_labs("Sodium,150,mmol/L").replace("\n1,", f"\n{SECRET}-1,")}
    write_files(site.data, **stay_file)
    site.ingest()
    assert site.query("SELECT stay_id FROM rejects") == [f"{SECRET}-1"] * 2
    assert "Removed 1 stays" in site.run("forget", "--yes", SECRET)
    assert site.list_files_with_secret() == []
    assert "forgotten 2" in site.ingest("--afresh")
    (site.data / f"labs/{SECRET}-1.csv").unlink()
    site.ingest()
    assert site.list_files_with_secret() == []


def test_forget_covers_a_stay_that_was_filtered(site):
    site.add_stays(f"a,{SECRET}-1,{SECRET},2021-03-20 08:00,2021-03-22 08:00")
    write_files(site.data, labs_3=format_labs("Sodium,150,mmol/L").replace("\n1,", f"\n{SECRET}-1,"))
    site.ingest("--set", "sources.own.tables.visits.unless={visit: '-1'}")
    assert "Removed 1 stays" in site.run("forget", "--yes", SECRET)
    assert site.list_files_with_secret() == []


def test_a_file_is_missing_although_its_source_was_renamed(site):
    site.ingest()
    (site.data / "labs_1.csv").unlink()
    (study := Path(site.study)).write_text(study.read_text().replace("own:", "mine:"))
    assert "labs_1.csv" in site.ingest(exit_code=1)


def test_forget_requires_a_hospital_for_an_ambiguous_patient_id(site):
    times = "2021-03-20 08:00,2021-03-22 08:00"
    stays = [f"a,2,p2,{times}", f"b,3,p2,{times}", f"b,4,p3,{times}", f"c,5,p3,{times}"]
    site.add_stays(*stays)
    site.ingest()
    assert "2 hospitals have a patient with that id (a, b)" in site.run("forget", "--yes", "p2", exit_code=1)
    assert site.query("SELECT stay_id FROM stays") == ["1", "2", "3", "4", "5"]
    site.run("forget", "--yes", "p2", "--hospital", "b")
    assert "2 hospitals have" in site.run("forget", "--yes", "p2", exit_code=1)
    site.run("forget", "--yes", "p3", "--all-hospitals")
    site.run("forget", "--yes", "p1")
    assert site.query("SELECT stay_id FROM stays") == ["2"]

    site.add_stays(*stays, f"d,6,p1,{times}", f"a,7,p1,{times}", f"d,8,p3,{times}")
    site.ingest()
    assert site.query("SELECT stay_id FROM stays") == ["2", "6"]
