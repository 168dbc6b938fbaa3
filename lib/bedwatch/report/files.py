"""Writes the pages of an output directory. The plotting library is imported only if the report is stale."""

import hashlib
import stat
from pathlib import Path

from bedwatch.fingerprints import compute_fingerprint
from bedwatch.package import __version__
from bedwatch.schemas import DESCRIPTIONS
from bedwatch.storage.paths import StoragePath, write_atomically
from bedwatch.storage.permissions import get_export_mode
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Study

_TRAILER_START = b"\n<!-- fingerprint "


def write_report(store: TableStore, study: Study) -> None:
    """Write report.html, unless it is unmodified and was rendered from the same tables, study and release.

    The file ends with a comment that holds a fingerprint of those inputs and of the page before it.
    """
    file, store = store.output_directory / "report.html", store.get_snapshot()
    mode = get_export_mode(store.output_directory, file)
    settings = study.model_dump(mode="json", exclude={"spark", "ray"})
    versions = [state and (state.table_id, state.version) for state in map(store.get_state, DESCRIPTIONS)]
    inputs = compute_fingerprint(versions, settings, __version__)

    def append_trailer(page: bytes) -> bytes:
        return page + _TRAILER_START + f"{compute_fingerprint(inputs, hashlib.sha256(page).hexdigest())} -->\n".encode()

    if (content := _read_file(file, mode)) != append_trailer(content.rpartition(_TRAILER_START)[0]):
        from bedwatch.report.page import render_report

        write_atomically(file, append_trailer(render_report(store, study).encode()), mode)


def write_private_file(store: TableStore, file: StoragePath, text: str) -> None:
    """Write `file` so that only those who can read the tables of `store` can read it."""
    write_atomically(file, text.encode(), get_export_mode(store.output_directory, file))


def _read_file(file: StoragePath, mode: int) -> bytes:
    """Return no bytes if `file` is missing or unreadable or, on a local disk, has another `mode`."""
    try:
        return b"" if isinstance(file, Path) and stat.S_IMODE(file.stat().st_mode) != mode else file.read_bytes()
    except OSError:
        return b""
