"""A study's settings: data sources, cohort, features and models."""

from collections.abc import Collection, Iterable
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializeAsAny, field_validator, model_validator

from bedwatch.errors import BedwatchError
from bedwatch.schemas import DEATH, MONITOR_FEATURE_TABLES, PERIOD_FEATURES
from bedwatch.study.drug_routes import DrugRoutes
from bedwatch.study.external_scores import ExternalScore
from bedwatch.study.mapping import BaseSource, MappedSource, MonitorSource, Source, TablesSource
from bedwatch.study.model_plugins import load_model_class
from bedwatch.study.monitoring import Monitoring
from bedwatch.study.outcome_definitions import DefinitionSettings
from bedwatch.study.section import Section, add_setting, format_unknown_name
from bedwatch.study.targets import Target
from bedwatch.study.tracking import MlflowSettings
from bedwatch.study.variables import Variable, validate_derived_variables, validate_result_name

Identifier = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]
Protocol = Literal["prospective", "published"]
StreamSignal = Literal["heart_rate", "respiratory_rate", "spo2", "mean_pressure", "cuff_mean_pressure"]
DEFAULT_ALARM_BUDGET, DEFAULT_PERIOD_HOURS = 20, 6


class Limits(Section):
    hours_before_start: float = Field(default=24, ge=0)
    """Rows observed up to this long before a stay's start count in its first period. Earlier ones are rejected."""
    longest_silence_days: float = Field(default=14, gt=0)
    """An open stay's rows are rejected after a gap this long. A closed stay's periods stop this long after its data."""
    longest_stay_days: float = Field(default=1100, gt=0, le=20_000)
    """A longer stay is rejected as a date error."""
    rejected_share: float = Field(default=0.25, ge=0, le=1)
    """Ingest stops when more than this fraction, and at least 100 rows, of a table, file or variable are invalid."""
    trusted_units: dict[str, list[str]] = {}
    """For a hospital, variables whose values are right, though they look like another unit beside other hospitals'."""


class Cohort(Section):
    """Who is trained on, scored and evaluated. A rule also leaves out the stays for which its value is unknown."""

    from_years: float | None = add_setting(None, ge=0)
    """Patients who are younger at the stay's start are left out."""
    under_years: float | None = Field(default=None, gt=0)
    """Patients of this age or older, or of unknown age, are left out."""
    from_gestation_weeks: float | None = add_setting(None, ge=0)
    under_gestation_weeks: float | None = add_setting(None, gt=0)
    """The same limits for the gestation at birth."""
    unit_types: list[str] = add_setting([])
    """Only the stays with one of these as their `unit_type`."""
    hospitals: list[str] = add_setting([])
    """Only the stays with one of these as their `hospital_id`."""
    admitted_from: date | None = add_setting(None)
    admitted_before: date | None = add_setting(None)
    """Only the stays that start on or after the one day (UTC), and before the other."""
    icu_care: bool = False
    """Evaluate only the periods from the first intensive care on. Earlier ones are still scored."""
    exclude_nicu: bool = False
    """Leave a stay out from its first neonatal intensive care on."""
    published_hospital_days: float = Field(default=100, gt=0)
    """The `published` protocol leaves out longer stays."""
    published_icu_days: float = Field(default=30, gt=0)
    """The `published` protocol leaves out stays with more intensive care."""

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        for lower, upper in (
            ("from_years", "under_years"),
            ("from_gestation_weeks", "under_gestation_weeks"),
            ("admitted_from", "admitted_before"),
        ):
            if None not in (limits := (getattr(self, lower), getattr(self, upper))) and limits[0] >= limits[1]:
                raise ValueError(f"{lower} is {limits[0]} and {upper} is {limits[1]}, so no stay can be in the cohort")
        return self


class Periods(Section):
    hours: float = Field(default=DEFAULT_PERIOD_HOURS, ge=0.25, le=168, multiple_of=0.25)
    """The length of a period."""
    variables: list[str] = Field(min_length=1)
    """The variables to summarise in each period."""

    @field_validator("variables")
    @classmethod
    def _deduplicate_variables(cls, names: list[str]) -> list[str]:
        return list(dict.fromkeys(names))


