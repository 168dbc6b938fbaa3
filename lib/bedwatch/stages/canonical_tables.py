"""The second half of an ingest: packs the touched stays' entries, validates the result, and then writes the tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.backends.interface import PARTITION_ID, Backend
from bedwatch.errors import BedwatchError
from bedwatch.ingest import account
from bedwatch.ingest.entry_partitions import SAMPLE, EntryPartitioner, sample_entries
from bedwatch.ingest.entry_store import ENTRIES, decode_entries, split_row_types
from bedwatch.ingest.extracts import OUTPUTS, ROWS_PER_TASK, Extracts, pack_partition
from bedwatch.ingest.levels import merge_unit_statistics, sum_by_key, summarize_hospitals
from bedwatch.ingest.manifest import MANIFEST
from bedwatch.ingest.monitors.hourly import HOURLY, with_hourly_means
from bedwatch.schemas import ID_COLUMNS, RECORDS, conform_table, pad_table
from bedwatch.stages.changes import count_changed_stays, find_differing_keys, record_changes
from bedwatch.stages.context import write_table
from bedwatch.stages.datasets import filter_rows, find_matching_keys
from bedwatch.stages.ingest_monitors import Recordings
from bedwatch.stages.signal_outcomes import add_signal_outcomes
from bedwatch.stages.staging import StagedDelivery
from bedwatch.storage.blocks import SIGNAL_BLOCKS
from bedwatch.storage.scans import invert_filter, match_keys
from bedwatch.storage.transactions import Transaction
from bedwatch.study.settings import Study

_SCHEMAS = OUTPUTS | {"signals": SIGNAL_BLOCKS}
_TRACKED_TABLES = ("stays", "records", "signals")
"""Later stages ask which of their stays have changed."""
_FILE_COLUMNS = {"tallies": "file_id", "rejects": "file"}
_RECORDING_IDS = pa.schema([("recording_id", pa.int64())])


@dataclass
class _Update[D]:
    """New rows for each table, and the keys of the stored rows that they replace; None for all."""

    backend: Backend[D]
    rows: dict[str, D]
    keys: dict[str, pa.Table | None]

    def preview_table(self, name: str) -> D:
        """Return the table as it will be after the update."""
        backend, keys = self.backend, self.keys[name]
        if keys is None:
            return self.rows[name]
        retained = filter_rows(backend, backend.read_table(name), _SCHEMAS[name], invert_filter(match_keys(keys)))
        return backend.concat_datasets(self.rows[name], retained)

    def sum_over_stays(self, name: str, key_columns: list[str]) -> ds.Dataset:
        def sum_batches(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
            return (sum_by_key(ds.dataset(rows), key_columns).to_arrow() for rows in batches)

        backend = self.backend
        return ds.dataset(
            backend.collect_rows(backend.map_batches(self.preview_table(name), sum_batches, _SCHEMAS[name]))
        )


def update_canonical_tables[D](
    transaction: Transaction, backend: Backend[D], extracts: Extracts, study: Study, delivery: StagedDelivery[D]
) -> dict[str, Any]:
    """Return the run's counts. Raises BedwatchError, before any table changes, if the extracts look misread."""
    sample = backend.collect_rows(backend.map_batches(delivery.entries_to_pack, sample_entries, SAMPLE))
    partitioner, touched = EntryPartitioner(sample, ROWS_PER_TASK, backend.core_count), delivery.touched_stays
    rows = _pack_entries(backend, delivery.entries_to_pack, extracts, study, partitioner)
    if not (study.external_scores or backend.store.has_table("external_scores")):
        del rows["external_scores"]
    recording_ids = rows.pop("recording_ids")
    recordings = Recordings.from_file_ids(
        extracts, backend.collect_rows(recording_ids)[0].to_pylist() if extracts.archives else []
    )
    update = _Update(backend, rows, dict.fromkeys(_SCHEMAS, touched))
    for name, file_column in _FILE_COLUMNS.items() if touched is not None and extracts.archives else ():
        assert touched is not None
        is_replaced = match_keys(touched) & ~recordings.match_skipped_rows(file_column)
        update.keys[name] = find_matching_keys(backend, name, ["stay_id", file_column], is_replaced)

    def validate_row_counts() -> pl.DataFrame:
        row_counts = extracts.sum_row_counts(
            update.sum_over_stays("tallies", ["source_table", "file_id", "fate", "variable"])
        )
        account.raise_first_error(extracts.find_errors(row_counts, unit_statistics))
        return row_counts

    unit_statistics = merge_unit_statistics(update.sum_over_stays("levels", ["hospital_id", "variable"]))
    row_counts = validate_row_counts()
    if not (stay_timing := backend.collect_rows(update.preview_table("clocks"))):
        reasons = ", ".join(account.summarize_row_counts(row_counts)["reasons"])
        raise BedwatchError("the extracts hold no usable stay" + (f" (rejected: {reasons})" if reasons else ""))
    if extracts.archives:
        outputs = recordings.read_signals(backend, stay_timing, touched)
        rows |= {name: backend.concat_datasets(rows[name], outputs[name]) for name in _FILE_COLUMNS}
        rows["signals"], row_counts = outputs["signals"], validate_row_counts()
        add_signal_outcomes(backend, rows, stay_timing, study)
        rows["records"] = _add_hourly_means(backend, rows["records"], outputs["hourly_means"], partitioner)

    changed_stays = _write_tables(transaction, update, delivery)
    store, counts = transaction.store, account.summarize_row_counts(row_counts)
    counts |= account.summarize_cohort(store.open_dataset("stays"), store.open_dataset("outcomes"), study)
    counts["variables"] += [f"monitor_{name}" for name in counts["variables"] if extracts.archives]
    counts |= {
        "simulated": extracts.simulated,
        "hospitals": summarize_hospitals(unit_statistics),
        "files": delivery.read_file_count,
    }
    return counts | count_changed_stays(changed_stays)


