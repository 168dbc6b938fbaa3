"""The ledger's `entries`: each file's rows as they were mapped, so that no file is read twice."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from bedwatch.ingest.entries import ROW_SCHEMAS, StagedRows
from bedwatch.ingest.measurement_blocks import BLOCK_SCHEMA, BLOCK_TYPE, decode_blocks, encode_blocks
from bedwatch.ingest.times import INSTANT, TIME, TIME_FIELDS
from bedwatch.schemas import pad_table

_SCHEMAS = ROW_SCHEMAS | {BLOCK_TYPE: BLOCK_SCHEMA}


def encode_entries(staged: StagedRows, file_ids: pl.Series) -> Iterator[pa.Table]:
    """Yield the stored form of each row type in `staged`. `file_ids` has the id for each index in `file`."""
    frames = {row_type: staged.get_rows(row_type) for row_type in list(staged.frames)}
    if "measurements" in frames:
        frames[BLOCK_TYPE], frames["measurements"] = encode_blocks(frames["measurements"])
    return (_encode_rows(row_type, rows, file_ids) for row_type, rows in frames.items() if len(rows))


def decode_entries(batches: Iterable[pa.Table], file_ids: pl.Series, variable_names: Collection[str]) -> StagedRows:
    """Invert `encode_entries`. `variable_names` are those of the study that the entries were mapped for."""
    tables_by_type, staged = defaultdict(list), StagedRows()
    for row_type, rows in (part for batch in batches for part in split_row_types(batch)):
        tables_by_type[row_type].append(pl.DataFrame(rows.drop_columns("kind")))
    file_index = pl.col("file").replace_strict(file_ids.unique(maintain_order=True), file_ids.arg_unique())
    for row_type in list(tables_by_type):
        schema = _SCHEMAS[row_type]
        times = {
            name: pl.struct(pl.col(f"{name}_{part}").cast(INSTANT).alias(part) for part in TIME_FIELDS)
            for name, data_type in schema.items()
            if data_type == TIME
        }
        frame = pl.concat(tables_by_type.pop(row_type), rechunk=True).with_columns(file_index, **times)
        frame = frame.select(schema.names()).cast(schema)
        if row_type == BLOCK_TYPE:
            staged.frames["measurements"].append(decode_blocks(frame, variable_names))
        else:
            staged.frames[row_type].append(frame)
    return staged


def split_row_types(batch: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    """Yield each row type in `batch` with its stored rows, projected to that type's columns."""
    row_types = pc.unique(batch["kind"]).to_pylist()
    for row_type in row_types:
        schema = STORED_SCHEMAS[row_type]
        rows = batch.select([name for name in schema.names if name in batch.column_names])
        if rows.num_columns < len(schema):  # an earlier release stored fewer columns
            rows = pad_table(rows, schema)
        yield row_type, rows if len(row_types) == 1 else rows.filter(pc.equal(rows["kind"], row_type))


def _encode_rows(row_type: str, rows: pl.DataFrame, file_ids: pl.Series) -> pa.Table:
    """Convert times to integers, categories to text, and `file` from an index, which can change, to its id."""
    times = [name for name, data_type in _SCHEMAS[row_type].items() if data_type == TIME]
    fields = (
        pl.col(name).struct[field].cast(pl.Int64).alias(f"{name}_{field}") for name in times for field in TIME_FIELDS
    )
    text = pl.col(pl.Categorical).cast(pl.String)
    rows = rows.with_columns(text, *fields, file=file_ids.gather(rows["file"]), kind=pl.lit(row_type))
    return rows.drop(times).to_arrow()


STORED_SCHEMAS = {
    name: _encode_rows(name, schema.to_frame(), pl.Series(dtype=pl.Int64)).schema for name, schema in _SCHEMAS.items()
}
ENTRIES = pa.unify_schemas(STORED_SCHEMAS.values())
