"""Typed access to a batch's columns through a table mapping. A column name of None gives an all-null column."""

from collections.abc import Sequence
from functools import cached_property

import polars as pl

from bedwatch.ingest import times
from bedwatch.ingest.cells import AmbiguousValuesError, get_decimal_mark, to_categorical, to_number, to_text
from bedwatch.ingest.entries import SOURCE_COLUMNS, UNASSIGNED_PATIENT, StagedRows
from bedwatch.ingest.file_rows import SODIUM_OR_BLANK
from bedwatch.ingest.patterns import find_first_match, match_pattern
from bedwatch.study.mapping import MappedSource
from bedwatch.study.patterns import Condition
from bedwatch.study.tables import Care, Table, TimedTable


class MappedBatch:
    def __init__(self, rows: pl.DataFrame, table: Table, source: MappedSource) -> None:
        self.rows = rows
        self._table = table
        self._source = source
        self.decimal = get_decimal_mark(rows, source.decimal)
        self._times: dict[str | None, pl.DataFrame] = {}

    def get_text(self, *names: str | None) -> pl.Series:
        """Return each row's first non-null text among the columns `names`."""
        return self._coalesce_columns([to_text(self.rows[name]) for name in names if name], pl.String)

    def get_category(self, *names: str | None) -> pl.Series:
        """Like `get_text`, as Categorical."""
        return self._coalesce_columns([to_categorical(self.rows[name]) for name in names if name], pl.Categorical)

    def get_code(self, *names: str) -> pl.Series:
        """Like `get_category`, but `NA` counts as null if another column has a code; otherwise it means sodium."""
        if len(names) == 1:
            return self.get_category(*names)
        codes = [self.get_category(name) for name in names]
        return pl.select(
            pl.coalesce(*(pl.when(code != SODIUM_OR_BLANK).then(code) for code in codes), *codes)
        ).to_series()

    def _coalesce_columns(self, columns: list[pl.Series], data_type: type[pl.DataType]) -> pl.Series:
        columns = [column for column in columns if column.null_count() < len(column)] or columns[:1]
        if len(columns) > 1:
            return pl.select(pl.coalesce(columns)).to_series()
        return columns[0] if columns else pl.Series(dtype=data_type).clear(len(self.rows))

    @cached_property
    def hospital_id(self) -> pl.Series:
        ids = self.get_text(self._table.hospital)
        return ids.fill_null(self._source.hospital_id) if self._source.hospital_id else ids

    @cached_property
    def zone(self) -> pl.Series:
        """The zone that the source sets for each row, or null."""
        zone = times.get_source_zone(self._source, pl.col("hospital_id"))
        return self.hospital_id.to_frame("hospital_id").with_columns(zone=zone)["zone"]

    def get_label(self, *names: str) -> pl.Series:
        """Like `get_category`, but falls back to a key that its dictionary lacks, so an unknown unit is not null."""
        return self.get_category(*names, *(key for name in names if (key := f"_missing_{name}") in self.rows.columns))

    def parse_number(self, name: str | None) -> pl.Series:
        return to_number(self.rows[name] if name else self.get_text(), self.decimal)

    def parse_in_range(self, name: str | None, low: float, high: float, entries: StagedRows) -> pl.Series:
        """Parse column `name`. Values outside [low, high], such as kilograms for grams, are rejected and null."""
        text = self.get_text(name)
        # Gestation is often written as weeks+days.
        days = text.str.extract(r"^\d\d ?\+ ?([0-6])$").cast(pl.Float64).fill_null(0)
        numbers = to_number(text.str.replace(r"^(\d\d) ?\+ ?[0-6]$", "$1"), self.decimal) + days / 7
        stay_id = self.get_text(self._table.stay)
        rows = self.rows.select("file", "row", stay_id=stay_id, text=text, value=numbers, rows=0)
        is_plausible = pl.col("value").is_between(low, high).fill_null(False)
        valid = entries.reject_rows(
            rows, "implausible_static", pl.col("text").is_not_null() & ~is_plausible, pl.col("text")
        )
        if len(rows) >= 10 and len(valid) < len(rows) / 2:
            raise AmbiguousValuesError(f"most values of {name} are not between {low} and {high}; check its unit")
        return rows.select(pl.when(is_plausible).then("value")).to_series()

    def match_setting(self, care: Care) -> pl.Series:
        return find_first_match(self.join_text(care.column), dict(care.settings.items()))

    def join_text(self, names: Sequence[str]) -> pl.Series:
        """Join each row's non-null values of the columns `names` with commas, as Categorical; null without any."""
        if len(names) < 2:
            return self.get_category(*names)
        joined = pl.concat_str([self.get_text(name) for name in names], separator=", ", ignore_nulls=True)
        return pl.select(joined.replace("", None).cast(pl.Categorical)).to_series()

    def match_condition(self, condition: Condition, match_blanks: bool = False) -> pl.Series:
        """Whether any column matches its pattern. With `match_blanks`, null is matched as an empty string."""
        is_match = pl.repeat(False, len(self.rows), eager=True)
        for name, pattern in condition.items():
            is_match |= match_pattern(self.get_text(name).fill_null("") if match_blanks else self.rows[name], pattern)
        return is_match

    def parse_times(self, names: Sequence[str | None], end_of_day: bool = True) -> list[pl.DataFrame]:
        for name in set(names or [None]) - self._times.keys():
            values, offsets = self.rows[name] if name else self.get_text(), self._table.offsets
            self._times[name] = (
                times.parse_offsets(values, self.parse_number(name), offsets)
                if offsets
                else times.parse_times(values, self._source.date_order, self._source.numeric_dates)
            )
        return [self._move_to_end_of_day(name) if end_of_day else self._times[name] for name in names or [None]]

    def parse_latest_times(self, names: Sequence[str | None]) -> list[pl.DataFrame]:
        """Parse upper bounds, for availability and end times: `midnight_is_a_date` moves 00:00 to the day's end."""
        parsed = self.parse_times(names)
        if not self._table.midnight_is_a_date or self._table.offsets:
            return parsed
        localized = (times.localize_midnights(column, self.zone) for column in parsed)
        return [times.to_end_of_day(column, times.is_midnight(column)) for column in localized]

    def get_death_bounds(self, names: Sequence[str | None]) -> tuple[pl.Series, pl.Series]:
        """Return the earliest and latest time of a death. Registers write midnight where the hour is unknown."""
        earliest = latest = self.parse_times(names, end_of_day=False)
        if not self._table.offsets:
            earliest = [times.localize_midnights(column, self.zone) for column in earliest]
            latest = [times.to_end_of_day(column, times.is_midnight(column)) for column in earliest]
            latest = [times.extend_whole_hours(column, self.zone.is_null()) for column in latest]
        return times.combine_first(earliest), times.combine_first(latest)

    def parse_births(self, names: Sequence[str]) -> pl.DataFrame:
        """Return `birth` and `has_short_birth_year`. An unreadable date is null, and does not reject its row."""
        source = self._source
        if self._table.offsets or not names:
            return pl.DataFrame({"birth": self.get_first_time(names, end_of_day=False), "has_short_birth_year": False})
        parsed = [
            times.parse_times(self.rows[name], source.date_order, source.numeric_dates or "none") for name in names
        ]
        is_short = (
            pl.when(times.combine_first([column]).is_not_null()).then(column["short_year"]) for column in parsed
        )
        return pl.select(birth=times.combine_first(parsed), has_short_birth_year=pl.coalesce(*is_short, False))

    def get_available_time(self, names: Sequence[str], fallback: Sequence[str]) -> pl.Series:
        """Return when staff could see each row: the latest of `names` or, if it is empty, the first of `fallback`."""
        parsed = self.parse_latest_times(names or fallback)
        return times.get_latest(parsed) if names else times.combine_first(parsed)

    def get_first_time(self, names: Sequence[str | None], end_of_day: bool = True) -> pl.Series:
        return times.combine_first(self.parse_times(names, end_of_day))

    def _move_to_end_of_day(self, name: str | None) -> pl.DataFrame:
        flag = self._table.time_is_valid.get(name or "")
        is_invalid = self.match_condition({flag: "^(0|n|no|false)$"}) if flag else None
        return times.to_end_of_day(self._times[name], is_invalid)

    def build_rows(self, **columns: pl.Series | pl.Expr | bool | None) -> pl.DataFrame:
        """Return each row's source position and stay, `columns`, and `bad_time`: its first unparseable time."""
        bad_times = (
            pl.when(parsed["unreadable"]).then(self.get_text(name))
            for name, parsed in self._times.items()
            if parsed["unreadable"].any()
        )
        stay_id = self.get_text(self._table.stay)
        if isinstance(self._table, TimedTable) and self._table.patient:
            columns[UNASSIGNED_PATIENT] = pl.when(stay_id.is_null()).then(self.get_text(self._table.patient))
        return self.rows.select(*SOURCE_COLUMNS).with_columns(
            hospital_id=self.hospital_id if self.hospital_id.count() else pl.lit(None, pl.String),
            is_offset=bool(self._table.offsets),
            stay_id=stay_id,
            bad_time=pl.coalesce(pl.lit(None, pl.String), *bad_times),
            **columns,
        )


def require_id_and_times(rows: pl.DataFrame, time_columns: Sequence[str], entries: StagedRows) -> pl.DataFrame:
    """Reject rows with no stay or patient id, an unparseable time or a null in `time_columns`; return the others."""
    ids = pl.selectors.by_name("stay_id", UNASSIGNED_PATIENT, require_all=False)
    rows = entries.reject_rows(rows, "no_stay_id", pl.all_horizontal(ids.is_null()))
    rows = entries.reject_rows(rows, "unreadable_time", pl.col("bad_time").is_not_null(), pl.col("bad_time"))
    for name in time_columns:
        rows = entries.reject_rows(rows, f"no_{name}_time", pl.col(name).is_null())
    return rows
