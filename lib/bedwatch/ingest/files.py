"""Listing an extract's files and splitting them for tasks."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from posixpath import basename, dirname, splitext

import pyarrow as pa
import pyarrow.parquet as pq

from bedwatch.errors import BedwatchError
from bedwatch.storage.paths import COMPRESSIONS, StoragePath, open_file
from bedwatch.study.patterns import normalize_name

BATCH_ROWS = 500_000
SIMULATED_MARKER = "SIMULATED"
"""A file of this name marks a directory as simulator output."""

_TEXT_SUFFIXES = (".csv", ".tsv", ".psv", ".tab", ".txt", ".dat")
_JSON_SUFFIXES = (".ndjson", ".jsonl")
_JSON_SIZE_RATIO = 5
"""A low estimate of the size of a JSON record, relative to a row of delimited text."""
_HIDDEN, _DELTA_LOG = re.compile(r"/[._]|/~[^/]*$"), "/_delta_log/"
_DOCUMENT = re.compile(
    r"\.(md|rst|pdf|docx?|pptx?|png|jpe?g|svg|ya?ml|toml|py|r|rmd|sas|sql|sh|ipynb|log|crc|md5|sha\d+)$"
    rf"|/(({SIMULATED_MARKER}|readme|licen[cs]e|changelog|sha256sums)(\.txt)?"
    r"|records|annotators|thumbs\.db|desktop\.ini)$",
    re.IGNORECASE,
)
"""Files that describe an extract and hold none of its rows."""
_OUTPUT_PATHS = (
    "tables/",
    "ledger/",
    "models/",
    "left_out/",
    "forgotten.json",
    "store.json",
    "report.html",
    "census.html",
)


@dataclass(frozen=True)
class JsonLayout:
    """How the records of an NDJSON file become the rows of a table."""

    paths: tuple[tuple[str, tuple[str, ...]], ...]
    """Each column's name and JSONPath expressions."""
    for_each: tuple[str, ...]
    type_field: str | None
    record_type: str
    """The normalized value that `type_field`, if it is set, must have in every record."""


@dataclass(frozen=True)
class DataFile:
    root: StoragePath
    name: str
    """Relative to the root."""
    size: int
    changed_ns: int
    is_delta: bool = False
    """Whether it is the directory of a Delta table."""
    is_wfdb: bool = False
    """Whether it is a WFDB header, or a `.dat` file in a directory that has one."""
    encoding: str | None = None
    """The source's `encoding`."""
    is_unquoted: bool = False
    """Whether its table is in the source's `unquoted`."""
    json_layout: JsonLayout | None = None
    """Set if it is NDJSON and its table has `paths`."""
    version: str | None = None
    """For a temporary copy of database rows, whose path and times say nothing: it changes whenever those rows do."""

    @property
    def path(self) -> StoragePath:
        return self.root / self.name

    @property
    def change_token(self) -> str:
        """A string that changes whenever the file is modified."""
        return self.version or f"{self.path} {self.size} {self.changed_ns}"

    @property
    def stem(self) -> str:
        return basename(self.name) if self.is_delta else basename(self._split_suffix()[0])

    @property
    def is_compressed(self) -> bool:
        return splitext(self.name)[1].casefold() in COMPRESSIONS

    @property
    def is_parquet(self) -> bool:
        return self.name.casefold().endswith((".parquet", ".parq", ".pq"))

    @property
    def is_workbook(self) -> bool:
        return self.name.casefold().endswith((".xlsx", ".xlsm"))

    @property
    def is_json(self) -> bool:
        return self._split_suffix()[1] in _JSON_SUFFIXES

    @property
    def is_text(self) -> bool:
        """Whether it is delimited text."""
        return not self.is_delta and self._split_suffix()[1] in _TEXT_SUFFIXES

    @property
    def is_readable(self) -> bool:
        """Whether a reader of tables supports its format."""
        return self.is_delta or self.is_parquet or self.is_workbook or self.is_text or bool(self.json_layout)

    def _split_suffix(self) -> tuple[str, str]:
        """Return the lower-case name before its format's suffix, and that suffix."""
        stem, suffix = splitext(self.name.casefold())
        return splitext(stem) if suffix in COMPRESSIONS else (stem, suffix)


