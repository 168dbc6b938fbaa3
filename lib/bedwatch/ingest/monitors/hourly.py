"""Hourly means of monitor signals, as input to the period models."""

from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.schemas import SERIES, STAY_KEY, conform_table
from bedwatch.storage import blocks
from bedwatch.storage.blocks import SIGNALS
from bedwatch.storage.lists import to_list_array

HOURLY = pa.schema(
    [
        ("hospital_id", pa.string()),
        ("stay_id", pa.string()),
        ("variable", pa.string()),
        ("second", pa.int32()),
        ("value", pa.float64()),
    ]
)


def compute_hourly_means(signals: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield each signal's mean over each full hour, as the variable monitor_<signal> at the hour's end."""
    rows = []
    for row, stay in enumerate(signals.select(["hospital_id", "stay_id", "block", "length_hours"]).to_pylist()):
        for signal in SIGNALS:
            if (values := blocks.unpack_array(signals[signal][row])) is None:
                continue
            hours = values[blocks.OVERLAP_SECONDS :].reshape(-1, 3600)
            counts, sums = (~np.isnan(hours)).sum(1), np.nan_to_num(hours).astype(np.float64).sum(1)
            for hour in np.flatnonzero(counts):
                second = stay["block"] * blocks.BLOCK_SECONDS + (hour + 1) * 3600
                if stay["length_hours"] is None or second <= stay["length_hours"] * 3600:
                    rows.append(
                        stay | {"variable": f"monitor_{signal}", "second": second, "value": sums[hour] / counts[hour]}
                    )
    yield pa.RecordBatch.from_pylist(rows, HOURLY)


def with_hourly_means(records: pa.RecordBatch, means: pl.DataFrame) -> pa.RecordBatch:
    """Append `means` to each stay's `series` in `records`, sorted by variable."""
    stays = pl.DataFrame(records.select(STAY_KEY)).with_row_index("stay")
    added = means.join(stays, on=STAY_KEY).sort("stay", "variable", "second")
    added = added.group_by("stay", "variable", maintain_order=True).agg(
        observed="second", available="second", value="value"
    )
    series, mean_series = records["series"], conform_table(added.to_arrow(), pa.schema(SERIES)).to_struct_array()
    items = pa.chunked_array([series.flatten().cast(SERIES), *mean_series.chunks], SERIES).combine_chunks()
    stay = np.append(series.value_parent_indices().to_numpy(), added["stay"].to_numpy())
    order = np.argsort(stay, kind="stable")
    combined = to_list_array(items.take(order), stay[order], len(series))
    return records.set_column(records.schema.get_field_index("series"), "series", combined)
