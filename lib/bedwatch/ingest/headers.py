"""Header detection in the first lines of a text file or worksheet."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from bedwatch.errors import BedwatchError
from bedwatch.study.patterns import normalize_name

MAX_HEADER_LINE = 50
MAX_COLUMNS = 16_384

NamePredicate = Callable[[str], object]
"""Whether a normalised name is one of the expected columns."""


@dataclass(frozen=True)
class Header:
    names: list[str]
    separator: str = ","
    line: int = 0
    encoding: str = "utf-8"
    is_quoted: bool = True
    is_last_line: bool = False
    data_lines_above: tuple[int, ...] = ()
    """The numbers of the lines above the header that are data rows rather than titles."""


def select_header(
    file_name: str, candidates: Iterable[Header], is_expected: NamePredicate, sufficient_count: int
) -> Header:
    """Return the first candidate with `sufficient_count` expected names, or else the one with the most."""
    best, best_count = Header([]), 0
    for candidate in candidates:
        if len(candidate.names) > MAX_COLUMNS:
            raise BedwatchError(
                f"{file_name}, line {candidate.line}: {len(candidate.names):,} columns; the limit is {MAX_COLUMNS:,}"
            )
        if (count := len(set(filter(is_expected, map(normalize_name, candidate.names))))) > best_count:
            best, best_count = candidate, count
        if best_count >= sufficient_count:
            break
    return best


def mark_data_lines(header: Header, lines: Iterable[Sequence[str]]) -> Header:
    """Return `header` with `data_lines_above`, set from `lines`, the fields of the first lines."""
    lines_above = zip(range(1, header.line), lines, strict=False)
    numbers = (number for number, fields in lines_above if is_data_row(fields, len(header.names)))
    return replace(header, data_lines_above=tuple(numbers))


def is_data_row(fields: Sequence[str], column_count: int) -> bool:
    """Whether a line above the header has every column, most of them filled, and several numbers or dates."""
    filled_fields = [field.strip() for field in fields if field.strip()]
    numeric_count = sum(field[0].isdigit() for field in filled_fields)
    return len(fields) == column_count and len(filled_fields) > column_count / 2 and numeric_count >= 2
