"""One series' evaluated scores within a partition of the patients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl

from bedwatch.evaluation.description import add_cohort_status
from bedwatch.evaluation.folds import add_test_folds
from bedwatch.evaluation.reading import PatientPartition
from bedwatch.evaluation.series import ScoreSeries
from bedwatch.evaluation.stays import StayGroups
from bedwatch.labels import Labels
from bedwatch.schemas import PERIOD_FEATURES, TURNING_POINTS
from bedwatch.study.settings import Study

IS_EVALUATED = pl.col("in_cohort") & pl.col("label").is_not_null()
_TIME_STEP = ["number", "hours"]


@dataclass(frozen=True)
class SeriesPartition:
    index: int
    stays: pl.DataFrame
    """From `add_cohort_status`."""
    scores: pl.DataFrame
    """Those of the prospective protocol, in order of stay and time, with their folds and group indices."""
    labels: Labels
    turning_points: pl.DataFrame | None
    """The model's rows of that table at `scores`, with their labels."""
    icu_score_count: int
    """The `scores` whose period had intensive care."""

    @classmethod
    def from_partition(
        cls,
        series: ScoreSeries,
        study: Study,
        groups: StayGroups,
        levels: Mapping[str, Sequence[str]],
        partition: PatientPartition,
    ) -> Self:
        labels = partition.get_labels(study, series.target)
        evaluated = series.select_scores(partition, labels)
        scores = add_test_folds(evaluated.scores.filter(IS_EVALUATED), partition.stays, [series.held_out_split])
        stays, points, icu_count = add_cohort_status(groups.merge_rare_values(evaluated.stays), scores, labels), None, 0
        if TURNING_POINTS in partition.tables:
            points = partition.select_model_rows([TURNING_POINTS], series.name)
            points = points.join(scores.select(*_TIME_STEP, "patient", "lead_hours", "outcome"), on=_TIME_STEP)
        if (periods := partition.tables.get(PERIOD_FEATURES)) is not None and "icu_hours" in periods:
            icu_periods = periods.filter(pl.col("icu_hours") > 0, stays["test"].gather(periods["number"]))
            icu_count = len(scores.select(_TIME_STEP).join(icu_periods, on=_TIME_STEP, how="semi"))
        return cls(partition.index, stays, add_group_indices(scores, stays, levels), labels, points, icu_count)


def add_group_indices(scores: pl.DataFrame, stays: pl.DataFrame, levels: Mapping[str, Sequence[str]]) -> pl.DataFrame:
    """Add a column for each key of `levels`, with the index in its values of each score's stay's group."""
    indices = stays.select(pl.col(name).cast(pl.Enum(values)).to_physical() for name, values in levels.items())
    return scores.hstack(indices[scores["number"]])
