"""What the stages after ingest require of a study's data."""

from collections.abc import Callable, Iterator
from functools import partial

import polars as pl
import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.features.cohort import is_scored, list_stay_rules
from bedwatch.labels import Labels
from bedwatch.models.common.cases import validate_class_counts
from bedwatch.models.interface import Population, get_model_class
from bedwatch.onboarding.trial_ingest import TrialIngest
from bedwatch.registry.compatibility import add_model_variables, require_compatible_features
from bedwatch.registry.model_files import has_model, load_model
from bedwatch.registry.population import get_population
from bedwatch.schemas import DEATH, PERIOD_FEATURES, STAY_KEY
from bedwatch.scoring.eligibility import get_population_limits, is_outside_limits
from bedwatch.storage.paths import StoragePath
from bedwatch.storage.tables import TableStore
from bedwatch.study.mapping import MonitorSource
from bedwatch.study.settings import Study
from bedwatch.training import holdouts


def find_empty_statics(study: Study, stays: pl.DataFrame) -> Iterator[str]:
    """Yield a message for each static that a model or cohort rule needs, and that no stay has."""
    if stays.is_empty() or all(isinstance(source, MonitorSource) for source in study.sources.values()):
        return
    statics_by_user = {
        name: get_model_class(name).list_required_statics(settings) for name, settings in study.models.items()
    }
    statics_by_user |= {f"cohort.{rule.setting}": (rule.column,) for rule in list_stay_rules(study.cohort)}
    for static in dict.fromkeys(static for statics in statics_by_user.values() for static in statics):
        if not stays[static].count():
            names = ", ".join(name for name, statics in statics_by_user.items() if static in statics)
            yield f"{static} is empty in all {len(stays):,} stays, and is needed by {names}; map it from a column"


def find_stage_errors(study: Study, trial: TrialIngest, models_from: StoragePath | None) -> Iterator[str]:
    """Yield the error of each requirement of training or scoring that the data do not meet."""
    checks: list[Callable[[], object]] = [partial(_validate_cohort, study, trial)]
    if models_from:
        names = [name for name in study.models if has_model(models_from, name)] or study.models
        checks += [partial(_validate_stored_model, study, name, models_from, trial) for name in names]
    else:
        stays = trial.cohort_tables["stays"].select(holdouts.COLUMNS)
        checks += [partial(check, stays, study.split) for check in (holdouts.validate_split, holdouts.group_hospitals)]
        checks += [partial(_validate_training_data, study, name, trial) for name in study.models]
    for check in checks:
        try:
            check()
        except BedwatchError as error:
            yield str(error)


def _validate_cohort(study: Study, trial: TrialIngest) -> None:
    stays = pl.DataFrame(trial.cohort_tables["stays"]).filter(is_scored(study.cohort, pl.col, ()))
    if stays.is_empty():
        raise BedwatchError("no stay meets the study's cohort rules, so there is nothing to score")
    if study.as_of and stays.filter((pl.col("started_at") < study.as_of).fill_null(True)).is_empty():
        raise BedwatchError(f"no stay has anything to score by {study.as_of.isoformat()}")


def _validate_stored_model(study: Study, name: str, models_from: StoragePath, trial: TrialIngest) -> None:
    stored_model = load_model(models_from, name)
    require_compatible_features(stored_model, add_model_variables(stored_model, study))
    population = get_population(stored_model, TableStore(models_from))
    if _select_population(study, name, population, trial.cohort_tables["stays"]).is_empty():
        raise BedwatchError(
            "no stay is in the model's population; `scoring.allow_other_populations` scores them anyway"
        )


def _select_population(study: Study, name: str, population: Population, stays: pa.Table) -> pl.DataFrame:
    limits = (
        {} if study.scoring.allow_other_populations else get_population_limits(name, study.models[name], population)
    )
    return pl.DataFrame(stays.filter(~is_outside_limits(limits)))


def _validate_training_data(study: Study, name: str, trial: TrialIngest) -> None:
    """Count the training patients with and without the outcome. An upper bound: some may have no features."""
    target = study.get_target(name)
    study.validate_outcomes(name, target)
    if any(study.outcomes[outcome].signal for outcome in target.outcomes if outcome != DEATH):
        return  # the trial reads too little of the recordings to count their episodes
    is_exact = target.outcomes == (DEATH,)
    tables, scale = (trial.cohort_tables, 1) if is_exact else (trial.tables, trial.sampling_interval)
    labels = Labels.from_tables(
        tables["stays"], tables["outcomes"], tables["episodes"], study, target, training_only=True
    )
    cohort = _select_population(study, name, Population(), tables["stays"]).filter(is_scored(study.cohort, pl.col, ()))
    stays = labels.stays.join(cohort.select(*STAY_KEY, "patient_id"), on=STAY_KEY)
    if study.cohort.icu_care and study.get_feature_table(name) == PERIOD_FEATURES and len(stays):
        spans = pl.DataFrame(trial.tables["records"].select(["spans"])).explode("spans").unnest("spans")
        if spans.filter(kind="care", name="icu").is_empty():
            raise BedwatchError("no stay shows intensive care; map the care settings, or set cohort.icu_care=false")
    is_case = pl.col("stay").is_in(labels.onsets["stay"].implode())
    case_count, control_count = (stays.filter(group)["patient_id"].n_unique() * scale for group in (is_case, ~is_case))
    validate_class_counts(case_count, control_count, " or ".join(target.outcomes), get_model_class(name).min_class_size)
