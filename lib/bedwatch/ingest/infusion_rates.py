"""The rates of drug orders, as results of the variables <drug>_rate and <drug>_absolute_rate."""

import polars as pl

from bedwatch.ingest.entries import StagedRows
from bedwatch.study.variables import Variable, normalize_unit

_SUFFIXES = ("_rate", "_absolute_rate")
_SYNONYMS = {"adrenaline": "epinephrine", "noradrenaline": "norepinephrine"}
_CONVERSIONS = pl.Schema(
    dict.fromkeys(["name", "rate_unit", "variable"], pl.String) | dict.fromkeys(["factor", "low", "high"], pl.Float64)
)


def add_infusion_rates(orders: pl.DataFrame, variables: dict[str, Variable], entries: StagedRows) -> None:
    """Add the `rate` of `orders` to the measurements of `entries`, for the drugs that have a variable.

    The source row counts as an order. A rate in another unit, such as mL/h, or out of range is an `unusable_rate`.
    """
    variables_by_drug = {
        drug: names
        for drug in orders["name"].unique()
        if (names := [name for name in _list_rate_names(drug) if name in variables])
    }
    orders = orders.cast({"rate_unit": pl.String})
    rows = orders.filter(pl.col("name").is_in(list(variables_by_drug)), pl.col("rate").is_not_null())
    conversions = [
        (drug, unit, name, conversion[0], *variables[name].range)
        for drug, unit in rows.select("name", "rate_unit").drop_nulls().unique().rows()
        for name in variables_by_drug[drug]
        if (conversion := variables[name].get_conversions().get(normalize_unit(unit)))
    ]
    rows = rows.join(pl.DataFrame(conversions, _CONVERSIONS, orient="row"), on=["name", "rate_unit"], how="left")
    rows = rows.with_columns(value=(pl.col("rate") * pl.col("factor")).round(6))
    is_valid = pl.col("value").is_between(pl.col("low"), pl.col("high")).fill_null(False)
    entries.count_rows("unusable_rate", rows.filter(~is_valid, pl.col("rate") != 0).select("file", "rows"))
    entries.add_rows("measurements", rows.filter(is_valid).with_columns(rows=0))


def _list_rate_names(drug: str) -> list[str]:
    return [_SYNONYMS.get(drug, drug).replace(" ", "_") + suffix for suffix in _SUFFIXES]
