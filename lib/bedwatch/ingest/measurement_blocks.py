"""Staged measurements as one compressed block for each file and stay.

A block passes through the shuffle and into the ledger as one value, so its rows are encoded once and decoded once.
"""

import zlib
from collections.abc import Collection

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.ingest.distinct import encode_distinct, encode_runs, repeat_indices
from bedwatch.ingest.entries import ROW_SCHEMAS
from bedwatch.ingest.times import INSTANT, TIME_FIELDS

BLOCK_TYPE = "measurement_blocks"
_KEY = ["file", "rows", "hospital_id", "stay_id", "is_offset"]
BLOCK_SCHEMA = pl.Schema(
    {name: ROW_SCHEMAS["measurements"][name] for name in _KEY}
    | {"time_field": pl.String(), "row_count": pl.Int64(), "block": pl.Binary()}
)
"""`block` is `row_count` items of _RECORD, compressed. `time_field` is the one of TIME_FIELDS that their times have."""
_RECORD = np.dtype([("row", "<i8"), ("observed", "<i8"), ("available", "<i8"), ("value", "<f8"), ("variable", "<u4")])
"""Times are milliseconds since the epoch, and `variable` is the CRC-32 of its name."""
_TIMES = ("observed", "available")
_CODEC = "lz4_raw"
_MAX_BLOCK_COUNT = 100_000
"""A batch of more stays than this has too few rows of each to gain from blocks."""


def encode_blocks(measurements: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return rows of BLOCK_SCHEMA, and the `measurements` that are in none, such as those with UTC and local times."""
    frames = [BLOCK_SCHEMA.to_frame()]
    for field in TIME_FIELDS:
        has_only_field = pl.all_horizontal(
            pl.col("value", "variable", "row").is_not_null(),
            *(pl.col(time).struct[name].is_not_null() == (name == field) for time in _TIMES for name in TIME_FIELDS),
        )
        mask = measurements.select(has_only_field).to_series()
        if mask.any() and (blocks := _compress_rows(measurements.filter(mask), field)) is not None:
            frames.append(blocks)
            measurements = measurements.filter(~mask)
    return pl.concat(frames), measurements


def decode_blocks(blocks: pl.DataFrame, variable_names: Collection[str]) -> pl.DataFrame:
    """Return the staged measurements in `blocks`, whose variables must be among `variable_names`."""
    frames = [_decompress_rows(rows, str(key[0]), variable_names) for key, rows in blocks.group_by("time_field")]
    return pl.concat(frames or [ROW_SCHEMAS["measurements"].to_frame()])


def _compress_rows(rows: pl.DataFrame, time_field: str) -> pl.DataFrame | None:
    """Return None if `rows` would take more than _MAX_BLOCK_COUNT blocks."""
    run_keys, run_indices = encode_runs(rows.select(_KEY))
    keys = run_keys.unique(maintain_order=True).with_row_index("index")
    if len(keys) > _MAX_BLOCK_COUNT:
        return None
    records = np.empty(len(rows), _RECORD)
    names, name_indices = encode_distinct(rows["variable"])
    records["variable"] = pl.Series(map(_hash_name, names), dtype=pl.UInt32).gather(name_indices).to_numpy()
    for column in (rows["row"], rows["value"], *(rows[time].struct[time_field].alias(time) for time in _TIMES)):
        records[column.name] = column.to_physical().to_numpy()
    block_indices = run_indices.to_numpy()
    if len(keys) < len(run_keys):
        block_indices = run_keys.join(keys, _KEY, nulls_equal=True, maintain_order="left")["index"].to_numpy()
        block_indices = block_indices.astype(np.min_scalar_type(len(keys)))[run_indices.to_numpy()]
        records = records.take(np.argsort(block_indices, kind="stable"))
    row_counts, codec, content = np.bincount(block_indices), pa.Codec(_CODEC), pa.py_buffer(records)
    sizes = row_counts * _RECORD.itemsize
    extents = zip((np.cumsum(sizes) - sizes).tolist(), sizes.tolist(), strict=True)
    blocks = pl.Series([codec.compress(content.slice(*extent), asbytes=True) for extent in extents], dtype=pl.Binary)
    return keys.select(*_KEY, time_field=pl.lit(time_field), row_count=pl.Series(row_counts), block=blocks)


def _decompress_rows(blocks: pl.DataFrame, time_field: str, variable_names: Collection[str]) -> pl.DataFrame:
    records, codec = np.empty(int(blocks["row_count"].sum()), _RECORD), pa.Codec(_CODEC)
    stream = pa.FixedSizeBufferWriter(pa.py_buffer(records))
    for row_count, block in blocks.select("row_count", "block").iter_rows():
        stream.write(codec.decompress(block, row_count * _RECORD.itemsize))
    columns = {name: pl.Series(name, np.ascontiguousarray(records[name])) for name in _RECORD.names or ()}
    hashes, hash_indices = encode_distinct(columns["variable"])
    names = hashes.replace_strict(list(map(_hash_name, variable_names)), list(variable_names))
    columns["variable"] = names.cast(pl.Categorical).gather(hash_indices)
    no_times = dict.fromkeys(TIME_FIELDS, pl.Series(dtype=INSTANT).clear(len(records)))
    for time in _TIMES:
        columns[time] = pl.DataFrame(no_times | {time_field: columns[time].cast(INSTANT)}).to_struct()
    keys = blocks.select(_KEY)[repeat_indices(blocks["row_count"].to_numpy())]
    return keys.with_columns(**columns).select(ROW_SCHEMAS["measurements"].names())


def _hash_name(name: str) -> int:
    return zlib.crc32(name.encode())
