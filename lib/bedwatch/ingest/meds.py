"""The reader for MEDS, which has no stay table: a stay runs from an admission to the next discharge."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.ingest.cells import to_text
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.files import DataFile, FileSplit, split_file
from bedwatch.ingest.mapped_files import MappedReader
from bedwatch.ingest.patterns import find_first_match, match_pattern
from bedwatch.study.mapping import MedsSource
from bedwatch.study.settings import Study
from bedwatch.study.tables import StayTable

_TABLE = MedsSource.EVENT_TABLE
_STANDARD_COLUMNS = ["subject_id", "time", "code"]
_STAY_COLUMNS = ["stay_id", "admitted", "discharged", "admission", "discharge", "birth", "death", "sex"]


class MedsReader(MappedReader):
    source: MedsSource

    def __init__(self, source: MedsSource, study: Study, files: Sequence[DataFile]) -> None:
        self._hours_before_start = study.limits.hours_before_start
        super().__init__(source, study, files)

    def list_splits(self, table: str, file: DataFile) -> Iterable[FileSplit]:
        """Return a single split, because a subject's rows are contiguous in one file and may span row groups."""
        splits = list(split_file(file))
        row_groups = tuple(group for split in splits for group in split.row_groups)
        return [FileSplit(file, sum(split.row_count for split in splits), row_groups)]

    def _assign_files(self, files: Sequence[DataFile], grouped: dict[str, list[DataFile]]) -> dict[str, list[DataFile]]:
        candidates = [file for file in files if "metadata" not in file.name.split("/")]
        shards = [file for file in candidates if file.is_parquet]
        claimed_names = {file.name for group in grouped.values() for file in group}
        for file in candidates:
            if not file.is_parquet and _TABLE in file.name.split("/")[:-1] and file.name not in claimed_names:
                raise BedwatchError(f"{file.name} is in the MEDS data directory and is not Parquet; convert or move it")
        return {_TABLE: [file for file in shards if _TABLE in file.name.split("/")] or shards}

    def _list_mapped_tables(self) -> list[str]:
        return list(self.source.tables)

    def _list_columns(self, table: str) -> tuple[list[str], list[str]]:
        names = [name for mapping in self.source.tables.values() for name in mapping.list_file_columns()]
        names = list(dict.fromkeys([*names, "hadm_id", "race"]))
        extras = [name for name in names if name not in _STANDARD_COLUMNS + _STAY_COLUMNS]
        return _STANDARD_COLUMNS + extras, extras

    def _iter_batches(self, table: str, splits: Sequence[tuple[int, FileSplit]]) -> Iterator[tuple[str, pl.DataFrame]]:
        """Yield batches that never divide a subject's rows."""
        for split in splits:
            pending: list[pl.DataFrame] = []
            seen_ids: set[object] = set()
            for _, rows in super()._iter_batches(table, [split]):
                if rows["subject_id"].is_in(seen_ids).any():
                    raise BedwatchError(f"{split[1].file.name} is not sorted by subject_id, as MEDS requires")
                rows = pl.concat([*pending, rows])
                is_last = rows["subject_id"].eq_missing(rows["subject_id"].last())
                pending, rows = [rows.filter(is_last)], rows.filter(~is_last)
                seen_ids |= set(rows["subject_id"].unique())
                yield split[1].file.name, rows
            yield from ((split[1].file.name, rows) for rows in pending)

    def _map_batch(self, table: str, rows: pl.DataFrame, entries: StagedRows) -> None:
        rows = rows.with_columns(_kind=find_first_match(to_text(rows["code"]), dict(self.source.stay_codes.items())))
        entries.count_rows("kept", rows.drop_nulls("_kind"))
        stays = _build_stays(rows.drop_nulls("_kind"))
        rows = self._assign_stays(rows.filter(pl.col("_kind").is_null()), stays, entries)
        for name, mapping in self.source.tables.items():
            if isinstance(mapping, StayTable):
                super()._map_batch(name, stays, entries)
                continue
            conditions = [match_pattern(rows[column], pattern) for column, pattern in mapping.only.items()]
            is_match = pl.select(pl.all_horizontal(pl.repeat(True, len(rows)), *conditions)).to_series()
            super()._map_batch(name, rows.filter(is_match), entries)
            rows = rows.filter(~is_match)
        entries.exclude_rows(rows, pl.lit(True), pl.col("code"))

    def _assign_stays(self, rows: pl.DataFrame, stays: pl.DataFrame, entries: StagedRows) -> pl.DataFrame:
        """Set `stay_id` from `hadm_id`, or else to the ongoing stay or one that starts within `hours_before_start`."""
        time, no_code = pl.col("time"), pl.lit(None, pl.String)
        rows = entries.exclude_rows(rows, time.is_null(), pl.col("code")).sort("time")
        intervals = stays.select("subject_id", "stay_id", "admitted", "discharged").sort("admitted")
        for strategy in ("backward", "forward"):
            rows = rows.join_asof(
                intervals,
                left_on="time",
                right_on="admitted",
                by="subject_id",
                strategy=strategy,
                suffix="_next",
                check_sortedness=False,
            )
        is_ongoing = pl.col("stay_id").is_not_null() & (time <= pl.col("discharged")).fill_null(True)
        starts_soon = (pl.col("admitted_next") - time).dt.total_seconds() <= self._hours_before_start * 3600
        by_time = pl.when(is_ongoing).then("stay_id").when(starts_soon).then("stay_id_next")
        # If a subject's admissions have no `hadm_id`, an event's `hadm_id` cannot match any of them.
        has_ids = pl.col("subject_id").is_in(stays.drop_nulls("hadm_id")["subject_id"].implode())
        rows = rows.with_columns(stay_id=pl.coalesce(pl.when(has_ids).then(to_text(rows["hadm_id"])), by_time))
        return entries.exclude_rows(rows, pl.col("stay_id").is_null(), no_code, "outside_stays")


