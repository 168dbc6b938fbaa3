import gzip
from datetime import timedelta

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import wfdb

from bedwatch.errors import BedwatchError
from bedwatch.ingest.monitors.hourly import compute_hourly_means
from bedwatch.notebook import Output
from bedwatch.simulation.nicu import simulate_nicu
from bedwatch.stages import Pipeline
from bedwatch.storage.blocks import unpack_array
from bedwatch.study.loading import load_study
from recordings import ADMITTED, Streams, write_infants


def test_gaps_duplicates_lost_signals_and_unordered_times_are_handled(tmp_path):
    (write_infants(tmp_path, [1]) / "1.csv").write_text(
        "Time [s], HR, SpO2, NBPMean\n1,150,95,\n2,152,0,\n2,156,94,\n2.5,160,NaN,\n"
        "600,?,93,41\n9,140,400,\n4000,150,95,\n"
    )
    streams = Streams(tmp_path)
    assert streams.get_samples("heart_rate") == {1: 150, 2: 154, 3: 160, 9: 140}
    assert streams.get_samples("spo2") == {1: 95, 2: 94, 600: 93}
    assert streams.get_samples("cuff_mean_pressure") == {600: 41}
    assert set(streams.rejects.select("row", "rows", "reason", "variable").rows()) == {
        (3, 1, "lost_signal", "spo2"),
        (6, 1, "not_a_number", "heart_rate"),
        (7, 1, "out_of_range", "spo2"),
        (8, 1, "after_stay", "heart_rate"),
        (8, 1, "after_stay", "spo2"),
    }


def test_wide_long_csv_parquet_absolute_and_relative_give_the_same_blocks(tmp_path):
    rng = np.random.default_rng(0)
    wide = pl.DataFrame({"stay_id": rng.integers(1, 3, 5000), "seconds": rng.integers(1, 50_000, 5000)})
    wide = wide.with_columns(hr=rng.integers(100, 200, 5000) / 2, spo2=rng.integers(80, 100, 5000) * 1.0)
    timestamped = wide.with_columns(time=pl.lit(ADMITTED) + pl.duration(seconds="seconds")).drop("seconds")
    long = timestamped.unpivot(index=["stay_id", "time"], variable_name="Signal").sample(
        fraction=1, shuffle=True, seed=0
    )

    def write_file_per_stay(directory):
        for (stay,), stay_rows in wide.partition_by("stay_id", as_dict=True, include_key=False).items():
            text = "Bed 4, exported\n" + stay_rows.write_csv(separator=";", decimal_comma=True)
            (directory / f"{stay}.csv.gz").write_bytes(gzip.compress(text.encode()))

    layouts = [
        write_file_per_stay,
        lambda directory: timestamped.write_parquet(directory / "all.parquet"),
        lambda directory: long.write_csv(directory / "all.csv"),
        lambda directory: [long.write_parquet(directory / f"{name}.parquet") for name in ("once", "again")],
    ]
    results = []
    for index, write in enumerate(layouts):
        write(write_infants(tmp_path / str(index), [24, 24]))
        results.append(Streams(tmp_path / str(index)))
    assert all(other.signals.equals(results[0].signals) for other in results)
    expected = wide.filter(stay_id=2).group_by("seconds").agg(pl.col("hr").mean())
    assert results[0].get_samples("heart_rate", "2") == pytest.approx(dict(expected.rows()))


def test_naive_timestamps_use_the_source_timezone(tmp_path):
    (write_infants(tmp_path) / "1.csv").write_text("time,hr\n2015-03-20 08:00:05,150\n2015-03-20T12:00:07Z,151\n")
    assert Streams(tmp_path, "nicu", "sources.ehr.timezone=America/New_York").get_samples("heart_rate") == {
        5: 150,
        7: 151,
    }


def test_a_wfdb_record_at_one_sample_per_minute_is_read(tmp_path):
    digital = np.array([[1500, 950], [0, -32768], [1520, 960]])
    wfdb.wrsamp(
        *("1", 1 / 60, ["bpm", "%"], ["HR", "SpO2"]),
        **{"d_signal": digital, "fmt": ["16"] * 2, "adc_gain": [10, 10], "baseline": [0, 0]},
        base_datetime=ADMITTED + timedelta(seconds=30),
        write_dir=str(write_infants(tmp_path)),
    )
    streams = Streams(tmp_path)
    assert (streams.get_samples("heart_rate"), streams.get_samples("spo2")) == ({30: 150, 150: 152}, {30: 95, 150: 96})


