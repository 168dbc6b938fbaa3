"""The forest's inputs: rolling features and statics, every 10 seconds."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from bedwatch.features.stream_tables import ROLLING_COLUMNS, ROLLING_SECONDS, STEP_SECONDS, flatten_steps
from bedwatch.models.common import infants

ROWS_PER_STEP = STEP_SECONDS // ROLLING_SECONDS


def list_features(statics: Collection[str]) -> list[str]:
    return [*ROLLING_COLUMNS, *infants.list_static_columns(statics)]


def build_feature_matrix(features: pa.Table, statics: Collection[str]) -> np.ndarray:
    """Return [10-second row, feature], with NaN for gaps."""
    row, _ = flatten_steps(features)
    matrix = np.empty((len(list_features(statics)), len(row) * ROWS_PER_STEP), np.float32)
    for column, name in zip(matrix, ROLLING_COLUMNS, strict=False):
        column[:] = np.frombuffer(b"".join(features[name].to_pylist()), np.float32)
    matrix[len(ROLLING_COLUMNS) :] = np.repeat(infants.read_statics(features, statics)[row], ROWS_PER_STEP, axis=0).T
    return matrix.T


def fill_missing(matrix: np.ndarray, means: np.ndarray) -> np.ndarray:
    np.copyto(matrix, means, where=np.isnan(matrix), casting="same_kind")
    return matrix
