"""The two phases of a monitor ingest: file splits to fragments, and fragments to blocks."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.ingest import account
from bedwatch.ingest.cells import AmbiguousValuesError
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.files import FileSplit, MissingFileError
from bedwatch.ingest.monitors.archive import Archive
from bedwatch.ingest.monitors.fragments import FRAGMENTS, Fragmenter
from bedwatch.ingest.reader import prefix_errors
from bedwatch.storage import blocks
from bedwatch.storage.blocks import BEATS, SIGNAL_BLOCKS, SIGNALS, STORED_SECONDS

Reconciliation = dict[str, pa.Table]
_BLOCKS_PER_BATCH = 16
_SPOOL_BYTES = 64 << 20


def index_stays(timing: pa.Table) -> pl.DataFrame:
    """Add `stay`, the row index by which fragments refer to their stay."""
    return pl.DataFrame(timing).with_row_index("stay").cast({"stay": pl.Int32})


def read_fragments(
    archive: Archive, split: FileSplit, timing: pl.DataFrame, reconciliation: Reconciliation
) -> Iterator[pa.RecordBatch]:
    """Yield the fragments of `split` once all of it is read, or none if it is damaged. Updates `reconciliation`."""
    fragmenter = Fragmenter(archive, split, timing)
    names = {"source_table": archive.name, "file": split.file.name}
    source_file = pl.DataFrame(names | {"file_id": account.compute_file_id(*names.values())})
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as spool, prefix_errors(split.file.name):
        try:
            with pa.ipc.new_stream(spool, FRAGMENTS) as stream:
                for batch in fragmenter:
                    stream.write_batch(batch)
        except AmbiguousValuesError, MissingFileError:
            raise  # these do not mean that the recording is damaged
        except BedwatchError as error:
            reconciliation.update(account.build_tables(_reject_split(split, str(error)), source_file))
            return
        reconciliation.update(account.build_tables(fragmenter.staged, source_file, by_file=True))
        spool.seek(0)
        yield from pa.ipc.open_stream(spool)


def _reject_split(split: FileSplit, cause: str) -> StagedRows:
    """Reject `split` as a single row, since its rows cannot be counted."""
    staged, recording = StagedRows(), pl.DataFrame({"file": 0, "row": split.first_row, "rows": 1})
    staged.count_rows("read", recording)
    staged.reject_rows(
        recording, "unreadable_recording", pl.lit(True), pl.lit(cause.removeprefix(split.file.name).lstrip(", "))
    )
    return staged


def assemble_blocks(fragments: Iterable[pa.RecordBatch], timing: pl.DataFrame) -> Iterator[pa.RecordBatch]:
    """Merge `fragments`, which must be sorted by stay and block, into SIGNAL_BLOCKS batches."""
    stays = timing.to_arrow().select([field.name for field in blocks.STAY_COLUMNS])
    rows = (fragment for batch in fragments for fragment in batch.to_pylist())
    merged = (
        (*key, _merge_fragments(list(group)))
        for key, group in itertools.groupby(rows, lambda f: (f["stay"], f["block"]))
    )
    while batch := list(itertools.islice(merged, _BLOCKS_PER_BATCH)):
        stay, block, arrays = zip(*batch, strict=True)
        columns = [
            *stays.take(list(stay)).columns,
            pa.array(block),
            *map(blocks.pack_arrays, zip(*arrays, strict=True)),
        ]
        yield from pa.table(columns, SIGNAL_BLOCKS.names).cast(SIGNAL_BLOCKS).combine_chunks().to_batches()


def _merge_fragments(fragments: list[dict[str, Any]]) -> list[np.ndarray | None]:
    """Merge one block's `fragments`. Samples at the same time are averaged, so their order does not matter."""

    def read_samples(signal: str, time_type: type) -> tuple[np.ndarray, np.ndarray]:
        selected = [fragment for fragment in fragments if fragment["signal"] == signal]
        times, values = (b"".join(fragment[part] for fragment in selected) for part in ("times", "values"))
        return np.frombuffer(times, time_type), np.frombuffer(values, np.float32)

    def average_by_index(indices: np.ndarray, values: np.ndarray, size: int) -> np.ndarray | None:
        if not len(indices):
            return None
        indices = indices.astype(np.intp)
        with np.errstate(invalid="ignore"):
            return (np.bincount(indices, values, size) / np.bincount(indices, minlength=size)).astype(np.float32)

    beat_times, intervals = read_samples(BEATS, np.uint32)
    distinct, inverse = np.unique(beat_times, return_inverse=True)
    beats = [distinct if len(distinct) else None, average_by_index(inverse, intervals, len(distinct))]
    return [*(average_by_index(*read_samples(signal, np.uint16), STORED_SECONDS) for signal in SIGNALS), *beats]
