"""Stored models: models/<name>/<version>/ holds JSON and safetensors, and `current` names the promoted version."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

import safetensors.numpy

from bedwatch.errors import BedwatchError
from bedwatch.models.interface import Fit, Model, Parts, Population, Target, get_model_class, serialize_arrays
from bedwatch.package import __version__
from bedwatch.storage.migrations import migrate_model_metadata, migrate_study
from bedwatch.storage.paths import StoragePath, list_directory, write_atomically
from bedwatch.study.section import Section
from bedwatch.study.settings import Split, Study

FORMAT_VERSION = 4
_FINGERPRINTS_KEY = "population/fingerprints"
_VERSION_PATTERN = "[0-9a-f]{12}"
LEFT_OUT = "left_out"
"""The subdirectory for refits, which are never promoted; and the key in `counts` of those without a hospital."""
FOLD_VERSIONS, EVALUATED_VERSION, ADAPTED_FROM = "fold_versions", "evaluated_version", "adapted_from"
"""Keys in `counts`: the refits of a cross-validation, a final model's earlier fit, and another site's version."""


@dataclass(frozen=True)
class Provenance:
    """The settings and data that a model was fitted on. The field names are keys of model.json."""

    signature: str
    """Salts the population's fingerprints, so a recalibrated or adapted model keeps that of its source."""
    study: dict[str, Any]
    table_versions: dict[str, int]
    feature_definition: dict[str, Any]
    measured: list[str] = field(default_factory=list)
    """The variables that had values in the training extracts."""


@dataclass(frozen=True)
class StoredModel:
    name: str
    version: str
    provenance: Provenance
    fit: Fit
    release: str = __version__
    """The version of bedwatch that stored it."""

    @property
    def model_class(self) -> type[Model]:
        return get_model_class(self.name)

    @property
    def target(self) -> Target:
        return self.model_class.target(self.settings)

    @property
    def table(self) -> str:
        return self.model_class.table(self.settings)

    @property
    def settings(self) -> Section:
        return self.model_class.Settings.model_validate(self.provenance.study["models"][self.name])

    @property
    def split(self) -> Split:
        return Split.model_validate(self.provenance.study["split"])

    @property
    def is_final(self) -> bool:
        return EVALUATED_VERSION in self.fit.counts

    @property
    def has_held_out_fits(self) -> bool:
        """Whether it was fitted on all patients, so that other fits are evaluated instead."""
        return self.is_final or FOLD_VERSIONS in self.fit.counts

    @property
    def is_transferred(self) -> bool:
        """Whether it was recalibrated or adapted from another site's model."""
        return bool(self.fit.recalibration) or ADAPTED_FROM in self.fit.counts

    def load_study(self, settings: dict[str, Any] | None = None) -> Study:
        """Return the training study, or the study with the stored `settings`, with only this model."""
        return Study.model_validate(
            migrate_study(settings or self.provenance.study) | {"models": {self.name: self.settings.model_dump()}}
        )

    def build_model(self) -> Model:
        return self.model_class.from_parts(self.fit.parts)


def get_model_directory(root: StoragePath, name: str) -> StoragePath:
    return root / "models" / name


def save_model(root: StoragePath, name: str, fit: Fit, provenance: Provenance, promote: bool = True) -> StoredModel:
    population = fit.population
    arrays = serialize_arrays(fit.parts.arrays | ({_FINGERPRINTS_KEY: population.fingerprints} if population else {}))
    metadata = {
        "format_version": FORMAT_VERSION,
        "bedwatch_version": __version__,
        "model": name,
        "alert_threshold": fit.alert_threshold,
        "recalibration": fit.recalibration,
        "population": population and {"ranges": population.ranges, "reference": population.reference},
        "counts": fit.counts,
        "notes": fit.notes,
        "figures": fit.figures,
        "exhibits": fit.exhibits,
        "facts": fit.parts.facts,
        "origin": vars(provenance),
        "arrays_sha256": hashlib.sha256(arrays).hexdigest(),
    }
    text = json.dumps(metadata, indent=1)
    version = hashlib.sha256(text.encode()).hexdigest()[:12]
    directory = get_model_directory(root, name) / version
    for file, content in (("arrays.safetensors", arrays), ("model.json", text.encode())):
        write_atomically(directory / file, content)
    if promote:
        set_promoted_version(root, name, version)
    return StoredModel(name, version, provenance, fit)


def list_versions(root: StoragePath, name: str) -> list[str]:
    paths = list_directory(get_model_directory(root, name), recursive=True)
    return [path[:12] for path in paths if re.fullmatch(rf"{_VERSION_PATTERN}/model\.json", path)]


