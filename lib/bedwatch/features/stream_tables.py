"""The columns of the two feature tables of monitor data. Each has a row for each block of `signals`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from bedwatch.schemas import make_field
from bedwatch.storage import blocks

SEGMENTS, ROLLING_FEATURES = "segments", "rolling_features"
STEP_SECONDS = 300
"""Monitor data are scored in steps of five minutes."""
STEPS_PER_BLOCK = blocks.BLOCK_SECONDS // STEP_SECONDS
ROLLING_SECONDS = 10
ROLLING_MINUTES = (5, 30)

# Each range is (low, high], as published by Feng et al.; an arterial mean of 10 is valid too.
VALID_RANGES = {
    "heart_rate": (0.0, 250.0),
    "respiratory_rate": (0.0, 120.0),
    "spo2": (0.0, 100.0),
    "mean_pressure": (10 - 1e-6, 90.0),
    "cuff_mean_pressure": (10.0, 90.0),
}
ROLLING_COLUMNS = [
    f"{signal}_{statistic}_{minutes}min"
    for signal in VALID_RANGES
    for minutes in ROLLING_MINUTES
    for statistic in ("mean", "sd", "z")
]

_BLOCK = [
    *blocks.STAY_COLUMNS,
    blocks.BLOCK,
    make_field("steps", pa.list_(pa.int32()), "The second at which each of the block's monitored 5-minute steps ends"),
]
SEGMENT_SCHEMA = pa.schema(
    [
        *_BLOCK,
        make_field("segments", pa.binary(), "float16 [step, signal, second]: the mean of the 5 minutes up to then"),
    ]
)
ROLLING_SCHEMA = pa.schema(
    [
        *_BLOCK,
        *(make_field(name, pa.binary(), "float32 for each 10 seconds of those steps") for name in ROLLING_COLUMNS),
    ]
)


def flatten_steps(features: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return each step's row index in `features`, and the second at which it ends."""
    return pc.list_parent_indices(features["steps"]).to_numpy(), pc.list_flatten(features["steps"]).to_numpy()


def get_rolling_seconds(steps: np.ndarray) -> np.ndarray:
    """Return the seconds of the rolling features in the steps that end at the seconds `steps`."""
    return (steps[:, None] + np.arange(ROLLING_SECONDS - STEP_SECONDS, 1, ROLLING_SECONDS)).ravel()


def estimate_time_steps(features: ds.Dataset) -> int:
    """Return an upper bound: a row of monitor features holds a block's steps, and any other row one time step."""
    return features.count_rows() * (STEPS_PER_BLOCK if "steps" in features.schema.names else 1)
