"""The published models that release f4e3707 stored, with the feature rows of its simulated patients."""

import tarfile
from pathlib import Path

from bedwatch.registry.model_files import load_model
from bedwatch.storage.tables import TableStore

PRESETS = {"cim": "picu", "deeppbs": "nicu", "preterm_forest": "nicu", "sepsis": "nicu", "ward_ann": "ward"}


def load_released_model(build_once, name):
    """Return the stored model `name`, and its feature rows in order of stay and time."""

    def unpack_archive(directory):
        with tarfile.open(Path(__file__).with_name("released") / f"f4e3707-{PRESETS[name]}.tar.xz") as archive:
            archive.extractall(directory, filter="data")

    store = TableStore(build_once(f"released-{PRESETS[name]}", unpack_archive) / PRESETS[name] / "out")
    stored = load_model(store.output_directory, name)
    features = store.read_table(stored.table)
    return stored, features.sort_by(
        [(key, "ascending") for key in ("stay_id", "block", "hours") if key in features.column_names]
    )
