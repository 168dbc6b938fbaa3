"""The notebook interface to an output directory."""

from contextlib import AbstractContextManager
from datetime import datetime
from typing import TYPE_CHECKING

import pyarrow as pa

from bedwatch.backends.selection import connect_store
from bedwatch.errors import BedwatchError
from bedwatch.notebook.catalogue import build_statements
from bedwatch.notebook.query import run_query
from bedwatch.notebook.views import build_views
from bedwatch.storage.paths import StoragePath
from bedwatch.storage.tables import TableStore, as_store
from bedwatch.study.section import format_unknown_name

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure
    from pyspark.sql import SparkSession


class Output:
    """Queries and plots of a store."""

    def __init__(self, folder: TableStore | StoragePath | str, at: datetime | None = None) -> None:
        """`folder` is a store or its output directory. With `at`, read the tables as of the last stage before it."""
        self._base_store, self._at = as_store(folder), at

    @property
    def _store(self) -> TableStore:
        return connect_store(self._base_store, at=self._at)

    def names(self) -> list[str]:
        """Return the names of the tables, then of the views."""
        return [*(tables := self._store.list_tables()), *build_views(tables)]

    def table(self, name: str, **equal: object) -> pd.DataFrame:
        """Read the table or view `name`, filtered to the rows whose columns equal the keyword arguments."""
        if (names := self.names()) and name not in names:
            raise BedwatchError(format_unknown_name("table", name, names))
        conditions = ('"{}" IS NOT DISTINCT FROM ?'.format(column.replace('"', '""')) for column in equal)
        return self.sql(f"FROM {name} WHERE {' AND '.join(['true', *conditions])}", *equal.values())

    def sql(self, query: str, *parameters: object) -> pd.DataFrame:
        """Run a DuckDB `query`, binding one of `parameters` to each `?`."""
        with self.stream_query(query, *parameters) as rows:
            return rows.read_pandas()

    def stream_query(self, query: str, *parameters: object) -> AbstractContextManager[pa.RecordBatchReader]:
        """Like `sql`, as a stream of Arrow batches, for a result that is larger than memory."""
        return run_query(self._store, query, parameters)

    def plot(self, stay: str, hospital: str | None = None, model: str | None = None) -> Figure:
        from bedwatch.report.drawing import apply_style
        from bedwatch.report.stay import StayChart

        with apply_style():
            chart = StayChart.read(self._store, str(stay), hospital and str(hospital), model)
            return chart.draw_figure(f"Stay {stay} at hospital {chart.scores['hospital_id'][0]}")

    def register(self, spark: SparkSession, schema: str) -> None:
        """Add the tables and the score views to `schema` in the catalogue of `spark`."""
        for statement in self.list_catalogue_statements(schema):
            spark.sql(statement)

    def list_catalogue_statements(self, schema: str) -> list[str]:
        """Return the Spark SQL that `register` runs."""
        return build_statements(self._store, schema)
