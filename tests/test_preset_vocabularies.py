"""Each preset against the codes and units that its format's vocabulary permits."""

import shutil
from datetime import datetime, timedelta

import polars as pl
import pytest

from exports import write_files
from extracts import Ingested

START = datetime(2024, 5, 6)


def list_values(result):
    series = (series for record in result.tables["records"].to_pylist() for series in record["series"])
    return {entry["variable"]: entry["value"] for entry in series}


def list_drugs(result):
    spans = result["records"].select("stay_id", "spans").explode("spans").unnest("spans").filter(kind="drug")
    return spans.select("stay_id", "name", pl.col("start", "stop") / 3600).rows()


def ingest_meds(directory, events, **metadata):
    """Ingest one subject's `events` of hour, code, value, `hadm_id` and `order_id`, within a stay 101 of 18 hours."""
    stay = [(0, "HOSPITAL_ADMISSION//URGENT", None, 101, None), (18, "HOSPITAL_DISCHARGE//HOME", None, 101, None)]
    rows = [
        (1, START + timedelta(hours=hour), *rest) for hour, *rest in sorted([*stay, *events], key=lambda row: row[0])
    ]
    schema = {
        "subject_id": int,
        "time": pl.Datetime,
        "code": str,
        "numeric_value": float,
        "hadm_id": int,
        "order_id": int,
    }
    for name, table in {"data/0": pl.DataFrame(rows, schema, orient="row"), **metadata}.items():
        table.write_parquet(directory / f"{name}.parquet", mkdir=True)
    return Ingested(directory, "meds")


def test_meds_codes_of_the_current_conversion_are_mapped(tmp_path):
    events = [
        (0, "RACE//ASIAN", None, 101, None),
        (1, "LAB//SPECIMEN_COLLECTED//50912//STAT", None, 101, None),
        (2, "LAB//RESULT//50912//mg/dL", 2.5, 101, None),
        (2, "LAB//50983//mEq/L", 140, 101, None),
        *((3, f"LAB//{item}//UNK", points, 101, None) for item, points in ((220739, 3), (223900, 4), (223901, 6))),
        (4, "MEDICATION//Morphine Sulfate//Administered//00409176230", None, 101, None),
        (5, "MEDICATION//Morphine Sulfate//Not Given//00409176230", None, 101, None),
        (6, "INFUSION_START//221906", 0.3, 101, 1),
        (7, "INFUSION_START//221906", 0.1, 101, 2),
        (8, "INFUSION_END//221906", None, 101, 1),
        (11, "INFUSION_END//221906", None, 101, 2),
    ]
    codes = pl.DataFrame({"code": ["INFUSION_START//221906", "INFUSION_END//221906"], "description": "norepinephrine"})
    result = ingest_meds(tmp_path, events, **{"metadata/codes": codes})
    assert [result.get_values(name) for name in ("creatinine", "sodium", "coma_score")] == [
        [(2.5, 2, 2)],
        [(140, 2, 6)],
        [(13, 3, 3)],
    ]
    assert [row[1:] for row in list_drugs(result)] == [
        ("morphine", 4, None),
        ("norepinephrine", 6, 8),
        ("norepinephrine", 7, 11),
    ]
    assert result["stays"]["race"].to_list() == ["ASIAN"]


def test_a_meds_event_is_assigned_to_a_stay_by_id(tmp_path):
    events = [
        (10, "HOSPITAL_ADMISSION//URGENT", None, 102, None),
        (9, "LAB//220045//bpm", 70, 102, None),
        (12, "LAB//220045//bpm", 80, 101, None),
        (13, "LAB//220045//bpm", 90, None, None),
        (14, "LAB//220045//bpm", 99, 999, None),
    ]
    result = ingest_meds(tmp_path, events)
    assert result.get_values("heart_rate") == [(80, 12, 12), (70, -1, -1), (90, 3, 3)]
    assert result.counts["reasons"] == {"unknown_stay": 1}


def test_the_meds_demo_keeps_its_infusions_without_d_items(real_data, tmp_path):
    data = shutil.copytree(real_data("mimic-demo-meds"), tmp_path / "data", ignore=shutil.ignore_patterns("d_*"))
    source = pl.read_parquet(data / "data/*/*.parquet").filter(code="INFUSION_START//221906")
    assert sum(name == "norepinephrine" for _, name, *_ in list_drugs(Ingested(data, "meds"))) >= 0.99 * len(source) > 0


