"""Packs rows in the columns of `stays`, `events` and `spans` into rows of `records`."""

import polars as pl
import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.ingest.derived_results import add_derived_results, drop_repeated_results
from bedwatch.ingest.packing import find_ventilation_spans
from bedwatch.ingest.series import pack_series, pack_spans
from bedwatch.schemas import (
    HOSPITAL,
    LENGTH,
    PATIENT,
    RECORD_SPAN,
    RECORDS,
    STARTED,
    STATICS,
    STAY,
    STAY_KEY,
    TEXT,
    conform_table,
)
from bedwatch.study.section import format_unknown_name
from bedwatch.study.settings import Study

_HOURS = pa.float64()
INPUT_SCHEMAS = {
    "stays": pa.schema([HOSPITAL, PATIENT, STAY, STARTED, LENGTH, *STATICS]),
    "events": pa.schema(
        [
            HOSPITAL,
            STAY,
            ("variable", TEXT),
            ("value", pa.float64()),
            ("observed_hours", _HOURS),
            ("available_hours", _HOURS),
        ]
    ),
    "spans": pa.schema(
        [
            HOSPITAL,
            STAY,
            *((name, TEXT) for name in ("kind", "name", "drug_class")),
            *((f"{name}_hours", _HOURS) for name in ("start", "stop", "available")),
            ("ongoing", pa.bool_()),
        ]
    ),
}
REQUIRED_COLUMNS = {name: schema.names for name, schema in INPUT_SCHEMAS.items()} | {
    "stays": [*STAY_KEY, "age_years", "length_hours"]
}
_SPAN_KINDS = ("drug", "care", "ventilation", RECORD_SPAN)
_NULLABLE_COLUMNS = ("drug_class", "stop_hours", "age_years", "length_hours")


def pack_event_rows(stay_rows: pa.Table, event_rows: pa.Table, span_rows: pa.Table | None, study: Study) -> pa.Table:
    """Raises BedwatchError for an invalid row. Without `span_rows`, only ventilation is derived."""
    max_hours = study.limits.longest_stay_days * 24
    stays = (
        _require_values("stays", pl.DataFrame(stay_rows)).sort(STAY_KEY).with_row_index("stay").cast({"stay": pl.Int32})
    )
    _check_rows("stays", stays, ~pl.struct(STAY_KEY).is_first_distinct(), "repeat a `hospital_id` and `stay_id`")
    is_valid_length = pl.col("length_hours").is_between(0, max_hours)
    _check_rows("stays", stays, ~is_valid_length, f"have `length_hours` outside 0 to {max_hours:g}")
    _check_rows("stays", stays, ~pl.col("age_years").is_between(0, 120), "have `age_years` outside 0 to 120")
    sex = pl.col("sex")
    _check_rows("stays", stays, ~sex.is_in(["female", "male"]), "have a `sex` other than female, male or null")

    events = _convert_times("events", event_rows, stays, max_hours, "observed")
    for (name,), rows in events.group_by("variable"):
        if name not in study.variables:
            raise BedwatchError(f"in `events`: {format_unknown_name('variable', name, study.variables)}")
        low, high = (variable := study.variables[name]).range
        is_in_range = pl.col("value").is_between(low - abs(low) * 1e-6, high + abs(high) * 1e-6)  # float32 rounding
        _check_rows("events", rows, ~is_in_range, f"have {name} outside {low:g} to {high:g} {variable.unit}")
    events = events.with_columns(available=pl.max_horizontal("observed", "available"))
    events = drop_repeated_results(add_derived_results(events, study.variables, len(stays)))

    if span_rows is None:
        spans = find_ventilation_spans(events, study.variables).with_columns(drug_class=None, stop=None)
    else:
        spans = _convert_times("spans", span_rows, stays, max_hours, "start")
        kind, drug_class = pl.col("kind"), pl.col("drug_class")
        _check_rows("spans", spans, ~kind.is_in(_SPAN_KINDS), f"have a `kind` other than {', '.join(_SPAN_KINDS)}")
        _check_rows("spans", spans, pl.col("stop") < pl.col("start"), "stop before they start")
        is_unknown_class = (kind == "drug") & ~drug_class.is_in(list(study.drug_classes))
        _check_rows("spans", spans, is_unknown_class, "have a `drug_class` that the study does not define")
    records = stays.to_arrow().append_column("series", pack_series(events, len(stays)))
    return conform_table(records.append_column("spans", pack_spans(spans, len(stays))), RECORDS)


def _convert_times(name: str, table: pa.Table, stays: pl.DataFrame, max_hours: float, time_name: str) -> pl.DataFrame:
    """Add each row's `stay`, and its times in seconds. Rounding up keeps a row from being available early."""
    rows = _require_values(name, pl.DataFrame(table)).join(stays.select(*STAY_KEY, "stay"), on=STAY_KEY, how="left")
    _check_rows(name, rows, pl.col("stay").is_null(), "belong to no row of `stays`")
    is_too_far = pl.max_horizontal(pl.col(f"{time_name}_hours", "available_hours").abs()) > 2 * max_hours
    _check_rows(name, rows, is_too_far, f"are over {2 * max_hours:g} hours from their stay's start")
    hours = pl.col("^.*_hours$")
    return rows.with_columns(
        (hours * 3600 - 1e-4)
        .ceil()
        .clip(upper_bound=2**31 - 1)
        .cast(pl.Int64)
        .name.map(lambda column: column.removesuffix("_hours"))
    )


def _require_values(name: str, rows: pl.DataFrame) -> pl.DataFrame:
    rows = rows.fill_nan(None)
    for column in (column for column in REQUIRED_COLUMNS[name] if column not in _NULLABLE_COLUMNS):
        _check_rows(name, rows, pl.col(column).is_null(), f"have no `{column}`")
    return rows


def _check_rows(name: str, rows: pl.DataFrame, is_invalid: pl.Expr, description: str) -> None:
    if row_count := len(rows.filter(is_invalid)):
        raise BedwatchError(f"{row_count:,} rows of `{name}` {description}")
