"""The Spark backend: DataFrames of patient rows, and delta-spark. It needs no SparkContext, so Spark Connect works."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from operator import and_
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel, TaskContext
from pyspark.sql import DataFrame, SparkSession, functions as F

from bedwatch.backends.arrow_writer import find_model_files, is_plain_table, write_with_arrow
from bedwatch.backends.interface import PARTITION_ID, Kernel, MultiOutputKernel, set_task_device, split_by_partition
from bedwatch.backends.pandas_udfs import map_in_pandas
from bedwatch.backends.spark_session import get_runtime_properties, upload_package
from bedwatch.schemas import STAY_KEY, pad_table
from bedwatch.storage.access import DELETE_MARKER
from bedwatch.storage.delta_rs import DeltaRsTables
from bedwatch.storage.spark_frames import (
    PACKED_ROWS,
    create_frame,
    map_in_arrow,
    pack_frame,
    quote_string,
    to_arrow_schema,
    to_spark_schema,
    unpack_batches,
)
from bedwatch.storage.spark_tables import SparkTables, set_session_properties
from bedwatch.storage.tables import TableStore

_OUTPUT_NAME = pa.field("_output", pa.string())
_READER_BATCH_SIZE = "spark.sql.parquet.columnarReaderBatchSize"


@dataclass(frozen=True)
class SparkRows:
    """A DataFrame, with a kernel that is yet to be applied. Consecutive kernels share one UDF."""

    source: DataFrame
    schema: pa.Schema
    kernel: Kernel | None = None

    @cached_property
    def frame(self) -> DataFrame:
        return map_in_arrow(self.source, partial(run_task, self.kernel), self.schema) if self.kernel else self.source

    def pack_outputs(
        self,
        kernel: Callable[[Iterator[pa.Table]], Iterator[tuple[Any, pa.Table]]],
        key: pa.Field,
        use_pandas: bool = False,
    ) -> DataFrame:
        task = partial(run_task, _compose_kernels(self.kernel, kernel))
        return pack_frame(self.source, task, key, map_in_pandas if use_pandas else map_in_arrow)

    def pack_rows(self) -> DataFrame:
        packed = self.source if self.kernel is unpack_batches else self.pack_outputs(enumerate, PARTITION_ID)
        return packed.select(PACKED_ROWS)


class SparkBackend:
    def __init__(self, store: TableStore, spark: SparkSession) -> None:
        self.store, self.spark, self._resources = store, spark, ExitStack()
        self.tables = SparkTables(spark, store.location, store.get_scratch_directory)
        upload_package(spark)
        self._resources.enter_context(
            set_session_properties(spark, get_runtime_properties() | {_READER_BATCH_SIZE: "4096"})
        )

    @cached_property
    def core_count(self) -> int:
        """The default parallelism, which Spark Connect has no call for."""
        indices = self.spark.range(1 << 16).select(F.spark_partition_id().alias("index"))
        return indices.agg(F.max("index")).collect()[0][0] + 1

    def read_table(self, name: str, columns: Sequence[str] | None = None, keys: pa.Table | None = None) -> SparkRows:
        frame = self.tables.read_frame(name, self.store.get_version(name))
        frame = frame if keys is None else select_matching_rows(frame, create_frame(self.spark, keys))
        frame = frame.select(*columns) if columns else frame
        self._limit_reader_batches(schema := to_arrow_schema(frame.schema))
        return SparkRows(frame, schema)

    def create_dataset(self, rows: pa.Table) -> SparkRows:
        numbered = rows.append_column(PARTITION_ID, pa.array(range(len(rows)), PARTITION_ID.type))
        return SparkRows(_repartition_frame(create_frame(self.spark, numbered), max(len(rows), 1)), rows.schema)

    def concat_datasets(self, first: SparkRows, second: SparkRows) -> SparkRows:
        return SparkRows(first.pack_rows().union(second.pack_rows()), first.schema, unpack_batches)

    def map_batches(self, data: SparkRows, kernel: Kernel, schema: pa.Schema) -> SparkRows:
        return SparkRows(data.source, schema, _compose_kernels(data.kernel, kernel))

    def map_outputs(
        self, data: SparkRows, kernel: MultiOutputKernel, schemas: Mapping[str, pa.Schema], use_pandas: bool = False
    ) -> dict[str, SparkRows]:
        packed = data.pack_outputs(kernel, _OUTPUT_NAME, use_pandas).persist(StorageLevel.DISK_ONLY)
        self._resources.callback(packed.unpersist)
        return {
            name: SparkRows(_select_output(packed, name), schema, unpack_batches) for name, schema in schemas.items()
        }

    def shuffle_rows(self, data: SparkRows, partition_count: int, order_by: Sequence[str] = ()) -> SparkRows:
        if order_by:
            return SparkRows(
                _repartition_frame(data.frame, partition_count).sortWithinPartitions(*order_by), data.schema
            )
        packed = data.pack_outputs(split_by_partition, PARTITION_ID)
        return SparkRows(_repartition_frame(packed, partition_count), data.schema, unpack_batches)

    def group_stays(self, data: SparkRows, partition_count: int, time_column: str) -> SparkRows:
        return SparkRows(group_stay_rows(data.frame, time_column, partition_count), data.schema)

    def collect_rows(self, data: SparkRows) -> pa.Table:
        batches = unpack_batches([data.pack_rows().toArrow()]) if data.kernel else [data.source.toArrow()]
        return pa.concat_tables([data.schema.empty_table(), *(pad_table(rows, data.schema) for rows in batches)])

    def write_table(self, name: str, data: SparkRows, schema: pa.Schema, keys: pa.Table | None, run_id: str) -> None:
        models = keys[0].to_pylist() if keys is not None and keys.column_names == ["model"] else None
        if not self.store.needs_spark and (keys is None or models):
            direct = DeltaRsTables(self.store.output_directory)
            table = direct.open_table(name)
            replaced_files = find_model_files(table, models) if models else None
            if is_plain_table(table) and (keys is None or replaced_files is not None):
                return write_with_arrow(self, table, direct.get_table_path(name), data, schema, run_id, replaced_files)
        self._limit_reader_batches(schema)
        _ = self.tables.read_frame(name).schema  # a write to a path that Spark cannot see would create a second table
        frame = data.frame.select(
            *(F.col(field.name).alias(field.name, metadata=field.metadata) for field in to_spark_schema(schema))
        )
        if keys is None:
            self.tables.write_frame(name, frame, run_id, "overwrite", overwriteSchema="true")
        elif models:  # a predicate is faster than a join, and this one holds no id
            predicate = f"model IN ({', '.join(map(quote_string, models))})"
            self.tables.write_frame(name, frame, run_id, "overwrite", replaceWhere=predicate)
        else:
            self.tables.merge_frame(
                name, add_delete_markers(frame, create_frame(self.spark, keys)), keys.column_names, run_id
            )

    def release_resources(self) -> None:
        self._resources.close()

    def _limit_reader_batches(self, schema: pa.Schema) -> None:
        """Use the small default batches from the first table with arrays on. Others read faster in large ones."""
        if _has_arrays(schema):
            self.spark.conf.set(_READER_BATCH_SIZE, get_runtime_properties()[_READER_BATCH_SIZE])


def select_matching_rows(frame: DataFrame, keys: DataFrame) -> DataFrame:
    """Return the rows of `frame` that equal a row of `keys` in its columns. Null equals null."""
    is_match = reduce(and_, (frame[name].eqNullSafe(keys[name]) for name in keys.columns))
    return frame.join(F.broadcast(keys), is_match, "left_semi")


def add_delete_markers(frame: DataFrame, keys: DataFrame) -> DataFrame:
    """Return the source of a MERGE: the rows of `frame`, and a delete marker for each row of `keys`."""
    return frame.unionByName(keys.withColumn(DELETE_MARKER, F.lit(True)), allowMissingColumns=True)


def group_stay_rows(frame: DataFrame, time_column: str, partition_count: int | None = None) -> DataFrame:
    """Return `frame` with each stay in one partition, and in order of `time_column`."""
    partitioned = frame.repartition(partition_count, *STAY_KEY) if partition_count else frame.repartition(*STAY_KEY)
    return partitioned.sortWithinPartitions(*STAY_KEY, time_column)


def _select_output(frame: DataFrame, name: str) -> DataFrame:
    return frame.where(F.col(_OUTPUT_NAME.name) == name).drop(_OUTPUT_NAME.name)


def _repartition_frame(frame: DataFrame, partition_count: int) -> DataFrame:
    return frame.repartitionById(partition_count, F.col(PARTITION_ID.name)).drop(PARTITION_ID.name)


def _compose_kernels[T](
    first: Kernel | None, second: Callable[[Iterator[pa.Table]], T]
) -> Callable[[Iterator[pa.Table]], T]:
    return (lambda batches: second(first(batches))) if first else second


def _has_arrays(schema: pa.Schema) -> bool:
    return any(pa.types.is_nested(field.type) or pa.types.is_binary(field.type) for field in schema)


def run_task[T](kernel: Callable[[Iterator[pa.Table]], Iterator[T]], batches: Iterator[pa.Table]) -> Iterator[T]:
    context = TaskContext.get()
    gpus = context.resources().get("gpu") if context else None
    set_task_device(f"cuda:{gpus.addresses[0]}" if gpus else None)
    yield from kernel(batches)
    _freeze_imports(len(sys.modules))


@cache
def _freeze_imports(module_count: int) -> None:
    """A worker collects garbage after each task, and would spend 0.1 s on its libraries' objects."""
    gc.freeze()
