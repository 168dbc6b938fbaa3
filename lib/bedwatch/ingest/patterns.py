"""Regular expression matching on columns, evaluated in Python once per distinct value."""

import re
from collections.abc import Callable

import polars as pl

from bedwatch.ingest.cells import to_text
from bedwatch.ingest.distinct import encode_distinct
from bedwatch.study.patterns import normalize_name
from bedwatch.study.variables import Variable

OTHER_SPECIMEN = r"urin|\bcsf\b|spinal|stool|pleural|ascit|sputum"
_BLOOD = (
    rf"^(?!.*({OTHER_SPECIMEN})).*(?<![a-z])((whole)?blood|bld[acv]?|plas(ma)?|ser(um)?|s/p|ppp|wb|[acv]bg"
    r"|art(erial)?|ven(ous)?|cap(illary)?|(finger|heel) ?(stick|prick))(?![a-z])"
)
_SPECIMEN_SUFFIX = "(_(level|count|total|serum|plasma|blood|whole_blood))*"


def map_distinct(text: pl.Series, function: Callable[[str], str | None]) -> pl.Series:
    """Apply `function` to the non-null values of `text`. The result is Categorical if `text` is, and else String."""
    distinct, indices = encode_distinct(text)
    results = pl.Series(text.name, [None if value is None else function(value) for value in distinct], pl.String)
    return (results.cast(pl.Categorical) if text.dtype == pl.Categorical else results).gather(indices)


def find_first_match(text: pl.Series, patterns: dict[str, str]) -> pl.Series:
    """Return the key of the first of `patterns` that matches each value, ignoring case and repeated whitespace."""
    compiled = {name: re.compile(pattern, re.IGNORECASE) for name, pattern in patterns.items()}
    return map_distinct(
        text, lambda raw: next((name for name, regex in compiled.items() if regex.search(" ".join(raw.split()))), None)
    )


def match_pattern(values: pl.Series, pattern: str) -> pl.Series:
    distinct, indices = encode_distinct(values)
    return find_first_match(to_text(distinct), {"met": pattern}).is_not_null().gather(indices)


def is_blood(specimens: pl.Series) -> pl.Series:
    """Whether each specimen's name is one of blood, plasma or serum."""
    return match_pattern(specimens, _BLOOD)


def extract_groups(values: pl.Series, pattern: str) -> list[pl.Series]:
    """Return a column for each named group of `pattern`."""
    compiled, text = re.compile(pattern, re.IGNORECASE), to_text(values)

    def extract_group(group: str) -> pl.Series:
        return map_distinct(text, lambda value: (match[group] or None) if (match := compiled.search(value)) else None)

    return [extract_group(group).alias(normalize_name(group)) for group in compiled.groupindex]


def with_parts(rows: pl.DataFrame, parts: dict[str, str]) -> pl.DataFrame:
    """Add to `rows` the named groups of each column's pattern in `parts`."""
    for name, pattern in parts.items():
        rows = rows.with_columns(extract_groups(rows[name], pattern))
    return rows


def find_standard_variable(code: str, variables: dict[str, Variable]) -> str | None:
    """Return the variable whose LOINC code or common name is `code`. Other specimens ("glucose, urine") give None."""
    normalized = normalize_name(code)
    for name, variable in variables.items():
        if code.removeprefix("LOINC/") in variable.loinc or code == name:
            return name
    for name, variable in variables.items():
        if re.fullmatch(f"({variable.names or name}){_SPECIMEN_SUFFIX * variable.laboratory}", normalized):
            return name
    return None