def _pack_entries[D](
    backend: Backend[D], entries: D, extracts: Extracts, study: Study, partitioner: EntryPartitioner
) -> dict[str, D]:
    origins = extracts.source_files

    def partition_entries(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for kind, rows in (part for batch in batches for part in split_row_types(batch)):
            yield rows.append_column(PARTITION_ID, partitioner.assign_partitions(kind, rows))

    def pack_batches(batches: Iterator[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
        staged = decode_entries(batches, origins["file_id"], study.variables)
        if "recordings" in staged.frames:
            recording_ids = origins["file_id"].gather(staged.get_rows("recordings")["file"])
            yield "recording_ids", pa.table({"recording_id": recording_ids.to_arrow()})
        if staged.frames:
            yield from pack_partition(staged, study, origins).items()

    partitions = backend.shuffle_rows(
        backend.map_batches(entries, partition_entries, ENTRIES.append(PARTITION_ID)), partitioner.partition_count
    )
    return backend.map_outputs(partitions, pack_batches, OUTPUTS | {"recording_ids": _RECORDING_IDS})


def _add_hourly_means[D](backend: Backend[D], records: D, hourly_means: D, partitioner: EntryPartitioner) -> D:
    def partition_rows(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        return (rows.append_column(PARTITION_ID, partitioner.assign_partitions("stays", rows)) for rows in batches)

    def add_hourly_means(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        schema = pa.unify_schemas([RECORDS, HOURLY])
        rows = pa.concat_tables([schema.empty_table(), *(pad_table(batch, schema) for batch in batches)])
        means = pl.DataFrame(rows.select(HOURLY.names).filter(ds.field("variable").is_valid()))
        for batch in conform_table(rows.filter(ds.field("variable").is_null()), RECORDS).combine_chunks().to_batches():
            yield pa.table(with_hourly_means(batch, means))

    data = backend.map_batches(records, partition_rows, RECORDS.append(PARTITION_ID))
    data = backend.concat_datasets(data, backend.map_batches(hourly_means, partition_rows, HOURLY.append(PARTITION_ID)))
    return backend.map_batches(backend.shuffle_rows(data, partitioner.partition_count), add_hourly_means, RECORDS)


def _write_tables[D](transaction: Transaction, update: _Update[D], delivery: StagedDelivery[D]) -> pl.DataFrame | None:
    """Return the stays whose rows have changed; None after a full refresh."""
    backend, store, changes = update.backend, transaction.store, {}
    for name in (name for name in _TRACKED_TABLES if name in update.rows and delivery.touched_stays is not None):
        old_rows, schema = backend.read_table(name, keys=update.keys[name]), _SCHEMAS[name]
        changes[name] = find_differing_keys(
            backend, old_rows, update.rows[name], ID_COLUMNS, partial(_pad_batch, schema)
        )
    write_table(transaction, backend, "entries", delivery.entries_to_write, ENTRIES, delivery.replaced_files)
    for name, rows in update.rows.items():
        if name in changes and changes[name].is_empty():
            continue
        previous_version = store.get_data_version(name)
        write_table(transaction, backend, name, rows, _SCHEMAS[name], update.keys[name])
        if name in changes:
            record_changes(transaction, name, previous_version, changes[name])
    transaction.write_rows("deliveries", conform_table(delivery.manifest.to_arrow(), MANIFEST), "true")
    return pl.concat(changes.values()) if changes else None


def _pad_batch(schema: pa.Schema, rows: pa.Table) -> list[pa.Table]:
    return [pad_table(rows, schema)]
