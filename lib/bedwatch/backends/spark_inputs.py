"""Applies kernels to a user's Spark DataFrames."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce

import pyarrow as pa
import pyarrow.dataset as ds
from pyspark.sql import Column, DataFrame, functions as F

from bedwatch.backends.interface import Kernel
from bedwatch.backends.pandas_udfs import map_in_pandas
from bedwatch.backends.spark import group_stay_rows, run_task
from bedwatch.backends.spark_session import upload_package
from bedwatch.schemas import conform_table
from bedwatch.storage.scans import coalesce_batches, match_stays
from bedwatch.storage.spark_frames import map_in_arrow, to_spark_schema

_INPUT_NAME = "_input"


def conform_frame(frame: DataFrame, schema: pa.Schema) -> DataFrame:
    """Select and cast the columns of `schema`, with nulls for those that `frame` lacks."""
    types = dict(frame.dtypes)

    def select_column(name: str) -> Column:
        if types.get(name) == "timestamp_ntz":  # in UTC, as for pandas, and not in the session's zone
            return F.concat(F.col(name).cast("string"), F.lit("Z"))
        return F.col(name) if name in types else F.lit(None)

    fields = to_spark_schema(schema)
    return frame.select(*(select_column(field.name).cast(field.dataType).alias(field.name) for field in fields))


def map_ordered_stays(
    frame: DataFrame, input_schema: pa.Schema, time_column: str, kernel: Kernel, schema: pa.Schema
) -> DataFrame:
    """Apply `kernel` as a pandas UDF, to rows in order of stay and `time_column`."""
    upload_package(frame.sparkSession)
    return map_in_pandas(
        group_stay_rows(conform_frame(frame, input_schema), time_column), partial(run_task, kernel), schema
    )


def map_stay_groups(
    frames: Mapping[str, DataFrame],
    input_schemas: Mapping[str, pa.Schema],
    kernel: Callable[[Mapping[str, pa.Table]], Iterator[pa.Table]],
    schema: pa.Schema,
) -> DataFrame:
    """Apply `kernel` to batches of whole stays, each with its rows of every one of `frames`."""
    labeled = (
        conform_frame(frame, input_schemas[name]).withColumn(_INPUT_NAME, F.lit(name)) for name, frame in frames.items()
    )
    union, names = reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), labeled), list(frames)

    def apply_kernel(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for rows in _iter_whole_stays(coalesce_batches(batches, 32 << 20)):
            yield from kernel(
                {name: conform_table(rows.filter(ds.field(_INPUT_NAME) == name), input_schemas[name]) for name in names}
            )

    upload_package(union.sparkSession)
    return map_in_arrow(group_stay_rows(union, _INPUT_NAME), apply_kernel, schema)


def _iter_whole_stays(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Carry each batch's last stay over to the next batch."""
    pending: list[pa.Table] = []
    for batch in batches:
        rows = pa.concat_tables([*pending, batch])
        is_last_stay = match_stays(rows.slice(len(rows) - 1))
        pending = [rows.filter(is_last_stay)]
        yield rows.filter(~is_last_stay)
    yield from pending
