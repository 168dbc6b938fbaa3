"""The train/test split, by patient id hash, hospital or date, so that a data refresh reassigns no patient."""

import hashlib
from datetime import UTC, date, datetime, time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bedwatch.study.settings import Split


def is_by_patient(split: Split) -> bool:
    return not (split.test_hospitals or split.test_from)


def is_test(patient_ids: pa.ChunkedArray, split: Split) -> np.ndarray:
    """Mask the test patients of a hash split. In other splits, all of their stays pass `match_held_out`."""
    if split.folds:  # without `test_fold`, the model in service is fitted on all patients
        return assign_test_folds(patient_ids, split) + 1 == (split.test_fold or 0)
    return hash_patients(patient_ids, f"test:{split.seed}") < split.test_share * is_by_patient(split)


def is_cross_validated(split: Split) -> bool:
    return bool(split.folds and not split.test_fold)


def assign_test_folds(patient_ids: pa.ChunkedArray, split: Split) -> np.ndarray:
    """Return each patient's index, from 0, among `split.folds`.

    The salt differs from that of `assign_folds`, or a refit's inner cross-validation would have an empty fold.
    """
    return (hash_patients(patient_ids, f"test fold:{split.seed}") * (split.folds or 1)).astype(np.int64)


def match_held_out(split: Split) -> pc.Expression:
    """Return a predicate for stays in `test_hospitals` or from `test_from` on. It is null if `started_at` is."""
    if split.test_from:
        return pc.field("started_at") >= to_midnight(split.test_from)
    return pc.field("hospital_id").isin(split.test_hospitals)


def select_training_stays(stays: pa.Table, split: Split) -> pa.Table:
    if is_by_patient(split):
        return stays.filter(~is_test(stays["patient_id"], split))
    stays = stays.filter(~match_held_out(split))
    # A stay that ended on or after `test_from` had no known outcome at that date.
    return stays.filter(pc.field("ended_at") < to_midnight(split.test_from)) if split.test_from else stays


def to_midnight(day: date) -> datetime:
    return datetime.combine(day, time(), UTC)


def assign_folds(patient_ids: pa.ChunkedArray, split: Split, fold_count: int) -> np.ndarray:
    return (hash_patients(patient_ids, f"fold:{split.seed}") * fold_count).astype(np.int64)


def hash_patients(patient_ids: pa.ChunkedArray, salt: str) -> np.ndarray:
    """Map each patient id to a deterministic, uniformly distributed number in [0, 1)."""
    patients = pc.unique(patient_ids)
    digests = b"".join(hashlib.sha256(f"{salt}:{patient}".encode()).digest()[:4] for patient in patients.to_pylist())
    return (np.frombuffer(digests, ">u4") / 2**32)[pc.index_in(patient_ids, patients).to_numpy()]
