"""Range partitioning of entries by their stay's start, so that a delivery of recent stays touches few files."""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.ingest.entries import COUNTED_REASONS
from bedwatch.ingest.entry_store import coalesce_row_types
from bedwatch.ingest.files import compute_task_count
from bedwatch.ingest.measurement_blocks import BLOCK_TYPE

SAMPLE = pa.schema([("key", pa.int64()), ("start", pa.int64()), ("row_count", pa.float64())])
"""A stay with its `start`, or else a sampled entry with the `row_count` of staged rows that it represents."""
_ROWS_PER_SAMPLE = 2000
_KEY_COUNT = 2**63


def sample_entries(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yield rows of SAMPLE: every stay that has a calendar, and one entry for about _ROWS_PER_SAMPLE staged rows."""
    for row_type, rows in coalesce_row_types(batches):
        keys = _compute_keys(row_type, rows)
        if row_type == "stays":
            stays = pl.DataFrame(rows).select(key=keys, start=pl.when("has_calendar").then(pl.coalesce("^start_.*$")))
            yield stays.drop_nulls().to_arrow()
        ends = np.cumsum(rows["row_count"].to_numpy()) if row_type == BLOCK_TYPE else np.arange(1, len(rows) + 1)
        sample_count = math.ceil(ends[-1] / _ROWS_PER_SAMPLE)
        interval = ends[-1] / sample_count
        indices = np.searchsorted(ends, (np.arange(sample_count) + 0.5) * interval)
        yield pa.table({"key": keys[indices], "row_count": np.full(sample_count, interval)})


class EntryPartitioner:
    """Constructed on the driver from the rows of `sample_entries`, and then serialized to the tasks."""

    def __init__(self, sample: pa.Table, rows_per_partition: int, core_count: int) -> None:
        rows = pl.DataFrame(sample)
        stays = rows.drop_nulls("start").group_by("key").agg(pl.col("start").min()).sort("key")
        self._keys = stays["key"].to_numpy()
        self._ranks = stays["start"].rank("ordinal").to_numpy() - 1
        entries = rows.drop_nulls("row_count")
        quantiles, row_counts = self._get_quantiles(entries["key"].to_numpy()), entries["row_count"].to_numpy()
        self.partition_count = compute_task_count(round(row_counts.sum()), rows_per_partition, core_count)
        levels = np.arange(1, self.partition_count) / self.partition_count
        self._boundaries = (
            np.quantile(quantiles, levels, weights=row_counts, method="inverted_cdf") if len(entries) else levels
        )

    def assign_partitions(self, row_type: str, rows: pa.Table) -> pa.Array:
        """Return the partition of each of the stored `rows`, which have `row_type`."""
        quantiles = self._get_quantiles(_compute_keys(row_type, rows))
        return pa.array(np.searchsorted(self._boundaries, quantiles).astype(np.int32))

    def _get_quantiles(self, keys: np.ndarray) -> np.ndarray:
        """Return the fraction of stays that start before each key's, or else a uniform hash between 0 and 1."""
        if not len(self._keys):
            return keys / _KEY_COUNT
        indices = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return np.where(self._keys[indices] == keys, self._ranks[indices] / len(self._keys), keys / _KEY_COUNT)


def _compute_keys(row_type: str, rows: pa.Table) -> np.ndarray:
    """Return each row's partition key. Some tables have no `hospital_id`, so only `stay_id` is hashed."""
    key, columns = pl.col("stay_id").hash(), ["stay_id"]
    if row_type == "rejects":  # rows that are counted by file must be in one partition
        row_key = pl.when(pl.col("stay_id").is_null()).then(pl.col("row").hash()).otherwise(key)
        key = pl.when(pl.col("reason").is_in(COUNTED_REASONS)).then(pl.col("file").hash()).otherwise(row_key)
        columns += ["row", "reason", "file"]
    return pl.DataFrame(rows.select(columns)).select((key // 2).cast(pl.Int64)).to_series().to_numpy()
