"""Mapping of a batch of a stay table."""

import polars as pl

from bedwatch.ingest import times
from bedwatch.ingest.cells import AmbiguousValuesError
from bedwatch.ingest.columns import MappedBatch, require_id_and_times
from bedwatch.ingest.dispositions import read_outcomes
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.patterns import find_first_match
from bedwatch.schemas import HOURS_PER_YEAR
from bedwatch.study.mapping import MappedSource
from bedwatch.study.tables import StayTable

_UNITS_PER_YEAR = {"years": 1, "months": 12, "weeks": 365.25 / 7, "days": 365.25, "hours": HOURS_PER_YEAR}
_MAX_PLAUSIBLE_AGE_YEARS = 110


def map_stays(batch: MappedBatch, table: StayTable, source: MappedSource, entries: StagedRows) -> None:
    """Add the batch's `stays` to `entries`, and reject the rows that lack an id or a start."""
    epoch = times.from_epoch_seconds(pl.lit(0, pl.Int64))
    start = batch.get_first_time(table.start, end_of_day=False) if table.start else epoch
    end = times.combine_first(batch.parse_latest_times(table.end))
    end = pl.select(pl.when(~batch.match_condition(table.still_admitted)).then(end)).to_series()
    outcomes = read_outcomes(batch, table, end.is_not_null())
    dead_from, dead_by = batch.get_death_bounds(table.death_record)
    died_from, died_at = batch.get_death_bounds([table.died_at])
    # Each age column rounds down, so the largest value is the most precise.
    ages = [batch.parse_number(name) / _UNITS_PER_YEAR[unit] for unit, name in table.age.items()]
    rows = batch.build_rows(
        patient_id=batch.get_text(table.patient),
        has_calendar=not table.offsets,
        start=start,
        end=end,
        zone=batch.zone,
        age_years=pl.max_horizontal(pl.lit(None, pl.Float64), *ages),
        **batch.parse_births(table.birth).to_dict(),
        written_birth=batch.get_text(*table.birth),
        birth_year=batch.parse_number(table.birth_year),
        sex=find_first_match(batch.get_text(table.sex), dict(table.sexes.items())),
        race=batch.get_text(table.race),
        unit_type=batch.get_text(table.unit_type),
        unit=batch.get_text(*table.unit),
        bed=batch.get_text(*table.bed),
        gestation_weeks=batch.parse_in_range(table.gestation_weeks, 20, 45, entries),
        birth_weight_g=batch.parse_in_range(table.birth_weight_g, 200, 7000, entries),
        disposition=batch.get_text(table.disposition),
        **outcomes.to_dict(),
        transferred=pl.when(outcomes["died"].is_not_null()).then(batch.match_condition(table.transferred)),
        died_from=died_from,
        # With `survived`, a mapping may date deaths by a column that every stay has.
        died_at=pl.when(outcomes["died"].ne_missing(False) | (not table.survived)).then(died_at),
        dead_from=dead_from,
        dead_by=dead_by,
    )
    has_offset = pl.col("start").struct.field("local").is_null()
    no_zone = pl.when(has_offset).then(pl.lit(times.NO_ZONE_OFFSET)).otherwise(pl.lit(times.NO_ZONE_NAIVE))
    rows = rows.with_columns(
        pl.col("hospital_id").fill_null("unknown"),
        pl.col("race", "unit_type", "disposition").str.replace_all(r"\s+", " "),
        pl.col("zone").fill_null(pl.lit("UTC") if table.offsets else no_zone),
    )
    if table.age_in_year:
        rows = rows.with_columns(
            pl.col("age_years")
            + times.get_approximate_timestamp("start").dt.year()
            - batch.parse_number(table.age_in_year)
        )
    rows = _set_birth_centuries(rows, table, source)

    valid_rows = require_id_and_times(rows, ["start"], entries)
    record_rejected_stays(rows.join(valid_rows, on=["file", "row"], how="anti"), entries)
    rows = entries.reject_rows(valid_rows, "no_patient", pl.col("patient_id").is_null())
    entries.count_rows("doubtful_outcome", rows.filter("is_doubtful"))
    _record_invalid_births(rows, entries)
    entries.add_rows("stays", rows)


def record_rejected_stays(rows: pl.DataFrame, entries: StagedRows) -> None:
    """Record the patient of each rejected stay, so that `forget` finds the stay's other rows."""
    entries.add_rows("rejected_stays", rows.with_columns(pl.col("hospital_id").fill_null("unknown"), rows=0))


def _set_birth_centuries(rows: pl.DataFrame, table: StayTable, source: MappedSource) -> pl.DataFrame:
    """Move a two-digit birth year to the latest century in which the patient is at least `youngest_age_years` old.

    Raises AmbiguousValuesError if that setting and the age are missing, and a century earlier is plausible too.
    """
    is_short_date = pl.col("has_short_birth_year")
    is_short_year = pl.col("birth_year").is_between(0, 99).fill_null(False)
    if not rows.select((is_short_date | is_short_year).any()).item():
        return rows
    start, birth = times.get_approximate_timestamp("start"), times.get_approximate_timestamp("birth")
    # A day's margin, for a birth that is recorded just after the admission.
    ages = {
        "birth": pl.when(is_short_date).then(((start - birth).dt.total_days() + 1) / 365.25),
        "birth_year": pl.when(is_short_year).then(start.dt.year() - pl.col("birth_year")),
    }
    is_ambiguous = pl.col("age_years").is_null() & (pl.coalesce(ages.values()) % 100 + 100 <= _MAX_PLAUSIBLE_AGE_YEARS)
    if source.youngest_age_years is None and rows.select(is_ambiguous.any()).item():
        raise AmbiguousValuesError(
            f"in {', '.join(table.birth) or table.birth_year}, a two-digit year has an ambiguous century; set the "
            "source's `youngest_age_years` to 0 if it has children, or to 18 if it has only adults"
        )
    shifts = {
        name: ((age - (source.youngest_age_years or 0)) // 100 * 100).fill_null(0).cast(pl.Int64)
        for name, age in ages.items()
    }
    offset = pl.format("{}y", shifts["birth"])
    return rows.with_columns(
        pl.col("birth").struct.with_fields(pl.field(["utc", "local"]).dt.offset_by(offset)),
        pl.col("birth_year") + shifts["birth_year"],
    )


def _record_invalid_births(rows: pl.DataFrame, entries: StagedRows) -> None:
    """List in `rejects` the birth dates that give no age. Their stays are retained."""
    age_days = (times.get_approximate_timestamp("start") - times.get_approximate_timestamp("birth")).dt.total_days()
    is_invalid = pl.col("written_birth").is_not_null() & ~age_days.is_between(-1, 120 * 365.25).fill_null(False)
    invalid_rows = rows.filter(is_invalid, pl.col("age_years").is_null())
    entries.count_rows("unreadable_birth", invalid_rows)
    entries.reject_rows(invalid_rows.with_columns(rows=0), "implausible_static", pl.lit(True), pl.col("written_birth"))
