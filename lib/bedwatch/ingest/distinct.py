"""Distinct values and runs of equal rows, so that an operation on a column is applied once for each."""

import numpy as np
import polars as pl
import pyarrow.compute as pc


def encode_distinct(values: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the distinct `values`, null included, and the index of each of `values` among them."""
    if values.null_count() == len(values):
        return values.head(1), pl.zeros(len(values), pl.UInt32, eager=True)
    keys = values.to_physical() if values.dtype in (pl.Categorical, pl.Enum) else values
    encoded = pc.dictionary_encode(keys.rechunk().to_arrow(compat_level=pl.CompatLevel.newest()), "encode")
    indices, row_indices = encoded.indices.to_numpy(), np.empty(len(encoded.dictionary), np.uint32)
    row_indices[indices] = np.arange(len(values), dtype=np.uint32)
    return values.gather(row_indices), pl.Series(indices.view(np.uint32))


def is_repeat(*columns: str) -> pl.Expr:
    """Return whether each row equals the previous row in `columns`. The rows must be sorted."""
    return pl.all_horizontal(pl.col(name).eq_missing(pl.col(name).shift()) for name in columns)


def find_run_starts(keys: pl.DataFrame) -> np.ndarray:
    """Return the index of the first row of each run of equal rows of `keys`."""
    is_start = np.zeros(len(keys), bool)
    is_start[:1] = True
    for column in keys:
        if column.null_count() < len(column):
            is_start[1:] |= column[1:].ne_missing(column[:-1]).to_numpy()
    return np.flatnonzero(is_start)


def encode_runs(keys: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series]:
    """Return the first row of each run of equal rows of `keys`, and the index of each row's run."""
    starts = find_run_starts(keys)
    return keys[starts], repeat_indices(np.diff(starts, append=len(keys)))


def repeat_indices(counts: np.ndarray) -> pl.Series:
    """Return each index of `counts`, repeated that many times."""
    return pl.Series(np.repeat(np.arange(len(counts), dtype=np.uint32), counts))
