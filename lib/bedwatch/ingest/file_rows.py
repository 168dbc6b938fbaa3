"""Reading files of any supported format as Polars batches."""

import os
import sys
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake.exceptions import DeltaError

from bedwatch.errors import BedwatchError
from bedwatch.ingest.cells import DECIMAL_MARK, infer_decimal_mark
from bedwatch.ingest.delta_sources import iter_delta_batches, open_delta_table, split_delta_table
from bedwatch.ingest.distinct import map_runs
from bedwatch.ingest.files import (
    BATCH_ROWS,
    DataFile,
    FileSplit,
    MissingFileError,
    group_files_by_table,
    read_footer,
    split_file,
    validate_formats,
)
from bedwatch.ingest.headers import Header, NamePredicate
from bedwatch.ingest.json_files import iter_json_tables, read_record_type
from bedwatch.ingest.small_files import FileGroup, locate_rows
from bedwatch.ingest.text_files import TextReader, find_text_header
from bedwatch.ingest.text_splits import is_large_text, split_text_file
from bedwatch.ingest.workbooks import WorkbookReader, find_workbook_header
from bedwatch.storage.paths import open_file
from bedwatch.study.patterns import normalize_name

MALFORMED = "_malformed"
"""A column that marks rows whose field count differs from the header's, and lines that are not JSON records."""
EMPTY = "_empty"
"""A column that marks rows with no value in any of the columns that were read."""
SODIUM_OR_BLANK = "NA"

_BLANKS = ["", "NULL", "null", "Null", "N/A", "n/a", "NaN", "nan", "NaT", "\\N", "#N/A"]
_COALESCE_ROWS = 100_000


def read_header(file: DataFile, columns: Sequence[str], optional: Sequence[str] = ()) -> Header:
    header = find_header(file, set(columns).__contains__, len(columns))
    names = [normalize_name(name) for name in header.names]
    if missing := [name for name in columns if name not in names and name not in optional]:
        advice = "; give each a path in `paths`" * file.is_json
        raise BedwatchError(f"{file.name} has no column {', '.join(missing)}{advice}")
    if duplicates := [name for name in columns if names.count(name) > 1]:
        raise BedwatchError(f"{file.name} has two columns named {duplicates[0]}")
    return header


def split_table_file(file: DataFile, columns: Sequence[str], optional: Sequence[str] = ()) -> list[FileSplit]:
    """Like `split_file`, but also splits a large Delta table or text file. `columns` identify the latter's header."""
    with _translate_read_errors(file):
        if file.is_delta:
            return split_delta_table(file)
        if is_large_text(file):
            return split_text_file(file, read_header(file, columns, optional))
    return list(split_file(file))


def infer_header(file: DataFile) -> Header:
    """Find the header without expected columns: the first line with the most fields that start with a letter."""
    return find_header(file, lambda name: name[:1].isalpha(), sys.maxsize)


def find_header(file: DataFile, is_expected: NamePredicate, sufficient_count: int) -> Header:
    """Return the file's schema or, in text and workbooks, the line with the most names that `is_expected` accepts."""
    if file.is_delta:
        return Header([field.name for field in open_delta_table(file).schema().fields])
    if file.is_parquet:
        return Header(read_footer(file).schema.to_arrow_schema().names)
    if file.json_layout:
        return Header([name for name, _ in file.json_layout.paths])
    validate_formats([file])
    with _translate_read_errors(file):
        return (find_workbook_header if file.is_workbook else find_text_header)(file, is_expected, sufficient_count)


def group_files_by_type(files: Sequence[DataFile], tables: Sequence[str], type_field: str) -> dict[str, list[DataFile]]:
    """Like `group_files_by_table`, but an NDJSON file belongs to the table that its records' `type_field` names.

    One whose first record has no type, or that is empty, is assigned by its name.
    """
    record_types = {}
    for file in (file for file in files if file.is_json):
        with _translate_read_errors(file):
            record_types[file.name] = read_record_type(file, type_field)
    groups = group_files_by_table([file for file in files if not record_types.get(file.name)], tables)
    for file in files:
        if (table := record_types.get(file.name)) and table in groups:
            groups[table].append(file)
    return groups


