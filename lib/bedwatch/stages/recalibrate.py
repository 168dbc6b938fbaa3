"""Recalibrates a model from another output directory on this directory's training patients."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace

import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.labels import Labels
from bedwatch.models.common.cases import TooFewPatientsError
from bedwatch.models.interface import Fit
from bedwatch.models.recalibration import recalibrate_fit
from bedwatch.registry.model_files import StoredModel, has_model, is_recalibrated, save_model
from bedwatch.registry.population import extend_population, get_population
from bedwatch.stages.context import StageContext
from bedwatch.stages.featurize import require_features
from bedwatch.stages.score import load_compatible_model
from bedwatch.stages.scoring_job import ScoringJob
from bedwatch.study.settings import Alerts
from bedwatch.study.splits import is_test
from bedwatch.training import holdouts
from bedwatch.training.refits import Refit, list_fold_refits, save_refits


def run_recalibrate(context: StageContext, models: Iterable[StoredModel]) -> None:
    """Store and promote a recalibrated copy of each of `models`. The context then uses those."""
    for stored in models:
        features = require_features(context, stored.name)
        # A preset's comparator that applies to too few patients is left out, as scoring then says.
        is_optional = stored.model_class.is_comparator and not context.are_models_named
        with (
            suppress(TooFewPatientsError) if is_optional else nullcontext(),
            context.begin_run("recalibrate", stored.name, stored.version) as transaction,
            context.open_backend() as backend,
        ):
            result = _recalibrate_model(ScoringJob(backend, features, context.study, context.model_store), stored)
            transaction.run.counts, transaction.run.notes = (
                result.fit.counts | {"version": result.version},
                result.fit.notes,
            )
    context.foreign_store = None


def load_models_to_recalibrate(context: StageContext) -> list[StoredModel]:
    """Load the models, raising BedwatchError for any problem that is detectable before the features are built."""
    directory = context.store.output_directory
    if not context.foreign_store:
        raise BedwatchError("recalibrate requires --models-from DIR, and an --out that differs from it")
    models = [load_compatible_model(context, name) for name in context.model_names]
    for stored in models:
        if has_model(directory, stored.name) and not is_recalibrated(directory, stored.name):
            raise BedwatchError(f"{directory} has a fitted '{stored.name}' model of its own; set a different --out")
        context.study.validate_outcomes(stored.name, stored.target)
    return models


def _recalibrate_model(job: ScoringJob, stored: StoredModel) -> StoredModel:
    store, study = job.backend.store, job.study
    notes = holdouts.validate_split(store.read_table("stays", holdouts.COLUMNS), study.split)
    scores = job.collect_scores(stored)
    if overlap := scores.filter(split="train")["patient_id"].n_unique():
        raise BedwatchError(f"{stored.name} may have learnt from {overlap:,} of these patients; recalibrate on others")
    labels = Labels.read(store, study, stored.target, training_only=True)
    scores = labels.add_labels(labels.join_stays(scores.filter("in_cohort"))).drop_nulls("label").sort("stay", "hours")
    training_alerts = Alerts.model_validate(stored.provenance.study["alerts"])
    settings = stored.provenance.study | study.model_dump(mode="json", include={"split", "alerts"})
    root, provenance = store.output_directory, replace(stored.provenance, study=settings)
    source_fit = replace(stored.fit, population=get_population(stored, job.model_store))

    def recalibrate_fold(refit: Refit) -> nullcontext[Fit]:
        rows = scores.filter(~is_test(pa.chunked_array([scores["patient_id"].to_arrow()]), refit.split))
        return nullcontext(recalibrate_fit(source_fit, rows, labels, study.alerts, training_alerts))

    fit = recalibrate_fit(stored.fit, scores, labels, study.alerts, training_alerts)
    fit.counts |= {"recalibrated_from": stored.version}
    fit.counts |= save_refits(root, stored.name, provenance, list_fold_refits(study.split), recalibrate_fold)
    fit.notes += notes
    fit.population = extend_population(stored, job.model_store, store, study.split, fit.recalibration)
    return save_model(root, stored.name, fit, provenance)
