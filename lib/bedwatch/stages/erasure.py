"""Erases a patient: deletes their rows, and then drops every earlier version of the tables."""

import re
from dataclasses import replace
from functools import reduce
from operator import or_

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from bedwatch.backends.interface import Backend
from bedwatch.errors import BedwatchError
from bedwatch.ingest.forgotten import ForgottenPatients
from bedwatch.schemas import FORMAT_VERSION, HOSPITAL, ID_COLUMNS, PATIENT, STATE_TABLES, STAY, STAY_KEY
from bedwatch.stages.census_files import refresh_censuses
from bedwatch.stages.context import write_table
from bedwatch.stages.datasets import find_matching_keys
from bedwatch.stages.maintenance import record_latest_states
from bedwatch.storage.access import FORMAT_PROPERTY
from bedwatch.storage.delta_rs import DeltaRsTables
from bedwatch.storage.paths import remove_path
from bedwatch.storage.runs import Run
from bedwatch.storage.scans import invert_filter, match_stays
from bedwatch.storage.states import ERASURE_SUFFIX
from bedwatch.storage.tables import TableStore
from bedwatch.storage.transactions import Transaction

_OWNERS = pa.schema([HOSPITAL, PATIENT, STAY])
_OWNER_TABLES = ("stays", "entries")
"""They map stays to patients. `entries` includes the stays that were rejected."""


def erase_patient(backend: Backend, patient_id: str, hospital_id: str | None, all_hospitals: bool) -> dict[str, int]:
    """Erase the patient at `hospital_id`, at `all_hospitals`, or else at the only hospital that has the id.

    Returns the counts of `stays` and `hospitals`. Raises BedwatchError if no hospital has the id, or several do and
    neither argument says which.
    """
    if hospital_id is not None and all_hospitals:
        raise BedwatchError("give --hospital or --all-hospitals, not both")
    _require_deletable(store := backend.store)
    is_patient = ds.field("patient_id") == patient_id
    if hospital_id is not None:
        # A row that has only a patient id may be from any hospital.
        is_patient &= (ds.field("hospital_id") == hospital_id) | ds.field("hospital_id").is_null()
    stays = _find_stays(backend, is_patient)
    hospitals, forgotten = stays["hospital_id"].drop_nulls().unique().sort().to_list(), ForgottenPatients.load(store)
    if len(stays) and not hospitals and hospital_id is None:
        all_hospitals = True  # the patient has no stay, only rows without a hospital
    existing_stays = store.read_table("stays", ID_COLUMNS) if store.has_table("stays") else _OWNERS.empty_table()
    candidates = [hospital_id] if hospital_id else [None, *existing_stays["hospital_id"].unique().to_pylist()]
    erased_at = [candidate for candidate in candidates if forgotten.has_patient(candidate, patient_id)]
    if not (hospitals or erased_at or (all_hospitals and len(stays))):
        raise BedwatchError("no stay has that patient's id; it is the `patient_id` of the table `stays`")
    # An earlier erasure counts, so that repeating the command does not erase another hospital's patient.
    if hospitals and len(matches := sorted({*hospitals, *filter(None, erased_at)})) > 1 and not all_hospitals:
        raise BedwatchError(
            f"{len(matches)} hospitals have a patient with that id ({', '.join(matches)}); choose one with "
            "--hospital ID or, if it is one person, pass --all-hospitals"
        )
    # A stay that a correction has since assigned to another patient is theirs.
    reassigned = existing_stays.filter(match_stays(stays.to_arrow()) & invert_filter(is_patient))
    stays = stays.drop_nulls().join(pl.DataFrame(reassigned), on=STAY_KEY, how="anti")
    for hospital in [None] if all_hospitals else hospitals:
        ForgottenPatients.load(store).add_stays(store, stays.clear(), patient_id, hospital)
    ForgottenPatients.load(store).add_stays(store, stays)
    census_errors = refresh_censuses(backend, remove_on_error=True)
    _delete_rows(backend, stays, is_patient)
    _drop_history(backend, [name for name in store.list_owned_tables() if name not in ("runs", "metrics")])
    if census_errors:
        raise BedwatchError(f"the patient is erased from the tables, but not from a file. {census_errors[0]} Delete it")
    return {"stays": len(stays), "hospitals": stays["hospital_id"].n_unique()}


def erase_returned_stays(backend: Backend, stays: pl.DataFrame) -> list[str]:
    """Erase new stays of forgotten patients, and return notes for the user.

    Rows that came before their stay are only in `rejects` and the ledger, so only those lose their history.
    """
    _require_deletable(store := backend.store)
    changed_tables = _delete_rows(backend, stays, None)
    census_errors = refresh_censuses(backend, remove_on_error=True)
    _drop_history(backend, list(filter(store.is_owned, [*STATE_TABLES, "rejects"])))
    ForgottenPatients.load(store).add_stays(store, stays)  # last, so that an interrupted erasure is repeated
    note = (
        "Stays that had another patient's id now have a forgotten patient's, and were removed. Earlier versions of "
        "the tables still hold them, until `bedwatch forget` is repeated."
    )
    return [note] * ("stays" in changed_tables) + census_errors


