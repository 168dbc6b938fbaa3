"""The modes of files with patient data that are written outside the tables."""

import os
import stat
from pathlib import Path

from bedwatch.storage.paths import StoragePath

_OWNER_ONLY = 0o600


def get_export_mode(output_directory: StoragePath, file: StoragePath) -> int:
    """Return a mode with which a new `file` is readable only by those who can read the tables of `output_directory`."""
    tables = output_directory / "tables"
    if not (isinstance(tables, Path) and isinstance(file, Path) and tables.is_dir()):
        return _OWNER_ONLY
    group_id, mode = _get_new_group_id(file), _OWNER_ONLY | stat.S_IRGRP | stat.S_IROTH
    for status in (directory.stat() for directory in (tables, *tables.parents)):
        if not status.st_mode & stat.S_IXOTH:
            mode &= ~stat.S_IROTH
        if not status.st_mode & (stat.S_IXGRP if status.st_gid == group_id else stat.S_IXOTH):
            mode &= ~stat.S_IRGRP
    return mode


def get_replacement_mode(file: Path) -> int:
    """Return the mode of `file`, without the group's permissions if its replacement will have another group."""
    status = file.stat()
    return stat.S_IMODE(status.st_mode) & (0o666 if status.st_gid == _get_new_group_id(file) else 0o606)


def _get_new_group_id(file: Path) -> int:
    status = next(parent for parent in file.parents if parent.is_dir()).stat()
    return status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
