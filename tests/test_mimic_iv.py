"""The preset for MIMIC-IV's own tables, against two independent conversions of the same patients."""

import shutil
from datetime import timedelta

import polars as pl
import pytest
import yaml

import bedwatch
from exports import write_files
from extracts import Ingested

RESULT_KEY = ["stay_id", "variable", "observed"]
SHARED_VARIABLES = "heart_rate systolic_pressure diastolic_pressure mean_pressure spo2 fio2 sodium potassium bun"
SHARED_VARIABLES += " creatinine bilirubin albumin platelets white_cells haemoglobin inr ptt lactate ph pco2"


@pytest.fixture(scope="module")
def demo_directory(real_data, tmp_path_factory):
    """The demo's tables, with `chartevents` and `outputevents` rebuilt from the MEDS events, which lack `storetime`."""
    directory = shutil.copytree(real_data("mimic-demo"), tmp_path_factory.mktemp("mimic") / "data")
    code_parts = pl.col("code").str.extract_groups(r"^(?<prefix>\w+)//(?<itemid>2\d{5})//(?<valueuom>.*)")
    events = pl.scan_parquet(real_data("mimic-demo-meds") / "data/*/*.parquet").with_columns(code_parts).unnest("code")
    rows = events.select(
        "prefix",
        "subject_id",
        "hadm_id",
        "itemid",
        pl.col("valueuom").replace("UNK", None),
        charttime="time",
        storetime="time",
        valuenum="numeric_value",
        value=pl.coalesce("text_value", pl.col("numeric_value").cast(pl.String)),
    ).collect()
    for table, prefix in (("chartevents", "LAB"), ("outputevents", "SUBJECT_FLUID_OUTPUT")):
        rows.filter(prefix=prefix).drop("prefix").write_csv(directory / "icu" / f"{table}.csv")
    return directory


@pytest.fixture(scope="module")
def ingested(demo_directory, real_data):
    directories = {"mimic_iv": demo_directory} | {name: real_data(f"mimic-demo-{name}") for name in ("meds", "clif")}
    return {preset: Ingested(directory, preset) for preset, directory in directories.items()}


def get_shared_rows(ingested, get_rows):
    """Return each preset's rows in the admissions that all three have, up to the earliest of their three ends."""
    stays = pl.concat(result["stays"].select("stay_id", "length_hours") for result in ingested.values())
    ends = stays.group_by("stay_id").agg(pl.col("length_hours").min(), preset_count=pl.len()).filter(preset_count=3)
    return [
        get_rows(result).join(ends, on="stay_id").filter(pl.col("observed") <= (pl.col("length_hours") * 3600).round())
        for result in ingested.values()
    ]


def get_results(result):
    series = result["records"].select("stay_id", "series").explode("series").unnest("series").drop_nulls("variable")
    return series.explode("observed", "available", "value").with_columns(pl.col("value").round(3))


def get_spans(result):
    spans = result["records"].select("stay_id", "spans").explode("spans").unnest("spans")
    return spans.rename({"start": "observed"})


def test_the_stays_agree_three_ways(ingested):
    stays, meds, clif = (result["stays"].sort("stay_id") for result in ingested.values())
    clif = clif.join(stays, on="stay_id", how="semi")
    assert (len(stays), stays["patient_id"].n_unique(), stays["died"].sum()) == (275, 100, 15)
    assert stays["age_years"].equals(clif["age_years"])
    for other in (meds, clif):
        assert stays.select("stay_id", "patient_id", "sex").equals(other.select("stay_id", "patient_id", "sex"))
        # The conversions lack `hospital_expire_flag`, so the 42 blank discharge locations are unknown outcomes there.
        assert stays["died"].equals(other["died"].fill_null(False))
        assert (stays["died"].null_count(), other["died"].null_count()) == (0, 42)
        # They also end 4 stays at a `dischtime` that precedes `deathtime`.
        assert stays.filter(stays["length_hours"] != other["length_hours"])["died"].to_list() == [True] * 4


def test_the_results_agree_three_ways(ingested, demo_directory):
    results, meds, clif = get_shared_rows(ingested, get_results)
    # MEDS sets an infusion's rate to 0 at its end.
    is_compared = ~pl.col("variable").str.contains("phrine_|dopamine_") | (pl.col("value") > 0)
    rows, meds_rows = (set(frame.filter(is_compared).select(*RESULT_KEY, "value").rows()) for frame in (results, meds))
    assert len(meds_rows) > 170_000
    assert meds_rows <= rows
    # MEDS lacks only the bounds in the laboratory's comments.
    labs = pl.read_csv(demo_directory / "hosp/labevents.csv.gz", infer_schema=False)
    bounds = labs.filter(pl.col("valuenum").is_null(), pl.col("comments").str.contains("^[<>]"))
    starts = dict(ingested["mimic_iv"]["stays"].select("stay_id", "started_at").rows())
    extra_times = {f"{starts[stay] + timedelta(seconds=second):%F %T}" for stay, _, second, _ in rows - meds_rows}
    assert len(rows - meds_rows) < len(bounds)
    assert extra_times <= set(bounds["charttime"])

    clif = clif.filter(pl.col("variable").is_in(SHARED_VARIABLES.split()))
    matches = clif.join(results, on=[*RESULT_KEY, "value"], how="semi")
    assert len(matches) > 90_000
    assert len(matches) == len(clif)
    # CLIF has the laboratory's reporting times too, which MEDS lacks.
    sodium = clif.filter(variable="sodium").join(results, on=[*RESULT_KEY, "value"])
    assert sodium["available"].equals(sodium["available_right"])
    assert (sodium["available"] > sodium["observed"]).all()


