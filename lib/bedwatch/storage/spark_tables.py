"""Table access through delta-spark's SQL, for a catalogue or any URI that the cluster reaches."""

import re
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from bedwatch.schemas import DESCRIPTIONS, STATE_TABLES, TABLE_NAMES
from bedwatch.storage.access import DELETE_MARKER, Commit, TableDetail, build_key_condition
from bedwatch.storage.ipc import deserialize_rows
from bedwatch.storage.locations import TableLocation
from bedwatch.storage.paths import StoragePath, create_file, get_filesystem, remove_path
from bedwatch.storage.spark_frames import (
    PACKED_ROWS,
    create_frame,
    pack_frame,
    quote_identifier,
    quote_schema_name,
    quote_string,
    to_arrow_schema,
    to_spark_schema,
)

_USER_METADATA = "spark.databricks.delta.commitInfo.userMetadata"
_CREATION_PROPERTIES = {
    "delta.deletedFileRetentionDuration": "interval 30 days",  # VACUUM retains only versions with tombstones in the log
    "delta.enableDeletionVectors": "false",  # they would leave a forgotten patient's rows in the files
}
_VACUUM_PROPERTIES = {
    "spark.databricks.delta.retentionDurationCheck.enabled": "false",
    "spark.databricks.delta.vacuum.logging.enabled": "true",
    # The defaults list a table's one directory with 10,000 tasks, and join the result with 200.
    "spark.sql.sources.parallelPartitionDiscovery.parallelism": "4",
    "spark.sql.shuffle.partitions": "4",
}


@contextmanager
def set_session_properties(spark: SparkSession, properties: Mapping[str, str]) -> Iterator[None]:
    """Set runtime properties for the block. The session may be the user's, so they are restored afterwards."""
    previous_values = {key: spark.conf.get(key, None) for key in properties}
    for key, value in properties.items():
        spark.conf.set(key, value)
    try:
        yield
    finally:
        for key, previous_value in previous_values.items():
            spark.conf.unset(key) if previous_value is None else spark.conf.set(key, previous_value)


