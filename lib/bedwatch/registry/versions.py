"""Listing, promotion and rollback of a model's versions."""

from typing import Any

from bedwatch.errors import BedwatchError
from bedwatch.registry import model_files
from bedwatch.registry.compatibility import add_model_variables, require_compatible_features
from bedwatch.registry.model_files import ADAPTED_FROM, EVALUATED_VERSION, StoredModel
from bedwatch.storage.paths import list_directory
from bedwatch.storage.runs import Run, get_last_run, list_runs
from bedwatch.storage.tables import TableStore
from bedwatch.storage.transactions import Transaction
from bedwatch.study.section import format_unknown_name
from bedwatch.study.settings import Study
from bedwatch.study.splits import is_cross_validated


def describe_versions(store: TableStore) -> list[dict[str, Any]]:
    """Return a row for each version of each model, oldest first. Raises BedwatchError if there is none."""
    root, rows = store.output_directory, []
    for name in list_directory(root / "models"):
        fitted_at = {
            run.counts["version"]: run.started_at
            for stage in ("train", "recalibrate")
            for run in list_runs(store, stage, name)
        }
        evaluations = list_runs(store, "evaluate", name)[::-1]
        # The metrics in a final model's evaluation are those of its earlier fit.
        metrics = {
            run.counts.get(EVALUATED_VERSION, run.counts.get("version")): run.counts["headline"] for run in evaluations
        }
        for version in sorted(model_files.list_versions(root, name), key=lambda key: str(fitted_at.get(key, ""))):
            fit = (stored := model_files.load_model(root, name, version)).fit
            rows.append(
                {
                    "model": name,
                    "version": version,
                    "in_service": version == model_files.get_promoted_version(root, name),
                    "fitted_at": fitted_at[version].strftime("%Y-%m-%d %H:%M") if version in fitted_at else None,
                    "stays": fit.counts.get("stays"),
                    "threshold": fit.alert_threshold,
                    "last_auroc": metrics.get(version, {}).get("AUROC over all periods"),
                    "origin": _describe_origin(stored),
                }
            )
    if not rows:
        raise BedwatchError(f"{root} holds no fitted model; `bedwatch train` fits them")
    return rows


def _describe_origin(stored: StoredModel) -> str | None:
    templates = {
        "recalibrated_from": "recalibrated from {}",
        ADAPTED_FROM: "adapted from {}",
        EVALUATED_VERSION: "final fit of {}",
    }
    clauses = [
        template.format(stored.fit.counts[key]) for key, template in templates.items() if key in stored.fit.counts
    ]
    if is_cross_validated(stored.split):
        clauses.append(f"cross-validated in {stored.split.folds} folds")
    return ", ".join(clauses) or None


def resolve_model_version(store: TableStore, name: str, prefix: str | None) -> StoredModel:
    """Load the one version of the model `name` that starts with `prefix`, or the promoted one if None."""
    root = store.output_directory
    if name not in (names := list(list_directory(root / "models"))):
        raise BedwatchError(format_unknown_name("model", name, names) if names else f"{root} holds no fitted model")
    if not prefix:
        return model_files.load_model(root, name)
    matches = [version for version in model_files.list_versions(root, name) if version.startswith(prefix)]
    if len(matches) != 1:
        raise BedwatchError(f"'{prefix}' names {len(matches)} versions of {name}; `bedwatch models list` shows them")
    return model_files.load_model(root, name, matches[0])


def load_feature_study(store: TableStore, stored: StoredModel) -> Study:
    """Return the study that last built the model's features. Raises BedwatchError if they are incompatible."""
    if not (feature_run := get_last_run(store, "featurize", stored.table)):
        raise BedwatchError(f"{store.output_directory} has no {stored.table}; run `bedwatch featurize` first")
    study = stored.load_study(feature_run.study)
    if stored.is_transferred:  # a run adds these for as long as the version is in service
        study = add_model_variables(stored, study)
    require_compatible_features(stored, study)
    return study


def promote_version(store: TableStore, name: str, version: str) -> str:
    """Promote the version that starts with `version`, and return its full name."""
    load_feature_study(store, stored := resolve_model_version(store, name, version))
    model_files.set_promoted_version(store.output_directory, name, stored.version)
    Transaction(store, Run("promote", name, counts={"version": stored.version})).record_run()
    return stored.version


def rollback_version(store: TableStore, name: str) -> str:
    """Promote the previously promoted version, and return its name. Each call goes back one more version."""
    resolve_model_version(store, name, None)  # raises for an unknown or damaged model
    if not (history := model_files.read_promotion_history(store.output_directory, name)):
        raise BedwatchError(f"no other version of {name} was in service before this one")
    load_feature_study(store, resolve_model_version(store, name, history[-1]))
    model_files.set_promoted_version(store.output_directory, name, history[-1], history[:-1])
    Transaction(store, Run("rollback", name, counts={"version": history[-1]})).record_run()
    return history[-1]
