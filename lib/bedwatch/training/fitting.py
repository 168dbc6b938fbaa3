"""The training function, which runs in this process or on each Ray Train worker."""

from typing import Protocol

from bedwatch.models.interface import Fit, TrainingRows, WorkerGroup, get_model_class
from bedwatch.registry.model_files import StoredModel
from bedwatch.study.settings import Study

CUDA_ENVIRONMENT = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
"""Read when CUDA starts. With the default of 8 hardware queues, four concurrent fits take twice as long as one."""


class ModelRows(TrainingRows, Protocol):
    """Training rows that name their model and study. Ray pickles them for its workers."""

    @property
    def model(self) -> str: ...

    @property
    def study(self) -> Study: ...

    @property
    def source_model(self) -> StoredModel | None: ...


def should_use_gpu(rows: ModelRows) -> bool:
    """Return whether the study allows a GPU, and `rows.model` can train on one with its settings and `rows`."""
    return rows.study.ray.gpu and get_model_class(rows.model).can_train_on_gpu(rows.study.models[rows.model], rows)


def run_fit(rows: ModelRows, team: WorkerGroup) -> Fit:
    """Fit `rows.model`, or adapt `rows.source_model`, as one worker of `team`."""
    fit_model = rows.source_model.build_model().adapt if rows.source_model else get_model_class(rows.model).fit
    return fit_model(rows.study.models[rows.model], rows.study, rows, team)
