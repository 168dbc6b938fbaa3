"""What a model stores about its training patients: their ages, their inputs' distributions, and their fingerprints."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.features.cohort import is_scored
from bedwatch.models.interface import RISK, Population, Reference
from bedwatch.models.logistic import calibrated, to_log_odds
from bedwatch.registry.model_files import StoredModel, get_model_directory
from bedwatch.schemas import HOURS_PER_YEAR
from bedwatch.storage.paths import StoragePath
from bedwatch.storage.scans import iter_file_batches
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Cohort, Split
from bedwatch.study.splits import is_by_patient, is_test, match_held_out

RANGE_STATICS = ("age_years", "gestation_weeks")
_MIN_VALID_FRACTION, _MIN_VALID_AGES = 0.9, 30
"""A static has a range if this fraction of the stays have it. For the age, this count of stays also suffices."""
_MAX_CHANCE_FRACTION = 0.05
"""Up to this fraction of the stays can match on a key of whole hours by chance."""


def get_population(stored: StoredModel, model_store: TableStore, with_fingerprints: bool = True) -> Population:
    """Return the stored population or, if there is none, one computed from the `stays` of `model_store`.

    Its reference includes `reference.json`, unless the model is recalibrated: that file then describes other patients.
    """
    file = get_reference_file(model_store.output_directory, stored)
    evaluated: Reference = json.loads(file.read_bytes()) if not stored.fit.recalibration and file.is_file() else {}
    if population := stored.fit.population:
        return replace(population, reference=evaluated | population.reference)
    if not model_store.has_table("stays"):
        return Population(reference=evaluated)
    cohort = Cohort.model_validate(stored.provenance.study.get("cohort", {}))
    ranges = measure_ranges(_read_training_stays(model_store, stored.split).filter(is_scored(cohort, pl.col, ())))
    if not with_fingerprints:
        return Population(ranges, evaluated)
    return Population(ranges, evaluated, hash_training_stays(model_store, stored.split, stored.provenance.signature))


def get_reference_file(root: StoragePath, stored: StoredModel) -> StoragePath:
    return get_model_directory(root, stored.name) / stored.version / "reference.json"


def extend_population(
    stored: StoredModel, model_store: TableStore, store: TableStore, split: Split, recalibration: list[float] | None
) -> Population:
    """Return the population of `stored` after `recalibration` on `store`, with the fingerprints of both."""
    population = get_population(stored, model_store)
    reference = dict(population.reference)
    if risks := reference.get(RISK):
        intercept, slope = stored.fit.recalibration or (0, 1)
        edges = calibrated(np.array(recalibration), (to_log_odds(np.array(risks["edges"])) - intercept) / slope)
        reference[RISK] = risks | {"edges": edges.tolist()}
    fingerprints = np.union1d(population.fingerprints, hash_training_stays(store, split, stored.provenance.signature))
    return Population(population.ranges, reference, fingerprints)


def merge_populations(source: Population, local: Population) -> Population:
    """Return the population of an adapted model: both sites' ranges and fingerprints, and the `local` reference."""
    ranges = source.ranges | local.ranges
    for name in source.ranges.keys() & local.ranges.keys():
        limits = source.ranges[name] + local.ranges[name]
        ranges[name] = [min(limits), max(limits)]
    return Population(ranges, local.reference, np.union1d(source.fingerprints, local.fingerprints))


def find_training_patients(store: TableStore, stored: StoredModel) -> pa.Array:
    """Return the ids of the patients whom `stored`, a model of `store` itself, may have trained on.

    A later delivery can hold patients of a transferred model's source, so its fingerprints count too.
    """
    patients = _read_training_stays(store, stored.split, ["hospital_id", "patient_id", "started_at"])["patient_id"]
    ids = patients.to_arrow().cast(pa.string())
    if stored.is_transferred:
        matches = match_training_patients(store, get_population(stored, store), stored.provenance.signature)
        ids = pa.concat_arrays([ids, matches])
    return ids.unique()


