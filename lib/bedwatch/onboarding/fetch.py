"""`bedwatch fetch`: open data sets from PhysioNet. No other command downloads data."""

import io
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pooch

from bedwatch.errors import BedwatchError
from bedwatch.study.section import format_unknown_name

PHYSIONET = "https://physionet.org/files"
_CHECKSUM_FILE = "SHA256SUMS.txt"
_THREAD_COUNT, _RETRY_COUNT = 8, 2
# With any other encoding, requests could decompress a .gz file before its checksum is verified.
_DOWNLOADER = pooch.HTTPDownloader(chunk_size=2**16, timeout=60, headers={"Accept-Encoding": "identity"})


@dataclass(frozen=True)
class DataSet:
    project: str
    path_pattern: str
    """Matches the relative paths of the files to download, and of their parent directories."""
    credit: str


DATA_SETS = {
    "physionet2012": DataSet(
        "challenge-2012/1.0.0",
        r"set-[abc]\.tar\.gz|Outcomes-[abc]\.txt",
        "Silva et al., PhysioNet/CinC Challenge 2012; ODC-By 1.0",
    ),
    "physionet2019": DataSet(
        "challenge-2019/1.0.0",
        r"training/(training_set[AB]/(p\d+\.psv)?)?",
        "Reyna et al., PhysioNet/CinC Challenge 2019; CC BY 4.0 and ODbL",
    ),
    "eicu": DataSet(
        "eicu-crd-demo/2.0.1",
        r"(?i:patient|lab|vitala?periodic|(nurse|respiratory)charting|medication|infusiondrug"
        r"|apachepatientresult)\.csv\.gz",
        "Pollard et al., eICU Collaborative Research Database demo; ODbL 1.0",
    ),
    "mimic_iv": DataSet(
        "mimic-iv-demo/2.2",
        r"hosp/((admissions|patients|transfers|prescriptions|(lab|microbiology)events)\.csv\.gz)?"
        r"|icu/((d_items|(chart|input|output|procedure)events)\.csv\.gz)?",
        "Johnson et al., MIMIC-IV demo; ODbL 1.0",
    ),
    "meds": DataSet("mimic-iv-demo-meds/0.0.1", r"(meta)?data/.*", "Johnson et al., MIMIC-IV demo in MEDS; ODbL 1.0"),
}


def fetch_data_set(
    name: str,
    output_directory: Path | str,
    mirror: str = PHYSIONET,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> int:
    """Download the data set `name`, a key of `DATA_SETS`, into `output_directory` and return its number of files.

    `mirror` is the URL of PhysioNet's /files or of a copy. Published checksums are verified, archives are unpacked and
    complete files are not downloaded again. `on_progress` receives the fraction done. Raises BedwatchError on failure.
    """
    if name not in DATA_SETS:
        raise BedwatchError(format_unknown_name("data set", name, DATA_SETS))
    if not mirror.startswith(("https://", "http://")):
        raise BedwatchError("--mirror must start with https:// or http://")
    base_url = f"{mirror.rstrip('/')}/{DATA_SETS[name].project}/"
    paths = list(_list_files(base_url, "", f"{DATA_SETS[name].path_pattern}|LICENSE\\.txt|{re.escape(_CHECKSUM_FILE)}"))
    checksums = {}
    if _CHECKSUM_FILE in paths:
        paths.remove(_CHECKSUM_FILE)
        text = _fetch_text(base_url + _CHECKSUM_FILE)
        checksums = {path: digest for digest, path in re.findall(r"(\w{64})\s+\*?(\S+)", text)}
    if not set(paths) - {"LICENSE.txt"}:
        raise BedwatchError(f"{base_url} lists none of the files of {name}")
    pooch.get_logger().setLevel("WARNING")  # it logs a line for each file
    registry = {path: checksums.get(path) for path in paths}
    cache = pooch.Pooch(output_directory, base_url, registry, retry_if_failed=_RETRY_COUNT)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for file_count, _ in enumerate(pool.map(lambda path: _fetch_file(cache, path), paths), 1):
            on_progress(file_count / len(paths))
    return len(paths)


def _list_files(base_url: str, directory: str, path_pattern: str) -> Iterator[str]:
    """Walk the HTML index of `directory`. Only links that are bare names are followed, so no path escapes it."""
    for name in sorted(set(re.findall(r'href="(\w[\w.-]*/?)"', _fetch_text(base_url + directory)))):
        if re.fullmatch(path_pattern, path := directory + name):
            yield from _list_files(base_url, path, path_pattern) if name.endswith("/") else [path]


def _fetch_text(url: str) -> str:
    try:
        _DOWNLOADER(url, buffer := io.BytesIO(), None)
    except OSError as error:
        raise BedwatchError(f"could not fetch {url}: {error}") from None
    return buffer.getvalue().decode()


def _fetch_file(cache: pooch.Pooch, path: str) -> None:
    def download_file(url: str, temporary_path: str, _: pooch.Pooch) -> None:
        Path(temporary_path).unlink()  # pooch creates it with mode 0600; a new file follows the umask
        _DOWNLOADER(url, temporary_path, None)

    (cache.abspath / path).parent.mkdir(parents=True, exist_ok=True)  # pooch's makedirs is not thread-safe
    try:
        cache.fetch(path, pooch.Untar(extract_dir=".") if path.endswith(".tar.gz") else None, download_file)
    except (OSError, ValueError) as error:
        cause = error if isinstance(error, OSError) else "it is cut short, or its checksum differs"
        raise BedwatchError(f"could not fetch {cache.get_url(path)}: {cause}; run it again to resume") from None
