"""The stored form of staged measurements, and the partitioning of entries."""

from datetime import datetime

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from bedwatch.ingest import measurement_blocks
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.entry_partitions import SAMPLE, EntryPartitioner, sample_entries
from bedwatch.ingest.entry_store import decode_entries, encode_entries
from bedwatch.ingest.times import TIME
from bedwatch.schemas import pad_table

FILE_IDS = pl.Series([70, -3])
NOON = datetime(2021, 3, 20, 12, 0, 0, 250_000)
LOCAL, UTC, BOTH = {"utc": None, "local": NOON}, {"utc": NOON, "local": None}, {"utc": NOON, "local": NOON}


def stage_rows(row_type, **columns):
    time_columns = {name: TIME for name in ("observed", "available", "start") if name in columns}
    (staged := StagedRows()).add_rows(row_type, pl.DataFrame(columns, schema_overrides=time_columns))
    return staged


@pytest.mark.parametrize(("max_block_count", "expected_counts"), [(100, [2, 5]), (1, [7, 1])])
def test_measurements_are_decoded_as_they_were_staged(monkeypatch, max_block_count, expected_counts):
    monkeypatch.setattr(measurement_blocks, "_MAX_BLOCK_COUNT", max_block_count)
    staged = stage_rows(
        "measurements",
        file=[0, 0, 0, 1, 0, 0, 0, 0],
        row=[2, 3, 4, 2, 5, 6, 7, 2**40],
        rows=[1, 1, 1, 1, 0, 1, 1, 1],
        stay_id=["7", "007", "7", "7", "7", "7", "7", "7"],
        observed=[LOCAL] * 5 + [UTC, UTC, LOCAL],
        available=[LOCAL] * 5 + [UTC, LOCAL, BOTH],
        variable=["sodium", "ph", "ph", "sodium", "ph", "ph", "ph", "ph"],
        value=[140.0, 7.31, 7.4, 135.0, 7.2, 7.1, 7.0, 6.9],
    )
    entries = list(encode_entries(staged, FILE_IDS))
    assert [len(rows) for rows in entries] == expected_counts  # single rows, and then blocks
    decoded = decode_entries(entries, FILE_IDS, ["glucose", "ph", "sodium"]).get_rows("measurements")
    assert decoded.sort("file", "row").rows() == staged.get_rows("measurements").sort("file", "row").rows()


def test_partitions_follow_the_start_dates_and_hold_equal_numbers_of_rows():
    """Only the 40 latest of 200 stays have measurements, and a higher id starts earlier."""
    stay_ids, row_count = [str(index) for index in range(200)], 4000
    starts = [{"utc": None, "local": datetime(2200 - index, 1, 1)} for index in range(200)]
    [stays] = encode_entries(stage_rows("stays", file=0, stay_id=stay_ids, start=starts, has_calendar=True), FILE_IDS)
    staged = stage_rows("measurements", file=1, row=1, stay_id=stay_ids[:40], observed=[LOCAL] * 40, value=7.4)
    staged.frames["measurements"] = [
        staged.get_rows("measurements")[np.repeat(np.arange(40), row_count)].with_columns(
            available="observed", variable=pl.lit("ph", pl.Categorical)
        )
    ]
    [blocks] = encode_entries(staged, FILE_IDS)
    sample = pa.concat_tables(pad_table(rows, SAMPLE) for rows in sample_entries(iter([stays, blocks])))
    partitioner = EntryPartitioner(sample, rows_per_partition=45_000, core_count=2)
    partition_ids = partitioner.assign_partitions("stays", stays).to_pylist()
    assert partition_ids == sorted(partition_ids, reverse=True)
    assert partitioner.assign_partitions("measurement_blocks", blocks).to_pylist() == partition_ids[:40]
    assert np.bincount(partition_ids[:40]).tolist() == pytest.approx([10] * 4, abs=1)
