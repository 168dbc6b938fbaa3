"""Builds `locations`: each stay's units and beds. No feature reads that table, so a change of bed changes no score."""

import polars as pl
import pyarrow as pa

from bedwatch.ingest.distinct import is_repeat
from bedwatch.schemas import ID_COLUMNS, LOCATIONS, conform_table

_COLUMNS = ["stay", "available", "name", "unit", "bed"]


def select_latest_reports(rows: pl.DataFrame) -> pl.DataFrame:
    """Return one of `rows` for each stay and `available` time, without those that a later observation has outdated."""
    order = {"stay": False, "available": False, "observed": True, "name": False, "unit": False}
    rows = rows.sort(list(order), descending=list(order.values()), nulls_last=True)
    rows = rows.filter(pl.col("observed") == pl.col("observed").cum_max().over("stay"))
    return rows.filter(~is_repeat("stay", "available"))


def build_locations(stays: pl.DataFrame, moves: pl.DataFrame, care: pl.DataFrame) -> pa.Table:
    """Return the rows of `locations`. Times are seconds since the stay's start, and `name` is the care setting.

    The `unit` and `bed` of `stays` apply until the first row of `care`, which results report, and those until the
    first of `moves`.
    """
    # Of simultaneous moves, one with a bed is the most specific.
    moves = moves.filter(pl.col("bed").is_not_null() | pl.col("bed").is_null().all().over("stay", "available"))
    care = care.with_columns(bed=pl.lit(None, pl.String))
    admissions = stays.filter(pl.col("unit").is_not_null() | pl.col("bed").is_not_null())
    admissions = admissions.with_columns(available=pl.lit(0, pl.Int64), name=pl.lit(None, pl.String))
    rows = select_latest_reports(moves).select(_COLUMNS)
    for fallback in (select_latest_reports(care), admissions):
        fallback = fallback.join(rows.group_by("stay").agg(until=pl.col("available").min()), on="stay", how="left")
        rows = pl.concat([rows, fallback.filter((pl.col("available") < pl.col("until")).fill_null(True))[_COLUMNS]])
    rows = rows.join(stays.select("stay", *ID_COLUMNS, "started_at", "length"), on="stay").sort("stay", "available")
    rows = rows.filter((pl.col("available") <= pl.col("length")).fill_null(True))  # a result can follow the discharge
    rows = rows.filter(~is_repeat("stay", "name", "unit", "bed"))
    rows = rows.with_columns(
        care="name",
        start_hours=pl.col("available") / 3600,
        end_hours=pl.col("available").shift(-1).over("stay").fill_null(pl.col("length")) / 3600,
        entered_at=pl.col("started_at") + pl.duration(seconds="available"),
    )
    return conform_table(rows.to_arrow(), LOCATIONS)
