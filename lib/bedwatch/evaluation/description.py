"""Cohort description: the flow from extracts to evaluated stays, their characteristics, and data quality."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from bedwatch.evaluation.decisions import LabeledScores
from bedwatch.evaluation.drift import Values
from bedwatch.evaluation.stays import StayGroups
from bedwatch.features.cohort import list_stay_rules
from bedwatch.labels import Labels
from bedwatch.statistics.distribution import Distribution
from bedwatch.statistics.metrics import MergeableMetrics, Metric
from bedwatch.statistics.partitions import merge_summaries
from bedwatch.study.settings import Cohort

EXCLUSIONS = {
    "No score: outside the study's cohort, or without the model's inputs": ~pl.col("scored"),
    "Training patients": ~pl.col("test"),
    "Outcome unknown: still open, or not recorded": pl.col("stay").is_null(),
    "With the outcome, but no score to judge before it": pl.col("has_event") & pl.col("case").is_null(),
    "No moment to judge": pl.col("case").is_null(),
}
"""Exclusion rules by their label, in order of application."""
CONTROLS, CASES = "Test, without the outcome", "Test, with the outcome"
COLUMNS = {"Training": pl.col("scored") & ~pl.col("test"), CONTROLS: ~pl.col("case"), CASES: pl.col("case")}
NUMBERS = {
    "age_years": "Age, years",
    "gestation_weeks": "Gestation, weeks",
    "birth_weight_g": "Birth weight, g",
    "length_hours": "Length of stay, hours",
}
CATEGORIES = {"sex": "Sex", "race": "Race", "unit": "Admitting unit"}


@dataclass(frozen=True)
class CohortSummary:
    counts: MergeableMetrics
    """The flow, and the events without a score."""
    numbers: dict[tuple[str, str], Distribution]
    """By the keys of COLUMNS and NUMBERS."""
    categories: dict[tuple[str, str], dict[str, int]]
    """The stays at each level, by the keys of COLUMNS and CATEGORIES."""
    hospitals: dict[str, dict[str, int]]
    """Each hospital's `stays`, and its `stays_without_*` counts."""

    @classmethod
    def from_stays(cls, stays: pl.DataFrame, scores: pl.DataFrame, labels: Labels, cohort: Cohort) -> Self:
        """`stays` is the result of `add_cohort_status` for the evaluated `scores`."""
        counts = MergeableMetrics([count_unscored_events(stays, scores, labels), *count_cohort_flow(stays, cohort)])
        numbers: dict[tuple[str, str], Distribution] = {}
        categories: dict[tuple[str, str], dict[str, int]] = {}
        for column, rule in COLUMNS.items():
            rows = stays.filter(rule)
            numbers |= {(column, name): Distribution.from_values(rows[name]) for name in NUMBERS}
            categories |= {(column, name): dict(rows[name].value_counts().rows()) for name in CATEGORIES}
        hospitals = stays.group_by("hospital").agg(
            stays=pl.len(),
            stays_without_outcome=pl.col("stay").null_count(),
            stays_without_age=pl.col("age_years").null_count(),
            stays_without_score=(~pl.col("scored")).sum(),
        )
        return cls(counts, numbers, categories, {row.pop("hospital"): row for row in hospitals.to_dicts()})

    @classmethod
    def merge_parts(cls, parts: Sequence[Self]) -> Self:
        return cls(**merge_summaries(list(map(vars, parts))))

    def count_stays(self, column: str) -> int:
        """Return the number of stays in one of COLUMNS."""
        return sum(self.categories[column, "sex"].values())

    def summarize_characteristics(self) -> Iterator[Metric]:
        for (column, name), values in self.numbers.items():
            for point in (0.25, 0.5, 0.75) if values.size else ():
                value = float(values.compute_quantiles(point))
                yield Metric("characteristic_quantile", value, values.size, 0, stratum=f"{column}: {name}", point=point)
        for (column, name), counts in self.categories.items():
            for level, count in sorted(counts.items()):
                yield Metric(
                    "characteristic_count", count, self.count_stays(column), 0, stratum=f"{column}: {name} {level}"
                )

    def measure_data_quality(self, ingest_counts: dict[str, dict[str, int]]) -> Iterator[Metric]:
        """Yield each hospital's data quality. `ingest_counts` holds the ingest run's counts by hospital."""
        for hospital, counts in sorted(self.hospitals.items()):
            size, row = counts["stays"], {name: float(count) for name, count in counts.items() if name != "stays"}
            if ingested := ingest_counts.get(hospital):
                row |= {"variables": ingested["variables"], "results_per_stay": ingested["kept"] / size}
                row["misread_share"] = ingested["misread"] / max(ingested["kept"] + ingested["misread"], 1)
            yield from (
                Metric(f"quality_{name}", value, size, 0, stratum=f"hospital {hospital}") for name, value in row.items()
            )