def _require_deletable(store: TableStore) -> None:
    for name in store.list_owned_tables():
        detail = store.get_detail(name)
        for key in ("delta.appendOnly", "delta.enableDeletionVectors"):
            if detail and detail.properties.get(key, "").lower() == "true":
                raise BedwatchError(
                    f"the table '{name}' has {key} = true, so its rows cannot be erased; set it to false"
                )


def _find_stays(backend: Backend, is_patient: ds.Expression) -> pl.DataFrame:
    """Search every table, since a stay can outlast `stays`. Where the files are reachable, in every version."""
    store, matches = backend.store, [_OWNERS.empty_table()]
    for name in (name for name in store.list_owned_tables() if "patient_id" in store.access.get_schema(name).names):
        if isinstance(store.access, DeltaRsTables):
            matches.append(store.access.open_all_files(name, _OWNERS).to_table(filter=is_patient))
        elif store.has_table(name):
            matches.append(find_matching_keys(backend, name, ID_COLUMNS, is_patient))
    return pl.concat(pl.DataFrame(rows).select(STAY_KEY) for rows in matches).unique()


def _delete_rows(backend: Backend, stays: pl.DataFrame, is_patient: ds.Expression | None) -> list[str]:
    """Return the tables that held any. _OWNER_TABLES go last, so that an interrupted erasure can be repeated."""
    store, changed_tables = backend.store, []
    remove_path(store.output_directory / "report.html")
    for name in ("benchmark.html", "benchmark.csv"):
        remove_path(store.output_directory / name)
    run = Run("forget", counts={"stays": len(stays), "is_history_dropped": is_patient is not None})
    transaction = Transaction(store, replace(run, run_id=run.run_id + ERASURE_SUFFIX))
    for name in sorted(store.list_owned_tables(), key=_OWNER_TABLES.__contains__):
        schema = store.access.get_schema(name)
        columns = [column for column in ID_COLUMNS if column in schema.names] + ["file"] * (
            "source_table" in schema.names and "file" in schema.names
        )
        if (where := _match_erased_rows(columns, stays, is_patient)) is None:
            continue
        if store.is_incomplete(name):
            _discard_incomplete_commits(transaction, backend, name, schema)
        if store.has_table(name) and (keys := find_matching_keys(backend, name, columns, where)):
            no_rows = backend.create_dataset(schema.empty_table())
            write_table(transaction, backend, name, no_rows, schema, keys, is_changed=False)
            changed_tables.append(name)
    transaction.record_run()
    return changed_tables


def _discard_incomplete_commits(transaction: Transaction, backend: Backend, name: str, schema: pa.Schema) -> None:
    """Make the version that readers see the latest, since all others are about to go. Issued scores stay issued."""
    store = backend.store
    state, detail = store.get_state(name), store.get_detail(name)
    assert state and detail
    if name == "issued_scores":
        store.set_state(name, replace(state, version=detail.version, data_version=state.untracked_change), detail)
        return
    rows = backend.read_table(name) if state.data_version else backend.create_dataset(schema.empty_table())
    write_table(
        transaction, backend, name, rows, store.get_schema(name) if state.data_version else schema, is_changed=False
    )


def _match_erased_rows(
    columns: list[str], stays: pl.DataFrame, is_patient: ds.Expression | None
) -> ds.Expression | None:
    stay_ids, filters = stays["stay_id"].to_list(), []
    if "stay_id" in columns:
        has_id = ds.field("stay_id").isin(pa.array(stay_ids, pa.string()))
        has_key = match_stays(stays.to_arrow()) | (has_id & ds.field("hospital_id").is_null())
        filters.append(has_key if "hospital_id" in columns else has_id)
    if is_patient is not None and "patient_id" in columns:
        filters.append(is_patient)
    if stay_ids and "file" in columns:  # a file of one stay is named for it
        filters.append(
            pc.match_substring_regex(ds.field("file"), rf"(^|/)({'|'.join(map(re.escape, stay_ids))})[._/-]")
        )
    return reduce(or_, filters) if filters else None


def _drop_history(backend: Backend, tables: list[str]) -> None:
    """Delete the data files of earlier versions and, since other writers' entries can hold ids, their log files."""
    store, transaction = backend.store, Transaction(backend.store, Run("vacuum"))
    for name in tables:
        backend.tables.vacuum_table(name, 0)
        store.access.set_properties(
            name, {FORMAT_PROPERTY: str(FORMAT_VERSION)}
        )  # the entry that remains has no statistics
    record_latest_states(transaction)
    if isinstance(store.access, DeltaRsTables):
        for name in tables:
            store.access.expire_log(name)
