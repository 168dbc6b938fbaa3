"""Presets for public formats, on small files with edge cases and on real data."""

import gzip
import shutil
from datetime import datetime

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from bedwatch.stages import Pipeline
from bedwatch.study.loading import load_study
from exports import write_files
from extracts import Ingested


def summarize_stays(ingested):
    stays = ingested["stays"]
    return len(stays), stays["patient_id"].n_unique(), stays["hospital_id"].n_unique(), stays["died"].sum()


def count_source_rows(study, read_table):
    """Count rows, or non-empty fields in a wide table, independently of ingest."""
    total = 0
    for name, table in next(iter(study.sources.values())).tables.items():
        if (rows := read_table(name)) is not None:
            value_columns = list(getattr(table, "columns", []))
            total += (
                rows.select(pl.sum_horizontal(pl.col(value_columns).is_not_null()).clip(1).sum()).item()
                if value_columns
                else len(rows)
            )
    return total


def test_eicu_demo_counts_match_the_source(real_data):
    def read_table(name):
        return pl.read_csv(file, infer_schema=False) if (file := data / f"{name}.csv.gz").exists() else None

    ingested = Ingested(data := real_data("eicu-demo"), "eicu")
    assert summarize_stays(ingested) == (2520, 1841, 186, 212)
    score_row_count = len(read_table("apachepatientresult"))
    assert ingested.counts["read"] == count_source_rows(ingested.study, read_table) + score_row_count
    assert (ingested["stays"]["died"].null_count(), ingested["stays"]["age_years"].max()) == (28 + 5, 89)
    assert all(0.2 <= value <= 1 for value, *_ in ingested.get_values("fio2"))


def test_eicu_periodic_vitals_and_nurse_charting_are_mapped(real_data, tmp_path):
    for name in ("patient", "lab", "vitalaperiodic"):
        header, first, *_ = gzip.decompress((real_data("eicu-demo") / f"{name}.csv.gz").read_bytes()).splitlines()
        (tmp_path / f"{name}.csv").write_bytes(b"\n".join([header, first][: 1 + (name == "patient")]))
    stay = (tmp_path / "patient.csv").read_text().splitlines()[1].split(",")[0]
    periodic = f"""
        vitalperiodicid,patientunitstayid,observationoffset,temperature,sao2,heartrate,respiration,cvp,etco2,systemicsystolic,systemicdiastolic,systemicmean,pasystolic,padiastolic,pamean,st1,st2,st3,icp
        1,{stay},30,,97,88,0,,,120,60,80,,,,,,,
        """
    charting = f"""
        nursingchartid,patientunitstayid,nursingchartoffset,nursingchartentryoffset,nursingchartcelltypecat,nursingchartcelltypevallabel,nursingchartcelltypevalname,nursingchartvalue
        1,{stay},60,90,Vital Signs,Temperature,Temperature (F),98.6
        2,{stay},60,90,Vital Signs,Temperature,Temperature (C),37
        3,{stay},60,90,Scores,Glasgow coma score,GCS Total,14
        """
    ingested = Ingested(write_files(tmp_path, vitalPeriodic=periodic, nurseCharting=charting), "eicu")
    assert [ingested.get_values(name) for name in ("heart_rate", "respiratory_rate", "temperature", "coma_score")] == [
        [(88, 0.5, 0.5)],
        [],
        [(37, 1, 1.5)],
        [(14, 1, 1.5)],
    ]


