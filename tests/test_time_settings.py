"""Zones, two-digit years, numeric dates, dates without a time, and assumed delays."""

from datetime import datetime

import polars as pl
import pytest
import yaml

from bedwatch.errors import BedwatchError
from bedwatch.ingest.notes import describe_result_times
from bedwatch.ingest.times import parse_times
from exports import LAB_HEADER, LABS, STAYS, VISITS, format_labs, ingest_exports, write_files
from extracts import Ingested

LACTATE = format_labs("Lactate,2,mmol/L")
UNREPORTED_LABS = {key: value for key, value in LABS.items() if key != "available"}


@pytest.mark.parametrize(
    ("laboratory_zones", "available_hours"),
    [
        ({}, 2),
        ({"timezone": "UTC"}, 3),
        ({"timezone": "America/New_York"}, 7),
        ({"timezone": "America/New_York", "hospital_timezones": {"a": "UTC"}}, 3),
        ({"hospital_timezones": {"b": "UTC"}}, 2),
    ],
)
def test_a_source_timezone_defaults_to_that_of_the_stay(tmp_path, laboratory_zones, available_hours):
    sources = {
        "ehr": {"format": "tables", "timezone": "Europe/Oslo", "tables": {"visits": VISITS}},
        "laboratory": {"format": "tables", "tables": {"labs": LABS}} | laboratory_zones,
    }
    (study := tmp_path / "study.yaml").write_text(yaml.safe_dump({"extends": "hospital", "sources": sources}))
    result = Ingested(write_files(tmp_path, visits=STAYS, labs=LACTATE), str(study))
    assert result.get_values("lactate") == [(2, available_hours - 1, available_hours)]


@pytest.mark.parametrize(
    "files",
    [
        {"labs": LACTATE.replace("10:00", "10:00+01:00")},
        {"labs": LACTATE, "visits": STAYS.replace("08:00", "08:00+01:00")},
        {"labs": LACTATE, "visits": STAYS.replace("22 08:00", "22 08:00+01:00")},
    ],
)
def test_mixed_naive_and_offset_times_require_a_timezone(tmp_path, files):
    with pytest.raises(BedwatchError, match="set `timezone`"):
        ingest_exports(tmp_path, {"labs": LABS}, **files)
    result = ingest_exports(tmp_path, {"labs": LABS}, {"timezone": "Europe/Oslo"}, **files)
    assert (result.get_values("lactate"), result["stays"]["length_hours"].item()) == ([(2, 1, 2)], 48)


def read_ages(directory, births, table=VISITS, **source):
    rows = [f"a,{index},p{index},2021-03-20 08:00,2021-03-22,{birth},F,home\n" for index, birth in enumerate(births)]
    result = ingest_exports(directory, {"visits": table}, source, visits=STAYS.splitlines(True)[0] + "".join(rows))
    return result["stays"]["age_years"].round().to_list(), result


def test_a_two_digit_birth_year_precedes_the_admission(tmp_path):
    assert read_ages(tmp_path, ["20-MAR-50", "20-MAR-75", "20-MAR-01", "20-MAR-30"])[0] == [71, 46, 20, 91]
    assert read_ages(tmp_path, ["20/03/50", "20/03/1950"], date_order="dmy")[0] == [71, 71]
    assert read_ages(tmp_path, ["50-03-20"], date_order="ymd")[0] == [71]
    assert read_ages(tmp_path, ["50", "1950"], VISITS | {"birth": [], "birth_year": "born"})[0] == [71, 71]


def test_an_ambiguous_two_digit_birth_year_requires_youngest_age_years(tmp_path):
    births = ["20-MAR-20", "20-MAR-21", "20-MAR-50"]
    with pytest.raises(BedwatchError, match=r"two-digit year .* `youngest_age_years`"):
        read_ages(tmp_path, births)
    assert read_ages(tmp_path, births, youngest_age_years=0)[0] == [1, 0, 71]
    assert read_ages(tmp_path, births, youngest_age_years=18)[0] == [101, 100, 71]


