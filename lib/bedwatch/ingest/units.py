"""Conversion of values to their variable's canonical unit, and validation against its plausible range."""

import polars as pl

from bedwatch.ingest.distinct import encode_distinct
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.patterns import map_distinct
from bedwatch.study.variables import Variable, normalize_unit

_NO_UNIT_LABELS = {"", "null", "none", "(none)", "notmapped", "unk", "unknown", "n/a"}
_NO_UNIT_LABELS |= {"(nounits)", "nounits", "nounit", "unitless"}
_CONVERSION_SCHEMA = {"factor": pl.Float64, "offset": pl.Float64, "low": pl.Float64, "high": pl.Float64}


def clear_absent_units(units: pl.Series) -> pl.Series:
    """Replace labels that mean no unit, such as `UNK`, with null."""
    return map_distinct(units, lambda unit: None if normalize_unit(unit) in _NO_UNIT_LABELS else unit)


def convert_units(rows: pl.DataFrame, variables: dict[str, Variable], entries: StagedRows) -> pl.DataFrame:
    """Convert `value` from `unit` to the unit of `variable`, and return the valid rows. `text` is the raw value."""
    (names, name_indices), (units, unit_indices) = encode_distinct(rows["variable"]), encode_distinct(rows["unit"])
    pairs, pair_indices = encode_distinct(name_indices.cast(pl.Int64) * len(units) + unit_indices)
    conversions = pl.DataFrame(
        [_get_conversion(units[pair % len(units)] or "", variables[names[pair // len(units)]]) for pair in pairs],
        {**_CONVERSION_SCHEMA, "inferable": pl.Boolean},
        orient="row",
    )
    result = conversions[pair_indices]
    result = result.with_columns(rows["value"]).with_columns(converted=_convert_within_range())

    infer_indices = (result["converted"].is_null() & result["inferable"]).arg_true()
    inferred = _infer_conversion(rows.select("file", "rows", "variable", "value")[infer_indices], variables)
    entries.count_rows("unit_inferred", inferred.filter(pl.col("converted").is_not_null() & pl.col("several_units")))
    converted = result["converted"].clone().scatter(infer_indices, inferred["converted"])
    if rows["text"].dtype == pl.String and len(implausible := converted.is_null().arg_true()):
        converted.scatter(implausible, _clip_bounds(result[implausible].with_columns(rows["text"][implausible])))
    rows = rows.with_columns(
        value=converted,
        known_unit=result["inferable"].is_not_null(),
        is_ambiguous=pl.repeat(False, len(rows), eager=True).scatter(infer_indices, inferred["readings"] > 1),
    )
    raw_value = pl.concat_str(pl.col("text", "unit").cast(pl.String), separator=" ", ignore_nulls=True)
    rows = entries.reject_rows(rows, "unknown_unit", ~pl.col("known_unit"), pl.col("unit"))
    rows = entries.reject_rows(rows, "no_unit", pl.col("is_ambiguous"), raw_value)
    return entries.reject_rows(rows, "out_of_range", pl.col("value").is_null(), raw_value)


def _get_conversion(unit: str, variable: Variable) -> tuple[object, ...]:
    """Return (factor, offset, low, high, whether the unit may be inferred); the last is None for an unknown `unit`."""
    if normalize_unit(unit) in _NO_UNIT_LABELS:
        conversions = set(variable.get_conversions().values())
        return *(conversions.pop() if len(conversions) == 1 else (None, None)), *variable.range, True
    if conversion := variable.get_conversions().get(normalize_unit(unit)):
        return *conversion, *variable.range, variable.self_evident
    return None, None, *variable.range, None


def _convert_within_range() -> pl.Expr:
    # Rounding makes 98.6 °F and 37 °C the same result.
    converted = (pl.col("value") * pl.col("factor") + pl.col("offset")).round(6)
    return pl.when(converted.is_between(pl.col("low"), pl.col("high"))).then(converted)


def _clip_bounds(rows: pl.DataFrame) -> pl.Series:
    """A result such as `<0.01` or `>12.5` beyond the plausible range is censored at the range's limit.

    A bound that lies more than the range's width beyond it is more likely in another unit, and gives null.
    """
    bound, low, high = pl.col("value") * pl.col("factor") + pl.col("offset"), pl.col("low"), pl.col("high")
    is_below = pl.col("text").str.contains("^[<≤]") & bound.is_between(2 * low - high, low)
    is_above = pl.col("text").str.contains("^[>≥]") & bound.is_between(high, 2 * high - low)
    return rows.select(pl.when(is_below).then(low).when(is_above).then(high)).to_series()


def _infer_conversion(rows: pl.DataFrame, variables: dict[str, Variable]) -> pl.DataFrame:
    candidates = pl.DataFrame(
        [
            (name, *conversion, *variables[name].range)
            for name in rows["variable"].unique()
            for conversion in set(variables[name].get_conversions().values())
        ],
        {"variable": rows["variable"].dtype, **_CONVERSION_SCHEMA},
        orient="row",
    )
    conversions = (
        rows.select("variable", "value")
        .unique()
        .join(candidates, on="variable")
        .with_columns(reading=_convert_within_range())
        .group_by("variable", "value")
        .agg(pl.col("reading").max(), readings=pl.col("reading").drop_nulls().n_unique(), several_units=pl.len() > 1)
    )
    rows = rows.join(conversions, on=["variable", "value"], maintain_order="left")
    return rows.with_columns(converted=pl.when(pl.col("readings") == 1).then(pl.col("reading")))
