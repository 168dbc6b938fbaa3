"""Which stays each increment changed, so that later stages recompute only those."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.backends.interface import Backend
from bedwatch.schemas import HOSPITAL, ID_COLUMNS, PATIENT, STAY, TEXT, conform_table
from bedwatch.storage.tables import TableStore
from bedwatch.storage.transactions import Transaction

_CHANGES = pa.schema([("table", TEXT), ("before", TEXT), ("after", TEXT), HOSPITAL, PATIENT, STAY])
"""`before` and `after` are the table's data versions."""
_COMMITS_PER_PRUNING, _MIN_RETAINED_ROWS = 40, 100_000


def record_changes(transaction: Transaction, table: str, previous_version: str | None, stays: pl.DataFrame) -> None:
    """Record that `table` differs from its data version `previous_version` only in `stays`."""
    if (version := transaction.store.get_data_version(table)) == transaction.run.run_id:
        rows = stays.with_columns(
            table=pl.lit(table), before=pl.lit(previous_version, pl.String), after=pl.lit(version)
        )
        transaction.write_rows("changes", conform_table(rows.to_arrow(), _CHANGES))
        if transaction.store.get_version("changes") % _COMMITS_PER_PRUNING == 0:
            _prune_changes(transaction)


def _prune_changes(transaction: Transaction) -> None:
    """Rewrite `changes` with each table's latest increments, until they have as many rows as `stays`.

    A stage that is further behind recomputes all stays.
    """
    store, changes = transaction.store, pl.DataFrame(transaction.store.read_table("changes"))
    max_rows, retained = max(_MIN_RETAINED_ROWS, store.count_rows("stays")), [changes.clear()]
    for (table,), rows in changes.group_by("table"):
        row_counts, versions, row_count = dict(rows["after"].value_counts().rows()), list[str](), 0
        for version, _ in _iter_increments(rows, store.get_data_version(table)):
            versions.append(version)
            if (row_count := row_count + row_counts[version]) >= max_rows:
                break
        retained.append(rows.filter(pl.col("after").is_in(versions)))
    transaction.write_rows("changes", conform_table(pl.concat(retained).to_arrow(), _CHANGES), "true")


def _iter_increments(changes: pl.DataFrame, version: str | None) -> Iterator[tuple[str, str | None]]:
    """Yield `after` and `before` of one table's consecutive increments, backwards from its data version `version`."""
    previous_versions = dict(changes.select("after", "before").unique().rows())
    while version is not None and version in previous_versions:
        yield version, previous_versions[version]
        version = previous_versions.pop(version)


def find_changed_stays(store: TableStore, table: str, since_version: str | None) -> pl.DataFrame | None:
    """Return the ID_COLUMNS of the stays changed since a data version; None after a full refresh or another's write."""
    version, versions = store.get_data_version(table), list[str]()
    if version == since_version:
        return pl.DataFrame(schema=dict.fromkeys(ID_COLUMNS, pl.String))
    if not store.has_table("changes"):
        return None
    changes = pl.DataFrame(store.read_table("changes", [*ID_COLUMNS, "after", "before"], ds.field("table") == table))
    for after, before in _iter_increments(changes, version):
        versions.append(after)
        if before == since_version:
            return changes.filter(pl.col("after").is_in(versions)).select(ID_COLUMNS).unique()
    return None


def find_differing_keys[D](
    backend: Backend[D], old: D, new: D, key_columns: list[str], normalize: Callable[[pa.Table], Iterable[pa.Table]]
) -> pl.DataFrame:
    """Return the values of `key_columns` whose rows, after `normalize` and in any order, differ in `old` and `new`."""

    def sum_hashes(sign: int, batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for rows in (pl.DataFrame(part) for batch in batches for part in normalize(batch)):
            hashes = (rows.hash_rows() // 2**22).cast(pl.Int64) * sign  # short enough that sums do not overflow
            yield rows.select(key_columns).with_columns(digest=hashes).group_by(key_columns).sum().to_arrow()

    schema = pa.schema([*((name, TEXT) for name in key_columns), ("digest", pa.int64())])
    old, new = (backend.map_batches(data, partial(sum_hashes, sign), schema) for data, sign in ((old, -1), (new, 1)))
    sums = pl.DataFrame(backend.collect_rows(backend.concat_datasets(old, new))).group_by(key_columns).sum()
    return sums.filter(pl.col("digest") != 0).drop("digest")


def count_changed_stays(stays: pl.DataFrame | None) -> dict[str, int]:
    """Return the entry of an incremental run's `counts`."""
    return {} if stays is None else {"changed": len(stays.drop("patient_id").unique())}
