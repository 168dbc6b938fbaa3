"""Computes `sepsis_features` from blocks of `signals`. Gaps are dropped and the remaining samples concatenated."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from bedwatch.features.clock import ReferenceTime
from bedwatch.features.sepsis_table import OTHER_SIGNALS, SEPSIS_COLUMNS, SEPSIS_SCHEMA, WINDOW_SECONDS
from bedwatch.features.variability import compute_hrv_features, compute_signal_features, has_enough_data
from bedwatch.storage.blocks import BLOCK_SECONDS, OVERLAP_SECONDS, STORED_SECONDS, unpack_array

_GAP_SECONDS = 10
_MAX_BEAT_SECONDS = 1.1 * WINDOW_SECONDS
"""Beat intervals that sum to more than this are invalid for one window, as when two recordings overlap."""


def compute_sepsis_features(signals: pa.RecordBatch, reference_time: ReferenceTime) -> Iterator[pa.RecordBatch]:
    lengths = reference_time.get_end_seconds(signals)
    windows = [
        (row, second / 3600, source, features)
        for row, block in enumerate(signals["block"].to_pylist())
        for second, source, features in _iter_windows(signals, row, block * BLOCK_SECONDS, lengths[row])
        if not np.isnan(features).all()
    ]
    if windows:
        rows, hours, sources, features = zip(*windows, strict=True)
        arrays = dict(zip(SEPSIS_COLUMNS, np.array(features, np.float32).T, strict=True))
        arrays |= {"hours": hours, "hrv_source": sources}
        columns = (
            pa.array(arrays[name], data_type, from_pandas=True) if name in arrays else signals[name].take(list(rows))
            for name, data_type in zip(SEPSIS_SCHEMA.names, SEPSIS_SCHEMA.types, strict=True)
        )
        yield pa.record_batch(list(columns), schema=SEPSIS_SCHEMA)


def _iter_windows(
    signals: pa.RecordBatch, row: int, start: int, length: float
) -> Iterator[tuple[int, str | None, np.ndarray]]:
    def read_signal(name: str, dtype: type = np.float32) -> np.ndarray:
        values = unpack_array(signals[name][row], dtype)
        return np.zeros(0) if values is None else values.astype(np.float64)

    rate, *others = map(read_signal, ("heart_rate", *OTHER_SIGNALS))
    beat_ms, intervals = read_signal("beat_times", np.uint32), read_signal("beat_intervals")
    for first in range(OVERLAP_SECONDS, STORED_SECONDS, WINDOW_SECONDS):
        if (end := start + first - OVERLAP_SECONDS + WINDOW_SECONDS) > length:
            return
        window = slice(first, first + WINDOW_SECONDS)
        beats = slice(*np.searchsorted(beat_ms, [window.start * 1000, window.stop * 1000], "right"))
        source, hrv = _compute_hrv(intervals[beats], rate[window])
        other_features = (compute_signal_features(values[window][values[window] > 0]) for values in others)
        yield end, source, np.concatenate([hrv, *other_features])


def _compute_hrv(intervals: np.ndarray, rate: np.ndarray) -> tuple[str | None, np.ndarray]:
    seconds = np.cumsum(intervals) / 1000
    if has_enough_data(seconds) and seconds[-1] <= _MAX_BEAT_SECONDS:
        return "beats", compute_hrv_features(intervals, seconds)
    sampled = np.flatnonzero(rate > 0)
    gaps = np.diff(sampled, prepend=sampled[:1])
    seconds = np.cumsum(np.where(gaps > _GAP_SECONDS, 1, gaps))
    return "heart_rate" if has_enough_data(seconds) else None, compute_hrv_features(60_000 / rate[sampled], seconds)
