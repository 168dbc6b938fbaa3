"""The 52 features against closed-form values, synthetic signals, SciPy and brute force."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, strategies as st
from scipy import signal, stats

from bedwatch.features.entropy import compute_sample_entropy
from bedwatch.features.sepsis_table import HRV_FEATURES, SEPSIS_COLUMNS, SIGNAL_FEATURES
from bedwatch.features.variability import compute_hrv_features, compute_signal_features
from recordings import Streams, write_infants


def compute_hrv(intervals, seconds=None):
    intervals = np.asarray(intervals, float)
    seconds = np.cumsum(intervals) / 1000 if seconds is None else seconds
    return dict(zip(HRV_FEATURES, compute_hrv_features(intervals, seconds), strict=True))


def compute_reference_entropy(values, tolerance):
    def count_matches(length):
        templates = np.array([values[start : start + length] for start in range(len(values) - 2)])
        return (np.abs(templates[:, None] - templates).max(2) <= tolerance).sum() - len(templates)

    return -math.log(count_matches(3) / count_matches(2)) if count_matches(3) else math.nan


@given(st.integers(0, 10**6), st.integers(3, 400), st.sampled_from([0, 1, 6]), st.sampled_from([0, 0.3, 1, 2, 50]))
def test_sample_entropy_equals_brute_force(seed, count, decimals, tolerance):
    values = np.random.default_rng(seed).normal(0, 2, count).round(decimals)
    assert compute_sample_entropy(values, tolerance) == pytest.approx(
        compute_reference_entropy(values, tolerance), nan_ok=True
    )


def test_entropy_of_white_noise_and_of_a_periodic_signal():
    # Two independent normal values lie within 0.2 SD of each other with probability erf(0.1).
    assert compute_hrv(np.random.default_rng(0).normal(400, 10, 9000))["entropy"] == pytest.approx(
        -math.log(math.erf(0.1)), 0.01
    )
    assert compute_hrv([380, 400, 420, 390] * 500)["entropy"] == 0


def test_time_domain_features_match_closed_form_values():
    """The successive differences are +20, +30, -60, +10, repeated 250 times: their mean square is 1250."""
    variance = (250 * (15**2 + 5**2 + 35**2 + 25**2) + 15**2 - 15**2 / 1001) / 1000
    sd1 = math.sqrt(1250 * 1000 / 999 / 2)
    sd2 = math.sqrt(2 * variance - sd1**2)
    mean = (1180 * 250 + 280) / 1001
    actual = compute_hrv([280, 300, 330, 270] * 250 + [280], np.arange(1001))
    expected = {
        "mean": mean,
        "sdnn": math.sqrt(variance),
        "sdsd": math.sqrt(1250),
        "rmssd": math.sqrt(1250),
        "max": 330,
        "min": 270,  # a heart rate of 222
        "range": 60,
        "nn50": 250,
        "pnn50": 25,
        "nn20": 500,
        "pnn20": 50,
        "cvsd": math.sqrt(1250) / mean,
        "cvnn": math.sqrt(variance) / mean,
        "sd1": sd1,
        "sd2": sd2,
        "csi": sd2 / sd1,
        "sd2_sd1": sd2 / sd1,
        "cvi": math.log10(16 * sd1 * sd2),
        "triangular_index": 1001 / 251,
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_band_power_of_a_sine_wave_is_half_its_squared_amplitude():
    seconds = np.arange(7200) / 4
    actual = compute_hrv(
        400 + 20 * np.sin(2 * np.pi * 0.095 * seconds) + 10 * np.sin(2 * np.pi * 0.27 * seconds), seconds
    )
    expected = {"lf": 200, "hf": 50, "total_power": 250, "lf_hf": 4, "lf_norm": 80, "hf_norm": 20}
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=0.002)
    assert actual["vlf"] < 0.3


def test_spectrum_and_distribution_features_match_scipy():
    rng = np.random.default_rng(1)
    intervals = 400 + signal.lfilter([1], [1, -0.95], rng.gamma(2, 2, 4000))
    seconds = np.cumsum(intervals) / 1000
    resampled = np.interp(np.arange(seconds[0], seconds[-1], 0.25), seconds, intervals)
    frequency, density = signal.welch(resampled, 4, "hann", 256, nfft=4096)
    for name, (low, high) in {"vlf": (0.003, 0.04), "lf": (0.04, 0.15), "hf": (0.15, 0.4)}.items():
        band = (frequency >= low) & (frequency < high)
        assert compute_hrv(intervals)[name] == pytest.approx(np.trapezoid(density[band], frequency[band]), rel=1e-9)
    assert compute_hrv(intervals)["skewness"] == pytest.approx(stats.skew(intervals))

    values = pd.Series(intervals[:300])
    entropy = compute_reference_entropy(values.to_numpy(), 0.2 * values.std())
    expected = [*values.agg(["mean", "median", "std", "max", "min"]), np.ptp(values), entropy, stats.skew(values)]
    assert compute_signal_features(values.to_numpy()) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_flat_short_and_empty_windows_give_missing_values():
    flat = compute_hrv([400.1] * 4000)
    missing = {name for name, value in flat.items() if np.isnan(value)}
    assert missing == {"lf_hf", "lf_norm", "hf_norm", "csi", "cvi", "entropy", "skewness", "sd2_sd1"}
    assert (flat["mean"], flat["sdnn"], flat["total_power"]) == (400.1, 0, 0)
    flat_signal = dict(zip(SIGNAL_FEATURES, compute_signal_features(np.full(900, 100.0)), strict=True))
    assert [name for name, value in flat_signal.items() if np.isnan(value)] == ["entropy", "skewness"]
    for count in (0, 1, 2, 59):
        assert np.isnan(
            [*compute_hrv(6000 - np.arange(count)).values(), *compute_signal_features(np.arange(count) + 1.0)]
        ).all()


def test_real_preterm_intervals_give_finite_features(real_data, tmp_path):
    monitors = write_infants(tmp_path, (60, 60, 60))
    for stay, file in enumerate(sorted((real_data("monitors") / "preterm-rr").glob("*.csv")), 1):
        beats = pl.read_csv(file)
        beats.with_columns(seconds=pl.col("rr_ms").cum_sum() / 1000).write_parquet(monitors / f"{stay}.parquet")
    rows = pl.DataFrame(Streams(tmp_path).compute_features("sepsis_features"))
    assert rows["stay_id"].n_unique() == 3
    assert len(rows) > 200
    assert set(rows["hrv_source"]) == {"beats"}
    assert np.isfinite(rows.select(list(SEPSIS_COLUMNS)[:28]).to_numpy()).all()


def test_windows_prefer_beats_to_heart_rate_and_drop_zeros_and_gaps(tmp_path):
    monitors, second = write_infants(tmp_path, (7.4,)), np.arange(1, 26_640)
    rate = 150 + 20 * np.sin(2 * np.pi * 0.1 * second)
    numerics = pl.DataFrame({"seconds": second, "hr": rate, "spo2": np.where(second % 2, 0, 90 + second % 4)})
    numerics.filter(~pl.col("seconds").is_between(3601, 6400)).write_parquet(monitors / "1.parquet")
    beats = np.arange(21_600_250, 23_400_001, 250)  # 240 a minute, in the second block's first window
    pl.DataFrame({"seconds": beats / 1000, "rr_ms": 250}).write_parquet(monitors / "1.beats.parquet")

    rows = pl.DataFrame(Streams(tmp_path).compute_features("sepsis_features"))
    assert len(SEPSIS_COLUMNS) == 52
    assert rows["hours"].to_list() == [0.5, 1, *np.arange(2, 7.1, 0.5)]  # the next window is incomplete
    assert rows.filter(hrv_source="beats").select("hours", "hrv_mean", "hrv_sdnn").rows() == [(6.5, 250, 0)]
    from_rate = rows.filter(hrv_source="heart_rate")
    assert from_rate["hrv_mean"].to_numpy() == pytest.approx((60_000 / rate[:10]).mean())
    assert from_rate["hrv_lf_norm"].min() > 98  # 0.1 Hz in sample time, not in cumulative intervals
    assert set(rows.select("spo2_mean", "spo2_min", "perfusion_index_mean").rows()) == {(91, 90, None)}
