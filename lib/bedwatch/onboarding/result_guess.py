"""Infers the mapping of a long or wide table of results. Columns are selected by name, and validated by value."""

import re
from dataclasses import replace

import polars as pl

from bedwatch.ingest.cells import to_number
from bedwatch.ingest.patterns import OTHER_SPECIMEN, find_standard_variable, is_blood, match_pattern
from bedwatch.onboarding.guesses import OFFSET_RE, InferredMapping, drop_stay_times, format_list, make_mapping, to_regex
from bedwatch.onboarding.profiles import Profile
from bedwatch.study.loading import PLACEHOLDER
from bedwatch.study.tables import BLOOD_GAS_DELAY_MINUTES, LABORATORY_DELAY_MINUTES
from bedwatch.study.variables import Variable, normalize_unit

_PRESSURE_PAIR = "systolic_pressure/diastolic_pressure"
_OBSERVED = "collect|drawn|sampl|receiv|order|perform|event|obs|taken"
_REPORTED = "result|verif|report|charted|enter|entry|store|releas|availab|revis|filed|complet|valid"
_SPECIMEN_TYPE = "^(specimen|fluid|matrix|material)$|^(specimen|sample)_?(type|source|kind|code)$"
_NOT_A_VALUE = f"(id|key)$|{OFFSET_RE}|unit|uom|flag|name|label|type|ref|range|low|high|prev|normal"


