"""Packs sorted rows into the list columns of `records`."""

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch import schemas
from bedwatch.ingest.distinct import find_run_starts
from bedwatch.schemas import conform_table
from bedwatch.storage.lists import to_list_array


def pack_series(results: pl.DataFrame, stay_count: int) -> pa.Array:
    start_indices = find_run_starts(keys := results.select("stay", "variable"))
    starts, offsets = keys[start_indices], np.append(start_indices, len(results)).astype(np.int32)
    arrays = [
        pa.ListArray.from_arrays(offsets, pa.array(results[field.name].to_numpy(), field.type.value_type))
        for field in list(schemas.SERIES)[1:]
    ]
    names = starts["variable"].cast(pl.String).rechunk().to_arrow().cast(schemas.TEXT)
    return to_list_array(
        pa.StructArray.from_arrays([names, *arrays], fields=schemas.SERIES), starts["stay"].to_numpy(), stay_count
    )


def pack_spans(spans: pl.DataFrame, stay_count: int) -> pa.Array:
    spans = spans.sort("stay", "start", "kind", "name", "available", "ongoing")
    items = conform_table(spans.to_arrow(), pa.schema(schemas.SPAN)).to_struct_array().combine_chunks()
    return to_list_array(items, spans["stay"].to_numpy(), stay_count)
