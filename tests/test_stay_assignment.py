"""Rows that have only a patient id are assigned to a stay by their time."""

import polars as pl
import pytest

import bedwatch
from bedwatch.errors import BedwatchError
from commands import SECRET, list_files_with
from deliveries import assert_same_tables
from exports import LABS, STAYS, ingest_exports, write_files, write_study

PATIENT_LABS = {key: value for key, value in LABS.items() if key != "stay"} | {"patient": "mrn"}


def format_stays(*stays):
    """Return a file of stays from `(hospital, stay, patient, start, end)`, with times as `day hour` in March 2021."""
    rows = (
        f"{hospital},{stay},{patient},2021-03-{start}:00,{end and f'2021-03-{end}:00'},2016-03-20,F,home"
        for hospital, stay, patient, start, end in stays
    )
    return "\n".join([STAYS.splitlines()[0], *rows])


def format_sodium(*results):
    """Return a file of sodium results from `(patient, time, value)`."""
    rows = (f"{patient},2021-03-{time}:00,2021-03-{time}:30,sodium,{value},mmol/L" for patient, time, value in results)
    return "\n".join(["mrn,drawn,reported,test,result,unit", *rows])


def get_values_by_stay(records):
    return {
        record["stay_id"]: [value for series in record["series"] for value in series["value"]]
        for record in records.to_pylist()
    }


def ingest_into(study_path, data_directory, output_directory, spark=None):
    store = bedwatch.TableStore(output_directory)
    return store, bedwatch.ingest_sources(bedwatch.load_study(study_path), store, data=data_directory, spark=spark)


def test_each_row_gets_the_ongoing_or_next_stay_or_a_reject_reason(tmp_path):
    stays = format_stays(
        ("a", "first", "p1", "10 08", "12 08"),
        ("a", "second", "p1", "12 08", "13 08"),
        ("a", "third", "p1", "13 20", "14 08"),
        ("a", "long", "p2", "10 08", "15 08"),
        ("b", "open", "p2", "14 08", ""),
    )
    labs = format_sodium(
        ("p1", "09 07", 130),  # 25 hours before the first stay
        ("p1", "09 08", 131),
        ("p1", "12 07", 132),  # also within 24 hours of the second stay
        ("p1", "12 08", 133),  # at the end of one stay and the start of the next
        ("p1", "13 08", 134),
        ("p1", "13 09", 135),
        ("p1", "14 09", 136),
        ("p2", "14 07", 137),
        ("p2", "14 09", 138),  # during two stays
        ("p2", "16 09", 139),
        ("p3", "11 09", 140),
        ("", "11 09", 141),
        ("p1", "11 09", 999),
        ("p1", "20 09", 999),
        ("p1", "99 09", 142),
    )
    ingested = ingest_exports(tmp_path, {"labs": PATIENT_LABS}, visits=stays, labs=labs)
    expected = {"first": [131, 132], "second": [133, 134], "third": [135], "long": [137], "open": [139]}
    assert get_values_by_stay(ingested.tables["records"]) == expected
    assert ingested.get_values("sodium")[0] == (131, -24, -23.5)
    assert ingested["rejects"].sort("row").select("row", "rows", "reason", "stay_id", "detail").rows() == [
        (2, 3, "outside_stays", None, None),
        (10, 1, "ambiguous_stay", None, None),
        (12, 1, "unknown_patient", None, None),
        (13, 1, "no_stay_id", None, None),
        (14, 1, "out_of_range", "first", "999 mmol/L"),
        (16, 1, "unreadable_time", None, None),
    ]
    variables = dict(bedwatch.check_study(ingested.study, tmp_path).sections)["Variables"]
    assert variables.select("variable", "kept").rows() == [("sodium", 7)]


