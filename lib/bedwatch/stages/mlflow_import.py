"""Imports MLflow, an optional dependency, with its usage telemetry disabled."""

import importlib.util
import os
from types import ModuleType

from bedwatch.errors import BedwatchError


def import_mlflow() -> ModuleType:
    """Raises BedwatchError if MLflow is not installed."""
    if not importlib.util.find_spec("mlflow"):
        raise BedwatchError("MLflow is not installed; install bedwatch with its extra `mlflow`")
    # MLflow reads this when it is imported, and again at each event. It stays set, since the module stays loaded.
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    return importlib.import_module("mlflow")