@dataclass(frozen=True)
class FileSplit:
    """A file or a part of one, read by one task."""

    file: DataFile
    row_count: int
    """Exact for row groups, and otherwise an estimate."""
    row_groups: tuple[int, ...] = ()
    first_row: int = 1
    byte_range: tuple[int, ...] = ()
    """In a text file: the offsets of the start of `first_row`, and of the end of the last row."""
    delta_file: tuple[int, ...] = ()
    """In a Delta table: its version, and the index of the data file that has `row_groups`."""


class MissingFileError(BedwatchError):
    def __init__(self, file: DataFile) -> None:
        super().__init__(f"{file.name} no longer exists; on a cluster, --data must be on S3 or a shared disk")


def validate_formats(files: Iterable[DataFile]) -> None:
    """Raise BedwatchError for the first file in a format that no reader supports."""
    if unreadable := next((file for file in files if not file.is_readable), None):
        raise BedwatchError(
            f"{unreadable.name} is not in a supported format (delimited text, plain or as {', '.join(COMPRESSIONS)}; "
            "Parquet; Delta; xlsx; NDJSON with `paths`); convert it or, if it holds no rows of the table, start its "
            "name with _"
        )


def list_files(root: StoragePath) -> list[DataFile]:
    """List every file and Delta table under `root`, in any format, except hidden files, documents and our outputs."""
    if not root.is_dir():
        raise BedwatchError(f"no such directory: {root}")
    all_files = list(_walk_files(root))
    logs = [file for file in all_files if _DELTA_LOG in f"/{file.name}"]
    # A Delta table's Parquet files include deleted rows.
    table_sizes = {f"/{file.name}".partition(_DELTA_LOG)[0]: 0 for file in logs}
    outputs = [name.removesuffix("/tables/runs") for name in table_sizes if name.endswith("/tables/runs")]
    output_prefixes = tuple(f"{output}/{path}" for output in outputs for path in _OUTPUT_PATHS)
    wfdb_directories = {dirname(file.name) for file in all_files if file.name.casefold().endswith(".hea")}
    files, prefixes = [], tuple(f"{name}/" for name in table_sizes)
    for file in all_files:
        path = f"/{file.name}"
        if path.startswith(prefixes):
            table = next(name for name in table_sizes if path.startswith(f"{name}/"))
            table_sizes[table] += file.size * file.is_parquet
        elif not _HIDDEN.search(path) and not _DOCUMENT.search(path):
            is_wfdb = path.casefold().endswith((".hea", ".dat")) and dirname(file.name) in wfdb_directories
            files.append(replace(file, is_wfdb=True) if is_wfdb else file)
    for name, size in table_sizes.items():
        commits = [
            log.changed_ns for log in logs if f"/{log.name}".startswith(name + _DELTA_LOG) and log.name[-1] != "/"
        ]
        if commits and not _HIDDEN.search(name):
            files.append(DataFile(root, name[1:] or ".", size, max(commits), is_delta=True))
    return sorted(
        (file for file in files if not f"/{file.name}".startswith(output_prefixes)), key=lambda file: file.name
    )


