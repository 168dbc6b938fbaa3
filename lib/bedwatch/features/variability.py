"""The features of one window's values. A feature that is undefined for a short or constant window is NaN."""

import numpy as np

from bedwatch.features.entropy import compute_sample_entropy
from bedwatch.features.sepsis_table import HRV_FEATURES, SIGNAL_FEATURES

MIN_VALUES = 60
MIN_SECONDS = 300
"""The conventional minimum recording length for heart-rate variability."""
_HERTZ, _SEGMENT, _FFT_LENGTH = 4, 256, 4096
_BANDS = ((0.003, 0.04), (0.04, 0.15), (0.15, 0.40))
_HANN = np.sin(np.pi * np.arange(_SEGMENT) / _SEGMENT) ** 2


def _compute_band_weights() -> np.ndarray:
    """Return [band, bin] weights that map a segment's power at FFT length 512 to its band powers at length 4096.

    Both are transforms of the same 511 autocovariances, so this is exact, at an eighth of the cost.
    """
    frequency = np.fft.rfftfreq(_FFT_LENGTH, 1 / _HERTZ)
    covariance = np.fft.irfft(np.eye(_SEGMENT + 1))[:, :_SEGMENT]
    power = 2 * np.fft.rfft(covariance, _FFT_LENGTH).real - covariance[:, :1]
    density = 2 * power / (_HERTZ * _HANN @ _HANN)
    masks = [(frequency >= low) & (frequency < high) for low, high in _BANDS]
    return np.array([np.trapezoid(density[:, mask], frequency[mask]) for mask in masks])


_BAND_WEIGHTS = _compute_band_weights()


def compute_band_powers(intervals: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Welch's method on the intervals, interpolated at 4 Hz: Hann segments that overlap by half."""
    resampled = np.interp(np.arange(seconds[0], seconds[-1], 1 / _HERTZ), seconds, intervals)
    segments = np.lib.stride_tricks.sliding_window_view(resampled, _SEGMENT)[:: _SEGMENT // 2]
    spectra = np.fft.rfft((segments - segments.mean(1, keepdims=True)) * _HANN, 2 * _SEGMENT)
    return _BAND_WEIGHTS @ (spectra.real**2 + spectra.imag**2).mean(0)


def has_enough_data(seconds: np.ndarray) -> bool:
    return len(seconds) >= MIN_VALUES and seconds[-1] - seconds[0] >= MIN_SECONDS


def compute_hrv_features(intervals: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Return HRV_FEATURES, from `intervals` in milliseconds and the time of each in `seconds`."""
    if not has_enough_data(seconds):
        return np.full(len(HRV_FEATURES), np.nan)
    by_name, diffs = _describe_distribution(intervals), np.diff(intervals)
    sizes, diff_variance = np.abs(diffs), diffs.var(ddof=1)
    rmssd, (nn50, nn20) = np.sqrt(diffs @ diffs / len(diffs)), (int(np.count_nonzero(sizes > ms)) for ms in (50, 20))
    vlf, lf, hf = compute_band_powers(intervals, seconds) * (by_name["range"] > 0)
    sd1, sd2 = np.sqrt(diff_variance / 2), np.sqrt(max(2 * by_name["sd"] ** 2 - diff_variance / 2, 0))
    with np.errstate(divide="ignore", invalid="ignore"):
        by_name |= {
            "sdnn": by_name["sd"],
            "sdsd": np.sqrt(diff_variance * (len(diffs) - 1) / len(diffs)),
            "rmssd": rmssd,
            "nn50": nn50,
            "pnn50": 100 * nn50 / len(diffs),
            "nn20": nn20,
            "pnn20": 100 * nn20 / len(diffs),
            "cvsd": rmssd / by_name["mean"],
            "cvnn": by_name["sd"] / by_name["mean"],
            "total_power": vlf + lf + hf,
            "vlf": vlf,
            "lf": lf,
            "hf": hf,
            "lf_hf": lf / hf,
            "lf_norm": 100 * lf / (lf + hf),
            "hf_norm": 100 * hf / (lf + hf),
            "csi": sd2 / sd1,
            "cvi": np.log10(16 * sd1 * sd2),
            # One bin starts at 300 ms, as in the paper.
            "triangular_index": len(intervals) / np.bincount(((intervals + 4) / 8).astype(np.intp)).max(),
            "sd1": sd1,
            "sd2": sd2,
            "sd2_sd1": sd2 / sd1,
        }
    features = np.array([by_name[name] for name in HRV_FEATURES])
    return np.where(np.isfinite(features), features, np.nan)


def compute_signal_features(values: np.ndarray) -> np.ndarray:
    if len(values) < MIN_VALUES:
        return np.full(len(SIGNAL_FEATURES), np.nan)
    by_name = _describe_distribution(values)
    return np.array([by_name[name] for name in SIGNAL_FEATURES])


def _describe_distribution(values: np.ndarray) -> dict[str, float]:
    order, count = np.argsort(values), len(values)
    low, below_middle, above_middle, high = values[order[[0, (count - 1) // 2, count // 2, -1]]]
    order_statistics = {"min": low, "max": high, "range": high - low, "median": (below_middle + above_middle) / 2}
    if low == high:
        return order_statistics | {"mean": low, "sd": 0.0, "entropy": np.nan, "skewness": np.nan}
    distances = values - (mean := values.sum() / count)
    variance = distances @ distances / count
    sd = np.sqrt(variance * count / (count - 1))
    skewness = (distances * distances) @ distances / count / variance**1.5
    entropy = compute_sample_entropy(values, 0.2 * sd, order)
    return order_statistics | {"mean": mean, "sd": sd, "entropy": entropy, "skewness": skewness}
