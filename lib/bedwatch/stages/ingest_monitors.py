"""Monitor ingest. The shuffle is by block, not by stay, so that no worker holds the whole of a year-long stay."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Self, cast

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.backends.interface import PARTITION_ID, Backend
from bedwatch.errors import BedwatchError
from bedwatch.ingest.account import ROW_COUNTS
from bedwatch.ingest.extracts import Extracts, ReadingTask, encode_tasks
from bedwatch.ingest.files import compute_task_count
from bedwatch.ingest.manifest import describe_files
from bedwatch.ingest.monitors.archive import Archive
from bedwatch.ingest.monitors.assembly import Reconciliation, assemble_blocks, index_stays, read_fragments
from bedwatch.ingest.monitors.fragments import FRAGMENTS
from bedwatch.ingest.monitors.hourly import HOURLY, compute_hourly_means
from bedwatch.schemas import REJECTS
from bedwatch.storage.blocks import SIGNAL_BLOCKS

_ROWS_PER_TASK = 4_000_000


@dataclass(frozen=True)
class Recordings:
    """The recordings that mention a touched stay, or no stay. They are too large to store as entries."""

    extracts: Extracts
    file_ids: frozenset[int]
    skipped_files: pl.DataFrame
    """The `file_id` and `file` of the other recordings."""

    @classmethod
    def from_file_ids(cls, extracts: Extracts, file_ids: list[int]) -> Self:
        is_selected = pl.col("file_id").is_in(file_ids)
        if len(missing_files := extracts.retained_files.filter(is_selected)):
            raise BedwatchError(
                f"missing_files is keep, but the stays of {describe_files(missing_files)} are being computed again "
                "from their recordings; restore the files, or set `missing_files` to delete"
            )
        is_recording = pl.col("source").is_in([archive.name for archive in extracts.archives])
        return cls(extracts, frozenset(file_ids), extracts.source_files.filter(is_recording, ~is_selected))

    def match_skipped_rows(self, file_column: str) -> ds.Expression:
        """Return a filter for the skipped recordings' rows of `tallies` (by `file_id`) or `rejects` (by `file`)."""
        return ds.field(file_column).isin(self.skipped_files[file_column].to_arrow()) & ds.field("stay_id").is_null()

    def read_signals[D](
        self, backend: Backend[D], stay_timing: pa.Table, touched_stays: pa.Table | None
    ) -> dict[str, D]:
        """Return the touched stays' `signals` and `hourly_means`, and the recordings' `rejects` and `tallies`."""
        extracts, clocks = self.extracts, index_stays(stay_timing)
        is_touched = np.ones(len(clocks), bool)
        if touched_stays is not None:
            is_touched = clocks["stay_id"].is_in(touched_stays[0].drop_null().to_pylist()).to_numpy()
        splits = self._list_splits()
        row_count = sum(split.row_count for *_, archive_splits in splits for _, split in archive_splits)
        partition_count = compute_task_count(row_count, _ROWS_PER_TASK, backend.core_count)

        def read_splits(batches: Iterator[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
            for archive, _, task_splits in extracts.decode_tasks(batches):
                for _, split in task_splits:
                    account: Reconciliation = {}
                    for fragments in map(pa.table, read_fragments(cast(Archive, archive), split, clocks, account)):
                        stay, block = (fragments[name].to_numpy().astype(np.int64) for name in ("stay", "block"))
                        partition_ids = pa.array((stay * 7919 + block) % partition_count, PARTITION_ID.type)
                        yield "fragments", fragments.append_column(PARTITION_ID, partition_ids).filter(is_touched[stay])
                    yield from account.items()

        def build_signals(batches: Iterator[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
            for signals in assemble_blocks((batch for rows in batches for batch in rows.to_batches()), clocks):
                yield "signals", pa.table(signals)
                yield from (("hourly_means", pa.table(means)) for means in compute_hourly_means(signals))

        tasks = backend.create_dataset(encode_tasks(extracts.plan_tasks(splits, backend.core_count, _ROWS_PER_TASK)))
        schemas = {"fragments": FRAGMENTS.append(PARTITION_ID), "rejects": REJECTS, "tallies": ROW_COUNTS}
        outputs = backend.map_outputs(tasks, read_splits, schemas)
        fragments = backend.shuffle_rows(outputs.pop("fragments"), partition_count, ["stay", "block"])
        if self.skipped_files.is_empty():
            _require_samples(backend, outputs)
        return outputs | backend.map_outputs(
            fragments, build_signals, {"signals": SIGNAL_BLOCKS, "hourly_means": HOURLY}
        )

    def _list_splits(self) -> list[ReadingTask]:
        file_ids = self.extracts.source_files["file_id"].to_list()
        files = (file for file in self.extracts.iter_files() if file_ids[file[0]] in self.file_ids)
        return [
            (
                archive,
                archive.name,
                [(index, split) for index, *_, file in group for split in archive.list_sample_splits(file)],
            )
            for archive, group in groupby(files, lambda file: file[1])
            if isinstance(archive, Archive)
        ]


def _require_samples[D](backend: Backend[D], outputs: dict[str, D]) -> None:
    if backend.collect_rows(outputs["tallies"]).filter(ds.field("fate") == "kept"):
        return
    rejects = pl.DataFrame(backend.collect_rows(outputs["rejects"])).top_k(1, by="rows").to_dicts()
    causes = [f": {row['detail' if row['reason'] == 'unreadable_recording' else 'reason']}" for row in rejects]
    raise BedwatchError(f"no recording gave a sample{''.join(causes)}")
