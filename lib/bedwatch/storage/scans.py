"""Filters and bounded-memory scans of Arrow datasets."""

from collections.abc import Iterable, Iterator

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from bedwatch.schemas import STAY_KEY

NULL_KEY = "\x1e"
"""Stands for null where keys are compared as text."""
_BYTES_PER_BATCH, _MAX_ROWS_PER_BATCH, _ROWS_PER_JOIN = 16 << 20, 32_768, 500_000


def match_keys(keys: pa.Table) -> ds.Expression:
    """Return a filter for the rows that equal a row of `keys` in its columns. Null equals null."""
    if keys.num_columns == 1:
        return ds.field(keys.column_names[0]).isin(keys[0].combine_chunks())

    def join_columns[T: (ds.Expression, pa.ChunkedArray)](columns: list[T]) -> T:
        texts = (column.cast(pa.string()) for column in columns)
        return pc.binary_join_element_wise(*texts, "\x1f", null_handling="replace", null_replacement=NULL_KEY)

    return join_columns(list(map(ds.field, keys.column_names))).isin(join_columns(keys.columns).combine_chunks())


def match_stays(stays: pa.Table) -> ds.Expression:
    return match_keys(stays.select(STAY_KEY))


def invert_filter(where: ds.Expression) -> ds.Expression:
    """Return a filter for the rows for which `where` is false or null."""
    return ~pc.coalesce(where, pa.scalar(False))


def count_file_rows(file: ds.Fragment, schema: pa.Schema, where: ds.Expression | None) -> int:
    return ds.Scanner.from_fragment(file, schema=schema, filter=where, use_threads=False).count_rows()


def iter_file_batches(
    file: ds.Fragment,
    schema: pa.Schema,
    columns: list[str] | None = None,
    where: ds.Expression | None = None,
    is_selective: bool = False,
    max_rows: int = _MAX_ROWS_PER_BATCH,
) -> Iterator[pa.RecordBatch]:
    """Yield a Parquet file's rows in order. With `is_selective`, only the row groups that match `where` are decoded."""
    for row_group in file.split_by_row_group(where, schema):
        if is_selective and not count_file_rows(row_group, schema, where):
            continue
        metadata = row_group.row_groups[0]
        batch_size = min(max_rows, max(1, metadata.num_rows * _BYTES_PER_BATCH // max(metadata.total_byte_size, 1)))
        options = {"batch_size": batch_size, "batch_readahead": 0, "use_threads": False}
        yield from filter(len, row_group.to_batches(schema, columns, where, **options))


def read_matching_rows(dataset: ds.Dataset, columns: list[str] | None, where: ds.Expression) -> pa.Table:
    """Read the rows that match a selective filter, without decoding the other row groups."""
    schema, columns = dataset.schema, columns or dataset.schema.names
    files = dataset.get_fragments(where)
    batches = (batch for file in files for batch in iter_file_batches(file, schema, columns, where, is_selective=True))
    return pa.Table.from_batches(batches, pa.schema(map(schema.field, columns)))


def iter_joined_batches(
    dataset: ds.Dataset, columns: list[str], where: ds.Expression | None, stays: pl.DataFrame
) -> Iterator[pl.DataFrame]:
    """Yield the rows of `stays` in `dataset`, with the other columns of `stays` instead of the stay key."""
    pending = [pl.DataFrame(dataset.schema.empty_table().select([*STAY_KEY, *columns]))]
    for batch in dataset.to_batches([*STAY_KEY, *columns], where, batch_readahead=1, fragment_readahead=1):
        pending.append(pl.DataFrame(batch))
        if sum(map(len, pending)) >= _ROWS_PER_JOIN:
            yield pl.concat(pending).join(stays, on=STAY_KEY).drop(STAY_KEY)
            pending = pending[:1]
    yield pl.concat(pending).join(stays, on=STAY_KEY).drop(STAY_KEY)


def coalesce_batches(batches: Iterable[pa.Table], min_bytes: int = 8 << 20) -> Iterator[pa.Table]:
    """Concatenate consecutive small batches, for a consumer with a fixed cost for each."""
    pending: list[pa.Table] = []
    pending_bytes = 0
    for rows in batches:
        pending.append(rows)
        if (pending_bytes := pending_bytes + rows.get_total_buffer_size()) >= min_bytes:
            yield pa.concat_tables(pending)
            pending, pending_bytes = [], 0
    if pending:
        yield pa.concat_tables(pending)
