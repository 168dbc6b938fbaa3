"""The first half of an ingest: new and changed files become entries, which determine the stays to pack again."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.backends.databases import DatabaseCopy
from bedwatch.backends.interface import Backend
from bedwatch.ingest.account import compute_file_id
from bedwatch.ingest.entry_store import ENTRIES, decode_entries, encode_entries, split_row_types
from bedwatch.ingest.extracts import Extracts, encode_tasks
from bedwatch.ingest.files import list_split_files, require_unchanged
from bedwatch.ingest.forgotten import ForgottenPatientError, ForgottenPatients
from bedwatch.ingest.manifest import build_manifest, read_manifest, select_retained_files
from bedwatch.schemas import STAY_KEY, TEXT
from bedwatch.stages.assignment import assign_entries, collect_stay_entries, find_related_stays
from bedwatch.stages.changes import find_differing_keys
from bedwatch.stages.datasets import cache_rows, filter_rows
from bedwatch.storage.scans import match_keys
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Study

_RETURNED_STAYS = pa.schema((name, TEXT) for name in STAY_KEY)


@dataclass(frozen=True)
class StagedDelivery[D]:
    manifest: pl.DataFrame
    read_file_count: int
    entries_to_write: D
    replaced_files: pa.Table | None
    """The key of the stored entries that `entries_to_write` replace; None for all."""
    entries_to_pack: D
    touched_stays: pa.Table | None
    """Their `stay_id`; None for all. It includes null: what belongs to no stay is summed again each time."""


def stage_files[D](
    backend: Backend[D], extracts: Extracts, database_copy: DatabaseCopy, study: Study, is_full_refresh: bool
) -> StagedDelivery[D]:
    """Read the files that the last ingest did not, without writing a table.

    Raises ForgottenPatientError if they hold new stays of forgotten patients.
    """
    store, forgotten = backend.store, ForgottenPatients.load(backend.store)
    previous, current = read_manifest(store), build_manifest(extracts, study, forgotten)
    retained = select_retained_files(previous, current, extracts, study, store)
    extracts.add_retained_files(retained)
    manifest = pl.concat([current, retained])
    present, ingested = (
        files.drop_nulls("fingerprint") for files in (manifest, retained if is_full_refresh else previous)
    )
    new_files = present.join(ingested, on=["file_id", "fingerprint"], how="anti")
    old_files = ingested.join(present, on=["file_id", "fingerprint"], how="anti")
    database_copy.copy_files(set(extracts.source_files.join(new_files, on="file_id", how="semi")["file"]))
    new_entries = _read_files(backend, extracts, forgotten, new_files)

    if is_full_refresh:
        entries = new_entries
        if len(retained):
            entries = backend.concat_datasets(entries, backend.read_table("entries", keys=_get_file_keys(retained)))
        assigned = entries
        if extracts.patient_tables:
            assigned = assign_entries(backend, entries, collect_stay_entries(backend, entries), extracts, study)
            assigned = cache_rows(backend, assigned, ENTRIES)
        return StagedDelivery(manifest, len(new_files), entries, None, assigned, None)

    old_entries = backend.read_table("entries", keys=_get_file_keys(old_files))
    file_ids, variable_names = pl.concat([old_files, new_files])["file_id"], list(study.variables)

    def find_changed_ids(column: str) -> pl.Series:
        normalize = partial(_normalize_entries, file_ids, variable_names, column)
        return find_differing_keys(backend, old_entries, new_entries, [column], normalize)[column]

    stay_ids = find_changed_ids("stay_id")
    replaced_files = _get_file_keys(pl.concat([old_files, new_files]))
    if extracts.patient_tables:
        stored_stays = collect_stay_entries(backend, backend.read_table("entries", keys=pa.table({"kind": ["stays"]})))
        new_stays = collect_stay_entries(backend, new_entries)
        stay_ids.append(find_related_stays(pa.concat_tables([stored_stays, new_stays]), find_changed_ids("patient_id")))
    touched = pa.table({"stay_id": pa.array({None, *stay_ids, *_list_stays_with_rejects(store, old_files)}, TEXT)})
    entries = backend.concat_datasets(
        filter_rows(backend, new_entries, ENTRIES, match_keys(touched)),
        filter_rows(backend, backend.read_table("entries", keys=touched), ENTRIES, ~match_keys(replaced_files)),
    )
    if extracts.patient_tables:
        stays = pa.concat_tables([stored_stays.filter(~match_keys(replaced_files)), new_stays])
        entries = assign_entries(backend, entries, stays, extracts, study)
        entries = filter_rows(backend, entries, ENTRIES, match_keys(touched))
    entries = cache_rows(backend, entries, ENTRIES)
    return StagedDelivery(manifest, len(new_files), new_entries, replaced_files, entries, touched)


def _read_files[D](backend: Backend[D], extracts: Extracts, forgotten: ForgottenPatients, files: pl.DataFrame) -> D:
    """Return the entries of `files`."""

    def read_splits(batches: Iterator[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
        for reader, table, splits in extracts.decode_tasks(batches):
            for entries in reader.read(table, splits):
                yield from (("returned", stays.select(STAY_KEY).to_arrow()) for stays in forgotten.remove_rows(entries))
                yield from (("entries", rows) for rows in encode_entries(entries, extracts.source_files["file_id"]))

    planned_splits = extracts.list_splits(set(files["file_id"]))
    tasks = extracts.plan_tasks(planned_splits, backend.core_count)
    split_files = list_split_files(split for *_, splits in planned_splits for _, split in splits)
    schemas = {"entries": ENTRIES, "returned": _RETURNED_STAYS}
    outputs = backend.map_outputs(backend.create_dataset(encode_tasks(tasks)), read_splits, schemas)
    # On Spark, the first collection reads the files.
    returned = backend.collect_rows(outputs["returned"]) if forgotten.hashes or split_files else None
    for file in split_files:
        require_unchanged(file)
    if returned:
        raise ForgottenPatientError(pl.DataFrame(returned).unique())
    return outputs["entries"]


def _get_file_keys(files: pl.DataFrame) -> pa.Table:
    return files.select(file="file_id").unique().to_arrow()


def _normalize_entries(
    file_ids: pl.Series, variable_names: list[str], key_column: str, batch: pa.Table
) -> Iterator[pa.Table]:
    """Yield the rows of the types that have `key_column`, without their row numbers and however they were stored."""
    keyed_rows = (rows for _, rows in split_row_types(batch) if key_column in rows.column_names)
    staged = decode_entries(keyed_rows, file_ids, variable_names)
    for row_type in list(staged.frames):
        rows = staged.get_rows(row_type).drop("row", strict=False)
        rows = rows.with_columns(pl.col(pl.Categorical).cast(pl.String))
        yield rows.with_columns(kind=pl.lit(row_type)).to_arrow()


def _list_stays_with_rejects(store: TableStore, files: pl.DataFrame) -> list[str]:
    """A reject names its row, whose number a correction of `files` may have changed."""
    if files.is_empty():
        return []
    origin = ["source_table", "file"]
    rejects = pl.DataFrame(store.read_table("rejects", [*origin, "stay_id"], ds.field("stay_id").is_valid()))
    origins, file_ids = rejects.select(origin).unique(), set(files["file_id"])
    outdated = origins.filter(
        pl.Series([compute_file_id(*row) in file_ids for row in origins.rows()], dtype=pl.Boolean)
    )
    return rejects.join(outdated, on=origin)["stay_id"].unique().to_list()
