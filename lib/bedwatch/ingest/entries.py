"""The output of every source's reader: cleaned rows by row type, with rejects and row counts."""

from collections import defaultdict

import numpy as np
import polars as pl

from bedwatch.ingest.distinct import find_run_starts
from bedwatch.ingest.times import TIME

# `file` indexes the ingest's list of files. `rows` is 1, but 0 for the second pressure of a 120/80.
SOURCE_COLUMNS = {"file": pl.UInt32, "row": pl.Int64, "rows": pl.Int64}
_STAY = {**SOURCE_COLUMNS, "hospital_id": pl.String, "stay_id": pl.String}
# `is_offset`: the times count from the stay's start, which is set to the epoch.
_TIMED = {**_STAY, "observed": TIME, "available": TIME, "is_offset": pl.Boolean}
_LOCATION = {"unit": pl.String, "bed": pl.String}
COUNTED_REASONS = ("unmapped", "filtered", "outside_stays", "unknown_patient", "empty_row", "not_systemic")
INFO_STATUSES = ("unit_inferred", "assumed_delay", "doubtful_outcome", "unreadable_birth", "unusable_rate")
"""Statuses that record how rows were read. Those rows are also counted as kept or rejected."""
STAY_ROW_TYPES = ("stays", "rejected_stays")
"""The row types that map a stay to its patient."""
ROW_SCHEMAS = {
    row_type: pl.Schema(columns)  # type: ignore[arg-type]
    for row_type, columns in {
        "stays": {
            **_STAY,
            "patient_id": pl.String,
            "zone": pl.String,
            "has_calendar": pl.Boolean,
            "start": TIME,
            "end": TIME,
            "age_years": pl.Float64,
            "sex": pl.String,
            "race": pl.String,
            "gestation_weeks": pl.Float64,
            "birth_weight_g": pl.Float64,
            "unit_type": pl.String,
            "disposition": pl.String,
            "died": pl.Boolean,
            "transferred": pl.Boolean,
            "birth": TIME,
            "birth_year": pl.Float64,
            "left_alive": pl.Boolean,
            "died_from": TIME,
            "died_at": TIME,
            "dead_from": TIME,
            "dead_by": TIME,
            "recorded_from": pl.Int64,
            **_LOCATION,
        },
        "rejected_stays": {**_STAY, "patient_id": pl.String},
        "deaths": {**_STAY, "died": pl.Boolean},
        "measurements": {**_TIMED, "variable": pl.Categorical(), "value": pl.Float64},
        "orders": {
            **_TIMED,
            "name": pl.String,
            "drug_class": pl.String,
            "stop": TIME,
            "ongoing": pl.Boolean,
            "is_stop": pl.Boolean,
            "order_id": pl.String,
        },
        "care": {**_TIMED, "name": pl.String, "unit": pl.String},
        "locations": {**_TIMED, "name": pl.String, "planned": pl.Boolean, **_LOCATION},
        "events": {**_TIMED, "name": pl.String},
        "external_scores": {**_TIMED, "name": pl.String, "value": pl.Float64},
        "recordings": {**_STAY, "detail": pl.String},
        "rejects": {**SOURCE_COLUMNS, **dict.fromkeys(["reason", "variable", "detail", "stay_id"], pl.String)},
        "tallies": {
            "file": pl.UInt32,
            "stay_id": pl.String,
            "fate": pl.String,
            "variable": pl.String,
            "rows": pl.Int64,
        },
    }.items()
}
UNASSIGNED_PATIENT = "unassigned_patient_id"
"""A column of mapped rows with the patient id of each row that has no stay id. It is null in the other rows."""
UNASSIGNED_ROW_TYPES = {
    f"unassigned_{row_type}": row_type
    for row_type in ("measurements", "orders", "care", "locations", "events", "rejects")
}
"""The row types that hold such rows, each with the type that its rows take when they are assigned to a stay."""
_ASSIGNMENT_KEY = pl.Schema({"hospital_id": pl.String(), "patient_id": pl.String(), "observed": TIME})
ROW_SCHEMAS |= {
    name: pl.Schema({**ROW_SCHEMAS[row_type], **_ASSIGNMENT_KEY}) for name, row_type in UNASSIGNED_ROW_TYPES.items()
}


class StagedRows:
    def __init__(self) -> None:
        self.frames: dict[str, list[pl.DataFrame]] = defaultdict(list)

    def add_rows(self, row_type: str, rows: pl.DataFrame) -> None:
        """Append `rows`. Columns of `row_type` that they lack are filled with null."""
        if UNASSIGNED_PATIENT in rows.columns:
            unassigned = rows.drop_nulls(UNASSIGNED_PATIENT).rename({UNASSIGNED_PATIENT: "patient_id"})
            self.add_rows(f"unassigned_{row_type}", unassigned)
            rows = rows.filter(pl.col(UNASSIGNED_PATIENT).is_null())
        if not rows.is_empty():
            schema = ROW_SCHEMAS[row_type]
            rows = rows.with_columns(pl.lit(None).alias(name) for name in schema if name not in rows.columns)
            self.frames[row_type].append(rows.select(schema.names()).cast(schema))

    def get_rows(self, row_type: str) -> pl.DataFrame:
        return pl.concat(self.frames[row_type] or [ROW_SCHEMAS[row_type].to_frame()]).rechunk()

    def reject_rows(
        self, rows: pl.DataFrame, reason: str, mask: pl.Expr, detail: pl.Expr | None = None
    ) -> pl.DataFrame:
        """Record the rows that match `mask` as rejects, and return the others."""
        is_rejected = rows.with_columns(faulty=mask.fill_null(False))["faulty"]
        if not is_rejected.any():
            return rows
        self.add_rows("rejects", rows[is_rejected.arg_true()].with_columns(reason=pl.lit(reason), detail=detail))
        return rows.filter(~is_rejected)

    def exclude_rows(self, rows: pl.DataFrame, mask: pl.Expr, code: pl.Expr, reason: str = "unmapped") -> pl.DataFrame:
        """Like `reject_rows`, but with one reject per file and `code`: a study may use little of an extract."""
        is_excluded = rows.with_columns(is_excluded=mask)["is_excluded"]
        if not (is_excluded.any() or is_excluded.has_nulls()):
            return rows
        groups = rows.select("file", "row", "rows", detail=code).filter(is_excluded).group_by("file", "detail")
        counts = groups.agg(pl.col("row").min(), pl.col("rows").sum())
        self.add_rows("rejects", counts.with_columns(reason=pl.lit(reason)))
        return rows.filter(~is_excluded)

    def count_rows(self, status: str, rows: pl.DataFrame) -> None:
        key = [name for name in ("file", "stay_id", "variable") if name in rows.columns]
        starts = find_run_starts(keys := rows.select(key))
        runs = keys[starts].with_columns(rows=np.add.reduceat(rows["rows"].to_numpy(), starts, dtype=np.int64))
        self.add_rows("tallies", runs.group_by(key).sum().with_columns(fate=pl.lit(status)))
