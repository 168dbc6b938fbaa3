"""Scores the feature rows that the study's cohort covers. On Spark this is a pandas UDF."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.backends.interface import Backend, get_task_device
from bedwatch.backends.local import LocalBackend
from bedwatch.features.cohort import is_evaluated, is_scored
from bedwatch.features.feature_sets import FeatureSet
from bedwatch.models.common.devices import count_gpus
from bedwatch.registry.model_files import StoredModel, load_held_out_models
from bedwatch.registry.population import find_training_patients, get_population, match_training_patients
from bedwatch.schemas import PERIOD_TABLES, REASONS, SCORES, STATICS, TURNING_POINT_SCHEMA, TURNING_POINTS
from bedwatch.scoring.eligibility import Eligibility, find_eligibility
from bedwatch.scoring.rows import PASSED_THROUGH, STATUS_DEFAULTS, Scorer, apply_scorers
from bedwatch.stages.datasets import filter_rows
from bedwatch.storage.scans import coalesce_batches, match_stays
from bedwatch.storage.tables import TableStore, require_columns
from bedwatch.study.settings import Study
from bedwatch.study.splits import is_by_patient

_BYTES_PER_PARTITION = 64 << 20


@dataclass(frozen=True)
class ScoringJob[D]:
    backend: Backend[D]
    features: FeatureSet
    """With the clock of the stored feature table."""
    study: Study
    model_store: TableStore

    def find_eligibility(self, stored: StoredModel) -> Eligibility:
        return find_eligibility(self.backend.store, self.study, stored, get_population(stored, self.model_store))

    def build_scorer(self, stored: StoredModel, eligibility: Eligibility, **options: Any) -> Scorer:
        patients, hours = self._find_training_patients(stored), self.study.period_hours
        return Scorer(stored, training_patients=patients, period_hours=hours, coverage=eligibility.coverage, **options)

    def build_held_out_scorers(self, stored: StoredModel, eligibility: Eligibility, table: str) -> list[Scorer]:
        """Return a scorer for the test patients of each fit that is evaluated instead of the local model `stored`."""
        store, scorers = self.backend.store, []
        for model in load_held_out_models(store.output_directory, stored):
            is_training = ds.field("patient_id").isin(find_training_patients(store, model))
            patients = store.read_table("stays", ["patient_id"], ~is_training)["patient_id"].unique()
            scorer = Scorer(model, table, patients[:0], period_hours=self.study.period_hours)
            scorers.append(replace(scorer, only=ds.field("patient_id").isin(patients), coverage=eligibility.coverage))
        return scorers

    def collect_scores(
        self, stored: StoredModel, where: ds.Expression | None = None, stay_keys: pa.Table | None = None
    ) -> pl.DataFrame:
        """Return the scores that match `where`, without writing them: out of fold, for a local cross-validation."""
        eligibility, is_local = self.find_eligibility(stored), self.model_store == self.backend.store
        scorers = self.build_held_out_scorers(stored, eligibility, "scores") if is_local else []
        scores = self.compute_scores(scorers or [self.build_scorer(stored, eligibility)], eligibility, stay_keys)[
            "scores"
        ]
        return pl.DataFrame(
            self.backend.collect_rows(scores if where is None else filter_rows(self.backend, scores, SCORES, where))
        )

    def compute_scores(
        self,
        scorers: Sequence[Scorer],
        eligibility: Eligibility,
        stay_keys: pa.Table | None = None,
        open_stays: pa.Table | None = None,
    ) -> dict[str, D]:
        """Return the rows for each table, of `stay_keys` or of all stays. `issued_scores` has those of `open_stays`."""
        backend, features, cohort = self.backend, self.features, self.study.cohort
        # Recomputing features from `records` is faster than reading them, and brings each stay's rows together.
        is_recomputed = features.source == "records"
        columns = (features.schema if is_recomputed else backend.store.get_schema(features.name)).names
        required_columns = [
            *PASSED_THROUGH,
            *(name for scorer in scorers for name in scorer.stored.build_model().columns()),
        ]
        required_columns += eligibility.coverage.list_columns() if eligibility.coverage else []
        required_columns += STATUS_DEFAULTS if features.name in PERIOD_TABLES else []
        require_columns(features.name, columns, required_columns)
        projection = {name: ds.field(name) for name in required_columns} | {
            "in_cohort": is_evaluated(cohort, ds.field, columns)
        }
        where = is_scored(cohort, ds.field, columns) & eligibility.rule
        is_open = match_stays(open_stays) if open_stays else None
        if is_recomputed:  # for the census; a model of monitor data has too many scores to explain them all
            scorers = [replace(scorer, always_explained=is_open) for scorer in scorers]
        local_device = self._find_local_device(scorers[0].stored)

        def score_batches(batches: Iterator[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
            for scorer in scorers if (device := get_task_device() or local_device) else ():
                scorer.model.move_to(str(device))
            batches = features.map_batches(batches) if is_recomputed else batches
            inputs = (ds.dataset(rows).to_table(projection, where, use_threads=False) for rows in batches)
            for name, rows in apply_scorers(scorers, coalesce_batches(inputs)):
                yield name, rows
                if name == "scores" and is_open is not None:
                    yield "issued_scores", rows.filter(is_open)

        schemas = {scorer.table: SCORES for scorer in scorers} | ({"issued_scores": SCORES} if open_stays else {})
        if scorers[0].reasons and scorers[0].stored.model_class.explains:
            schemas["reasons"] = REASONS
        if scorers[0].turning_points:
            schemas[TURNING_POINTS] = TURNING_POINT_SCHEMA
        data = (
            backend.read_table("records", keys=stay_keys)
            if is_recomputed
            else self._read_features(scorers[0], required_columns, stay_keys)
        )
        return backend.map_outputs(data, score_batches, schemas, use_pandas=True)

    def _find_local_device(self, stored: StoredModel) -> str | None:
        """Return the GPU that the local backend's threads share, if any. Spark assigns a GPU to each task itself."""
        if not (isinstance(self.backend, LocalBackend) and stored.model_class.can_score_on_gpu()):
            return None
        import torch  # noqa: F401  # the backend limits its threads only if it is loaded before the tasks start

        return "cuda:0" if self.study.ray.gpu and count_gpus() else None

    def _read_features(self, scorer: Scorer, required_columns: list[str], stay_keys: pa.Table | None) -> D:
        backend, store, name = self.backend, self.backend.store, self.features.name
        columns, time_column = store.get_schema(name).names, self.features.time_column
        selected = {*required_columns, *(field.name for field in STATICS), time_column}
        data = backend.read_table(name, [column for column in columns if column in selected], stay_keys)
        if not scorer.stored.model_class.looks_back:
            return data
        fraction = 1 if stay_keys is None else min(1, len(stay_keys) / max(store.count_rows("stays"), 1))
        partition_count = math.ceil(
            fraction * store.access.get_size_bytes(name) / _BYTES_PER_PARTITION / backend.core_count
        )
        return backend.group_stays(data, max(partition_count, 1) * backend.core_count, time_column)

    def _find_training_patients(self, stored: StoredModel) -> pa.Array | Literal[True]:
        store = self.backend.store
        if self.model_store != store:
            return match_training_patients(store, get_population(stored, self.model_store), stored.provenance.signature)
        if is_by_patient(stored.split) and not stored.is_transferred:
            return True
        return find_training_patients(store, stored)
