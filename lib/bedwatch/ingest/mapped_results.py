"""Mapping of a batch of a measurement table, in long or wide format."""

import re
from collections.abc import Sequence

import polars as pl

from bedwatch.ingest import times
from bedwatch.ingest.cells import to_number
from bedwatch.ingest.columns import MappedBatch, require_id_and_times
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.patterns import find_first_match, find_standard_variable, is_blood, map_distinct
from bedwatch.ingest.units import clear_absent_units, convert_units
from bedwatch.study.tables import MeasurementTable
from bedwatch.study.variables import Variable

_FLAG = r"(?i)(\d)\s*[(\[]?(hh?|ll?|a|high|low|abnormal|crit(ical)?( high| low)?|[*!↑↓]+)[)\]]?\s*[*!]*$"


class ResultMapper:
    def __init__(self, table: MeasurementTable, variables: dict[str, Variable], decimal: str | None) -> None:
        self._table, self._variables, self._decimal = table, variables, decimal

    def build_rows(self, batch: MappedBatch) -> pl.DataFrame:
        """Return each row's stay, times and care setting."""
        table = self._table
        available = batch.get_available_time(table.available, table.observed)
        is_reported = batch.match_condition(table.timed_when_reported)
        if table.available and table.available_is_optional:
            is_reported |= available.is_not_null()
            available = available.fill_null(batch.get_available_time((), table.observed))
        return batch.build_rows(
            observed=batch.get_first_time(table.observed),
            available=available,
            name=batch.match_setting(table.care) if table.care else None,
            is_negated=batch.match_condition(table.negated),
            is_reported=is_reported,
            specimen=batch.get_category(table.specimen) if table.specimen else None,
        )

    def map_long(self, batch: MappedBatch, rows: pl.DataFrame, is_event: pl.Series, entries: StagedRows) -> None:
        table, code = self._table, batch.get_code(*self._table.code)
        patterns = {name: re.sub(r"\$$", lambda _: f"{table.code_suffix}$", text) for name, text in table.codes.items()}
        variable = find_first_match(code, patterns)
        if table.standard_codes:
            variable = variable.fill_null(map_distinct(code, lambda raw: find_standard_variable(raw, self._variables)))
        rows = rows.with_columns(
            code=batch.get_label(*table.code), variable=variable, unit=batch.get_label(*table.unit)
        )
        rows = rows.drop("name").with_columns(batch.rows[name].alias(f"_{name}") for name in table.value)
        is_unmapped = variable.is_null() & ~is_event
        entries.exclude_rows(rows[is_unmapped.arg_true()], pl.lit(True), pl.col("code"))
        rows = rows.drop("code").filter(~is_unmapped & ~is_event)
        for name in table.value[:-1]:
            self._add_measurements(rows.drop_nulls(f"_{name}"), name, entries)
            rows = rows.filter(pl.col(f"_{name}").is_null())
        self._add_measurements(rows, table.value[-1], entries)

    def map_wide(self, batch: MappedBatch, rows: pl.DataFrame, entries: StagedRows) -> None:
        """Map a table with a column per variable. Each non-null value counts as one source row."""
        values = batch.rows.select(list(self._table.columns))
        is_filled = values.with_columns(pl.col(pl.Float32, pl.Float64).fill_nan(None)).select(pl.all().is_not_null())
        counts = is_filled.sum_horizontal().cast(pl.Int64)
        entries.count_rows("read", rows.select("file", rows=(counts - 1).clip(0)))
        entries.exclude_rows(rows, pl.lit(counts == 0), pl.lit(None, pl.String), "empty_row")
        for name, (variable, unit) in self._table.columns.items():
            if is_filled[name].any():
                subset = rows.with_columns(values[name].alias(f"_{name}")).filter(is_filled[name])
                subset = subset.with_columns(
                    variable=pl.lit(variable, pl.Categorical), unit=pl.lit(unit, pl.Categorical)
                )
                self._add_measurements(subset, name, entries)

    def _add_measurements(self, rows: pl.DataFrame, column: str, entries: StagedRows) -> None:
        table = self._table
        variable_names = [*table.codes, *(variable for variable, _ in table.columns.values())]
        laboratory_variables = [name for name, variable in self._variables.items() if variable.laboratory]
        is_laboratory = pl.col("variable").is_in(laboratory_variables)
        if table.specimen:
            is_other = is_laboratory & pl.col("specimen").is_not_null() & ~is_blood(rows["specimen"])
            rows = entries.exclude_rows(rows, is_other, pl.format("{} in {}", "variable", "specimen"))
        rows = rows.rename({f"_{column}": "text"})
        if rows["text"].dtype == pl.Categorical:
            rows = rows.cast({"text": pl.String})
        rows = require_id_and_times(rows, ["observed", "available"], entries).drop("bad_time", "specimen")
        rows = entries.reject_rows(rows, "no_value", pl.col("text").is_null())
        rows = _split_pairs(rows, [name for name in dict.fromkeys(variable_names) if "/" in name], entries)
        rows = rows.with_columns(value=self._parse_values(rows, column))
        if table.negated:
            rows = rows.with_columns(value=pl.when("is_negated").then(0 - pl.col("value")).otherwise("value"))
        for alternatives in (name for name in variable_names if "|" in name):
            first, second = alternatives.split("|")
            in_first, in_second = (pl.col("value").is_between(*self._variables[name].range) for name in (first, second))
            selected = pl.when(in_second & ~in_first).then(pl.lit(second)).otherwise(pl.lit(first)).cast(pl.Categorical)
            rows = rows.with_columns(variable=pl.when(variable=alternatives).then(selected).otherwise("variable"))
        rows = entries.reject_rows(rows, "not_a_number", pl.col("value").is_null(), pl.col("text"))

        rows = convert_units(rows.with_columns(unit=self._get_units(rows)), self._variables, entries)
        blood_gas_minutes, laboratory_minutes = table.get_delay_minutes()
        is_delayed = is_laboratory & ~pl.col("is_reported")
        if not table.requires_available:
            entries.count_rows("assumed_delay", rows.select("file", "rows", is_delayed=is_delayed).filter("is_delayed"))
        if (blood_gas_minutes or laboratory_minutes) and rows.select(is_delayed.any()).item():
            blood_gases = [name for name, variable in self._variables.items() if variable.blood_gas]
            is_gas = pl.col("variable").is_in(blood_gases)
            minutes = pl.when(is_gas).then(blood_gas_minutes).otherwise(laboratory_minutes)
            rows = rows.with_columns(times.add_seconds("available", is_delayed * minutes * 60))
        entries.add_rows("measurements", rows)

    def _get_units(self, rows: pl.DataFrame) -> pl.Expr:
        """Return each row's unit: % after its value, or else that in `unit`, `hospital_units` or `default_units`."""
        table, unit = self._table, pl.col("unit")
        if table.default_units or table.hospital_units:
            by_hospital = (
                pl.when(hospital_id=name).then(map_distinct(rows["variable"], units.get))
                for name, units in table.hospital_units.items()
            )
            default_unit = map_distinct(rows["variable"], table.default_units.get)
            unit = pl.coalesce(clear_absent_units(rows["unit"]), *by_hospital, default_unit)
        if rows["text"].dtype == pl.String:
            unit = pl.when(pl.col("text").str.ends_with("%")).then(pl.lit("%", pl.Categorical)).otherwise(unit)
        return unit

    def _parse_values(self, rows: pl.DataFrame, column: str) -> pl.Series:
        """Parse `text`, which may end in an abnormality flag. `L` is not a flag if the unit can be litres.

        Other text takes the value of its variable's first matching category.
        """
        values = to_number(rows["text"].alias(column), self._decimal)
        if rows["text"].dtype != pl.String or not values.has_nulls():
            return values
        in_litres = [name for name, variable in self._variables.items() if "l" in variable.get_conversions()]
        unflagged = (
            pl.when(pl.col("variable").is_in(in_litres)).then("text").otherwise(pl.col("text").str.replace(_FLAG, "$1"))
        )
        values = to_number(rows.select(unflagged).to_series().alias(column), self._decimal)
        for name in rows["variable"].filter(values.is_null()).unique():
            if (variable := self._variables.get(name)) and variable.categories:
                indices = ((rows["variable"] == name) & values.is_null()).arg_true()
                patterns = {str(value): pattern for value, pattern in variable.categories.items()}
                values.scatter(indices, find_first_match(rows["text"][indices], patterns).cast(pl.Float64))
        return values


def _split_pairs(rows: pl.DataFrame, pairs: Sequence[str], entries: StagedRows) -> pl.DataFrame:
    """Split a value such as 120/80 into two rows, if its variable is one of `pairs` or the first of a pair."""
    for pair in pairs:
        first, second = pair.split("/")
        if rows["text"].dtype == pl.String:
            is_pair = pl.col("variable").is_in([pair, first]) & pl.col("text").str.contains(r"^[^/]+/[^/]+$")
            pair_rows, parts = rows.filter(is_pair), pl.col("text").str.split("/").list
            halves = [
                pair_rows.with_columns(variable=pl.lit(first, pl.Categorical), text=parts.first().str.strip_chars()),
                pair_rows.with_columns(
                    variable=pl.lit(second, pl.Categorical), text=parts.last().str.strip_chars(), rows=0
                ),
            ]
            rows = pl.concat([rows.filter(~is_pair), *halves]) if len(pair_rows) else rows
        rows = entries.reject_rows(rows, "not_a_pair", pl.col("variable") == pair, pl.col("text"))
    return rows
