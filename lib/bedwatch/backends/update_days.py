"""Divides a database table by the day of each row's last update, so that an ingest reads only the days that changed.

Each day stands for a file. An update moves a row to another day and a deletion removes it, so both change a day's row
count, and the ledger replaces that day's rows as it does a corrected file's. No primary key is needed.
"""

import uuid
from collections.abc import Collection
from datetime import UTC, date, datetime, timedelta
from itertools import groupby

from pyspark.sql import DataFrame, SparkSession, functions as F
from pyspark.sql.types import DateType, StructType, TimestampNTZType, TimestampType

from bedwatch.errors import BedwatchError
from bedwatch.fingerprints import compute_fingerprint
from bedwatch.study.patterns import normalize_name

FILE_COLUMN = "bedwatch_file"
_DAY_COLUMN = "bedwatch_day"
_VOLATILE_PERIOD = timedelta(days=2)
"""Days this recent are always read: a transaction that commits late may leave a day's count and times unchanged."""
_MAX_RANGE_COUNT = 100
_BACKTICK_DIALECTS = (
    "jdbc:mysql:",
    "jdbc:mariadb:",
    "jdbc:databricks:",
    "jdbc:spark:",
    "jdbc:hive2:",
    "jdbc:bigquery:",
)
_PARTITION_OPTIONS = ("partitioncolumn", "lowerbound", "upperbound", "numpartitions")


class UpdateDays:
    def __init__(
        self, spark: SparkSession, options: dict[str, str], table: str, schema: StructType, update_column: str
    ) -> None:
        """Query the days of `table`, which Spark's JDBC `options` select, and whose columns are `schema`.

        Raises BedwatchError unless `update_column`, a normalized name, is a column of dates or timestamps.
        """
        self._spark, self._options = spark, {key.lower(): value for key, value in options.items()}
        self._source = self._options.pop("query", "") or f"SELECT * FROM {self._options['dbtable']}"
        field = next((field for field in schema if normalize_name(field.name) == update_column), None)
        if not (field and isinstance(field.dataType, DateType | TimestampType | TimestampNTZType)):
            cause = f"its type is {field.dataType.simpleString()}" if field else "the table has no such column"
            raise BedwatchError(
                f"jdbc.update_times.{table} must be a date or timestamp column, not {update_column}: {cause}"
            )
        quote = "`" if self._options["url"].startswith(_BACKTICK_DIALECTS) else '"'
        self._column = f"t.{quote}{field.name.replace(quote, quote * 2)}{quote}"
        self._literal_format = "{{d '{}'}}" if isinstance(field.dataType, DateType) else "{{ts '{} 00:00:00'}}"
        self._days: dict[str, date | None] = {}
        self.row_counts: dict[str, int] = {}
        self.versions: dict[str, str] = {}
        """For each day's file name, a string that changes whenever that day's rows do."""
        volatile_from = datetime.now(UTC).date() - _VOLATILE_PERIOD
        for name, day, row_count, *time_range in self._summarize_days():
            is_volatile = day is None or day >= volatile_from
            self._days[name], self.row_counts[name] = day, row_count
            version = compute_fingerprint(self._source, schema.json(), update_column, row_count, time_range)
            self.versions[name] = uuid.uuid4().hex if is_volatile else version

    def select_rows(self, file_names: Collection[str]) -> DataFrame:
        """Return the rows of the days `file_names`, with FILE_COLUMN. Each day is contiguous in one partition."""
        query = f"SELECT t.*, CAST({self._column} AS DATE) AS {_DAY_COLUMN} FROM ({self._source}) t"
        if len(file_names) < len(self._days):
            query += f" WHERE {self._build_condition(file_names)}"
        rows = _with_file_names(self._run_query(query)).drop(_DAY_COLUMN)
        rows = rows.filter(F.col(FILE_COLUMN).isin(*file_names))
        return rows.repartition(FILE_COLUMN).sortWithinPartitions(FILE_COLUMN)

    def _summarize_days(self) -> list[tuple]:
        """Return each day's file name, date, row count, and first and last update time, in order of date."""
        day = f"CAST({self._column} AS DATE)"
        query = (
            f"SELECT {day} AS {_DAY_COLUMN}, COUNT(*) AS row_count, MIN({self._column}) AS first_time, "
            f"MAX({self._column}) AS last_time FROM ({self._source}) t GROUP BY {day}"
        )
        # Oracle's DATE has a time of day, so its groups are smaller than a day.
        days = _with_file_names(self._run_query(query, is_partitioned=False)).groupBy(FILE_COLUMN, _DAY_COLUMN)
        summary = days.agg(
            F.sum("row_count").cast("long"), F.min("first_time").cast("string"), F.max("last_time").cast("string")
        )
        return sorted(map(tuple, summary.collect()))

    def _build_condition(self, file_names: Collection[str]) -> str:
        """Return SQL that selects at least the days `file_names`, as ranges that can use an index on the column."""
        days = [(day, name in file_names) for name, day in self._days.items() if day]
        # Runs of selected and of other days alternate, so each selected run ends where the next run starts.
        runs = [(next(run)[0], is_selected) for is_selected, run in groupby(days, key=lambda pair: pair[1])]
        ends = [day for day, _ in runs[1:]] + [None]
        ranges = [(start, end) for (start, is_selected), end in zip(runs, ends, strict=False) if is_selected]
        if len(ranges) > _MAX_RANGE_COUNT:
            ranges = [(ranges[0][0], ranges[-1][1])]
        column, format_day = self._column, self._literal_format.format
        conditions = [
            f"({column} >= {format_day(start)}{f' AND {column} < {format_day(end)}' if end else ''})"
            for start, end in ranges
        ]
        has_null = any(self._days[name] is None for name in file_names)
        return " OR ".join([*conditions, *[f"{column} IS NULL"] * has_null])

    def _run_query(self, query: str, is_partitioned: bool = True) -> DataFrame:
        options = {
            key: value for key, value in self._options.items() if is_partitioned or key not in _PARTITION_OPTIONS
        }
        return self._spark.read.format("jdbc").options(**options | {"dbtable": f"({query}) q"}).load()


def _with_file_names(rows: DataFrame) -> DataFrame:
    day = F.col(_DAY_COLUMN).cast("date")
    name = F.concat(F.lit("updated_"), F.coalesce(day.cast("string"), F.lit("unknown")), F.lit(".parquet"))
    return rows.withColumns({_DAY_COLUMN: day, FILE_COLUMN: name})
