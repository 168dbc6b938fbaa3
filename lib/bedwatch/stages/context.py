"""What every stage works with: the study, a snapshot of the tables, the models, and a backend."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from bedwatch.backends.interface import Backend
from bedwatch.backends.selection import create_backend
from bedwatch.errors import BedwatchError, find_worker_error
from bedwatch.features.clock import ReferenceTime
from bedwatch.progress import Progress
from bedwatch.registry.compatibility import add_model_variables
from bedwatch.registry.model_files import StoredModel
from bedwatch.stages.census_files import has_censuses, refresh_censuses
from bedwatch.stages.staleness import Staleness
from bedwatch.stages.summary import describe_run
from bedwatch.storage.paths import StoragePath, parse_path
from bedwatch.storage.runs import Run, get_last_run
from bedwatch.storage.tables import TableStore
from bedwatch.storage.transactions import Transaction
from bedwatch.study.settings import SparkSettings, Study

_LOGGER = logging.getLogger(__name__)


@dataclass
class StageContext:
    study: Study
    store: TableStore
    model_names: list[str]
    external_names: list[str] = field(default_factory=list)
    """The external scores to evaluate."""
    are_models_named: bool = False
    """If not, a stage skips the study's models that have not been fitted."""
    foreign_store: TableStore | None = None
    """The store of `--models-from`."""
    data_directory: StoragePath | None = None
    afresh: bool = False
    progress: Progress = field(default_factory=Progress)
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    runs: list[Run] = field(default_factory=list)
    """The stages that ran, or were found up to date."""
    absent_models: list[str] = field(default_factory=list)
    """Skipped, and not yet reported."""
    configured_study: Study | None = None
    """`study` before the variables of other sites' models were added to it."""

    @property
    def model_store(self) -> TableStore:
        return self.foreign_store or self.store

    @property
    def staleness(self) -> Staleness:
        return Staleness(
            self.study, self.store, ReferenceTime(self.study.as_of or self.started_at, bool(self.study.as_of))
        )

    def get_training_study(self, source: StoredModel | None) -> Study:
        """Return the study with only its own variables and those of `source`, not those of any other model."""
        configured = self.configured_study or self.study
        study = self.study.model_copy(update={"periods": configured.periods, "variables": configured.variables})
        return add_model_variables(source, study) if source else study

    @contextmanager
    def begin_run(self, stage: str, subject: str = "", fingerprint: str = "") -> Iterator[Transaction]:
        """Yield a transaction, and record its run if the block completes."""
        study = self.study.model_dump(mode="json", exclude={"spark", "ray"})  # those two can hold credentials
        run = Run(stage, subject, fingerprint, study=study | {"data": self.data_directory and str(self.data_directory)})
        transaction = Transaction(self.store, run)
        _LOGGER.debug("starting %s %s as %s", stage, subject, run.run_id)
        with self.progress.track_stage(f"{stage} {subject}".strip()):
            yield transaction
            transaction.record_run()
        self._report_run(run)

    def open_backend(self) -> AbstractContextManager[Backend[Any]]:
        return open_backend(self.store, self.study.spark, self.progress.set_fraction)

    def refresh_censuses(self) -> list[str]:
        """Rewrite the store's census files, and return a message for each that failed."""
        if not has_censuses(self.store):
            return []
        with open_backend(self.store, self.study.spark) as backend:
            return refresh_censuses(backend)

    def find_data_directory(self) -> StoragePath | None:
        """Return the directory of the extracts: that of the arguments, or else the one last ingested."""
        last_run = None if self.data_directory else get_last_run(self.store, "ingest")
        return parse_path(last_run.study["data"]) if last_run and last_run.study["data"] else self.data_directory

    def list_measured_variables(self) -> list[str]:
        ingest_run = get_last_run(self.store, "ingest")
        return ingest_run.counts.get("variables", []) if ingest_run else []

    def reuse_run(self, run: Run) -> None:
        """Report an earlier run whose results are still current."""
        run.seconds = 0
        self._report_run(run)

    def select_models(self, is_available: Callable[[str], bool]) -> list[str]:
        """Return the named models or else the available ones, since a store can be older than the study's others."""
        selected = [
            name for name in self.model_names if self.are_models_named or is_available(name)
        ] or self.model_names
        self.absent_models += [name for name in self.model_names if name not in selected]
        return selected

    def _report_run(self, run: Run) -> None:
        self.runs.append(run)
        _LOGGER.info("%s", "\n".join(describe_run(run)))


@contextmanager
def open_backend(
    store: TableStore, settings: SparkSettings, report_progress: Callable[[float], None] | None = None
) -> Iterator[Backend[Any]]:
    """Yield the backend for one run. A BedwatchError in a Spark worker is raised as such."""
    backend = create_backend(store, settings, report_progress)
    try:
        yield backend
    except Exception as error:
        if not isinstance(error, BedwatchError) and (worker_error := find_worker_error(error)):
            raise worker_error from error
        raise
    finally:
        with suppress(Exception):  # a session that has died must not hide the cause
            backend.release_resources()


def write_table[D](
    transaction: Transaction,
    backend: Backend[D],
    name: str,
    data: D,
    schema: pa.Schema,
    keys: pa.Table | None = None,
    is_changed: bool = True,
) -> None:
    """Replace the rows that match `keys`, by default all, with `data`."""
    run_id = transaction.run.run_id
    transaction.commit_table(name, schema, lambda: backend.write_table(name, data, schema, keys, run_id), is_changed)
