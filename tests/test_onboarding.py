"""`init`, `check` and `fetch`, and the tutorial that uses them."""

import functools
import gzip
import hashlib
import http.server
import re
import tarfile
import threading

import polars as pl
import pytest
import yaml

from bedwatch.errors import BedwatchError
from bedwatch.onboarding import trial_ingest
from bedwatch.onboarding.check import check_study
from bedwatch.onboarding.draft import draft_study
from bedwatch.onboarding.fetch import fetch_data_set
from bedwatch.simulation.picu import simulate_picu
from bedwatch.storage.tables import TableStore
from bedwatch.study.loading import load_study
from exports import STAYS, write_files, write_study
from extracts import Ingested
from shell import ROOT, assert_one_line_error, run_subprocess

EXPORTS = {
    "Admissions 2021": """
        Ward admissions; exported for audit

        Encounter No;Patient ID;Admit Date;Discharge Date;DOB;Gender;Outcome
        1;7;02/03/2021 08:00;04/03/2021 08:00;02/03/2011;F;Home
        2;8;02/03/2021 08:00;03/03/2021 08:00;01/01/2020;M;Deceased
        3;8;02/01/2021 08:00;03/01/2021 08:00;01/01/2020;M;Transferred out
        """,
    "labs__part-0": """
        Encounter No;Collected;Reported;Test;Result;Units
        1;02/03/2021 09:00;02/03/2021 10:00;Glucose (serum);5,5;mmol/L
        1;02/03/2021 09:00;02/03/2021 10:00;"Odd: {test} #1
        x: 'y'";5,5;mmol/L
        """,
    "obs": "Encounter No;Time;Pulse;Temp F;BP;Weight\n1;02/03/2021 11:00;90;98,6;110/70;30\n",
    "mar": "Encounter No;Given;Medication\n1;02/03/2021 12:00;Morphine 2 mg\n",
    "notes": "Encounter No;Text\n1;Seen by Dr. A\n",
}


def test_a_draft_marks_ambiguous_settings_todo_and_ingests_once_completed(tmp_path):
    text, study = draft_study(write_files(tmp_path / "data", **EXPORTS)), tmp_path / "study.yaml"
    study.write_text(text)
    with pytest.raises(BedwatchError, match=r"marked TODO: sources.extracts.date_order, \S+columns.weight.1$"):
        load_study(str(study))
    assert "weight in kg or g or lb" in text
    assert "Dr. A" not in text
    assert yaml.safe_load(text)["sources"]["extracts"]["ignore"] == ["notes"]

    study.write_text(text.replace("date_order: TODO", "date_order: dmy").replace("TODO]", "kg]"))
    ingested = Ingested(tmp_path / "data", str(study))
    assert ingested["stays"].select("patient_id", pl.col("age_years").round(), "sex", "died", "transferred").rows() == [
        ("7", 10, "female", False, False),
        ("8", 1, "male", True, False),
        ("8", 1, "male", False, True),
    ]
    assert {name: ingested.get_values(name) for name in ingested.study.periods.variables} == {
        "glucose": [(99.088, 1, 2)],
        "heart_rate": [(90, 3, 3)],
        "temperature": [(37, 3, 3)],
        "systolic_pressure": [(110, 3, 3)],
        "diastolic_pressure": [(70, 3, 3)],
        "weight": [(30, 3, 3)],
    }
    assert ingested.featurize_periods()["drug_classes"][0].to_list() == ["strong_opioids"]


def test_a_draft_detects_dictionaries_and_matches_the_preset(tmp_path):
    simulate_picu(data := tmp_path / "data", 300, seed=4, hospital_count=3, file_format="csv")
    assert yaml.safe_load(draft_study(data))["extends"] == "picu"
    expected = Ingested(data)
    for file in data.glob("hf_*"):
        file.rename(file.with_name(file.name.removeprefix("hf_")))
    (study := tmp_path / "study.yaml").write_text(draft_study(data))
    drafted = Ingested(data, str(study))
    assert (
        drafted["stays"]
        .select("stay_id", "died", "age_years")
        .equals(expected["stays"].select("stay_id", "died", "age_years"))
    )
    for name in ("temperature", "glucose", "creatinine", "systolic_pressure"):
        assert drafted.get_values(name) == expected.get_values(name)


