"""Mapping of dispositions to outcomes. Missing or conflicting data never defaults to survival."""

import pytest

from exports import VISITS, ingest_exports

HEADER = "site,visit,mrn,came,left,born,sex,how,flag\n"


def read_outcomes(directory, *rows, **mapping):
    """Return `died` for rows of `left,how,flag`, and the `doubtful_outcome` count."""
    lines = [
        f"a,{index:02},p{index},2021-03-20 08:00,{end_time},2016-03-20,F,{other_fields}\n"
        for index, (end_time, _, other_fields) in enumerate(row.partition(",") for row in rows)
    ]
    table = {key: value for key, value in (VISITS | mapping).items() if value is not None}
    result = ingest_exports(directory, {"visits": table}, visits=HEADER + "".join(lines))
    return result["stays"]["died"].to_list(), result.counts["doubtful_outcome"]


def test_unmatched_death_terms_give_a_null_outcome_and_are_counted(tmp_path):
    dispositions = [
        "Expired",
        "DECEASED",
        "Dead on arrival",
        "To morgue",
        "Organ donor",
        "Did not survive",
        "Verstorben",
        "Død",
    ]
    assert read_outcomes(tmp_path, *(f"2021-03-22,{disposition}," for disposition in dispositions)) == ([None] * 8, 8)


def test_uninformative_dispositions_give_a_null_outcome(tmp_path):
    dispositions = [
        "",
        "Unknown",
        "UNK",
        "Not recorded",
        "?",
        "-",
        "Still a patient",
        "Inpatient",
        "Currently admitted",
        "None",
    ]
    assert read_outcomes(tmp_path, *(f"2021-03-22,{disposition}," for disposition in dispositions)) == ([None] * 10, 0)


def test_other_dispositions_map_to_survival(tmp_path):
    dispositions = [
        "Home",
        "Hospice",
        "Not expired",
        "Inpatient rehabilitation",
        "Other",
        "01",
        "Admitted to another hospital",
    ]
    assert read_outcomes(tmp_path, *(f"2021-03-22,{disposition}," for disposition in dispositions)) == ([False] * 7, 0)


def test_an_open_stay_never_maps_to_survival(tmp_path):
    rows = [",Home,", ",Died,", "2021-03-22,Home,open", "2021-03-22,Home,"]
    assert read_outcomes(tmp_path, *rows, still_admitted={"flag": "open"})[0] == [None, True, None, False]


def test_conflicting_outcome_columns_give_a_null_outcome(tmp_path):
    rows = [
        f"2021-03-22,{raw_values}"
        for raw_values in ("Died,0", "Died,1", "Home,1", "Home,0", ",0", "Home,", "Expired,0")
    ]
    mapping = {"died": {"how": "^died", "flag": "1"}, "survived": {"flag": "0"}}
    assert read_outcomes(tmp_path, *rows, **mapping) == ([None, True, True, False, False, None, None], 2)


@pytest.mark.parametrize(("survived", "expected_if_blank"), [(None, None), ({"how": "^(home)?$"}, False)])
def test_disposition_defaults_to_the_died_column(tmp_path, survived, expected_if_blank):
    rows = [f"2021-03-22,{disposition}," for disposition in ("Died", "Home", "Unknown", "Expired", "")]
    outcomes, _ = read_outcomes(tmp_path, *rows, disposition=None, survived=survived)
    assert outcomes == [True, False, None, None, expected_if_blank]


@pytest.mark.parametrize(
    "disposition",
    [
        *("PatientExpired", "Expired48h", "Deaths", "Mortality", "Donor", "Body released", "DECD"),
        *("NotRecorded", "Not entered", "No Disposition", "Unable to determine", "N/K", "DISCHARGE//None"),
        *("StillPatient", "Currently hospitalized", "Inhouse", "In ICU"),
    ],
)
def test_spelling_variants_of_death_or_unknown_give_a_null_outcome(tmp_path, disposition):
    assert read_outcomes(tmp_path, f"2021-03-22,{disposition},")[0] == [None]


def test_a_survival_flag_is_ignored_while_the_patient_is_admitted(tmp_path):
    rows = [f"2021-03-22,{disposition},0" for disposition in ("In house", "Pending", "Not yet discharged", "Home")]
    assert read_outcomes(tmp_path, *rows, survived={"flag": "0"})[0] == [None, None, None, False]


@pytest.mark.parametrize(
    ("key", "time", "expected"),
    [
        ("died_at", "2021-03-21 10:00", None),
        ("died_at", "2021-03-22 12:00", False),
        ("death_record", "2021-03-19", None),
        ("death_record", "1900-01-01", False),
    ],
)
def test_a_death_time_before_the_discharge_contradicts_survival(tmp_path, key, time, expected):
    assert read_outcomes(tmp_path, f"2021-03-22 12:00,Home,{time}", **{key: "flag"})[0] == [expected]


@pytest.mark.parametrize(
    ("second_row", "expected"),
    [
        ("03-22,Expired", None),
        ("03-21,Expired", None),
        ("03-22,Unknown", None),
        ("03-21,", False),
        ("03-21,Died", True),
    ],
)
def test_a_survivor_row_does_not_supersede_a_later_or_contradictory_one(tmp_path, second_row, expected):
    rows = (row.split(",") for row in ("03-21,Home", second_row))
    lines = [f"a,1,p1,2021-03-20 08:00,2021-{day},2016-03-20,F,{disposition},\n" for day, disposition in rows]
    assert ingest_exports(tmp_path, {}, visits=HEADER + "".join(lines))["stays"]["died"].to_list() == [expected]


def test_a_placeholder_birth_date_does_not_stop_ingest(tmp_path):
    lines = [
        f"a,{id},p{id},2021-03-20,2021-03-22,{birth_date},F,Home,\n"
        for id, birth_date in enumerate(("2016-03-20", "00/00/00"))
    ]
    ages = ingest_exports(tmp_path, {}, visits=HEADER + "".join(lines))["stays"]["age_years"]
    assert ages.round().to_list() == [5, None]
