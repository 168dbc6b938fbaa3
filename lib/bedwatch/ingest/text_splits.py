"""Splits a large text file between rows. Arrow's parser finds them, so a quoted line break never starts a split."""

import math
import re
from contextlib import suppress
from itertools import pairwise

import pyarrow as pa
import pyarrow.csv as arrow_csv

from bedwatch.ingest.files import DataFile, FileSplit, estimate_row_count
from bedwatch.ingest.headers import Header
from bedwatch.ingest.text_files import MAX_ROW_BYTES, build_marker, has_byte_line_breaks, open_rows
from bedwatch.storage.paths import open_file
from bedwatch.threads import map_in_threads

MAX_SPLIT_BYTES = 64 << 20
_LINE_BREAK = re.compile(rb"\n(?!\xef\xbb\xbf)")
"""Not before a byte order mark, which Arrow would skip at the start of a split."""


def is_large_text(file: DataFile) -> bool:
    return file.is_text and not file.is_compressed and file.size > MAX_SPLIT_BYTES


def split_text_file(file: DataFile, header: Header) -> list[FileSplit]:
    """Return splits of about equal size. From a range that does not parse, the rest of the file is one split."""
    split_count = math.ceil(file.size / MAX_SPLIT_BYTES) if has_byte_line_breaks(header) else 1
    line_starts = (_find_line_start(file, file.size * index // split_count) for index in range(1, split_count))
    ends = sorted(set(filter(None, line_starts)) - {file.size})
    # Each range is first parsed as if it began with a row. The result is used only if the range before confirms that.
    ranges = list(pairwise([0, *ends]))
    scans = dict(zip(ranges, map_in_threads(lambda extent: _scan_range(file, header, *extent), ranges), strict=True))
    splits, start, first_row = [], 0, 1
    for end in ends:
        if not (scan := scans[start, end] if (start, end) in scans else _scan_range(file, header, start, end)):
            break
        size, row_count = scan
        splits.append(FileSplit(file, row_count, first_row=first_row, byte_range=(start, start + size)))
        start, first_row = start + size, first_row + row_count
    row_count = (first_row - 1) * (file.size - start) // start + 1 if start else estimate_row_count(file)
    return [*splits, FileSplit(file, row_count, first_row=first_row, byte_range=(start, file.size))]


def _find_line_start(file: DataFile, offset: int) -> int | None:
    with open_file(file.path) as source:
        content = source.read_at(MAX_ROW_BYTES, offset)
    return offset + match.end() if (match := _LINE_BREAK.search(content)) else None


def _scan_range(file: DataFile, header: Header, start: int, end: int) -> tuple[int, int] | None:
    """Return the size and the number of the complete rows from `start` up to `end`; None if there are none.

    A marker is appended. It is either a row, or else the end of the row whose quoted field is still open at `end`.
    """
    marker, last_rows = build_marker(header), list[arrow_csv.InvalidRow]()

    def record_marker(row: arrow_csv.InvalidRow) -> str:
        if row.text.endswith(marker):
            last_rows.append(row)
        return "skip"

    content = memoryview(pa.allocate_buffer(end - start + len(marker))).cast("B")
    content[end - start :] = marker.encode()
    with open_file(file.path) as source:
        if source.get_stream(start, end - start).readinto(content[: end - start]) < end - start:
            return None
    convert_options = arrow_csv.ConvertOptions(include_columns=[marker], include_missing_columns=True)
    with suppress(pa.ArrowInvalid, UnicodeError):  # the task that reads the range reports the error
        open_rows(pa.BufferReader(content), header, not start, record_marker, convert_options).read_all()
        last_row = last_rows[0].text.encode(header.encoding) if len(last_rows) == 1 else None
        if last_row and content[-len(last_row) :] == last_row and (row_count := last_rows[0].number - 1) > header.line:
            return len(content) - len(last_row), row_count
    return None