class OutcomeRule(DefinitionSettings):
    """An outcome other than death. Its signs, while they follow each other closely, make one episode."""

    label: str
    """The clinical display name."""
    events: list[str] = []
    """Events that are signs of the outcome. For a definition of sepsis, the tests for an infection."""
    drug_classes: list[str] = []
    """Drug classes whose orders are signs of the outcome. For a definition of sepsis, the antimicrobials."""
    from_age_hours: float = Field(default=0, ge=0)
    """An episode that starts at a younger age is not this outcome."""
    onset_hours_after_sign: float = Field(default=0, ge=0, le=720)
    """The delay from the sign to the onset, for a sign that precedes the outcome."""
    hours_after_sign: float = Field(default=0, ge=0, le=10_000)
    """The episode lasts at least this long after each event, and after the start of each order."""
    hours_after_treatment: float = Field(default=0, ge=0, le=10_000)
    """The episode lasts at least this long after each order stops."""
    present_is_case: bool = add_setting(False)
    """Time steps within an episode are labelled as cases instead of being excluded."""

    @model_validator(mode="after")
    def _validate_signs(self) -> Self:
        if self.infection and not (self.events and self.drug_classes):
            raise ValueError(f"{self.definition} needs `events` (the tests) and `drug_classes` (the antimicrobials)")
        if self.definition and not self.infection and (self.events or self.drug_classes):
            raise ValueError(f"{self.definition} takes no `events` or `drug_classes`; define another outcome for them")
        return self


class Split(Section):
    test_share: float = Field(default=0.13, ge=0, lt=1)
    """The fraction of patients held out from all fitting."""
    test_hospitals: list[str] = add_setting([])
    """Instead of `test_share`, hold out these hospitals."""
    test_from: date | None = add_setting(None)
    """Instead, hold out stays that start on or after this day (UTC), and train on those that ended before it."""
    folds: int | None = add_setting(None, ge=2, le=50)
    """Instead, fit on all patients, and evaluate each with a refit that leaves out their fold, of this many."""
    test_fold: int | None = add_setting(None, ge=1)
    """With `folds`, hold out only this fold, as an ordinary test set."""
    seed: int = 0
    """Salts the hash that assigns patients to the test set and to folds."""
    leave_one_hospital_out: bool = add_setting(False)
    """Also evaluate each hospital's training patients with a model that was fitted without that hospital."""
    most_refits: int = add_setting(10, ge=2)
    """The maximum number of refits. With more hospitals, they are left out in this many groups."""

    @model_validator(mode="after")
    def _validate_folds(self) -> Self:
        if self.folds and (self.test_hospitals or self.test_from):
            raise ValueError("`folds` cannot be combined with `test_hospitals` or `test_from`")
        if self.test_fold and self.test_fold > (self.folds or 0):
            raise ValueError(f"`test_fold` is {self.test_fold}, so `folds` must be at least that")
        return self


class Utility(Section):
    """The utility function of alerts. The defaults are those of the PhysioNet 2019 challenge."""

    earliest_hours: float = Field(default=12, gt=0)
    best_hours: float = Field(default=6, gt=0)
    latest_hours_after: float = Field(default=3, ge=0)
    """An alert's utility rises from 0 at `earliest_hours` to 1 at `best_hours`, and falls to 0 by this time."""
    missed_cost: float = Field(default=2, ge=0)
    """The cost of not alerting rises from `best_hours` on, up to this value."""
    false_cost: float = Field(default=0.05, gt=0)
    """The cost of an alert that no outcome follows."""

    @model_validator(mode="after")
    def _validate_hours(self) -> Self:
        if self.earliest_hours <= self.best_hours:
            raise ValueError("earliest_hours must be greater than best_hours")
        return self


