"""Computes `segments` and `rolling_features` from blocks of `signals`, over trailing time-based windows."""

from collections.abc import Callable, Iterator, Sequence

import numba
import numpy as np
import pyarrow as pa

from bedwatch.features import stream_tables as tables
from bedwatch.features.clock import ReferenceTime
from bedwatch.features.stream_tables import STEP_SECONDS, VALID_RANGES
from bedwatch.storage import blocks
from bedwatch.storage.blocks import BLOCK_SECONDS, OVERLAP_SECONDS, STORED_SECONDS

MONITORED_WITHIN_SECONDS = 900
"""A step is scored only if a valid sample is this recent, so an unplugged monitor gives no scores."""
_BLOCKS_PER_BATCH = 32

Ranges = dict[str, tuple[float, float]]
"""The signals to use, each valid in (low, high]. The others are missing."""
BlockKernel = Callable[[np.ndarray, np.ndarray], Sequence[np.ndarray]]
"""Maps a block's samples [signal, second], and the index of each step's last sample, to its packed columns."""


def compute_segments(
    signals: pa.RecordBatch, reference_time: ReferenceTime, ranges: Ranges
) -> Iterator[pa.RecordBatch]:
    def compute_block(samples: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
        return [_smooth_steps(samples, ends).astype(np.float16)]

    return _map_blocks(signals, reference_time, ranges, tables.SEGMENT_SCHEMA, compute_block)


def compute_rolling_features(
    signals: pa.RecordBatch, reference_time: ReferenceTime, ranges: Ranges
) -> Iterator[pa.RecordBatch]:
    windows = np.array(tables.ROLLING_MINUTES) * 60

    def compute_block(samples: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
        statistics = _compute_rolling(samples, tables.get_rolling_seconds(ends), windows)
        return list(statistics.reshape(len(tables.ROLLING_COLUMNS), -1))

    return _map_blocks(signals, reference_time, ranges, tables.ROLLING_SCHEMA, compute_block)


def _map_blocks(
    signals: pa.RecordBatch, reference_time: ReferenceTime, ranges: Ranges, schema: pa.Schema, kernel: BlockKernel
) -> Iterator[pa.RecordBatch]:
    lengths = reference_time.get_end_seconds(signals)
    starts = signals["block"].to_numpy().astype(np.int64) * BLOCK_SECONDS
    step_ends = np.arange(STEP_SECONDS, BLOCK_SECONDS + 1, STEP_SECONDS)
    samples = np.empty((len(VALID_RANGES), STORED_SECONDS), np.float32)
    limits = np.array([ranges.get(name, (np.inf, np.inf)) for name in VALID_RANGES])
    for first in range(0, len(signals), _BLOCKS_PER_BATCH):
        rows, steps, outputs = [], [], []
        for row in range(first, min(first + _BLOCKS_PER_BATCH, len(signals))):
            for signal, name in zip(samples, VALID_RANGES, strict=True):
                values = blocks.unpack_array(signals[name][row])
                signal[:] = np.nan if values is None else values
            valid_counts = _mask_invalid(samples, limits)
            ends = OVERLAP_SECONDS + step_ends - 1
            is_monitored = valid_counts[ends] > valid_counts[ends - MONITORED_WITHIN_SECONDS]
            scored = is_monitored & (starts[row] + step_ends <= lengths[row])
            if scored.any():
                rows.append(row)
                steps.append(starts[row] + step_ends[scored])
                outputs.append(kernel(samples, ends[scored]))
        if rows:
            stay = [signals[field.name].take(rows) for field in (*blocks.STAY_COLUMNS, blocks.BLOCK)]
            packed = map(blocks.pack_arrays, zip(*outputs, strict=True))
            yield pa.record_batch([*stay, pa.array(steps, pa.list_(pa.int32())), *packed], schema=schema)


@numba.njit(cache=True, nogil=True)
def _mask_invalid(samples: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Set `samples` outside `ranges` to NaN, and return the cumulative count of valid samples at each second."""
    valid_counts = np.zeros(samples.shape[1], np.int32)
    for signal in range(len(samples)):
        for second in range(samples.shape[1]):
            is_valid = (samples[signal, second] > ranges[signal, 0]) & (samples[signal, second] <= ranges[signal, 1])
            samples[signal, second] = samples[signal, second] if is_valid else np.nan
            valid_counts[second] += is_valid
    return np.cumsum(valid_counts)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _smooth_steps(samples: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return [step, signal, second]: the trailing mean of the valid `samples` over STEP_SECONDS."""
    result = np.empty((len(ends), len(samples), STEP_SECONDS), np.float32)
    count, total = np.empty(samples.shape[1]), np.empty(samples.shape[1])
    for signal in range(len(samples)):
        n, running = 0.0, 0.0
        for second, value in enumerate(samples[signal]):
            if not np.isnan(value):
                n, running = n + 1, running + value
            count[second], total[second] = n, running
        for step, end in enumerate(ends):
            for offset in range(STEP_SECONDS):
                now = end - STEP_SECONDS + 1 + offset
                before = now - STEP_SECONDS
                result[step, signal, offset] = (total[now] - total[before]) / (count[now] - count[before])
    return result


@numba.njit(cache=True, nogil=True)
def _compute_rolling(samples: np.ndarray, indices: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Return [signal, window, (mean, SD, |latest - mean| / SD), index], for `windows` in seconds ending at `indices`.

    The running sums restart in each block and are centred on its first value, so their rounding error does not grow
    with the length of the stay.
    """
    result = np.full((len(samples), len(windows), 3, len(indices)), np.nan, np.float32)
    size = samples.shape[1]
    count, repeats = np.empty(size, np.int32), np.empty(size, np.int32)
    total, squares, latest = np.empty(size), np.empty(size), np.empty(size)
    for signal in range(len(samples)):
        n, run, centre, last, sum_1, sum_2 = 0, 0, 0.0, 0.0, 0.0, 0.0
        for second, value in enumerate(samples[signal]):
            if not np.isnan(value):
                if n == 0:
                    centre = value
                distance = np.float64(value) - centre
                n, run, last = n + 1, run * (distance == last) + 1, distance
                sum_1, sum_2 = sum_1 + distance, sum_2 + distance * distance
            count[second], repeats[second], latest[second] = n, run, last
            total[second], squares[second] = sum_1, sum_2
        for window, seconds in enumerate(windows):
            output = result[signal, window]
            for column, now in enumerate(indices):
                n_valid = count[now] - count[now - seconds]
                if n_valid == 0:
                    continue
                mean = (total[now] - total[now - seconds]) / n_valid
                output[0, column] = centre + mean
                if n_valid == 1:
                    continue
                variance = (squares[now] - squares[now - seconds] - n_valid * mean * mean) / (n_valid - 1)
                if repeats[now] >= n_valid or variance <= 0:  # a constant window has an SD of exactly 0
                    output[1, column] = output[2, column] = 0
                else:
                    output[1, column] = np.sqrt(variance)
                    output[2, column] = abs(latest[now] - mean) / np.sqrt(variance)
    return result
