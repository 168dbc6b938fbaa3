"""Writes census files, and records them in the output directory so that scoring and `forget` rewrite them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bedwatch.backends.interface import Backend
from bedwatch.errors import BedwatchError, format_error
from bedwatch.fingerprints import compute_fingerprint
from bedwatch.ingest.forgotten import ForgottenPatients
from bedwatch.interrupts import is_interrupt
from bedwatch.storage.paths import StoragePath, list_directory, parse_path, remove_path, write_atomically
from bedwatch.storage.permissions import get_export_mode, get_replacement_mode
from bedwatch.storage.tables import TableStore
from bedwatch.study.census import CensusOptions

if TYPE_CHECKING:
    from bedwatch.report.census import Census

_REGISTRY = ".censuses"
"""A directory with a JSON file for each census, so that registering one needs no lock."""
_GENERATOR, _HEAD_BYTES = "bedwatch census", 512


@dataclass(frozen=True)
class CensusFile:
    output_directory: StoragePath
    path: StoragePath
    options: CensusOptions

    @property
    def is_inside(self) -> bool:
        return str(self.path).startswith(f"{self.output_directory}/")

    @property
    def generator(self) -> str:
        """Marks the page as this store's, so that a copy of the output directory leaves an outside file unchanged."""
        return _GENERATOR if self.is_inside else f"{_GENERATOR} {compute_fingerprint(str(self.output_directory))}"

    def read_generator(self) -> str | None:
        """Return None if the file has been deleted, or replaced with anything but a census."""
        if not self.path.is_file():
            return None
        with self.path.open("rb") as stream:
            match = re.search(
                f'<meta name="generator" content="({_GENERATOR}[^"]*)">'.encode(), stream.read(_HEAD_BYTES)
            )
        return match and match[1].decode()


def _register_census(file: CensusFile) -> bool:
    """Record `file` in its output directory. Returns False if that is not writable."""
    path = str(file.path).removeprefix(f"{file.output_directory}/")
    entry = {"path": path, "is_inside": file.is_inside, "options": asdict(file.options)}
    try:
        write_atomically(
            file.output_directory / _REGISTRY / f"{compute_fingerprint(path)}.json", json.dumps(entry).encode()
        )
    except OSError:
        return False
    return True


def has_censuses(store: TableStore) -> bool:
    return (store.output_directory / _REGISTRY).exists()


def _read_registry_entry(directory: StoragePath, name: str) -> CensusFile:
    entry = json.loads((directory / _REGISTRY / name).read_bytes())
    path = directory / entry["path"] if entry["is_inside"] else parse_path(entry["path"])
    return CensusFile(directory, path, CensusOptions(**entry["options"]))


def create_census_file(backend: Backend[Any], file: CensusFile) -> tuple[Census, bool]:
    """Write `file` with the tables' permissions, and return its census and whether it could be registered.

    This takes no lock. If `forget` began meanwhile, it may have missed the file, so this deletes it and raises
    BedwatchError.
    """
    forgotten = ForgottenPatients.load(backend.store)
    census = _write_census(backend, file, get_export_mode(file.output_directory, file.path))
    is_registered = _register_census(file)
    if forgotten != ForgottenPatients.load(backend.store):
        remove_path(file.path)
        raise BedwatchError(f"`forget` ran while {file.path} was written, so that file was deleted; write it again")
    return census, is_registered


def refresh_censuses(backend: Backend[Any], remove_on_error: bool = False) -> list[str]:
    """Rewrite each registered file that is still a census, and return a message for each that failed.

    With `remove_on_error`, such a file is deleted instead, and has a message only if that fails too.
    """
    directory, messages = backend.store.output_directory, list[str]()

    @contextmanager
    def record_error(path: StoragePath) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_interrupt(error):
                raise
            messages.append(f"The census {path} was not rewritten: {format_error(error)}.")

    with record_error(directory / _REGISTRY):
        for name in (name for name in list_directory(directory / _REGISTRY) if name.endswith(".json")):
            with record_error(directory / _REGISTRY / name):
                file = _read_registry_entry(directory, name)
                with record_error(file.path):
                    if (generator := file.read_generator()) == file.generator:
                        _rewrite_census(backend, file, remove_on_error)
                    elif generator:
                        raise BedwatchError("it is of this output directory at another path, or of another directory")
    return messages


def _rewrite_census(backend: Backend[Any], file: CensusFile, remove_on_error: bool) -> None:
    try:
        _write_census(backend, file, get_replacement_mode(file.path) if isinstance(file.path, Path) else None)
    except Exception as error:
        if not remove_on_error or is_interrupt(error):
            raise
        remove_path(file.path)


def _write_census(backend: Backend[Any], file: CensusFile, mode: int | None) -> Census:
    from bedwatch.report.census import render_census
    from bedwatch.stages.census import read_census

    census = read_census(backend, file.options)
    write_atomically(file.path, render_census(census, file.generator).encode(), mode)
    return census
