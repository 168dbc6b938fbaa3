"""Parses timestamps from raw values, and converts hospitals' local times to UTC.

A time with an offset is already an instant; one without needs its hospital's zone, which is stored with the stay. So a
time is a struct of `utc` and `local`, one of them non-null, until its row is joined to its stay.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime

import polars as pl

from bedwatch.ingest.cells import AmbiguousValuesError, to_text
from bedwatch.ingest.distinct import map_runs
from bedwatch.study.mapping import BaseSource

NO_ZONE_NAIVE, NO_ZONE_OFFSET = "naive", "offset"
"""The `zone` of a stay whose source sets none, by whether its start carries an offset. Both convert as UTC."""
INSTANT = pl.Datetime("ms")
TIME_FIELDS = ("utc", "local")
TIME = pl.Struct(dict.fromkeys(TIME_FIELDS, INSTANT))

# Databases write the year 1000, 1900 or 9999 for "no time". De-identified dates reach the 3500s.
_VALID_RANGE = (datetime(1901, 1, 1), datetime(3600, 1, 1))
_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400}
_MAX_OFFSET_MS = 1e13
_EPOCHS = {
    "excel": datetime(1899, 12, 30),
    "excel_1904": datetime(1904, 1, 1),
    "sas": datetime(1960, 1, 1),
    "unix": datetime(1970, 1, 1),
}
_NUMERIC_DATE = r"^(\d{5}|\d{10}|\d{13})([.,]\d+)?$"
"""Days, seconds or milliseconds since one of those epochs. Eight, twelve and fourteen digits are packed dates."""
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?P<between>[ T])\d\d:\d\d(?P<seconds>:[\d.]+)?(?P<offset>Z|[-+][\d:]+)?")
_TIME_PATTERN = (
    r"^(?:(?<packed>\d{8})|"
    r"(?<first>\d{4}|\d\d?|[a-z]{3,9})[-/. ]+(?<second>\d\d?|[a-z]{3,9})[-/., ]+(?<third>\d{4}|\d\d?))"
    r"(?:[t ,:]*(?<hour>\d\d?)[:.]?(?<minute>\d\d)(?:[:.]?(?<seconds>\d\d(?:[.,]\d+)?))?\s*(?<half>[ap]m)?"
    r"\s*(?:(?<zulu>z|utc|gmt)?(?:(?<sign>[-+])(?<offset_hours>\d\d):?(?<offset_minutes>\d\d)?)?))?$"
)


def parse_times(raw_values: pl.Series, date_order: str | None, numeric_dates: str | None = None) -> pl.DataFrame:
    """Return the columns `utc`, `local`, `date_only`, `short_year` (the year had two digits) and `unreadable`.

    Raises AmbiguousValuesError if `raw_values` cannot be parsed without the source's `date_order` or `numeric_dates`.
    """
    if isinstance(raw_values.dtype, pl.Datetime) and raw_values.dtype.time_zone:
        times = _build_columns(raw_values.dt.convert_time_zone("UTC").dt.replace_time_zone(None), "utc")
    elif raw_values.dtype.is_temporal():
        times = _build_columns(raw_values, "local", date_only=raw_values.dtype == pl.Date)
    else:
        times = map_runs(raw_values, lambda values: _parse_written_times(values, date_order, numeric_dates))
    return times.with_columns(
        pl.when(is_valid).then(pl.col(field)).alias(field)
        for field in TIME_FIELDS
        if times[field].count() and not (is_valid := times[field].is_between(*_VALID_RANGE)).all()
    )


def _parse_written_times(raw_values: pl.Series, date_order: str | None, numeric_dates: str | None) -> pl.DataFrame:
    text = to_text(raw_values.fill_nan(None) if raw_values.dtype.is_float() else raw_values)
    if (timestamps := _parse_iso_times(text)) is not None:
        return parse_times(timestamps, date_order)
    times = _parse_text_times(text, date_order)
    if numeric_dates != "none" and times["unreadable"].any():
        return _read_numeric_dates(text, times, numeric_dates)
    return times


def _read_numeric_dates(text: pl.Series, times: pl.DataFrame, system: str | None) -> pl.DataFrame:
    """Fill in those of the unreadable `times` whose `text` counts days, seconds or milliseconds in `system`."""
    if system is None:
        if (times["unreadable"] & text.str.contains(_NUMERIC_DATE)).any():
            raise AmbiguousValuesError(
                f"in {text.name}, times are written as numbers; set the source's `numeric_dates` to "
                f"{', '.join(_EPOCHS)}, or none to reject those rows"
            )
        return times
    number = pl.when("unreadable").then(text.str.replace(",", ".").cast(pl.Float64, strict=False).fill_nan(None))
    is_days = number.abs() < 1e6
    seconds = pl.when(is_days).then(number * 86_400).when(number.abs() < 1e11).then(number).otherwise(number / 1000)
    # 0 means no time, and a spreadsheet's fraction of a day is exact only to the second.
    is_time = (seconds.abs() < 1e11) & (number != 0) & (is_days | (not system.startswith("excel")))
    elapsed = pl.duration(seconds=pl.when(is_time).then(seconds).round().cast(pl.Int64), time_unit="ms")
    timestamp = pl.lit(_EPOCHS[system], INSTANT) + elapsed
    is_instant = ~is_days & (system == "unix")
    return times.with_columns(
        utc=pl.coalesce("utc", pl.when(is_instant).then(timestamp)),
        local=pl.coalesce("local", pl.when(~is_instant).then(timestamp)),
        date_only=pl.when(is_time).then(is_days & (number % 1 == 0)).otherwise("date_only"),
        unreadable=pl.col("unreadable") & timestamp.is_null(),
    )


def parse_offsets(raw_values: pl.Series, numbers: pl.Series, unit: str) -> pl.DataFrame:
    """Like `parse_times`, for `numbers` that count `unit`s since the stay's start, which is set to the epoch."""
    milliseconds = (numbers * _SECONDS[unit] * 1000).round()
    offsets = pl.select(pl.when(milliseconds.abs() < _MAX_OFFSET_MS).then(milliseconds).cast(pl.Int64)).to_series()
    is_present = (raw_values.fill_nan(None) if raw_values.dtype.is_float() else raw_values).is_not_null()
    return _build_columns(offsets, "utc").with_columns(unreadable=is_present & offsets.is_null())


