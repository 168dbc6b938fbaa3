"""What a stage asks of a backend. A stage says what to read, which kernel to apply and what to write."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa

from bedwatch.storage.access import TableAccess
from bedwatch.storage.tables import TableStore

type Kernel = Callable[[Iterator[pa.Table]], Iterator[pa.Table]]
"""From one partition's batches to output batches. A batch may omit columns that are null throughout it."""
type MultiOutputKernel = Callable[[Iterator[pa.Table]], Iterator[tuple[str, pa.Table]]]
"""A kernel that names the output of each batch."""

PARTITION_ID = pa.field("partition_id", pa.int32())
_TASK_DEVICE: ContextVar[str | None] = ContextVar("task_device", default=None)


def get_task_device() -> str | None:
    """Return the GPU that the backend has assigned to the running task, such as `cuda:0`."""
    return _TASK_DEVICE.get()


def set_task_device(device: str | None) -> None:
    _TASK_DEVICE.set(device)


def split_by_partition(batches: Iterator[pa.Table]) -> Iterator[tuple[int, pa.Table]]:
    """Yield each value of `partition_id` in a batch with its rows, without that column."""
    for rows in batches:
        partition_ids, rows = rows[PARTITION_ID.name].to_numpy(), rows.drop_columns(PARTITION_ID.name)
        if (np.diff(partition_ids) < 0).any():
            order = np.argsort(partition_ids.astype(np.min_scalar_type(partition_ids.max())), kind="stable")
            partition_ids, rows = partition_ids[order], rows.take(order)
        for start, end in pairwise(np.flatnonzero(np.diff(partition_ids, prepend=-1, append=-1))):
            yield int(partition_ids[start]), rows[start:end]


class Backend[D](Protocol):
    """D is a lazy, partitioned set of rows, which can be read any number of times."""

    store: TableStore

    @property
    def core_count(self) -> int: ...

    @property
    def tables(self) -> TableAccess:
        """The library that runs OPTIMIZE and VACUUM."""

    def read_table(self, name: str, columns: Sequence[str] | None = None, keys: pa.Table | None = None) -> D:
        """Read the snapshot's version. With `keys`, only the rows that equal one of its rows; null equals null."""

    def create_dataset(self, rows: pa.Table) -> D:
        """Return a partition for each of `rows`."""

    def concat_datasets(self, first: D, second: D) -> D: ...

    def map_batches(self, data: D, kernel: Kernel, schema: pa.Schema) -> D: ...

    def map_outputs(
        self, data: D, kernel: MultiOutputKernel, schemas: Mapping[str, pa.Schema], use_pandas: bool = False
    ) -> dict[str, D]:
        """Apply `kernel` once for all of its outputs. With `use_pandas`, Spark runs it as a pandas UDF."""

    def shuffle_rows(self, data: D, partition_count: int, order_by: Sequence[str] = ()) -> D:
        """Send each row to the partition in its `partition_id` column, and sort each partition."""

    def group_stays(self, data: D, partition_count: int, time_column: str) -> D:
        """Bring each stay's rows together, in order of `time_column`."""

    def collect_rows(self, data: D) -> pa.Table: ...

    def write_table(self, name: str, data: D, schema: pa.Schema, keys: pa.Table | None, run_id: str) -> None:
        """In one commit, replace the rows that match `keys` with `data`; without `keys`, all rows and the schema."""

    def release_resources(self) -> None:
        """Discard cached rows, and restore a session's properties."""
