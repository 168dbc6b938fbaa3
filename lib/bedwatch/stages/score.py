"""The score stage: brings each model's rows of `scores`, `reasons` and `issued_scores` up to date."""

from datetime import datetime
from typing import TYPE_CHECKING

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.errors import BedwatchError
from bedwatch.features.cohort import COHORT_COLUMNS, is_scored
from bedwatch.features.feature_sets import FeatureSet
from bedwatch.registry.compatibility import find_missing_variables, require_compatible_features
from bedwatch.registry.model_files import StoredModel, has_model, load_evaluated_model, load_left_out_models, load_model
from bedwatch.schemas import (
    HELD_OUT_SCORES,
    ISSUED_SCORES,
    LEFT_OUT_SCORES,
    SCORE_ANNOTATIONS,
    SCORES,
    STAY_KEY,
    pad_table,
)
from bedwatch.stages.changes import count_changed_stays
from bedwatch.stages.context import StageContext, write_table
from bedwatch.stages.featurize import require_features
from bedwatch.storage.runs import get_last_run
from bedwatch.storage.scans import match_stays
from bedwatch.storage.transactions import Transaction
from bedwatch.study.splits import match_held_out

if TYPE_CHECKING:
    from bedwatch.scoring.eligibility import Eligibility
    from bedwatch.stages.scoring_job import ScoringJob

_ISSUED_KEY = ["model", "model_version", *STAY_KEY, "hours"]


def run_score(context: StageContext) -> None:
    store, model_store = context.store, context.model_store
    for name in context.select_models(lambda name: has_model(model_store.output_directory, name)):
        stored, features = load_compatible_model(context, name), require_features(context, name)
        staleness, last_run = context.staleness, get_last_run(store, "score", name)
        stale_stays = None if context.afresh else staleness.find_stale_scores(stored, model_store)
        fingerprint, basis = (
            staleness.hash_scoring_inputs(name, stored.version),
            staleness.hash_scoring_basis(stored, model_store),
        )
        if stale_stays is not None and stale_stays.is_empty() and last_run and last_run.signature == fingerprint:
            context.reuse_run(last_run)
            continue
        from bedwatch.stages.scoring_job import ScoringJob  # a run with nothing new imports no SciPy

        with context.begin_run("score", name, fingerprint) as transaction, context.open_backend() as backend:
            run, job = transaction.run, ScoringJob(backend, features, context.study, model_store)
            run.notes = _list_scoring_notes(context, stored, features)
            eligibility = job.find_eligibility(stored)
            run.notes += eligibility.notes
            if not last_run or last_run.counts.get("eligibility") != eligibility.fingerprint:
                stale_stays = None
            if stale_stays is None or len(stale_stays):
                _write_scores(transaction, job, stored, eligibility, stale_stays)
            scores, is_model = store.open_dataset("scores", ["model", "alert"]), ds.field("model") == name
            run.counts = count_changed_stays(stale_stays) | {
                "version": stored.version,
                "target": vars(stored.target),
                "threshold": stored.fit.alert_threshold,
                "scores": scores.count_rows(filter=is_model),
                "alerts": scores.count_rows(filter=is_model & ds.field("alert")),
                "eligibility": eligibility.fingerprint,
                "exclusions": eligibility.notes,
                "basis": basis,
                "features": store.get_data_version(stored.table),
                "patients": store.get_data_version("stays"),
            }
            if model_store == store and stored.has_held_out_fits:
                evaluated = load_evaluated_model(store.output_directory, stored)
                run.counts["held_out"] = {
                    "version": evaluated.version,
                    "threshold": evaluated.fit.alert_threshold,
                    "split": evaluated.split.model_dump(mode="json"),
                }
    if census_errors := context.refresh_censuses():
        context.runs[-1].notes = [*context.runs[-1].notes, *census_errors]


def load_compatible_model(context: StageContext, name: str) -> StoredModel:
    """Load the promoted version. Raises BedwatchError if it was fitted on other features than the study's."""
    require_compatible_features(stored := load_model(context.model_store.output_directory, name), context.study)
    return stored


