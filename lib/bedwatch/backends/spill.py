"""Arrow batches in an unnamed temporary file, which leaves nothing behind if the process is killed."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from bedwatch.storage.ipc import deserialize_rows, serialize_rows


class Segment(NamedTuple):
    offset: int
    size: int


class SpillFile:
    def __init__(self, directory: Path | None) -> None:
        if directory:
            directory.mkdir(parents=True, exist_ok=True)
        self._file, self._lock = tempfile.TemporaryFile(dir=directory, buffering=0), threading.Lock()  # noqa: SIM115
        self.size_bytes = 0
        weakref.finalize(self, self._file.close)

    def append_rows(self, rows: pa.Table) -> Segment:
        content, written_bytes = memoryview(serialize_rows(rows)), 0
        with self._lock:
            segment = Segment(self.size_bytes, len(content))
            self.size_bytes += len(content)
        while written_bytes < len(content):
            written_bytes += os.pwrite(self._file.fileno(), content[written_bytes:], segment.offset + written_bytes)
        return segment

    def iter_batches(self, segments: Sequence[Segment]) -> Iterator[pa.Table]:
        return (deserialize_rows(os.pread(self._file.fileno(), size, offset)) for offset, size in segments)
