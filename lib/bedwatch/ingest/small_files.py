"""Concatenates small text files that have one header line, so that a single parser reads them all."""

from dataclasses import dataclass, field

import numpy as np

from bedwatch.ingest.files import FileSplit
from bedwatch.ingest.headers import Header
from bedwatch.ingest.text_files import build_marker, has_byte_line_breaks

MAX_FILE_BYTES = 256 << 10
_MAX_GROUP_BYTES = 1 << 20
"""Small enough that a group is one batch of TextReader, so that no file's rows are in two."""


@dataclass
class FileGroup:
    """The header line, and then the other lines of each file, each file's followed by a marker."""

    header: Header
    header_line: bytes
    content: bytearray = field(default_factory=bytearray)

    @classmethod
    def create_group(cls, split: FileSplit, header: Header) -> FileGroup | None:
        """Return a group that holds the file of `split`, or None if it is large, or its `header` is not its first line.

        Also None if its encoding was detected as another than UTF-8, which need not be that of the other files.
        """
        file = split.file
        is_encoding_reusable = header.encoding == "utf-8" or bool(file.encoding and has_byte_line_breaks(header))
        if not (_is_small_text(split) and is_encoding_reusable and header.line == 1):
            return None
        content = file.path.read_bytes()
        line = content[: content.find(b"\n") + 1]
        if not line or b"\r" in line[:-2] or any("\n" in name for name in header.names):
            return None
        group = cls(header, line, bytearray(line))
        return group if group._append_content(content) else None

    def add_file(self, split: FileSplit) -> bool:
        """Append the file of `split` if there is room and it starts with the same line. Return whether it did."""
        is_candidate = len(self.content) < _MAX_GROUP_BYTES and _is_small_text(split)
        return is_candidate and self._append_content(split.file.path.read_bytes())

    def _append_content(self, content: bytes) -> bool:
        if not content.startswith(self.header_line) or b"\0" in content:
            return False
        self.content += content[len(self.header_line) :] + b"\n" * (not content.endswith(b"\n"))
        self.content += f"{build_marker(self.header)}\n".encode()
        return True


def locate_rows(row_numbers: np.ndarray, marker_rows: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Convert a group's `row_numbers` to the index of each row's file in the group, and its number in that file."""
    indices = np.searchsorted(marker_rows, row_numbers)
    return indices, row_numbers + 1 - np.array([1, *marker_rows])[indices]


def _is_small_text(split: FileSplit) -> bool:
    file = split.file
    return file.size <= MAX_FILE_BYTES and file.is_text and not (file.is_compressed or split.byte_range)
