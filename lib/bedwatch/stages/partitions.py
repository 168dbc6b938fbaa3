"""Evaluation's partitions and scans on a backend. A partition, or a summary of one, is one serialized row."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import polars as pl
import pyarrow as pa

from bedwatch.backends.interface import PARTITION_ID, Backend, split_by_partition
from bedwatch.evaluation.scans import PartitionBuilder, TableScan
from bedwatch.schemas import pad_table
from bedwatch.statistics.partitions import Partitions, SinglePartition, merge_summaries
from bedwatch.storage.scans import coalesce_batches
from bedwatch.study.splits import hash_patients

_VALUES = pa.schema([PARTITION_ID, ("value", pa.binary())])


@dataclass(frozen=True)
class BackendPartitions[D, P](Partitions[P]):
    backend: Backend[D]
    data: D

    @classmethod
    def from_kernel(
        cls, backend: Backend[D], data: D, kernel: Callable[[Iterator[pa.Table]], Iterable[P]]
    ) -> Partitions[P]:
        """Compute the partitions that `kernel` yields once, and retain them on the backend's disks."""

        def pack_partitions(batches: Iterator[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
            return (("partitions", _pack_value(partition)) for partition in kernel(batches))

        return cls(backend, backend.map_outputs(data, pack_partitions, {"partitions": _VALUES})["partitions"])

    def map_partitions[Q](self, function: Callable[[P], Q]) -> Partitions[Q]:
        return BackendPartitions[D, Q].from_kernel(
            self.backend, self.data, lambda batches: map(function, _unpack_values(batches))
        )

    def aggregate_by_key[K: Hashable, S, R](
        self, keys: Sequence[K], summarize: Callable[[P], Iterable[tuple[K, S]]], finish: Callable[[K, S], R]
    ) -> dict[K, R]:
        backend, indices = self.backend, {key: index for index, key in enumerate(keys)}

        def summarize_partitions(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
            for partition in _unpack_values(batches):
                yield from (_pack_value((key, summary), indices[key]) for key, summary in summarize(partition))

        def merge_and_finish(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
            summaries = defaultdict[K, list[S]](list)
            for rows in coalesce_batches(batches):
                for key, summary in _unpack_values([rows]):
                    summaries[key].append(summary)
                for parts in summaries.values():
                    parts[:] = [merge_summaries(parts)]
            yield from (_pack_value((key, finish(key, summary))) for key, (summary,) in summaries.items())

        shuffled = backend.shuffle_rows(
            backend.map_batches(self.data, summarize_partitions, _VALUES), max(len(keys), 1)
        )
        results = dict(_unpack_values([backend.collect_rows(backend.map_batches(shuffled, merge_and_finish, _VALUES))]))
        return {key: results[key] for key in keys if key in results}


@dataclass(frozen=True)
class BackendReader[D]:
    """Implements `TableReader`."""

    backend: Backend[D]

    def collect_rows(self, scan: TableScan) -> pa.Table:
        data = self.backend.read_table(scan.table, scan.columns, scan.keys)
        return self.backend.collect_rows(self.backend.map_batches(data, scan.apply_transform, self._get_schema(scan)))

    def partition_by_patient[P](
        self, scans: Mapping[str, TableScan], partition_count: int, build: PartitionBuilder[P]
    ) -> Partitions[P]:
        if partition_count == 1:
            return SinglePartition(
                build({name: pl.DataFrame(self.collect_rows(scan)) for name, scan in scans.items()}, 0)
            )
        backend, schemas = self.backend, {name: self._get_schema(scan) for name, scan in scans.items()}

        def build_partition(batches: Iterator[pa.Table]) -> Iterator[P]:
            tables, indices = {name: [schema.empty_table()] for name, schema in schemas.items()}, set()
            for index, name, rows in _unpack_values(batches):
                tables[name].append(pad_table(rows.to_arrow(), schemas[name]))
                indices.add(index)
            if indices:
                yield build(
                    {name: pl.DataFrame(pa.concat_tables(parts)) for name, parts in tables.items()}, min(indices)
                )

        split_tables = (self._split_by_patient(name, scan, partition_count) for name, scan in scans.items())
        shuffled = backend.shuffle_rows(reduce(backend.concat_datasets, split_tables), partition_count)
        return BackendPartitions[D, P].from_kernel(backend, shuffled, build_partition)

    def _split_by_patient(self, name: str, scan: TableScan, partition_count: int) -> D:
        def add_partition_ids(rows: pa.Table) -> pa.Table:
            partition_ids = hash_patients(rows["patient_id"], "partition") * partition_count
            return rows.append_column(PARTITION_ID, pa.array(partition_ids.astype("int32")))

        def split_batches(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
            batches = map(add_partition_ids, coalesce_batches(filter(len, scan.apply_transform(batches))))
            return (
                _pack_value((index, name, pl.DataFrame(rows)), index) for index, rows in split_by_partition(batches)
            )

        return self.backend.map_batches(
            self.backend.read_table(scan.table, scan.columns, scan.keys), split_batches, _VALUES
        )

    def _get_schema(self, scan: TableScan) -> pa.Schema:
        if scan.schema:
            return scan.schema
        schema = self.backend.store.get_schema(scan.table)
        return pa.schema(schema.field(name).remove_metadata() for name in scan.columns or schema.names)


def _pack_value(value: object, partition_id: int = 0) -> pa.Table:
    return pa.table([[partition_id], [pickle.dumps(value)]], _VALUES)


def _unpack_values(batches: Iterable[pa.Table]) -> Iterator[Any]:
    return (pickle.loads(value.as_buffer()) for rows in batches for value in rows["value"])
