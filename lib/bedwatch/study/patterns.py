"""Validated value types for source mappings."""

import codecs
import re
from functools import lru_cache
from typing import Annotated
from zoneinfo import available_timezones

from pydantic import AfterValidator, BeforeValidator, Field


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Convert `name` to snake case: `Encounter ID`, `encounter-id` and `ENCOUNTER_ID` all become `encounter_id`."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


def _validate_zone(zone: str) -> str:
    if zone != "UTC" and zone not in available_timezones():
        raise ValueError(f"unknown time zone '{zone}'; use a name such as America/New_York")
    return zone


def _validate_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"unknown encoding '{encoding}'; use a name such as cp1252") from None
    return codecs.lookup(encoding).name


def _validate_json_path(path: str) -> str:
    import polars as pl  # most studies have no paths, and load without it

    if not path.startswith(("$", "@")):
        raise ValueError(f"the path '{path}' must start with $ for the record, or @ for an element of `for_each`")
    if "||" in path:  # Polars accepts it, and then can match nothing
        raise ValueError(f"the path '{path}' has ||, which is not supported; give a list with a path for each case")
    try:
        pl.Series(["{}"]).str.json_path_match(f"${path[1:]}")
    except pl.exceptions.PolarsError:
        raise ValueError(f"'{path}' is not a JSONPath expression, such as $.code.coding[0].code") from None
    return path


def _validate_array_path(path: str) -> str:
    if not re.fullmatch(r"\$((\.\w+|\[(\d+|\*)\])*\[\*\])?", path):
        raise ValueError(f"'{path}' is neither $ nor the path of an array's elements, such as $.component[*]")
    return path


def _to_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


Encoding = Annotated[str, AfterValidator(_validate_encoding)]
Column = Annotated[str, AfterValidator(normalize_name)]
Columns = Annotated[list[Column], BeforeValidator(_to_list)]
JsonPaths = Annotated[
    list[Annotated[str, AfterValidator(_validate_json_path)]], BeforeValidator(_to_list), Field(min_length=1)
]
"""The paths whose first matches, joined by spaces, are a column of an NDJSON table."""
ArrayPaths = Annotated[list[Annotated[str, AfterValidator(_validate_array_path)]], BeforeValidator(_to_list)]
Pattern = Annotated[str, AfterValidator(_validate_pattern)]
Zone = Annotated[str, AfterValidator(_validate_zone)]
Condition = dict[Column, Pattern]
"""True for a row if any of the columns matches its pattern."""
