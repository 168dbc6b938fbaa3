"""Rolling features from one row per second, through `applyInPandas`."""

import numpy as np
import pandas as pd

from alternatives.rolling_rules import MINUTES, RANGES, STEP


def run(spark, source, target):
    def compute_features(rows):  # nested, so that it is pickled by value
        # A dense grid lets fixed windows replace the slower time-based ones.
        values = rows.set_index("second")[list(RANGES)].reindex(range(1, rows["second"].max() + 1))
        low, high = np.array(list(RANGES.values())).T
        values = values.where((values > low) & (values <= high)).astype(float)
        steps = slice(STEP - 1, None, STEP)
        latest, features = values.ffill().iloc[steps], {}
        for minutes in MINUTES:
            window = values.rolling(minutes * 60, min_periods=1)
            mean, sd = window.mean().iloc[steps], window.std().iloc[steps]
            for name, statistic in (("mean", mean), ("sd", sd), ("z", (latest - mean).abs() / sd)):
                features |= {f"{signal}_{name}_{minutes}min": statistic[signal].astype(np.float32) for signal in RANGES}
        return pd.DataFrame(features).reset_index().assign(stay=rows["stay"].iloc[0])

    columns = [
        f"{signal}_{name}_{minutes}min float"
        for signal in RANGES
        for minutes in MINUTES
        for name in ("mean", "sd", "z")
    ]
    rows = spark.read.parquet(str(source)).groupBy("stay")
    rows = rows.applyInPandas(compute_features, ", ".join(["stay int", "second long", *columns]))
    # These floats hardly repeat, so a dictionary is wasted on them.
    rows.write.mode("overwrite").option("parquet.enable.dictionary", "false").parquet(str(target))
