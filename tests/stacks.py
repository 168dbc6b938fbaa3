"""A small training problem for a stack of networks, with 3 dense and 5 sparse inputs."""

import numpy as np
from scipy.sparse import csr_array

from bedwatch.models.common.descent import Schedule, train_stack
from bedwatch.models.common.examples import Examples, load_inputs
from bedwatch.models.common.stack import initialize_weights
from bedwatch.models.interface import ignore_progress

_rng = np.random.default_rng(0)
MATRIX = (_rng.normal(size=(600, 8)) * (_rng.random((600, 8)) < [1] * 3 + [0.3] * 5)).astype(np.float32)
TARGET, FOLD = _rng.logistic(2 * MATRIX[:, 0] + 4 * MATRIX[:, 7] - 2) > 0, _rng.integers(0, 3, 600)
ROWS_BY_SLOT = {1: np.arange(400), 2: np.arange(400, 600)}
INITIAL_WEIGHTS = initialize_weights(8, [6, 4], 3, _rng)
SCHEDULE = Schedule(40, 0.02, 0.001, batch_size=32, dropout=0.1, input_dropout=0.25, validation_rows=100)


def create_examples(device):
    inputs, sparse_inputs = load_inputs(MATRIX[:, :3].copy(), csr_array(MATRIX[:, 3:]), device)
    return Examples(inputs, TARGET, FOLD, sparse_inputs)


def train_example_stack(device, rows_by_slot=ROWS_BY_SLOT):
    return train_stack(INITIAL_WEIGHTS, create_examples(device), rows_by_slot, SCHEDULE, 0, ignore_progress)