CLIF_LABS = {
    "ph_arterial,7.21,(no units),": "ph",
    "inr,2.4,(no units),": "inr",
    "glucose_fingerstick,99,mg/dL,": "glucose",
    "wbc,14.2,10^3/µL,blood/plasma/serum": "white_cells",
    "platelet_count,200,x10E3/uL,plasma_blood": "platelets",
    "so2_arterial,97,%,": "sao2",
    "bilirubin_conjugated,1,mg/dl,": "direct_bilirubin",
    "sodium,130,mmol/L,urine": None,
}


def test_clif_categories_are_mapped(tmp_path):
    time = "2024-05-06 08:00:00+00:00"
    columns = "lab_order_dttm,lab_collect_dttm,lab_result_dttm,lab_category,lab_value,reference_unit"
    stays = [
        f"{stay},p,{time},2024-05-07 08:00:00+00:00,6,{disposition}"
        for stay, disposition in enumerate(["home", "still_admitted"])
    ]
    files = {
        "clif_patient": "patient_id,sex_category,race_category,death_dttm\np,Female,White,\n",
        "clif_hospitalization": "\n".join(
            ["hospitalization_id,patient_id,admission_dttm,discharge_dttm,age_at_admission,discharge_category", *stays]
        ),
        "clif_adt": f"hospitalization_id,hospital_id,in_dttm,location_category\n0,a,{time},icu\n1,a,{time},icu\n",
        "clif_vitals": "hospitalization_id,recorded_dttm,vital_category,vital_value\n",
        "clif_labs": f"hospitalization_id,{columns},lab_specimen_category\n"
        + "".join(f"0,{time},{time},{time},{row}\n" for row in CLIF_LABS),
        "clif_medication_admin_continuous": f"""
            hospitalization_id,admin_dttm,med_category,mar_action_category,med_dose,med_route_category
            0,{time},angiotensin,start,1,iv
            0,{time},epinephrine,start,1,inhaled
            0,2024-05-06 10:00:00+00:00,angiotensin,dose_change,0.00,iv
            """,
    }
    result = Ingested(write_files(tmp_path, **files), "clif")
    assert set(list_values(result)) == set(CLIF_LABS.values()) - {None}
    assert result["stays"].select("died", "length_hours").rows() == [(False, 24), (None, None)]
    assert list_drugs(result) == [("0", "angiotensin", 0, 2)]


OMOP_RESULTS = [
    ("2951-2", "10*-3.eq/L", 140, "sodium", 140),
    ("29463-7", "[lb_us]", 100, "weight", 45.359237),
    ("3141-9", "[oz_av]", 1600, "weight", 45.359237),
    ("8302-2", "[in_us]", 50, "height", 127),
    ("777-3", "10*3/mm3", 200, "platelets", 200),
    ("2744-1", "[U]", 7.3, "ph", 7.3),
    ("76534-7", "mm[Hg]", 120, "systolic_pressure", 120),
    ("76535-4", "mm[Hg]", 80, "diastolic_pressure", 80),
    ("76536-2", "mm[Hg]", 93, "mean_pressure", 93),
    ("2028-9", "mmol/L", 24, "bicarbonate", 24),
    ("19891-1", "mm[Hg]", 38, "etco2", 38),
]


