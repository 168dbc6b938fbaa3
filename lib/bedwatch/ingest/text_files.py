"""Delimited text files: encoding, header and rows. Every line becomes a row, or the error names it."""

import codecs
import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from bedwatch.errors import BedwatchError
from bedwatch.ingest.files import DataFile, FileSplit
from bedwatch.ingest.headers import MAX_HEADER_LINE, Header, NamePredicate, mark_data_lines, select_header
from bedwatch.storage.paths import open_decompressed, open_file

MAX_ROW_BYTES = 1 << 20
MAX_EXCESS_MALFORMED_ROWS, MAX_EXCESS_EMPTY_ROWS = 100_000, 2_000_000
"""Beyond the number of filled rows. A spreadsheet can save about a million empty ones."""

_SEPARATORS = ",;\t|"
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_HEAD_BYTES = 4 << 20
_BATCH_BYTES = 16 << 20
_MAX_COLUMNS_WITH_EMPTY_LINES = 100
"""Arrow expands an empty line to a field for each column, so in wider files it skips those lines."""
_MARKER = "bedwatch-marker-5f0c1d7e9a3b4c68"

csv.field_size_limit(max(csv.field_size_limit(), _HEAD_BYTES))


def find_text_header(file: DataFile, is_expected: NamePredicate, sufficient_count: int) -> Header:
    """Return the line that, split by some separator, has the most expected names."""
    with open_decompressed(file.path) as stream:
        head = stream.read(_HEAD_BYTES if file.is_compressed else min(file.size + 1, _HEAD_BYTES))
    encoding = file.encoding or chardet.detect(head, max_bytes=_HEAD_BYTES, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise BedwatchError(f"{file.name} is not text in UTF-8, UTF-16 or Windows-1252; set the source's `encoding`")
    encoding = "utf-8" if encoding.casefold() in ("ascii", "utf-8-sig") else encoding
    text = io.TextIOWrapper(io.BytesIO(head), encoding, errors="replace")
    lines = [line.removeprefix("\ufeff") for _ in range(MAX_HEADER_LINE) if (line := text.readline())]

    def split_line(index: int, separator: str) -> list[str]:
        return next(csv.reader(lines[index:], delimiter=separator), [])

    def iter_candidates() -> Iterator[Header]:
        for index, line in enumerate(lines):
            if len(line) > MAX_ROW_BYTES:
                raise BedwatchError(
                    f"{file.name}, line {index + 1}: longer than the limit of {MAX_ROW_BYTES >> 20} MiB"
                )
            for separator in _SEPARATORS:
                is_quoted = not file.is_unquoted or separator not in "\t|" or line.startswith('"')
                is_last_line = not line.endswith("\n") and len(head) < _HEAD_BYTES
                yield Header(split_line(index, separator), separator, index + 1, encoding, is_quoted, is_last_line)

    header = select_header(file.name, iter_candidates(), is_expected, sufficient_count)
    return mark_data_lines(header, (split_line(index, header.separator) for index in range(len(lines))))


def has_byte_line_breaks(header: Header) -> bool:
    """Whether the encoding extends ASCII without state, so that a line can be decoded without those before it."""
    return codecs.lookup(header.encoding).name.startswith(("utf-8", "ascii", "cp125", "iso8859"))


def build_marker(header: Header) -> str:
    """Return a line that closes any open quoted field and has too many fields, so that the parser reports its row."""
    return f'{_MARKER}"{header.separator * len(header.names)}'


def open_rows(
    source: pa.NativeFile,
    header: Header,
    has_header: bool,
    handle_invalid_row: Callable[[arrow_csv.InvalidRow], str],
    convert_options: arrow_csv.ConvertOptions,
) -> arrow_csv.CSVStreamingReader:
    """Parse `source`, which starts at the start of its file if it `has_header`, and else at the start of a row."""
    start = {"skip_rows": header.line - 1} if has_header else {"column_names": header.names}
    return arrow_csv.open_csv(
        source,
        arrow_csv.ReadOptions(use_threads=False, block_size=MAX_ROW_BYTES, encoding=header.encoding, **start),
        arrow_csv.ParseOptions(
            delimiter=header.separator,
            quote_char='"' if header.is_quoted else False,
            newlines_in_values=header.is_quoted,
            ignore_empty_lines=len(header.names) > _MAX_COLUMNS_WITH_EMPTY_LINES,
            invalid_row_handler=handle_invalid_row,
        ),
        convert_options,
    )


class TextReader:
    """Iterates over batches of the columns at `column_indices`, each with its spreadsheet row numbers."""

    def __init__(
        self, split: FileSplit, header: Header, column_indices: Sequence[int], content: bytes | None = None
    ) -> None:
        """With `content`, that is read instead of the file."""
        self.malformed_rows = list(header.data_lines_above) if split.first_row == 1 else []
        """The numbers of rows whose field count differs from the header's; complete once iteration has ended."""
        self.marker_rows: list[int] = []
        """The numbers of the rows of `content` that are from `build_marker`."""
        self._split, self._file, self._content = split, split.file, content
        self._header, self._column_indices = header, list(column_indices)
        self._skipped_rows: list[int] = []
        self._next_row = max(header.line + 1, split.first_row)
        self._filled_count = self._empty_count = self._skipped_count = 0
        self._error: BedwatchError | None = None

    def __iter__(self) -> Iterator[tuple[pa.Table, np.ndarray]]:
        pending: list[tuple[pa.RecordBatch, np.ndarray]] = []
        byte_count = 0
        for batch in () if self._header.is_last_line else self._iter_parsed_batches():
            numbers = self._assign_row_numbers(len(batch))
            self._validate_quoting(batch, numbers)
            is_filled = self._find_filled_rows(batch)
            selected = batch.select(self._column_indices)
            pending.append((selected if is_filled.all() else selected.filter(is_filled), numbers[is_filled]))
            # A third is held back, since a short last batch may not show its decimal mark or date order.
            if (byte_count := byte_count + batch.nbytes) >= _BATCH_BYTES * 3 // 2:
                yield self._decode_batches(pending[: (count := math.ceil(len(pending) * 2 / 3))])
                pending, byte_count = pending[count:], byte_count // 3
        if pending:
            yield self._decode_batches(pending)

    def _open_source(self) -> pa.NativeFile:
        if self._content is not None:
            return pa.BufferReader(self._content)
        if not self._split.byte_range:
            return open_decompressed(self._file.path)
        start, end = self._split.byte_range
        return open_file(self._file.path).get_stream(start, end - start)

    def _iter_parsed_batches(self) -> Iterator[pa.RecordBatch]:
        has_header, as_bytes = self._split.first_row == 1, arrow_csv.ConvertOptions(default_column_type=pa.binary())
        try:
            yield from open_rows(self._open_source(), self._header, has_header, self._handle_invalid_row, as_bytes)
        except UnicodeError:
            raise self._make_encoding_error() from None
        except pa.ArrowInvalid as error:
            if self._error:
                raise self._error from None
            if "straddl" in str(error):
                cause = f"longer than the limit of {MAX_ROW_BYTES >> 20} MiB, or a quotation mark is never closed"
                raise self._make_row_error(self._assign_row_numbers(1)[0], cause) from None
            # Arrow cannot pass a row to the handler unless it decodes.
            raise self._make_encoding_error() if "CSV parse error" in str(error) else error from None

    def _handle_invalid_row(self, row: arrow_csv.InvalidRow) -> str:
        self._skipped_rows.append(number := row.number + self._split.first_row - 1)
        if self._content is not None and row.text == build_marker(self._header):
            self.marker_rows.append(number)
            return "skip"
        self._skipped_count += 1
        has_fields = bool(row.text.strip(f" \t\r\x1a{self._header.separator}"))
        if has_fields:
            self.malformed_rows.append(number)
        if has_fields and ("\n" in row.text or "\r" in row.text):
            self._error = self._make_quoting_error(number)
        elif self._skipped_count > self._filled_count + MAX_EXCESS_MALFORMED_ROWS:
            limit = f"the limit is {MAX_EXCESS_MALFORMED_ROWS:,} more such rows than others"
            cause = f"more or fewer cells than the header; {limit}"
            self._error = self._make_row_error(self._skipped_rows[0], cause)
        return "error" if self._error else "skip"

    def _assign_row_numbers(self, row_count: int) -> np.ndarray:
        """Return the numbers of the next `row_count` parsed rows, passing over those that the parser skipped."""
        skipped = np.array(self._skipped_rows, np.int64)
        numbers = np.arange(self._next_row, self._next_row + row_count)
        numbers += np.searchsorted(skipped - np.arange(len(skipped)), numbers, side="right")
        if row_count:
            self._next_row = int(numbers[-1]) + 1
            del self._skipped_rows[: np.searchsorted(skipped, self._next_row)]
        return numbers

    def _find_filled_rows(self, batch: pa.RecordBatch) -> np.ndarray:
        is_filled = np.zeros(len(batch), bool)
        for column in batch.columns:
            if not is_filled.all() and column.buffers()[2].size:
                is_filled |= pc.binary_length(column).to_numpy() > 0
        self._filled_count += int(is_filled.sum())
        self._empty_count += int((~is_filled).sum())
        if self._empty_count > self._filled_count + MAX_EXCESS_EMPTY_ROWS:
            raise BedwatchError(
                f"{self._file.name} has too many empty rows; the limit is {MAX_EXCESS_EMPTY_ROWS:,} more than others"
            )
        return is_filled

    def _validate_quoting(self, batch: pa.RecordBatch, row_numbers: np.ndarray) -> None:
        """Raise BedwatchError if a quoted field contains other rows of the file."""
        for column_index, column in enumerate(batch.columns if self._header.is_quoted else ()):
            data = column.buffers()[2].to_pybytes()
            if b"\n" not in data and b"\r" not in data:
                continue
            separator_count = pc.count_substring(column, self._header.separator).to_numpy()
            is_multiline = pc.match_substring_regex(column, "[\r\n]").to_numpy(zero_copy_only=False)
            for index in np.flatnonzero(is_multiline & (separator_count >= batch.num_columns // 2)).tolist():
                fields = [other[index].as_py().decode(errors="replace") for other in batch.columns]
                if _contains_row(fields, column_index, self._header.separator):
                    raise self._make_quoting_error(row_numbers[index])

    def _decode_batches(self, numbered_batches: list[tuple[pa.RecordBatch, np.ndarray]]) -> tuple[pa.Table, np.ndarray]:
        batches, row_numbers = zip(*numbered_batches, strict=True)
        table = pa.Table.from_batches(batches).combine_chunks()
        try:
            schema = pa.schema(field.with_type(pa.string()) for field in table.schema)
            return table.cast(schema), np.concatenate(row_numbers)
        except pa.ArrowInvalid:
            raise self._make_encoding_error() from None

    def _make_row_error(self, row_number: int, cause: str) -> BedwatchError:
        return BedwatchError(f"{self._file.name}, row {row_number}: {cause}")

    def _make_quoting_error(self, row_number: int) -> BedwatchError:
        advice = (
            "correct the row or, if a tab- or bar-separated table has no quoting, list it in the source's `unquoted`"
        )
        return self._make_row_error(row_number, f"a quotation mark is never closed on its line; {advice}")

    def _make_encoding_error(self) -> BedwatchError:
        return BedwatchError(
            f"{self._file.name} is not valid {self._header.encoding} throughout; set the source's `encoding`, such as "
            "to cp1252"
        )


def _contains_row(fields: list[str], column_index: int, separator: str) -> bool:
    """Whether a later line of the field at `column_index` is a row like `fields`, rather than free text.

    Such a line has a field per column, with digits wherever `fields` has some before `column_index`; or it has at
    least half of the columns, and repeats most of the digit patterns of `fields`.
    """
    *lines, last_line = (line.split(separator) for line in re.split(r"\r\n?|\n", fields[column_index])[1:])
    patterns = {
        index: mask for index, mask in enumerate(map(_mask_digits, fields)) if "0" in mask and index != column_index
    }
    leading_patterns = {index: mask for index, mask in patterns.items() if index < column_index}

    def is_row(line: list[str], expected: dict[int, str]) -> bool:
        masks = dict(enumerate(map(_mask_digits, line)))
        if len(line) == len(fields) and (
            all("0" in masks[index] for index in leading_patterns) or leading_patterns.items() & masks.items()
        ):
            return True
        return len(line) >= len(fields) / 2 and len(expected.items() & masks.items()) > len(expected) / 2

    # The fields after `column_index` belong to the last line, so they are no evidence about it.
    is_last_a_row = is_row(last_line + fields[column_index + 1 :], leading_patterns)
    return is_last_a_row or any(is_row(line, patterns) for line in lines)


def _mask_digits(field: str) -> str:
    return re.sub(r"\d+", "0", field.strip(' "'))
