"""The rows that `period_features` and `severity_scores` share: each stay's periods, with their status."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bedwatch.features.clock import ReferenceTime
from bedwatch.features.grid import Grid
from bedwatch.schemas import RECORD_SPAN
from bedwatch.storage.lists import compute_item_offsets, flatten_lists
from bedwatch.study.settings import Limits

_STAYS_PER_BATCH = 1000


@dataclass(frozen=True)
class PeriodRows:
    records: pa.RecordBatch
    series: pa.Table
    spans: pa.Table
    """The flattened lists of `records`, with each item's `stay`."""
    series_offsets: np.ndarray
    """Series i has the flattened results from series_offsets[i] up to series_offsets[i + 1]."""
    grid: Grid
    is_open: np.ndarray
    """For each stay."""

    @classmethod
    def iter_batches(
        cls, records: pa.RecordBatch, period_hours: float, limits: Limits, time: ReferenceTime
    ) -> Iterator[Self]:
        seconds, max_gap = round(period_hours * 3600), round(limits.longest_silence_days * 86_400)
        for first in range(0, len(records), _STAYS_PER_BATCH):
            batch = records.slice(first, _STAYS_PER_BATCH)
            series, spans = flatten_lists(batch["series"]), flatten_lists(batch["spans"])
            offsets = compute_item_offsets(series["value"])
            available, last_data = pc.list_flatten(series["available"]).to_numpy(), np.zeros(len(batch), np.int32)
            np.maximum.at(last_data, series["stay"].to_numpy(), np.maximum.reduceat(available, offsets[:-1]))
            np.maximum.at(last_data, spans["stay"].to_numpy(), spans["available"].to_numpy())
            reference, follow_up, is_open = time.get_reference_seconds(
                batch, last_data.astype(np.float64), seconds, max_gap
            )
            yield cls(batch, series, spans, offsets, Grid.from_stays(reference, follow_up, seconds), is_open)

    def select_care(self, setting: str) -> pa.Table:
        return self.spans.filter(pc.and_(pc.equal(self.spans["kind"], "care"), pc.equal(self.spans["name"], setting)))

    def has_started(self, spans: pa.Table) -> np.ndarray:
        return self.grid.has_occurred(spans["stay"].to_numpy(), spans["available"].to_numpy())

    def build_columns(self, schema: pa.Schema) -> dict[str, np.ndarray | pa.Array]:
        """Return each period's time, status and care settings, and the columns of `schema` that `records` has."""
        grid, records = self.grid, self.records
        return {
            "period": grid.period,
            "hours": grid.end_second / 3600,
            "complete": (is_complete := grid.end_second == grid.period * grid.seconds),
            "is_provisional": ~is_complete & self.is_open[grid.stay],
            "had_icu": self.has_started(self.select_care("icu")),
            "had_nicu": self.has_started(self.select_care("nicu")),
            **{name: records[name].take(grid.stay) for name in records.schema.names if name in schema.names},
        }

    def build_batch(
        self, schema: pa.Schema, columns: Mapping[str, np.ndarray | pa.Array], mask: np.ndarray | bool = True
    ) -> pa.RecordBatch:
        """Return the rows in `mask`, without those from before the start of a record that starts late."""
        rows = pa.record_batch([_to_arrow(columns[field.name], field.type) for field in schema], schema=schema)
        late_starts = self.spans.filter(pc.equal(self.spans["kind"], RECORD_SPAN))
        recorded_from = np.full(len(self.records), -np.inf)
        recorded_from[late_starts["stay"].to_numpy()] = late_starts["start"].to_numpy()
        is_retained = mask & (self.grid.end_second >= recorded_from[self.grid.stay])
        return rows if is_retained.all() else rows.filter(is_retained)

    def get_hours_since(self, seconds: np.ndarray) -> pa.Array:
        return mask_nans(((self.grid.end_second - seconds) / 3600).astype(np.float32))


def _to_arrow(values: np.ndarray | pa.Array, data_type: pa.DataType) -> pa.Array:
    array = pa.array(values) if isinstance(values, np.ndarray) else values
    return array if array.type == data_type else array.cast(data_type)


def mask_nans(values: np.ndarray) -> pa.Array:
    """Convert float32 NaN to null, which SQL aggregates skip. Several times faster than Arrow's conversion."""
    validity = np.packbits(values == values, bitorder="little")
    return pa.Array.from_buffers(pa.float32(), len(values), [pa.py_buffer(validity), pa.py_buffer(values)])