class Alerts(Section):
    per_100_patient_days: float | None = add_setting(None, gt=0)
    """The threshold is the lowest that raises no more alarms than this in validation. 20 if no other rule is set."""
    sensitivity: float = Field(default=0.85, gt=0, le=1)
    """If set, the threshold alerts in this fraction of the scores that precede the outcome."""
    utility: Utility | None = add_setting(None)
    """If set, the threshold is the risk above which an alert has more utility than no alert."""
    silence_hours: float = add_setting(6, ge=0)
    """An alert raises an alarm, unless the stay had one less than this long before."""

    @model_validator(mode="before")
    @classmethod
    def _set_default_budget(cls, value: Any) -> Any:
        rules = ("per_100_patient_days", "sensitivity", "utility")
        if isinstance(value, dict) and all(value.get(rule) is None for rule in rules):
            return value | {"per_100_patient_days": DEFAULT_ALARM_BUDGET}
        return value


class ScoringRules(Section):
    min_input_coverage: float = Field(default=0.5, ge=0, le=1)
    """A hospital is not scored if it has less than this fraction of the model's inputs, weighted by frequency."""
    allow_other_populations: bool = False
    """Score stays well outside the ages and gestations that a model was fitted on, or published for."""


class Reasons(Section):
    scores: Literal["alerts", "all", "none"] = "alerts"
    """Which scores get reasons, from the models that can give them. `alerts` includes open stays' other scores,
    except those of monitor data.
    """
    most: int = Field(default=5, ge=1)
    """The maximum number of inputs listed per score. The rest are summed in one row."""


class Report(Section):
    least_auroc: float = Field(default=0.8, ge=0.5, lt=1)
    calibration_within: float = Field(default=0.25, gt=0)
    """The verdict requires `least_auroc`, and a calibration slope and level within this fraction of 1."""
    smallest_count: int = Field(default=11, ge=1)
    """Smaller counts are hidden, and so are metrics from fewer patients with the outcome."""
    single_stays: bool | None = None
    """Plot four stays with their values. By default only for simulated data."""
    identify: bool = False
    """Show the ids of the plotted stays, and calendar months in the drift chart."""


class SparkSettings(Section):
    master: str | None = None
    """Runs the stages on Spark, with this master, such as `local[*]` or `spark://HOST:7077`."""
    remote: str | None = None
    """Runs the stages on this Spark Connect server, such as `sc://HOST:15002`. By default SPARK_REMOTE."""
    conf: dict[str, str] = {}
    """Spark properties, over those of conf/spark/spark-defaults.conf."""


class RaySettings(Section):
    address: str | None = None
    """The Ray cluster to train on; by default RAY_ADDRESS. Without it and `workers`, most fits run in this process."""
    workers: int | None = Field(default=None, ge=1)
    """Setting this trains on Ray. The default on Ray is one worker per GPU, or else one per core, up to eight."""
    gpu: bool = True
    """Train networks on the GPUs of this host or of the cluster, if any, and score on one on the local backend."""


