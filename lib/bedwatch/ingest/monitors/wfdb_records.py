"""WFDB records: which files make up each."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bedwatch.storage.paths import StoragePath, open_file

_MAX_HEADER_BYTES = 16 << 20


def list_record_parts(header: StoragePath, include_segments: bool = True) -> list[str]:
    """Return the names of the other files of a record: signal files, or segment headers and their signal files."""
    try:
        with open_file(header) as stream:
            text = stream.read(min(stream.size(), _MAX_HEADER_BYTES)).decode(errors="replace")
    except OSError:
        return []  # the reader reports it
    names = [words[0] for line in text.splitlines() if (words := line.split()) and not words[0].startswith("#")]
    part_names = [name for name in dict.fromkeys(names[1:]) if name != "~" and "/" not in name]
    if not names or "/" not in names[0]:
        return part_names
    segment_headers = [f"{name}.hea" for name in part_names if include_segments]
    return [part for name in segment_headers for part in (name, *list_record_parts(header.parent / name, False))]


@contextmanager
def open_local_record(header: StoragePath) -> Iterator[str]:
    """Yield the record's path for the wfdb package, which reads only from a disk."""
    if isinstance(header, Path):
        yield str(header.with_suffix(""))
        return
    with tempfile.TemporaryDirectory() as directory:
        for name in (header.name, *list_record_parts(header)):
            if (header.parent / name).is_file():
                Path(directory, name).write_bytes((header.parent / name).read_bytes())
        yield str(Path(directory, header.name).with_suffix(""))