def test_a_flat_file_is_drafted_as_both_stays_and_results(tmp_path):
    flat = "stay_id,patient_id,age,died,hour,hr\n1,1,50,0,1,80\n1,1,50,0,2,81\n2,2,60,1,1,99\n"
    text = draft_study(write_files(tmp_path / "data", cohort=flat))
    (study := tmp_path / "study.yaml").write_text(text.replace("end: TODO", "end: hour"))
    ingested = Ingested(tmp_path / "data", str(study))
    assert ingested["stays"].select("length_hours", "died").rows() == [(2, False), (1, True)]
    assert len(ingested.get_values("heart_rate")) == 3


def test_init_never_overwrites_a_study_and_reports_an_unusable_directory(tmp_path):
    (study := tmp_path / "study.yaml").write_text("mine")
    assert_one_line_error(run_subprocess("bedwatch", "init", tmp_path), "holds no CSV")
    assert_one_line_error(
        run_subprocess("bedwatch", "init", write_files(tmp_path, a="x,y\n1,2\n")), "no table has a row for each stay"
    )
    assert_one_line_error(
        run_subprocess("bedwatch", "init", write_files(tmp_path, **EXPORTS), "--out", study), "File exists"
    )
    assert study.read_text() == "mine"


@pytest.fixture(scope="module")
def mislabelled(tmp_path_factory):
    """Exports sorted by hospital. The last hospital's lactate is in mg/dL but has the others' unit label."""
    simulate_picu(directory := tmp_path_factory.mktemp("exports"), 1500, seed=4, hospital_count=3, file_format="csv")

    def read_table(name):
        return pl.read_csv(directory / f"hf_{name}.csv", infer_schema_length=None)

    lactate = read_table("d_lab_procedure").filter(
        pl.col("lab_procedure_name").str.contains("(?i)^(arterial )?lact(ate|ic acid)(,? arterial)?$")
    )
    labs = (
        read_table("f_lab_procedure")
        .drop("hospital_id", strict=False)
        .join(read_table("f_encounter").select("encounter_id", "hospital_id"), on="encounter_id")
    )
    is_wrong = pl.col("detail_lab_procedure_id").is_in(lactate["lab_procedure_id"].implode()) & (
        pl.col("hospital_id") == pl.col("hospital_id").max()
    )
    labs = labs.with_columns(numeric_result=pl.col("numeric_result") * pl.when(is_wrong).then(9).otherwise(1))
    labs.sort("hospital_id", "encounter_id").write_csv(directory / "hf_f_lab_procedure.csv")
    return directory


@pytest.mark.parametrize("file_format", ["csv", "csv.gz", "parquet"])
def test_check_reads_every_row_and_samples_whole_stays(mislabelled, file_format, tmp_path, monkeypatch):
    for file in mislabelled.glob("*.csv"):
        if file.stem != "hf_f_lab_procedure" or file_format == "csv":
            (tmp_path / file.name).symlink_to(file)
        elif file_format == "parquet":
            pl.read_csv(file, infer_schema=False).write_parquet(tmp_path / f"{file.stem}.parquet", row_group_size=5000)
        else:
            (tmp_path / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), 1))
    monkeypatch.setattr(trial_ingest, "MAX_SAMPLED_ROWS", 500_000)
    findings = check_study(load_study("picu"), tmp_path)
    sections, (title, tables) = dict(findings.sections), findings.sections[0]
    assert re.fullmatch(r"Tables, estimated from 1 in [2-9] stays", title)
    lab_count = len(pl.read_csv(mislabelled / "hf_f_lab_procedure.csv", infer_schema=False))
    assert tables.filter(table="hf_f_lab_procedure")["read"].item() == lab_count
    assert sections["Stays and outcomes"].startswith("1,500 stays")
    assert sections["The commonest unmapped codes"]["found"][0] == "Pain Score"
    assert "malformed_row" not in sections["Rejected rows"]["reason"]
    coverage = sections["Share of stays with a result, at the largest hospitals"].filter(variable="heart_rate")
    assert [float(percent.rstrip("%")) > 95 for percent in coverage.row(0)[1:]] == [True] * 3
    [finding] = findings.warnings + findings.errors
    assert finding.startswith("lactate at hospital 3 looks like mg/dL")