class Study(Section):
    """The settings of a study, as `load_study` returns them."""

    name: str
    data: Path | None = None
    """The directory of extracts, relative to the study's file. `--data` overrides it."""
    as_of: datetime | None = add_setting(None)
    """The reference time, UTC by default. No later data is scored or trained on. `--as-of` overrides it."""
    sources: dict[str, Source] = Field(min_length=1)
    variables: dict[Identifier, Variable]
    """Additions and changes to conf/variables.yaml. `load_study` adds those of `derived_variables`."""
    drug_classes: dict[str, list[str]]
    """Each class's drug names, or a YAML file of them. Replaces conf/drug_classes.yaml."""
    drug_routes: DrugRoutes
    """Changes to conf/drug_routes.yaml."""
    missing_files: Literal["stop", "keep", "delete"] = "stop"
    """What ingest does with the rows of a file that it has read before, and that is no longer in `data`."""
    limits: Limits = Limits()
    cohort: Cohort = Cohort()
    outcomes: dict[Identifier, OutcomeRule] = {}
    periods: Periods | None = None
    """Needed by the models that score periods."""
    stream_signals: dict[StreamSignal, tuple[float, float]] | None = add_setting(None, min_length=1)
    """The signals of `segments` and `rolling_features`, each valid above one limit and up to the other.

    By default all five, within the ranges of the preterm papers.
    """
    split: Split = Split()
    alerts: Alerts = Alerts()
    scoring: ScoringRules = ScoringRules()
    reasons: Reasons = Reasons()
    report: Report = Report()
    monitoring: Monitoring = add_setting(Monitoring())
    protocols: list[Protocol] = Field(default=["prospective"], min_length=1)
    models: dict[str, SerializeAsAny[Section]] = {}
    """The models to fit, each with its own settings."""
    external_scores: dict[Identifier, ExternalScore] = add_setting({})
    """Scores that another system computed. They are evaluated, and the models are compared with them."""
    seed: int = Field(default=0, ge=0)
    """Seeds training and resampling."""
    spark: SparkSettings = SparkSettings()
    ray: RaySettings = RaySettings()
    mlflow: MlflowSettings = Field(default=MlflowSettings(), exclude=True)
    """Never stored with a run or a model, since the URI can hold credentials."""

    @property
    def period_hours(self) -> float:
        return self.periods.hours if self.periods else DEFAULT_PERIOD_HOURS

    @property
    def database_sources(self) -> dict[str, TablesSource]:
        return {
            name: source for name, source in self.sources.items() if isinstance(source, TablesSource) and source.jdbc
        }

    @property
    def ingested_sources(self) -> dict[str, BaseSource]:
        """`sources`, and the files of `external_scores`."""
        files = {score.get_source_name(name): score.to_score_file() for name, score in self.external_scores.items()}
        return {**self.sources, **files}

    def get_feature_table(self, model: str) -> str:
        return load_model_class(model).table(self.models[model])

    def get_target(self, model: str) -> Target:
        """Return what a model or an external score predicts."""
        if not (score := self.external_scores.get(model)):
            return load_model_class(model).target(self.models[model])
        if score.outcomes or score.horizon_hours or not self.models:
            return Target(tuple(score.outcomes or [DEATH]), score.horizon_hours)
        return self.get_target(min(self.models, key=self.is_comparator))

    def describe_target(self, target: Target) -> str:
        """Return `target` in clinical words, such as `death within 6 hours`."""
        *others, last = (self.outcomes[name].label if name in self.outcomes else name for name in target.outcomes)
        outcomes = f"{', '.join(others)} or {last}" if others else last
        is_present = any(self.outcomes[name].present_is_case for name in target.outcomes if name in self.outcomes)
        when = f"within {target.horizon_hours:g} hours" if target.horizon_hours else "in hospital"
        return f"{outcomes} {when}{', or present' * is_present}"

    def is_comparator(self, name: str) -> bool:
        """Whether `name` is an external score, or a model that implements a score in clinical use."""
        return name in self.external_scores or load_model_class(name).is_comparator

    def list_comparators(self, name: str) -> list[str]:
        """Return the comparators of a model. In a study with nothing but comparators, external scores have them too."""
        is_audited = name in self.external_scores and all(map(self.is_comparator, self.models))
        if "prospective" not in self.protocols or (self.is_comparator(name) and not is_audited):
            return []
        return [other for other in (*self.models, *self.external_scores) if other != name and self.is_comparator(other)]

    def list_unmeasured(self, measured: Collection[str]) -> list[str]:
        return [name for name in (self.periods.variables if self.periods else ()) if name not in measured]

    def list_undefined(self, outcomes: Iterable[str]) -> list[str]:
        return [name for name in outcomes if name != DEATH and name not in self.outcomes]

    def validate_outcomes(self, model: str, target: Target) -> None:
        """Raise BedwatchError if `model`'s `target` has an outcome that the study does not define."""
        if missing := self.list_undefined(target.outcomes):
            raise BedwatchError(f"{model} predicts '{missing[0]}', which the study's `outcomes` do not define")

    @field_validator("as_of", mode="before")
    @classmethod
    def _convert_to_utc(cls, value: Any) -> Any:
        timestamp = datetime.fromisoformat(value) if isinstance(value, str) else value  # 20260301 is not Unix time
        if not isinstance(timestamp, datetime):
            return timestamp
        return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)

    @field_validator("stream_signals")
    @classmethod
    def _validate_signal_ranges(cls, ranges: dict[str, tuple[float, float]] | None) -> Any:
        for name, (low, high) in (ranges or {}).items():
            if low >= high:
                raise ValueError(f"the range of {name} is {low:g} to {high:g}; expected the lower limit first")
        return ranges

    @field_validator("models", mode="before")
    @classmethod
    def _parse_model_settings(cls, value: Any) -> Any:
        if isinstance(value, list):
            value = {name: {} for name in value}
        if not isinstance(value, dict):
            return value
        return {name: load_model_class(name).Settings.model_validate(raw or {}) for name, raw in value.items()}

    @model_validator(mode="after")
    def _validate_variables(self) -> Self:
        mapped = (name for source in self.sources.values() for name in source.list_variables())
        components = (name for variable in self.variables.values() for name in variable.sum_of)
        for name in (*(self.periods.variables if self.periods else ()), *mapped, *components):
            if name not in self.variables:
                raise ValueError(format_unknown_name("variable", name, self.variables))
        validate_derived_variables(self.variables)
        return self

    @model_validator(mode="after")
    def _validate_hospital_ids(self) -> Self:
        mapped = [(name, source) for name, source in self.sources.items() if isinstance(source, MappedSource)]
        unset = {name: source.list_stay_tables() for name, source in mapped if not source.hospital_id}
        names = [name for name, tables in unset.items() if any(not table.hospital for table in tables)]
        if len(names) > 1:
            raise ValueError(
                f"{' and '.join(names)} name no hospital, so their stays could merge; give each a `hospital_id`"
            )
        return self

    @model_validator(mode="after")
    def _validate_outcome_rules(self) -> Self:
        events = [name for source in self.sources.values() for name in source.list_events()]
        for name, rule in self.outcomes.items():
            if name == DEATH or not (rule.events or rule.drug_classes or rule.definition):
                raise ValueError(
                    f"outcomes.{name} needs `events` or `drug_classes`, or a `definition`; death comes from the stays"
                )
            if rule.variable:
                validate_result_name(f"outcomes.{name}", rule.variable, self.variables)
            if rule.signal and not any(isinstance(source, MonitorSource) for source in self.sources.values()):
                raise ValueError(f"outcomes.{name} needs monitor data, and no source has the format `monitors`")
            if missing := [event for event in rule.events if event not in events]:
                raise ValueError(f"outcomes.{name} needs the event '{missing[0]}', which no source maps")
            if missing := [drugs for drugs in rule.drug_classes if drugs not in self.drug_classes]:
                raise ValueError(f"outcomes.{name}: {format_unknown_name('drug class', missing[0], self.drug_classes)}")
        return self

    @model_validator(mode="after")
    def _validate_external_scores(self) -> Self:
        if not (self.models or self.external_scores):
            raise ValueError("give `models`, `external_scores` or both")
        for name, score in self.external_scores.items():
            if name in self.models:
                raise ValueError(f"external_scores.{name} has the name of one of the study's models; rename it")
            if missing := self.list_undefined(score.outcomes or ()):
                message = format_unknown_name("outcome", missing[0], [DEATH, *self.outcomes])
                raise ValueError(f"external_scores.{name}: {message}")
        return self

    @model_validator(mode="after")
    def _validate_model_inputs(self) -> Self:
        has_monitors = any(isinstance(source, MonitorSource) for source in self.sources.values())
        for name in self.models:
            if self.get_feature_table(name) == PERIOD_FEATURES and not self.periods:
                raise ValueError(f"{name} needs `periods`, with the variables to summarise")
            if self.get_feature_table(name) in MONITOR_FEATURE_TABLES and not has_monitors:
                raise ValueError(f"{name} needs monitor data, and no source has the format `monitors`")
        return self
