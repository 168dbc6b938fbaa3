"""Arrow list columns from flat items that are sorted by row index."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def list_offsets(row_indices: np.ndarray, row_count: int) -> np.ndarray:
    """Return offsets such that row i has items[offsets[i]:offsets[i + 1]]."""
    return np.searchsorted(row_indices, np.arange(row_count + 1)).astype(np.int32)


def to_list_array(items: np.ndarray | pa.Array, row_indices: np.ndarray, row_count: int) -> pa.Array:
    return pa.ListArray.from_arrays(list_offsets(row_indices, row_count), items)


def flatten_lists(lists: pa.Array) -> pa.Table:
    """Return a row for each struct in `lists`, with the index of its list as `stay`."""
    return pa.Table.from_struct_array(lists.flatten()).append_column("stay", pc.list_parent_indices(lists))


def compute_item_offsets(lists: pa.ChunkedArray) -> np.ndarray:
    """Return the index of each list's first item in the flattened `lists`, and then the item count."""
    return np.append(0, np.cumsum(pc.list_value_length(lists).to_numpy(), dtype=np.int64))
