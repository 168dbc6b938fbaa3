"""Compares two versions of a model on the test patients that they have in common.

A cross-validated version contributes its out-of-fold scores.
"""

from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Any

import polars as pl
import pyarrow.dataset as ds

from bedwatch.errors import BedwatchError
from bedwatch.evaluation.folds import add_test_folds
from bedwatch.evaluation.protocols import ProtocolEvaluator
from bedwatch.evaluation.stays import number_stays
from bedwatch.features.feature_sets import build_feature_set
from bedwatch.labels import Labels
from bedwatch.registry.model_files import EVALUATED_VERSION, StoredModel
from bedwatch.registry.population import find_training_patients
from bedwatch.registry.versions import load_feature_study
from bedwatch.schemas import STAY_KEY
from bedwatch.stages.context import open_backend
from bedwatch.stages.scoring_job import ScoringJob
from bedwatch.stages.staleness import get_run_clock
from bedwatch.statistics.partitions import SinglePartition
from bedwatch.storage.runs import get_last_run
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Split

_COMPARED_METRICS = ("auroc", "auprc", "brier", "calibration_slope", "observed_over_expected")
_KEY = [*STAY_KEY, "hours"]


def compare_versions(store: TableStore, first: StoredModel, second: StoredModel) -> list[tuple[str, str, str]]:
    """Return rows of (name, value in `first`, value in `second`): the settings that differ, then the metrics."""
    if first.target != second.target:
        raise BedwatchError("the two versions predict different outcomes, so their metrics cannot be compared")
    for stored in (stored for stored in (first, second) if stored.is_final):
        raise BedwatchError(
            f"version {stored.version} is a final fit on all patients, so it has no test patients; compare its earlier "
            f"fit, {stored.fit.counts[EVALUATED_VERSION]}"
        )
    left, right = (dict(flatten_settings(get_fit_settings(stored))) for stored in (first, second))
    rows = [(key, left.get(key, ""), right.get(key, "")) for key in left | right if left.get(key) != right.get(key)]
    metrics = [
        dict(_iter_metrics(store, *pair, (first.split, second.split)))
        for pair in zip((first, second), _score_test_rows(store, first, second), strict=True)
    ]
    return rows + [(name, value, metrics[1].get(name, "")) for name, value in metrics[0].items()]


def get_fit_settings(stored: StoredModel) -> dict[str, Any]:
    study = {
        key: stored.provenance.study.get(key) for key in ("cohort", "outcomes", "split", "alerts", "seed", "as_of")
    }
    return study | {"models": {stored.name: stored.settings.model_dump(mode="json")}}


def flatten_settings(tree: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(tree, dict):
        yield from (pair for key, value in tree.items() for pair in flatten_settings(value, f"{path}.{key}"))
    elif tree is not None:
        yield path[1:], str(tree)


def _score_test_rows(store: TableStore, *versions: StoredModel) -> list[pl.DataFrame]:
    # Scoring takes nearly all of the time, so it omits the patients whom either version trained on.
    single_fits = [stored for stored in versions if not stored.has_held_out_fits]
    is_training = [ds.field("patient_id").isin(find_training_patients(store, stored)) for stored in single_fits]
    scores, stay_keys = [], store.read_table("stays", STAY_KEY, ~reduce(or_, is_training)) if is_training else None
    for stored in versions:
        study = load_feature_study(store, stored)
        feature_run = get_last_run(store, "featurize", stored.table)
        assert feature_run  # `load_feature_study` has checked
        with open_backend(store, study.spark) as backend:
            job = ScoringJob(backend, build_feature_set(stored.table, study, get_run_clock(feature_run)), study, store)
            scores.append(job.collect_scores(stored, ds.field("in_cohort") & (ds.field("split") == "test"), stay_keys))
    return [left.join(right, on=_KEY, how="semi") for left, right in (scores, scores[::-1])]


def _iter_metrics(
    store: TableStore, stored: StoredModel, scores: pl.DataFrame, splits: tuple[Split, Split]
) -> Iterator[tuple[str, str]]:
    study = load_feature_study(store, stored)
    labels = Labels.read(store, study, stored.target)
    stays = number_stays(pl.DataFrame(store.read_table("stays")))
    scores = scores.join(stays.select(*STAY_KEY, "patient"), on=STAY_KEY)
    scores = labels.add_labels(labels.join_stays(scores)).drop_nulls("label").sort("stay", "hours")
    scores = add_test_folds(scores, stays, splits)
    if scores["label"].n_unique() < 2:
        raise BedwatchError("the test patients that the two versions share do not include both cases and controls")
    yield "training stays", f"{stored.fit.counts.get('stays', 0):,}"
    yield "shared test stays", f"{scores['stay'].n_unique():,}"
    for figure in ProtocolEvaluator(study, stored.target).evaluate_pooled(SinglePartition(scores)):
        if figure.metric in _COMPARED_METRICS and not figure.stratum and figure.value is not None:
            row = figure.to_row("prospective")
            interval = f" ({row['low']:.3f} to {row['high']:.3f})" if row["low"] is not None else ""
            yield figure.metric, f"{figure.value:.3f}{interval}"
    yield "alert threshold", f"{stored.fit.alert_threshold:.4f}"
    yield "scores that alert", f"{scores['alert'].to_numpy().mean():.1%}"
    yield "scores before the outcome that alert", f"{scores.filter('label')['alert'].to_numpy().mean():.1%}"
