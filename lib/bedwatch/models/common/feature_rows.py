"""Conversions of feature columns that several models share."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from bedwatch.schemas import STAY_KEY


def get_stay_numbers(features: pa.Table) -> np.ndarray:
    """Return each row's stay number, from 0. `features` must be sorted by stay."""
    return pl.DataFrame(features.select(STAY_KEY)).select(pl.struct(STAY_KEY).rle_id()).to_series().to_numpy()


def index_list_items(lists: pa.ChunkedArray, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each list item's row index, and its index in `names` or -1."""
    indices = pc.index_in(pc.list_flatten(lists), pa.array(names, pa.string())).fill_null(-1)
    return pc.list_parent_indices(lists).to_numpy(), indices.to_numpy()


def encode_categories(features: pa.Table, categories: Mapping[str, Sequence[str]]) -> list[np.ndarray]:
    """Return a boolean indicator array for each column and value in `categories`."""
    return [
        pc.equal(features[name], value).fill_null(False).to_numpy()
        for name, values in categories.items()
        for value in values
    ]
