"""The CPU's packed layout against the padded one, which runs PyTorch's LSTM; and the optimizer and dropout."""

import numpy as np
import pytest
import torch

from bedwatch.models.common.cuda_graphs import draw_dropout_mask
from bedwatch.models.deeppbs.adadelta import FlatAdadelta
from bedwatch.models.deeppbs.layouts import PackedLayout
from bedwatch.models.deeppbs.losses import NO_LABEL
from bedwatch.models.deeppbs.networks import Batch, DeepPbsNetwork, StepNetwork
from bedwatch.models.deeppbs.settings import DeepPbsSettings, StepDnnSettings
from bedwatch.models.deeppbs.steps import Steps
from bedwatch.models.deeppbs.windows import Windows, build_block_windows, build_step_windows

STEP_COUNT = 300
START = np.array([0, 5, 5, 40, 299, 100, 110, 7, 200, 20, 150])
END = START + np.array([9, 30, 2, 30, 1, 140, 17, 3, 25, 11, 8])
WINDOWS = Windows(START, END, START, START / 12)
"""They overlap, and number more than one group of the LSTM kernel."""


@pytest.fixture
def steps():
    torch.manual_seed(0)
    return Steps(torch.randn(STEP_COUNT, 1500).half(), torch.randn(STEP_COUNT, 8).numpy())


def build_padded_batch(steps, windows):
    sequences = [steps.values[start:end].float() for start, end in zip(windows.start, windows.end, strict=True)]
    values = torch.nn.functional.pad(torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True), (0, 0, 0, 1))
    statics = np.column_stack([steps.statics[windows.start], np.log1p(windows.hours_before) / 3])
    return Batch(values, torch.tensor(statics).float(), torch.tensor(windows.end - windows.start))


@pytest.mark.parametrize(("hidden", "causal"), [(64, True), (13, False)])
def test_packed_loss_and_gradients_equal_padded(steps, hidden, causal):
    network = DeepPbsNetwork(DeepPbsSettings(hidden=hidden, dropout=0, cnn_layers=2), causal)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    packed, step = steps.build_batch(WINDOWS, "cpu")
    labels = torch.tensor(np.where(step < 0, NO_LABEL, step % 50 > 30))
    results = []
    for batch in (packed, build_padded_batch(steps, WINDOWS)):
        loss = network.compute_loss(batch, labels, 3)
        results.append([loss, *torch.autograd.grad(loss, weights)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("scale", [1, 1e4])
def test_packed_lstm_equals_pytorchs_even_when_saturated(scale):
    torch.manual_seed(0)
    lstm, inputs = torch.nn.LSTM(2, 2), scale * torch.randn(1000, 2)
    layout = PackedLayout(np.append(np.arange(999), -1)[None], np.array([999]))
    torch.testing.assert_close(layout.run_lstm(lstm, inputs), lstm(inputs)[0], rtol=0, atol=2e-6 * scale**0.5)


def test_batch_holds_each_shared_step_once_and_one_dummy_step(steps):
    batch, _ = steps.build_batch(WINDOWS[:3], "cpu", buffer=torch.ones(100, 1500))
    torch.testing.assert_close(batch.steps, torch.cat([torch.zeros(1, 1500), steps.values[:35].float()]))


def test_log_odds_equal_those_of_each_window_alone(steps):
    """The first three windows of the first stay are merged, and so are the two of the second."""
    stay, second = np.repeat([0, 1], [220, 80]), np.concatenate([np.arange(1, 221), np.arange(1, 81)]) * 300
    windows, network = build_block_windows(stay, second, 2, 0), DeepPbsNetwork(DeepPbsSettings(hidden=8), True).eval()
    merged = windows.merge_prefixes()
    assert np.array([merged.start, merged.scored_start, merged.end]).T.tolist() == [
        [0, 0, 216],
        [72, 216, 220],
        [220, 220, 300],
    ]
    assert len(windows[np.array([0, 2])].merge_prefixes()) == 2
    assert len(windows[:0].merge_prefixes()) == 0
    expected = [
        network(build_padded_batch(steps, windows[index : index + 1]))[0, context_length:-1].diff()[:, 0].detach()
        for index, context_length in enumerate(windows.scored_start - windows.start)
    ]
    assert steps.predict_log_odds([network], windows, "cpu") == pytest.approx(np.concatenate(expected), abs=1e-5)


def test_step_network_reads_the_first_step_of_each_window(steps):
    windows = build_step_windows(np.arange(1, STEP_COUNT + 1) * 300)[np.array([7, 2, 299, 0])]
    network = StepNetwork(StepDnnSettings()).eval()
    torch.testing.assert_close(
        network(steps.build_batch(windows, "cpu")[0]), network(build_padded_batch(steps, windows))
    )


def test_flat_adadelta_equals_pytorchs():
    torch.manual_seed(0)
    actual = [torch.randn(shape, requires_grad=True) for shape in ((3, 4), (5,))]
    expected = [weight.detach().clone().requires_grad_() for weight in actual]
    optimizers = FlatAdadelta(actual, 0.5, 0.1), torch.optim.Adadelta(expected, 0.5, weight_decay=0.1)
    for _ in range(20):
        for weight, reference_weight in zip(actual, expected, strict=True):
            weight.grad = reference_weight.grad = torch.randn(weight.shape)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("probability", [0, 0.1, 0.7])
def test_dropout_mask_has_independent_elements_and_a_mean_of_one(probability):
    mask = draw_dropout_mask((50_001, 5), probability, torch.Generator().manual_seed(0))
    is_dropped = (mask == 0).double()
    expected = np.where(np.eye(5), probability, probability**2)
    assert (is_dropped.T @ is_dropped / len(mask)).numpy() == pytest.approx(expected, abs=0.01)
    assert mask[mask > 0].unique().tolist() == pytest.approx([1 / (1 - probability)], rel=1e-4)
