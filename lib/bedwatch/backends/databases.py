"""Copies a database's tables, through Spark's JDBC reader, to temporary Parquet files for an ingest."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bedwatch.errors import BedwatchError, describe_cause
from bedwatch.ingest.files import DataFile, list_files
from bedwatch.storage.paths import StoragePath, create_file, list_directory
from bedwatch.study.mapping import Jdbc, TablesSource
from bedwatch.study.patterns import normalize_name
from bedwatch.study.settings import Study

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from bedwatch.backends.update_days import UpdateDays

_ROW_BYTES = 60
"""An estimate, for the size of a file that has not been copied."""


def require_data_directory(study: Study, data: StoragePath | None) -> None:
    """Raise BedwatchError if `data` is unset and `study` has a source that is not a database."""
    if not data and len(study.database_sources) < len(study.sources):
        raise BedwatchError("the extracts' directory is not set; set --data DIR or `data` in the study")


class DatabaseCopy:
    """The mapped columns of a study's database sources, as Parquet files in a directory for each source and table."""

    def __init__(
        self, study: Study, directory: StoragePath, max_rows: int | None = None, spark: SparkSession | None = None
    ) -> None:
        """Copy the tables to `directory`. Of a table with `update_times`, only `copy_files` copies rows.

        With `max_rows`, every table is copied at once, and each except stays and lookups is limited to that many rows.
        """
        self.files: list[DataFile] = []
        """It includes the files that only `copy_files` creates."""
        self._directory = directory
        self._deferred_tables: dict[str, tuple[UpdateDays, set[str]]] = {}
        if not study.database_sources:
            return
        from bedwatch.backends.spark_session import get_spark_session, upload_package

        upload_package(spark := spark or get_spark_session(study.spark))
        for name, source in study.database_sources.items():
            self._copy_source(spark, name, source, max_rows)
        self.files = list_files(directory) + [
            DataFile(directory, f"{path}/{name}", days.row_counts[name] * _ROW_BYTES, 0, version=version)
            for path, (days, _) in self._deferred_tables.items()
            for name, version in days.versions.items()
        ]

    def copy_files(self, file_names: Collection[str]) -> None:
        """Copy the rows of those of `file_names` that are days of a table with `update_times`."""
        for path, (days, columns) in self._deferred_tables.items():
            if names := {name for name in days.versions if f"{path}/{name}" in file_names}:
                with _translate_errors(path.rpartition("/")[2]):
                    _write_parquet(days.select_rows(names), columns, self._directory / path, names)

    def _copy_source(self, spark: SparkSession, source_name: str, source: TablesSource, max_rows: int | None) -> None:
        from pyspark.sql import functions as F

        from bedwatch.backends.update_days import FILE_COLUMN, UpdateDays

        columns_by_table: dict[str, set[str]] = defaultdict(set)
        full_tables = {table.from_table or name for name, table in source.tables.items() if table.holds == "stays"}
        for name, table in source.tables.items():
            columns_by_table[table.from_table or name] |= set(table.list_file_columns())
            for lookup in table.lookups:
                columns_by_table[lookup.table] |= set(lookup.list_file_columns())
                full_tables.add(lookup.table)
        assert source.jdbc
        source_options = _build_jdbc_options(source.jdbc)
        for name, columns in columns_by_table.items():
            table_options, path = source.jdbc.tables.get(name, {}), f"{source_name}/{name}"
            options = source_options | ({} if "query" in table_options else {"dbtable": name}) | table_options
            with _translate_errors(name):
                rows = spark.read.format("jdbc").options(**options).load()
                if max_rows and name not in full_tables:
                    rows = rows.limit(max_rows)
                if update_column := source.jdbc.update_times.get(name):
                    days = UpdateDays(spark, options, name, rows.schema, update_column)
                    if not max_rows:  # the table's empty copy lets the reader validate its columns
                        rows, self._deferred_tables[path] = rows.limit(0), (days, columns)
                rows = rows.withColumn(FILE_COLUMN, F.format_string("%05d.parquet", F.spark_partition_id()))
                _write_parquet(rows, columns, self._directory / path, {"00000.parquet"})


@contextmanager
def _translate_errors(table: str) -> Iterator[None]:
    try:
        yield
    except BedwatchError:
        raise
    except Exception as error:
        if os.environ.get("BEDWATCH_DEBUG"):
            raise
        cause = (
            "no driver; add its jar to spark.conf's spark.driver.extraClassPath"
            if "No suitable driver" in str(error)
            else describe_cause(error)
        )
        raise BedwatchError(f"the database's table {table} cannot be read: {cause}") from None


def _write_parquet(rows: DataFrame, columns: set[str], directory: StoragePath, required_names: set[str]) -> None:
    """Write `columns` of `rows` to the files in their FILE_COLUMN, and an empty file for the other `required_names`.

    Each file's rows must be contiguous in one partition. PyArrow writes them, because the JVM may have no connector
    for `directory`.
    """
    from pyspark.sql.pandas.types import to_arrow_schema

    from bedwatch.backends.update_days import FILE_COLUMN

    rows = rows.drop(*(name for name in rows.columns if normalize_name(name) not in {*columns, FILE_COLUMN}))
    schema = to_arrow_schema(rows.drop(FILE_COLUMN).schema, timezone="UTC")

    def write_file(name: str, batches: Iterable[pa.RecordBatch]) -> None:
        with create_file(directory / name) as file, pq.ParquetWriter(file, schema) as writer:
            for batch in batches:
                writer.write(batch.drop_columns(FILE_COLUMN).cast(schema))

    def split_by_file(batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
        runs = pc.run_end_encode(batch[FILE_COLUMN])
        for name, (start, end) in zip(runs.values.to_pylist(), pairwise([0, *runs.run_ends.to_pylist()]), strict=True):
            yield name, batch[start:end]

    def write_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for name, parts in groupby(chain.from_iterable(map(split_by_file, batches)), key=itemgetter(0)):
            write_file(name, map(itemgetter(1), parts))
            yield pa.record_batch({"name": [name]})

    written = {row.name for row in rows.mapInArrow(write_partition, "name string").collect()}
    for name in required_names - written:
        write_file(name, [])
    if written - set(list_directory(directory)):
        raise BedwatchError(
            f"a worker cannot see {directory}; on a cluster, it must be on S3 or a disk that all nodes share"
        )


def _build_jdbc_options(jdbc: Jdbc) -> dict[str, str]:
    if jdbc.password_env and jdbc.password_env not in os.environ:
        raise BedwatchError(f"the environment variable {jdbc.password_env} (jdbc.password_env) is not set")
    credentials = {"user": jdbc.user, "password": jdbc.password_env and os.environ[jdbc.password_env]}
    # A timestamp without a time zone must stay naive, so that the hospital's zone is applied.
    defaults = {"url": jdbc.url, "fetchsize": "10000", "preferTimestampNTZ": "true"}
    return defaults | {key: value for key, value in credentials.items() if value} | jdbc.options
