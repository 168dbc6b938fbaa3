"""Runs an Arrow kernel as a pandas UDF.

pandas holds a list of structs as Python objects, one for each item. So Spark sends each field of such a column as one
array, and the UDF reassembles the Arrow column. Times cross as microseconds, which no session time zone can alter.
Nested arrays cross as they are, because flattening them would double the JVM's time.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions as F

from bedwatch.backends.interface import Kernel
from bedwatch.schemas import pad_table
from bedwatch.storage.spark_frames import quote_identifier, to_arrow_schema, to_spark_schema


def map_in_pandas(frame: DataFrame, kernel: Kernel, schema: pa.Schema) -> DataFrame:
    """Apply `kernel` to each partition of `frame`, through `mapInPandas`."""
    input_schema = to_arrow_schema(frame.schema)
    transfer_schema = pa.schema(
        (field.name, pa.int64() if pa.types.is_timestamp(field.type) else field.type) for field in schema
    )

    def apply_kernel(batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        inputs = (pa.table([_decode_column(batch, field) for field in input_schema], input_schema) for batch in batches)
        for rows in filter(len, kernel(inputs)):
            # Spark cannot convert a column of several chunks.
            yield pad_table(rows, transfer_schema).combine_chunks().to_pandas(types_mapper=pd.ArrowDtype)

    encoded = frame.select(*(column for field in input_schema for column in _encode_column(field)))
    results = encoded.mapInPandas(apply_kernel, to_spark_schema(transfer_schema))
    times = {field.name: F.timestamp_micros(field.name) for field in schema if pa.types.is_timestamp(field.type)}
    return results.withColumns(times) if times else results  # Spark Connect rejects an empty mapping


def _is_struct_list(data_type: pa.DataType) -> bool:
    return pa.types.is_list(data_type) and pa.types.is_struct(data_type.value_type)


def _encode_column(field: pa.Field) -> Iterator[Column]:
    column = F.col(quote_identifier(field.name))
    if not _is_struct_list(field.type):
        yield (F.unix_micros(column) if pa.types.is_timestamp(field.type) else column).alias(field.name)
        return
    yield F.size(column).alias(field.name)
    for child in field.type.value_type:
        yield column[child.name].alias(f"{field.name} {child.name}")


def _decode_column(batch: pd.DataFrame, field: pa.Field) -> pa.Array:
    if pa.types.is_timestamp(field.type):
        return pa.array(batch[field.name], from_pandas=True).cast(pa.int64()).cast(field.type)
    if not _is_struct_list(field.type):
        return pa.array(batch[field.name], field.type, from_pandas=True)
    children = [_concat_cells(batch[f"{field.name} {child.name}"], child.type) for child in field.type.value_type]
    return _build_lists(
        batch[field.name].to_numpy(), pa.StructArray.from_arrays(children, fields=field.type.value_type)
    )


def _concat_cells(cells: Iterable[np.ndarray], data_type: pa.DataType) -> pa.Array:
    items = np.concatenate(list(cells) or [np.empty(0)])
    if pa.types.is_list(data_type):
        return _build_lists(np.fromiter(map(len, items), np.int32), _concat_cells(items, data_type.value_type))
    return pa.array(items, from_pandas=True).cast(data_type)


def _build_lists(sizes: np.ndarray, items: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(sizes)).astype(np.int32), items)
