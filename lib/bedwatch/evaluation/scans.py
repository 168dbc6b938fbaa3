"""What evaluation reads, and the interface through which a stage reads it on a backend."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import polars as pl
import pyarrow as pa

from bedwatch.statistics.partitions import Partitions


@dataclass(frozen=True)
class TableScan:
    table: str
    columns: Sequence[str] | None = None
    keys: pa.Table | None = None
    """If set, only the rows that equal one of its rows are read."""
    transform: Callable[[pa.Table], pa.Table] | None = None
    """Applied to each batch. It may be pickled."""
    schema: pa.Schema | None = None
    """The schema of the results of `transform`, if it differs from that of `columns`."""

    def apply_transform(self, batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
        return map(self.transform, batches) if self.transform else iter(batches)


type PartitionBuilder[P] = Callable[[dict[str, pl.DataFrame], int], P]
"""Receives one partition's rows by table name, and that partition's index."""


class TableReader(Protocol):
    def collect_rows(self, scan: TableScan) -> pa.Table:
        """Return all rows of `scan`, in no particular order. Its `keys` or `transform` must bound their number."""

    def partition_by_patient[P](
        self, scans: Mapping[str, TableScan], partition_count: int, build: PartitionBuilder[P]
    ) -> Partitions[P]:
        """Bring together the rows of each `patient_id`. The partitions are the same on every backend."""
