"""Whether a store's tables still follow from the study and from the tables before them, stay by stay."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl
import pyarrow.dataset as ds

from bedwatch.features.clock import ReferenceTime
from bedwatch.features.feature_sets import FeatureSet, build_feature_set
from bedwatch.fingerprints import compute_fingerprint
from bedwatch.ingest.forgotten import ForgottenPatients
from bedwatch.models.interface import get_model_class
from bedwatch.package import __version__
from bedwatch.registry.model_files import StoredModel
from bedwatch.schemas import (
    DESCRIPTIONS,
    HELD_OUT_SCORES,
    ID_COLUMNS,
    LEFT_OUT_SCORES,
    PERIOD_TABLES,
    SCORE_ANNOTATIONS,
    STATE_TABLES,
)
from bedwatch.stages.changes import find_changed_stays
from bedwatch.storage.runs import Run, get_last_run
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Study
from bedwatch.study.splits import is_by_patient

CANONICAL_TABLES = ("stays", "records", "outcomes", "episodes", "rejects", "signals")
_INGEST_STATE_TABLES = tuple(name for name in STATE_TABLES if name != "changes")
_TRAINING_BLOCKS = ("cohort", "outcomes", "split", "alerts", "protocols", "seed")


def get_run_clock(run: Run) -> ReferenceTime:
    """Return the clock of a run of `featurize`."""
    now = run.counts.get("clock")
    return ReferenceTime(datetime.fromisoformat(now) if now else None, is_set=bool(run.study.get("as_of")))


@dataclass(frozen=True)
class Staleness:
    """A stage's `basis` is a fingerprint of all that forces a full refresh. It is taken before the stage writes."""

    study: Study
    store: TableStore
    clock: ReferenceTime

    @property
    def ingested_tables(self) -> tuple[str, ...]:
        return (*self._required_tables, *filter(self.store.has_table, ["locations"]))

    @property
    def _required_tables(self) -> tuple[str, ...]:
        """Without `locations`, so that the fingerprints of a store from before that table remain valid."""
        return (*CANONICAL_TABLES, "external_scores") if self.study.external_scores else CANONICAL_TABLES

    def get_feature_set(self, model_name: str) -> FeatureSet:
        return build_feature_set(self.study.get_feature_table(model_name), self.study, self.clock)

    def hash_data_versions(self, *tables: str) -> str:
        return compute_fingerprint([self.store.get_data_version(name) for name in tables])

    def hash_untracked_ingest_changes(self) -> str:
        changes = self._list_untracked_changes([*self._required_tables, *_INGEST_STATE_TABLES])
        return compute_fingerprint([*changes, *filter(None, self._list_untracked_changes(["locations"]))])

    def is_ingest_intact(self, last_run: Run, settings_fingerprint: str) -> bool:
        """False if the settings have changed, or another writer or an incomplete run has written its tables."""
        untracked = self.hash_untracked_ingest_changes()
        recorded = last_run.counts["settings"], last_run.counts["written"], last_run.counts.get("untracked", untracked)
        return recorded == (settings_fingerprint, self.hash_data_versions(*self.ingested_tables), untracked)

    def hash_ingest_state(self) -> str:
        """While this stays the same, an ingest can be an increment of the last."""
        return compute_fingerprint(self.hash_data_versions(*_INGEST_STATE_TABLES), self._list_forgotten(), __version__)

    def hash_feature_inputs(self, features: FeatureSet) -> str:
        return compute_fingerprint(self.hash_data_versions(features.source), features.definition, self._dump_limits())

    def find_current_feature_run(self, features: FeatureSet) -> Run | None:
        last_run = get_last_run(self.store, "featurize", features.name)
        current = self.hash_feature_inputs(features), self.hash_data_versions(features.name)
        return last_run if last_run and (last_run.signature, last_run.counts["written"]) == current else None

    def hash_feature_basis(self, features: FeatureSet) -> str:
        untracked = self._list_untracked_changes([features.name])
        return compute_fingerprint(
            features.definition, self._dump_limits(), features.schema.names, untracked, __version__
        )

    def find_stale_features(self, features: FeatureSet) -> pl.DataFrame | None:
        """Return the stays to recompute; None for all."""
        last_run = get_last_run(self.store, "featurize", features.name)
        current = {"basis": self.hash_feature_basis(features), "written": self.hash_data_versions(features.name)}
        if not last_run or not current.items() <= last_run.counts.items():
            return None
        if (changed := find_changed_stays(self.store, features.source, last_run.counts["source"])) is None:
            return None
        period_seconds = round(self.study.period_hours * 3600) if features.name in PERIOD_TABLES else None
        stays = self.store.read_table("stays", [*ID_COLUMNS, "started_at", "ended_at"])
        advanced = self.clock.find_stale_stays(get_run_clock(last_run), stays, period_seconds, self.study.limits)
        return pl.concat([changed, pl.DataFrame(advanced.select(ID_COLUMNS))]).unique()

    def hash_training_inputs(self, model_name: str) -> str:
        """A fit resumes only from the checkpoints of one with the same fingerprint."""
        study = self.study
        settings = [*(getattr(study, block) for block in _TRAINING_BLOCKS), study.scoring.allow_other_populations]
        tables = self.hash_data_versions(*CANONICAL_TABLES, study.get_feature_table(model_name))
        return compute_fingerprint(tables, study.models[model_name], settings, study.as_of, __version__)

    def list_differing_blocks(self, stored: StoredModel) -> list[str]:
        """Return the study's blocks that differ from those with which `stored` was fitted."""
        fitted, current = stored.provenance.study, self.study.model_dump(mode="json")
        blocks = [f"models.{stored.name}"] * (stored.settings != self.study.models[stored.name])
        was_allowed = fitted.get("scoring", {}).get("allow_other_populations", False)
        if get_model_class(stored.name).upper_limits and was_allowed != self.study.scoring.allow_other_populations:
            blocks.append("scoring")
        return blocks + [block for block in _TRAINING_BLOCKS if fitted.get(block, current[block]) != current[block]]

    def hash_scoring_inputs(self, model_name: str, version: str) -> str:
        features = self.hash_feature_inputs(self.get_feature_set(model_name))
        return compute_fingerprint(features, version, self.study.cohort, self.study.outcomes)

    def hash_scoring_basis(self, stored: StoredModel, model_store: TableStore) -> str:
        study = self.study
        detail_table = get_model_class(stored.name).get_detail_table(study.models[stored.name])
        tables = ["scores", *SCORE_ANNOTATIONS, LEFT_OUT_SCORES, *filter(None, [detail_table])]
        tables += [HELD_OUT_SCORES] * stored.has_held_out_fits
        is_foreign = model_store != self.store
        # Without a stored population, the other store's stays say who the training patients were.
        foreign_stays = is_foreign and not stored.fit.population and model_store.get_data_version("stays")
        settings = study.cohort, study.scoring, study.period_hours, study.reasons, detail_table
        untracked = self._list_untracked_changes(tables)
        return compute_fingerprint(stored.version, settings, is_foreign, foreign_stays, untracked, __version__)

    def find_stale_scores(self, stored: StoredModel, model_store: TableStore) -> pl.DataFrame | None:
        """Return the stays to score again; None for all."""
        last_run, split = get_last_run(self.store, "score", stored.name), stored.split
        if not last_run or last_run.counts.get("basis") != self.hash_scoring_basis(stored, model_store):
            return None
        changed = find_changed_stays(self.store, stored.table, last_run.counts["features"])
        is_by_hash = is_by_patient(split) and not (
            split.leave_one_hospital_out or stored.is_final or stored.is_transferred
        )
        if changed is None or (model_store == self.store and is_by_hash):
            return changed
        # Whether a stay is a test stay then depends on the patient's other stays.
        if (stays := find_changed_stays(self.store, "stays", last_run.counts["patients"])) is None:
            return None
        related = self.store.read_table(
            "stays", ID_COLUMNS, ds.field("patient_id").isin(stays["patient_id"].to_arrow())
        )
        return pl.concat([changed, pl.DataFrame(related)]).unique()

    def hash_evaluation_basis(self, signatures: Sequence[str], model_store: TableStore) -> str:
        """While this stays the same, so do a model's metrics. `signatures` are of its scores and its comparators'."""
        tables = [name for name in DESCRIPTIONS if name not in ("runs", "metrics", "issued_scores")]
        ingest_run = get_last_run(self.store, "ingest")
        return compute_fingerprint(
            self.hash_data_versions(*tables),
            self._list_untracked_changes(["metrics"]),
            self._list_forgotten(),
            *signatures,
            ingest_run and ingest_run.signature,
            str(model_store.output_directory),
            self.study.model_dump(mode="json", exclude={"spark", "ray"}),
            __version__,
        )

    def _list_untracked_changes(self, tables: Iterable[str]) -> list[str | None]:
        return list(map(self.store.get_untracked_change, tables))

    def _list_forgotten(self) -> list[str]:
        return sorted(ForgottenPatients.load(self.store).hashes)

    def _dump_limits(self) -> dict[str, Any]:
        return self.study.limits.model_dump(mode="json", exclude={"trusted_units"})  # that one changes no table