def test_a_corrupt_recording_is_rejected_entirely_and_the_others_are_read(tmp_path):
    directory = write_infants(tmp_path, [400] * 6)
    valid_text = "seconds,hr\n" + "".join(f"{second},{100 + second % 97}\n" for second in range(1, 1_400_000)) * 2
    (directory / "1.csv").write_text("seconds,hr\n1,150\n")
    (directory / "2.csv.gz").write_bytes(gzip.compress(valid_text.encode(), 1)[:-5000])  # its first batch is intact
    (directory / "3.parquet").write_bytes(b"PAR1 not really")
    (directory / "4.csv").write_bytes(bytes(range(128, 256)))
    (directory / "5.csv").write_text("hr\n150\n")
    (directory / "6.hea").write_text("6 1 1 100\n6.dat 16 10/bpm 16 0 0 0 0 HR\n")
    streams = Streams(tmp_path)
    assert streams.signals["stay_id"].to_pylist() == ["1"]
    assert streams.rejects.filter(reason="unreadable_recording").select("file", "detail").rows() == [
        ("monitors/2.csv.gz", "is cut short or damaged"),
        ("monitors/3.parquet", "is not a whole Parquet file"),
        ("monitors/4.csv", "no column is a known signal"),
        ("monitors/5.csv", "no column is a known time"),
        ("monitors/6.hea", "the WFDB record is cut short or damaged"),
    ]


def test_a_signal_in_another_unit_raises_unless_a_conversion_is_set(tmp_path):
    (write_infants(tmp_path) / "1.csv").write_text("seconds,spo2\n" + "".join(f"{s},0.95\n" for s in range(1, 200)))
    with pytest.raises(BedwatchError, match="199 of 199 rows of spo2 were rejected, mostly as out_of_range"):
        Streams(tmp_path)
    fraction = ("variables.spo2.units.fraction=100", "sources.monitors.units.spo2=fraction")
    assert Streams(tmp_path, "nicu", *fraction).get_samples("spo2")[1] == 95


def test_unknown_units_and_codes_in_a_long_file_are_rejected(tmp_path):
    (write_infants(tmp_path) / "1.csv").write_text(
        "seconds,signal,value,unit\n1,HR,2.5,Hz\n1,etCO2,5,kPa\n2,HR,150,bpm\n"
    )
    streams = Streams(tmp_path)
    assert streams.get_samples("heart_rate") == {2: 150}
    assert streams.rejects.select("reason", "detail").rows() == [("unknown_unit", "Hz"), ("unmapped", "etCO2")]


def test_unmapped_columns_in_a_wide_file_are_reported(tmp_path):
    (write_infants(tmp_path) / "1.csv").write_text("seconds,HR,Resp (Hz)\n1,150,0.8\n")
    assert Streams(tmp_path).rejects.select("reason", "detail").rows() == [("unmapped", "resp_hz")]


def test_beat_times_default_to_the_cumulative_sum_of_intervals(tmp_path):
    (write_infants(tmp_path) / "1.csv").write_text("rr_ms\n400\n380\n420\n")
    [block] = Streams(tmp_path).signals.to_batches()
    assert (unpack_array(block["beat_times"][0], np.uint32) - 1_800_000).tolist() == [400, 780, 1200]
    assert unpack_array(block["beat_intervals"][0]).tolist() == [400, 380, 420]


def test_an_hourly_mean_is_available_at_the_end_of_its_hour(tmp_path):
    (write_infants(tmp_path, [7.5]) / "1.csv").write_text("seconds,hr\n1,100\n3600,120\n3601,90\n21601,80\n26000,70\n")
    means = pa.Table.from_batches(compute_hourly_means(Streams(tmp_path).signals.to_batches()[0]))
    assert pl.DataFrame(means).select("second", "value").rows() == [(3600, 110), (7200, 90), (25_200, 80)]


def test_birth_weights_in_kilograms_raise(tmp_path):
    (write_infants(tmp_path, [1] * 10) / "1.csv").write_text("seconds,hr\n1,150\n")
    assert Streams(tmp_path)["stays"].select("gestation_weeks", "birth_weight_g").row(0) == (26 + 3 / 7, 800)
    (tmp_path / "infants.csv").write_text((tmp_path / "infants.csv").read_text().replace(",800,", ",0.8,"))
    with pytest.raises(BedwatchError, match="birth_weight_g are not between 200 and 7000"):
        Streams(tmp_path)


