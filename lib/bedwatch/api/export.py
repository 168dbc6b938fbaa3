"""Export of a model for MLflow."""

from pathlib import Path

from bedwatch.errors import BedwatchError
from bedwatch.registry.population import get_population
from bedwatch.registry.versions import resolve_model_version
from bedwatch.scoring.eligibility import get_population_limits
from bedwatch.scoring.predictions import get_input_schema
from bedwatch.scoring.pyfunc import StayModel
from bedwatch.stages.mlflow_export import write_pyfunc_model
from bedwatch.storage.paths import is_url
from bedwatch.storage.tables import TableStore


def export_model(store: TableStore, model: str, directory: Path | str, version: str | None = None) -> str:
    """Write the promoted version of `model`, or the one with the prefix `version`, as an MLflow pyfunc model.

    Returns the version. Raises BedwatchError if MLflow is not installed, or `directory` is a URL or has content.
    """
    if is_url(directory):
        raise BedwatchError("a model is exported to a local directory, not to a URL")
    stored = resolve_model_version(store, model, version)
    limits = get_population_limits(model, stored.settings, get_population(stored, store))
    write_pyfunc_model(StayModel(stored, limits, get_input_schema(stored, limits)), Path(directory).expanduser())
    return stored.version
