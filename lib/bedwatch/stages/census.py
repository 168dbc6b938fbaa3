"""Reads a census from the tables. Apart from `stays`, only the rows of the stays in hospital are collected."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl
import pyarrow as pa

from bedwatch.backends.interface import Backend
from bedwatch.clinical.rules import load_score_rules
from bedwatch.errors import BedwatchError
from bedwatch.features.severity_table import SEVERITY_SCHEMA
from bedwatch.features.vital_set_table import VITAL_SET_SCHEMA, VITAL_SETS
from bedwatch.ingest.forgotten import ForgottenPatients
from bedwatch.models.interface import get_model_class
from bedwatch.report.census import Census
from bedwatch.report.census_rows import StalenessLimits, add_locations, build_census_rows, select_current_stays
from bedwatch.schemas import (
    DEATH,
    LOCATIONS,
    MONITOR_FEATURE_TABLES,
    OUTCOMES,
    PERIOD_TABLES,
    REASONS,
    RECORDS,
    SCORES,
    SEVERITY_SCORES,
    STAY_KEY,
    pad_table,
)
from bedwatch.storage.migrations import migrate_study
from bedwatch.storage.runs import Run, get_last_run, list_scored_models
from bedwatch.storage.tables import TableStore
from bedwatch.study.census import CensusOptions
from bedwatch.study.section import format_unknown_name
from bedwatch.study.settings import Study
from bedwatch.study.targets import Target

_MONITOR_STALE_HOURS = 1
_POINT_COLUMNS = [*STAY_KEY, "score", "hours", "points", "input_coverage"]
_PEWS_INPUTS = ["heart_rate", "respiratory_rate", "systolic_pressure", "spo2"]


def read_census(backend: Backend[Any], options: CensusOptions) -> Census:
    """Return the census at the `as_of` of the model's features, or else at the host's time.

    Raises BedwatchError if the model has no scores.
    """
    store = backend.store
    score_run, study = _find_score_run(store, options.model)
    model, feature_table = score_run.subject, study.get_feature_table(score_run.subject)
    # Scoring is skipped if a new `as_of` changes no stay, so the feature run has the current one.
    as_of = (get_last_run(store, "featurize", feature_table) or score_run).study.get("as_of")
    now = datetime.fromisoformat(as_of) if as_of else datetime.now(UTC)
    stays = add_locations(
        stays := _read_current_stays(store, now, bool(as_of), options.hospital_id),
        _read_rows(backend, "locations", LOCATIONS, stays.select(STAY_KEY)),
    )
    unlocated_count = 0 if options.unit is None else stays["unit"].null_count()
    stays = stays if options.unit is None else stays.filter(_match_unit(options.unit))

    keys, severity_labels = stays.select(STAY_KEY), _list_severity_labels(study)
    model_keys = keys.with_columns(model=pl.lit(model))
    tables = {
        "scores": _read_rows(backend, "scores", SCORES, model_keys),
        "reasons": _read_rows(backend, "reasons", REASONS, model_keys),
        "records": _read_rows(backend, "records", RECORDS, keys, [*STAY_KEY, "series"]),
        "severity_scores": _read_severity_points(backend, keys, list(severity_labels)),
    }
    is_monitored = feature_table in MONITOR_FEATURE_TABLES
    data_hours = options.stale_hours or (_MONITOR_STALE_HOURS if is_monitored else study.period_hours)
    limits = StalenessLimits(data_hours, max(data_hours, study.period_hours * (feature_table in PERIOD_TABLES)))
    notes = [*score_run.counts.get("exclusions", [])]
    if study.reasons.scores == "alerts" and is_monitored and get_model_class(model).explains:
        notes.append("This model's reasons are computed only for alerts, unless the study sets reasons.scores to all.")
    scope = [options.unit, options.hospital_id and f"hospital {options.hospital_id}"]
    ingest_run, target = get_last_run(store, "ingest"), score_run.counts.get("target")
    return Census(
        rows=build_census_rows(stays, tables, study.cohort, limits, is_monitored),
        title=", ".join(filter(None, scope)) or study.name,
        now=now.astimezone(_get_display_zone(study, options.hospital_id)),
        is_as_of=bool(as_of),
        is_simulated=bool(ingest_run and ingest_run.counts.get("simulated")),
        model=model,
        model_version=score_run.counts["version"],
        target=study.describe_target(Target(**target) if target else study.get_target(model)),
        threshold=score_run.counts.get("threshold"),
        limits=limits,
        severity_labels=severity_labels,
        temperature_unit=study.variables["temperature"].unit,
        notes=notes,
        unlocated_count=unlocated_count,
    )


def validate_census_scope(store: TableStore, options: CensusOptions) -> None:
    """Raise BedwatchError if no stay, open or closed, has the hospital or the unit of `options`."""
    if options.hospital_id is not None:
        hospitals = store.read_table("stays", ["hospital_id"])[0].unique().to_pylist()
        if options.hospital_id not in hospitals:
            raise BedwatchError(format_unknown_name("hospital", options.hospital_id, hospitals))
    if options.unit is not None:
        columns, has_locations = ["hospital_id", "unit"], store.has_table("locations")
        units = pl.DataFrame(store.read_table("locations", columns) if has_locations else LOCATIONS.empty_table())
        units = units if options.hospital_id is None else units.filter(hospital_id=options.hospital_id)
        if (units := units.select("unit").drop_nulls().unique()).is_empty():
            raise BedwatchError("no stay has a unit; map `unit` in a table of stays or locations, and ingest again")
        if units.filter(_match_unit(options.unit)).is_empty():
            raise BedwatchError(format_unknown_name("unit", options.unit, units["unit"]))


def _match_unit(unit: str) -> pl.Expr:
    return pl.col("unit").str.to_lowercase() == unit.lower()


def _find_score_run(store: TableStore, model: str | None) -> tuple[Run, Study]:
    """Return the last scoring of `model`, and its study. The default is the first scored model but a comparator."""

    def parse_study(run: Run) -> Study:
        return Study.model_validate(migrate_study(run.study))

    runs = {name: run for name in list_scored_models(store) if (run := get_last_run(store, "score", name))}
    if not runs:
        raise BedwatchError(f"{store.output_directory} has no scores; `bedwatch run` writes them")
    if model is None:
        study = parse_study(max(runs.values(), key=lambda run: run.started_at))
        model = min(filter(runs.__contains__, study.models), key=study.is_comparator)
    elif model not in runs:
        raise BedwatchError(format_unknown_name("model", model, runs))
    return runs[model], parse_study(runs[model])


def _read_current_stays(store: TableStore, now: datetime, is_as_of: bool, hospital_id: str | None) -> pl.DataFrame:
    """Forgotten stays are excluded here too, since an erasure may not yet have reached this snapshot."""
    outcomes = store.read_table("outcomes") if store.has_table("outcomes") else OUTCOMES.empty_table()
    deaths, forgotten = pl.DataFrame(outcomes).filter(outcome=DEATH), ForgottenPatients.load(store)
    stays = select_current_stays(pl.DataFrame(store.read_table("stays")), deaths, now, is_as_of)
    stays = stays if hospital_id is None else stays.filter(hospital_id=hospital_id)
    is_forgotten = [
        forgotten.has_stay(hospital, stay) or forgotten.has_patient(hospital, patient)
        for hospital, stay, patient in stays.select(*STAY_KEY, "patient_id").rows()
    ]
    return stays.filter(~pl.Series(is_forgotten, dtype=pl.Boolean))


def _read_rows(
    backend: Backend[Any], table: str, schema: pa.Schema, keys: pl.DataFrame, columns: Sequence[str] = ()
) -> pl.DataFrame:
    """Return `columns`, by default all of `schema`, for `keys`. A missing table is empty, and a missing column null."""
    schema = pa.schema(map(schema.field, columns or schema.names))
    if keys.is_empty() or not backend.store.has_table(table):
        return pl.DataFrame(schema.empty_table())
    stored_columns = [name for name in backend.store.get_schema(table).names if name in schema.names]
    rows = backend.collect_rows(backend.read_table(table, stored_columns, keys.to_arrow()))
    return pl.DataFrame(pad_table(rows, schema))


def _list_severity_labels(study: Study) -> dict[str, str]:
    """Return the label of each of the study's scores that count whole points."""
    labels = {name: score.label for name, score in load_score_rules().scores.items() if score.is_integer}
    labels["pews"] = "PEWS"
    return {name: labels[name] for name in study.models if name in labels}


def _read_severity_points(backend: Backend[Any], keys: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    points = _read_rows(backend, SEVERITY_SCORES, SEVERITY_SCHEMA, keys, _POINT_COLUMNS)
    if "pews" not in names:
        return points
    from bedwatch.models.ward.pews import compute_pews_points
    from bedwatch.models.ward.sets import add_ages

    # No table stores the points of PEWS.
    _, sets = add_ages(_read_rows(backend, VITAL_SETS, VITAL_SET_SCHEMA, keys).to_arrow())
    sets = sets.with_columns(
        score=pl.lit("pews"),
        points=pl.Series(compute_pews_points(sets)),
        input_coverage=pl.mean_horizontal(pl.col(_PEWS_INPUTS).is_not_null()),
    )
    return pl.concat([points, sets.select(_POINT_COLUMNS)], how="vertical_relaxed")


def _get_display_zone(study: Study, hospital_id: str | None) -> ZoneInfo:
    """Return the zone of `hospital_id`, or else that of the first source that sets one, or else UTC."""
    zones = (source.hospital_timezones.get(hospital_id or "", source.timezone) for source in study.sources.values())
    return ZoneInfo(next(filter(None, zones), "UTC"))
