"""The reader for PhysioNet 2019: one file per stay, whose time span comes from its first and last rows."""

from collections.abc import Iterable, Sequence

import polars as pl

from bedwatch.ingest.cells import get_decimal_mark, to_number
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.files import DataFile, FileSplit, split_file
from bedwatch.ingest.mapped_files import MappedReader
from bedwatch.ingest.times import from_epoch_seconds
from bedwatch.study.mapping import SEPSIS_LABEL

_TABLE = "hours"
_STAY_COLUMNS = ["iculos", "age", "gender", "unit1", "unit2", "sepsislabel"]


class PhysioNet2019Reader(MappedReader):
    def list_splits(self, table: str, file: DataFile) -> Iterable[FileSplit]:
        """A stay's time span needs all rows of its text file."""
        return split_file(file)

    def _assign_files(self, files: Sequence[DataFile], grouped: dict[str, list[DataFile]]) -> dict[str, list[DataFile]]:
        return {_TABLE: [file for file in files if file.stem[0] == "p" and file.stem[1:].isdigit()]}

    def _list_columns(self, table: str) -> tuple[list[str], list[str]]:
        columns, optional = super()._list_columns(table)
        return list(dict.fromkeys([*columns, *_STAY_COLUMNS])), [*optional, "sepsislabel"]

    def _map_batch(self, table: str, rows: pl.DataFrame, entries: StagedRows) -> None:
        rows, mapping = self._prepare_rows(table, rows), self.source.tables[table]
        self._mapper.map_rows(rows, mapping, entries)
        numbers = [to_number(rows[name], get_decimal_mark(rows, self.source.decimal)) for name in _STAY_COLUMNS]
        hospital = pl.col(mapping.hospital) if mapping.hospital else pl.lit(None, pl.String)
        hours = rows.select("file", "row", *numbers, hospital_id=hospital, stay_id=str(mapping.stay), rows=0)
        hours = hours.with_columns(second=(pl.col("iculos") * 3600).clip(0, 1e9).cast(pl.Int64)).drop_nulls("second")
        stays = hours.group_by("file", "hospital_id", "stay_id", "rows").agg(
            pl.col("row").min(),
            pl.col("age", "gender", "unit1", "unit2", "sepsislabel").max(),
            recorded_from=pl.col("second").min(),
            last=pl.col("second").max(),
            labelled=pl.col("second").filter(sepsislabel=1).min(),
        )
        stays = stays.with_columns(
            patient_id="stay_id",
            zone=pl.lit("UTC"),
            has_calendar=False,
            start=from_epoch_seconds(pl.lit(0, pl.Int64)),
            end=from_epoch_seconds(pl.col("last")),
            age_years="age",
            sex=pl.col("gender").replace_strict({0.0: "female", 1.0: "male"}, default=None),
            unit_type=pl.when(unit1=1).then(pl.lit("medical")).when(unit2=1).then(pl.lit("surgical")),
            # Labels are valid until the record ends. Without labels, the stay's outcome is unknown.
            transferred=pl.when(pl.col("sepsislabel").is_not_null()).then(False),
        )
        stays = stays.with_columns(pl.col("hospital_id").fill_null(self.source.hospital_id or "unknown"))
        entries.add_rows("stays", stays)
        onset = from_epoch_seconds(pl.col("labelled"))
        septic = stays.drop_nulls("labelled").with_columns(name=pl.lit(SEPSIS_LABEL), observed=onset, available=onset)
        entries.add_rows("events", septic)
