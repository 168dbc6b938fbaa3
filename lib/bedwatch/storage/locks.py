"""Prepares an output directory for one writer."""

import stat
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bedwatch.errors import BedwatchError, ConcurrentRunError
from bedwatch.storage.paths import StoragePath, list_directory, remove_path
from bedwatch.storage.tables import TableStore

SCRATCH = ".scratch"
"""The directory for files that last only as long as a command."""


def restrict_permissions(directory: StoragePath) -> None:
    """Make a new or empty directory private, unless it is set up for a group. In any other, only our subdirectories."""
    if not isinstance(directory, Path) or (directory / "tables").is_dir():
        return
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory.stat().st_mode & stat.S_ISGID and directory.stat().st_mode & stat.S_IWGRP:
        return
    if not any(directory.iterdir()):
        with suppress(PermissionError):  # a volume that another user owns
            directory.chmod(0o700)
    if directory.stat().st_mode & 0o077:
        for name in ("ledger", "models", "left_out", ".checkpoints", SCRATCH, "tables"):
            (directory / name).mkdir(mode=0o700, exist_ok=True)


@contextmanager
def acquire_write_lock(store: TableStore) -> Iterator[TableStore]:
    """Yield a snapshot with a scratch directory. Raises ConcurrentRunError if another process holds the lock.

    An object store has no lock. There, the first commit that conflicts with another run's fails.
    """
    directory = store.output_directory
    if not store.needs_spark and set("[]") & set(str(directory)):
        raise BedwatchError(f"delta-rs cannot write under {directory}; choose a path without square brackets")
    restrict_permissions(directory)
    with ExitStack() as stack:
        if isinstance(directory, Path):
            try:
                stack.enter_context(FileLock(directory / ".lock", blocking=False))
            except Timeout:
                raise ConcurrentRunError(directory) from None
            clear_scratch_files(directory)
        store.save_location()
        snapshot = store.load_snapshot()
        snapshot.scratch_directory = directory / SCRATCH / uuid.uuid4().hex[:12]
        stack.callback(remove_path, snapshot.scratch_directory)
        yield snapshot


def clear_scratch_files(output_directory: StoragePath) -> None:
    """Remove what killed commands have left."""
    for name in list_directory(output_directory / SCRATCH):
        remove_path(output_directory / SCRATCH / name)