def test_the_simulated_cohort_matches_the_published_statistics(tmp_path):
    simulate_nicu(tmp_path, 900, seed=1, hours=0.02)
    stays = pl.read_parquet(tmp_path / "infants.parquet").with_columns(died=pl.col("disposition") == "Died")
    by_outcome = stays.group_by("died").agg(pl.col("gestation_weeks", "birth_weight_g").mean()).sort("died")
    assert stays["died"].mean() == pytest.approx(65 / 285, abs=0.04)
    assert by_outcome["gestation_weeks"].to_list() == pytest.approx([27.2, 24.8], abs=0.3)
    assert by_outcome["birth_weight_g"].to_list() == pytest.approx([1000, 687], rel=0.06)
    assert stays["hospital_id"].n_unique() == 4


def test_simulated_csv_and_parquet_are_the_same_cohort(tmp_path):
    for file_format in ("csv", "parquet"):
        simulate_nicu(tmp_path / file_format, 8, hours=1, file_format=file_format)
    assert Streams(tmp_path / "csv").signals.equals(Streams(tmp_path / "parquet").signals)


def test_real_monitor_files_match_their_raw_values(real_data):
    directory = real_data("monitors")
    streams = Streams(directory, "monitors")
    assert len(streams["stays"]) == 19 + 3 + 3
    assert "unreadable_recording" not in streams.counts["reasons"]

    bidmc = pl.read_csv(directory / "bidmc/bidmc_02_Numerics.csv")
    assert streams.get_samples("heart_rate", "bidmc_02_Numerics") == dict(bidmc.select("Time [s]", " HR").rows())
    raw = np.fromfile(directory / "wfdb/s25047/3234460n.dat", "<i2").reshape(-1, 7)
    cuff_pressures = {60 * minute: value for minute, value in enumerate(raw[:, 6].tolist()) if value > 0}
    assert streams.get_samples("cuff_mean_pressure", "s25047-2704-05-04-10-44n") == cuff_pressures
    for name in ("segments", "rolling_features"):
        assert len(set(streams.compute_features(name)["stay_id"].to_pylist())) >= 21


def ingest_standalone_recordings(directory):
    """Ingest recordings without a table of stays, and return each stay's hourly mean heart rate."""
    (pipeline := Pipeline(load_study("monitors"), directory / "out", directory / "data")).ingest()
    sql = "SELECT stay_id, observed_hours, value FROM events WHERE variable = 'monitor_heart_rate' ORDER BY ALL"
    return Output(pipeline.store.output_directory).sql(sql).to_numpy().tolist()


def write_wfdb(directory, **files):
    """Write each header from its text, and each signal file from its samples."""
    directory.mkdir()
    for name, content in files.items():
        if isinstance(content, str):
            (directory / f"{name}.hea").write_text(content)
        else:
            np.array(content, "<i2").tofile(directory / f"{name.removesuffix('_samples')}.dat")


def test_a_multi_segment_record_is_one_recording(tmp_path):
    write_wfdb(
        tmp_path / "data",
        bed="bed/4 1 1 10801 08:00:00 06/05/2024\nlayout 0\nfirst 3601\n~ 3600\nsecond 3600\n",
        layout="layout 1 1 0\n~ 0 10/bpm 16 0 0 0 0 HR\n",
        first="first 1 1 3601\nfirst.dat 16 10/bpm 16 0 0 0 0 HR\n",
        second="second 1 1 3600\nsecond.dat 16 100/bpm 16 0 0 0 0 HR\n",
        first_samples=[1400] * 3601,
        second_samples=[16000] * 3600,
    )
    (tmp_path / "data/bed.atr").write_bytes(b"annotations")
    assert ingest_standalone_recordings(tmp_path) == [["bed", 1, 140], ["bed", 3, 160]]
    np.array([15000] * 3600, "<i2").tofile(tmp_path / "data/second.dat")
    assert ingest_standalone_recordings(tmp_path) == [["bed", 1, 140], ["bed", 3, 150]]


def test_a_wfdb_header_needs_no_sample_count(tmp_path):
    write_wfdb(tmp_path / "data", bed="bed 1 1\nbed.dat 16 10/bpm 16 0 0 0 0 HR\n", bed_samples=[1280] * 3601)
    assert ingest_standalone_recordings(tmp_path) == [["bed", 1, 128]]


def test_multiple_files_of_one_stay_use_the_same_reference_time(tmp_path):
    (tmp_path / "data").mkdir()
    for name, first_second, heart_rate in (("bed.b", 0, 140), ("bed.a", 7201, 160)):
        times = [ADMITTED + timedelta(seconds=second) for second in range(first_second, first_second + 3600)]
        pl.DataFrame({"time": times, "hr": heart_rate}).write_csv(tmp_path / f"data/{name}.csv")
    assert ingest_standalone_recordings(tmp_path) == [["bed", 1, 140], ["bed", 3, 160]]
