"""The nearest that timeseriesflattener comes to the period statistics: all but the last value and carry-forward."""

from datetime import timedelta

import polars as pl
from polars import col
from timeseriesflattener import Flattener, PredictionTimeFrame, PredictorSpec, ValueFrame, aggregators

PERIOD = 6 * 3600
AGGREGATORS = {
    "count": aggregators.CountAggregator(),
    "mean": aggregators.MeanAggregator(),
    "sd": aggregators.VarianceAggregator(),
    "min": aggregators.MinAggregator(),
    "max": aggregators.MaxAggregator(),
}


def run(source, target):
    stays = pl.read_parquet(source / "stays.parquet").select("stay", "seconds")
    results = pl.read_parquet(source / "results").join(stays, on="stay").filter(col("available") <= col("seconds"))
    grid = stays.select("stay", period=pl.int_ranges(1, ((col("seconds") + PERIOD - 1) // PERIOD).clip(1) + 1))
    grid = grid.explode("period").with_columns(moment=pl.from_epoch(col("period") * PERIOD))
    series = results.with_columns(timestamp=pl.from_epoch(col("available").clip(1))).partition_by(
        "variable", as_dict=True
    )
    specs = [
        PredictorSpec(
            ValueFrame(rows.select("stay", "timestamp", col("value").alias(name)), entity_id_col_name="stay"),
            # Its windows include both ends.
            lookbehind_distances=[timedelta(seconds=PERIOD - 1)],
            aggregators=list(AGGREGATORS.values()),
            fallback=0,
        )
        for (name,), rows in series.items()
    ]
    times = PredictionTimeFrame(grid, entity_id_col_name="stay", timestamp_col_name="moment")
    rows = Flattener(times).aggregate_timeseries(specs).df
    columns = {
        f"{name}_{statistic}": col(f"pred_{name}_within_0_to_1_days_{aggregator.name}_fallback_0")
        for (name,) in series
        for statistic, aggregator in AGGREGATORS.items()
    }
    rows = rows.select("stay", "period", **columns).with_columns(col("^.*_sd$").sqrt())
    rows.write_parquet(target / "rows.parquet", compression="snappy")
