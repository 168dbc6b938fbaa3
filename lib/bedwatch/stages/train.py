"""The train stage."""

from collections.abc import Collection, Mapping

from bedwatch.features.feature_sets import build_feature_set
from bedwatch.fingerprints import compute_fingerprint
from bedwatch.models.interface import get_model_class
from bedwatch.registry.model_files import (
    ADAPTED_FROM,
    Provenance,
    StoredModel,
    is_adapted,
    load_evaluated_model,
    load_model,
)
from bedwatch.stages.context import StageContext
from bedwatch.stages.featurize import require_features
from bedwatch.stages.staleness import CANONICAL_TABLES
from bedwatch.storage.runs import Run
from bedwatch.training.trainer import Trainer


def run_train(
    context: StageContext,
    model_names: Collection[str],
    promote: bool = True,
    sources: Mapping[str, StoredModel] = {},
    evaluated_versions: Mapping[str, StoredModel] = {},
) -> None:
    """Fit `model_names`, and report the promoted versions of the context's other models.

    A model in `sources` is adapted from that one. A model in `evaluated_versions` gets the final fit of that one.
    """
    for name in model_names:
        context.study.validate_outcomes(name, context.study.get_target(name))
    tables, store = {name: require_features(context, name).name for name in model_names}, context.store
    with Trainer() as trainer:
        for name in context.model_names:
            if not (table := tables.get(name)):
                context.reuse_run(_describe_promoted_model(context, name))
                continue
            from bedwatch.training.train import train_model  # a run with nothing new imports no SciPy

            source, evaluated = sources.get(name), evaluated_versions.get(name)
            study, notes = context.get_training_study(source), _list_adaptation_notes(context, name, sources)
            definition = build_feature_set(table, study, model_name=name).definition
            signature = compute_fingerprint(
                context.staleness.hash_training_inputs(name), definition, source and source.version, bool(evaluated)
            )
            with context.begin_run("train", name, signature) as transaction:
                run = transaction.run
                run.study |= study.model_dump(mode="json", include={"periods", "variables"})
                versions = {key: store.get_version(key) for key in filter(store.has_table, (*CANONICAL_TABLES, table))}
                provenance = Provenance(signature, run.study, versions, definition, context.list_measured_variables())
                stored = train_model(
                    store, name, study, provenance, trainer, context.progress.set_fraction, promote, source, evaluated
                )
                run.counts, run.notes = stored.fit.counts | {"version": stored.version}, stored.fit.notes + notes


def _list_adaptation_notes(context: StageContext, name: str, sources: Mapping[str, StoredModel]) -> list[str]:
    """Say why a model is fitted on local patients only, where an adapted one could be expected."""
    if name in sources or context.study.is_comparator(name):
        return []
    if not sources:
        note = "Unlike the previous version, it is fitted on local patients only; `train --from-model` adapts again."
        return [note] * is_adapted(context.store.output_directory, name)
    if get_model_class(name).can_adapt:
        return ["It is fitted on local patients only, because --from-model holds no such model."]
    return ["It cannot be adapted, so it is fitted on local patients only; `recalibrate` reuses another site's."]


def _describe_promoted_model(context: StageContext, name: str) -> Run:
    stored = load_model(root := context.store.output_directory, name)
    blocks = (
        [] if stored.fit.recalibration else context.staleness.list_differing_blocks(load_evaluated_model(root, stored))
    )
    remedy = "`train --from-model` adapts" if ADAPTED_FROM in stored.fit.counts else "--retrain fits"
    note = f"It was fitted with other settings of {', '.join(blocks)}; {remedy} it with the study's."
    return Run("train", name, counts=stored.fit.counts | {"version": stored.version}, notes=[note] * bool(blocks))
