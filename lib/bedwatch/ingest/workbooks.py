"""Excel workbooks. Cells become the text that a CSV file would hold, and every sheet of the table is read."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, time, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.ingest.files import DataFile
from bedwatch.ingest.headers import MAX_HEADER_LINE, Header, NamePredicate, is_data_row, mark_data_lines, select_header
from bedwatch.storage.paths import open_file
from bedwatch.study.patterns import normalize_name

MAX_UNPACKED_BYTES = 1 << 30
_MAX_SHEET_ROWS = 1 << 20
_BATCH_ROWS = 100_000

_Rows = Iterator[list[str]]


def find_workbook_header(file: DataFile, is_expected: NamePredicate, sufficient_count: int) -> Header:
    """Return the row, among the first of any sheet, that has the most expected names."""
    with closing(_iter_sheets(file)) as sheets:
        candidates = (header for _, rows in sheets for header in _list_candidates(rows))
        return select_header(file.name, candidates, is_expected, sufficient_count)


class WorkbookReader:
    """Iterates over batches of the columns at `column_indices` of `header`, each with its row numbers in its sheet."""

    def __init__(self, file: DataFile, header: Header, column_indices: Sequence[int]) -> None:
        self.malformed_rows: list[int] = []
        """The numbers of data rows above a sheet's header."""
        self._file, self._names = file, [normalize_name(header.names[index]) for index in column_indices]

    def __iter__(self) -> Iterator[tuple[pa.Table, np.ndarray]]:
        for title, rows in _iter_sheets(self._file):
            candidates = _list_candidates(rows)
            if not (header := self._select_sheet_header(title, candidates, rows)):
                continue
            self.malformed_rows += header.data_lines_above
            indices = [list(map(normalize_name, header.names)).index(name) for name in self._names]
            body = itertools.chain((candidate.names for candidate in candidates[header.line :]), rows)
            filled_rows = (
                (number, [values[index] if index < len(values) else "" for index in indices])
                for number, values in enumerate(body, header.line + 1)
                if any(values)
            )
            for batch in itertools.batched(filled_rows, _BATCH_ROWS, strict=False):
                numbers, selected_rows = zip(*batch, strict=True)
                yield pa.table(list(zip(*selected_rows, strict=True)), self._names), np.array(numbers)

    def _select_sheet_header(self, title: str, candidates: list[Header], later_rows: _Rows) -> Header | None:
        """None for a sheet of notes, which is too narrow to hold the table's rows."""
        header = select_header(self._file.name, candidates, self._names.__contains__, len(self._names))
        if missing_names := [name for name in self._names if name not in map(normalize_name, header.names)]:
            if not any(map(self._is_wide, itertools.chain((row.names for row in candidates), later_rows))):
                return None
            raise BedwatchError(
                f"{self._file.name}, sheet '{title}' has no column {', '.join(missing_names)}; give it the table's "
                f"header within its first {MAX_HEADER_LINE} rows, or move it to another workbook"
            )
        return mark_data_lines(header, (row.names for row in candidates))

    def _is_wide(self, values: list[str]) -> bool:
        """Whether the row could be one of the table, in its cells or as delimited text within one."""
        parts = re.split("[,;\t|]", ",".join(filter(None, values)))
        return (len(parts) if is_data_row(parts, len(parts)) else sum(map(bool, values))) > len(self._names) / 2


def _list_candidates(rows: _Rows) -> list[Header]:
    return [Header(values, line=number) for number, values in enumerate(itertools.islice(rows, MAX_HEADER_LINE), 1)]


def _iter_sheets(file: DataFile) -> Generator[tuple[str, _Rows]]:
    import openpyxl  # slow to import, and most extracts have no workbook

    def iter_rows(sheet: Any) -> _Rows:
        sheet.reset_dimensions()  # the stored dimensions can be wrong, which would cut rows off
        with _translate_workbook_errors(file):
            for number, row in enumerate(sheet.iter_rows(), 1):
                if number > _MAX_SHEET_ROWS:
                    raise BedwatchError(f"{file.name}, sheet '{sheet.title}' has over {_MAX_SHEET_ROWS:,} rows")
                yield [_format_cell(cell) for cell in row]

    with open_file(file.path) as stream:
        with _translate_workbook_errors(file), warnings.catch_warnings(action="ignore"):
            if (size := sum(member.file_size for member in zipfile.ZipFile(stream).infolist())) > MAX_UNPACKED_BYTES:
                raise BedwatchError(
                    f"{file.name} unpacks to {size:,} bytes; the limit is {MAX_UNPACKED_BYTES >> 30} GiB"
                )
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        yield from ((sheet.title, iter_rows(sheet)) for sheet in workbook.worksheets)


@contextmanager
def _translate_workbook_errors(file: DataFile) -> Iterator[None]:
    try:
        yield
    except BedwatchError:
        raise
    except Exception:  # openpyxl passes on the errors of its ZIP and XML parsers
        raise BedwatchError(f"{file.name} is damaged, encrypted or not an Excel workbook") from None


def _format_cell(cell: Any) -> str:
    match cell.value:
        case None:
            return ""
        case datetime() as timestamp:
            timestamp = (timestamp + timedelta(milliseconds=500)).replace(microsecond=0)  # stored as a day's fraction
            # Only the number format tells midnight from a date without a time.
            is_date = timestamp.time() == time() and "h" not in re.sub(r"\[.*?]", "", cell.number_format.casefold())
            return str(timestamp.date() if is_date else timestamp)
        case bool() as flag:
            return str(flag).upper()
        case int() | float() as number if "%" in cell.number_format:
            return f"{_format_number(round(number * 100, 10))}%"
        case int() as number if re.fullmatch("0+", cell.number_format):
            return str(number).zfill(len(cell.number_format))
        case int() | float() as number:
            return _format_number(number)
    return str(cell.value)


def _format_number(number: float) -> str:
    """A fourth decimal keeps 1.234 from being read as thousands in a source with decimal commas."""
    return re.sub(r"(\.\d{3})$", r"\g<1>0", str(number).removesuffix(".0"))