@pytest.mark.slow  # test_mimic_iv.py compares their results row by row
def test_the_mimic_demo_in_clif_and_in_meds_agree(real_data):
    clif, meds = Ingested(data := real_data("mimic-demo-clif"), "clif"), Ingested(real_data("mimic-demo-meds"), "meds")
    assert (summarize_stays(clif), summarize_stays(meds)) == ((310, 100, 1, 17), (275, 100, 1, 15))
    assert clif.counts["read"] == count_source_rows(
        clif.study, lambda name: pl.read_parquet(file) if (file := data / f"{name}.parquet").exists() else None
    )
    assert meds.counts["read"] == 916_166
    # Two independent conversions of the same patients, so each validates the other's preset.
    clif_periods, meds_periods = (
        result.featurize_periods().filter("complete", pl.col("icu_hours") == 6) for result in (clif, meds)
    )
    joined = clif_periods.join(meds_periods, on=["stay_id", "period"])
    assert len(joined) > 1500
    for name in ("heart_rate_mean", "temperature_max", "sodium_mean", "ionised_calcium_mean", "fio2_max"):
        assert (joined[name] / joined[f"{name}_right"]).median() == pytest.approx(1, abs=0.01)


def test_meds_stays_are_derived_without_stay_ids(tmp_path):
    def make_timestamp(day, hour=0):
        return datetime(2020, 1, day, hour)

    events = [
        (None, "GENDER//F", None),
        (datetime(2010, 1, 5), "MEDS_BIRTH", None),
        (make_timestamp(1), "LOINC/2951-2//mmol/L", 130),
        (make_timestamp(4, 22), "LOINC/2951-2//mmol/L", 131),
        (make_timestamp(5), "HOSPITAL_ADMISSION", None),
        (make_timestamp(5, 3), "LOINC/8867-4", 90),
        (make_timestamp(6), "HOSPITAL_ADMISSION", None),
        (make_timestamp(6), "HOSPITAL_DISCHARGE//HOME", None),
        (make_timestamp(7, 5), "HOSPITAL_DISCHARGE//UNK", None),
        (make_timestamp(7, 5), "MEDS_DEATH", None),
    ]
    (tmp_path / "data").mkdir()
    rows = pl.DataFrame(events, ["time", "code", "numeric_value"], orient="row").with_columns(subject_id=7)
    rows.write_parquet(tmp_path / "data" / "0.parquet")
    ingested = Ingested(tmp_path, "meds")
    assert ingested["stays"].select("stay_id", "length_hours", pl.col("age_years").round(), "sex", "died").rows() == [
        ("7-20200105000000", 24, 10, "female", False),
        ("7-20200106000000", 29, 10, "female", True),
    ]
    assert (ingested.get_values("sodium"), ingested.get_values("heart_rate")) == ([(131, -2, 2)], [(90, 3, 3)])
    assert ingested.counts["reasons"] == {"outside_stays": 1}