def _walk_files(root: StoragePath) -> Iterator[DataFile]:
    if not isinstance(root, Path):
        from upath._stat import UPathStatResult

        for path, info in root.fs.find(root.path, detail=True).items():
            modified_ns = round(UPathStatResult.from_info(info).st_mtime * 1e9)
            yield DataFile(root, path.removeprefix(root.path).lstrip("/"), info["size"], modified_ns)
        return
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if name[0] not in "._" or f"/{name}/" == _DELTA_LOG]
        relative = Path(directory).relative_to(root)
        if relative.name == _DELTA_LOG.strip("/"):  # even an empty log makes its parent a Delta table
            yield DataFile(root, f"{relative.as_posix()}/", 0, 0)
        for name in names:
            if name[0] not in "._~" and not _DOCUMENT.search(f"/{name}"):
                yield stat_file(root, (relative / name).as_posix())


def stat_file(root: StoragePath, name: str) -> DataFile:
    status = (root / name).stat()
    # A copy can preserve mtime, and on an SMB mount ctime may not change, so use both.
    changed_ns = status.st_ctime_ns + status.st_mtime_ns if isinstance(root, Path) else round(status.st_mtime * 1e9)
    return DataFile(root, name, status.st_size, changed_ns)


def list_split_files(splits: Iterable[FileSplit]) -> set[DataFile]:
    """Return the files that have several `splits` and no version, so that a change would invalidate their offsets."""
    return {split.file for split in splits if split.first_row > 1 and not (split.delta_file or split.file.version)}


def require_unchanged(file: DataFile) -> None:
    """Raise BedwatchError if `file` has changed. On an object store, only its size is compared."""
    if not isinstance(file.root, Path):
        file.root.fs.invalidate_cache()
    try:
        current = stat_file(file.root, file.name)
    except FileNotFoundError:
        raise MissingFileError(file) from None
    if current.size != file.size or (isinstance(file.root, Path) and current.changed_ns != file.changed_ns):
        raise BedwatchError(f"{file.name} changed while it was read, so nothing was ingested; run the command again")


def group_files_by_table(files: Sequence[DataFile], tables: Sequence[str]) -> dict[str, list[DataFile]]:
    """Assign each file to the longest name in `tables` that prefixes its stem or, failing that, a parent's name."""
    groups: dict[str, list[DataFile]] = {table: [] for table in tables}
    longest_first = sorted(tables, key=len, reverse=True)
    for file in files:
        names = [f"{normalize_name(name)}_" for name in (file.stem, *reversed(file.name.split("/")[:-1]))]
        if table := next((key for name in names for key in longest_first if name.startswith(f"{key}_")), None):
            groups[table].append(file)
    return groups


def compute_task_count(row_count: int, rows_per_task: int, core_count: int) -> int:
    """Return `row_count / rows_per_task`, rounded up to a positive multiple of `core_count`."""
    return core_count * max(1, math.ceil(row_count / rows_per_task / core_count))


def read_footer(file: DataFile) -> pq.FileMetaData:
    try:
        with open_file(file.path) as source:
            return pq.read_metadata(source)
    except FileNotFoundError:
        raise MissingFileError(file) from None
    except pa.ArrowException, OSError:
        raise BedwatchError(f"{file.name} is not a whole Parquet file") from None


def estimate_row_count(file: DataFile) -> int:
    row_bytes = 10 if file.is_compressed or file.is_workbook or file.is_delta else 60
    return file.size // (row_bytes * (_JSON_SIZE_RATIO if file.is_json else 1)) + 1


def split_file(file: DataFile) -> Iterator[FileSplit]:
    """Split a Parquet file by its row groups. Any other file is one split."""
    if file.is_parquet:
        return split_row_groups(file, read_footer(file))
    return iter([FileSplit(file, estimate_row_count(file))])


def split_row_groups(file: DataFile, footer: pq.FileMetaData, first_row: int = 1) -> Iterator[FileSplit]:
    groups: list[int] = []
    row_count = 0
    for group in range(footer.num_row_groups):
        groups.append(group)
        row_count += footer.row_group(group).num_rows
        if row_count >= BATCH_ROWS or group == footer.num_row_groups - 1:
            yield FileSplit(file, row_count, tuple(groups), first_row)
            groups, first_row, row_count = [], first_row + row_count, 0