def _parse_iso_times(text: pl.Series) -> pl.Series | None:
    """Parse `text` if it all has its first value's ISO 8601 format: several times faster than the general parser."""
    if text.null_count() == len(text):
        return pl.Series(dtype=INSTANT).clear(len(text))
    match = _ISO.fullmatch(str(text.drop_nulls().first()))
    # %Y would also take 21-03-04 for the year 21.
    if not match or not (text.str.slice(4, 1) == "-").all():
        return None
    # Without a fraction in the format, Polars takes a much faster parser.
    for seconds in [""] if not match["seconds"] else [":%S%.f"] if "." in match["seconds"] else [":%S", ":%S%.f"]:
        time_format = f"%Y-%m-%d{match['between']}%H:%M{seconds}{'%#z' * bool(match['offset'])}"
        timestamps = text.str.to_datetime(time_format, time_unit="ms", strict=False, cache=False)
        if timestamps.null_count() == text.null_count():
            return timestamps
    return None


def _build_columns(timestamps: pl.Series, field: str, date_only: bool = False) -> pl.DataFrame:
    other = pl.lit(None, INSTANT).alias("local" if field == "utc" else "utc")
    frame = timestamps.cast(INSTANT).to_frame(field)
    return frame.with_columns(other, date_only=date_only, short_year=False, unreadable=False)


def _parse_text_times(text: pl.Series, date_order: str | None) -> pl.DataFrame:
    parts = text.drop_nulls().unique().to_frame("text")
    spaced = pl.col("text").str.to_lowercase().str.replace(r"^(\d+)([a-z]{3})(\d)", "$1 $2 $3")  # as SAS writes dates
    parts = parts.with_columns(parts=spaced.str.extract_groups(_TIME_PATTERN)).unnest("parts")

    def parse_number(name: str) -> pl.Expr:
        return pl.col(name).str.replace(",", ".").cast(pl.Float64).fill_null(0)

    half_day = pl.when(pl.col("half") == "pm").then(12).otherwise(0)
    hour = pl.when(pl.col("half").is_null()).then(parse_number("hour")).otherwise(parse_number("hour") % 12 + half_day)
    sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    offset = (parse_number("offset_hours") * 60 + parse_number("offset_minutes")) * sign
    minutes = hour * 60 + parse_number("minute") - offset
    milliseconds = ((minutes * 60 + parse_number("seconds")) * 1000).round().cast(pl.Int64)
    is_valid = (hour <= 24) & (parse_number("minute") < 60) & (parse_number("seconds") < 61)
    day = _parse_dates(parts, date_order, text.name).cast(INSTANT)
    timestamp = pl.when(is_valid).then(day + pl.duration(milliseconds=milliseconds, time_unit="ms"))
    has_offset = pl.col("zulu").is_not_null() | pl.col("sign").is_not_null()
    parsed = parts.select(
        "text",
        utc=pl.when(has_offset).then(timestamp),
        local=pl.when(~has_offset).then(timestamp),
        date_only=pl.col("hour").is_null(),
        short_year=(pl.col("first").str.len_chars() != 4) & (pl.col("third").str.len_chars() != 4),
        unreadable=timestamp.is_null(),
    )
    times = text.to_frame("text").join(parsed, on="text", how="left", maintain_order="left").drop("text")
    return times.with_columns(pl.col("date_only", "short_year", "unreadable").fill_null(False))


