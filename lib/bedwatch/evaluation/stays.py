"""A partition's stays, numbered in key order, with the groups that results are broken down by."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl

from bedwatch.features.categories import select_frequent_values
from bedwatch.schemas import STAY_KEY
from bedwatch.statistics.partitions import merge_summaries

GROUPS = ("hospital", "age", "sex", "race", "gestation")
_AGES = {
    28 / 365.25: "under 28 days",
    1: "28 days to 1 year",
    5: "1 to 4 years",
    12: "5 to 11 years",
    18: "12 to 17 years",
}
_AGES |= {45: "18 to 44 years", 65: "45 to 64 years", 80: "65 to 79 years", float("inf"): "80 years and over"}
_GESTATIONS: dict[float, str] = {26: "under 26 weeks", 28: "26 to 27 weeks", 32: "28 to 31 weeks", 37: "32 to 36 weeks"}
_GESTATIONS |= {float("inf"): "37 weeks and over"}
BANDS = [*_AGES.values(), *_GESTATIONS.values()]
"""The labels of the age bands and of the gestation bands, each in ascending order."""
_MAX_CATEGORIES = 12
_MERGED_COLUMNS = {"race": "race", "unit": "unit_type"}
"""The groups whose rare values are merged, and their source columns."""


@dataclass(frozen=True)
class StayGroups:
    """The values of the grouping variables."""

    value_counts: dict[str, dict[str | None, int]]
    """The number of stays with each value of each column, before rare values are merged."""

    @classmethod
    def from_stays(cls, stays: pl.DataFrame) -> Self:
        columns = ["hospital_id", "unit_type", *GROUPS]
        return cls({name: dict(stays[name].value_counts().rows()) for name in columns})

    @classmethod
    def merge_parts(cls, parts: Sequence[Self]) -> Self:
        return cls(merge_summaries([part.value_counts for part in parts]))

    def merge_rare_values(self, stays: pl.DataFrame) -> pl.DataFrame:
        """Replace `race`, and add `unit`."""
        return stays.with_columns(**{name: self._label_values(column) for name, column in _MERGED_COLUMNS.items()})

    def list_levels(self, group: str) -> list[str]:
        values = pl.DataFrame({group: pl.Series(list(self.value_counts[group]), dtype=pl.String)})
        labels = values.select(self._label_values(group) if group in _MERGED_COLUMNS else group)
        return labels.to_series().unique().sort().to_list()

    def _label_values(self, column: str) -> pl.Expr:
        schema = {"value": pl.String, "count": pl.Int64}
        counts = pl.DataFrame(list(self.value_counts[column].items()), schema, orient="row")
        frequent = pl.when(pl.col(column).is_in(select_frequent_values(counts, _MAX_CATEGORIES))).then(column)
        return frequent.when(pl.col(column).is_null()).then(pl.lit("unknown")).otherwise(pl.lit("rarer values"))


def number_stays(stays: pl.DataFrame, partition_index: int = 0, partition_count: int = 1) -> pl.DataFrame:
    """Return `stays` with their groups, `number`, the row index, and `patient`, which is unique over all partitions."""
    return (
        stays.sort(STAY_KEY)
        .with_row_index("number")
        .select(
            "number",
            *STAY_KEY,
            "patient_id",
            "age_years",
            "gestation_weeks",
            "birth_weight_g",
            "length_hours",
            "started_at",
            "unit_type",
            "race",
            patient=(pl.col("patient_id").rank("dense") - 1) * partition_count + partition_index,
            hospital="hospital_id",
            age=_bin_column("age_years", _AGES),
            sex=pl.col("sex").fill_null("unknown"),
            gestation=_bin_column("gestation_weeks", _GESTATIONS),
            month=pl.col("started_at").dt.strftime("%Y-%m"),
        )
    )


def _bin_column(column: str, limits: dict[float, str]) -> pl.Expr:
    return pl.coalesce(
        *(pl.when(pl.col(column) < limit).then(pl.lit(name)) for limit, name in limits.items()), pl.lit("unknown")
    )
