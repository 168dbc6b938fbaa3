"""Period statistics in Spark SQL: one shuffle, by stay, serves the aggregation, the pivot, the join and the window."""

from pyspark.sql import Window, functions as sql
from pyspark.sql.functions import col

PERIOD = 6 * 3600


def run(spark, source, target):
    variables = (source / "variables.txt").read_text().split()
    stays = spark.read.parquet(str(source / "stays.parquet")).select("stay", "seconds")
    results = (
        spark.read.parquet(str(source / "results"))
        .withColumn("place", col("_metadata.row_index"))
        .join(sql.broadcast(stays), "stay")
        .where(col("available") <= col("seconds"))
        .withColumn("period", sql.expr(f"int(greatest(available - 1, 0) div {PERIOD}) + 1"))
    )
    statistics = {
        "count": sql.count("*").cast("float"),
        "mean": sql.avg("value").cast("float"),
        "sd": sql.stddev_samp("value").cast("float"),
        "min": sql.min("value").cast("float"),
        "max": sql.max("value").cast("float"),
        "newest": sql.max_by("value", "place").cast("float"),
        "place": sql.max("place"),
    }
    aggregates = (
        results.repartition("stay")
        .groupBy("stay", "period", "variable")
        .agg(*(aggregate.alias(name) for name, aggregate in statistics.items()))
        .groupBy("stay", "period")
        .pivot("variable", variables)
        .agg(*(sql.first(name).alias(name) for name in statistics))
    )
    grid = stays.repartition("stay").selectExpr(
        "stay", f"explode(sequence(1, greatest(int(ceil(seconds / {PERIOD})), 1))) AS period"
    )
    cumulative = Window.partitionBy("stay").orderBy("period").rowsBetween(Window.unboundedPreceding, Window.currentRow)
    rows = grid.join(aggregates.hint("shuffle_hash"), ["stay", "period"], "left").withColumns(
        {f"{name}_last": sql.max_by(f"{name}_newest", f"{name}_place").over(cumulative) for name in variables}
    )
    columns = []
    for name in variables:
        last = col(f"{name}_last")
        for statistic, default in (("count", 0), ("mean", last), ("sd", 0), ("min", last), ("max", last)):
            columns.append(
                sql.coalesce(f"{name}_{statistic}", sql.lit(default)).cast("float").alias(f"{name}_{statistic}")
            )
        columns.append(last)
    rows.select("stay", "period", *columns).write.mode("overwrite").parquet(str(target))
