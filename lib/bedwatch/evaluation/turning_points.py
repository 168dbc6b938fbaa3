"""A model's turning points, before an outcome and in stays without one."""

from collections.abc import Iterator, Sequence

import polars as pl

from bedwatch.evaluation.reading import select_models
from bedwatch.evaluation.scans import TableScan
from bedwatch.schemas import ID_COLUMNS, TURNING_POINTS
from bedwatch.statistics.distribution import Distribution
from bedwatch.statistics.metrics import Metric
from bedwatch.statistics.partitions import Partitions

WITHOUT_OUTCOME = "without the outcome"
_HOURS_BEFORE = 24


def build_turning_point_scan(models: Sequence[str]) -> TableScan:
    columns = [*ID_COLUMNS, "model", "hours", "turning_point_hours", "probability", "is_detected"]
    return TableScan(TURNING_POINTS, columns, select_models(models))


def measure_turning_points(points: Partitions[pl.DataFrame]) -> Iterator[Metric]:
    """Yield the fraction of labelled `points` that are detected, the mean probability, and the median lead time.

    Each is given for every hour before an outcome, and for all rows that no outcome follows.
    """
    summaries = points.compute_summary(_summarize_hours)
    for hour in sorted(summaries, key=lambda hour: hour or 0):
        count, patient_count, detected_count, total_probability, leads = summaries[hour]
        values = {"fraction": detected_count / count, "probability": total_probability / count}
        values |= {"lead_hours": float(leads.compute_quantiles(0.5))} if leads.size else {}
        stratum, events = (WITHOUT_OUTCOME, 0) if hour is None else (None, count)
        for name, value in values.items():
            yield Metric(
                f"turning_point_{name}", value, count, events, stratum=stratum, point=hour, cases=patient_count
            )


def _summarize_hours(rows: pl.DataFrame) -> dict[float | None, tuple[int, int, int, float, Distribution]]:
    rows = rows.filter(pl.col("lead_hours").is_between(0, _HOURS_BEFORE, "right") | pl.col("outcome").is_null())
    groups = rows.group_by(hour=pl.col("lead_hours").ceil()).agg(
        pl.len(),
        pl.col("patient").n_unique(),
        pl.col("is_detected").sum(),
        pl.col("probability").cast(pl.Float64).sum(),
        leads=(pl.col("hours") + pl.col("lead_hours") - pl.col("turning_point_hours")).drop_nulls(),
    )
    return {
        hour: (count, patients, detected, total, Distribution.from_values(leads))
        for hour, count, patients, detected, total, leads in groups.iter_rows()
    }
