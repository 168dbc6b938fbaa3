"""Compatibility of a fitted model with a study other than the one that it was trained in."""

from bedwatch.errors import BedwatchError
from bedwatch.features.feature_sets import STREAM_SIGNALS, UNIT_OF, build_feature_set
from bedwatch.registry.model_files import StoredModel
from bedwatch.schemas import PERIOD_FEATURES
from bedwatch.study.settings import Study
from bedwatch.study.variables import Variable

_MAX_LISTED, _NOT_SET = 4, "not set"


def add_model_variables(stored: StoredModel, study: Study) -> Study:
    """Return `study` with the model's training variables added to `periods.variables` and `variables`."""
    if stored.table != PERIOD_FEATURES or not study.periods:
        return study
    training_study = stored.provenance.study
    added = [name for name in training_study["periods"]["variables"] if name not in study.periods.variables]
    definitions = {name: Variable(**training_study["variables"][name]) for name in added if name not in study.variables}
    periods = study.periods.model_copy(update={"variables": study.periods.variables + added})
    return study.model_copy(update={"periods": periods, "variables": study.variables | definitions})


def require_compatible_features(stored: StoredModel, study: Study) -> None:
    """Raise BedwatchError if `study` defines the model's features differently from training."""
    features = build_feature_set(study.get_feature_table(stored.name), study)
    differences = [
        f"{subject} was {training_value} in training and is {features.definition.get(subject, _NOT_SET)} here"
        for subject, training_value in ({STREAM_SIGNALS: _NOT_SET} | stored.provenance.feature_definition).items()
        if features.definition.get(subject, _NOT_SET) != training_value
    ]
    if stored.table != features.name:
        differences = [f"it was fitted on {stored.table}, and this study selects {features.name}"]
    elif stored.table == PERIOD_FEATURES:
        removed = (name for name in stored.provenance.study.get("drug_classes", ()) if name not in study.drug_classes)
        differences += [f"the drug class {name} was defined in training and is not here" for name in removed]
    if differences:
        suffix = f"; and {len(differences) - _MAX_LISTED} more" * (len(differences) > _MAX_LISTED)
        raise BedwatchError(
            f"the '{stored.name}' model does not fit this study: {'; '.join(differences[:_MAX_LISTED])}{suffix}. "
            "`bedwatch run --retrain` fits a new one"
        )


def find_missing_variables(stored: StoredModel, measured: list[str]) -> list[str]:
    """Return the model's variables that were measured in training and are not in `measured`."""
    used = (name for name in stored.provenance.measured if UNIT_OF + name in stored.provenance.feature_definition)
    return [name for name in used if name not in measured]
