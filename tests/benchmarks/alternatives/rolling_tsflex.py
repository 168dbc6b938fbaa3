"""Rolling features in tsflex: one file per process, and vectorised 10-second sums, then window sums of those."""

from functools import partial
from multiprocessing import Pool

import numpy as np
import pandas as pd
from tsflex.features import FeatureCollection, FuncWrapper, MultipleFeatureDescriptors

from alternatives.rolling_rules import MINUTES, RANGES, STEP


def run(source, target):
    with Pool() as pool:
        pool.map(partial(convert_file, target=target), sorted(source.iterdir()), chunksize=1)


def sum_windows(series, window, stride):
    """tsflex returns only complete windows, so the first starts with the series."""
    total = FuncWrapper(partial(np.einsum, "ij->i"), "sum", vectorized=True)
    features = FeatureCollection(MultipleFeatureDescriptors(total, list(series), window, stride))
    # One more sample closes the last window.
    closed = [pd.Series(np.append(values, 0), name=name) for name, values in series.items()]
    return {frame.columns[0].split("__")[0]: frame.to_numpy()[:, 0] for frame in features.calculate(closed, n_jobs=0)}


def convert_file(file, target):
    samples = pd.read_parquet(file)
    seconds = samples["second"].iloc[-1] // STEP * STEP
    dense = samples.set_index("second")[list(RANGES)].reindex(range(1, seconds + 1))
    series, latest = {}, {}
    for signal, (low, high) in RANGES.items():
        values = dense[signal].to_numpy(float)
        valid = (values > low) & (values <= high)
        latest[signal] = pd.Series(values).where(valid).ffill().to_numpy()[STEP - 1 :: STEP]
        values = np.where(valid, values, 0)
        series |= {f"{signal}_n": valid.astype(float), f"{signal}_sum": values, f"{signal}_squares": values**2}
    steps = sum_windows(series, STEP, STEP)

    features = {"stay": samples["stay"].iloc[0], "second": np.arange(STEP, seconds + 1, STEP)}
    for minutes in MINUTES:
        width = minutes * 60 // STEP
        sums = sum_windows({name: np.pad(totals, (width - 1, 0)) for name, totals in steps.items()}, width, 1)
        for signal in RANGES:
            n, total, squares = (sums[f"{signal}_{part}"] for part in ("n", "sum", "squares"))
            with np.errstate(all="ignore"):
                mean = total / n
                sd = np.where(n > 1, np.sqrt(np.maximum(squares - total * mean, 0) / (n - 1)), np.nan)
                for name, statistic in (("mean", mean), ("sd", sd), ("z", abs(latest[signal] - mean) / sd)):
                    features[f"{signal}_{name}_{minutes}min"] = statistic.astype(np.float32)
    pd.DataFrame(features).to_parquet(target / file.name, use_dictionary=False, write_statistics=False)
