"""Newline-delimited JSON files, read as tables whose columns are JSONPath expressions.

DuckDB splits each record into its top-level members. Polars, whose JSONPath has filters, then evaluates a path on the
distinct values of one member, instead of parsing every line again.
"""

import io
import json
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache
from itertools import count, islice
from typing import TYPE_CHECKING

import polars as pl
import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.ingest.files import DataFile, JsonLayout
from bedwatch.ingest.headers import MAX_HEADER_LINE
from bedwatch.storage.paths import open_decompressed
from bedwatch.study.patterns import normalize_name

if TYPE_CHECKING:
    import duckdb

MAX_LINE_CHARACTERS = 16 << 20
_BATCH_CHARACTERS = 32 << 20
_RECORD, _ELEMENT = "$", "@"
"""The first character of a path: it starts from the line's record, or from an element of `for_each`."""
_PATH_PARTS = re.compile(r"(?P<member>[$@](\.\w+(?=$|[.\[])(?!.*\$))?)(?P<rest>.*)", re.DOTALL)
"""Splits a path after its first member, unless a filter refers to the root."""


def read_record_type(file: DataFile, type_field: str) -> str | None:
    """Return the normalized value of `type_field` in the first record of `file`, or None if there is none.

    Raises BedwatchError if `file` has lines, and none of the first is a JSON object.
    """
    with closing(_iter_lines(file)) as lines:
        first_lines = [line for _, line in islice(lines, MAX_HEADER_LINE)]
    for line in first_lines:
        with suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line), dict):
                return normalize_name(name) if isinstance(name := record.get(type_field), str) else None
    if first_lines:
        raise BedwatchError(f"{file.name} is not NDJSON; expected a JSON object on each line")
    return None


def iter_json_tables(file: DataFile, columns: Sequence[str]) -> Iterator[tuple[pa.Table, pl.Series, bool]]:
    """Yield batches of `columns` as text, each with its line numbers and whether those lines are malformed."""
    assert file.json_layout
    paths_by_column = {name: paths for name, paths in file.json_layout.paths if name in columns}
    members = {_split_path(path)[0] for paths in paths_by_column.values() for path in paths}
    with _open_database().cursor() as connection:
        for lines in _iter_line_batches(file):
            records = _parse_records(connection, lines, file, file.json_layout, members)
            rows = records
            if file.json_layout.for_each:
                # A record without elements gives a row too, so that it is counted.
                arrays = pl.when(pl.col("elements").list.len() > 0).then("elements").otherwise(["null"])
                elements = records.with_columns(elements=arrays).explode("elements").rename({"elements": "json"})
                elements = elements.with_columns(pl.col("json").fill_null("null"))
                rows = elements.hstack(_extract_members(connection, elements, _ELEMENT, members).drop("row"))
            if len(rows):
                values = {name: _join_matches(rows, paths) for name, paths in paths_by_column.items()}
                yield pl.DataFrame(values).to_arrow(), rows["row"], False
            if len(malformed := lines.join(records, on="row", how="anti")["row"]):
                yield pa.table(dict.fromkeys(paths_by_column, pa.nulls(len(malformed), pa.string()))), malformed, True


@cache
def _open_database() -> duckdb.DuckDBPyConnection:
    """Return this process's empty database. A cursor runs on its caller's thread, and never downloads an extension."""
    import duckdb  # slow to import

    return duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})


def _parse_records(
    connection: duckdb.DuckDBPyConnection, lines: pl.DataFrame, file: DataFile, layout: JsonLayout, members: set[str]
) -> pl.DataFrame:
    """Return the `row`, `members` and `elements` of each of `lines` that is a record of `layout`.

    Raises BedwatchError for a record of another type, since a file belongs to one table.
    """
    type_members = {f"$.{layout.type_field}"} if layout.type_field else set()
    # `for_each` has only names, indices and wildcards, so it is safe in a query.
    lists = ("[json::JSON]" if path == _RECORD else f"json_extract(json, '{path}')" for path in layout.for_each)
    elements = f", list_concat({', '.join(lists)}, [])::VARCHAR[] AS elements" * bool(layout.for_each)
    objects = lines.filter(pl.col("json").str.starts_with("{"))
    records = _extract_members(connection, objects, _RECORD, members | type_members, elements)
    for member in type_members:
        records = records.drop_nulls(member)
        other_types = [text for text in records[member].unique() if normalize_name(text) != layout.record_type]
        if other_types:
            row = records.filter(pl.col(member).is_in(other_types))["row"][0]
            raise BedwatchError(
                f"{file.name}, line {row}: its {layout.type_field} is not {layout.record_type}; expected one type in "
                "each file"
            )
    return records


def _extract_members(
    connection: duckdb.DuckDBPyConnection, rows: pl.DataFrame, root: str, members: set[str], other_columns: str = ""
) -> pl.DataFrame:
    """Return the `row` of each of `rows` whose `json` is valid, and the JSON of the `members` that start at `root`."""
    names = sorted(member for member in members if member.startswith(root))
    paths = [_RECORD + name[1:] for name in names] or ["$.absent"]
    connection.register("lines", rows.select("row", "json").to_arrow())
    query = f"SELECT row, json_extract(json, ?)::VARCHAR[] AS members{other_columns} FROM lines WHERE json_valid(json)"
    extracted = pl.DataFrame(connection.sql(query, params=[paths]).to_arrow_reader().read_all())
    columns = (pl.col("members").list.get(index).alias(name) for index, name in enumerate(names))
    return extracted.with_columns(columns).drop("members")


def _join_matches(rows: pl.DataFrame, paths: Sequence[str]) -> pl.Series:
    """Join the first match of each of `paths` with spaces; null where none matches."""
    matches = []
    for member, rest in map(_split_path, paths):
        distinct = rows[member].drop_nulls().unique()
        values = distinct.str.json_path_match(_RECORD + rest)
        matches.append(rows[member].replace_strict(distinct, values, default=None, return_dtype=pl.String))
    return pl.select(pl.concat_str(matches, separator=" ", ignore_nulls=True).replace("", None)).to_series()


def _split_path(path: str) -> tuple[str, str]:
    match = _PATH_PARTS.fullmatch(path)
    assert match
    return match["member"], match["rest"]


def _iter_line_batches(file: DataFile) -> Iterator[pl.DataFrame]:
    numbers, lines, character_count = list[int](), list[str](), 0
    for number, line in _iter_lines(file):
        numbers.append(number)
        lines.append(line)
        if (character_count := character_count + len(line)) >= _BATCH_CHARACTERS:
            yield pl.DataFrame({"row": numbers, "json": lines})
            numbers, lines, character_count = [], [], 0
    if lines:
        yield pl.DataFrame({"row": numbers, "json": lines})


def _iter_lines(file: DataFile) -> Generator[tuple[int, str]]:
    """Yield each line that is not blank, with its number."""
    with io.BufferedReader(open_decompressed(file.path), 1 << 20) as stream:
        text = io.TextIOWrapper(stream, encoding := file.encoding or json.detect_encoding(stream.peek(4)))
        for number in count(1):
            try:
                line = text.readline(MAX_LINE_CHARACTERS + 1)
            except UnicodeError:
                raise BedwatchError(f"{file.name} is not valid {encoding}; set the source's `encoding`") from None
            if len(line) > MAX_LINE_CHARACTERS:
                limit = f"{MAX_LINE_CHARACTERS:,} characters"
                raise BedwatchError(f"{file.name}, line {number}: longer than the limit of {limit}")
            if not line:
                return
            if line := line.strip("\ufeff\x1a \t\n"):
                yield number, line
