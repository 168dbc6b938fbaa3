"""Conversion of raw columns, text or typed, to ids and numbers."""

import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.ingest.distinct import encode_distinct, encode_runs

DECIMAL_MARK = "_decimal_mark"
"""A constant column with the result of `infer_decimal_mark` for its batch."""
_AMBIGUOUS_MARK = "?"
_SAMPLE_ROWS = 2000
_SPACE = r"[\s']"
_SPACE_GROUPED = rf"^[-+]?[1-9]\d{{0,2}}({_SPACE}\d{{3}})+([.,]\d+)?$"
"""Matches a number with spaces or apostrophes as thousands separators, such as 1 250,5."""


class AmbiguousValuesError(BedwatchError):
    """A column has two possible interpretations. `prefix_errors` adds the file name to the message."""


def to_text(values: pl.Series) -> pl.Series:
    """Cast to String, keeping leading zeros (007). An id of 7.0, from pandas or a DECIMAL(38, 10), becomes 7."""
    if values.dtype.is_integer():
        runs, run_indices = encode_runs(values.to_frame())
        return runs.to_series().cast(pl.String).gather(run_indices)
    text = values.cast(pl.String)
    if text.null_count() == len(text):
        return text
    if values.dtype.is_decimal() or (text.str.ends_with(".0") | text.str.ends_with("000000")).any():
        return text.str.replace(r"^(-?\d+)\.0+$" if values.dtype.is_decimal() else r"^(-?\d+)\.(0|0{6,})$", "$1")
    return text


def to_categorical(values: pl.Series) -> pl.Series:
    """Like `to_text`, for a column with few distinct values, such as codes. Later operations then hash no text."""
    if values.dtype == pl.Categorical:
        return values
    distinct, indices = encode_distinct(values)
    return to_text(distinct).cast(pl.Categorical).gather(indices)


def get_decimal_mark(rows: pl.DataFrame, setting: str | None) -> str | None:
    """Return the `decimal` argument of `to_number` for a batch: the source's `setting`, or else the inferred mark."""
    return setting or (rows[DECIMAL_MARK][0] if len(rows) and DECIMAL_MARK in rows.columns else None)


def infer_decimal_mark(rows: pl.DataFrame, separator: str) -> str | None:
    """Infer a file's decimal mark from all numeric columns, so that `37,2` in one resolves `1.100` in another.

    Returns None where a point is the decimal mark unless a column shows otherwise.
    """
    samples = (column.head(_SAMPLE_ROWS) for column in rows.select(pl.col(pl.String)))
    columns = [column for column in samples if 2 * column.str.contains(r"^[-+]?[\d.,]+$").sum() > column.count()]
    text = pl.concat([pl.Series(dtype=pl.String), *columns]).drop_nulls()
    comma_count, point_count = _count_decimal_marks(text)
    if separator != "," and bool(comma_count) != bool(point_count):
        return "," if comma_count else "."
    return _AMBIGUOUS_MARK if comma_count or separator in ";\t" else None


def to_number(values: pl.Series, decimal: str | None) -> pl.Series:
    """Parse to Float64 with the decimal mark `decimal`; null if not a finite number. A bound such as <0.5 gives 0.5."""
    if values.dtype == pl.Categorical:
        values = values.cast(pl.String)
    if values.dtype == pl.Float32:
        values, decimal = values.cast(pl.String), "."  # a direct cast would turn 37.1 into 37.099998
    numbers = values.cast(pl.Float64, strict=False)
    if values.dtype == pl.String and (decimal in (",", _AMBIGUOUS_MARK) or numbers.null_count() > values.null_count()):
        text = values.str.replace(r"^[<>≤≥=]+\s*", "").str.replace("\N{MINUS SIGN}", "-", literal=True)
        text = text.str.strip_chars_end("% ")
        text = text.str.replace_all(_SPACE, "").zip_with(text.str.contains(_SPACE_GROUPED), text)
        numbers = _normalize_decimal_mark(text, decimal).cast(pl.Float64, strict=False)
    if numbers.is_finite().all():
        return numbers.alias(values.name)
    return pl.select(pl.when(numbers.is_finite()).then(numbers)).to_series().alias(values.name)


def _get_grouped_pattern(mark: str) -> str:
    return rf"^[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([^{mark}\d]\d+)?$"


def _normalize_decimal_mark(text: pl.Series, decimal: str | None) -> pl.Series:
    if decimal is None and not text.str.contains(",", literal=True).any():
        return text
    if decimal in (None, _AMBIGUOUS_MARK):
        decimal = _infer_column_mark(text, ".," if decimal else ",")
    thousands = "." if decimal == "," else ","
    ungrouped = text.str.replace_all(thousands, "", literal=True)
    is_grouped = text.str.contains(_get_grouped_pattern(thousands))
    normalized = pl.select(pl.when(is_grouped).then(ungrouped).otherwise(text)).to_series()
    return normalized.str.replace(",", ".", literal=True)


def _count_decimal_marks(text: pl.Series) -> tuple[int, int]:
    """Count the numbers whose last comma, and whose last point, cannot be a thousands mark."""
    comma_count, point_count = (
        int(text.str.contains(_get_decimal_pattern(mark, other)).sum()) for mark, other in (",.", ".,")
    )
    return comma_count, point_count


def _get_decimal_pattern(mark: str, other_mark: str) -> str:
    """Match a number with `mark` before other than three digits, or after digits that no thousands mark follows."""
    after_any_digits = rf"\d+[{mark}](\d{{1,2}}|\d{{4,}})"
    return rf"^[-+]?({after_any_digits}|(0|\d{{4,}}|\d{{1,3}}([{other_mark}]\d{{3}})+)[{mark}]\d+)$"


def _infer_column_mark(text: pl.Series, ambiguous_marks: str) -> str:
    """Return the more frequent decimal mark. Raise AmbiguousValuesError if a tie leaves a value ambiguous."""
    comma_count, point_count = _count_decimal_marks(text)
    if comma_count == point_count:
        for mark in ambiguous_marks:
            if text.str.contains(_get_grouped_pattern(mark)).any():
                raise AmbiguousValuesError(
                    f"in {text.name}, '{mark}' may mark decimals or thousands; set the source's `decimal`"
                )
    return "," if comma_count > point_count else "."