def test_omop_tables_are_mapped(tmp_path):
    files = {
        "PERSON": """
            person_id,gender_concept_id,year_of_birth,birth_datetime,race_source_value
            1,8532,2000,,White
            2,8507,2019,2019-07-02 06:00:00,
            """,
        "DEATH": "person_id,death_date,death_datetime\n1,2021-01-01,\n2,2020-07-03,2020-07-03 00:00:00\n",
        "VISIT_OCCURRENCE": """
            visit_occurrence_id,person_id,visit_concept_id,visit_start_date,visit_start_datetime,visit_end_date,visit_end_datetime,care_site_id,discharged_to_concept_id
            10,1,9201,2020-07-01,2020-07-01 12:00:00,2020-07-03,2020-07-03 00:00:00,5,8536
            11,1,9202,2020-08-01,,2020-08-01,,5,0
            20,2,262,2020-07-01,2020-07-01 12:00:00,2020-07-03,2020-07-03 12:00:00,6,0
            """,
        "CONCEPT": """
            concept_id\tconcept_name\tdomain_id\tvocabulary_id\tconcept_code
            100\tGlucose\tMeasurement\tLOINC\t2345-7
            101\tHeart rate\tMeasurement\tLOINC\t8867-4
            200\tmillimole per liter\tUnit\tUCUM\tmmol/L
            300\tvancomycin 500 MG Injection\tDrug\tRxNorm\t1
            400\tIntensive Care\tVisit\tVisit\tX
            """,
        "CONCEPT_ANCESTOR": "ancestor_concept_id\n1\n",
        "MEASUREMENT": """
            visit_occurrence_id,measurement_concept_id,measurement_date,measurement_datetime,value_as_number,unit_concept_id,unit_source_value,value_source_value
            10,100,2020-07-01,2020-07-01 13:00:00,5,200,,
            10,100,2020-07-02,2020-07-02 00:00:00,,0,mg/dL,>500
            10,101,2020-07-01,,70,,,
            10,100,2020-07-01,2020-07-01 14:00:00,6,999,,
            11,101,2020-08-01,,70,,,
            ,101,2020-08-01,,70,,,
            """,
        "DRUG_EXPOSURE": """
            visit_occurrence_id,drug_concept_id,drug_source_value,drug_exposure_start_date,drug_exposure_start_datetime,drug_exposure_end_date,drug_exposure_end_datetime
            10,300,,2020-07-01,2020-07-01 15:00:00,2020-07-01,2020-07-01 17:00:00
            10,0,Morphine,2020-07-01,2020-07-01 00:00:00,2020-07-01,
            """,
        "VISIT_DETAIL": """
            visit_occurrence_id,visit_detail_concept_id,visit_detail_start_date,visit_detail_start_datetime
            10,400,2020-07-01,2020-07-01 16:00:00
            """,
    }
    ingested = Ingested(write_files(tmp_path, **files), "omop")
    stays = ingested["stays"].select(
        "hospital_id", "stay_id", pl.col("age_years", "length_hours").round(1), "sex", "died"
    )
    assert stays.rows() == [("5", "10", 20, 60, "female", False), ("6", "20", 1, 48, "male", True)]
    assert ingested["outcomes"]["hours"].to_list() == [48]
    one_second = 1 / 3600
    assert ingested.get_values("glucose") == [(90.08, 1, 5), (500, 12, pytest.approx(40 - one_second))]
    assert ingested.get_values("heart_rate") == [pytest.approx((70, 12 - one_second, 12 - one_second))]
    assert ingested.counts["reasons"] == {"filtered": 2, "unknown_unit": 1, "unknown_stay": 1}
    first = ingested.featurize_periods().row(0, named=True)
    assert (first["drug_classes"], first["drug_hours"], first["icu_hours"]) == (["glycopeptides"], [2], 2)


def test_physionet2019_time_is_iculos_and_onset_is_six_hours_after_the_label(tmp_path):
    columns = [
        *load_study("physionet2019").sources["challenge"].tables["hours"].columns,
        "age",
        "gender",
        "unit1",
        "unit2",
    ]
    rows = pl.DataFrame({"iculos": range(3, 9), "sepsislabel": [0, 0, 0, 1, 1, 1]})
    rows = rows.with_columns(**dict.fromkeys(columns, float("nan"))).with_columns(
        hr=pl.col("iculos") + 80, age=60, hospadmtime=-30.5
    )
    (tmp_path / "training_setB").mkdir()
    rows.write_csv(tmp_path / "training_setB" / "p100001.psv", separator="|")
    rows.drop("sepsislabel").write_csv(tmp_path / "p7.psv", separator="|")
    ingested = Ingested(tmp_path, "physionet2019")
    assert ingested["outcomes"].select("hospital_id", "stay_id", "outcome", "hours").rows() == [
        ("B", "p100001", "sepsis", 12)
    ]
    assert (
        ingested.featurize_periods().select("hours", "heart_rate_mean").rows()
        == [(hour, 80 + hour) for hour in range(3, 9)] * 2
    )
    assert ingested.get_values("hours_in_hospital_before")[0] == (30.5, 3, 3)
    training_rows = ingested.get_training_rows(tmp_path / "out", "cim").read()
    assert training_rows["label"].to_pylist() == [False] * 3 + [True] * 3


