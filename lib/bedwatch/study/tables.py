"""How one table of an extract maps to stays, results, drug orders, moves or events."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from bedwatch.study.patterns import ArrayPaths, Column, Columns, Condition, JsonPaths, Pattern, normalize_name
from bedwatch.study.section import Section, add_setting

ICU_TRANSFER = "unplanned_icu_transfer"
BLOOD_GAS_DELAY_MINUTES, LABORATORY_DELAY_MINUTES = 15.0, 240.0
PATH = "file_path"
"""A column that every table has: its file's path under the data directory."""
ANCESTOR_DEPTH = "ancestor_depth"
"""A column of a lookup with `parent`: the number of links from a row to the ancestor that it resolves to."""


def list_group_columns(parts: dict[str, str]) -> list[str]:
    """Return the columns that the named groups of the patterns in `parts` become."""
    return [normalize_name(group) for pattern in parts.values() for group in re.compile(pattern).groupindex]


def _validate_path_roots(paths: dict[str, list[str]], for_each: list[str]) -> None:
    for name, column_paths in paths.items():
        if not for_each and any(path.startswith("@") for path in column_paths):
            raise ValueError(f"the path of {name} starts with @, but there is no `for_each`; start it with $")


class Lookup(Section):
    table: Column
    """The dictionary table."""
    key: Column
    """Its key column."""
    by: Column | None = None
    """The column that refers to the key, if it has another name."""
    columns: dict[Column, Column]
    """The dictionary's columns that the mapping uses: a list, or `new_name: column`."""
    only: Condition = {}
    """The dictionary's rows that count: those where all of these match."""
    first_by: Column | None = None
    """A time column. Of several rows for a key, the earliest counts; without this, they must agree."""
    optional: bool = False
    """An extract may lack the dictionary."""
    optional_columns: Columns = []
    """Columns that the dictionary may lack."""
    default_to_key: bool = False
    """Where the dictionary lacks a key, its columns hold that key instead of being empty."""
    paths: dict[Column, JsonPaths] = add_setting({})
    parts: dict[Column, Pattern] = add_setting({})
    """As for a table."""
    last_by: Column | None = add_setting(None)
    """Like `first_by`, but the latest row counts."""
    parent: Column | None = add_setting(None)
    """The key of a row's parent. A key then resolves to its highest ancestor, or itself, that passes `only`."""
    parent_shares: Columns = add_setting([])
    """A `parent` counts only if it equals its child in these columns."""
    must_equal: dict[Column, Column] = add_setting({})
    """For a column of the table, one of `columns`. A row in which both have values and they differ has no match."""

    @field_validator("columns", mode="before")
    @classmethod
    def _parse_columns(cls, value: Any) -> Any:
        value = [value] if isinstance(value, str) else value
        return {name: name for name in value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if self.first_by and self.last_by:
            raise ValueError("give `first_by` or `last_by`, not both")
        if self.parent_shares and not self.parent:
            raise ValueError("`parent_shares` needs `parent`")
        for name in set(self.must_equal.values()) - set(self.columns):
            raise ValueError(f"`must_equal` names {name}, which is not one of the lookup's `columns`")
        _validate_path_roots(self.paths, [])
        return self

    def list_mapped_columns(self) -> list[str]:
        columns = [self.key, *self.columns.values(), *self.only, self.first_by, self.last_by, self.parent]
        derived = ANCESTOR_DEPTH if self.parent else None
        return [name for name in dict.fromkeys([*columns, *self.parent_shares]) if name and name != derived]

    def list_file_columns(self) -> list[str]:
        derived = list_group_columns(self.parts)
        return [name for name in dict.fromkeys([*self.list_mapped_columns(), *self.parts]) if name not in derived]


class Table(Section):
    stay: Column | None = None
    hospital: Column | None = None
    from_table: Column | None = None
    """Read the files of this other table, for a table whose rows hold several record types."""
    optional: bool = False
    """An extract may lack the table."""
    optional_columns: Columns = []
    """Columns that an extract may lack. Any other missing column is an error."""
    blanks: Condition = {}
    """Sentinel values that mean null, such as -1."""
    parts: dict[Column, Pattern] = {}
    """For a column, or `file_path`, a pattern whose named groups become columns."""
    lookups: list[Lookup] = []
    only: Condition = {}
    """Keeps the rows where all of these match."""
    unless: Condition = {}
    """Leaves out the rows where any of these matches."""
    offsets: Literal["seconds", "minutes", "hours", "days"] | None = None
    """Its times are numbers of this unit since the stay's start."""
    time_is_valid: dict[Column, Column] = {}
    """For a time column, a flag column that is 0 where only the date is right."""
    midnight_is_a_date: bool = False
    """The source writes 00:00:00 for an unknown time, which is then taken as the day's end."""
    beyond_stays: bool = False
    """It also covers time outside the stays, so many such rows do not indicate a mapping error."""
    paths: dict[Column, JsonPaths] = add_setting({})
    """For NDJSON files: each column's JSONPath, or several whose matches are joined by spaces."""
    for_each: ArrayPaths = add_setting([])
    """A record gives a row for each element that these select, which a path that starts with @ refers to."""

    @model_validator(mode="after")
    def _validate_paths(self) -> Self:
        _validate_path_roots(self.paths, self.for_each)
        return self

    def list_mapped_columns(self) -> list[str | None]:
        return [self.stay, self.hospital, *self.time_is_valid.values(), *self.only, *self.unless]

    def list_optional_columns(self) -> list[str]:
        return self.optional_columns

    def list_code_columns(self) -> list[str]:
        """Return the columns in which `NA` can mean sodium instead of null."""
        return []

    def list_file_columns(self) -> list[str]:
        """Return the columns to read from the table's files: those that no lookup or pattern derives."""
        required = [*self.list_mapped_columns(), *self.blanks, *self.parts]
        required += [name for lookup in self.lookups for name in (lookup.by or lookup.key, *lookup.must_equal)]
        derived = {PATH, *(column for lookup in self.lookups for column in lookup.columns)}
        derived |= set(list_group_columns(self.parts))
        return [column for column in dict.fromkeys(required) if column and column not in derived]


class TimedTable(Table):
    """A table whose rows each belong to a stay, by `stay` or else by `patient` and the row's time."""

    patient: Column | None = add_setting(None)
    """A row without a `stay` belongs to this patient's ongoing stay, or else to one that is about to start."""

    @model_validator(mode="after")
    def _validate_id_columns(self) -> Self:
        if not (self.stay or self.patient):
            raise ValueError("give `stay`, `patient` or both")
        if self.patient and self.offsets:
            raise ValueError("`patient` needs calendar times, but `offsets` is set; give only `stay`")
        return self

    def list_mapped_columns(self) -> list[str | None]:
        return [*super().list_mapped_columns(), self.patient]


class StayTable(Table):
    stay: Column
    holds: Literal["stays"]
    patient: Column
    start: Columns = []
    end: Columns = []
    age: dict[Literal["years", "months", "weeks", "days", "hours"], Column] = {}
    birth: Columns = []
    birth_year: Column | None = None
    """`birth` or `birth_year` gives the age where no `age` column does."""
    age_in_year: Column | None = None
    """`age` is that in this calendar year, and the years from it to the stay's start are added."""
    sex: Column | None = None
    sexes: dict[Literal["female", "male"], Pattern] = {
        "female": "^(f|female|woman|girl)$",
        "male": "^(m|male|man|boy)$",
    }
    race: Column | None = None
    unit_type: Column | None = None
    unit: Columns = add_setting([])
    bed: Columns = add_setting([])
    """The unit's name and the bed, from the stay's start until its first move: the first non-blank column of each."""
    gestation_weeks: Column | None = None
    birth_weight_g: Column | None = None
    disposition: Column | None = None
    """Where this is blank, and nothing shows a death, the outcome is unknown."""
    died: Condition = {}
    survived: Condition = {}
    """With this, only the stays that it matches are survivors. `^$` matches a blank."""
    still_admitted: Condition = {}
    """The patient had not left when the extract was made, so `end` is no discharge."""
    died_at: Column | None = None
    """The time of death of stays that match `died`, if it is not the stay's end."""
    death_record: Columns = []
    """The time of a patient's death, in hospital or not. Without a `disposition`, a blank means survival."""
    outcome_unknown: Condition = {}
    transferred: Condition = {}
    """The patient left for another hospital, so what followed is unknown."""

    @model_validator(mode="after")
    def _validate_required_fields(self) -> Self:
        if not (self.start or self.offsets):
            raise ValueError("give `start`, or `offsets` if the times are not on a calendar")
        if self.disposition and not (self.died or self.death_record):
            raise ValueError("give `died`, or every disposition would count as survival")
        return self

    def list_mapped_columns(self) -> list[str | None]:
        columns = [self.patient, *self.start, *self.end, self.sex, self.race, self.unit_type, self.disposition]
        columns += [self.gestation_weeks, self.birth_weight_g, *self.age.values(), *self.birth, self.birth_year]
        columns += [self.died_at, *self.death_record, *self.died, *self.outcome_unknown, *self.transferred]
        columns += [self.age_in_year, *self.survived, *self.still_admitted, *self.unit, *self.bed]
        return [*super().list_mapped_columns(), *columns]


class Care(Section):
    column: Columns = Field(min_length=1)
    """The patterns search the text of all of these."""
    settings: dict[Literal["unknown", "nicu", "icu", "other", "ward"], Pattern]
    """The first pattern that matches counts. `other` is the emergency department, theatre and the like."""


class LocationTable(TimedTable):
    """A row for each move. One from a ward straight to intensive care is the event ICU_TRANSFER, unless planned."""

    holds: Literal["locations"]
    start: Columns = Field(min_length=1)
    care: Care | None = None
    """Without it, the moves appear in `locations`, and change no feature or outcome."""
    unit: Columns = add_setting([])
    """The unit's name: the first non-blank of these. By default the text of `care.column`."""
    bed: Columns = add_setting([])
    planned: Condition = {}

    @model_validator(mode="after")
    def _validate_unit(self) -> Self:
        if not (self.care or self.unit):
            raise ValueError("give `care`, `unit` or both")
        return self

    def list_mapped_columns(self) -> list[str | None]:
        columns = [*self.start, *(self.care.column if self.care else ()), *self.unit, *self.bed, *self.planned]
        return [*super().list_mapped_columns(), *columns]


class EventTable(TimedTable):
    holds: Literal["events"]
    observed: Columns = Field(min_length=1)
    code: Columns = Field(min_length=1)
    events: dict[str, Pattern] = Field(min_length=1)
    """Each event's pattern for `code`."""

    def list_mapped_columns(self) -> list[str | None]:
        return [*super().list_mapped_columns(), *self.code, *self.observed]


class MeasurementTable(TimedTable):
    holds: Literal["measurements"]
    observed: Columns = Field(min_length=1)
    """When it was measured: the first non-blank of these."""
    available: Columns = []
    """When staff could see it: the latest of these, and never before `observed`."""
    available_is_optional: bool = add_setting(False)
    """A row whose `available` is blank is not rejected, but read as in a table without `available`."""
    laboratory_delay_minutes: float | None = Field(default=None, ge=0, le=20_000)
    """Without `available`, a laboratory's results count this long after `observed`, and all others at once."""
    blood_gas_delay_minutes: float | None = Field(default=None, ge=0, le=20_000)
    """The delay of blood gases. By default `laboratory_delay_minutes` if that is set, or else 15."""
    timed_when_reported: Condition = {}
    """Marks rows whose `observed` is the time of their report, and which therefore take no delay."""
    specimen: Column | None = None
    """A laboratory result counts only where this is blank or names blood, plasma or serum."""
    negated: Condition = {}
    """Marks rows whose value has the opposite sign, as a base deficit does."""
    columns: dict[Column, tuple[str, str | None]] = {}
    """For a wide table: each column's variable, or `[variable, unit]`. `first|second` takes whichever fits."""
    code: Columns = []
    value: Columns = []
    unit: Columns = []
    """For a long table: the first non-blank column of each."""
    codes: dict[str, Pattern] = {}
    """Each variable's pattern for `code`. `first/second` takes values such as 120/80."""
    standard_codes: bool = False
    """After `codes`, also take the dictionary's LOINC codes and common names."""
    code_suffix: Pattern = ""
    """Words that may follow any pattern that ends in `$`."""
    default_units: dict[str, str] = {}
    """A variable's unit in rows that give none."""
    hospital_units: dict[str, dict[str, str]] = {}
    """Overrides `default_units` per hospital."""
    care: Care | None = None
    events: dict[str, Pattern] = {}
    """Codes whose rows are events, whatever their value: a blood culture, say."""

    @field_validator("columns", mode="before")
    @classmethod
    def _parse_columns(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: (spec, None) if isinstance(spec, str) else spec for name, spec in value.items()}

    @model_validator(mode="after")
    def _validate_layout(self) -> Self:
        is_long = self.code and self.value and (self.codes or self.standard_codes or self.events)
        if (self.code or self.value or self.events) if self.columns else not is_long:
            raise ValueError("give `code`, `value` and `codes` for a long table, or `columns` for a wide one")
        if self.hospital_units and not self.hospital:
            raise ValueError("`hospital_units` needs `hospital`, which a lookup in the table of stays can give")
        return self

    def list_mapped_columns(self) -> list[str | None]:
        columns: list[str | None] = [*self.code, *self.value, *self.unit, *self.columns]
        columns += [*(self.care.column if self.care else ()), self.specimen, *self.negated, *self.timed_when_reported]
        return [*super().list_mapped_columns(), *columns, *self.observed, *self.available]

    def list_code_columns(self) -> list[str]:
        return self.code

    @property
    def requires_available(self) -> bool:
        """Whether every row must have a reporting time, so that no delay is assumed."""
        return bool(self.available) and not self.available_is_optional

    def get_delay_minutes(self) -> tuple[float, float]:
        """Return the assumed delay of blood gases, and that of other laboratory results."""
        if self.requires_available:
            return 0, 0
        if self.laboratory_delay_minutes is None:
            blood_gas, laboratory = BLOOD_GAS_DELAY_MINUTES, LABORATORY_DELAY_MINUTES
        else:
            blood_gas = laboratory = self.laboratory_delay_minutes
        return blood_gas if self.blood_gas_delay_minutes is None else self.blood_gas_delay_minutes, laboratory

    def list_variables(self) -> list[str]:
        specs = [*self.codes, *(variable for variable, _ in self.columns.values()), *self.default_units]
        specs += [name for units in self.hospital_units.values() for name in units]
        return [name for names in specs for name in re.split("[/|]", names)]


class DrugOrderTable(TimedTable):
    holds: Literal["drug_orders"]
    drug: Columns = Field(min_length=1)
    start: Columns = Field(min_length=1)
    stop: Columns = []
    """The earliest of these ends the order."""
    available: Columns = []
    """When staff could see the order: the latest of these, and never before `start`."""
    ongoing: Condition = {}
    """Marks infusions and repeating orders, which run until stopped. Others last an hour unless a stop comes."""
    is_stop: Condition = {}
    """Marks rows that are not orders, but end the drug's running ones at `start`."""
    order_id: Column | None = None
    """A row that `is_stop` ends only the order with its id, if there is one."""
    route: Columns = ["route"]
    """With the drug's name, this shows whether the order is systemic. The default column is optional."""
    drug_code: Column | None = None
    """An order whose name is blank or unknown is for the drug that the table's other orders with this code name."""
    rate: Column | None = add_setting(None)
    rate_unit: Column | None = add_setting(None)
    """An infusion's rate from `start`: a result of <drug>_rate or <drug>_absolute_rate, whichever has its unit."""

    @model_validator(mode="after")
    def _validate_rate(self) -> Self:
        if bool(self.rate) != bool(self.rate_unit):
            raise ValueError("give both `rate` and `rate_unit`, or neither")
        return self

    def list_optional_columns(self) -> list[str]:
        return self.optional_columns + ([] if "route" in self.model_fields_set else self.route)

    def list_mapped_columns(self) -> list[str | None]:
        columns = [*self.drug, *self.start, *self.stop, *self.available, *self.ongoing, *self.is_stop]
        return [
            *super().list_mapped_columns(),
            *columns,
            *self.route,
            self.order_id,
            self.drug_code,
            self.rate,
            self.rate_unit,
        ]


AnyTable = Annotated[
    StayTable | MeasurementTable | DrugOrderTable | LocationTable | EventTable, Field(discriminator="holds")
]
