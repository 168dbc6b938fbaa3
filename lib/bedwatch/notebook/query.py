"""SQL over the tables with DuckDB, which starts quickly and needs no JVM."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import duckdb
import numpy as np
import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.notebook.views import build_views
from bedwatch.storage.blocks import unpack_array
from bedwatch.storage.runs import list_scored_models
from bedwatch.storage.tables import TableStore


@contextmanager
def run_query(store: TableStore, sql: str, parameters: Sequence[object] = ()) -> Iterator[pa.RecordBatchReader]:
    tables = store.require_tables()
    # DuckDB would otherwise download extensions that a query refers to.
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET TimeZone = 'UTC'")
    models = list_scored_models(store) if "period_risks" in sql.casefold() else ()
    views = build_views(tables, models, store.get_schema("scores").names if "scores" in tables else ())
    views = {name: query for name, query in views.items() if name in sql.casefold()}
    # Opening a catalogue's table exports it, so only those that the query may use are opened.
    full_sql = " ".join([sql, *views.values()]).casefold()
    is_listing = re.search(r"\bshow\b|information_schema|duckdb_", full_sql)
    for name in (name for name in tables if is_listing or name.casefold() in full_sql):
        connection.register(name, store.open_dataset(name))
    connection.create_function("floats", _unpack_floats, ["BLOB"], "FLOAT[]", type="arrow", null_handling="special")  # type: ignore[call-overload]
    for name, definition in views.items():
        connection.execute(f"CREATE VIEW {name} AS {definition}")
    try:
        rows = connection.sql(sql, params=parameters or None)
        yield pa.table({}).to_reader() if rows is None else rows.to_arrow_reader()
    except duckdb.Error as error:
        if "Failed to open" in str(error) and ".parquet" in str(error):
            raise BedwatchError("that version's files have been removed by `bedwatch vacuum`") from None
        raise BedwatchError(" ".join(re.split(r"\n+LINE \d+:", str(error))[0].split())) from None
    finally:
        connection.close()


def _unpack_floats(blobs: pa.ChunkedArray) -> pa.Array:
    """Convert packed float32 arrays to lists, with null for NaN."""
    arrays = [np.zeros(0, np.float32) if (values := unpack_array(blob)) is None else values for blob in blobs]
    offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, pa.array(np.concatenate(arrays), from_pandas=True))
