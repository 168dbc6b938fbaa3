"""The training of a stack of networks: its sparse inputs, validation loss and dropout masks."""

import numpy as np
import pytest
import torch

from bedwatch.models.common import descent
from bedwatch.models.common.stack import forward
from stacks import FOLD, INITIAL_WEIGHTS, MATRIX, ROWS_BY_SLOT, SCHEDULE, TARGET, create_examples, train_example_stack


def test_sparse_inputs_train_to_the_weights_of_dense_inputs():
    dense_device = "cpu:0"  # `load_inputs` treats any device other than "cpu" as it does a GPU
    assert np.array_equal(create_examples(dense_device).inputs, MATRIX)
    weights = train_example_stack("cpu")
    torch.testing.assert_close(weights, train_example_stack(dense_device), rtol=0, atol=1e-4)
    assert np.abs(weights[0] - INITIAL_WEIGHTS[0])[:, 7].mean() > 0.1


def test_a_slots_weights_do_not_depend_on_the_other_slots():
    expected = [weight[1:] for weight in train_example_stack("cpu")]
    torch.testing.assert_close(train_example_stack("cpu", {2: ROWS_BY_SLOT[2]}), expected, rtol=0, atol=1e-5)


def test_a_row_trains_every_fold_but_its_own():
    run = descent._StackRun(INITIAL_WEIGHTS, create_examples("cpu"), ROWS_BY_SLOT, SCHEDULE, 0)
    rows, weight = (tensor.numpy() for tensor in run.load_batch()[:2])
    assert TARGET[rows].tolist() == [[False] * 16 + [True] * 16] * 2
    assert rows[0].max() < 400 <= rows[1].min()
    for fold in range(3):
        assert np.array_equal(weight[:, fold], np.where(FOLD[rows] == fold, 0, 1 / 32))


def test_the_validation_loss_is_the_mean_held_out_loss_of_evenly_spaced_rows_of_each_class():
    rows_by_slot = ROWS_BY_SLOT | {3: np.flatnonzero(~TARGET)}
    log_odds = forward(INITIAL_WEIGHTS, MATRIX[None])[0][FOLD, np.arange(600)]
    losses = np.logaddexp(0, np.where(TARGET, -log_odds, log_odds))
    expected = [
        sum(
            losses[pool[((np.arange(100) + 0.5) / 100 * len(pool)).astype(int)]].mean() / 2
            for pool in (rows[TARGET[rows]], rows[~TARGET[rows]])
            if len(pool)
        )
        for rows in rows_by_slot.values()
    ]
    run = descent._StackRun(INITIAL_WEIGHTS, create_examples("cpu"), rows_by_slot, SCHEDULE, 0)
    assert run._compute_validation_loss().numpy() == pytest.approx(expected, rel=1e-5)


def test_dropout_masks_drop_each_element_independently_and_preserve_its_mean():
    buffer = descent._MaskBuffer((4, 5), 0.25, np.random.default_rng(0), torch.device("cpu"))
    masks = np.array([buffer.draw_mask().flatten().numpy() for _ in range(4000)])
    assert np.unique(masks) == pytest.approx([0, 4 / 3])
    assert masks.mean(0) == pytest.approx(1, abs=0.04)
    assert np.corrcoef(masks.T) == pytest.approx(np.eye(20), abs=0.08)