@contextmanager
def _translate_read_errors(file: DataFile) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingFileError(file) from None
    except (pa.ArrowException, OSError, DeltaError) as error:
        cause = f"cannot be read: {os.strerror(code)}" if (code := getattr(error, "errno", None)) else None
        raise BedwatchError(f"{file.name} {cause or 'is cut short or damaged'}") from None


def read_tables(split: FileSplit, columns: Sequence[str], header: Header) -> Iterator[pa.Table]:
    """Yield batches with those of `columns` that the file has, `row` and MALFORMED."""
    read = _iter_columnar_tables if split.file.is_delta or split.file.is_parquet else _iter_text_tables
    with _translate_read_errors(split.file):
        yield from _iter_json_tables(split, columns) if split.file.json_layout else read(split, header, columns)


def _clean_rows(
    table: pa.Table, header: Header, columns: Sequence[str], code_columns: Collection[str] = ()
) -> pl.DataFrame:
    """Trim text, make blanks null, and add EMPTY, DECIMAL_MARK and those of `columns` that the file lacks.

    SODIUM_OR_BLANK is a blank, except in `code_columns`.
    """
    rows = pl.DataFrame(table).with_columns(pl.col(pl.Categorical).cast(pl.String))
    rows = rows.with_columns(
        map_runs(column, partial(_clean_text, is_code=column.name in code_columns))
        for column in rows.select(pl.col(pl.String))
    )
    return rows.with_columns(
        *(pl.lit(None, pl.String).alias(name) for name in columns if name not in rows.columns),
        pl.lit(infer_decimal_mark(rows, header.separator), pl.String).alias(DECIMAL_MARK),
    ).with_columns((~pl.col(MALFORMED) & pl.all_horizontal(pl.col(columns).is_null())).alias(EMPTY))


def _clean_text(text: pl.Series, is_code: bool) -> pl.Series:
    text = text.str.strip_chars()
    is_blank = text.is_in(_BLANKS if is_code else [*_BLANKS, SODIUM_OR_BLANK])
    return text.set(is_blank.fill_null(False), None) if is_blank.any() else text


def read_rows(
    split: FileSplit, columns: Sequence[str], optional: Sequence[str] = (), code_columns: Collection[str] = ()
) -> Generator[pl.DataFrame]:
    """Yield cleaned batches without their EMPTY rows."""
    header = read_header(split.file, columns, optional)
    for table in read_tables(split, columns, header):
        yield _clean_rows(table, header, columns, code_columns).filter(~pl.col(EMPTY))