@dataclass(frozen=True)
class SparkTables:
    spark: SparkSession
    location: TableLocation
    get_scratch_directory: Callable[[], StoragePath]
    _exports: dict[tuple[str, int, tuple[str, ...]], ds.Dataset] = field(default_factory=dict)

    def read_frame(self, name: str, version: int | None = None) -> DataFrame:
        reader = self.spark.read.format("delta")
        reader = reader if version is None else reader.option("versionAsOf", version)
        location = self.location
        return reader.table(location.get_identifier(name)) if location.catalog else reader.load(location.get_uri(name))

    def write_frame(self, name: str, frame: DataFrame, run_id: str, mode: str, **options: str) -> None:
        writer = frame.write.format("delta").mode(mode).options(userMetadata=run_id, **options)
        if "overwriteSchema" in options:
            writer = writer.partitionBy(*self._query("DESCRIBE DETAIL", name)[0]["partitionColumns"])
        location = self.location
        writer.saveAsTable(location.get_identifier(name)) if location.catalog else writer.save(location.get_uri(name))

    def merge_frame(self, name: str, source: DataFrame, key_columns: Sequence[str], run_id: str) -> None:
        """Delete the rows whose key has a delete marker in `source`, and insert its other rows, in one commit."""
        columns = [quote_identifier(column) for column in source.columns if column != DELETE_MARKER]
        source.createOrReplaceTempView(view := f"bedwatch_{uuid.uuid4().hex}")
        statement = f"""USING {view} source ON {build_key_condition(key_columns, "`")}
            WHEN MATCHED THEN DELETE
            WHEN NOT MATCHED AND source.{DELETE_MARKER} IS NULL THEN
            INSERT ({", ".join(columns)}) VALUES ({", ".join(f"source.{column}" for column in columns)})"""
        try:
            with set_session_properties(self.spark, {_USER_METADATA: run_id}):
                self._query("MERGE INTO", name, f"target {statement}")
        finally:
            self.spark.catalog.dropTempView(view)

    def list_tables(self) -> list[str]:
        if not self.location.catalog:
            return sorted(name for name in DESCRIPTIONS if self.describe_table(name))
        try:
            tables = self.spark.sql(f"SHOW TABLES IN {quote_schema_name(self.location.catalog)}").collect()
        except AnalysisException as error:
            if error.getCondition() != "SCHEMA_NOT_FOUND":
                raise
            return []
        names = {table["tableName"] for table in tables if not table["isTemporary"]}
        return sorted(names.intersection(TABLE_NAMES).difference(STATE_TABLES))

    def describe_table(self, name: str) -> TableDetail | None:
        try:
            detail = self._query("DESCRIBE DETAIL", name)[0]
        except AnalysisException as error:
            if not re.search("NOT_FOUND|NOT_EXIST|MISSING_DELTA_TABLE", error.getCondition() or ""):
                raise
            return None
        if detail["format"] != "delta":
            return TableDetail("", 0, {}) if self.location.catalog else None
        return TableDetail(detail["id"], self.list_commits(name, 1)[0].version, detail["properties"])

    def list_commits(self, name: str, limit: int) -> list[Commit]:
        history = self._query("DESCRIBE HISTORY", name, f"LIMIT {limit}")
        return [Commit(entry["version"], entry["operation"] or "", entry["userMetadata"]) for entry in history]

    def get_schema(self, name: str, version: int | None = None) -> pa.Schema:
        return to_arrow_schema(self.read_frame(name, version).schema)

    def get_size_bytes(self, name: str) -> int:
        return self._query("DESCRIBE DETAIL", name)[0]["sizeInBytes"]

    def count_rows(self, name: str, version: int) -> int:
        return self.read_frame(name, version).count()

    def open_dataset(self, name: str, version: int, columns: Sequence[str] | None = None) -> ds.Dataset:
        """Export the rows to scratch files, one partition at a time, since this process may not reach the table's."""
        key = (name, version, () if (name, version, ()) in self._exports else tuple(columns or ()))
        if key not in self._exports:
            frame = self.read_frame(name, version)
            self._exports[key] = self._export_frame(frame.select(*key[2]) if key[2] else frame)
        return self._exports[key]

    def create_table(self, name: str, schema: pa.Schema, properties: dict[str, str]) -> None:
        if self.location.catalog:
            self.spark.sql(f"CREATE SCHEMA IF NOT EXISTS {quote_schema_name(self.location.catalog)}")
        definition = f"({_format_columns(schema)}) USING DELTA COMMENT {quote_string(DESCRIPTIONS.get(name, ''))}"
        self._query("CREATE TABLE", name, f"{definition} {_format_properties(properties | _CREATION_PROPERTIES)}")

    def add_columns(self, name: str, columns: pa.Schema) -> None:
        self._query("ALTER TABLE", name, f"ADD COLUMNS ({_format_columns(columns)})")

    def set_properties(self, name: str, properties: dict[str, str]) -> None:
        self._query("ALTER TABLE", name, f"SET {_format_properties(properties)}")

    def write_rows(self, name: str, rows: pa.Table, run_id: str, replace_where: str | None = None) -> None:
        frame, options = (
            create_frame(self.spark, rows).coalesce(1),
            {"replaceWhere": replace_where} if replace_where else {},
        )
        self.write_frame(name, frame, run_id, "overwrite" if replace_where else "append", **options)

    def optimize_table(self, name: str, target_bytes: int) -> tuple[int, int]:
        sizes = {f"spark.databricks.delta.optimize.{bound}FileSize": str(target_bytes) for bound in ("min", "max")}
        with set_session_properties(self.spark, sizes):
            metrics = self._query("OPTIMIZE", name)[0]["metrics"]
        return metrics["numFilesRemoved"], metrics["numFilesAdded"]

    def vacuum_table(self, name: str, retention_hours: int) -> int:
        with set_session_properties(self.spark, _VACUUM_PROPERTIES):
            self._query("VACUUM", name, f"RETAIN {retention_hours} HOURS")
        metrics = self._query("DESCRIBE HISTORY", name, "LIMIT 1")[0]["operationMetrics"]
        return int((metrics or {}).get("numDeletedFiles", 0))

    def _query(self, command: str, name: str, clauses: str = "") -> list:
        return self.spark.sql(f"{command} {self.location.get_identifier(name)} {clauses}").collect()

    def _export_frame(self, frame: DataFrame) -> ds.Dataset:
        schema, file = to_arrow_schema(frame.schema), self.get_scratch_directory() / f"{uuid.uuid4().hex}.parquet"
        packed = pack_frame(frame, enumerate, pa.field("index", pa.int64()))
        with create_file(file) as sink, pq.ParquetWriter(sink, schema) as writer:
            for row in packed.toLocalIterator():
                writer.write_table(deserialize_rows(row[PACKED_ROWS]))
        filesystem, path = get_filesystem(file)
        dataset = ds.dataset([path], schema, filesystem=filesystem)
        weakref.finalize(dataset, remove_path, file)
        return dataset


def _format_columns(schema: pa.Schema) -> str:
    return ", ".join(
        f"{quote_identifier(column.name)} {column.dataType.simpleString()}"
        + (f" COMMENT {quote_string(column.metadata['comment'])}" if "comment" in column.metadata else "")
        for column in to_spark_schema(schema)
    )


def _format_properties(properties: dict[str, str]) -> str:
    pairs = (f"{quote_string(key)} = {quote_string(value)}" for key, value in properties.items())
    return f"TBLPROPERTIES ({', '.join(pairs)})"
