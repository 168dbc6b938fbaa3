"""Deduplicates stays, and converts the times of all other rows to seconds since their stay's start."""

from collections.abc import Sequence
from datetime import timedelta

import polars as pl

from bedwatch.ingest.dispositions import classify_disposition
from bedwatch.ingest.distinct import encode_runs
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.patterns import map_distinct
from bedwatch.ingest.times import INSTANT, NO_ZONE_NAIVE, NO_ZONE_OFFSET, TIME, get_source_zone, to_utc, validate_zones
from bedwatch.schemas import STAY_KEY
from bedwatch.study.mapping import BaseSource
from bedwatch.study.settings import Limits, Study

_DAY = 86_400
_RECORDING_DELAY = timedelta(hours=2)
AMBIGUOUS = -1


def resolve_stays(staged: StagedRows, limits: Limits) -> pl.DataFrame:
    """Return the valid stays in key order, indexed by `stay`, with `start` and `end` in UTC and `length` in seconds."""
    stays = staged.get_rows("stays")
    zones = stays["zone"].unique().to_list()
    validate_zones(stays, ["end", "died_from", "dead_from"])
    stays = stays.with_columns(to_utc(name, zones) for name, dtype in stays.schema.items() if dtype == TIME)
    # A stay that only recordings describe starts with the earliest of them, or else at the epoch.
    earliest = pl.col("start").min().over(STAY_KEY).fill_null(pl.lit(0, pl.Int64).cast(INSTANT))
    stays = stays.with_columns(start=pl.when(~pl.col("has_calendar"), rows=0).then(earliest).otherwise("start"))
    stays = _with_age_and_death(stays).with_columns(length=_to_seconds("end"), death=_to_seconds("died_at"))
    stays = staged.reject_rows(stays, "ends_before_start", pl.col("length") < 0)
    stays = staged.reject_rows(stays, "too_long", pl.col("length") > limits.longest_stay_days * _DAY)

    # Among a stay's rows, prefer a death, then the latest `end`. The other columns only make the order total.
    compared = ["end", "died", *(name for name in stays.columns if name not in ("died", "end", "file", "row", "rows"))]
    keys = [pl.col("died").fill_null(False), *map(pl.col, compared)]
    stays = stays.sort(*keys, "file", "row", descending=[True] * len(keys) + [False] * 2, nulls_last=True)
    stays = stays.with_columns(category=map_distinct(stays["disposition"], classify_disposition))
    suggests_death = (pl.col("died").is_null() & (pl.col("category") == "death")).any().over(STAY_KEY)
    stays = stays.with_columns(pl.when(pl.col("died") | ~suggests_death).then("died")).drop("category")
    stays = staged.reject_rows(stays, "duplicate", ~pl.struct(compared).is_first_distinct())
    # Nothing shows when the patient moved, so a location on which two exports disagree is null.
    stays = stays.with_columns(
        pl.when(pl.col(name).min() == pl.col(name).max()).then(pl.col(name).max()).over(STAY_KEY).alias(name)
        for name in ("unit", "bed")
    )
    stays = staged.reject_rows(stays, "superseded", ~pl.struct(STAY_KEY).is_first_distinct())
    staged.count_rows("kept", stays)
    stays = stays.sort(STAY_KEY).with_row_index("stay").cast({"stay": pl.Int32})
    return _with_deaths(stays, staged)


