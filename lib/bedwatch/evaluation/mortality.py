"""Standardised mortality ratios of hospitals or units by calendar period, with funnel and CUSUM signals."""

from dataclasses import dataclass
from typing import Literal, Self

import polars as pl

from bedwatch.statistics.cusum import compute_cusum, compute_cusum_threshold
from bedwatch.statistics.funnel import Funnel
from bedwatch.statistics.intervals import estimate_count_ratios

type Period = Literal["month", "quarter", "year", "all"]
ALL_PERIODS = "all"
WARNING_COVERAGE, SIGNAL_COVERAGE = 0.95, 0.998
_END = pl.col("ended_at").dt
PERIOD_LABELS = {
    "month": _END.strftime("%Y-%m"),
    "quarter": pl.format("{}-Q{}", _END.year(), _END.quarter()),
    "year": _END.strftime("%Y"),
    ALL_PERIODS: pl.lit(None, pl.String),
}
"""An admission counts in the period of its end, so that a period's ratio does not wait for its long stays."""


@dataclass(frozen=True)
class MortalityComparison:
    group_columns: list[str]
    rows: pl.DataFrame
    """A row for each group and period, and for each group over ALL_PERIODS."""
    funnels: dict[str, Funnel]
    """By period."""
    sequences: pl.DataFrame
    """Each group's `cusum` after each admission that has an end time, in that order."""
    cusum_threshold: float

    @classmethod
    def from_admissions(
        cls, admissions: pl.DataFrame, group_columns: list[str], period: Period, deaths_per_false_signal: float
    ) -> Self:
        """`admissions` have the `group_columns`, `number`, `ended_at`, `died`, `transferred` and `risk`."""
        threshold = compute_cusum_threshold(deaths_per_false_signal)

        def add_cusum(rows: pl.DataFrame) -> pl.DataFrame:
            cusum = compute_cusum(rows["died"].to_numpy(), rows["risk"].to_numpy(), threshold)
            return rows.with_columns(cusum=pl.when(pl.col("ended_at").is_not_null()).then(pl.lit(cusum)))

        admissions = admissions.select(*group_columns, "number", "ended_at", "died", "transferred", "risk")
        groups = admissions.sort("ended_at", "number", nulls_last=True).partition_by(group_columns)
        admissions = pl.concat(map(add_cusum, groups)).with_columns(period=PERIOD_LABELS[period])
        stacked = pl.concat([admissions.with_columns(period=pl.lit(ALL_PERIODS)), admissions.drop_nulls("period")])
        totals = stacked.group_by(*group_columns, "period").agg(
            admissions=pl.len(),
            transfers=pl.col("transferred").sum(),
            deaths=pl.col("died").sum(),
            expected_deaths=pl.col("risk").sum().clip(1e-9),
            cusum_signals=pl.when(pl.col("cusum").count() > 0).then((pl.col("cusum") >= threshold).sum()),
        )
        funnels, parts = {}, []
        for (label,), rows in totals.sort("period", *group_columns).group_by("period", maintain_order=True):
            funnels[label] = Funnel.fit(*(rows[name].to_numpy() for name in ("deaths", "expected_deaths")))
            parts.append(_add_ratios(rows, funnels[label]))
        sequences = admissions.drop_nulls("cusum").select(*group_columns, "cusum")
        return cls(group_columns, pl.concat(parts), funnels, sequences, threshold)


def _add_ratios(rows: pl.DataFrame, funnel: Funnel) -> pl.DataFrame:
    expected = rows["expected_deaths"].to_numpy()
    ratio, low, high = estimate_count_ratios(rows["deaths"].to_numpy(), expected)
    positions = []
    for coverage in (SIGNAL_COVERAGE, WARNING_COVERAGE):
        lower_limit, upper_limit = funnel.compute_limits(expected, coverage)
        for side, is_outside in (("above", ratio >= upper_limit), ("below", ratio <= lower_limit)):
            positions.append(pl.when(pl.lit(is_outside)).then(pl.lit(f"{side} {100 * coverage:g}%")))
    return rows.with_columns(
        smr=ratio,
        smr_low=low,
        smr_high=high,
        funnel_position=pl.coalesce(*positions, pl.lit("within")),
        funnel_centre=float(funnel.centre),
        funnel_variation=float(funnel.variation),
    )
