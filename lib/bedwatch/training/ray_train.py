"""Runs the training function under Ray Train's TorchTrainer. Import this module only inside `connect_ray`."""

import logging
import os
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, override

import ray.train
import ray.train.torch
import torch.distributed
from ray.train.backend import Backend

from bedwatch.errors import BedwatchError, format_error
from bedwatch.models.interface import Fit, ProgressCallback, WorkerGroup
from bedwatch.storage.paths import StoragePath, get_filesystem, write_atomically
from bedwatch.training.cluster import embedded_ray_running, plan_workers, wait_for_capacity
from bedwatch.training.fitting import CUDA_ENVIRONMENT, ModelRows, run_fit

_MAX_FAILURES, _MAX_PREEMPTIONS = 2, 10
_COLLECTIVE_TIMEOUT = timedelta(days=7)
"""An idle rank waits in a collective for a whole fold. Ray's health checks, not this timeout, detect a dead worker."""
_PROGRESS_FILE, _PROGRESS_INTERVAL_SECONDS = "progress", 1.0
"""Ray's callbacks run in its controller, so rank 0 publishes progress in a file that the driver polls."""


def fit_on_ray(rows: ModelRows, checkpoint_directory: StoragePath, on_progress: ProgressCallback) -> Fit:
    """Fit `rows.model` in the Ray Train run whose directory is the parent of `checkpoint_directory`."""
    worker_count, resources = plan_workers(rows)
    wait_for_capacity(worker_count, resources)
    write_atomically(checkpoint_directory / _PROGRESS_FILE, b"0")
    filesystem, storage_path = get_filesystem(checkpoint_directory.parent.parent)
    is_debug, use_gpu = bool(os.environ.get("BEDWATCH_DEBUG")), "GPU" in resources
    logging.getLogger("ray.train").setLevel(logging.DEBUG if is_debug else logging.CRITICAL)
    config_class = _FileStoreConfig if embedded_ray_running.is_set() else ray.train.torch.TorchConfig
    trainer = _InterruptibleTrainer(
        _run_worker,  # type: ignore[arg-type]  # mypy sees Train V1, whose function returns nothing
        train_loop_config={"rows": rows, "checkpoint_directory": checkpoint_directory},
        # Workers exchange host objects only, so they need no NCCL.
        torch_config=config_class("gloo", timeout_s=int(_COLLECTIVE_TIMEOUT.total_seconds())),
        scaling_config=ray.train.ScalingConfig(
            num_workers=worker_count, use_gpu=use_gpu, resources_per_worker=resources
        ),
        run_config=ray.train.RunConfig(  # type: ignore[call-arg]  # mypy sees Train V1's classes
            name=checkpoint_directory.parent.name,
            storage_path=storage_path,
            storage_filesystem=filesystem,
            failure_config=ray.train.FailureConfig(  # type: ignore[call-arg]
                max_failures=_MAX_FAILURES,
                controller_failure_limit=_MAX_FAILURES,
                max_preemption_failures=_MAX_PREEMPTIONS,
            ),
            worker_runtime_env={"env_vars": CUDA_ENVIRONMENT} if use_gpu else None,
        ),
    )
    try:
        with _poll_progress(checkpoint_directory / _PROGRESS_FILE, on_progress):
            result: Any = trainer.fit()
    except ray.train.TrainingFailedError as error:
        if is_debug:
            traceback.print_exception(error)
        raise BedwatchError(_describe_failure(error)) from None
    if isinstance(fit := result.return_value, BedwatchError):
        raise fit
    fit.counts |= {"workers": worker_count, "device": "GPU" if use_gpu else "CPU"}
    return fit


def _describe_failure(error: Exception) -> str:
    text = str(error)
    if "health check" in text.lower():
        return f"a Ray worker died in each of {_MAX_FAILURES + 1} attempts; if it ran out of memory, lower ray.workers"
    if "startup timed out" in text:
        return f"the Ray cluster had no capacity for the workers in {_MAX_FAILURES + 1} attempts; lower ray.workers"
    if "Unable to set up cluster storage" in text:
        return "a Ray worker cannot read the output directory; expected an object store or a disk that all nodes share"
    return format_error(error)


