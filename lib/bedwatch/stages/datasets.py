"""Small transformations that several stages apply to a backend's rows."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.backends.interface import Backend
from bedwatch.schemas import pad_table


def filter_rows[D](backend: Backend[D], data: D, schema: pa.Schema, where: ds.Expression) -> D:
    return backend.map_batches(data, lambda batches: (rows.filter(where) for rows in batches), schema)


def cache_rows[D](backend: Backend[D], data: D, schema: pa.Schema) -> D:
    """Return `data`, computed once however many times it is read."""
    return backend.map_outputs(data, lambda batches: (("rows", rows) for rows in batches), {"rows": schema})["rows"]


def find_matching_keys[D](backend: Backend[D], table: str, key_columns: list[str], where: ds.Expression) -> pa.Table:
    """Return the distinct values of `key_columns` in the rows of `table` that match `where`, which uses no others."""
    schema = pa.schema(map(backend.store.get_schema(table).field, key_columns))

    def select_distinct(rows: pa.Table) -> pa.Table:
        return pad_table(rows.group_by(key_columns, use_threads=False).aggregate([]), schema)

    def select_keys(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        return (select_distinct(rows.filter(where)) for rows in batches)

    return select_distinct(
        backend.collect_rows(backend.map_batches(backend.read_table(table, key_columns), select_keys, schema))
    )
