"""The reader for PhysioNet 2012: one file per stay, with static parameters and measurements in the same columns."""

from collections.abc import Iterator, Sequence

import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.ingest.cells import get_decimal_mark, to_number, to_text
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.file_rows import read_batches, read_header
from bedwatch.ingest.files import DataFile, FileSplit, validate_formats
from bedwatch.ingest.reader import Reader, prefix_errors, record_read_rows
from bedwatch.ingest.times import from_epoch_seconds
from bedwatch.ingest.units import convert_units
from bedwatch.study.mapping import PhysioNet2012Source
from bedwatch.study.settings import Study

HOSPITAL = "physionet2012"
RECORDED_HOURS = 48
# The outcome files' other columns, such as SOFA and the length of stay, are not known at the bedside: never read them.
_COLUMNS = {"records": ["time", "parameter", "value"], "outcomes": ["recordid", "in_hospital_death"]}
_STATIC_PARAMETERS = ["recordid", "age", "gender", "icutype"]
_UNIT_TYPES = {1.0: "coronary", 2.0: "cardiac surgery", 3.0: "medical", 4.0: "surgical"}


class PhysioNet2012Reader(Reader):
    def __init__(self, source: PhysioNet2012Source, study: Study, files: Sequence[DataFile]) -> None:
        self._source = source
        self._variables = study.variables
        self.tables = {
            "records": [file for file in files if file.stem.isdigit()],
            "outcomes": [file for file in files if file.stem.startswith("outcomes")],
        }
        if not self.tables["records"]:
            raise BedwatchError("no PhysioNet 2012 records, such as set-a/132539.txt, under the data directory")
        self.claimed_names = {file.name for group in self.tables.values() for file in group}
        for table, group in self.tables.items():
            validate_formats(group)
            for file in group[:1]:
                read_header(file, _COLUMNS[table])

    def read(self, table: str, splits: Sequence[tuple[int, FileSplit]]) -> Iterator[StagedRows]:
        stems = {file: split.file.stem for file, split in splits}
        for _, rows in read_batches(splits, _COLUMNS[table], code_columns=["parameter"]):
            entries = StagedRows()
            rows = record_read_rows(rows, entries)
            with prefix_errors(f"the PhysioNet 2012 {table}"):
                if table == "outcomes":
                    self._map_outcomes(rows, entries)
                else:
                    self._map_records(rows, stems, entries)
            yield entries

    def _map_outcomes(self, rows: pl.DataFrame, entries: StagedRows) -> None:
        flags = to_number(rows["in_hospital_death"], get_decimal_mark(rows, self._source.decimal))
        died = flags.replace_strict({0.0: False, 1.0: True}, default=None)
        rows = rows.with_columns(hospital_id=pl.lit(HOSPITAL), stay_id=to_text(rows["recordid"]), died=died)
        entries.add_rows(
            "deaths", entries.reject_rows(rows, "no_value", pl.col("died").is_null(), pl.col("in_hospital_death"))
        )

    def _map_records(self, rows: pl.DataFrame, file_stems: dict[int, str], entries: StagedRows) -> None:
        rows = rows.with_columns(
            key=pl.col("parameter").str.to_lowercase().fill_null(""),
            text=to_text(rows["value"]),
            value=to_number(rows["value"], get_decimal_mark(rows, self._source.decimal)),
            hospital_id=pl.lit(HOSPITAL),
        )
        record_id = pl.col("text").filter(pl.col("key") == "recordid").first().over("file")
        rows = rows.with_columns(stay_id=record_id.fill_null(pl.col("file").replace_strict(file_stems)))
        entries.add_rows("stays", _build_stays(rows))
        is_static = pl.col("key").is_in(_STATIC_PARAMETERS)
        entries.count_rows("kept", rows.filter(is_static))

        parameters = pl.DataFrame(
            [(name.casefold(), *variable_and_unit) for name, variable_and_unit in self._source.parameters.items()],
            ["key", "variable", "unit"],
            orient="row",
        )
        rows = rows.filter(~is_static).join(parameters, on="key", how="left")
        rows = entries.exclude_rows(rows, pl.col("variable").is_null(), pl.col("parameter"))
        rows = entries.reject_rows(rows, "no_value", pl.col("text").is_null() | (pl.col("value") == -1))
        rows = entries.reject_rows(rows, "not_a_number", pl.col("value").is_null(), pl.col("text"))

        time_parts = pl.col("time").str.extract_groups(r"^(\d{1,6}):([0-5]\d)(?::([0-5]\d))?$").struct
        hours, minutes, seconds = (time_parts.field(group).cast(pl.Int64) for group in "123")
        rows = rows.with_columns(seconds=hours * 3600 + minutes * 60 + seconds.fill_null(0))
        rows = entries.reject_rows(rows, "unreadable_time", pl.col("seconds").is_null(), pl.col("time"))
        rows = rows.with_columns(
            observed=from_epoch_seconds(pl.col("seconds")), available=from_epoch_seconds(pl.col("seconds"))
        )
        entries.add_rows("measurements", convert_units(rows, self._variables, entries))


def _build_stays(rows: pl.DataFrame) -> pl.DataFrame:
    statics = (pl.col("value").filter(pl.col("key") == key).max().alias(key) for key in _STATIC_PARAMETERS[1:])
    return (
        rows.group_by("file", "hospital_id", "stay_id")
        .agg(pl.col("row").min(), *statics)
        .with_columns(
            rows=0,  # `_map_records` counts the rows of static parameters
            patient_id="stay_id",
            zone=pl.lit("UTC"),
            has_calendar=False,
            start=from_epoch_seconds(pl.lit(0, pl.Int64)),
            end=from_epoch_seconds(pl.lit(RECORDED_HOURS * 3600, pl.Int64)),
            age_years=pl.when(pl.col("age").is_between(0, 120)).then(pl.col("age")),
            sex=pl.col("gender").replace_strict({0.0: "female", 1.0: "male"}, default=None),
            unit_type=pl.col("icutype").replace_strict(_UNIT_TYPES, default=None),
        )
    )