@contextmanager
def _poll_progress(file: StoragePath, on_progress: ProgressCallback) -> Iterator[None]:
    finished = threading.Event()

    def poll_file() -> None:
        while not finished.wait(_PROGRESS_INTERVAL_SECONDS):
            with suppress(OSError):  # the fit itself reports a storage failure
                on_progress(float(file.read_bytes()))

    poller = threading.Thread(target=poll_file, daemon=True)
    poller.start()
    try:
        yield
    finally:
        finished.set()
        poller.join()


def _run_worker(config: dict[str, Any]) -> Fit | BedwatchError | None:
    """Return a BedwatchError instead of raising it, because Ray retries every exception."""
    team = _RayWorkerGroup(config["checkpoint_directory"])
    try:
        fit = run_fit(config["rows"], team)
        team.gather(None)  # receives the error of a rank that fails after the model's last collective
    except BedwatchError as error:
        return team.broadcast_error(error)
    return fit if team.rank == 0 else None


class _RayWorkerGroup(WorkerGroup):
    """Each worker writes its steps directly into the run's checkpoint directory.

    `ray.train.report` is a barrier, and ranks may call `kept` different numbers of times, so the checkpoint is reported
    at each `gather`, which all ranks call together.
    """

    def __init__(self, checkpoint_directory: StoragePath) -> None:
        context = ray.train.get_context()
        super().__init__(
            rank=context.get_world_rank(),
            size=context.get_world_size(),
            device=str(ray.train.torch.get_device()),
            checkpoint_directory=checkpoint_directory,
            report_progress=self._publish_progress,
        )
        storage = context.get_storage()
        path = f"{storage.experiment_fs_path}/{checkpoint_directory.name}"
        self._checkpoint = ray.train.Checkpoint(path, storage.storage_filesystem)
        self._progress_file = checkpoint_directory / _PROGRESS_FILE
        self._progress, self._publish_time = 0.0, -_PROGRESS_INTERVAL_SECONDS
        self._error: BedwatchError | None = None

    @override
    def gather[T](self, value: T) -> list[T]:
        values = self._exchange_values(value, None)
        if self._error:
            raise self._error
        ray.train.report(
            {"progress": self._progress},
            self._checkpoint if self.rank == 0 else None,
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
        )
        return values

    def broadcast_error(self, error: BedwatchError) -> BedwatchError:
        """Make the other ranks raise `error` from their next `gather`, and return the lowest rank's error."""
        if not self._error:
            self._exchange_values(None, str(error))
        return self._error or error

    def _exchange_values(self, value: Any, error_message: str | None) -> list[Any]:
        pairs = [(value, error_message)] * self.size
        torch.distributed.all_gather_object(pairs, (value, error_message))
        self._error = next((BedwatchError(message) for _, message in pairs if message is not None), None)
        return [value for value, _ in pairs]

    def _publish_progress(self, fraction: float) -> None:
        self._progress = float(fraction)
        if self.rank == 0 and time.monotonic() - self._publish_time >= _PROGRESS_INTERVAL_SECONDS:
            self._publish_time = time.monotonic()
            write_atomically(self._progress_file, str(self._progress).encode())


class _InterruptibleTrainer(ray.train.torch.TorchTrainer):
    def _register_sigint_handler(self, controller: Any) -> None:
        """Keep the caller's handler: Ray's exits with status 0 and is never uninstalled."""


class _FileStoreBackend(Backend):
    share_cuda_visible_devices = True

    @override
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        store_url = Path(os.environ["RAY_TMPDIR"], uuid.uuid4().hex).as_uri()  # a restarted group needs a new file
        arguments = (backend_config.backend, store_url, _COLLECTIVE_TIMEOUT, len(worker_group))
        initialize = torch.distributed.init_process_group
        ray.get(
            [worker_group.execute_single_async(rank, initialize, *arguments, rank) for rank in range(len(worker_group))]
        )


@dataclass
class _FileStoreConfig(ray.train.torch.TorchConfig):
    """Rendezvous through a file, because PyTorch's default TCP store listens on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileStoreBackend
