"""The fold of each out-of-fold score, within which the AUROC and the calibration slope compare scores."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from bedwatch.study.settings import Split
from bedwatch.study.splits import assign_test_folds, is_cross_validated

TEST_FOLD = "test_fold"


def add_test_folds(scores: pl.DataFrame, stays: pl.DataFrame, splits: Iterable[Split | None]) -> pl.DataFrame:
    """Add TEST_FOLD, by the `patient` of `stays` from `number_stays`, if any of `splits` is a cross-validation.

    For one split it is the fold's index. For two, it is equal where both of their folds are.
    """
    if not (fold_splits := [split for split in splits if split and is_cross_validated(split)]):
        return scores
    patients = stays.select("patient", "patient_id").unique("patient").sort("patient")
    folds = [assign_test_folds(patients.to_arrow()["patient_id"], split) for split in fold_splits]
    combined = np.ravel_multi_index(folds, [split.folds or 1 for split in fold_splits]).astype(np.uint16)
    return scores.with_columns(pl.Series(TEST_FOLD, combined[np.searchsorted(patients["patient"], scores["patient"])]))
