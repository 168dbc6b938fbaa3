"""Period statistics in Polars: a thread per file, one integer key, one `group_by`, and a gather instead of a pivot."""

from concurrent.futures import ThreadPoolExecutor

import polars as pl
from polars import col

PERIOD = 6 * 3600


def run(source, target):
    variables, stays = (source / "variables.txt").read_text().split(), pl.read_parquet(source / "stays.parquet")

    def convert_file(file):
        rows = compute_features(
            pl.read_parquet(file, columns=["stay", "variable", "available", "value"]), stays, variables
        )
        rows.write_parquet(target / file.name, compression="snappy", statistics=False)

    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        list(pool.map(convert_file, sorted((source / "results").iterdir())))


def compute_features(results, stays, variables):
    first, last = results["stay"][0], results["stay"][-1]
    stays = (
        pl.select(stay=pl.int_range(first, last + 1, dtype=pl.Int32))
        .join(stays.select("stay", "seconds"), on="stay", how="left", maintain_order="left")
        .with_columns(periods=((col("seconds") + PERIOD - 1) // PERIOD).clip(1).fill_null(0))
        .with_columns(base=col("periods").cum_sum() - col("periods"))
    )
    stays = stays.with_columns(opening=results["stay"].search_sorted(stays["stay"]))
    grid = stays.filter(col("periods") > 0).select("stay", "opening", period=pl.int_ranges(1, col("periods") + 1))
    grid = grid.explode("period")

    stay_index = col("stay") - first
    row = pl.lit(stays["base"]).gather(stay_index) + (col("available") - 1).clip(0) // PERIOD
    variable = col("variable").cast(pl.Enum(variables)).to_physical().cast(pl.Int32)
    value = col("value")
    aggregates = (
        results.lazy()
        .with_row_index("place")
        .with_columns(
            key=variable * len(grid) + row, known=col("available") <= pl.lit(stays["seconds"]).gather(stay_index)
        )
        .filter("known")
        .group_by("key")
        .agg(col("place").max(), count=pl.len(), mean=value.mean(), sd=value.std(), min=value.min(), max=value.max())
        .with_columns(col("count", "mean", "sd", "min", "max").cast(pl.Float32))
        .collect(engine="streaming")
        .rechunk()
    )
    aggregate_index = pl.repeat(None, len(variables) * len(grid), dtype=pl.UInt32, eager=True)
    aggregate_index.scatter(aggregates["key"], pl.int_range(len(aggregates), dtype=pl.UInt32, eager=True))
    dense, values = aggregates.drop("key")[aggregate_index], results["value"].cast(pl.Float32).rechunk()

    # Row indices increase from stay to stay, so one running maximum serves all stays and no window is needed.
    newest = col("place").cum_max().forward_fill()
    latest = pl.lit(values).gather(pl.when(newest >= pl.lit(grid["opening"])).then(newest))
    columns = [
        dense.slice(variable_index * len(grid), len(grid))
        .lazy()
        .with_columns(last=latest)
        .select(col("count", "sd").fill_null(0), col("mean", "min", "max").fill_null(col("last")), "last")
        .select(pl.all().name.prefix(f"{name}_"))
        for variable_index, name in enumerate(variables)
    ]
    return pl.concat([grid.drop("opening"), *pl.collect_all(columns, engine="in-memory")], how="horizontal")
