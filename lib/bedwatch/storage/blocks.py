"""The storage layout of monitor signals and their features: one row per six-hour block of a stay.

Arrays are stored as little-endian bytes: the JVM copies a binary value at once, but an array element by element.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from bedwatch import schemas
from bedwatch.schemas import make_field

BLOCK_SECONDS = 6 * 3600
"""Block b holds the seconds after b * BLOCK_SECONDS, up to and including the next multiple."""
OVERLAP_SECONDS = 1800
"""Each block also stores this many preceding seconds: the longest lookback window of any feature."""
STORED_SECONDS = OVERLAP_SECONDS + BLOCK_SECONDS

SIGNALS = ("heart_rate", "respiratory_rate", "spo2", "mean_pressure", "cuff_mean_pressure", "perfusion_index")
BEATS = "beat_interval"
ADMISSION_VARIABLES = ("temperature", "base_excess")
ADMISSION_SECONDS = 12 * 3600

STAY_COLUMNS = [
    schemas.HOSPITAL,
    schemas.PATIENT,
    schemas.STAY,
    schemas.STARTED,
    schemas.LENGTH,
    *schemas.STATICS,
    *(
        make_field(f"admission_{variable}{suffix}", pa.float64(), comment)
        for variable in ADMISSION_VARIABLES
        for suffix, comment in (
            ("", "The first result from the first 12 hours"),
            ("_hours", "When it became available"),
        )
    ),
]
BLOCK = make_field("block", pa.int32(), "The six hours of the stay, from 0")
_SIGNAL_COMMENT = "float32 for each second, from 30 minutes before the block"
SIGNAL_BLOCKS = pa.schema(
    [
        *STAY_COLUMNS,
        BLOCK,
        *(make_field(name, pa.binary(), _SIGNAL_COMMENT) for name in SIGNALS),
        make_field("beat_times", pa.binary(), "uint32 milliseconds since 30 minutes before the block"),
        make_field("beat_intervals", pa.binary(), "float32 milliseconds since the beat before"),
    ]
)


def pack_arrays(arrays: Sequence[np.ndarray | None]) -> pa.Array:
    return pa.array([None if array is None else array.tobytes() for array in arrays], pa.binary())


def unpack_array(blob: pa.BinaryScalar, dtype: type = np.float32) -> np.ndarray | None:
    return np.frombuffer(blob.as_buffer(), dtype) if blob.is_valid else None
