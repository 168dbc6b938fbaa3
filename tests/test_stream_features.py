import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from bedwatch.features.stream_tables import flatten_steps, get_rolling_seconds
from recordings import Streams, write_infants

COLUMNS = {"heart_rate": ("hr", 150, 250), "spo2": ("spo2", 90, 100), "cuff_mean_pressure": ("nibp_mean", 60, 90)}


def generate_stream_with_gaps(seed, seconds, sample_interval):
    rng = np.random.default_rng(seed)
    second = np.arange(1, seconds, sample_interval)
    stream = pd.DataFrame(index=pd.Index(second, name="seconds"))
    for name, typical_value, _ in COLUMNS.values():
        values = (typical_value + rng.normal(0, 12, len(second))).round(1).astype(np.float32)
        for start in rng.integers(0, len(second), 6):
            values[start : start + rng.integers(1, 2500 // sample_interval)] = rng.choice([np.nan, 0, 77.7])
        stream[name] = np.where(rng.random(len(second)) < (0.002 if name == "nibp_mean" else 0.95), values, np.nan)
    outage = rng.integers(seconds)
    return stream[(second < outage) | (second > outage + 3000)]


def ingest_stream(stream, hours):
    with tempfile.TemporaryDirectory() as directory:
        stream.to_parquet(write_infants(Path(directory), [hours]) / "1.parquet")
        return Streams(Path(directory), "nicu", "limits.rejected_share=1")


def resample_valid_values(stream, signal):
    name, _, max_value = COLUMNS[signal]
    values = stream[name].astype(float)
    values = values.where((values > 10) & (values <= max_value)).reindex(
        range(stream.index.min(), stream.index.max() + 1000)
    )
    return values.set_axis(pd.to_timedelta(values.index, unit="s"))


def decode_column(features, name, dtype=np.float32):
    return np.frombuffer(b"".join(features[name].to_pylist()), dtype)


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.integers(20_000, 50_000), st.sampled_from([1, 2, 60]))
def test_features_equal_pandas_time_based_rolling(seed, seconds, sample_interval):
    stream = generate_stream_with_gaps(seed, seconds, sample_interval)
    streams = ingest_stream(stream, seconds / 3600)
    rolling, segments = streams.compute_features("rolling_features"), streams.compute_features("segments")
    steps = flatten_steps(rolling)[1]
    timestamps = pd.to_timedelta(get_rolling_seconds(steps), unit="s")
    every_second = pd.to_timedelta((steps[:, None] + np.arange(-299, 1)).ravel(), unit="s")
    recent_counts = 0
    for channel, signal in zip((0, 2, 4), COLUMNS, strict=True):
        values = resample_valid_values(stream, signal)
        recent_counts += values.rolling("15min").count()
        for minutes in (5, 30):
            window = values.rolling(f"{minutes}min")
            mean, sd = window.mean(), window.std().mask((window.max() == window.min()) & (window.count() > 1), 0)
            z = ((values.ffill() - mean).abs() / sd).mask(sd == 0, 0)
            for name, expected in (("mean", mean), ("sd", sd), ("z", z)):
                actual = decode_column(rolling, f"{signal}_{name}_{minutes}min")
                np.testing.assert_allclose(actual, expected.reindex(timestamps), rtol=1e-5, atol=1e-5)
        actual = decode_column(segments, "segments", np.float16).reshape(-1, 5, 300)[:, channel].ravel()
        np.testing.assert_allclose(actual, values.rolling("5min").mean().reindex(every_second), rtol=6e-4)
    observed_seconds = recent_counts[recent_counts > 0].index.total_seconds().astype(int)
    assert steps.tolist() == [second for second in observed_seconds if second % 300 == 0 and second <= seconds]


def test_precision_holds_after_a_year():
    second = 380 * 86_400 + np.arange(-30_000, 1)
    values = (200 + np.random.default_rng(0).normal(0, 0.001, len(second))).astype(np.float32)
    values[:15_000] = np.linspace(20, 240, 15_000)
    features = ingest_stream(pd.DataFrame({"hr": values}, pd.Index(second, name="seconds")), 380 * 24).compute_features(
        "rolling_features"
    )
    assert decode_column(features, "heart_rate_sd_5min")[-1] == pytest.approx(
        values[-300:].astype(float).std(ddof=1), rel=1e-3
    )


@pytest.mark.parametrize("cutoff", [21_300, 21_599, 21_600, 21_601, 21_900, 43_200])
def test_features_up_to_a_cutoff_are_independent_of_later_data(cutoff):
    stream = generate_stream_with_gaps(5, 50_000, 1)
    full, truncated = ingest_stream(stream, 14), ingest_stream(stream.loc[:cutoff], None)
    for table, name, dtype in (
        ("segments", "segments", np.float16),
        ("rolling_features", "heart_rate_z_30min", np.float32),
    ):
        arrays = []
        for streams in (full, truncated):
            steps = flatten_steps(features := streams.compute_features(table))[1]
            arrays.append(decode_column(features, name, dtype).reshape(len(steps), -1)[steps <= cutoff])
        np.testing.assert_array_equal(*arrays)