def test_an_invalid_birth_date_nulls_the_age_and_retains_the_stay(tmp_path):
    births = ["18342", "unknown", "1950-02-30", "2030-01-01", "1900-01-01", "", "1950-03-20"]
    ages, result = read_ages(tmp_path, births)
    assert (ages, result.list_reject_reasons()) == ([None] * 6 + [71], ["implausible_static"] * 5)
    assert read_ages(tmp_path, births, numeric_dates="excel")[0][0] == 71


@pytest.mark.parametrize(
    ("system", "text", "time_column"),
    [
        ("excel", "44275.375", "local"),
        ("excel", "44275,37499999", "local"),
        ("excel_1904", "42813.375", "local"),
        ("sas", "1931850000", "local"),
        ("unix", "1616230800", "utc"),
        ("unix", "1616230800000", "utc"),
    ],
)
def test_a_numeric_date_requires_the_numeric_dates_setting(system, text, time_column):
    raw_values = pl.Series("drawn", [text, "2021-03-20 09:00"])
    with pytest.raises(BedwatchError, match=r"in drawn, .* `numeric_dates`"):
        parse_times(raw_values, None)
    assert parse_times(raw_values, None, system)[time_column][0] == datetime(2021, 3, 20, 9)


def test_an_integer_serial_number_is_a_date_without_a_time(tmp_path):
    labs = f"{LAB_HEADER}\n1,44275.375,44275,Lactate,2,mmol/L\n"
    result = ingest_exports(tmp_path, {"labs": LABS}, {"numeric_dates": "excel"}, labs=labs)
    assert result.get_values("lactate") == [(2, 1, pytest.approx(16 - 1 / 3600))]


@pytest.mark.parametrize("key", ["death_record", "died_at"])
@pytest.mark.parametrize(
    ("death", "timezone", "expected_hours"),
    [
        ("2024-05-08", "America/Chicago", 56),
        ("2024-05-08 00:00:00", "America/Chicago", 56),
        ("2024-05-08 05:00:00Z", "America/Chicago", 56),
        ("2024-05-08 05:00:00Z", None, 56),
        ("2024-05-08 06:00:00Z", "America/Chicago", 41),
        ("2024-05-08 06:30:00Z", None, 41.5),
    ],
)
def test_a_date_only_death_is_timed_at_the_end_of_the_stay(tmp_path, key, death, timezone, expected_hours):
    visits = "site,visit,mrn,came,left,born,sex,how,death\n" + "".join(
        f"a,{stay},p{stay},2024-05-06 13:00Z,2024-05-08 21:00Z,,F,{disposition},{death}\n"
        for stay, disposition in ((1, "died"), (2, "hospice"))[: 1 + (expected_hours == 56)]
    )
    source = {"timezone": timezone} if timezone else {}
    result = ingest_exports(tmp_path, {"visits": VISITS | {key: "death"}}, source, visits=visits)
    assert result["outcomes"].select("stay_id", "hours").rows() == [("1", expected_hours)]


@pytest.mark.parametrize(
    ("delays", "expected_hours", "expected_note"),
    [
        ({}, [1.25, 5, 1], "a delay is assumed: 15 minutes for blood gases and 240 for the rest"),
        ({"laboratory_delay_minutes": 60}, [2, 2, 1], "60 minutes for blood gases and 60 for the rest"),
        ({"blood_gas_delay_minutes": 30}, [1.5, 5, 1], "30 minutes for blood gases and 240 for the rest"),
        ({"laboratory_delay_minutes": 0}, [1, 1, 1], "taken as they are"),
    ],
)
def test_a_default_reporting_delay_is_applied_and_noted(tmp_path, delays, expected_hours, expected_note):
    labs = format_labs("pH,7.3,", "Sodium,140,mmol/L", "Pulse,90,bpm")
    result = ingest_exports(tmp_path, {"labs": UNREPORTED_LABS | delays}, labs=labs)
    assert [result.get_values(name)[0][2] for name in ("ph", "sodium", "heart_rate")] == expected_hours
    [note] = describe_result_times(result.study, result.counts)
    assert expected_note in note


def test_reported_results_and_vital_signs_need_no_note(tmp_path):
    tables = {"labs": LABS, "chart": UNREPORTED_LABS}
    result = ingest_exports(tmp_path, tables, labs=LACTATE, chart=format_labs("Pulse,90,bpm"))
    assert describe_result_times(result.study, result.counts) == []
