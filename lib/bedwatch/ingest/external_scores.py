"""Reads the files of `external_scores` as staged rows, and packs those into the table of that name."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import polars as pl
import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.ingest.cells import AmbiguousValuesError
from bedwatch.ingest.columns import MappedBatch, require_id_and_times
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.file_rows import read_batches, read_header, split_table_file
from bedwatch.ingest.files import DataFile, FileSplit, group_files_by_table, list_files, stat_file
from bedwatch.ingest.mapped_rows import apply_row_filters
from bedwatch.ingest.patterns import match_pattern
from bedwatch.ingest.reader import Reader, prefix_errors, record_read_rows
from bedwatch.ingest.stays import filter_to_stay, find_last_seconds, to_stay_seconds
from bedwatch.schemas import EXTERNAL_SCORES, ID_COLUMNS, conform_table
from bedwatch.storage.paths import StoragePath, is_url, parse_path
from bedwatch.study.external_scores import FULL_SCALES, SOURCE_PREFIX, ScoreFile
from bedwatch.study.mapping import BaseSource, MappedSource
from bedwatch.study.patterns import normalize_name
from bedwatch.study.settings import Study
from bedwatch.study.tables import Table


def find_score_files(
    settings: ScoreFile, data_directory: StoragePath | None, files: Sequence[DataFile]
) -> list[DataFile]:
    """Return the files at `settings.path`, if any. `files` are those under `data_directory`."""
    location = parse_path(settings.path)
    if not (is_url(settings.path) or location.is_absolute()):
        if not data_directory:
            return []
        location = data_directory / settings.folder / settings.path

    def select_files(directory: StoragePath) -> list[DataFile]:
        return [file for file in files if f"{file.path}/".startswith(f"{str(directory).rstrip('/')}/")]

    if matches := select_files(location):
        return matches
    if location.is_dir():
        return [
            replace(file, root=location.parent, name=f"{location.name}/{file.name}".removesuffix("/."))
            for file in list_files(location)
        ]
    if location.is_file():
        return [stat_file(location.parent, location.name)]
    table = normalize_name(location.name)
    return group_files_by_table(select_files(location.parent), [table])[table]


class ScoreReader(Reader):
    def __init__(
        self, name: str, settings: ScoreFile, data_directory: StoragePath | None, files: Sequence[DataFile]
    ) -> None:
        """Raises BedwatchError if `settings` name a file or a column that does not exist."""
        self._name, self._settings = name, settings
        matches = find_score_files(settings, data_directory, files)
        if not (matches or settings.optional):
            raise BedwatchError(
                f"{SOURCE_PREFIX}{name}: no file at {settings.path}; a relative `path` is under the data directory"
            )
        self.claimed_names = {file.name for file in matches if file.root == data_directory}
        matches = [replace(file, encoding=settings.encoding) for file in matches]
        self.tables = {SOURCE_PREFIX + name: matches} if matches else {}
        for file in matches[:1]:
            read_header(file, settings.list_file_columns())
        # `settings` holds the keys of both a source and its table, with the same meanings.
        self._table = Table.model_construct(**{key: value for key, value in settings if key in Table.model_fields})
        self._source = MappedSource.model_construct(
            **{key: value for key, value in settings if key in MappedSource.model_fields}
        )

    def list_splits(self, table: str, file: DataFile) -> Iterable[FileSplit]:
        return split_table_file(file, self._settings.list_file_columns())

    def list_tables_beyond_stays(self) -> list[str]:
        """With `at_hours`, every shorter stay's score is after its end."""
        return list(self.tables) if self._settings.beyond_stays or not self._settings.time else []

    def read(self, table: str, splits: Sequence[tuple[int, FileSplit]]) -> Iterator[StagedRows]:
        for location, rows in read_batches(splits, self._settings.list_file_columns()):
            staged = StagedRows()
            rows = apply_row_filters(record_read_rows(rows, staged), self._table, staged)
            if len(rows):
                with prefix_errors(location):
                    self._map_rows(rows, staged)
            yield staged

    def _map_rows(self, source_rows: pl.DataFrame, staged: StagedRows) -> None:
        settings, value = self._settings, pl.col("value")
        source_rows = source_rows.with_columns(
            pl.when(~match_pattern(source_rows[name], pattern)).then(name) for name, pattern in settings.blanks.items()
        )
        batch = MappedBatch(source_rows, self._table, self._source)
        text = batch.get_text(settings.score)
        if settings.scale != "percent" and text.str.ends_with("%").any():
            raise AmbiguousValuesError(f"in {settings.score}, scores end with %; set `scale: percent`")
        rows = batch.build_rows(
            name=pl.lit(self._name),
            observed=batch.get_available_time(settings.time, ()),
            text=text,
            value=batch.parse_number(settings.score),
        ).with_columns(available="observed")
        rows = staged.reject_rows(rows, "no_value", pl.col("text").is_null())
        rows = staged.reject_rows(rows, "not_a_number", value.is_null(), pl.col("text"))
        if full_scale := FULL_SCALES.get(settings.scale or "points"):
            rows = staged.reject_rows(rows, "implausible_score", ~value.is_between(0, full_scale), pl.col("text"))
        staged.add_rows("external_scores", require_id_and_times(rows, ["available"] * bool(settings.time), staged))


def pack_scores(
    staged: StagedRows, stays: pl.DataFrame, study: Study, zoned_sources: Sequence[tuple[BaseSource, pl.Series]]
) -> pa.Table:
    """Return a row of EXTERNAL_SCORES for each score, stay and second. The other rows are added to the rejects.

    Of several scores before the stay's start, the latest counts, from hour 0. Of different scores at one time, the
    highest counts, so that the result does not depend on the order of the rows.
    """
    if (rows := staged.get_rows("external_scores")).is_empty():
        return EXTERNAL_SCORES.empty_table()
    fixed_seconds = {
        name: round(score.at_hours * 3600)
        for name, score in study.external_scores.items()
        if score.at_hours is not None
    }
    second = pl.col("name").replace_strict(fixed_seconds, default=pl.col("available"), return_dtype=pl.Int64)
    rows = to_stay_seconds(rows, stays, staged, zoned_sources).with_columns(observed=second, available=second)
    rows = filter_to_stay(rows, find_last_seconds(stays, [rows], study.limits), study.limits, staged)
    rows = rows.with_columns(second=pl.col("available").clip(0)).sort(
        "name", "stay", "available", "value", "file", "row", descending=[False, False, True, True, False, False]
    )
    for reason, key in (
        ("duplicate", ["available", "value"]),
        ("conflicting_score", ["available"]),
        ("superseded", ["second"]),
    ):
        rows = staged.reject_rows(rows, reason, ~pl.struct("name", "stay", *key).is_first_distinct())
    staged.count_rows("kept", rows)
    rows = rows.sort("name", "stay", "second")
    scores = stays.select(*ID_COLUMNS, "started_at")[rows["stay"]].with_columns(
        score=rows["name"],
        hours=rows["second"] / 3600,
        scored_for=pl.col("started_at") + pl.duration(seconds=pl.lit(rows["second"])),
        value=rows["value"],
    )
    return conform_table(scores.to_arrow(), EXTERNAL_SCORES)