def _build_stays(rows: pl.DataFrame) -> pl.DataFrame:
    """Return each admission's row with _STAY_COLUMNS. `hadm_id`, if present, pairs it with its discharge."""

    def get_min(event_type: str, column: str) -> pl.Expr:
        return pl.col(column).filter(_kind=event_type).min().over("subject_id").alias(event_type)

    rows = rows.with_columns(get_min("birth", "time"), get_min("death", "time"), get_min("sex", "code"))
    # MIMIC-IV records the race at each admission, and a later value must not leak into an earlier stay.
    race_code = pl.col("code").str.replace("^[^/]*//", "")
    stated_race = race_code.filter(_kind="race").min().over("subject_id", "time")
    static_race = race_code.filter(pl.col("time").is_null(), _kind="race").min().over("subject_id")
    rows = rows.with_columns(race=pl.coalesce(pl.col("race").cast(pl.String), stated_race, static_race))
    rows = rows.filter(pl.col("_kind").is_in(["admission", "discharge"])).sort(
        "subject_id", "time", pl.col("_kind") == "admission", "code"
    )
    start_time = pl.when(_kind="admission").then("time").forward_fill().over("subject_id")
    rows = rows.with_columns(
        stay_id=pl.coalesce(
            to_text(rows["hadm_id"]), pl.format("{}-{}", "subject_id", start_time.dt.strftime("%Y%m%d%H%M%S"))
        )
    )
    # A stay with several discharges has a row for each, so that a death among them takes precedence.
    is_first = pl.col("time").eq_missing(pl.col("time").min().over("stay_id"))
    discharges = rows.filter(_kind="discharge").filter(is_first | pl.col("hadm_id").is_not_null())
    discharges = discharges.select("stay_id", discharged="time", discharge="code")
    return (
        rows.filter(_kind="admission")
        .with_columns(admitted="time", admission="code", rows=0)
        .join(discharges, on="stay_id", how="left")
    )