def test_a_stay_id_takes_precedence_and_a_hospital_and_its_zone_restrict_the_match(tmp_path):
    stays = format_stays(("a", "1", "7", "10 08", "12 08"), ("b", "1", "7", "10 08", "12 08"))
    labs = """
        site,visit,mrn,drawn,reported,test,result,unit
        a,1,8,2021-03-10 09:00,2021-03-10 09:00,sodium,131,mmol/L
        a,,7,2021-03-11T22:30Z,2021-03-11T22:30Z,sodium,132,mmol/L
        a,,7,2021-03-11T23:30Z,2021-03-11T23:30Z,sodium,133,mmol/L
        b,,7,2021-03-12 07:00,2021-03-12 07:00,sodium,134,mmol/L
        b,,7,2021-03-12 09:00,2021-03-12 09:00,sodium,135,mmol/L
        """
    table, source = LABS | {"patient": "mrn", "hospital": "site"}, {"hospital_timezones": {"a": "Asia/Tokyo"}}
    ingested = ingest_exports(
        tmp_path, {"labs": table}, source | {"timezone": "America/Denver"}, visits=stays, labs=labs
    )
    assert ingested.get_values("sodium") == [(131, 1, 1), (132, 47.5, 47.5), (134, 47, 47)]
    assert ingested.counts["reasons"] == {"outside_stays": 2}


def test_orders_moves_and_blood_pressure_pairs_are_assigned(tmp_path):
    tables = {
        "drugs": {"holds": "drug_orders", "patient": "mrn", "drug": "drug", "start": "at"},
        "moves": {"holds": "locations", "patient": "mrn", "start": "at", "unit": "ward"},
        "chart": {
            "holds": "measurements",
            "patient": "mrn",
            "observed": "at",
            "columns": {"bp": "systolic_pressure/diastolic_pressure"},
            "care": {"column": "ward", "settings": {"icu": "icu"}},
        },
    }
    files = {
        "drugs": "mrn,at,drug\np1,2021-03-20 10:00,morphine",
        "moves": "mrn,at,ward\np1,2021-03-20 09:00,7 West",
        "chart": "mrn,at,bp,ward\np1,2021-03-20 11:00,120/80,ICU\np9,2021-03-20 11:00,90/50,ICU",
    }
    ingested = ingest_exports(tmp_path, tables, **files)
    spans = ingested.tables["records"]["spans"][0].as_py()
    assert {(span["name"], span["start"] / 3600) for span in spans} == {("morphine", 2), ("icu", 3)}
    assert ingested["locations"].select("unit", "start_hours").rows() == [("7 West", 1)]
    assert (ingested.get_values("diastolic_pressure"), ingested.counts["reasons"]) == (
        [(80, 3, 3)],
        {"unknown_patient": 1},
    )


def test_a_later_stay_does_not_change_the_rows_of_an_earlier_one(tmp_path):
    first, labs = ("a", "1", "p1", "10 08", ""), format_sodium(("p1", "10 09", 131), ("p1", "11 07", 132))
    for later_stays in ([], [("b", "2", "p1", "11 08", "")]):
        ingested = ingest_exports(tmp_path, {"labs": PATIENT_LABS}, visits=format_stays(first, *later_stays), labs=labs)
        assert get_values_by_stay(ingested.tables["records"])["1"] == [131, 132]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"patient": None}, "give `stay`, `patient` or both"), ({"offsets": "hours"}, "`patient` needs calendar times")],
)
def test_an_invalid_mapping_raises(tmp_path, changes, message):
    with pytest.raises(BedwatchError, match=message):
        bedwatch.load_study(write_study(tmp_path, {"labs": PATIENT_LABS | changes}))


def test_mostly_ambiguous_rows_stop_the_ingest(tmp_path):
    stays = format_stays(("a", "1", "p1", "10 08", "12 08"), ("a", "2", "p1", "10 09", "12 08"))
    labs = format_sodium(*[("p1", "11 09", 140)] * 100)
    with pytest.raises(BedwatchError, match="100 of 100 rows of sodium were rejected, mostly as ambiguous_stay"):
        ingest_exports(tmp_path, {"labs": PATIENT_LABS}, visits=stays, labs=labs)


