"""The census of the patients who are in hospital now."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bedwatch.backends.selection import connect_store
from bedwatch.errors import BedwatchError
from bedwatch.stages.census import validate_census_scope
from bedwatch.stages.census_files import CensusFile, create_census_file
from bedwatch.stages.context import open_backend
from bedwatch.storage.paths import StoragePath, parse_path
from bedwatch.storage.tables import TableStore
from bedwatch.study.census import CensusOptions
from bedwatch.study.settings import SparkSettings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class CensusResult:
    """The file that was written, and the counts of its patients."""

    path: StoragePath
    patient_count: int
    alert_count: int
    stale_count: int
    unscored_count: int
    is_registered: bool
    """Whether scoring and `forget_patient` will rewrite the file. False if the output directory is not writable."""


def write_census(
    store: TableStore,
    path: StoragePath | str | None = None,
    *,
    hospital_id: str | None = None,
    unit: str | None = None,
    model: str | None = None,
    stale_hours: float | None = None,
    spark: SparkSession | None = None,
) -> CensusResult:
    """Write an HTML page of the patients in hospital, highest risk first. Scoring rewrites it while it exists.

    Args:
        store: The tables. The reference time is the `as_of` of their last run, or else the host's time.
        path: An `.html` file; by default `census.html` in the output directory. It gets the tables' permissions.
        hospital_id: Lists only this hospital's patients.
        unit: Lists only the patients in this `unit` of the table `locations`, in any letter case.
        model: By default the study's first model that is not a comparator.
        stale_hours: Older data are marked as stale. By default one period, or one hour for a model of monitor data.
        spark: The session that reads the tables.

    Raises:
        BedwatchError: If the store has no scores, or lacks `hospital_id`, `unit` or `model`.
    """
    directory = store.output_directory
    file_path = parse_path(path or directory / "census.html").resolve()
    if file_path.suffix.lower() not in (".html", ".htm") or file_path == directory / "report.html":
        raise BedwatchError(f"cannot write the census to {file_path}; expected an .html file other than the report")
    if stale_hours is not None and not 0 < stale_hours < math.inf:
        raise BedwatchError(f"`stale_hours` is {stale_hours}; expected a finite number above 0")
    options = CensusOptions(None if hospital_id is None else str(hospital_id), unit, model, stale_hours)
    (store := connect_store(store, spark=spark)).require_tables()
    validate_census_scope(store, options)
    with open_backend(store, SparkSettings()) as backend:
        census, is_registered = create_census_file(backend, CensusFile(directory, file_path, options))
    patient_count = len(census.rows)
    alert_count, stale_count, scored_count = map(census.count_rows, ("alert", "is_stale", "is_scored"))
    return CensusResult(file_path, patient_count, alert_count, stale_count, patient_count - scored_count, is_registered)
