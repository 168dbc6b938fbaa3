"""The entry point of training: chooses between this process and Ray Train, and manages checkpoints."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bedwatch.models.common.devices import count_gpus
from bedwatch.models.interface import Fit, ProgressCallback, WorkerGroup, get_model_class, ignore_progress
from bedwatch.storage.paths import StoragePath, remove_path
from bedwatch.training.cluster import MAX_DEFAULT_WORKERS, connect_ray, get_cluster_address
from bedwatch.training.fitting import CUDA_ENVIRONMENT, ModelRows, run_fit, should_use_gpu
from bedwatch.training.telemetry import override_environment


class Trainer(ExitStack):
    """A context manager that fits models. Ray starts when a fit first needs it, and stops on exit."""

    @contextmanager
    def fit_model(
        self,
        rows: ModelRows,
        output_directory: StoragePath,
        signature: str,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Iterator[Fit]:
        """Fit `rows.model`, and yield the result for the caller to store.

        Checkpoints are written under `output_directory`, and only a fit with the same `signature` resumes from them.
        They are deleted when the block exits without an error. `on_progress` may be called from another thread.
        Raises BedwatchError if the model rejects the data, the cluster has no capacity, or workers keep failing.
        """
        if get_model_class(rows.model).trains_on == "driver":
            yield run_fit(rows, WorkerGroup())
            return
        model_directory = output_directory / ".checkpoints" / rows.model
        checkpoint_directory = model_directory / signature / "steps"
        if should_use_ray(rows):
            self.enter_context(connect_ray(rows.study.ray))
            from bedwatch.training.ray_train import fit_on_ray

            yield fit_on_ray(rows, checkpoint_directory, on_progress)
        else:
            yield _fit_in_process(rows, checkpoint_directory, on_progress)
        remove_path(model_directory)


def should_use_ray(rows: ModelRows) -> bool:
    """Return whether the study asks for Ray, or the fit needs several processes to use this host's GPUs or cores."""
    study, model_class = rows.study, get_model_class(rows.model)
    if study.ray.workers or get_cluster_address(study.ray):
        return True
    if model_class.trains_on == "gpus" and _count_usable_gpus(rows) > 1:
        return True
    return _count_cores() > 1 and model_class.should_use_processes(study.models[rows.model], study)


def _fit_in_process(rows: ModelRows, checkpoint_directory: StoragePath, on_progress: ProgressCallback) -> Fit:
    team = WorkerGroup(
        device="cuda:0" if _count_usable_gpus(rows) else "cpu",
        thread_count=min(_count_cores(), MAX_DEFAULT_WORKERS),
        checkpoint_directory=checkpoint_directory,
        report_progress=on_progress,
    )
    with override_environment({} if team.device == "cpu" else CUDA_ENVIRONMENT):
        fit = run_fit(rows, team)
    fit.counts |= {"device": "CPU" if team.device == "cpu" else "GPU"}
    return fit


def _count_cores() -> int:
    from joblib import cpu_count  # unlike the standard library's, it respects a container's CPU quota

    return min(cpu_count(), os.process_cpu_count() or 1)


def _count_usable_gpus(rows: ModelRows) -> int:
    with override_environment(CUDA_ENVIRONMENT):
        return count_gpus() if should_use_gpu(rows) else 0