def test_check_command_needs_no_java_and_reports_every_missing_column(mislabelled, extract):
    result = run_subprocess("bedwatch", "check", "picu", "--data", mislabelled, JAVA_HOME="/nowhere")
    assert (result.returncode, result.stderr) == (1, "")
    assert "A run would stop: lactate at hospital 3 looks like mg/dL" in result.stdout
    data = extract.add_stay().add_lab("Sodium", 140, "furlongs", 1, 2).write()
    assert re.search(
        r"Unknown units:\n.*\nhf_f_lab_procedure +sodium +furlongs +1",
        run_subprocess("bedwatch", "check", "picu", "--data", data).stdout,
    )
    for file, column in (("hf_f_medication", "med_started_dt_tm"), ("hf_d_unit", "unit_display")):
        (data / f"{file}.csv").write_text((data / f"{file}.csv").read_text().replace(column, "x"))
    missing = "hf_f_medication.csv has no column med_started_dt_tm; hf_d_unit.csv has no column unit_display"
    assert_one_line_error(run_subprocess("bedwatch", "check", "picu", "--data", data), missing)


def test_the_draft_for_the_mimic_demo_matches_the_source_tables(real_data, tmp_path, monkeypatch):
    monkeypatch.setattr("bedwatch.onboarding.draft._PRESETS", [])  # so that the mapping is inferred
    (study := tmp_path / "study.yaml").write_text(draft_study(data := real_data("mimic-demo")))
    ingested = Ingested(data, str(study))
    labs = ingested.study.sources["extracts"].tables["labevents"]
    assert (labs.unit, labs.observed, labs.available) == (["valueuom"], ["charttime"], ["storetime"])
    assert labs.value == ["valuenum", "value"]

    def read_table(name):
        return pl.read_csv(data / f"hosp/{name}.csv.gz", infer_schema_length=None, try_parse_dates=True)

    admissions = read_table("admissions").join(read_table("patients"), on="subject_id")
    expected = admissions.select(
        pl.col("hadm_id").cast(str),
        age=pl.col("anchor_age") + pl.col("admittime").dt.year() - pl.col("anchor_year"),
        died=pl.col("hospital_expire_flag") == 1,
    )
    assert ingested["stays"].select("stay_id", "age_years", "died").rows() == sorted(expected.rows())
    blood_ph = read_table("labevents").filter(pl.col("hadm_id").is_not_null(), itemid=50820)["valuenum"]
    values = [value for value, *_ in ingested.get_values("ph")]
    assert (min(values), sum(value <= 7 for value in values)) == (blood_ph.min(), (blood_ph <= 7).sum())
    findings = check_study(ingested.study, data)
    assert (findings.errors, findings.empty_statics) == ([], [])


def test_a_draft_validates_column_names_against_values(tmp_path):
    files = {
        "visits": """
            visit_id,patient_id,admitted,discharged,outcome
            1,7,44259.5,44261.5,Not expired
            2,8,44259,44260,Expired
            """,
        "patients": "patient_id,gender,dod\n7,F,\n8,F,2021-03-05\n",
        "results": """
            visit_id,patient_id,taken,verified,test,material,result
            1,7,2021-03-04T13:00Z,2021-03-01T13:00Z,Temp,,98.6
            1,7,2021-03-04T13:00Z,2021-03-01T13:00Z,pH,Blood,7.3
            1,7,2021-03-04T13:00Z,2021-03-01T13:00Z,pH,Urine,6.5
            1,7,2021-03-04T13:00Z,2021-03-01T13:00Z,K,Serum,40000
            """,
        "scans": "visit_id,time,pt,hr\n1,2021-03-04 13:00,70012345,80\n",
    }
    source = yaml.safe_load(draft_study(write_files(tmp_path, **files)))["sources"]["extracts"]
    visits, results, scans = (source["tables"][name] for name in ("visits", "results", "scans"))
    assert [source["timezone"], source["numeric_dates"], visits["age"], results["available"]] == ["TODO"] * 4
    assert [bool(re.search(visits["died"]["outcome"], text, re.IGNORECASE)) for text in ("Expired", "Not expired")] == [
        True,
        False,
    ]
    assert (results["observed"], results["specimen"], results["unless"]) == ("taken", "material", {"test": "^(K)$"})
    assert (set(results["codes"]), "unit" in results, scans["columns"]) == (
        {"temperature", "ph"},
        False,
        {"hr": "heart_rate"},
    )


