"""Computes `vital_sets` from `records`: a row for each set of ward vital signs, at the time it became available."""

from collections.abc import Iterator

import numba
import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.features.clock import ReferenceTime
from bedwatch.features.vital_set_table import CHARTED_AS, VITAL_SET_SCHEMA, VITALS

SET_SECONDS = 300
"""Results observed within this time of a set's first result belong to that set: a nurse measures them in sequence."""


def compute_vital_sets(records: pa.RecordBatch, reference_time: ReferenceTime) -> Iterator[pa.RecordBatch]:
    stays = pl.DataFrame(records.select(["length_hours", "series", "spans"])).with_row_index("row")
    results = _select_ward_results(stays)
    row, available, observed, vital, value = (
        results[name].to_numpy() for name in ("row", "moment", "observed", "vital", "value")
    )
    indices, values = _group_sets(row, available, observed, vital, value, len(VITALS))
    arrays = dict(zip([*VITALS, "minutes_since_previous"], values.T, strict=True))
    arrays["hours"], rows = available[indices] / 3600, row[indices]
    columns = (
        pa.array(arrays[name], data_type, from_pandas=True) if name in arrays else records[name].take(rows)
        for name, data_type in zip(VITAL_SET_SCHEMA.names, VITAL_SET_SCHEMA.types, strict=True)
    )
    yield reference_time.drop_future_rows(pa.record_batch(list(columns), schema=VITAL_SET_SCHEMA))


def _select_ward_results(records: pl.DataFrame) -> pl.DataFrame:
    """Return ward results in order of availability. A stay is on a ward until its record shows another setting."""
    vital = pl.col("variable").replace_strict(
        {name: VITALS.index(vital_name) for name, vital_name in CHARTED_AS.items()}, default=None, return_dtype=pl.Int8
    )
    series = records.select("row", "length_hours", "series").explode("series").unnest("series")
    results = series.with_columns(vital=vital).drop_nulls("vital").explode("observed", "available", "value")
    results = results.with_columns(moment=pl.col("available").clip(0))
    results = results.filter((pl.col("moment") <= (pl.col("length_hours") * 3600).round()).fill_null(True))

    care = records.select("row", "spans").explode("spans").unnest("spans").filter(kind="care")
    care = care.select("row", since="start", on_ward=pl.col("name") == "ward").sort("since")
    for time in ("observed", "moment"):
        joined = results.sort(time).join_asof(care, left_on=time, right_on="since", by="row", check_sortedness=False)
        results = joined.filter(pl.col("on_ward").fill_null(True)).drop("since", "on_ward")
    # Average the values of one vital sign that have the same timestamps.
    keys = ("row", "moment", "observed", "vital")
    return results.group_by(keys).agg(pl.col("value").mean()).sort(keys)


@numba.njit(cache=True, nogil=True)
def _group_sets(
    row: np.ndarray, available: np.ndarray, observed: np.ndarray, vital: np.ndarray, value: np.ndarray, vital_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each update of the newest set, return its last result's index, and [latest values, minutes between sets]."""
    indices, sets, count = np.empty(len(row), np.int64), np.empty((len(row), vital_count + 1), np.float32), 0
    latest, latest_at = np.empty(vital_count), np.empty(vital_count)
    newest, previous, is_updated = -np.inf, -np.inf, False
    for i in range(len(row)):
        if i == 0 or row[i] != row[i - 1]:
            latest[:], latest_at[:], newest, previous = np.nan, -np.inf, -np.inf, -np.inf
        if observed[i] >= latest_at[vital[i]]:
            latest[vital[i]], latest_at[vital[i]] = value[i], observed[i]
        if observed[i] > newest + SET_SECONDS:
            newest, previous = observed[i], newest
        if observed[i] >= newest - SET_SECONDS:
            is_updated = True
        elif observed[i] > previous + SET_SECONDS:  # an older set, charted late
            previous = observed[i]
        if is_updated and (i + 1 == len(row) or row[i + 1] != row[i] or available[i + 1] != available[i]):
            indices[count] = i
            for column in range(vital_count):  # Numba takes seconds to compile a slice assignment from an array
                sets[count, column] = latest[column]
            sets[count, vital_count] = (newest - previous) / 60 if previous > -np.inf else np.nan
            count, is_updated = count + 1, False
    return indices[:count], sets[:count]
