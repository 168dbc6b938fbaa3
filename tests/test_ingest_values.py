"""Unit conversion, plausible ranges and parsing of result values."""

import pytest

from bedwatch.errors import BedwatchError
from bedwatch.study.loading import load_study


@pytest.mark.parametrize(
    ("name", "value", "unit", "variable", "expected"),
    [
        ("Glucose", 90, "mg/dL", "glucose", 90),
        ("GLUCOSE, SERUM", 90, "MG/DL", "glucose", 90),
        ("Glucose", 5, "mmol/l", "glucose", 90.08),
        ("Creatinine", 88.4, "µmol/L", "creatinine", 1.0),
        ("Creatinine", 88.4, "mcmol/L", "creatinine", 1.0),
        ("PCO2", 5.333, "kPa", "pco2", 40.0),
        ("Calcium, Ionized", 4.8, "mg/dL", "ionised_calcium", 1.198),
        ("Hemoglobin", 120, "g/L", "haemoglobin", 12),
        ("Bilirubin Total", 171, "umol/L", "bilirubin", 10.0),
        ("Platelet Count", 250_000, "/uL", "platelets", 250),
        ("Lactate", "<0.5", "mmol/L", "lactate", 0.5),
        ("Glucose", "> 500", "mg/dL", "glucose", 500),
        ("Base Excess", "-3.5e0", "mmol/L", "base_excess", -3.5),
        ("Sodium", 140, None, "sodium", 140),
    ],
)
def test_a_result_is_stored_in_the_variables_unit(extract, name, value, unit, variable, expected):
    [(actual, _, _)] = extract.add_stay().add_lab(name, value, unit, 1, 2).ingest().get_values(variable)
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "value", "unit", "reason", "detail"),
    [
        ("Glucose", 90, "furlongs", "unknown_unit", "furlongs"),
        ("Glucose", 9, None, "no_unit", "9"),  # plausible in mg/dL and in mmol/L
        ("Glucose", 3, "mg/dL", "out_of_range", "3 mg/dL"),  # glucose ranges overlap: no unit inference
        ("Potassium", "haemolysed", "mEq/L", "not_a_number", "haemolysed"),
        ("Potassium", "inf", "mEq/L", "not_a_number", "inf"),
        ("Potassium", "", "mEq/L", "no_value", None),
        ("Glucose, Urine", 90, "mg/dL", "unmapped", "Glucose, Urine"),
        ("Hemoglobin A1c", 9, "%", "unmapped", "Hemoglobin A1c"),
    ],
)
def test_an_invalid_result_is_rejected_with_file_row_and_reason(extract, name, value, unit, reason, detail):
    ingested = extract.add_stay().add_lab("Sodium", 140, "mEq/L", 1, 2).add_lab(name, value, unit, 1, 2).ingest()
    rejects = ingested["rejects"].select("file", "row", "reason", "detail")
    assert rejects.rows() == [("hf_f_lab_procedure.csv", 3, reason, detail)]


def test_a_unit_id_missing_from_the_dictionary_is_rejected_as_unknown(extract):
    extract.add_stay().add_lab("Sodium", 140, "mEq/L", 1, 2).rows["hf_d_unit"].clear()
    assert extract.ingest()["rejects"].select("reason", "detail").rows() == [("unknown_unit", "result_units_id 1")]


def test_default_units_apply_to_rows_without_a_unit(extract):
    extract.add_stay().add_lab("Glucose", 9, None, 1, 2)
    ingested = extract.ingest("sources.ehr.tables.hf_f_lab_procedure.default_units.glucose=mmol/L")
    assert ingested.get_values("glucose") == [(162.144, 1, 2)]


def test_a_unit_is_inferred_only_if_exactly_one_is_plausible(extract):
    extract.add_stay().add_vital("Temperature", 98.6, "degC", 1).add_vital("Temperature", 37, "°F", 2)
    extract.add_vital("Temperature", 60, "degC", 3)
    for hour, value in enumerate([0.4, 40, "40%", 5]):
        extract.add_vital("FiO2", value, None, hour)
    ingested = extract.ingest()
    assert ingested.get_values("temperature") == [(37, 1, 1), (37, 2, 2)]
    assert [value for value, _, _ in ingested.get_values("fio2")] == [0.4, 0.4, 0.4]
    assert (ingested.counts["unit_inferred"], ingested.list_reject_reasons()) == (4, ["out_of_range"] * 2)


def test_self_evident_variables_have_disjoint_ranges_per_unit():
    for variable in load_study("picu").variables.values():
        if variable.self_evident:
            raw_ranges = sorted(
                [(bound - offset) / scale for bound in variable.range]
                for scale, offset in set(variable.get_conversions().values())
            )
            assert all(lower[1] < upper[0] for lower, upper in zip(raw_ranges, raw_ranges[1:], strict=False))  # noqa: RUF007


def test_a_blood_pressure_pair_is_split_into_two_variables(extract):
    ingested = (
        extract.add_stay().add_vital("Blood Pressure", "120/80", "mmHg", 1).add_vital("BP", 120, "mmHg", 2).ingest()
    )
    assert ingested.get_values("systolic_pressure") == [(120, 1, 1)]
    assert ingested.get_values("diastolic_pressure") == [(80, 1, 1)]
    assert ingested.list_reject_reasons() == ["not_a_pair"]


def test_ingest_raises_when_a_variable_exceeds_rejected_share(extract):
    extract.add_stay()
    for minute in range(400):
        extract.add_lab("Glucose", 90, "mg%%" if minute % 2 else "mg/dL", minute / 60, 8)
    with pytest.raises(BedwatchError, match="200 of 400 rows of glucose were rejected, mostly as unknown_unit"):
        extract.ingest()
    assert extract.ingest("limits.rejected_share=1").counts["reasons"] == {"unknown_unit": 200}


def test_ingest_raises_when_a_table_matches_no_stay(extract):
    extract.add_stay()
    for minute in range(100):
        extract.add_vital("Heart Rate", 90, "bpm", minute / 60, stay="E1")
    with pytest.raises(BedwatchError, match="no row of hf_f_clinical_event was kept, most being unknown_stay"):
        extract.ingest()
