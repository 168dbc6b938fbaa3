"""Start Ray without the requests that it sends even when its usage statistics are disabled."""

import os
import shutil
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bedwatch.package import CONF


@contextmanager
def disable_ray_telemetry(scratch_directory: Path) -> Iterator[dict[str, str]]:
    """Set the environment that a Ray head inherits, and yield the variables that its workers need restored.

    A head requests three cloud metadata addresses unless its HOME holds `ray_bootstrap_config.yaml`, so HOME becomes
    `scratch_directory`, which must outlive the head. A head from `ray start` also posts a report, unless the report
    URL is empty.
    """
    shutil.copy(CONF / "ray" / "ray_bootstrap_config.yaml", scratch_directory)
    worker_environment = {"HOME": os.environ.get("HOME", str(scratch_directory))}
    head_environment = {
        "HOME": str(scratch_directory),
        "PYTHONUSERBASE": site.getuserbase(),  # packages from `pip install --user` are located through HOME
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
    }
    with override_environment(head_environment):
        yield worker_environment


@contextmanager
def override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment `variables`, and restore their previous values on exit."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
