"""Reconciles the row counts of an ingest, and detects signs that its extracts were misread."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.errors import BedwatchError
from bedwatch.ingest.entries import COUNTED_REASONS, INFO_STATUSES, ROW_SCHEMAS, StagedRows
from bedwatch.ingest.levels import find_unit_mismatches, sum_by_key
from bedwatch.schemas import REJECTS, TEXT, conform_table
from bedwatch.study.settings import Limits, Study

NOT_REJECTED = ["read", "kept", "unmapped", *INFO_STATUSES]
# Extracts overlap, cover more stays than the cohort and contain blanks, so these reasons do not indicate a misreading.
_BENIGN_REASONS = [
    "duplicate",
    "superseded",
    "unknown_stay",
    "no_value",
    "lost_signal",
    "unreadable_recording",
    "filtered",
    "outside_stays",
    "unknown_patient",
    "empty_row",
    "not_systemic",
    "forgotten",
]
_MIN_ROW_COUNT = 100
_MIN_STAY_COUNT = 30
_ADVICE = "fix the mapping, or raise limits.rejected_share to see them in `rejects`"

ROW_COUNTS = pa.schema(
    [
        ("source_table", TEXT),
        ("file_id", pa.int64()),
        ("stay_id", TEXT),
        ("fate", TEXT),
        ("variable", TEXT),
        ("rows", pa.int64()),
    ]
)


def compute_file_id(table: str, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{table}/{name}".encode()).digest()[:8], signed=True)


def build_tables(staged: StagedRows, source_files: pl.DataFrame, by_file: bool = False) -> dict[str, pa.Table]:
    """Build the `rejects` and `tallies` tables. `source_files` has each file's `source_table`, `file_id` and name.

    Rejects for COUNTED_REASONS are aggregated by code. With `by_file`, for recordings, all others are too, by reason.
    """
    rejects, is_counted = staged.get_rows("rejects"), pl.col("reason").is_in(COUNTED_REASONS) | by_file
    code = pl.when(pl.col("reason").is_in([*COUNTED_REASONS, "unknown_unit"])).then("detail").alias("code")
    groups = rejects.filter(is_counted).sort("row").group_by("file", "reason", "variable", code)
    merged = groups.agg(pl.col("row", "detail", "stay_id").first(), pl.col("rows").sum()).drop("code")
    rejects = pl.concat([rejects.filter(~is_counted), merged], how="diagonal").sort("file", "row", "reason", "variable")
    reject_counts = rejects.rename({"reason": "fate"}).select(ROW_SCHEMAS["tallies"].names())
    statuses = pl.concat([staged.get_rows("tallies"), reject_counts]).group_by(pl.exclude("rows")).sum()
    rejects, row_counts = (rows.with_columns(source_files[rows["file"]]) for rows in (rejects, statuses))
    return {
        "rejects": conform_table(rejects.to_arrow(), REJECTS),
        "tallies": conform_table(row_counts.to_arrow(), ROW_COUNTS),
    }


def sum_row_counts(row_counts: ds.Dataset, large_files: dict[int, str]) -> pl.DataFrame:
    """Sum `row_counts` by `source_table`, `fate`, `variable` and `large_file`, which is a name from `large_files`."""
    file_name = pl.col("file_id").replace_strict(large_files, default=None, return_dtype=pl.String)
    sums = sum_by_key(row_counts, ["source_table", "file_id", "fate", "variable"])
    return sums.group_by("source_table", "fate", "variable", large_file=file_name).agg(pl.col("rows").sum())


def summarize_row_counts(row_counts: pl.DataFrame) -> dict[str, Any]:
    def count_rows(status: str) -> int:
        return int(row_counts.filter(fate=status)["rows"].sum())

    reasons = row_counts.filter(~pl.col("fate").is_in(NOT_REJECTED)).group_by("fate").agg(pl.col("rows").sum())
    return {
        **{status: count_rows(status) for status in NOT_REJECTED},
        "delayed_tables": sorted(set(row_counts.filter(fate="assumed_delay")["source_table"])),
        "rejected": int(reasons["rows"].sum()),
        "variables": sorted(set(row_counts.filter(fate="kept")["variable"].drop_nulls())),
        "reasons": dict(reasons.sort("rows", "fate", descending=True).iter_rows()),
    }


def summarize_cohort(stays: ds.Dataset, outcomes: ds.Dataset, study: Study) -> dict[str, Any]:
    return {
        "stays": stays.count_rows(),
        "patients": len(stays.to_table(["patient_id"])["patient_id"].unique()),
        "deaths": stays.count_rows(filter=ds.field("died")),
        "unknown_outcomes": stays.count_rows(filter=ds.field("died").is_null()),
        "onsets": {name: outcomes.count_rows(filter=ds.field("outcome") == name) for name in study.outcomes},
    }


def raise_first_error(errors: Iterator[str]) -> None:
    if error := next(errors, None):
        raise BedwatchError(error)


def find_row_errors(
    row_counts: pl.DataFrame, limits: Limits, unbounded: Sequence[str] = (), optional: Sequence[str] = ()
) -> Iterator[str]:
    """Yield an error for each variable, table or file with too many rejects.

    `unbounded` tables extend past stays. An `optional` table may have only filtered rows, such as untimed locations.
    """
    is_unused = (pl.col("fate") == "filtered") & pl.col("source_table").is_in(list(optional)).fill_null(False)
    statuses = row_counts.filter(~pl.col("fate").is_in(["read", *INFO_STATUSES]), ~is_unused)
    is_expected = pl.col("fate").is_in(["before_stay", "after_stay"]) & pl.col("source_table").is_in(list(unbounded))
    is_invalid = ~(pl.col("fate").is_in([*NOT_REJECTED, *_BENIGN_REASONS]) | is_expected)
    checked = statuses.filter(is_invalid | (pl.col("fate") == "kept"))
    for column in ("variable", "source_table", "large_file"):
        sums = (
            checked.drop_nulls(column)
            .group_by(column)
            .agg(count=pl.col("rows").filter(is_invalid).sum(), total=pl.col("rows").sum())
        )
        for name, count, total in sums.filter(_is_over_limit(limits)).sort(column).rows():
            reason = _find_top_reason(checked.filter(is_invalid, pl.col(column) == name))
            yield f"{count:,} of {total:,} rows of {name} were rejected, mostly as {reason}; {_ADVICE}"
    for (name,), rows in statuses.sort("source_table").group_by("source_table", maintain_order=True):
        # A table that only duplicates another one was read correctly.
        is_read = rows["fate"].is_in(["kept", "duplicate", "superseded"]).any()
        if rows["rows"].sum() >= _MIN_ROW_COUNT and not is_read and limits.rejected_share < 1:
            yield f"no row of {name} was kept, most being {_find_top_reason(rows)}; fix the mapping or the extract"


def find_unit_errors(statistics: pl.DataFrame, study: Study) -> Iterator[str]:
    """Yield an error for each hospital whose results of a variable seem to be in an unexpected unit."""
    for mismatch in find_unit_mismatches(statistics, study, _MIN_STAY_COUNT):
        yield f"{mismatch}; fix its unit, or list it under limits.trusted_units"
    sums = statistics.select("hospital_id", "variable", count="misread", total=pl.col("misread") + pl.col("kept"))
    for hospital, name, count, total in sums.filter(_is_over_limit(study.limits)).rows():
        subject = f"{count:,} of {total:,} rows of {name} at hospital {hospital}"
        yield f"{subject} have an unknown unit or an implausible value; {_ADVICE}"


def _is_over_limit(limits: Limits) -> pl.Expr:
    return (pl.col("count") >= _MIN_ROW_COUNT) & (pl.col("count") > limits.rejected_share * pl.col("total"))


def _find_top_reason(rows: pl.DataFrame) -> str:
    return str(rows.group_by("fate").agg(pl.col("rows").sum()).sort("rows", "fate")["fate"][-1])
