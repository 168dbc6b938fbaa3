"""The settings under `models.sepsis`."""

import itertools
from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveInt

from bedwatch.study.section import Section, add_setting

ClassifierName = Literal["logistic", "naive_bayes", "tree", "forest", "neighbours", "svm", "adaboost", "boosting"]
Reduction = Literal["pruning", "pca"]
Signals = Literal[
    "all",
    "hrv",
    "respiratory_rate",
    "perfusion_index",
    "spo2",
    "hrv+respiratory_rate",
    "hrv+perfusion_index",
    "hrv+spo2",
]
Cell = tuple[int, Signals, Reduction]
Hours = Annotated[int, Field(ge=6, le=168, multiple_of=6)]


class Grid(Section):
    """What the `published` protocol compares. The defaults are the paper's whole grid."""

    classifiers: list[ClassifierName] = Field(default=list(get_args(ClassifierName)), min_length=1)
    windows: list[Hours] = Field(default=list(range(48, 0, -6)), min_length=1)
    """The hours before onset that count as cases."""
    signals: list[Signals] = Field(default=list(get_args(Signals)), min_length=1)
    """As in the paper, those added to HRV are tried in the longest window only."""
    reductions: list[Reduction] = Field(default=["pruning", "pca"], min_length=1)
    """As in the paper, those after the first are tried on all signals only."""
    repeats: PositiveInt = 10
    min_recording_hours: float = add_setting(48, ge=0)
    """An infant is excluded whose first onset is sooner after the start of its monitor data."""

    def list_cells(self) -> list[Cell]:
        """Return the (window, signals, reduction) combinations to evaluate, longest window first."""
        combinations = itertools.product(sorted(set(self.windows), reverse=True), self.signals, self.reductions)
        return [
            (hours, signals, reduction)
            for hours, signals, reduction in dict.fromkeys(combinations)
            if (reduction == self.reductions[0] or signals == "all")
            and (hours == max(self.windows) or "+" not in signals)
        ]


class SepsisSettings(Section):
    outcome: str = "sepsis"
    """The study's outcome to predict."""
    horizon_hours: Hours = 24
    classifier: ClassifierName = "forest"
    reduction: Reduction = "pruning"
    folds: int = Field(default=4, ge=2, le=20)
    most_rows: int = Field(default=10_000, ge=100)
    """A classifier learns from a sample of this size at most, since the SVM's time grows with its square."""
    grid: Grid = Grid()
