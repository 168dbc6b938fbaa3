"""The connection to Ray, either a cluster or an embedded instance on loopback, and the resources that a fit uses."""

import json
import logging
import math
import os
import secrets
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from bedwatch.errors import BedwatchError
from bedwatch.interrupts import restore_signal_handlers
from bedwatch.models.interface import get_model_class
from bedwatch.network import require_listening
from bedwatch.package import copy_package
from bedwatch.study.settings import RaySettings
from bedwatch.training.fitting import ModelRows, should_use_gpu
from bedwatch.training.telemetry import disable_ray_telemetry, override_environment

MAX_DEFAULT_WORKERS = 8
_TIMEOUT_VARIABLE = "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"
_CAPACITY_TIMEOUT_SECONDS, _AUTOSCALING_TIMEOUT_SECONDS = 30, 900
embedded_ray_running = threading.Event()
"""Set while this process runs a Ray instance that bedwatch started, and that must listen on loopback only."""


def get_cluster_address(settings: RaySettings) -> str | None:
    """Return `ray.address` or RAY_ADDRESS, or None if neither names a cluster."""
    address = settings.address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


@contextmanager
def connect_ray(settings: RaySettings) -> Iterator[None]:
    """Connect to the configured cluster, or start an embedded Ray.

    A Ray session that is already open is used as it is, and left open.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    address = get_cluster_address(settings)
    environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
        "RAY_TRAIN_METRICS_ENABLED": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    }
    if address:
        require_listening(address, "Ray cluster")
    else:
        # A token for this process keeps the host's other users out, without a file in the home directory.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        loopback = socket.if_nameindex()[0][1]
        # Ray reads the first variable on import. Without it, Ray binds every interface regardless of its address.
        environment |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
        }
    os.environ.update(environment)
    import ray

    options: dict[str, Any] = {
        "logging_level": logging.CRITICAL,
        "log_to_driver": bool(os.environ.get("BEDWATCH_DEBUG")),
    }
    with ExitStack() as cleanup:
        with ExitStack() as startup:
            if address:
                upload_directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bedwatch-"))
                options["runtime_env"] = _build_runtime_environment(Path(upload_directory))
            else:
                # In the default RAY_TMPDIR logs remain, and Ray Train contacts the cluster last started there.
                scratch_directory = cleanup.enter_context(
                    tempfile.TemporaryDirectory(prefix="", dir=os.environ.get("RAY_TMPDIR"), ignore_cleanup_errors=True)
                )
                cleanup.enter_context(override_environment({"RAY_TMPDIR": scratch_directory}))
                embedded_ray_running.set()
                cleanup.callback(embedded_ray_running.clear)
                options |= {
                    "runtime_env": {"env_vars": startup.enter_context(disable_ray_telemetry(Path(scratch_directory)))},
                    "include_dashboard": False,
                    # Workers read Delta themselves, so the object store carries only the fitted model.
                    "object_store_memory": 256 << 20,
                    "_node_ip_address": "127.0.0.1",
                }
            cleanup.callback(ray.shutdown)
            with restore_signal_handlers():
                ray.init(address or "local", **options)
        yield


def _build_runtime_environment(upload_directory: Path) -> dict[str, Any]:
    """Ship the driver's bedwatch package to the workers, unless `ray job submit` already ships modules."""
    job_environment = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})
    if {"py_modules", "excludes"} & set(job_environment):
        return {}
    return {"py_modules": [str(copy_package(upload_directory))]}


def plan_workers(rows: ModelRows) -> tuple[int, dict[str, float]]:
    """Return the worker count, and the resources of each worker. Workers that outnumber cores or GPUs share them."""
    import ray

    settings, current = rows.study.ray, ray.cluster_resources()
    limits = current | _get_autoscaling_limits()
    use_gpu = should_use_gpu(rows) and limits.get("GPU", 0) >= 1
    is_per_gpu = use_gpu and get_model_class(rows.model).trains_on == "gpus"
    default_count = current.get("GPU", 0) if is_per_gpu else min(current.get("CPU", 0), MAX_DEFAULT_WORKERS)
    worker_count = settings.workers or max(1, int(default_count))
    unit_counts = {name: int(limits.get(name, 0)) or worker_count for name in ("CPU", "GPU")[: 1 + use_gpu]}
    resources = {
        name: math.floor(100 / math.ceil(worker_count / unit_count)) / 100 for name, unit_count in unit_counts.items()
    }
    # A fit that is mostly CPU work must not wait for, or be confined to, a GPU node with few cores.
    if use_gpu and not is_per_gpu and _count_worker_slots(resources) < worker_count:
        del resources["GPU"]
    return worker_count, resources


def _count_worker_slots(resources: dict[str, float]) -> int:
    """Return how many workers with `resources`, each at most one unit, the running nodes can hold."""
    import ray

    return sum(
        min(int(node["Resources"].get(name, 0)) * int(1 / amount) for name, amount in resources.items())
        for node in ray.nodes()
        if node["Alive"]
    )


def wait_for_capacity(worker_count: int, resources: dict[str, float]) -> None:
    """Raise BedwatchError unless the cluster can schedule the workers in time. The request triggers autoscaling."""
    import ray

    current = ray.cluster_resources()
    can_grow = any(
        limit > current.get(name, 0) for name, limit in _get_autoscaling_limits().items() if name in resources
    )
    default_timeout = _AUTOSCALING_TIMEOUT_SECONDS if can_grow else _CAPACITY_TIMEOUT_SECONDS
    timeout = float(os.environ.get(_TIMEOUT_VARIABLE, default_timeout))
    group = ray.util.placement_group([resources] * worker_count)
    try:
        if not group.wait(timeout):
            available = ray.available_resources()
            required = " and ".join(f"{worker_count * amount:g} {name}" for name, amount in resources.items())
            free = " and ".join(f"{available.get(name, 0):g} {name}" for name in resources)
            raise BedwatchError(
                f"the Ray cluster has no capacity for {worker_count} workers after {timeout:g} s: they need "
                f"{required}, and {free} are free; lower ray.workers, or raise {_TIMEOUT_VARIABLE} to wait longer"
            )
    finally:
        ray.util.remove_placement_group(group)


def _get_autoscaling_limits() -> dict[str, float]:
    """Return the maximum of each resource that the autoscaler may provide, as Ray Train itself reads it."""
    from ray._private.state import state

    return dict(state.get_max_resources_from_cluster_config() or {})
