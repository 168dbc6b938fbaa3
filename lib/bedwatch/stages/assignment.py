"""The step of an ingest between staging and packing: entries that have only a patient id get a stay.

The ledger stores them without one, so that a late or corrected stay finds its rows without their files.
"""

from collections.abc import Iterator

import polars as pl
import pyarrow as pa

from bedwatch.backends.interface import Backend
from bedwatch.ingest.entries import UNASSIGNED_ROW_TYPES
from bedwatch.ingest.entry_store import ENTRIES, STORED_SCHEMAS, decode_entries, encode_entries, split_row_types
from bedwatch.ingest.extracts import Extracts
from bedwatch.ingest.files import BATCH_ROWS
from bedwatch.ingest.stay_assignment import StayAssigner
from bedwatch.study.settings import Study


def collect_stay_entries[D](backend: Backend[D], entries: D) -> pa.Table:
    """Return those of `entries` whose row type is `stays`."""

    def select_stays(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        return (rows for batch in batches for row_type, rows in split_row_types(batch) if row_type == "stays")

    return backend.collect_rows(backend.map_batches(entries, select_stays, STORED_SCHEMAS["stays"]))


def find_related_stays(stay_entries: pa.Table, patient_ids: pl.Series) -> pl.Series:
    """Return the ids of the stays whose assigned rows can change when entries of `patient_ids` do.

    A correction can move a stay to another patient, so the stays of every patient who shares a stay id count too.
    """
    stays = pl.DataFrame(stay_entries.select(["patient_id", "stay_id"]))
    related = patient_ids.to_frame("patient_id")
    for column in ("patient_id", "stay_id", "patient_id"):
        related = stays.join(related, on=column, how="semi")
    return related["stay_id"].unique()


def assign_entries[D](backend: Backend[D], entries: D, stay_entries: pa.Table, extracts: Extracts, study: Study) -> D:
    """Return `entries` with each unassigned row given to one of `stay_entries`, or else converted to a reject."""
    file_ids = extracts.source_files["file_id"]
    stay_rows = decode_entries([stay_entries], file_ids, study.variables).frames["stays"]
    assigner = StayAssigner(stay_rows, study, extracts.source_files["source"])

    def assign_batches(batches: list[pa.Table]) -> Iterator[pa.Table]:
        assigner.assign_rows(staged := decode_entries(batches, file_ids, study.variables))
        return encode_entries(staged, file_ids)

    def assign_partition(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        pending: list[pa.Table] = []
        pending_row_count = 0
        for row_type, rows in (part for batch in batches for part in split_row_types(batch)):
            if row_type not in UNASSIGNED_ROW_TYPES:
                yield rows
                continue
            pending.append(rows)
            if (pending_row_count := pending_row_count + len(rows)) >= BATCH_ROWS:
                yield from assign_batches(pending)
                pending, pending_row_count = [], 0
        yield from assign_batches(pending)

    return backend.map_batches(entries, assign_partition, ENTRIES)
