"""Assigns rows that have only a patient id to one of that patient's stays, by their time."""

from collections.abc import Iterable

import polars as pl

from bedwatch.ingest.entries import UNASSIGNED_ROW_TYPES, StagedRows
from bedwatch.ingest.stays import list_zoned_sources, resolve_stays, to_stay_seconds
from bedwatch.ingest.times import get_approximate_timestamp
from bedwatch.schemas import ID_COLUMNS, STAY_KEY
from bedwatch.study.settings import Study

_MAX_UTC_OFFSET_SECONDS = 86_400


class StayAssigner:
    """Constructed on the driver from the rows of all stays, and then serialized to the tasks."""

    def __init__(self, stay_rows: Iterable[pl.DataFrame], study: Study, file_sources: pl.Series) -> None:
        """`stay_rows` are staged rows of the type `stays`, and `file_sources` has the source's name for each file."""
        staged = StagedRows()
        staged.frames["stays"] = list(stay_rows)
        stays = resolve_stays(staged, study.limits).filter("has_calendar")
        self._stays = stays.select(*ID_COLUMNS, "start", "length", "zone", "has_calendar")
        self._zoned_sources = list_zoned_sources(study, file_sources)
        self._seconds_before_start = round(study.limits.hours_before_start * 3600)

    def assign_rows(self, staged: StagedRows) -> None:
        """Replace the rows of UNASSIGNED_ROW_TYPES in `staged` with rows of their stays, or else with rejects."""
        for name in [name for name in staged.frames if name in UNASSIGNED_ROW_TYPES]:
            rows, row_type = staged.get_rows(name).with_row_index("index"), UNASSIGNED_ROW_TYPES[name]
            del staged.frames[name]
            stays = self._stays.join(rows.select("patient_id").unique(), on="patient_id", how="semi")
            matches = self._match_stays(rows, stays.with_row_index("stay").cast({"stay": pl.Int32}))
            rows = rows.drop(STAY_KEY).join(matches, on="index", how="left", maintain_order="left")
            staged.add_rows(row_type, rows.filter(match_count=1))
            if row_type != "care":  # those rows are derived from results, which are counted
                _reject_unassigned(rows.filter(pl.col("match_count").ne_missing(1), pl.col("rows") > 0), stays, staged)

    def _match_stays(self, rows: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
        """Return the `index` of each of `rows` that matches a stay, with that stay's key and the `match_count`.

        An ongoing stay takes precedence over one that ends at the row's time, and that over the next one to start.
        """
        second = pl.col("observed")
        pairs = to_stay_seconds(self._list_candidates(rows, stays), stays, StagedRows(), self._zoned_sources)
        pairs = pairs.with_columns(stays.select("hospital_id", "length")[pairs["stay"]])
        pairs = pairs.filter(self._is_in_stay(second, margin_seconds=0))
        rank = pl.when(second < 0).then(1 - second).when(second == pl.col("length")).then(1).otherwise(0)
        best_pairs = pairs.with_columns(rank=rank).filter(pl.col("rank") == pl.col("rank").min().over("index"))
        return best_pairs.group_by("index").agg(pl.col(STAY_KEY).first(), match_count=pl.len())

    def _list_candidates(self, rows: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
        """Pair each of `rows` with those of its patient's `stays` that it could match in any time zone."""
        pairs = (
            rows.lazy()
            .select("index", "file", "patient_id", "observed", row_hospital_id="hospital_id")
            .join(stays.lazy(), on="patient_id")
        )
        approximate_second = (get_approximate_timestamp("observed") - pl.col("start")).dt.total_seconds()
        pairs = pairs.filter(
            (pl.col("row_hospital_id") == pl.col("hospital_id")).fill_null(True),
            self._is_in_stay(approximate_second, _MAX_UTC_OFFSET_SECONDS),
        )
        columns = pairs.select("index", "file", *STAY_KEY, "observed", available="observed", is_offset=False)
        return columns.collect(engine="streaming")

    def _is_in_stay(self, second: pl.Expr, margin_seconds: int) -> pl.Expr:
        is_by_end = (second <= pl.col("length") + margin_seconds).fill_null(True)
        return (second >= -self._seconds_before_start - margin_seconds) & is_by_end


def _reject_unassigned(rows: pl.DataFrame, stays: pl.DataFrame, staged: StagedRows) -> None:
    """Record `rows` as rejects without a stay id or a source value, since `forget` could not find those."""
    no_text = pl.lit(None, pl.String)
    rows = rows.with_columns(stay_id=no_text, detail=no_text)
    if "reason" in rows.columns:  # a reject without a valid time retains its reason
        staged.add_rows("rejects", rows.filter(pl.col("observed").is_null()))
        rows = rows.drop_nulls("observed")
    rows = staged.reject_rows(rows, "ambiguous_stay", pl.col("match_count") > 1)
    has_stays = pl.col("patient_id").is_in(stays["patient_id"].implode())
    rows = staged.exclude_rows(rows, ~has_stays, no_text, "unknown_patient")
    staged.exclude_rows(rows, has_stays, no_text, "outside_stays")
