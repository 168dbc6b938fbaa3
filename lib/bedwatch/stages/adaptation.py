"""Selects and validates the models of another site that `train --from-model` adapts."""

from dataclasses import replace

from bedwatch.errors import BedwatchError
from bedwatch.models.interface import Population, get_model_class
from bedwatch.registry.compatibility import add_model_variables, require_compatible_features
from bedwatch.registry.model_files import StoredModel, has_model, load_model
from bedwatch.registry.population import get_population, match_training_patients
from bedwatch.stages.context import StageContext
from bedwatch.storage.tables import TableStore
from bedwatch.study.targets import Target


def load_source_models(context: StageContext, source_store: TableStore) -> dict[str, StoredModel]:
    """Return the models of `source_store` to adapt, by name, each with its population.

    Raises BedwatchError for any problem that is detectable before the features are built.
    """
    directory = source_store.output_directory
    if context.foreign_store:
        raise BedwatchError("--models-from trains nothing, so it cannot go with --from-model")
    if directory == context.store.output_directory:
        raise BedwatchError("--from-model is the same directory as --out; expected another site's output directory")
    candidates = [name for name in context.model_names if not context.study.is_comparator(name)] or context.model_names
    names = [name for name in candidates if get_model_class(name).can_adapt]
    if not names or (context.are_models_named and names != candidates):
        raise BedwatchError(
            f"{', '.join(name for name in candidates if name not in names) or 'an external score'} cannot be adapted "
            f"with --from-model; `bedwatch recalibrate --models-from {directory}` fits a model's risks and threshold "
            "to these patients"
        )
    if not context.are_models_named:
        names = [name for name in names if has_model(directory, name)] or names
    return {name: _load_source_model(context, source_store, name) for name in names}


def _load_source_model(context: StageContext, source_store: TableStore, name: str) -> StoredModel:
    directory = source_store.output_directory
    stored = load_model(directory, name)
    require_compatible_features(stored, add_model_variables(stored, context.study))
    if not stored.target.is_equivalent(target := context.study.get_target(name)):
        raise BedwatchError(
            f"the '{name}' model of {directory} predicts {_format_target(stored.target)}, and this study's predicts "
            f"{_format_target(target)}; --from-model requires the same target"
        )
    population = get_population(stored, source_store)
    if not (stored.fit.population or len(population.fingerprints)):
        raise BedwatchError(
            f"the '{name}' model of {directory} stores no population, and the directory has no `stays`, so its "
            "training patients may include these; fit it again with this release"
        )
    return replace(stored, fit=replace(stored.fit, population=population))


def _format_target(target: Target) -> str:
    return " or ".join(target.outcomes) + (f" within {target.horizon_hours:g} hours" if target.horizon_hours else "")


def require_unseen_patients(store: TableStore, source: StoredModel) -> None:
    """Raise BedwatchError if `source` may have trained on a patient of `store`.

    A test patient's scores would then be in-sample, and so would those that set the calibration and the threshold.
    """
    if patients := match_training_patients(store, source.fit.population or Population(), source.provenance.signature):
        raise BedwatchError(
            f"the '{source.name}' model of --from-model may have learnt from {len(patients):,} of these patients; "
            "adapt it on extracts without them"
        )
