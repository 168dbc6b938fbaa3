"""Refits that each leave out a fold or some hospitals. They are stored only to score those patients for evaluation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.models.common.cases import TooFewPatientsError
from bedwatch.models.interface import Fit
from bedwatch.registry.model_files import FOLD_VERSIONS, LEFT_OUT, Provenance, save_model
from bedwatch.storage.paths import StoragePath
from bedwatch.study.settings import Split
from bedwatch.study.splits import is_cross_validated
from bedwatch.training.holdouts import group_hospitals


@dataclass(frozen=True)
class Refit:
    counts_key: str
    """The key, in the main fit's `counts`, of the list that holds this refit's version."""
    split: Split
    """Its test patients are those that the refit leaves out."""

    @property
    def label(self) -> str:
        if self.split.folds:
            return f"fold {self.split.test_fold} of split.folds={self.split.folds}"
        return f"hospital {', '.join(self.split.test_hospitals)}"


def list_fold_refits(split: Split) -> list[Refit]:
    folds = range(1, (split.folds or 0) + 1) if is_cross_validated(split) else ()
    return [Refit(FOLD_VERSIONS, Split(folds=split.folds, test_fold=fold, seed=split.seed)) for fold in folds]


def list_hospital_refits(stays: pa.Table, split: Split) -> list[Refit]:
    return [Refit(LEFT_OUT, Split(test_hospitals=hospitals)) for hospitals in group_hospitals(stays, split)]


def save_refits(
    root: StoragePath,
    name: str,
    provenance: Provenance,
    refits: Sequence[Refit],
    fit_model: Callable[[Refit], AbstractContextManager[Fit]],
) -> dict[str, list[str]]:
    """Fit and store each of `refits`, and return their versions as entries of the main fit's `counts`.

    A refit's BedwatchError, such as for too few cases, is raised with its label.
    """
    versions: dict[str, list[str]] = {}
    for refit in refits:
        try:
            with fit_model(refit) as fit:
                stored = save_model(root / LEFT_OUT, name, fit, replace_split(provenance, refit.split), promote=False)
        except BedwatchError as error:
            error_type = TooFewPatientsError if isinstance(error, TooFewPatientsError) else BedwatchError
            raise error_type(f"in the refit of {name} without {refit.label}: {error}") from None
        versions.setdefault(refit.counts_key, []).append(stored.version)
    return versions


def replace_split(provenance: Provenance, split: Split) -> Provenance:
    return replace(provenance, study=provenance.study | {"split": split.model_dump(mode="json")})
