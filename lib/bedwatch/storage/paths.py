"""Files and directories, on a local disk or at a URL."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

import pyarrow as pa
from pyarrow import fs

from bedwatch.errors import BedwatchError

if TYPE_CHECKING:
    from upath import UPath

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
"""Arrow's codec for each file suffix."""
_URL = re.compile(r"([a-z][a-z0-9]+):/+(.*)")  # pathlib collapses a URL's two slashes
_S3_OPTIONS = {
    "AWS_ENDPOINT_URL": "endpoint_url",
    "AWS_ACCESS_KEY_ID": "key",
    "AWS_SECRET_ACCESS_KEY": "secret",
    "AWS_SESSION_TOKEN": "token",
}

type StoragePath = Path | UPath


def is_url(value: object) -> bool:
    return bool(_URL.fullmatch(str(value)))


def parse_path(path_or_url: str | StoragePath) -> StoragePath:
    """Convert a local path or a URL to a StoragePath. An S3 path carries this process's credentials to the workers."""
    if not isinstance(path_or_url, Path) and hasattr(path_or_url, "protocol"):
        return cast("UPath", path_or_url)
    if not (url := _URL.fullmatch(str(path_or_url))):
        return Path(cast("str | Path", path_or_url)).expanduser()
    from upath import UPath  # slow to import

    scheme, location = url[1], url[2].rstrip("/")
    if scheme == "file":
        return Path("/", location)
    if scheme in ("s3", "s3a"):
        options = {option: os.environ[name] for name, option in _S3_OPTIONS.items() if os.environ.get(name)}
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
        return UPath(f"s3://{location}", client_kwargs={"region_name": region}, use_listings_cache=False, **options)
    try:
        path = UPath(f"{scheme}://{location}", use_listings_cache=False)
        _ = path.fs
    except (ValueError, ImportError) as error:
        raise BedwatchError(f"cannot open {scheme}:// paths: {error}") from None
    return path


def get_filesystem(path: StoragePath) -> tuple[fs.FileSystem, str]:
    """Return an Arrow filesystem, and `path` within it."""
    if isinstance(path, Path):
        return fs.LocalFileSystem(), str(path.resolve())
    return fs.PyFileSystem(fs.FSSpecHandler(path.fs)), path.path


def get_delta_options(path: StoragePath) -> dict[str, str] | None:
    """Return the storage options of delta-rs for S3. It takes those of other stores from the environment."""
    if isinstance(path, Path) or path.protocol != "s3":
        return None
    options = path.storage_options
    return {name: options[option] for name, option in _S3_OPTIONS.items() if option in options} | {
        "AWS_REGION": options.get("client_kwargs", {}).get("region_name", "us-east-1"),
        "AWS_ALLOW_HTTP": str(options.get("endpoint_url", "").startswith("http:")).lower(),
    }


def open_file(file: StoragePath) -> pa.NativeFile:
    filesystem, path = get_filesystem(file)
    return filesystem.open_input_file(path)


def open_decompressed(file: StoragePath) -> pa.NativeFile:
    return pa.input_stream(open_file(file), COMPRESSIONS.get(file.suffix.casefold()))


def create_file(file: StoragePath) -> pa.NativeFile:
    if isinstance(file, Path):
        file.parent.mkdir(parents=True, exist_ok=True)
    filesystem, path = get_filesystem(file)
    return filesystem.open_output_stream(path, compression=None)


def write_atomically(file: StoragePath, content: bytes, mode: int | None = None) -> None:
    """Replace `file`, so that a reader finds either the old or the new content. `mode` applies on a local disk."""
    if not isinstance(file, Path):
        file.write_bytes(content)
        return
    with open_atomically(file, mode) as stream:
        stream.write(content)


@contextmanager
def open_atomically(file: Path, mode: int | None = None) -> Iterator[pa.NativeFile]:
    """Yield a stream to a new file with `mode`, which replaces `file` if the block completes."""
    temporary_file = file.with_name(f".{uuid.uuid4().hex}")
    try:
        if mode:
            file.parent.mkdir(parents=True, exist_ok=True)
            temporary_file.touch(0o600, exist_ok=False)  # nobody else may open it before it has `mode`
        with create_file(temporary_file) as stream:
            if mode:
                temporary_file.chmod(mode)
            yield stream
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)


def list_directory(directory: StoragePath, recursive: bool = False) -> list[str]:
    """Return the sorted relative paths in `directory`; none if it does not exist."""
    filesystem, path = get_filesystem(directory)
    entries = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))
    return sorted(filter(None, (entry.path[len(path) + 1 :] for entry in entries)))


def remove_path(path: StoragePath) -> None:
    """Remove a file or a directory tree, if it exists."""
    if isinstance(path, Path):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    elif path.exists():
        path.fs.rm(path.path, recursive=True)
