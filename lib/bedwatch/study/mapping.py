"""The settings of each source format."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from bedwatch.study.patterns import Column, Columns, Encoding, Pattern, Zone
from bedwatch.study.section import Section, add_setting, format_unknown_name
from bedwatch.study.tables import (
    ICU_TRANSFER,
    AnyTable,
    EventTable,
    LocationTable,
    MeasurementTable,
    StayTable,
    TimedTable,
)

SEPSIS_LABEL = "sepsis_label"
DateOrder = Literal["dmy", "mdy", "ymd"]
NumericDates = Literal["excel", "excel_1904", "sas", "unix", "none"]


class BaseSource(Section):
    folder: str = ""
    """The source's subdirectory under the data directory."""
    decimal: Literal[".", ","] | None = None
    """Needed only if the values are ambiguous, such as 1,234."""
    date_order: DateOrder | None = None
    """Needed only if the dates are ambiguous, such as 01/02/2020."""
    numeric_dates: NumericDates | None = None
    """The epoch and unit of numeric times such as 44259.375; `none` rejects such rows."""
    encoding: Encoding | None = None
    """Needed only for text other than UTF-8, UTF-16 and Windows-1252, or whose first 4 MiB do not show which."""
    timezone: Zone | None = None
    """The zone of its times that carry no offset. By default that of the row's stay, or else UTC."""
    hospital_timezones: dict[str, Zone] = {}
    """Overrides `timezone` per hospital."""

    def list_events(self) -> list[str]:
        return []

    def list_patient_tables(self) -> list[str]:
        """Return the names of the tables whose rows can be assigned to a stay by patient and time."""
        return []


class Jdbc(Section):
    url: str
    user: str | None = None
    password_env: str | None = None
    """The environment variable that holds the password."""
    options: dict[str, str] = {}
    """Further options of Spark's JDBC reader."""
    tables: dict[
        Column,
        Annotated[dict[str, str], BeforeValidator(lambda raw: raw if isinstance(raw, dict) else {"dbtable": raw})],
    ] = {}
    """A table's name in the database, if it has another, or its own options, such as `query` or `partitionColumn`."""
    update_times: dict[Column, Column] = {}
    """For a table, the column with each row's last update. An ingest then reads only the days that have changed."""


class MappedSource(BaseSource):
    hospital_id: str | None = None
    """The default for rows without a hospital id."""
    youngest_age_years: float | None = Field(default=None, ge=0, lt=100)
    """Resolves the century of a two-digit birth year: 0 reads `20` in 2021 as an infant, 18 as a centenarian."""
    unquoted: Columns = []
    """Tables whose tab- or bar-separated files have no quoting, so that a quotation mark is an ordinary character."""
    ignore: Columns = []
    """Tables of the extract that are deliberately not read."""
    type_field: str | None = add_setting(None, pattern=r"^\w+$")
    """The member that names a JSON record's type. An NDJSON file then belongs to that table, whatever its name."""
    tables: dict[Column, AnyTable] = Field(min_length=1)

    def list_events(self) -> list[str]:
        tables = self.tables.values()
        events = [name for table in tables if isinstance(table, EventTable | MeasurementTable) for name in table.events]
        return events + [ICU_TRANSFER] * any(isinstance(table, LocationTable) and table.care for table in tables)

    def list_variables(self) -> list[str]:
        tables = [table for table in self.tables.values() if isinstance(table, MeasurementTable)]
        return [name for table in tables for name in table.list_variables()]

    def list_patient_tables(self) -> list[str]:
        return [name for name, table in self.tables.items() if isinstance(table, TimedTable) and table.patient]

    def list_stay_tables(self) -> list[StayTable]:
        return [table for table in self.tables.values() if isinstance(table, StayTable)]


class TablesSource(MappedSource):
    format: Literal["tables"]
    jdbc: Jdbc | None = Field(default=None, exclude=True)
    """Its tables are in a database. A URL can hold a password, so this is never stored."""

    @model_validator(mode="after")
    def _validate_update_times(self) -> Self:
        tables = self.tables.items()
        names = {table.from_table or name for name, table in tables}
        dictionaries = {lookup.table for _, table in tables for lookup in table.lookups}
        dictionaries |= {table.from_table or name for name, table in tables if getattr(table, "drug_code", None)}
        for name in self.jdbc.update_times if self.jdbc else ():
            if name in dictionaries:
                raise ValueError(f"jdbc.update_times cannot have {name}: a lookup or `drug_code` needs all of its rows")
            if name not in names:
                raise ValueError(f"jdbc.update_times: {format_unknown_name('table', name, names)}")
        return self


class MedsSource(MappedSource):
    """All its `tables` share the one stream of events: the first whose `only` matches a row takes it."""

    EVENT_TABLE: ClassVar[str] = "data"
    """The name under which its rows are counted."""

    format: Literal["meds"]
    stay_codes: dict[Literal["admission", "discharge", "birth", "death", "sex", "race"], Pattern] = Field(min_length=5)
    """The events that make up the table of stays."""


class PhysioNet2019Source(MappedSource):
    format: Literal["physionet2019"]

    def list_events(self) -> list[str]:
        return [SEPSIS_LABEL]


class PhysioNet2012Source(BaseSource):
    format: Literal["physionet2012"]
    parameters: dict[str, tuple[str, str]]
    """Each parameter's variable and unit."""

    def list_variables(self) -> list[str]:
        return [variable for variable, _ in self.parameters.values()]


Signal = Literal[
    "heart_rate", "respiratory_rate", "spo2", "perfusion_index", "mean_pressure", "cuff_mean_pressure", "beat_interval"
]


class MonitorSource(BaseSource):
    """Archives vary from file to file, so columns are found by patterns, which must match a full normalized name."""

    format: Literal["monitors"]
    files: Pattern = "."
    """Matches the paths, under the data directory, of the recordings."""
    stay_in_name: Pattern
    """For a file without a stay column: finds the group `stay`, and `hospital` if it has one, in the path."""
    own_stays: bool = False
    """There is no table of stays: each recording is one, which starts with its first row."""
    whole_stays: bool = add_setting(False)
    """With `own_stays`: the recordings are finished. A stay runs from its earliest time, elapsed too, to its latest."""
    stay: Pattern
    hospital: Pattern
    time: Pattern
    """A timestamp. Without an offset it is in the zone of the stay's hospital."""
    elapsed: dict[Literal["seconds", "minutes", "hours"], Pattern]
    """The alternative to `time`: the time since the stay's start."""
    code: Pattern
    value: Pattern
    unit: Pattern
    """The columns of a long file."""
    signals: dict[Signal, Pattern]
    """Each signal's column in a wide file, code in a long one, or name in WFDB."""
    units: dict[Signal, str] = {}
    """A signal's unit where the file gives none, if it is not the dictionary's."""

    @field_validator("stay_in_name")
    @classmethod
    def _validate_stay_group(cls, pattern: str) -> str:
        if "stay" not in re.compile(pattern).groupindex:
            raise ValueError("stay_in_name requires a named group (?P<stay>...)")
        return pattern

    @model_validator(mode="after")
    def _validate_whole_stays(self) -> Self:
        if self.whole_stays and not self.own_stays:
            raise ValueError("whole_stays needs own_stays; a table of stays gives their starts and ends")
        return self

    def list_variables(self) -> list[str]:
        return list(self.signals)


Source = Annotated[
    TablesSource | MedsSource | PhysioNet2012Source | PhysioNet2019Source | MonitorSource, Field(discriminator="format")
]
