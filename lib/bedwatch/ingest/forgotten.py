"""The patients that an output directory must never contain again, stored as salted hashes of their ids."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.ingest.entries import STAY_ROW_TYPES, UNASSIGNED_ROW_TYPES, StagedRows
from bedwatch.schemas import STAY_KEY
from bedwatch.storage.paths import write_atomically
from bedwatch.storage.tables import TableStore

FORMAT_VERSION = 1
_FILE = "forgotten.json"


class ForgottenPatientError(Exception):
    """The extracts hold new stays of forgotten patients. Other rows of those stays may be in the tables already."""

    def __init__(self, stays: pl.DataFrame) -> None:
        super().__init__()  # the message must contain no id
        self.stays = stays


@dataclass(frozen=True)
class ForgottenPatients:
    salt: str = ""
    hashes: frozenset[str] = field(default_factory=frozenset)

    @classmethod
    def load(cls, store: TableStore) -> Self:
        if not (file := store.output_directory / _FILE).is_file():
            return cls()
        document = json.loads(file.read_bytes())
        if document["format_version"] > FORMAT_VERSION:
            raise BedwatchError(f"{file} is from a later bedwatch; upgrade to open it")
        return cls(document["salt"], frozenset(document["hashes"]))

    def add_stays(
        self, store: TableStore, stays: pl.DataFrame, patient: str | None = None, hospital: str | None = None
    ) -> None:
        salted = replace(self, salt=self.salt or secrets.token_hex(16))
        # Some tables have no `hospital_id`, so each stay is also hashed without it.
        keys = stays.select(STAY_KEY).rows()
        added = [salted._hash_ids("stay", scope, stay) for site, stay in keys for scope in (site, None)]
        if patient:
            added += [salted._hash_ids("patient", hospital, patient), salted._hash_ids("unassigned_rows", patient)]
        document = {"format_version": FORMAT_VERSION, "salt": salted.salt, "hashes": sorted(self.hashes.union(added))}
        write_atomically(store.output_directory / _FILE, json.dumps(document, indent=1).encode(), 0o600)

    def has_patient(self, hospital: str | None, patient: str) -> bool:
        return any(self._hash_ids("patient", scope, patient) in self.hashes for scope in (hospital, None))

    def has_unassigned_row(self, hospital: str | None, patient: str) -> bool:
        """Whether a row with only a `patient` id is forgotten. Without a `hospital`, an erasure at any counts."""
        if hospital is None and self._hash_ids("unassigned_rows", patient) in self.hashes:
            return True
        return self.has_patient(hospital or "unknown", patient)

    def has_stay(self, hospital: str | None, stay: str) -> bool:
        return self._hash_ids("stay", hospital, stay) in self.hashes

    def has_stay_in_path(self, path: str) -> bool:
        """Whether a component of `path` starts with a forgotten stay's id, as the name of a per-stay file does."""
        parts = path.split("/") if self.hashes else ()
        return any(self.has_stay(None, part[: end.start()]) for part in parts for end in re.finditer("[._-]|$", part))

    def remove_rows(self, staged: StagedRows) -> Iterator[pl.DataFrame]:
        """Replace forgotten stays' rows in `staged` with counts, and yield forgotten patients' unlisted stays."""
        if not self.hashes:
            return
        stays = pl.concat(staged.get_rows(name).select(*STAY_KEY, "patient_id") for name in STAY_ROW_TYPES).drop_nulls()
        keys = stays.rows()
        is_new = [self.has_patient(site, patient) and not self.has_stay(site, stay) for site, stay, patient in keys]
        if any(is_new):
            yield stays.filter(is_new)

        frames = {name: self._mark_forgotten(name, staged.get_rows(name)) for name in list(staged.frames)}
        file_flags = pl.concat(
            [pl.DataFrame(schema={"file": pl.UInt32, "gone": pl.Boolean})]
            + [rows.drop_nulls(_get_id_column(name)).select("file", "gone").unique() for name, rows in frames.items()]
        )
        # The name of a per-patient file can contain the patient's id.
        patient_files = file_flags.group_by("file").agg(pl.col("gone").all()).filter("gone")["file"].implode()
        staged.frames.clear()
        for row_type, rows in frames.items():
            is_forgotten = pl.col("gone") | (pl.col("file").is_in(patient_files) & (row_type == "rejects"))
            staged.add_rows(row_type, rows.filter(~is_forgotten))
            is_care = UNASSIGNED_ROW_TYPES.get(row_type, row_type) == "care"
            is_source_row = pl.col("fate") == "kept" if row_type == "tallies" else not is_care
            staged.count_rows("forgotten", rows.filter(is_forgotten, is_source_row).select("file", "rows"))

    def _mark_forgotten(self, row_type: str, rows: pl.DataFrame) -> pl.DataFrame:
        rows = rows if "hospital_id" in rows.columns else rows.with_columns(hospital_id=pl.lit(None, pl.String))
        key_columns = ["hospital_id", _get_id_column(row_type)]
        is_forgotten = self.has_unassigned_row if row_type in UNASSIGNED_ROW_TYPES else self.has_stay
        keys = rows.select(key_columns).unique()
        keys = keys.with_columns(pl.Series("gone", [is_forgotten(*key) for key in keys.rows()], pl.Boolean))
        return rows.join(keys, on=key_columns, nulls_equal=True, maintain_order="left")

    def _hash_ids(self, *ids: str | None) -> str:
        return hashlib.sha256(json.dumps([self.salt, *ids]).encode()).hexdigest()[:32]


def _get_id_column(row_type: str) -> str:
    return "patient_id" if row_type in UNASSIGNED_ROW_TYPES else "stay_id"