def _with_age_and_death(stays: pl.DataFrame) -> pl.DataFrame:
    start, end, dead_from, dead_by = map(pl.col, ("start", "end", "dead_from", "dead_by"))
    # If only `birth_year` is recorded, mid-year is the best estimate.
    by_year = start.dt.year() + start.dt.ordinal_day() / 365.25 - pl.col("birth_year") - 0.5
    # A `birth` that is only a date, or was recorded after admission, can be slightly later than `start`.
    by_birth = (start - pl.col("birth")).dt.total_seconds() / (365.25 * _DAY)
    age = pl.coalesce(
        "age_years", pl.when(by_birth > -1 / 365).then(by_birth.clip(0)), pl.when(by_year > -0.6).then(by_year.clip(0))
    )
    # A death on the last day, or recorded just after `end`, occurred in hospital unless `left_alive`.
    is_by_end = pl.when("left_alive").then(dead_by <= end).otherwise(dead_from <= end + _RECORDING_DELAY)
    in_stay = (dead_by >= start) & is_by_end.fill_null(True)
    # Some systems write the year 1900 for the living.
    is_dead_earlier = (
        (time.dt.year() > 1901) & (time < limit)
        for time, limit in ((dead_by, start), (pl.col("died_at"), end - _RECORDING_DELAY))
    )
    is_contradicted = ~pl.col("died") & pl.any_horizontal(is_dead_earlier)
    died = pl.when(in_stay).then(True).when(is_contradicted).then(None).otherwise("died")
    # A death with only a date, on the stay's last day, gets the time `end`.
    stated = pl.when(pl.col("died_from") <= end).then(pl.min_horizontal("died_at", end)).otherwise("died_at")
    died_at = pl.coalesce(
        stated, pl.when(in_stay).then(pl.min_horizontal(dead_by, end)), pl.when("has_calendar").then(end)
    )
    return stays.with_columns(
        age_years=pl.when(age.is_between(0, 120)).then(age),
        died=died,
        died_at=pl.when(died).then(pl.when(died_at >= start).then(died_at).when("has_calendar").then(end)),
    ).drop("birth", "birth_year", "left_alive", "died_from", "dead_from", "dead_by")


def _with_deaths(stays: pl.DataFrame, staged: StagedRows) -> pl.DataFrame:
    deaths = with_stay(staged.get_rows("deaths"), stays, staged).sort(
        "died", "file", "row", descending=[True, False, False]
    )
    deaths = staged.reject_rows(deaths, "duplicate", ~pl.struct("stay", "died").is_first_distinct())
    deaths = staged.reject_rows(deaths, "superseded", ~pl.col("stay").is_first_distinct())
    staged.count_rows("kept", deaths)
    stays = stays.join(deaths.select("stay", recorded="died"), on="stay", how="left", maintain_order="left")
    return stays.with_columns(died=pl.max_horizontal("died", "recorded")).drop("recorded")


