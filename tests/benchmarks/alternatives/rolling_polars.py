"""Rolling features in Polars: one file per thread, and each window as the difference of two running sums.

That is faster than 10-second sums by `group_by` followed by `rolling_sum`.
"""

from concurrent.futures import ThreadPoolExecutor

import polars as pl
from polars import col

from alternatives.rolling_rules import MINUTES, RANGES, STEP


def run(source, target):
    def convert_file(file):
        compute_features(pl.read_parquet(file)).write_parquet(
            target / file.name, compression="snappy", statistics=False
        )

    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        list(pool.map(convert_file, sorted(source.iterdir())))


def compute_features(samples):
    steps = pl.int_range(STEP, samples["second"][-1] + 1, STEP, dtype=pl.Int32, eager=True).alias("second")
    row_counts = samples["second"].search_sorted(steps, side="right")
    signals = [_compute_windows(samples[signal], row_counts, *limits) for signal, limits in RANGES.items()]
    rows = pl.concat([steps.to_frame(), *pl.collect_all(signals, engine="in-memory")], how="horizontal")
    return rows.with_columns(stay=pl.lit(samples["stay"][0], pl.Int32))


def _compute_windows(signal, row_counts, low, high):
    """`row_counts` has the number of rows up to each step."""
    is_valid = signal.is_between(low, high, closed="right").fill_null(False)
    # A leading zero stands for the time before the first sample.
    counts = pl.concat([pl.Series([0], dtype=pl.UInt32), is_valid.cum_sum()], rechunk=True).gather(row_counts)
    values = pl.concat([pl.Series([0.0]), signal.filter(is_valid).cast(pl.Float64)], rechunk=True)
    running = {"total": values.cum_sum(), "squares": (values * values).cum_sum(), "latest": values}
    cumulative = pl.LazyFrame({"n": counts, **{name: series.gather(counts) for name, series in running.items()}})

    windows, statistics, features = {}, {}, {}
    for minutes in MINUTES:
        for part in ("n", "total", "squares"):
            windows[f"{part}_{minutes}"] = col(part) - col(part).shift(minutes * 60 // STEP, fill_value=0)
        n, total, squares, mean, sd = (col(f"{part}_{minutes}") for part in ("n", "total", "squares", "mean", "sd"))
        statistics[f"mean_{minutes}"] = pl.when(n > 0).then(total / n)
        statistics[f"sd_{minutes}"] = pl.when(n > 1).then(((squares - total * total / n) / (n - 1)).clip(0).sqrt())
        for name, statistic in (("mean", mean), ("sd", sd), ("z", (col("latest") - mean).abs() / sd)):
            features[f"{signal.name}_{name}_{minutes}min"] = statistic.cast(pl.Float32)
    return cumulative.with_columns(**windows).with_columns(**statistics).select(**features)