def _parse_dates(parts: pl.DataFrame, date_order: str | None, column: str) -> pl.Series:
    first, second, third = (pl.col(name) for name in ("first", "second", "third"))

    def build_date(year: pl.Expr, month: pl.Expr, day: pl.Expr) -> pl.Expr:
        year = year.str.zfill(2)
        century = pl.when(year.str.len_chars() == 4).then(pl.lit("")).when(year < "69").then(pl.lit("20"))
        month_number = month.str.slice(0, 3).replace(_MONTHS, [str(number) for number in range(1, 13)])
        iso_date = pl.concat_str(century.otherwise(pl.lit("19")) + year, month_number, day, separator="-")
        return iso_date.str.to_date("%Y-%m-%d", strict=False)

    def parse_as(order: str) -> pl.Series:
        day_first = second.str.contains("[a-z]") | (pl.lit(order == "dmy") & ~first.str.contains("[a-z]"))
        return parts.select(
            pl.when(pl.col("packed").is_not_null())
            .then(pl.col("packed").str.to_date("%Y%m%d", strict=False))
            .when(first.str.contains(r"^\d{4}$") | (pl.lit(order == "ymd") & (third.str.len_chars() < 4)))
            .then(build_date(first, second, third))
            .when(day_first)
            .then(build_date(third, second, first))
            .otherwise(build_date(third, first, second))
        ).to_series()

    if date_order in ("dmy", "mdy"):
        return parse_as(date_order)
    if date_order and not parts["text"].str.contains(r"^\d\d?[-/.]\d\d?[-/.]\d{4}").any():
        return parse_as(date_order)
    day_first, month_first = parse_as("dmy"), parse_as("mdy")
    only_day_first = (day_first.is_not_null() & month_first.is_null()).any()
    only_month_first = (month_first.is_not_null() & day_first.is_null()).any()
    # 21-03-04 could even be year first, so two-digit years never determine the order.
    is_short = parts["text"].str.contains(r"^\d\d?[-/.]\d\d?[-/.]\d\d(\D|$)")
    short_years = (
        is_short.any() and day_first.fill_null(month_first).fill_null(parse_as("ymd")).filter(is_short).count()
    )
    if short_years or (only_day_first == only_month_first and not day_first.equals(month_first)):
        raise AmbiguousValuesError(
            f"in {column}, day and month cannot be told apart; set the source's `date_order` to dmy, mdy or ymd"
        )
    return month_first if only_month_first else day_first


def to_end_of_day(times: pl.DataFrame, mask: pl.Series | None = None) -> pl.DataFrame:
    """Move dates, and rows where `mask` is true, to 23:59:59: at midnight they would be available too early."""
    date_only = times["date_only"] if mask is None else times["date_only"] | mask
    if not date_only.any():
        return times
    return times.with_columns(
        pl.when(date_only)
        .then(pl.col(field).dt.truncate("1d") + pl.duration(seconds=86_399, time_unit="ms"))
        .otherwise(pl.col(field))
        .alias(field)
        for field in TIME_FIELDS
    )


def is_midnight(times: pl.DataFrame) -> pl.Series:
    timestamp = pl.coalesce("local", "utc")
    return times.select(timestamp.eq(timestamp.dt.truncate("1d")).fill_null(False)).to_series()


def localize_midnights(times: pl.DataFrame, zones: pl.Series) -> pl.DataFrame:
    """Convert an instant that is midnight in its row's zone to that local time, since it may represent a date."""
    for zone in zones.drop_nulls().unique() if times["utc"].count() else ():
        local_time = pl.col("utc").dt.replace_time_zone("UTC").dt.convert_time_zone(zone).dt.replace_time_zone(None)
        is_date = (local_time == local_time.dt.truncate("1d")) & (zones == zone)
        times = times.with_columns(
            local=pl.when(is_date).then(local_time).otherwise("local"),
            utc=pl.when(is_date).then(None).otherwise("utc"),
        )
    return times


