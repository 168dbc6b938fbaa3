"""The interface that each source format implements for ingest."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.ingest.cells import AmbiguousValuesError
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.file_rows import EMPTY, MALFORMED
from bedwatch.ingest.files import DataFile, FileSplit, split_file


class Reader(ABC):
    """Constructed on the driver, where it validates that files and columns exist, and then serialized to the tasks."""

    tables: dict[str, list[DataFile]]
    """The files to read, by the name of their table."""
    claimed_names: set[str]
    """The names of all files that belong to the source, dictionaries and ignored tables included."""
    dictionary_files: dict[str, list[DataFile]] = {}
    """The files of its lookups, by the name of their table."""

    def list_splits(self, table: str, file: DataFile) -> Iterable[FileSplit]:
        return split_file(file)

    def get_fingerprint(self, table: str, file: DataFile) -> str:
        """Return a string that changes whenever `file` would give different rows under the same settings."""
        return file.change_token

    def list_tables_beyond_stays(self) -> list[str]:
        """Return the tables that also cover time outside the stays."""
        return []

    @abstractmethod
    def read(self, table: str, splits: Sequence[tuple[int, FileSplit]]) -> Iterator[StagedRows]:
        """Read `splits`, pairs of file index and split, in batches of bounded size."""


def record_read_rows(rows: pl.DataFrame, entries: StagedRows) -> pl.DataFrame:
    """Count `rows` as read in `entries`, reject the empty and malformed ones, and return the others."""
    rows = rows.with_columns(rows=1)
    entries.count_rows("read", rows.select("file", "rows"))
    if rows[EMPTY].any():
        rows = entries.exclude_rows(rows, pl.col(EMPTY), pl.lit(None, pl.String), "empty_row")
    return entries.reject_rows(rows, "malformed_row", pl.col(MALFORMED))


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Re-raise AmbiguousValuesError as a BedwatchError that starts with `location`."""
    try:
        yield
    except AmbiguousValuesError as error:
        raise BedwatchError(f"{location}: {error}") from None