def test_a_draft_detects_secondary_statuses_panels_and_coded_specimens(tmp_path):
    times = "2021-03-04 13:00,2021-03-04 13:00"
    files = {
        "visits": """
            visit_id,patient_id,admitted,discharged,discharge_disposition,discharge_status
            1,7,2021-03-04,2021-03-05,Expired,Dead
            2,8,2021-03-04,2021-03-05,Home,Dead
            3,9,2021-03-04,2021-03-05,Home,In house
            """,
        "panels": f"""
            visit_id,collect_time,order_entry_time,test,panel,result
            1,{times},pH,Blood gas,7.3
            1,{times},pH,Urinalysis,6.5
            1,{times},Sodium,Chemistry,140
            """,
        "coded": "visit_id,time,test,specimen_type,result\n1,2021-03-04 13:00,pH,B,7.3\n1,2021-03-04 13:00,pH,U,7\n",
    }
    tables = yaml.safe_load(draft_study(write_files(tmp_path, **files)))["sources"]["extracts"]["tables"]
    assert list(tables["visits"]["outcome_unknown"]) == ["discharge_status"]
    assert tables["visits"]["still_admitted"] == {"discharge_status": "^(In house)$"}
    assert not tables["panels"].get("available")
    assert re.search(tables["panels"]["unless"]["panel"], "urinalysis")
    assert (set(tables["panels"]["codes"]), tables["coded"]["only"]) == ({"ph", "sodium"}, {"specimen_type": "TODO"})


@pytest.fixture
def check_cohort(tmp_path):
    """Return a function that runs `check` with setting overrides on 40 stays, 20 of them deaths."""
    rows = [f"a,{stay},p{stay},2021-03-20,2021-03-22,2016-03-20,F,{('died', 'home')[stay % 2]}\n" for stay in range(40)]
    chart = {
        "holds": "measurements",
        "stay": "visit",
        "observed": "at",
        "columns": {"bp": "systolic_pressure/diastolic_pressure"},
    }
    write_files(tmp_path, visits=STAYS.splitlines(True)[0] + "".join(rows), chart="visit,at,bp\n1,2021-03-21,120/80\n")
    study = write_study(tmp_path, {"chart": chart})
    return lambda *overrides, **options: check_study(load_study(study, overrides), tmp_path, **options)


def test_check_lists_dispositions_and_both_pressure_components(check_cohort):
    findings = check_cohort("sources.own.tables.visits.died.how=^dead")
    sections = dict(findings.sections)
    assert sections["Dispositions"].rows() == [("home", "survivor", 20), ("died", "unknown", 20)]
    assert sections["Variables"].select("variable", "kept").rows() == [
        ("diastolic_pressure", 1),
        ("systolic_pressure", 1),
    ]
    assert "diastolic" not in sections["Notes"]


@pytest.mark.parametrize(
    ("setting", "expected_error"),
    [
        ("models.cim.outcomes=[sepsis]", "cim predicts 'sepsis', which the study's `outcomes` do not define"),
        ("cohort.under_years=1", "no stay meets the study's cohort rules"),
        ("cohort.icu_care=true", "no stay shows intensive care"),
        ("as_of=2020-01-01", "no stay has anything to score by"),
        ("split={test_hospitals: [b]}", "unknown hospital 'b'"),
        ("split.leave_one_hospital_out=true", "two hospitals or more"),
        ("split.test_share=0.95", "too few patients to fit"),
    ],
)
def test_check_reports_errors_of_later_stages(check_cohort, setting, expected_error):
    assert check_cohort().errors == []
    assert expected_error in check_cohort(setting).errors[0]


def test_check_needs_no_training_patients_with_models_from(check_cohort, picu, tmp_path):
    assert check_cohort("split.test_share=0.95", models_from=picu.store.output_directory).errors == []
    assert "holds no fitted 'cim' model" in check_cohort(models_from=tmp_path).errors[0]


def test_check_reports_an_empty_static_feature(check_cohort):
    [message] = check_cohort("sources.own.tables.visits.birth=[]", "cohort.under_years=18").empty_statics
    assert message.startswith("age_years is empty in all 40 stays, and is needed by cim, cohort.under_years")