def _write_scores[D](
    transaction: Transaction,
    job: ScoringJob[D],
    stored: StoredModel,
    eligibility: Eligibility,
    stays: pl.DataFrame | None,
) -> None:
    store, study, backend = transaction.store, job.study, job.backend
    turning_points = stored.model_class.finds_turning_points
    scorers = [job.build_scorer(stored, eligibility, reasons=study.reasons, turning_points=turning_points)]
    if detail_table := stored.model_class.get_detail_table(study.models[stored.name]):
        scorers.append(job.build_scorer(stored, eligibility, table=detail_table, detailed=True))
    if job.model_store == store:
        scorers += job.build_held_out_scorers(stored, eligibility, HELD_OUT_SCORES)
        scorers += [
            job.build_scorer(model, eligibility, table=LEFT_OUT_SCORES, only=match_held_out(model.split))
            for model in load_left_out_models(store.output_directory, stored)
        ]
    is_open = ds.field("length_hours").is_null()
    open_stays = store.read_table(
        "stays", STAY_KEY, is_open | (ds.field("ended_at") > study.as_of) if study.as_of else is_open
    )
    stay_keys = None if stays is None else stays.select(STAY_KEY).unique().to_arrow()
    outputs = job.compute_scores(scorers, eligibility, stay_keys, open_stays)

    # First, so that no score is visible without its entry in the audit trail.
    issued = backend.collect_rows(outputs.pop("issued_scores")) if open_stays else SCORES.empty_table()
    _append_issued_scores(transaction, issued, study.as_of)
    keys = (
        pa.table({"model": [stored.name]})
        if stay_keys is None
        else stay_keys.append_column("model", pa.repeat(stored.name, len(stay_keys)))
    )
    for name in dict.fromkeys(
        [*outputs, *filter(store.has_table, (*SCORE_ANNOTATIONS, HELD_OUT_SCORES, LEFT_OUT_SCORES))]
    ):
        schema = SCORE_ANNOTATIONS.get(name, SCORES)
        if name in outputs:
            write_table(transaction, backend, name, outputs[name], schema, keys)
        elif store.open_dataset(name, ["model"]).count_rows(filter=ds.field("model") == stored.name):
            write_table(transaction, backend, name, backend.create_dataset(schema.empty_table()), schema, keys)


def _append_issued_scores(transaction: Transaction, scores: pa.Table, as_of: datetime | None) -> None:
    store, rows = transaction.store, pl.DataFrame(scores)
    if len(scores) and store.is_owned("issued_scores") and (detail := store.get_detail("issued_scores")):
        # The latest version, since an interrupted run may have issued some.
        existing = store.access.open_dataset("issued_scores", detail.version, _ISSUED_KEY).to_table(
            _ISSUED_KEY, match_stays(scores)
        )
        rows = rows.join(pl.DataFrame(existing), on=_ISSUED_KEY, how="anti")
    if len(rows) or not store.has_table("issued_scores") or store.is_incomplete("issued_scores"):
        rows = rows.with_columns(issued_at=transaction.run.started_at, as_of=as_of)
        transaction.write_rows("issued_scores", pad_table(rows.to_arrow(), ISSUED_SCORES))


def _list_scoring_notes(context: StageContext, stored: StoredModel, features: FeatureSet) -> list[str]:
    """Raises BedwatchError if there is nothing to score."""
    study, model_directory = context.study, context.model_store.output_directory
    notes = [f"'{name}' is left out: {model_directory} holds no such model." for name in context.absent_models]
    context.absent_models.clear()
    if missing_variables := find_missing_variables(stored, context.list_measured_variables()):
        notes.append(f"The model knows these variables, and the data lack them: {', '.join(missing_variables)}.")
    rows = context.store.open_dataset(features.name, [name for name in COHORT_COLUMNS if name in features.schema.names])
    row_count, cohort_row_count = (
        rows.count_rows(),
        rows.count_rows(filter=is_scored(study.cohort, ds.field, features.schema.names)),
    )
    if study.as_of and not row_count:
        raise BedwatchError(f"no stay has anything to score by {study.as_of.isoformat()}")
    if row_count and not cohort_row_count:
        raise BedwatchError("no stay meets the study's cohort rules, so there is nothing to score")
    if row_count > cohort_row_count:
        notes.append(
            f"{row_count - cohort_row_count:,} rows of features are outside the study's cohort and have no score."
        )
    return notes