def add_cohort_status(stays: pl.DataFrame, scores: pl.DataFrame, labels: Labels) -> pl.DataFrame:
    """Add `has_event` and `case`, which is null without `scores` or if no event has one in the horizon."""
    cases = scores.group_by("number").agg(case=pl.col("label").any())
    has_event = pl.col("stay").is_in(labels.onsets["stay"].implode()).fill_null(False)
    return stays.join(cases, on="number", how="left", maintain_order="left").with_columns(
        pl.when(pl.col("case") | ~has_event).then("case"), has_event=has_event
    )


def count_unscored_events(stays: pl.DataFrame, scores: pl.DataFrame, labels: Labels) -> Metric:
    """Count the events, in the test stays that have scores, that none of `scores` (in time order) could detect."""
    events = labels.onsets.join(stays.filter("test"), on="stay", how="semi").select("stay", "hours").unique()
    scored_count = int(LabeledScores.from_frame(scores).event.max(initial=-1)) + 1
    return Metric("events_without_score", len(events) - scored_count, len(events), len(events))


def measure_missingness(values: Values, stays: pl.DataFrame) -> Iterator[Metric]:
    """For each input and split, yield the fractions of stays and of time steps without a new value."""
    splits = {"training": (stays["scored"] & ~stays["test"]).to_numpy(), "test": stays["test"].to_numpy()}
    for name, (number, column) in values.items():
        step_counts, value_counts = (
            np.bincount(rows, minlength=len(stays)) for rows in (number, number[~np.isnan(column)])
        )
        for split, is_member in splits.items():
            steps, observed, stratum = step_counts[is_member], value_counts[is_member], f"{split}: {name}"
            if stay_count := int(np.count_nonzero(steps)):
                yield Metric(
                    "missing_stays", 1 - np.count_nonzero(observed) / stay_count, stay_count, 0, stratum=stratum
                )
                yield Metric("missing_moments", 1 - observed.sum() / steps.sum(), int(steps.sum()), 0, stratum=stratum)


def count_cohort_flow(stays: pl.DataFrame, cohort: Cohort) -> Iterator[Metric]:
    """Count each stay once, under the first of the cohort's rules or of EXCLUSIONS that excludes it."""
    total = len(stays)
    rules = {rule.exclusion_label: ~rule.match_rows(pl.col).fill_null(False) for rule in list_stay_rules(cohort)}
    for reason, rule in (rules | EXCLUSIONS).items():
        yield Metric("flow", len(stays) - len(stays := stays.filter(~rule)), total, 0, stratum=reason)
    for column in list(COLUMNS)[1:]:
        yield Metric("flow", len(stays.filter(COLUMNS[column])), total, 0, stratum=column)


def list_unmatched_values(groups: StayGroups, cohort: Cohort) -> Iterator[str]:
    """Yield a note for each hospital or unit type that `cohort` lists and no stay has, since it may be misspelt."""
    for rule in list_stay_rules(cohort):
        if isinstance(rule.value, list):
            existing = groups.value_counts[rule.column]
            yield from (
                f"No stay matches '{value}' of cohort.{rule.setting}." for value in rule.value if value not in existing
            )
