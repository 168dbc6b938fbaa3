"""Converts what earlier releases stored to the current formats. No other module knows of the earlier ones."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import yaml

from bedwatch.fingerprints import compute_fingerprint
from bedwatch.package import CONF
from bedwatch.storage.access import Commit
from bedwatch.storage.delta_rs import DeltaRsTables
from bedwatch.storage.paths import StoragePath, remove_path
from bedwatch.storage.states import RUN_ID_PREFIX, TableState, is_data_change


def read_table_states(run: dict[str, Any], output_directory: StoragePath) -> dict[str, TableState]:
    """Return the table states in a row of `runs`.

    Before 0.3 a row had only the analysts' tables' versions. A data version was a hash of the table's file names, and
    `ledger/aliases.json` mapped the hash after a compaction to that before.
    """
    if run.get("table_states"):
        return {name: TableState(**state) for name, state in json.loads(run["table_states"]).items()}
    tables, aliases_file = DeltaRsTables(output_directory), output_directory / "ledger" / "aliases.json"
    aliases, states = json.loads(aliases_file.read_bytes()) if aliases_file.is_file() else {}, {}
    for name, version in json.loads(run["table_versions"]).items():
        if (detail := tables.describe_table(name)) and version <= detail.version:
            files = compute_fingerprint(
                sorted(uri.rpartition("/")[2] for uri in tables.open_table(name, version).file_uris())
            )
            states[name] = TableState(detail.table_id, version, aliases.get(files, files))
    return states


def migrate_study(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the stored settings of a study in the current form. Release 0.1 had no `drug_routes`."""
    return {"drug_routes": yaml.safe_load((CONF / "drug_routes.yaml").read_bytes())} | settings


def find_outdated_study(settings: dict[str, Any], has_table: Callable[[str], bool]) -> dict[str, Any] | None:
    """Return the migrated `settings` of the last ingest if its release had no `locations`, and else None.

    Its ledger has no units or beds, so it requires a full refresh. Its tables still match the sources in `settings`.
    """
    return None if has_table("locations") else migrate_study(settings)


def label_journaled_commits(commits: list[Commit], output_directory: StoragePath) -> list[Commit]:
    """Before 0.3 commits had no run id, and an incomplete stage left the file `.pending`."""
    if not (output_directory / ".pending").is_file():
        return commits
    return [
        replace(commit, user_metadata=commit.user_metadata or RUN_ID_PREFIX) if is_data_change(commit) else commit
        for commit in commits
    ]


def remove_obsolete_files(output_directory: StoragePath) -> None:
    """Remove the journal, the lease and the aliases of releases before 0.3, after an ingest."""
    for name in (".pending", ".lease", "ledger/aliases.json"):
        remove_path(output_directory / name)


def migrate_model_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return a `model.json` in the current format. Format 2 added `recalibration`, and 3 `population`.

    Format 4 added learners to the ensemble and refits to `counts`, which earlier models simply lack.
    """
    return {"recalibration": None, "population": None} | metadata
