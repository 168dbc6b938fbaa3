"""Timestamp parsing, time zones and availability times."""

from datetime import UTC, datetime

import polars as pl
import pytest

from bedwatch.errors import BedwatchError
from bedwatch.ingest.times import parse_times


def test_a_lab_is_available_from_its_result_time(extract):
    features = extract.add_stay().add_lab("Lactate", 4, "mmol/L", 5, 7).ingest().featurize_periods()
    assert features["lactate_count"].to_list() == [0, 1, 0, 0]
    assert features["lactate_mean"].to_list() == [None, 4, 4, 4]


def test_availability_is_clamped_to_the_observation_time(extract):
    assert extract.add_stay().add_vital("Heart Rate", 90, "bpm", 7, verified=5).ingest().get_values("heart_rate") == [
        (90, 7, 7)
    ]


@pytest.mark.parametrize(
    ("verified", "reason"),
    [(None, "no_available_time"), ("1000-01-01 00:00:00", "no_available_time"), ("soon", "unreadable_time")],
)
def test_a_lab_without_a_valid_result_time_is_rejected(extract, verified, reason):
    assert extract.add_stay().add_lab("Lactate", 4, "mmol/L", 5, verified).ingest().list_reject_reasons() == [reason]


@pytest.mark.parametrize(("verified", "time_valid"), [("2015-03-20", 1), ("2015-03-20 00:00:00", 0)])
def test_a_date_without_a_time_is_available_at_the_end_of_the_day(extract, verified, time_valid):
    ingested = extract.add_stay().add_lab("Lactate", 4, "mmol/L", 1, verified, time_valid=time_valid).ingest()
    assert ingested.get_values("lactate") == [(4, 1, pytest.approx(16 - 1 / 3600))]


@pytest.mark.parametrize("end", [12, None])
def test_out_of_range_times_are_rejected_and_add_no_periods(extract, end):
    extract.add_stay(end=end).add_vital("Heart Rate", 90, "bpm", 11).add_vital("Heart Rate", 91, "bpm", 8760)
    extract.add_vital("Heart Rate", 92, "bpm", -8760).add_vital("Heart Rate", 93, "bpm", "1000-01-01 00:00:00")
    ingested = extract.add_vital("Heart Rate", 94, "bpm", 3, verified=8763).ingest()
    assert ingested.list_reject_reasons() == ["after_stay", "before_stay", "no_observed_time", "reported_too_late"]
    assert ingested.featurize_periods()["hours"].to_list() == [6, end or 11]


def test_periods_after_the_last_result_are_capped_by_longest_silence_days(extract):
    assert (
        len(extract.add_stay(end=8760).add_vital("Heart Rate", 90, "bpm", 12).ingest().featurize_periods())
        == 2 + 14 * 4
    )


@pytest.mark.parametrize(
    ("start", "naive_time", "with_offset", "utc_start"),
    [
        ("2015-03-08 00:00:00", "2015-03-08 07:00:00", "2015-03-08T07:00:00-04:00", datetime(2015, 3, 8, 5)),
        ("2015-11-01 00:00:00", "2015-11-01 05:00:00", "2015-11-01T10:00:00Z", datetime(2015, 11, 1, 4)),
    ],
)
def test_elapsed_time_is_correct_across_dst_transitions(extract, start, naive_time, with_offset, utc_start):
    extract.add_stay(start=start, end=None).add_vital("Heart Rate", 90, "bpm", naive_time).add_vital(
        "Pulse", 95, "bpm", with_offset
    )
    extract.add_stay(2, start=start, end=None, hospital=2)
    ingested = extract.ingest("sources.ehr.hospital_timezones.1=America/New_York")
    assert ingested.get_values("heart_rate") == [(90, 6, 6), (95, 6, 6)]
    starts = [utc_start, datetime.fromisoformat(start)]
    assert ingested["stays"]["started_at"].to_list() == [timestamp.replace(tzinfo=UTC) for timestamp in starts]


def test_an_ambiguous_dst_time_resolves_to_the_later_instant(extract):
    extract.add_stay(start="2015-11-01 00:00:00", end=None).add_vital("Heart Rate", 90, "bpm", "2015-11-01 01:30:00")
    assert extract.ingest("sources.ehr.timezone=America/New_York").get_values("heart_rate") == [(90, 2.5, 2.5)]


@pytest.mark.parametrize(
    "text",
    [
        *("2015-03-20 14:05:00", "2015-03-20T14:05", "2015/3/20 14:05:00.000", "20150320 1405", "20150320140500"),
        *("20/03/2015 14:05", "20.03.2015 14.05.00", "3/20/2015 2:05 PM", "20-MAR-2015 14:05", "20MAR2015:14:05:00"),
        *("March 20, 2015 2:05:00 pm", "20 Mar 15 14:05"),
    ],
)
def test_naive_timestamp_formats_are_parsed(text):
    assert parse_times(pl.Series([text]), None)["local"].to_list() == [datetime(2015, 3, 20, 14, 5)]


@pytest.mark.parametrize(
    "text", ["2015-02-30 10:00", "2015-03-20 25:61", "2015-03-20 10:00 EST", "42083.5", "1426860300"]
)
def test_invalid_timestamps_are_flagged_unreadable(text):
    assert parse_times(pl.Series([text]), None, "none")["unreadable"].to_list() == [True]


@pytest.mark.parametrize(
    "text", ["2015-03-20T19:35:00+05:30", "2015-03-20 14:05Z", "2015-03-20 10:05:00.0-04", "20/3/2015 14:05 UTC"]
)
def test_timestamps_with_offsets_are_converted_to_utc(text):
    assert parse_times(pl.Series([text, None]), None)["utc"].to_list() == [datetime(2015, 3, 20, 14, 5), None]


def test_ambiguous_dates_require_date_order():
    with pytest.raises(BedwatchError, match="date_order"):
        parse_times(pl.Series(["03/04/2015 10:00"]), None)
    with pytest.raises(BedwatchError, match="date_order"):
        parse_times(pl.Series(["15-03-04 10:00:00"]), None)
    assert parse_times(pl.Series(["03/04/2015 12:00 am"]), "mdy")["local"][0] == datetime(2015, 3, 4)
    assert parse_times(pl.Series(["03/04/2015 10:00", "13/04/2015 10:00"]), None)["local"][0] == datetime(
        2015, 4, 3, 10
    )