class ResultMapper:
    def __init__(self, variables: dict[str, Variable]) -> None:
        self._variables = variables

    def map_long_table(self, table: Profile, stay: str, code: str) -> InferredMapping:
        """Map a table whose column `code` names each row's variable."""
        mapping, specimen = _map_times(table, stay), _find_specimen_column(table, code)
        rows = table.rows
        if specimen:
            rows = rows.filter(is_blood(rows[specimen]) | pl.col(specimen).is_null())
        exclusions = {name: OTHER_SPECIMEN for name in _find_panel_columns(table) if name not in (code, specimen)}
        for name, pattern in exclusions.items():
            rows = rows.filter(~match_pattern(rows[name], pattern))
        names = {text: self._match_variable(text) for text in replace(table, rows=rows).count_values(code)}
        unmapped_codes = [text for text, name in names.items() if not name]
        rows = rows.with_columns(_variable=pl.col(code).replace_strict(names, default=None, return_dtype=pl.String))
        rows = rows.drop_nulls("_variable")
        values, unit = _find_value_columns(table, rows, code), self._find_unit_column(table, rows, code)

        codes: dict[str, list[str]] = {}
        rejected_codes = []
        groups = rows.partition_by(code, "_variable", as_dict=True)
        for (text, name), code_rows in sorted(groups.items(), key=lambda item: -len(item[1])):
            variable = self._variables.get(name)
            # A laboratory's temperature or saturation is a property of the sample, not a vital sign.
            is_sample_property = bool(variable and specimen and not variable.laboratory and code_rows[specimen].count())
            raw_values = code_rows.select(pl.coalesce(values)).to_series() if values else None
            if is_sample_property or (variable and raw_values is not None and not _is_plausible(raw_values, variable)):
                rejected_codes.append(text)
            else:
                codes.setdefault(name, []).append(text)

        mapping.set_key("code", code)
        mapping.require_key("value", values, "the column of results")
        mapping.set_key("unit", unit)
        if specimen:
            mapping.set_key("specimen", specimen, "laboratory results count only from blood, plasma or serum")
        elif type_column := table.find_column(_SPECIMEN_TYPE, types=("text",)):
            question = f"a pattern for blood, plasma and serum among: {format_list(table.count_values(type_column))}"
            mapping.set_key("only", mapping.keys.get("only", {}) | {type_column: PLACEHOLDER}, question)
        exclusions |= {code: to_regex(rejected_codes)} if rejected_codes else {}
        mapping.set_key("unless", exclusions, "their values or specimens do not fit their names" * bool(exclusions))
        not_mapped = f"not mapped: {format_list(unmapped_codes)}" * bool(unmapped_codes)
        mapping.set_key("codes", {name: to_regex(texts) for name, texts in codes.items()}, not_mapped)
        mapping.set_key("standard_codes", True, "for names that the first rows lack")
        mapping.variables = [variable for name in codes for variable in name.split("/")]
        default_units = {
            name: self._get_default_unit(name)
            for name in codes
            if not unit or rows.filter(_variable=name)[unit].is_null().mean() > 0.5  # type: ignore[operator]
        }
        undecided = [name for name, default in default_units.items() if default == PLACEHOLDER]
        comment = f"the rows give none: {self._list_unit_choices(undecided)}" * bool(undecided)
        mapping.set_key("default_units", {name: default for name, default in default_units.items() if default}, comment)
        return mapping

    def map_wide_table(self, table: Profile, stay: str) -> InferredMapping | None:
        """Map a table with a column for each variable; None if it has no such column."""
        candidates = {column: self._parse_column_name(column) for column in table.find_columns("", "number", "text")}
        columns = {
            column: parsed
            for column, parsed in candidates.items()
            if parsed and (parsed[0] == _PRESSURE_PAIR or _is_plausible(table.rows[column], self._variables[parsed[0]]))
        }
        if not columns:
            return None
        mapping = _map_times(table, stay)
        units = {column: unit or self._get_default_unit(name) for column, (name, unit) in columns.items()}
        undecided = [name for column, (name, _) in columns.items() if units[column] == PLACEHOLDER]
        targets = {column: [name, units[column]] if units[column] else name for column, (name, _) in columns.items()}
        comment = f"the names give no unit: {self._list_unit_choices(undecided)}" * bool(undecided)
        mapping.set_key("columns", targets, comment)
        mapping.variables = [variable for name, _ in columns.values() for variable in name.split("/")]
        return mapping

    def _match_variable(self, code: str) -> str | None:
        is_pair = re.fullmatch("(?i)(ni)?bp|blood[ _]pressure", code)
        return _PRESSURE_PAIR if is_pair else find_standard_variable(code, self._variables)

    def _parse_column_name(self, column: str) -> tuple[str, str | None] | None:
        """Return the variable that `column` names, and its unit suffix if any, as in `glucose_mmol_l`."""
        if self._match_variable(column) == _PRESSURE_PAIR:
            return _PRESSURE_PAIR, None
        words = column.split("_")
        for count in range(1, len(words) + 1):
            if name := find_standard_variable("_".join(words[:count]), self._variables):
                variable, suffix = self._variables[name], "".join(words[count:])
                units = (variable.unit, *variable.units) if suffix else ()
                unit = next(
                    (unit for unit in units if re.sub(r"\W", "", normalize_unit(unit)) == normalize_unit(suffix)), None
                )
                if unit or not suffix:
                    return name, unit
        return None

    def _find_unit_column(self, table: Profile, rows: pl.DataFrame, code: str) -> str | None:
        """Return the column whose values are most often a valid unit for the row's variable."""

        def count_units(column: str) -> int:
            pairs = rows.drop_nulls(column).group_by("_variable", column).len()
            return sum(
                row_count
                for name, text, row_count in pairs.rows()
                if normalize_unit(text) in self._variables[name.partition("/")[0]].get_conversions()
            )

        counts = {column: count_units(column) for column in table.find_columns("", "text") if column != code}
        confirmed = [column for column, count in counts.items() if count > 0.6 * rows[column].count()]
        confirmed = [column for column in confirmed if not re.search("sex|gender", column)]  # F is also Fahrenheit
        fallback = table.find_column("uom|(^|_)units?$", types=("text",))
        return max(confirmed, key=counts.__getitem__, default=None) or fallback

    def _get_default_unit(self, name: str) -> str | None:
        """Return the unit of variable `name`: UNDECIDED if ambiguous, None if ingest can infer it from the values."""
        variable = self._variables.get(name)
        if not variable or variable.self_evident or len(set(variable.get_conversions().values())) == 1:
            return None
        is_ambiguous = any(abs(factor - 1) > 0.05 for factor, _ in variable.get_conversions().values())
        return PLACEHOLDER if is_ambiguous else variable.unit

    def _list_unit_choices(self, names: list[str]) -> str:
        def list_units(variable: Variable) -> list[str]:
            spellings = reversed([(variable.unit, 1.0), *variable.units.items()])
            return list({conversion: unit for unit, conversion in spellings}.values())[::-1]

        return "; ".join(f"{name} in {' or '.join(list_units(self._variables[name]))}" for name in dict.fromkeys(names))