def find_stays(rows: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Add the index `stay` to `rows`. It is AMBIGUOUS if `hospital_id` is null and two hospitals use the `stay_id`."""
    by_id_alone = stays.group_by("stay_id").agg(
        stay=pl.when(pl.len() == 1).then(pl.col("stay").first()).otherwise(AMBIGUOUS)
    )
    keys = pl.concat([stays.select(*STAY_KEY, "stay"), by_id_alone], how="diagonal")
    runs, run_indices = encode_runs(rows.select(STAY_KEY))
    runs = runs.join(keys, on=STAY_KEY, how="left", nulls_equal=True, maintain_order="left")
    return rows.with_columns(runs["stay"].gather(run_indices))


def with_stay(rows: pl.DataFrame, stays: pl.DataFrame, staged: StagedRows) -> pl.DataFrame:
    rows = staged.reject_rows(find_stays(rows, stays), "unknown_stay", pl.col("stay").is_null())
    return staged.reject_rows(rows, "stay_id_in_two_hospitals", pl.col("stay") == AMBIGUOUS).drop("hospital_id")


def list_zoned_sources(study: Study, file_sources: pl.Series) -> list[tuple[BaseSource, pl.Series]]:
    """Return each source that sets a zone, with the indices of its files in `file_sources`, their sources' names."""
    return [
        (source, (file_sources == name).arg_true())
        for name, source in study.ingested_sources.items()
        if source.timezone or source.hospital_timezones
    ]


def to_stay_seconds(
    rows: pl.DataFrame, stays: pl.DataFrame, staged: StagedRows, zoned_sources: Sequence[tuple[BaseSource, pl.Series]]
) -> pl.DataFrame:
    """Convert `observed`, `available` and any `stop` to seconds since the stay's start.

    A row takes the zone of its source in `zoned_sources`, or else that of its stay.
    """
    rows = with_stay(rows, stays, staged)
    rows = rows.with_columns(stays.select("start", "zone", "has_calendar")[rows["stay"]])
    zones = set(stays["zone"].unique())
    for source, files in zoned_sources:
        zone = pl.coalesce(get_source_zone(source, pl.col("hospital_id")), "zone")
        source_zones = stays.with_columns(zone=zone)["zone"]
        if not source_zones.equals(stays["zone"]):
            is_from_source = pl.col("file").is_in(files.implode())
            rows = rows.with_columns(zone=pl.when(is_from_source).then(source_zones[rows["stay"]]).otherwise("zone"))
            zones |= set(source_zones.unique())
    times = [name for name in ("observed", "available", "stop") if name in rows.columns]
    if zones & {NO_ZONE_NAIVE, NO_ZONE_OFFSET}:
        validate_zones(rows.select(*times, zone=pl.when(~pl.col("is_offset").fill_null(False)).then("zone")), times)
    if rows["is_offset"].any():  # without a calendar, the stay's start is an offset from the same reference time
        epoch = pl.lit(0, pl.Int64).cast(stays["start"].dtype)
        rows = rows.with_columns(
            start=pl.when(pl.col("is_offset") & pl.col("has_calendar")).then(epoch).otherwise("start")
        )
    rows = rows.with_columns(to_utc(name, list(zones), earlier=name == "stop") for name in times)
    rows = rows.with_columns(_to_seconds(name) for name in times).drop("start", "zone", "has_calendar", "is_offset")
    return rows.with_columns(available=pl.max_horizontal("observed", "available"))


def find_last_seconds(stays: pl.DataFrame, frames: list[pl.DataFrame], limits: Limits) -> pl.Series:
    """Return each stay's last valid second: its end or, if open, the start of its first gap over the silence limit."""
    max_gap = int(limits.longest_silence_days * _DAY)
    open_stays = stays.filter(pl.col("length").is_null()).select("stay", observed=pl.lit(0, pl.Int64))
    is_open = stays["length"].is_null()
    observations = [frame.select("stay", "observed").filter(is_open.gather(frame["stay"])) for frame in frames]
    times = pl.concat([open_stays, *observations]).filter(pl.col("observed") >= 0).sort("stay", "observed")
    precedes_gap = pl.col("observed").diff(-1).abs().fill_null(max_gap + 1) > max_gap
    last_times = times.group_by("stay").agg(last=pl.col("observed").filter(precedes_gap).min())
    bounds = stays.join(last_times, on="stay", how="left", maintain_order="left")
    return bounds["length"].fill_null(bounds["last"]).clip(upper_bound=int(limits.longest_stay_days * _DAY))


def filter_to_stay(rows: pl.DataFrame, last_seconds: pl.Series, limits: Limits, staged: StagedRows) -> pl.DataFrame:
    observed, hours = pl.col("observed"), pl.format("hour {}", (pl.col("observed") / 3600).round(1))
    rows = staged.reject_rows(rows, "before_stay", observed < -limits.hours_before_start * 3600, hours)
    rows = staged.reject_rows(rows, "after_stay", observed > last_seconds[rows["stay"]], hours)
    delay = pl.col("available") - observed
    return staged.reject_rows(rows, "reported_too_late", delay > limits.longest_silence_days * _DAY, hours)


def _to_seconds(time: str) -> pl.Expr:
    # Rounding up keeps a row from being available early.
    return (((pl.col(time) - pl.col("start")).dt.total_milliseconds() + 999) // 1000).alias(time)