@pytest.mark.parametrize("backend", ["local", pytest.param("spark", marks=pytest.mark.slow)])
def test_late_and_corrected_stays_give_the_tables_of_a_full_refresh(tmp_path, backend, request):
    spark = request.getfixturevalue("spark") if backend == "spark" else None
    study = write_study(tmp_path, {"labs": PATIENT_LABS}, missing_files="keep")
    deliveries = [
        {
            "visits_1": format_stays(("a", "1", "p1", "10 08", ""), ("a", "9", "p9", "10 08", "11 08")),
            "labs_1": format_sodium(
                ("p1", "10 09", 131),
                ("p1", "15 09", 132),
                ("p2", "15 09", 133),
                ("p2", "15 10", 999),
                ("p9", "10 09", 139),
            ),
        },
        # A second stay while the first is open, and a stay that arrives after its results.
        {"visits_2": format_stays(("a", "2", "p1", "15 08", ""), ("a", "3", "p2", "15 08", "16 08"))},
        # The first stay is corrected to another patient's, which resolves the ambiguity.
        {"visits_3": format_stays(("a", "1", "p4", "10 08", "12 08")), "labs_2": format_sodium(("p2", "15 11", 134))},
    ]
    expected_values = [
        {"1": [131, 132], "9": [139]},
        {"1": [131], "2": [], "3": [133], "9": [139]},
        {"1": [], "2": [132], "3": [133, 134], "9": [139]},
    ]
    for files, expected in zip(deliveries, expected_values, strict=True):
        write_files(tmp_path / "all", **files)
        store, result = ingest_into(study, write_files(tmp_path / "data", **files), tmp_path / "out", spark)
        assert get_values_by_stay(store.read_table("records")) == expected
        if "labs_1" in files:
            write_files(tmp_path / "data", labs_0=format_sodium())
            (tmp_path / "data/labs_1.csv").unlink()  # its rows remain in the ledger
    full_store, full_result = ingest_into(study, tmp_path / "all", tmp_path / "full")
    assert_same_tables(store, full_store)
    assert (result.reject_counts, result.source_row_counts) == (
        full_result.reject_counts,
        full_result.source_row_counts,
    )
    assert '"changed": 3' in pl.DataFrame(store.read_table("runs")).sort("started_at")["counts"][-1]


@pytest.mark.parametrize(("has_stay", "hospital_id"), [(True, "a"), pytest.param(False, None, marks=pytest.mark.slow)])
def test_forget_erases_unassigned_rows_and_excludes_them_from_later_ingests(tmp_path, has_stay, hospital_id):
    stays = [("a", "1", "p1", "10 08", "12 08"), *[("a", "2", SECRET, "10 08", "12 08")] * has_stay]
    labs = format_sodium(
        ("p1", "10 09", 131), (SECRET, "10 09", 132), (SECRET, "20 09", 133), (SECRET, "11 09", SECRET)
    )
    data = write_files(tmp_path / "data", visits=format_stays(*stays), labs=labs)
    store, _ = ingest_into(study := write_study(tmp_path, {"labs": PATIENT_LABS}), data, tmp_path / "out")
    assert list_files_with(tmp_path / "out")
    with pytest.raises(BedwatchError, match="no stay has that patient's id"):
        bedwatch.forget_patient(store, SECRET, hospital_id="b", drop_history=True)
    assert bedwatch.forget_patient(store, SECRET, hospital_id=hospital_id, drop_history=True).stay_count == has_stay
    assert not list_files_with(tmp_path / "out")
    store, result = ingest_into(study, write_files(data, labs_2=labs), tmp_path / "out")
    assert not list_files_with(tmp_path / "out")
    assert result.reject_counts == {"forgotten": 6 + has_stay, "duplicate": 1}