def get_promoted_version(root: StoragePath, name: str) -> str | None:
    return file.read_text().strip() if (file := get_model_directory(root, name) / "current").is_file() else None


def read_promotion_history(root: StoragePath, name: str) -> list[str]:
    """Return the previously promoted versions, oldest first."""
    history = file.read_text().split() if (file := get_model_directory(root, name) / "earlier").is_file() else []
    # The last entry is the current version if a promotion was killed between its two writes.
    return history[:-1] if history[-1:] == [get_promoted_version(root, name)] else history


def set_promoted_version(root: StoragePath, name: str, version: str, history: list[str] | None = None) -> None:
    """Promote `version` atomically. A rollback passes the `history` that remains; otherwise it is extended."""
    directory, current = get_model_directory(root, name), get_promoted_version(root, name)
    if history is None and current not in (None, version):
        write_atomically(
            directory / "earlier", "\n".join([*read_promotion_history(root, name), str(current), ""]).encode()
        )
    write_atomically(directory / "current", f"{version}\n".encode())
    if history is not None:
        write_atomically(directory / "earlier", "\n".join([*history, ""]).encode())


def has_model(root: StoragePath, name: str) -> bool:
    return get_promoted_version(root, name) is not None


def load_left_out_models(root: StoragePath, stored: StoredModel) -> list[StoredModel]:
    return _load_refits(root, stored, LEFT_OUT)


def load_evaluated_model(root: StoragePath, stored: StoredModel) -> StoredModel:
    """Return the earlier fit of a final model, and any other model itself."""
    return load_model(root, stored.name, stored.fit.counts[EVALUATED_VERSION]) if stored.is_final else stored


def load_held_out_models(root: StoragePath, stored: StoredModel) -> list[StoredModel]:
    """Return the fits that are evaluated instead of `stored`, in order of fold; none if it has its own test set."""
    evaluated = load_evaluated_model(root, stored)
    return _load_refits(root, evaluated, FOLD_VERSIONS) or [evaluated] * stored.is_final


def _load_refits(root: StoragePath, stored: StoredModel, key: str) -> list[StoredModel]:
    return [load_model(root / LEFT_OUT, stored.name, version) for version in stored.fit.counts.get(key, [])]


def is_recalibrated(root: StoragePath, name: str) -> bool:
    """Return whether the promoted version is recalibrated."""
    return bool(_read_promoted_metadata(root, name).get("recalibration"))


def is_adapted(root: StoragePath, name: str) -> bool:
    """Return whether the promoted version was adapted from another site's model."""
    return ADAPTED_FROM in _read_promoted_metadata(root, name).get("counts", {})


def _read_promoted_metadata(root: StoragePath, name: str) -> dict[str, Any]:
    """Return {} if there is no promoted version, or a damaged one, which training replaces."""
    try:
        file = get_model_directory(root, name) / str(get_promoted_version(root, name)) / "model.json"
        return json.loads(file.read_bytes())
    except OSError, ValueError:
        return {}


def load_model(root: StoragePath, name: str, version: str | None = None) -> StoredModel:
    if (version := version or get_promoted_version(root, name)) is None:
        raise BedwatchError(f"{root} holds no fitted '{name}' model in service; `bedwatch train` fits one")
    directory = get_model_directory(root, name)
    damage_error = BedwatchError(f"the '{name}' model in {directory} is damaged; `bedwatch train` fits it again")
    if not re.fullmatch(_VERSION_PATTERN, version):
        raise damage_error
    try:
        metadata = migrate_model_metadata(json.loads((directory / version / "model.json").read_text()))
        if metadata["format_version"] > FORMAT_VERSION:
            raise BedwatchError(
                f"the '{name}' model has format {metadata['format_version']}, from a later bedwatch; upgrade"
            )
        arrays = (directory / version / "arrays.safetensors").read_bytes()
        if hashlib.sha256(arrays).hexdigest() != metadata["arrays_sha256"]:
            raise damage_error
        parts = Parts(metadata["facts"], safetensors.numpy.load(arrays))
        population = metadata["population"] and Population(
            **metadata["population"], fingerprints=parts.arrays.pop(_FINGERPRINTS_KEY)
        )
        fields = {key: metadata[key] for key in ("alert_threshold", "counts", "notes", "figures", "exhibits")}
        fit = Fit(parts, **fields, recalibration=metadata["recalibration"], population=population)
        return StoredModel(name, version, Provenance(**metadata["origin"]), fit, metadata["bedwatch_version"])
    except FileNotFoundError, ValueError, KeyError, TypeError:
        raise damage_error from None
