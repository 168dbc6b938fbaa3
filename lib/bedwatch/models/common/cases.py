"""Class counts and cross-validation folds for the labelled rows of `TrainingRows.read`."""

import numpy as np
import polars as pl

from bedwatch.errors import BedwatchError

MIN_PATIENTS = 3
_MIN_RELIABLE_CASES = 30


class TooFewPatientsError(BedwatchError):
    pass


def validate_class_counts(cases: int, controls: int, outcome: str, min_count: int = MIN_PATIENTS) -> None:
    """Raise BedwatchError if there are fewer than `min_count` `cases` or `controls`."""
    if min(cases, controls) < min_count:
        raise TooFewPatientsError(
            f"too few patients to fit: {cases} training patients have {outcome} and {controls} do not, and it needs "
            f"{min_count} of each; add data, score with --models-from, or choose other models with --model"
        )


def count_cases(rows: pl.DataFrame, outcome: str) -> tuple[dict[str, int], list[str]]:
    """Return the counts and notes for a `Fit`. Raises BedwatchError if either class has too few patients."""
    is_case = pl.col("label").fill_null(False)
    cases, controls = (
        rows.filter(mask)["patient_id"].n_unique() for mask in (is_case, ~is_case.any().over("patient_id"))
    )
    validate_class_counts(cases, controls, outcome)
    notes = [f"Only {cases} training patients have {outcome}: expect rough scores."] * (cases < _MIN_RELIABLE_CASES)
    return {"stays": rows["stay"].n_unique(), "cases": rows.filter(is_case)["stay"].n_unique()}, notes


def assign_stratified_folds(rows: pl.DataFrame, folds: int, seed: int | tuple[int, ...]) -> np.ndarray:
    """Return each row's fold. Patients are assigned round-robin, cases first, so that every fold gets rare cases."""
    patient = rows["patient_id"].rank("dense").to_numpy() - 1
    is_case = np.bincount(patient, rows["label"].fill_null(False).to_numpy()) > 0
    order = np.lexsort([np.random.default_rng(seed).random(len(is_case)), ~is_case])
    return np.argsort(order)[patient] % folds
