"""The column types and values of a directory's tables, inferred from their first rows."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.ingest.cells import AmbiguousValuesError, get_decimal_mark, to_number, to_text
from bedwatch.ingest.file_rows import MALFORMED, infer_header, read_rows
from bedwatch.ingest.files import DataFile, split_file
from bedwatch.ingest.times import parse_times, to_end_of_day
from bedwatch.study.patterns import normalize_name

_MAX_FILES, _MAX_ROWS, _SAMPLE_SIZE = 40, 300_000, 2000
_TIME_NAME = "date|time|dttm|dob|birth|admit|disch|collect|report|_at$"
_PARTITION_STEM = r"(part|p|pt|patient|stay|chunk|shard|data)?_?\d.*"


@dataclass
class Profile:
    name: str
    files: list[DataFile]
    rows: pl.DataFrame
    decimal: str | None = None
    """The decimal mark that the reader inferred."""

    @classmethod
    def from_files(cls, name: str, files: list[DataFile]) -> Profile:
        names = [normalize_name(column) for column in infer_header(files[0]).names]
        columns = [column for column in names if column and column != "row" and names.count(column) == 1]
        if len(columns) < 2:
            raise BedwatchError(f"{files[0].name} has no header")
        sampled_files = files[:: max(1, len(files) // _MAX_FILES)]
        decimal = None
        frames = [pl.DataFrame(schema=dict.fromkeys(columns, pl.String))]
        for split in (split for file in sampled_files for split in list(split_file(file))[:1]):
            with closing(read_rows(split, columns, columns)) as batches:
                if (rows := next(batches, None)) is not None:
                    decimal = decimal or get_decimal_mark(rows, None)
                    rows = rows.filter(~pl.col(MALFORMED)).head(_MAX_ROWS // len(sampled_files))
                    flat_columns = [rows[column] for column in columns if not rows[column].dtype.is_nested()]
                    frames.append(pl.DataFrame([to_text(values) for values in flat_columns]))
        return cls(name, files, pl.concat(frames, how="diagonal"), decimal)

    @cached_property
    def column_types(self) -> dict[str, str]:
        """The type of each column: `time`, `number`, `text` or `empty`."""
        return {values.name: _infer_type(values.drop_nulls().head(_SAMPLE_SIZE)) for values in self.rows}

    def find_columns(self, pattern: str, *types: str) -> list[str]:
        names = (name for name, data_type in self.column_types.items() if not types or data_type in types)
        return [name for name in names if re.search(pattern, name)]

    def find_column(self, *patterns: str, types: tuple[str, ...] = ()) -> str | None:
        """Return the first column of `types` (by default any) whose name matches; `patterns` are tried in order."""
        return next((name for pattern in patterns for name in self.find_columns(pattern, *types)), None)

    def count_values(self, column: str) -> dict[str, int]:
        """Return the row count of each non-null value of `column`, in descending order."""
        counts = self.rows[column].drop_nulls().alias("text").value_counts()
        return dict(counts.sort("count", "text", descending=[True, False]).rows())

    def is_key(self, column: str) -> bool:
        return self.rows[column].n_unique() > 0.95 * len(self.rows)

    def is_ordered(self, earlier: str, later: str) -> bool:
        """Whether, in most rows that have both, the time in column `later` does not precede that in `earlier`."""
        if "time" not in (self.column_types[earlier], self.column_types[later]):
            return True
        rows = self.rows.drop_nulls([earlier, later]).head(_SAMPLE_SIZE)
        for order in ("dmy", "mdy"):
            start = parse_times(rows[earlier], order, "excel")
            end = to_end_of_day(parse_times(rows[later], order, "excel"))
            precedes = pl.select(pl.coalesce(end["local"], end["utc"]) < pl.coalesce(start["local"], start["utc"]))
            if precedes.to_series().sum() <= len(rows) / 2:
                return True
        return False

    def list_ambiguous_settings(self) -> set[str]:
        """Return those of `date_order`, `numeric_dates` and `decimal` that the table's values do not determine."""
        parsers: dict[str, tuple[str, Callable[[pl.Series], object]]] = {
            "date_order": ("time", lambda values: parse_times(values, None, "none")),
            "numeric_dates": ("time", lambda values: parse_times(values, "dmy")),
            "decimal": ("number", lambda values: to_number(values, self.decimal)),
        }
        settings = set()
        for setting, (data_type, parse) in parsers.items():
            try:
                for name in self.find_columns("", data_type):
                    parse(self.rows[name])
            except AmbiguousValuesError:
                settings.add(setting)
        return settings

    def list_time_forms(self) -> set[str]:
        """Return `utc` if any time of day has an offset, and `local` if any has none."""
        sample = self.rows.head(_SAMPLE_SIZE)
        columns = (parse_times(sample[name], "dmy", "none") for name in self.find_columns("", "time"))
        return {
            form for times in columns for form in ("utc", "local") if times.filter(~pl.col("date_only"))[form].count()
        }


def _infer_type(values: pl.Series) -> str:
    if values.is_empty():
        return "empty"
    has_time_name = re.search(_TIME_NAME, values.name) and not re.search("(id|key|no|code)$", values.name)
    numbers = to_number(values, ",").fill_null(to_number(values, "."))
    # A spreadsheet's serial numbers from 1927 to 2064, or packed dates such as 20210304.
    is_date = values.str.contains(r"^([1-5]\d{4}([.,]\d+)?|(19|2\d)\d{6}(\d{4}|\d{6})?)$")
    if has_time_name and is_date.sum() > 0.8 * numbers.count() > 0:
        return "time"
    if numbers.count() > 0.6 * len(values):
        return "number"
    time_count = max((~parse_times(values, order, "none")["unreadable"]).sum() for order in ("dmy", "mdy"))
    return "time" if time_count > 0.8 * len(values) else "text"


def group_files(files: list[DataFile]) -> dict[str, list[DataFile]]:
    """Group `files` by table name: `labs_2015.csv` and `labs/part-0.parquet` both belong to `labs`."""
    tables = defaultdict(list)
    for file in files:
        stem, directories = normalize_name(file.stem), [part for part in file.name.split("/")[:-1] if "=" not in part]
        if directories and re.fullmatch(_PARTITION_STEM, stem):
            stem = normalize_name(directories[-1])
        tables[re.sub(r"(_\d+)+$", "", stem)].append(file)
    return tables
