"""Writes a model version as an MLflow pyfunc model, with bedwatch's code and without pickles."""

import re
import tempfile
import warnings
from importlib import metadata
from pathlib import Path

from bedwatch.errors import BedwatchError
from bedwatch.package import __version__, copy_package
from bedwatch.scoring import pyfunc
from bedwatch.stages.mlflow_import import import_mlflow
from bedwatch.training.telemetry import override_environment

_CLUSTER_PACKAGES = ("delta-spark", "pyspark", "ray")
"""Prediction does not import them."""


def write_pyfunc_model(model: pyfunc.StayModel, directory: Path) -> None:
    """Create `directory`, whole or not at all, for its owner only. Raises BedwatchError if it has any content."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise BedwatchError(f"{directory} already exists; expected a new or empty directory")
    mlflow = import_mlflow()
    from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema

    # MLflow would check a typed array of rows value by value, and has no type for a null within one.
    inputs = Schema([ColSpec(AnyType(), pyfunc.INPUT_COLUMN)])
    types = {name: DataType.boolean if name == "alert" else DataType.double for name in pyfunc.OUTPUT_COLUMNS}
    outputs = Schema([ColSpec(Array(data_type), name) for name, data_type in types.items()])
    directory.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=directory.parent, prefix=".") as temporary_name,
        override_environment({"MLFLOW_UV_AUTO_DETECT": "false"}),  # else it copies the working directory's project
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*An input example")  # an example would be a patient's rows
        data, exported = (Path(temporary_name, name) for name in ("fit", "exported"))
        model.write_files(data)
        # The code is bundled, since a requirement named `bedwatch` would be looked up on a public index.
        package = copy_package(Path(temporary_name))
        mlflow.pyfunc.save_model(
            str(exported),
            loader_module=pyfunc.__name__,
            data_path=str(data),
            code_paths=[str(package)],
            pip_requirements=[f"mlflow-skinny=={mlflow.__version__}", *_list_requirements()],
            signature=mlflow.models.ModelSignature(inputs, outputs),
            metadata={
                "model": model.stored.name,
                "model_version": model.stored.version,
                "bedwatch_version": __version__,
                "feature_table": model.stored.table,
                "feature_columns": model.input_schema.names,
                "alert_threshold": float(model.stored.fit.alert_threshold),
            },
        )
        exported.chmod(0o700)
        exported.replace(directory)


def _list_requirements() -> list[str]:
    """Pin the installed release of each dependency of bedwatch that prediction may import."""
    requirements = (text for text in metadata.requires("bedwatch") or () if "extra ==" not in text)
    names = (re.split(r"[^\w.-]", text)[0] for text in requirements)
    # No index has a local version such as torch's 2.11.0+cpu.
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names if name not in _CLUSTER_PACKAGES]
