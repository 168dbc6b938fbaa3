"""Model versions, table maintenance and erasure."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bedwatch.backends.interface import Backend
from bedwatch.backends.selection import connect_store
from bedwatch.errors import BedwatchError
from bedwatch.registry import versions
from bedwatch.stages.context import open_backend
from bedwatch.stages.erasure import erase_patient
from bedwatch.stages.maintenance import compact_owned_tables, vacuum_owned_tables
from bedwatch.storage.locks import acquire_write_lock, clear_scratch_files
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import SparkSettings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class CompactionResult:
    removed_file_count: int
    added_file_count: int


@dataclass(frozen=True)
class ErasureResult:
    stay_count: int
    hospital_count: int
    unowned_tables: list[str]
    """Users' tables under `tables/`, which were not changed."""


def list_model_versions(store: TableStore) -> list[dict[str, Any]]:
    """Return a row for each stored version of each model, as `bedwatch models list` shows them."""
    return versions.describe_versions(connect_store(store))


def compare_model_versions(
    store: TableStore, model: str, version: str, other_version: str | None = None
) -> list[dict[str, str]]:
    """Return the differing settings, and the metrics on shared test patients, with a column for each version.

    A prefix of a version is enough. `other_version` is by default the promoted one.
    """
    from bedwatch.stages.compare import compare_versions

    store = connect_store(store)
    first, second = (versions.resolve_model_version(store, model, prefix) for prefix in (version, other_version))
    if first.version == second.version:
        raise BedwatchError("that is the same version twice; `bedwatch models list` shows the others")
    return [
        dict(zip(("", first.version, second.version), row, strict=True))
        for row in compare_versions(store, first, second)
    ]


def promote_model(store: TableStore, model: str, version: str) -> str:
    """Put the version with this prefix into service, and return it in full. The next run rescores every stay."""
    with _lock_store(store) as snapshot:
        return versions.promote_version(snapshot, model, version)


def rollback_model(store: TableStore, model: str) -> str:
    """Put the previously promoted version back into service, and return it."""
    with _lock_store(store) as snapshot:
        return versions.rollback_version(snapshot, model)


def compact_tables(store: TableStore, *, spark: SparkSession | None = None) -> CompactionResult:
    """Run OPTIMIZE on bedwatch's tables, to join the small files that increments leave."""
    with _open_locked_backend(store, spark) as backend:
        counts = compact_owned_tables(backend)
    return CompactionResult(counts["files"], counts["into"])


def vacuum_tables(store: TableStore, keep_days: float = 30, *, spark: SparkSession | None = None) -> int:
    """Run VACUUM, so that only the versions of the last `keep_days` stay readable. Returns the files deleted."""
    if keep_days < 0:
        raise BedwatchError(f"`keep_days` is {keep_days}; expected 0 or more")
    with _open_locked_backend(store, spark) as backend:
        return vacuum_owned_tables(backend, keep_days)


def forget_patient(
    store: TableStore,
    patient_id: str,
    *,
    hospital_id: str | None = None,
    all_hospitals: bool = False,
    drop_history: bool = False,
    spark: SparkSession | None = None,
) -> ErasureResult:
    """Remove a patient from bedwatch's tables and from every later ingest.

    This drops every earlier version of the tables, for all patients, so `drop_history` must be true. If several
    hospitals have `patient_id`, pass `hospital_id` or, for one person, `all_hospitals`.
    """
    if not drop_history:
        raise BedwatchError(
            "forget drops every earlier version of the tables, for all patients; only `issued_scores` keeps the scores "
            "as they were issued. To confirm, pass --yes, or `drop_history=True` in Python"
        )
    with _open_locked_backend(store, spark) as backend:
        counts = erase_patient(backend, str(patient_id), hospital_id and str(hospital_id), all_hospitals)
        unowned_tables = [name for name in backend.store.list_tables() if not backend.store.is_owned(name)]
        clear_scratch_files(store.output_directory)
    return ErasureResult(counts["stays"], counts["hospitals"], unowned_tables)


@contextmanager
def _lock_store(store: TableStore, spark: SparkSession | None = None) -> Iterator[TableStore]:
    (store := connect_store(store, spark=spark)).require_tables()
    with acquire_write_lock(store) as snapshot:
        yield snapshot


@contextmanager
def _open_locked_backend(store: TableStore, spark: SparkSession | None) -> Iterator[Backend]:
    with _lock_store(store, spark) as snapshot, open_backend(snapshot, SparkSettings()) as backend:
        yield backend