def _map_times(table: Profile, stay: str) -> InferredMapping:
    mapping, times = make_mapping(table, "measurements", stay)
    times = drop_stay_times(times)
    reported = [name for name in times if re.search(_REPORTED, name) and not re.search("order|request", name)]
    observed = sorted((name for name in times if name not in reported), key=lambda name: "order" in name)
    if len(observed) > 1 and not all(re.search(_OBSERVED, name) for name in observed):
        mapping.require_key("observed", None, f"which of these says when it was measured: {format_list(observed)}")
    elif observed or reported:
        mapping.set_key("observed", observed or reported[:1], "the first of these that is filled" * (len(observed) > 1))
    else:
        mapping.require_key("observed", None, "the column that says when it was measured")
    if observed and reported and not any(table.is_ordered(observed[0], name) for name in reported):
        question = f"when results were reported, or []: {format_list(reported)} precede {observed[0]}"
        mapping.require_key("available", None, question)
    else:
        delay = (
            f"no column says when results were reported, so blood gases count {BLOOD_GAS_DELAY_MINUTES:g} minutes "
            f"after `observed`, and other laboratory results {LABORATORY_DELAY_MINUTES:g}"
        )
        mapping.set_key("available", reported, "" if reported else delay)
    return mapping


def _find_specimen_column(table: Profile, code: str) -> str | None:
    """Return a column whose values name blood or other specimens. It needs a specimen-like name, or both types."""
    for column in (column for column in table.find_columns("", "text") if column != code):
        texts = pl.Series(list(table.count_values(column)), dtype=pl.String)
        has_name = re.search("specimen|fluid|sample|matrix|material", column)
        is_specimen = is_blood(texts) | match_pattern(texts, f"{OTHER_SPECIMEN}|fluid")
        has_both = is_blood(texts).any() and not is_blood(texts).all() and is_specimen.mean() > 0.8  # type: ignore[operator]
        if len(texts) < 200 and is_specimen.any() and (has_name or has_both):
            return column
    return None


def _find_panel_columns(table: Profile) -> list[str]:
    """Return the columns that group tests, and have a group for a specimen other than blood."""
    names = table.find_columns("panel|order|batter|categor|group|proc|section|class", "text")
    return [name for name in names if match_pattern(table.rows[name], OTHER_SPECIMEN).any()]


def _find_value_columns(table: Profile, rows: pl.DataFrame, code: str) -> list[str]:
    """Return the column of results with the most numbers, and any text counterpart that holds bounds such as `<0.5`."""
    candidates = [name for name in table.find_columns("value|result|reading|^val$", "number", "text") if name != code]
    candidates = [name for name in candidates if not re.search(_NOT_A_VALUE, name)]
    candidates.sort(
        key=lambda name: (-rows[name].str.replace(",", ".").cast(pl.Float64, strict=False).count(), "num" not in name)
    )
    counterparts = [name for name in candidates[1:] if "text" in name or name in candidates[0] or candidates[0] in name]
    return candidates[:1] + counterparts[:1]


def _is_plausible(raw_values: pl.Series, variable: Variable) -> bool:
    """Whether, in some unit of the variable, at least half of the numbers other than 0 lie within its range."""
    text = raw_values.drop_nulls().str.replace("/.*", "")
    numbers = [values.filter(values != 0) for values in (to_number(text, mark) for mark in ".,")]
    return any(
        (values * factor + offset).is_between(*variable.range).sum() >= len(values) / 2
        for values in numbers
        for factor, offset in set(variable.get_conversions().values())
        if len(values) or not any(map(len, numbers))
    )
