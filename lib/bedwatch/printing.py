"""Query results as a text table, CSV or Parquet. Control characters and spreadsheet formulas are escaped."""

import csv
import re
import tempfile
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from bedwatch.errors import BedwatchError

MAX_TABLE_ROWS = 1000


def print_table(rows: pa.RecordBatchReader, stream: TextIO) -> None:
    lines = [[format_value(name) for name in rows.schema.names]]
    for batch in rows:
        head = batch.slice(0, MAX_TABLE_ROWS + 2 - len(lines))
        lines += [[format_value(value) for value in row] for row in _iter_rows(head)]
        if len(lines) > MAX_TABLE_ROWS + 1:
            break
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines[: MAX_TABLE_ROWS + 1]:
        print("  ".join(value.ljust(width) for value, width in zip(line, widths, strict=True)).rstrip(), file=stream)
    if len(lines) > MAX_TABLE_ROWS + 1:
        print(f"(only the first {MAX_TABLE_ROWS:,} rows; --format csv gives all)", file=stream)


def print_csv(rows: pa.RecordBatchReader, stream: TextIO) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_escape_formula, rows.schema.names))
    for batch in rows:
        writer.writerows(map(_escape_formula, row) for row in _iter_rows(batch))


def write_file(rows: pa.RecordBatchReader, file: Path) -> None:
    """Write `rows` to `file` atomically, as CSV or Parquet according to its suffix."""
    if (suffix := file.suffix.lower()) not in (".csv", ".parquet"):
        raise BedwatchError("--to requires a .csv or .parquet suffix")
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as temp_directory:
        temp_file = Path(temp_directory, file.name)
        if suffix == ".csv":
            with temp_file.open("w", encoding="utf-8", newline="") as stream:
                print_csv(rows, stream)
        else:
            with pq.ParquetWriter(temp_file, rows.schema) as writer:
                for batch in rows:
                    writer.write(batch)
        temp_file.replace(file)


def _iter_rows(batch: pa.RecordBatch) -> zip:
    return zip(*(column.to_pylist() for column in batch.columns), strict=True)


def format_value(value: object) -> str:
    if isinstance(value, float):
        return str(float(f"{value:.7g}")) if abs(value) < 1e6 else str(value)
    return "NULL" if value is None else re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(value))


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
