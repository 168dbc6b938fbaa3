"""Validates `train --final`: a final fit must differ from an evaluated one only in its patients."""

from bedwatch.errors import BedwatchError
from bedwatch.features.feature_sets import build_feature_set
from bedwatch.package import __version__
from bedwatch.registry.model_files import ADAPTED_FROM, StoredModel, has_model, load_evaluated_model, load_model
from bedwatch.stages.context import StageContext
from bedwatch.storage.runs import list_runs


def load_version_to_refit(context: StageContext, name: str, source: StoredModel | None) -> StoredModel:
    """Return the version whose evaluation will stand for the final fit of `name`, which adapts `source` if given.

    That is the promoted version or, if it is final already, its earlier fit. Raises BedwatchError if it has not been
    evaluated, or was fitted otherwise than the final fit would be.
    """
    root = context.store.output_directory
    if context.foreign_store:
        raise BedwatchError("--models-from trains nothing, so it cannot go with --final")
    if not has_model(root, name):
        raise BedwatchError(f"--final refits an evaluated model, and {root} has no '{name}'; run `bedwatch run` first")
    stored = load_evaluated_model(root, load_model(root, name))
    subject = f"{name} {stored.version}"
    if stored.release != __version__:
        raise BedwatchError(
            f"{subject} was fitted by release {stored.release}, whose method may differ; `run --retrain` first"
        )
    if stored.fit.recalibration:
        raise BedwatchError(
            f"{subject} is recalibrated, which --final would discard; `bedwatch recalibrate --set split.folds=5` "
            "recalibrates and evaluates on all patients"
        )
    if not any(run.counts.get("version") == stored.version for run in list_runs(context.store, "evaluate", name)):
        raise BedwatchError(f"--final refits an evaluated model, and {subject} is not one; run `bedwatch run` first")
    if (source_version := stored.fit.counts.get(ADAPTED_FROM)) != (source and source.version):
        raise BedwatchError(
            f"{subject} was adapted from version {source_version}, so --final needs --from-model with that in service"
            if source_version
            else f"{subject} was not adapted from another model; evaluate `train --from-model` before adding --final"
        )
    features = build_feature_set(
        context.study.get_feature_table(name), context.get_training_study(source), model_name=name
    )
    blocks = context.staleness.list_differing_blocks(stored)
    if blocks := blocks + [features.name] * (features.definition != stored.provenance.feature_definition):
        raise BedwatchError(
            f"{subject} was evaluated with other settings of {', '.join(blocks)}; give --final the same settings, "
            "or train and evaluate with these first"
        )
    return stored