def test_infusions_and_intensive_care_agree_three_ways(ingested):
    spans = get_shared_rows(ingested, get_spans)
    for name, min_count in (("icu", 130), ("norepinephrine", 900)):
        starts, meds, clif = (set(rows.filter(name=name).select("stay_id", "observed").rows()) for rows in spans)
        assert len(starts & meds & clif) >= min_count, (name, len(starts), len(meds), len(clif))
        assert len(starts & meds & clif) >= 0.95 * len(starts)
    units, meds_units = (ingested[preset]["locations"].drop("end_hours") for preset in ("mimic_iv", "meds"))
    assert set(units.rows()) == set(meds_units.rows())


def test_init_recognises_the_tables_with_or_without_chartevents(demo_directory, real_data):
    for directory in (real_data("mimic-demo"), demo_directory):
        assert yaml.safe_load(bedwatch.draft_study(directory))["extends"] == "mimic_iv"


def test_rows_count_from_their_storetime_and_a_lab_without_an_admission_is_assigned(tmp_path):
    result_header = "subject_id,hadm_id,itemid,charttime,storetime,value,valuenum,valueuom"
    files = {
        "hosp__patients": "subject_id,gender,anchor_age,anchor_year\n1,F,60,2150",
        "hosp__admissions": """
            subject_id,hadm_id,admittime,dischtime,deathtime,race,discharge_location,hospital_expire_flag
            1,10,2153-01-01 12:00:00,2153-01-03 00:00:00,2153-01-03 20:00:00,WHITE,DIED,1
            """,
        "hosp__transfers": "hadm_id,careunit,intime\n10,Medicine,2153-01-01 12:00:00\n10,,2153-01-03 20:00:00",
        "hosp__labevents": f"""
            {result_header}
            1,,50983,2153-01-01 10:00:00,2153-01-01 11:00:00,131,131,mEq/L
            1,10,50983,2153-01-01 17:00:00,2153-01-01 19:00:00,___,133,mEq/L
            1,10,50983,2153-01-01 18:00:00,,135,135,mEq/L
            1,10,51100,2153-01-01 18:00:00,2153-01-01 19:00:00,100,100,mEq/L
            """,
        "hosp__microbiologyevents": """
            subject_id,hadm_id,chartdate,charttime,test_name
            1,,2153-01-01 00:00:00,2153-01-01 15:00:00,"Blood Culture, Routine"
            """,
        "hosp__prescriptions": """
            hadm_id,starttime,stoptime,drug_type,drug,doses_per_24_hrs,route
            10,2153-01-01 13:00:00,2153-01-02 13:00:00,MAIN,Meropenem,3,IV
            10,2153-01-01 13:00:00,2153-01-02 13:00:00,MAIN,Morphine Sulfate,,IV
            """,
        "icu__chartevents": f"{result_header}\n1,10,223761,2153-01-03 17:00:00,2153-01-03 18:30:00,98.6,98.6,°F",
    }
    outcomes = "outcomes={culture: {label: Culture, events: [culture]}}"
    result = Ingested(write_files(tmp_path, **files), "mimic_iv", outcomes)
    assert result["stays"].select("age_years", "length_hours", "died").rows() == [(63, 56, True)]
    assert result.get_values("sodium") == [(131, -2, -1), (133, 5, 7)]
    assert result.get_values("temperature") == [(37, 53, 54.5)]
    assert result["outcomes"].select("outcome", "hours").rows() == [("death", 56), ("culture", 3)]
    assert get_spans(result).filter(kind="drug").select("name", "observed", "stop").rows() == [
        ("meropenem", 3600, 90_000)
    ]
    periods = result.featurize_periods()
    assert periods["sodium_max"].head(2).to_list() == [131, 133]
    assert periods["temperature_max"].tail(2).to_list() == [None, 37]


def test_a_study_overrides_a_shared_code_set(tmp_path):
    table = {"codes": {"sodium": "^1$", "weight": None}}
    study = {"extends": "mimic_iv", "sources": {"ehr": {"tables": {"labevents": table}}}}
    (path := tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    codes = bedwatch.load_study(path).sources["ehr"].tables["labevents"].codes
    assert (codes["sodium"], codes["heart_rate"], "weight" in codes) == ("^1$", "^220045$", False)