def test_check_samples_monitor_recordings(nicu_data):
    variables = dict(check_study(load_study("nicu"), nicu_data).sections)["Variables"]
    assert {"heart_rate", "spo2", "base_excess"} <= set(variables["variable"])


@pytest.fixture
def mirror(tmp_path):
    class RecordingHandler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requested_paths.append(self.path)

    requested_paths = []
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(RecordingHandler, directory=tmp_path / "site")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", tmp_path / "site", requested_paths
        server.shutdown()


def test_fetch_verifies_checksums_resumes_and_unpacks(mirror, tmp_path):
    url, site_directory, requested_paths = mirror
    project, output_directory = site_directory / "challenge-2012/1.0.0", tmp_path / "out"
    write_files(project, paper="not wanted")
    (project / "Outcomes-a.txt").write_text("RecordID,In-hospital_death\n1,1\n")
    (record := tmp_path / "1.txt").write_text("Time,Parameter,Value\n00:00,RecordID,1\n")
    with tarfile.open(project / "set-a.tar.gz", "w:gz") as archive:
        archive.add(record, "set-a/1.txt")
    archive_bytes = (project / "set-a.tar.gz").read_bytes()
    (project / "SHA256SUMS.txt").write_text(f"{hashlib.sha256(archive_bytes).hexdigest()} set-a.tar.gz\n")

    (project / "set-a.tar.gz").write_bytes(archive_bytes[:-1] + b"x")
    with pytest.raises(BedwatchError, match=r"set-a\.tar\.gz: it is cut short, or its checksum differs"):
        fetch_data_set("physionet2012", output_directory, url)
    assert [path.name for path in output_directory.iterdir()] == ["Outcomes-a.txt"]
    (project / "set-a.tar.gz").write_bytes(archive_bytes)
    assert (
        "Silva et al."
        in run_subprocess("bedwatch", "fetch", "physionet2012", "--out", output_directory, "--mirror", url).stdout
    )
    assert sum(path.endswith("Outcomes-a.txt") for path in requested_paths) == 1
    assert Ingested(output_directory, "physionet2012")["stays"]["died"].to_list() == [True]


def test_fetch_recurses_into_directories_and_reports_errors(mirror, tmp_path):
    url, site_directory, _ = mirror
    for name in ("training_setA/p000001.psv", "training_setB/p100001.psv", "other/p1.psv"):
        (file := site_directory / "challenge-2019/1.0.0/training" / name).parent.mkdir(parents=True)
        file.write_text(name)
    assert fetch_data_set("physionet2019", tmp_path / "out", url) == 2
    assert (tmp_path / "out/training/training_setB/p100001.psv").read_text() == "training_setB/p100001.psv"
    for name, message in (("eicu", "could not fetch .* 404"), ("eciu", "did you mean 'eicu'")):
        with pytest.raises(BedwatchError, match=message):
            fetch_data_set(name, tmp_path / "out", url)


def test_the_tutorial_commands_succeed(real_data, mirror, tmp_path):
    url, site_directory, _ = mirror
    (site_directory / "eicu-crd-demo").mkdir(parents=True)
    (site_directory / "eicu-crd-demo/2.0.1").symlink_to(real_data("eicu-demo"))
    commands = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL))
    commands = commands.replace("bedwatch fetch ", f"bedwatch fetch --mirror {url} ")
    # Other tests fit the ensemble, and a model with a horizon.
    commands = commands.replace("--out out\n", "--out out --model cim --model sofa --model apache_iva\n")
    commands = commands.replace("run study.yaml --out out-48h", "featurize study.yaml --out out-48h")
    result = run_subprocess("sh", "-ec", f'cd "$0"\n{commands}', tmp_path)
    assert result.returncode == 0, result.stderr
    assert "2,520 stays of 1,841 patients, 212 deaths" in result.stdout
    assert set(re.findall(r"AUROC minus that of (\w+): [+-]", result.stdout)) == {"sofa", "apache_iva"}
    assert "apache_iva" in (tmp_path / "out/report.html").read_text()
    features = pl.DataFrame(TableStore(tmp_path / "out-48h").read_table("period_features"))
    assert features["anion_gap_mean"].count() > 100