def read_batches(
    splits: Sequence[tuple[int, FileSplit]],
    columns: Sequence[str],
    optional: Sequence[str] = (),
    code_columns: Collection[str] = (),
) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield (label for errors, batch with a `file` index). Small files with equal headers and schemas are coalesced."""

    def concat_tables() -> tuple[str, pl.DataFrame]:
        table = pa.concat_tables(tables).combine_chunks()
        first_index, last_index = (index.as_py() for index in pc.min_max(table["file"]).values())
        label = name if first_index == last_index else f"{name} or another file in its batch"
        return label, _clean_rows(table, batch_header, columns, code_columns)

    tables: list[pa.Table] = []
    name, row_count, batch_header = "", 0, Header([])
    for file, header, table in _iter_indexed_tables(splits, columns, optional):
        if tables and (
            row_count + len(table) > _COALESCE_ROWS or (header, table.schema) != (batch_header, tables[0].schema)
        ):
            yield concat_tables()
            tables, row_count = [], 0
        name, row_count, batch_header = name if tables else file.name, row_count + len(table), header
        tables.append(table)
    if tables:
        yield concat_tables()


def _iter_indexed_tables(
    splits: Sequence[tuple[int, FileSplit]], columns: Sequence[str], optional: Sequence[str]
) -> Iterator[tuple[DataFile, Header, pa.Table]]:
    """Yield the tables of `read_tables` with a `file` index, each after its first file and header."""
    get_header = lru_cache(1)(partial(read_header, columns=columns, optional=optional))
    start = 0
    while start < len(splits):
        file, end = splits[start][1].file, start + 1
        header = get_header(file)
        with _translate_read_errors(file):
            group = FileGroup.create_group(splits[start][1], header) if end < len(splits) else None
        while group and end < len(splits):
            with _translate_read_errors(splits[end][1].file):
                if not group.add_file(splits[end][1]):
                    break
            end += 1
        members, start = splits[start:end], end
        if group and (tables := _read_group(group, members, columns)) is not None:
            yield from ((file, header, table) for table in tables)
            continue
        for index, split in members:
            header = get_header(split.file)
            for table in read_tables(split, columns, header):
                yield split.file, header, table.append_column("file", [np.full(len(table), index, np.uint32)])


def _read_group(
    group: FileGroup, splits: Sequence[tuple[int, FileSplit]], columns: Sequence[str]
) -> list[pa.Table] | None:
    """Return None if the files of `group` must be read one by one, such as to name the file that has an error."""
    indices = _find_column_indices(group.header, columns)
    reader = TextReader(splits[0][1], group.header, indices, bytes(group.content))
    try:
        tables = list(_iter_reader_tables(reader, [group.header.names[index] for index in indices]))
    except BedwatchError, pa.ArrowException:
        return None
    if len(reader.marker_rows) != len(splits):
        return None
    file_indices, located_tables = np.array([index for index, _ in splits], np.uint32), []
    for table in tables:
        member_indices, row_numbers = locate_rows(table["row"].to_numpy(), reader.marker_rows)
        table = table.set_column(table.schema.get_field_index("row"), "row", [row_numbers])
        located_tables.append(table.append_column("file", [file_indices[member_indices]]))
    return located_tables


def _add_row_numbers(batch: pa.RecordBatch | pa.Table, numbers: np.ndarray, malformed: bool = False) -> pa.Table:
    is_malformed = np.full(len(numbers), malformed)
    return pa.table(
        [*batch.columns, numbers, is_malformed], [*map(normalize_name, batch.column_names), "row", MALFORMED]
    )


def _iter_columnar_tables(split: FileSplit, header: Header, columns: Sequence[str]) -> Iterator[pa.Table]:
    names = [name for name in header.names if normalize_name(name) in columns]
    if split.file.is_delta:
        batches = iter_delta_batches(split, names)
    else:
        source = pq.ParquetFile(open_file(split.file.path))
        batches = source.iter_batches(BATCH_ROWS, split.row_groups, names, use_threads=False)
    row = split.first_row
    for batch in batches:
        yield _add_row_numbers(batch, np.arange(row, row + len(batch)))
        row += len(batch)


def _iter_json_tables(split: FileSplit, columns: Sequence[str]) -> Iterator[pa.Table]:
    for table, line_numbers, is_malformed in iter_json_tables(split.file, columns):
        yield _add_row_numbers(table, line_numbers.to_numpy(), is_malformed)


def _find_column_indices(header: Header, columns: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(header.names) if normalize_name(name) in columns]


def _iter_text_tables(split: FileSplit, header: Header, columns: Sequence[str]) -> Iterator[pa.Table]:
    file, indices = split.file, _find_column_indices(header, columns)
    reader = WorkbookReader(file, header, indices) if file.is_workbook else TextReader(split, header, indices)
    return _iter_reader_tables(reader, [header.names[index] for index in indices])


def _iter_reader_tables(reader: TextReader | WorkbookReader, names: list[str]) -> Iterator[pa.Table]:
    for table, row_numbers in reader:
        yield _add_row_numbers(table.rename_columns(names), row_numbers)
    if reader.malformed_rows:
        nulls = pa.table({name: pa.nulls(len(reader.malformed_rows), pa.string()) for name in names})
        yield _add_row_numbers(nulls, np.array(reader.malformed_rows), malformed=True)