def match_training_patients(store: TableStore, population: Population, salt: str) -> pa.Array:
    """Return the ids of the patients in `store` who have a stay with one of the population's fingerprints."""
    hashes = _hash_stays(pl.DataFrame(store.read_table("stays")), salt)
    matches = hashes.filter(pl.col("fingerprint").is_in(pl.Series(population.fingerprints).implode()))
    # The training stays are assumed to have as many fingerprints each as those of `store`.
    max_overlap = store.count_rows("stays") * min(1, len(population.fingerprints) / max(len(hashes), 1))
    is_overlap = matches["patient_id"].n_unique() > _MAX_CHANCE_FRACTION * max_overlap
    return matches.filter(~pl.col("is_coarse") | is_overlap)["patient_id"].unique().to_arrow().cast(pa.string())


def measure_ranges(stays: pl.DataFrame) -> dict[str, list[float]]:
    return {
        name: np.quantile(stays[name].drop_nulls(), [0.01, 0.99]).round(1).tolist()
        for name in RANGE_STATICS
        if stays[name].count() > _MIN_VALID_FRACTION * len(stays)
        or (name == "age_years" and stays[name].count() >= _MIN_VALID_AGES)
    }


def _read_training_stays(store: TableStore, split: Split, columns: list[str] | None = None) -> pl.DataFrame:
    return _select_training_side(store.read_table("stays", columns), split)


def _select_training_side(stays: pa.Table, split: Split) -> pl.DataFrame:
    return pl.DataFrame(
        stays.filter(~is_test(stays["patient_id"], split) if is_by_patient(split) else ~match_held_out(split))
    )


def hash_training_stays(store: TableStore, split: Split, salt: str) -> np.ndarray:
    stays = store.open_dataset("stays")  # in batches, since the hashed texts are far larger than their fingerprints
    batches = (pa.table(batch) for file in stays.get_fragments() for batch in iter_file_batches(file, stays.schema))
    hashes = (_hash_stays(_select_training_side(rows, split), salt)["fingerprint"].to_numpy() for rows in batches)
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *hashes]))


def _hash_stays(stays: pl.DataFrame, salt: str) -> pl.DataFrame:
    """Return several rows of `patient_id`, `fingerprint` and `is_coarse` for each stay. None depends on the hospital.

    Ids alone recur by chance in another extract, so each key adds times and statics. The keys are part of format 3.
    """
    start = pl.col("started_at").dt.epoch("s")
    age, length = (
        (pl.col(name) * factor).round().cast(pl.Int64) for name, factor in (("age_years", 100), ("length_hours", 60))
    )
    weight = pl.col("birth_weight_g").round().cast(pl.Int64)
    birth_day = ((start / 3600 - pl.col("age_years") * HOURS_PER_YEAR) / 24).round().cast(pl.Int64)
    keys: dict[str, tuple[pl.Expr, list[pl.Expr | str]]] = {
        "stay": (start.is_not_null(), ["patient_id", "stay_id", start, age]),
        "shifted dates": (length.is_not_null(), ["patient_id", "stay_id", age, "sex", length, weight]),
        # Many stays start on the same day or hour.
        "new ids": ((start % 3600 != 0) & length.is_not_null(), [start, age, "sex", length]),
        "other stays": (birth_day.is_not_null(), ["patient_id", birth_day, "sex"]),
    }
    texts = pl.concat(
        stays.select(
            "patient_id",
            is_coarse=(length % 60 == 0).fill_null(False) & (name == "shifted dates"),
            text=pl.when(is_distinctive).then(
                pl.concat_str(pl.lit(salt + name), *parts, separator="\x1f", ignore_nulls=True)
            ),
        ).drop_nulls("text")
        for name, (is_distinctive, parts) in keys.items()
    )
    digests = b"".join(hashlib.sha256(text.encode()).digest()[:8] for text in texts["text"])
    return texts.select("patient_id", "is_coarse", fingerprint=np.frombuffer(digests, "<u8"))