@pytest.mark.slow
def test_physionet2019_counts_match_the_source(real_data):
    ingested = Ingested(real_data("physionet2019"), "physionet2019")
    assert (*summarize_stays(ingested), len(ingested["outcomes"])) == (32_269, 32_269, 2, 0, 2346)
    assert ingested.counts["reasons"]["out_of_range"] < ingested.counts["kept"] / 1000


@pytest.mark.parametrize(("preset", "archive"), [("clif", "mimic-demo-clif"), ("meds", "mimic-demo-meds")])
def test_a_cohort_is_scored_with_an_external_model_and_missing_variables_are_listed(
    picu, real_data, tmp_path, preset, archive
):
    study = load_study(preset, ["scoring.allow_other_populations=true", "models=[cim]"])  # the model is of children
    pipeline = Pipeline(study, tmp_path, real_data(archive), models_from=picu.store.output_directory)
    pipeline.run()
    assert pipeline.store.count_rows("scores") == pipeline.store.count_rows("period_features") > 7000
    [note] = next(run for run in pipeline.runs if run.stage == "score").notes
    missing_variables = set(note.removesuffix(".").split(": ")[1].split(", "))
    assert missing_variables == {
        "venous_lactate",
        *([] if preset == "meds" else ["base_excess", "fibrinogen", "haematocrit"]),
    }


@pytest.mark.slow
def test_physionet2019_from_files_to_hourly_scores(real_data, tmp_path):
    files = sorted(real_data("physionet2019").rglob("*.psv"))[::20]
    for file in files:
        (directory := tmp_path / "data" / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory)
    study = load_study(
        "physionet2019",
        [
            "split.test_share=0.3",
            "scoring.allow_other_populations=true",  # one test patient is 14 years old
            "models.cim.common_steps=200",
            "models.ensemble={folds: 2, most_trees: 150, most_rows: 10000}",
        ],
    )
    (pipeline := Pipeline(study, tmp_path / "out", tmp_path / "data")).run()
    hours = pl.concat(
        pl.read_csv(file, separator="|", columns=["ICULOS", "SepsisLabel"]).with_columns(stay_id=pl.lit(file.stem))
        for file in files
    )
    scores = pl.DataFrame(pipeline.store.read_table("scores")).filter(model="ensemble")
    assert sorted(scores.select("hours", "stay_id").rows()) == sorted(hours.select("ICULOS", "stay_id").rows())

    # The challenge's utility score, computed from the labels in the files.
    rows = hours.join(
        scores.filter(split="test").cast({"hours": int}), left_on=["stay_id", "ICULOS"], right_on=["stay_id", "hours"]
    )
    lag_hours = pl.col("ICULOS") - 6 - pl.col("ICULOS").filter(SepsisLabel=1).min().over("stay_id")
    alert = (
        pl.when(lag_hours.is_null())
        .then(-0.05)
        .when(lag_hours <= -6)
        .then(((lag_hours + 12) / 6).clip(-0.05))
        .otherwise((3 - lag_hours) / 9)
    )
    rows = rows.with_columns(
        if_alert=alert, if_silent=pl.when(lag_hours > -6).then(-2 * (lag_hours + 6) / 9).otherwise(0)
    )
    observed, never, best = rows.select(
        observed=pl.when("alert").then("if_alert").otherwise("if_silent").sum(),
        never=pl.col("if_silent").sum(),
        best=pl.max_horizontal("if_alert", "if_silent").sum(),
    ).row(0)
    headline = next(run for run in pipeline.runs if run.stage == "evaluate").counts["headline"]
    assert headline["utility"] == pytest.approx((observed - never) / (best - never))
    assert headline["AUROC over all periods"] == pytest.approx(roc_auc_score(rows["SepsisLabel"], rows["risk"]))
    assert headline["utility"] > 0.15
    assert pipeline.runs[-1].counts["headline"]["AUROC over all periods"] > 0.6
