"""Writes a simulated extract one batch at a time, in constant memory."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow.parquet as pq

from bedwatch.errors import BedwatchError
from bedwatch.ingest.files import SIMULATED_MARKER

_MARK_TEXT = "No real patient is in these files, which `bedwatch simulate` wrote:"


class TableWriter:
    def __init__(self, directory: Path, file_format: str) -> None:
        self.row_count = 0
        self._directory, self._format = directory, file_format
        self._open_files: dict[str, Any] = {}

    def append(self, table: str, rows: pl.DataFrame) -> None:
        path, is_new = self._directory / f"{table}.{self._format}", table not in self._open_files
        if is_new:
            path.parent.mkdir(exist_ok=True)
            self._open_files[table] = (
                path.open("wb") if self._format == "csv" else pq.ParquetWriter(path, rows.to_arrow().schema)
            )
        if self._format == "csv":
            rows.write_csv(self._open_files[table], include_header=is_new, datetime_format="%Y-%m-%d %H:%M:%S%.f")
        else:
            self._open_files[table].write_table(rows.to_arrow(), row_group_size=250_000)
        self.row_count += len(rows)

    def close_files(self) -> None:
        while self._open_files:
            self._open_files.popitem()[1].close()


@contextmanager
def open_extract_writer(output_directory: Path | str, file_format: str) -> Iterator[TableWriter]:
    """Stage the files, and on success replace those of the previous simulation in `output_directory`, and no others."""
    output_directory = Path(output_directory).expanduser()
    marker = output_directory / SIMULATED_MARKER
    output_directory.mkdir(parents=True, exist_ok=True)
    if not marker.is_file() and any(output_directory.iterdir()):
        raise BedwatchError(f"{output_directory} already holds other files; simulate into an empty directory")
    previous_files = set(marker.read_text().splitlines()[1:] if marker.is_file() else [])
    staging_directory = Path(tempfile.mkdtemp(dir=output_directory, prefix="."))
    writer = TableWriter(staging_directory, file_format)
    try:
        yield writer
        writer.close_files()
        names = sorted(path.relative_to(staging_directory).as_posix() for path in staging_directory.rglob("*.*"))
        for path in list(output_directory.rglob("*.*")):
            if path.relative_to(output_directory).as_posix() in previous_files:
                path.unlink()
        marker.write_text("\n".join([_MARK_TEXT, *names, ""]))
        for name in names:
            (output_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).replace(output_directory / name)
    finally:
        writer.close_files()
        shutil.rmtree(staging_directory)