def extend_whole_hours(times: pl.DataFrame, has_no_zone: pl.Series) -> pl.DataFrame:
    """Add 86,399 s to an instant on the hour where `has_no_zone`, since it may be a local midnight."""
    is_date = has_no_zone & (pl.col("utc") == pl.col("utc").dt.truncate("1h"))
    return times.with_columns(pl.col("utc") + pl.duration(seconds=is_date.fill_null(False) * 86_399, time_unit="ms"))


def get_approximate_timestamp(column: str) -> pl.Expr:
    """Return the local or else the UTC time in `column`, for comparisons in which the time zone is negligible."""
    return pl.coalesce(pl.col(column).struct.field("local"), pl.col(column).struct.field("utc"))


def add_seconds(time: str, seconds: pl.Expr) -> pl.Expr:
    delay = pl.duration(seconds=seconds.cast(pl.Int64), time_unit="ms")
    return pl.col(time).struct.with_fields(pl.field(list(TIME_FIELDS)) + delay)


def combine_first(times: Sequence[pl.DataFrame]) -> pl.Series:
    coalesced = _build_time(times[0]["utc"], times[0]["local"])
    for other in times[1:]:
        if coalesced.has_nulls():
            coalesced = coalesced.fill_null(_build_time(other["utc"], other["local"]))
    return coalesced


def get_latest(times: Sequence[pl.DataFrame]) -> pl.Series:
    return _aggregate_times(times, pl.max_horizontal)


def get_earliest(times: Sequence[pl.DataFrame]) -> pl.Series:
    return _aggregate_times(times, pl.min_horizontal)


def _aggregate_times(times: Sequence[pl.DataFrame], aggregate: Callable[[Iterable[pl.Series]], pl.Expr]) -> pl.Series:
    def aggregate_field(field: str) -> pl.Series:
        columns = [frame[field] for frame in times if frame[field].count()]
        return pl.select(aggregate(columns)).to_series() if columns else times[0][field]

    return _build_time(*map(aggregate_field, TIME_FIELDS))


def _build_time(utc: pl.Series, local: pl.Series) -> pl.Series:
    is_present, time = utc.is_not_null() | local.is_not_null(), pl.struct(utc=utc, local=local)
    return pl.select(time if is_present.all() else pl.when(is_present).then(time)).to_series()


def from_epoch_seconds(seconds: pl.Expr) -> pl.Expr:
    """Build a time from `seconds`, for a source without a calendar, whose stays all start at the epoch."""
    return pl.struct(utc=(seconds * 1000).round().cast(pl.Int64).cast(INSTANT), local=pl.lit(None, INSTANT))


def to_utc(time: str, zones: Sequence[str], earlier: bool = False) -> pl.Expr:
    """Convert the column `time` to UTC by each row's `zone`. An ambiguous autumn hour resolves to the later one."""
    local = pl.col(time).struct.field("local")

    def from_zone(local_time: pl.Expr, zone: str) -> pl.Expr:
        zoned = local_time.dt.replace_time_zone(zone, ambiguous="latest", non_existent="null")
        return zoned.dt.convert_time_zone("UTC").dt.replace_time_zone(None)

    converted = local
    for zone in set(zones) - {"UTC", NO_ZONE_NAIVE, NO_ZONE_OFFSET}:
        in_zone = pl.when(pl.col("zone") == zone).then(local)
        # A time in the skipped spring hour comes from a clock that had not yet been put forward.
        converted = pl.coalesce(from_zone(in_zone, zone), from_zone(in_zone.dt.offset_by("1h"), zone), converted)
    aggregate = pl.min_horizontal if earlier else pl.max_horizontal
    return aggregate(pl.col(time).struct.field("utc"), converted).alias(time)


def get_source_zone(source: BaseSource, hospital_id: pl.Expr) -> pl.Expr:
    """Return the zone that `source` sets for each hospital, or null."""
    if not source.hospital_timezones:
        return pl.lit(source.timezone, pl.String)
    return hospital_id.replace_strict(source.hospital_timezones, default=source.timezone, return_dtype=pl.String)


def validate_zones(rows: pl.DataFrame, columns: Sequence[str]) -> None:
    """Raise AmbiguousValuesError if a row without a `zone` has a time in `columns` in another form than its stay's."""
    for zone, other_form in ((NO_ZONE_NAIVE, "utc"), (NO_ZONE_OFFSET, "local")):
        has_other_form = pl.any_horizontal(pl.col(name).struct.field(other_form).is_not_null() for name in columns)
        if rows.select(((pl.col("zone") == zone) & has_other_form).any()).item():
            raise AmbiguousValuesError(
                "a stay has times with and without a UTC offset; set `timezone` in its sources to the zone of those "
                "without, such as America/New_York or UTC"
            )
