"""Conversions between Arrow and Spark, and SQL quoting."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from bedwatch.schemas import pad_table
from bedwatch.storage.ipc import deserialize_rows, serialize_rows

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import StructType

PACKED_ROWS = "_packed_rows"


def to_spark_schema(schema: pa.Schema) -> StructType:
    from pyspark.sql.pandas.types import from_arrow_schema

    struct = from_arrow_schema(schema)
    for spark_field, field in zip(struct.fields, schema, strict=True):
        spark_field.metadata = {key.decode(): value.decode() for key, value in (field.metadata or {}).items()}
    return struct


def to_arrow_schema(struct: StructType) -> pa.Schema:
    from pyspark.sql.pandas import types

    return types.to_arrow_schema(struct, timezone="UTC")


def create_frame(spark: SparkSession, rows: pa.Table) -> DataFrame:
    struct = to_spark_schema(rows.schema)
    return spark.createDataFrame(rows.cast(to_arrow_schema(struct)), struct)


def map_in_arrow(
    frame: DataFrame, kernel: Callable[[Iterator[pa.Table]], Iterator[pa.Table]], schema: pa.Schema
) -> DataFrame:
    """Apply `kernel` to each partition. It gets times in UTC, and the columns of `schema` that it omits are null."""
    struct = to_spark_schema(schema)
    input_schema, output_schema = to_arrow_schema(frame.schema), to_arrow_schema(struct)

    def apply_kernel(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for rows in kernel(pa.table(batch).cast(input_schema) for batch in batches):
            yield from pad_table(rows, output_schema).to_batches()

    return frame.mapInArrow(apply_kernel, struct)


def pack_frame(
    frame: DataFrame,
    kernel: Callable[[Iterator[pa.Table]], Iterator[tuple[Any, pa.Table]]],
    key: pa.Field,
    map_frame: Callable[..., DataFrame] = map_in_arrow,
) -> DataFrame:
    """Apply `kernel`, and return a row for each batch that it yields: its `key`, and its rows in Arrow's format.

    The JVM converts rows value by value, which for a shuffle of 18 M source rows takes minutes. `map_frame` creates
    the UDF.
    """

    def pack_batches(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for value, rows in kernel(batches):
            if len(rows):
                yield pa.table(
                    {key.name: [value], PACKED_ROWS: pa.array([memoryview(serialize_rows(rows))], pa.binary())}
                )

    return map_frame(frame, pack_batches, pa.schema([key, (PACKED_ROWS, pa.binary())]))


def unpack_batches(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Invert `pack_frame`."""
    return (deserialize_rows(value.as_buffer()) for batch in batches for value in batch[PACKED_ROWS])


def quote_identifier(name: str) -> str:
    return "`{}`".format(name.replace("`", "``"))


def quote_schema_name(schema_name: str) -> str:
    """Quote `schema` or `catalog.schema`."""
    return ".".join(map(quote_identifier, schema_name.split(".")))


def quote_string(text: str) -> str:
    # Spark would substitute ${...} before it parses the statement.
    return "'{}'".format(text.replace("\\", "\\\\").replace("'", "\\'").replace("$", "\\u0024"))