def test_omop_with_athenas_vocabulary_and_decimal_ids(tmp_path):
    concepts = ['1\t"quoted at the start\tDrug\tLocal\tX', "2\tOphthalmic\tRoute\tSNOMED\tY"]
    measurements = []
    for index, (loinc, unit, value, *_) in enumerate(OMOP_RESULTS):
        concepts += [f"{100 + index}\tx\tMeasurement\tLOINC\t{loinc}", f"{200 + index}\tx\tUnit\tUCUM\t{unit}"]
        measurements.append(f"-4406053801395356975,{100 + index},2024-05-06,{value},{200 + index}")
    files = {
        "CONCEPT": "\n".join(["concept_id\tconcept_name\tdomain_id\tvocabulary_id\tconcept_code", *concepts]),
        "person": "person_id,gender_concept_id,year_of_birth\n1,8532,1961\n",
        "death": "person_id,death_date\n",
        "care_site": "care_site_id,care_site_name,location_id\n5,Trauma SICU,9\n6,Medicine,9\n",
        "measurement": "\n".join(
            [
                "visit_occurrence_id,measurement_concept_id,measurement_date,value_as_number,unit_concept_id",
                *measurements,
            ]
        ),
        "visit_detail": """
            visit_occurrence_id,visit_detail_concept_id,visit_detail_start_date,care_site_id
            2,9201,2024-05-06,5
            """,
        "drug_exposure": """
            visit_occurrence_id,drug_concept_id,drug_source_value,drug_exposure_start_date,drug_exposure_end_date,route_concept_id
            2,0,phenylephrine,2024-05-06,2024-05-06,2
            """,
    }
    visits = {
        "visit_occurrence_id": pl.Series([-4406053801395356975, 2, 3]).cast(pl.Decimal(38, 10)),
        "person_id": pl.Series([1, 1, 1]).cast(pl.Decimal(38, 10)),
        "visit_concept_id": [8870, 9201, 262],
        "care_site_id": [5, 6, 6],
        "visit_start_date": START.date(),
        "visit_end_date": START.date() + timedelta(days=1),
        "visit_type_concept_id": [32817, 32817, 32220],
        "discharged_to_concept_id": [0, 38004279, 0],
    }
    pl.DataFrame(visits).write_parquet(write_files(tmp_path, **files) / "visit_occurrence.parquet")
    result = Ingested(tmp_path, "omop")
    stays = result["stays"].select("hospital_id", "stay_id", "sex", "died", "transferred", pl.col("ended_at").is_null())
    assert stays.rows() == [
        ("9", "-4406053801395356975", "female", False, False, False),
        ("9", "2", "female", False, True, False),
        ("9", "3", "female", None, None, True),
    ]
    assert list_values(result) == {variable: [pytest.approx(value)] for *_, variable, value in OMOP_RESULTS}
    assert result.counts["reasons"] == {"duplicate": 1, "not_systemic": 1}
    assert result.featurize_periods().filter(stay_id="2")["had_icu"].any()


def test_the_omop_demo_has_the_same_death_count_as_the_other_conversions(real_data, tmp_path):
    for name in ("person", "death", "care_site", "visit_occurrence", "visit_detail", "drug_exposure"):
        shutil.copy(real_data("mimic-omop-demo") / f"{name}.csv", tmp_path)
    shutil.copy(real_data("mimic-omop-demo") / "2b_concept.csv", tmp_path / "concept.csv")
    header = "visit_occurrence_id,measurement_concept_id,measurement_date,value_as_number,unit_concept_id\n"
    (tmp_path / "drug_exposure.csv").unlink()  # it names drugs only by concepts that the demo's vocabulary lacks
    stays = Ingested(write_files(tmp_path, measurement=header), "omop")["stays"]
    assert (len(stays), stays["died"].sum(), stays["transferred"].sum()) == (119 + 82 + 38 + 13, 15, 1)


def test_eicu_labels_are_mapped(tmp_path):
    files = {
        "patient": """
            patientunitstayid,uniquepid,hospitalid,gender,age,ethnicity,unittype,unitdischargeoffset,unitdischargelocation,unitdischargestatus,hospitaldischargeoffset,hospitaldischargestatus
            1,a,7,Male,58,,MICU,1500,Floor,Alive,3000,Alive
            2,b,7,Male,58,,MICU,1500,Death,Expired,1504,Alive
            3,c,7,Male,58,,MICU,1500,Death,Expired,1504,
            """,
        "lab": """
            patientunitstayid,labresultoffset,labresultrevisedoffset,labname,labresult,labresulttext,labmeasurenamesystem
            1,60,60,Base Deficit,6,6,mEq/L
            1,120,120,Base Excess,2,2,mEq/L
            """,
        "vitalAperiodic": """
            patientunitstayid,observationoffset,noninvasivesystolic,noninvasivediastolic,noninvasivemean
            """,
        "nurseCharting": """
            patientunitstayid,nursingchartoffset,nursingchartentryoffset,nursingchartcelltypevallabel,nursingchartcelltypevalname,nursingchartvalue
            1,60,60,Score (Glasgow Coma Scale),Value,14
            1,60,60,MAP (mmHg),Value,70
            1,120,120,Arterial Line MAP (mmHg),Value,72
            """,
        "medication": """
            patientunitstayid,drugorderoffset,drugstartoffset,drugstopoffset,drugordercancelled,prn,drugname,drughiclseqno,frequency,routeadmin
            1,60,60,900,Yes,No,norepinephrine,2051,continuous,IV
            2,60,60,120,No,No,,2051,continuous,IV
            """,
    }
    result = Ingested(write_files(tmp_path, **files), "eicu")
    assert result["stays"]["died"].to_list() == [False, None, True]
    assert list_values(result) == {"base_excess": [-6, 2], "coma_score": [14], "mean_pressure": [70, 72]}
    assert list_drugs(result) == [("1", "norepinephrine", 1, 15), ("2", "norepinephrine", 1, 2)]
