"""The 52 sepsis features against NeuroKit2's functions, on real preterm beat intervals and one core.

Install neurokit2, and give it the directory of the PICS intervals: CSV files with the column rr_ms. Those have no other
signals, so each half hour gets a simulated infant's breathing, perfusion and saturation.
"""

import argparse
import time
import warnings
from pathlib import Path

import neurokit2 as nk
import numpy as np
import pandas as pd
from scipy import stats
from threadpoolctl import threadpool_limits

from bedwatch.features.sepsis_table import SEPSIS_COLUMNS
from bedwatch.features.variability import compute_hrv_features, compute_signal_features
from bedwatch.simulation.nicu_cohort import Infant
from bedwatch.simulation.nicu_monitor import Monitor

BANDS = {"VLF": (0.003, 0.04), "LF": (0.04, 0.15), "HF": (0.15, 0.4)}
# NeuroKit2 defines these a little differently: by its divisor, or by a shorter FFT, which moves the bands' edges.
APPROXIMATE_FEATURES = ("pnn", "sdsd", "sd2", "csi", "cvi", "lf", "hf")
# It does not subtract each segment's mean, so slow drift counts as power. The tests compare these with SciPy's.
INCOMPARABLE_FEATURES = ("hrv_vlf", "hrv_total_power")


def compute_with_bedwatch(intervals, seconds, others):
    return np.concatenate([compute_hrv_features(intervals, seconds), *map(compute_signal_features, others)])


def compute_with_neurokit(intervals, seconds, others):
    """Only what the 52 need: `nk.hrv_time` and `nk.hrv_nonlinear` compute dozens more, and take far longer."""
    differences, sd, mean = np.diff(intervals), intervals.std(ddof=1), intervals.mean()
    rmssd, nn50, nn20 = np.sqrt(np.mean(differences**2)), (abs(differences) > 50).sum(), (abs(differences) > 20).sum()
    resampled = nk.signal_interpolate(seconds, intervals, np.arange(seconds[0], seconds[-1], 0.25), method="linear")
    spectrum = nk.signal_power(resampled, list(BANDS.values()), sampling_rate=4, normalize=False, window=64)
    vlf, lf, hf = spectrum.to_numpy()[0]
    sd1, sd2 = (np.std((intervals[:-1] + sign * intervals[1:]) / np.sqrt(2), ddof=1) for sign in (-1, 1))
    max_bin_count = np.histogram(intervals, np.arange(4, intervals.max() + 8, 8))[0].max()

    def compute_entropy_and_skew(values):
        return nk.entropy_sample(values, dimension=2, tolerance=0.2 * values.std(ddof=1))[0], stats.skew(values)

    features = [mean, sd, differences.std(ddof=1), rmssd, intervals.max(), intervals.min(), np.ptp(intervals)]
    features += [nn50, 100 * nn50 / len(intervals), nn20, 100 * nn20 / len(intervals), rmssd / mean, sd / mean]
    features += [vlf + lf + hf, vlf, lf, hf, lf / hf, 100 * lf / (lf + hf), 100 * hf / (lf + hf), sd2 / sd1]
    features += [np.log10(16 * sd1 * sd2), *compute_entropy_and_skew(intervals), len(intervals) / max_bin_count]
    features += [sd1, sd2, sd2 / sd1]
    for signal in others:
        features += [signal.mean(), np.median(signal), signal.std(ddof=1), signal.max(), signal.min(), np.ptp(signal)]
        features += compute_entropy_and_skew(signal)
    return np.array(features)


def iter_half_hours(directory):
    rng = np.random.default_rng(0)
    day, _ = next(Monitor(Infant.draw(1, 1, 500, True, rng), rng).iter_days())
    for file in sorted(directory.glob("*.csv")):
        intervals = pd.read_csv(file)["rr_ms"].to_numpy()
        window = np.cumsum(intervals) // 1_800_000
        for number in range(int(window[-1])):
            window_intervals, rows = intervals[window == number], day.slice(number % 40 * 1800, 1800)
            others = [values[values > 0] for values in rows.select("rr", "pi", "spo2").to_numpy().astype(float).T]
            yield window_intervals, np.cumsum(window_intervals) / 1000, others


def main(directory):
    windows, features, seconds = list(iter_half_hours(directory)), {}, {}
    for name, compute_features in (("bedwatch", compute_with_bedwatch), ("NeuroKit2", compute_with_neurokit)):
        compute_features(*windows[0])
        start = time.perf_counter()
        features[name] = np.array([compute_features(*window) for window in windows])
        seconds[name] = time.perf_counter() - start
    for name, our_values, their_values in zip(SEPSIS_COLUMNS, *(matrix.T for matrix in features.values()), strict=True):
        if name in INCOMPARABLE_FEATURES:
            continue
        if any(part in name for part in APPROXIMATE_FEATURES):
            assert stats.spearmanr(our_values, their_values).statistic > 0.98, name
        else:
            np.testing.assert_allclose(our_values, their_values, rtol=1e-9, err_msg=name)
    print(f"{len(windows)} half hours of {np.mean([len(window[0]) for window in windows]):,.0f} beats")
    for name, elapsed in seconds.items():
        print(f"{name:<11}{1000 * elapsed / len(windows):7.2f} ms each")
    print(f"{seconds['NeuroKit2'] / seconds['bedwatch']:.0f} times as fast as NeuroKit2 {nk.__version__}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory", type=Path)
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        main(parser.parse_args().directory)
