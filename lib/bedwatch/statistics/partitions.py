"""Partitions that each hold whole patients, and the merging of their summaries.

A metric is written once: as a summary of one partition, and a function of the merged summary.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import polars as pl


class Partitions[P](ABC):
    """A value of type P for each partition. Its methods' functions may be pickled, and run in other processes."""

    @abstractmethod
    def map_partitions[Q](self, function: Callable[[P], Q]) -> Partitions[Q]:
        """Apply `function` to each partition once, and retain the results."""

    @abstractmethod
    def aggregate_by_key[K: Hashable, S, R](
        self, keys: Sequence[K], summarize: Callable[[P], Iterable[tuple[K, S]]], finish: Callable[[K, S], R]
    ) -> dict[K, R]:
        """Return `finish` of the merged summary of each of `keys` that `summarize` yields for any partition.

        `summarize` yields a key at most once. Each key is merged and finished in a task of its own.
        """

    def compute_summary[S](self, summarize: Callable[[P], S]) -> S:
        """Return the `merge_summaries` of each partition's summary."""
        return self.aggregate_by_key([0], lambda partition: [(0, summarize(partition))], lambda _, summary: summary)[0]


@dataclass(frozen=True)
class SinglePartition[P](Partitions[P]):
    """All patients in this process. Nothing is merged, so nothing is approximated."""

    value: P

    def map_partitions[Q](self, function: Callable[[P], Q]) -> Partitions[Q]:
        return SinglePartition(function(self.value))

    def aggregate_by_key[K: Hashable, S, R](
        self, keys: Sequence[K], summarize: Callable[[P], Iterable[tuple[K, S]]], finish: Callable[[K, S], R]
    ) -> dict[K, R]:
        return {key: finish(key, summary) for key, summary in summarize(self.value)}


@dataclass(frozen=True)
class SortedRows:
    """The first `limit` rows of all partitions, in order of `columns`."""

    rows: pl.DataFrame
    columns: Sequence[str]
    limit: int | None = None

    @classmethod
    def from_frame(cls, rows: pl.DataFrame, columns: Sequence[str], limit: int | None = None) -> Self:
        return cls(rows.sort(columns)[:limit], columns, limit)

    @classmethod
    def merge_parts(cls, parts: Sequence[Self]) -> Self:
        return cls.from_frame(pl.concat(part.rows for part in parts), parts[0].columns, parts[0].limit)


def merge_summaries(parts: Sequence[Any]) -> Any:
    """Add numbers, and arrays padded on their last axis. Merge dicts and tuples by item.

    Any other type must have a class method `merge_parts`.
    """
    match first := parts[0]:
        case dict():
            keys = dict.fromkeys(chain.from_iterable(parts))
            return {key: merge_summaries([part[key] for part in parts if key in part]) for key in keys}
        case tuple():
            return tuple(map(merge_summaries, zip(*parts, strict=True)))
        case np.ndarray():
            total = np.zeros((*first.shape[:-1], max(part.shape[-1] for part in parts)), np.result_type(*parts))
            for part in parts:
                total[..., : part.shape[-1]] += part
            return total
        case int() | float() | np.number():
            return sum(parts)
    return type(first).merge_parts(parts)
