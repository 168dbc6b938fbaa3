"""OPTIMIZE and VACUUM, by the backend's Delta library. Neither changes a row, so neither makes a stage stale."""

import math
from pathlib import Path

from bedwatch.backends.interface import Backend
from bedwatch.schemas import STATE_TABLES
from bedwatch.storage.runs import Run
from bedwatch.storage.transactions import Transaction

_TARGET_FILE_BYTES = 16 << 20
"""An increment rewrites each file that it touches, so files stay small."""


def compact_owned_tables(backend: Backend) -> dict[str, int]:
    """Return the number of small `files`, and the number that they were joined `into`."""
    transaction = Transaction(store := backend.store, Run("compact"))
    counts = [
        backend.tables.optimize_table(name, _TARGET_FILE_BYTES) for name in store.list_owned_tables() if name != "runs"
    ]
    transaction.run.counts = {"files": sum(count[0] for count in counts), "into": sum(count[1] for count in counts)}
    record_latest_states(transaction)
    return transaction.run.counts


def vacuum_owned_tables(backend: Backend, keep_days: float) -> int:
    """Return the number of files deleted. The ledger keeps no history. An incomplete run's tables are skipped."""
    store, hours = backend.store, math.ceil(keep_days * 24)
    # An object store has no lock, so another run may be writing the ledger.
    ledger_hours = 0 if isinstance(store.output_directory, Path) else min(hours, 24)
    names = [name for name in store.list_owned_tables() if not store.is_incomplete(name)]
    return sum(backend.tables.vacuum_table(name, ledger_hours if name in STATE_TABLES else hours) for name in names)


def record_latest_states(transaction: Transaction) -> None:
    """Record the run, with each table's version after maintenance commits."""
    store = transaction.store
    for name in store.list_owned_tables():
        store.refresh_state(name)
    transaction.record_run()
