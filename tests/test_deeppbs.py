"""Each block and loss against the paper's equations in plain NumPy, and the recipe."""

import math

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from bedwatch.models.common.training_loop import train_networks
from bedwatch.models.deeppbs import blocks, recipe, windows
from bedwatch.models.deeppbs.imputers import Imputer
from bedwatch.models.deeppbs.losses import NO_LABEL, compute_detection_loss, compute_weighted_nll
from bedwatch.models.deeppbs.networks import Batch, DeepPbsNetwork, StepNetwork
from bedwatch.models.deeppbs.settings import DeepPbsSettings, StepDnnSettings
from bedwatch.models.deeppbs.steps import Steps
from bedwatch.models.interface import Parts

HIDDEN = 4
X = np.random.default_rng(0).normal(size=(9, HIDDEN))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def to_array(tensor):
    return tensor.detach().double().numpy()


def to_batch(values):
    return torch.tensor(values[None], dtype=torch.float32)


def apply_affine(layer, x):
    return x @ to_array(layer.weight).T + to_array(layer.bias)


def run_lstm(layer, xs):
    h = c = np.zeros(layer.hidden_size)
    out = []
    for x in xs:
        i, f, g, o = np.split(
            to_array(layer.weight_ih_l0) @ x
            + to_array(layer.weight_hh_l0) @ h
            + to_array(layer.bias_ih_l0 + layer.bias_hh_l0),
            4,
        )
        c = expit(f) * c + expit(i) * np.tanh(g)
        h = expit(o) * np.tanh(c)
        out.append(h)
    return np.array(out)


def assert_equal(tensor, expected):
    np.testing.assert_allclose(to_array(tensor[0]), expected, atol=1e-5)


def test_projection_is_equations_1_and_2():
    block = blocks.Projection(HIDDEN, 3)
    assert_equal(block(to_batch(X)), np.maximum(apply_affine(block, X), 0))


def test_highway_is_equations_4_to_6():
    block = blocks.Highway(HIDDEN)
    g, t = expit(apply_affine(block.gate, X)), np.maximum(apply_affine(block.transform, X), 0)
    assert_equal(block(to_batch(X)), g * t + (1 - g) * X)


def test_embedding_is_equations_7_to_11():
    block = blocks.EmbeddingLstm(HIDDEN)
    h1 = run_lstm(block.layers[0].lstm, X) + X
    h2 = run_lstm(block.layers[1].lstm, h1) + h1
    h3 = run_lstm(block.layers[2].lstm, h2) + h2
    p = softmax(apply_affine(block.mix, np.hstack([h1, h2, h3])), axis=1)
    assert_equal(block(to_batch(X)), p[:, :1] * h1 + p[:, 1:2] * h2 + p[:, 2:] * h3)


def test_gate_is_equations_12_and_13():
    block, g = blocks.Gate(HIDDEN), np.tile([0.5, -1, 2, 0], (9, 1))
    p = expit(apply_affine(block.share, np.hstack([X, g, X * g, X - g])))
    assert_equal(block(to_batch(X), to_batch(g[0])), p * X + (1 - p) * g)


def test_detector_is_equations_14_and_15_without_the_padding():
    block = blocks.Detector(HIDDEN, 1)
    [layer] = block.layers
    padded, kernel = np.vstack([np.zeros((6, HIDDEN)), X]), to_array(layer.depthwise.weight)[:, 0].T
    local = apply_affine(layer.pointwise, np.array([(padded[step : step + 7] * kernel).sum(0) for step in range(7)]))
    logits = apply_affine(block.logit, np.maximum((local - local.mean(0)) / np.sqrt(local.var(0) + 1e-5), 0))[:, 0]
    assert_equal(block(to_batch(X), torch.arange(9)[None] < 7).softmax(1), [*softmax(logits), 0, 0])


def test_the_norm_learns_what_batch_normalisation_learns_from_the_real_steps_alone():
    ours, theirs = blocks.RealStepNorm(HIDDEN), torch.nn.BatchNorm1d(HIDDEN)
    steps, real = torch.randn(3, 9, HIDDEN) * 2 + 1, torch.arange(9) < torch.tensor([[2], [9], [5]])
    for training in (True, True, False):
        torch.testing.assert_close(ours.train(training)(steps, real)[real], theirs.train(training)(steps[real]))


def test_verifier_is_equations_16_to_19():
    block = blocks.Verifier(HIDDEN)
    before, after = apply_affine(block.before, X), apply_affine(block.after, X)
    joined = np.vstack([before[:4], after[4:]])
    predicted, verified = block(to_batch(X), torch.arange(9)[None] >= 4)
    assert_equal(predicted, joined)
    assert_equal(verified, joined - run_lstm(block.check_before, before) + run_lstm(block.check_after, after))


def test_detection_loss_is_equation_20():
    logits = torch.tensor([[0.25, 0.5, 0.125, 0.125], [0.1, 0.1, 0.8, 0]]).log()
    labels = torch.tensor([[0, 1, 1, NO_LABEL], [0, 0, NO_LABEL, NO_LABEL]])
    by_hand = (0.5**2 * math.log(2) + 1.3 * 0.2**2 * -math.log(0.8)) / 2
    assert compute_detection_loss(logits, labels, torch.tensor([3, 2])).item() == pytest.approx(by_hand, rel=1e-5)


def test_weighted_nll_is_equations_21_and_22():
    logits = torch.tensor([[[0.9, 0.1], [0.4, 0.6], [0.5, 0.5]]]).log()
    by_hand = -(math.log(0.9) + 3 * math.log(0.6)) / 4
    assert compute_weighted_nll(logits, torch.tensor([[0, 1, NO_LABEL]]), 3).item() == pytest.approx(by_hand)


def make_batch(length=20):
    steps = torch.randn(1, length + 1, 1500)
    steps[:, -1] = 0
    return Batch(steps, torch.randn(1, 9), torch.tensor([length]))


def test_the_whole_loss_is_equation_23_and_the_published_turning_point_is_the_argmax():
    network, batch = DeepPbsNetwork(DeepPbsSettings(hidden=8, beta=0.5), causal=False).eval(), make_batch()
    labels = torch.tensor([[0] * 15 + [1] * 5 + [NO_LABEL]])
    seen = {}
    network.verifier.register_forward_pre_hook(lambda _, inputs: seen.update(turned=inputs[1][0].tolist()))
    turning, predicted, verified = network.compute_outputs(batch)
    assert seen["turned"] == [step >= turning.argmax() for step in range(21)]
    parts = [
        compute_detection_loss(turning, labels, batch.lengths),
        compute_weighted_nll(predicted, labels, 7),
        compute_weighted_nll(verified, labels, 7),
    ]
    assert network.compute_loss(batch, labels, 7).item() == pytest.approx(
        np.dot([0.5, 1, 2], [part.item() for part in parts])
    )


def test_the_prospective_network_cannot_see_later_steps_or_the_windows_end():
    network, batch = DeepPbsNetwork(DeepPbsSettings(hidden=8), causal=True).eval(), make_batch()
    # Puts the turning point within the window.
    network.no_turning_point.data = network.compute_outputs(batch)[0][0, :10].max().detach()
    for length in range(1, 20):
        steps = torch.cat([batch.steps[:, :length], batch.steps[:, -1:]], dim=1)
        assert_equal(
            network(Batch(steps, batch.statics, torch.tensor([length])))[:, :length],
            to_array(network(batch)[0, :length]),
        )


@pytest.mark.parametrize("causal", [False, True])
def test_an_update_reads_no_value_on_the_host_as_a_cuda_graph_requires(causal):
    with torch.device("meta"):  # its tensors have shapes, and no values to read
        network = DeepPbsNetwork(DeepPbsSettings(hidden=8), causal)
        loss = network.compute_loss(make_batch(), torch.zeros(1, 21, dtype=torch.long), 7)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    assert [gradient.shape for gradient in torch.autograd.grad(loss, weights)] == [weight.shape for weight in weights]


def test_interleaved_runs_equal_sequential_runs():
    label = np.arange(40) % 2 == 0
    steps = Steps((torch.randn(40, 1500) + torch.tensor(label)[:, None]).half(), np.zeros((40, 8), np.float32))
    all_windows, settings = windows.build_step_windows(np.arange(1, 41) * 300), StepDnnSettings(epochs=2, batch_size=7)

    def create_runs():
        tasks = (
            recipe.Task(all_windows[0:30:2], all_windows[1:30:2], count, 15, 1.0, all_windows[30:], (0, count))
            for count in (5, 15)
        )
        return [
            recipe.RecipeRun(lambda: StepNetwork(StepDnnSettings(dropout=0.3)), task, steps, label, settings)
            for task in tasks
        ]

    train_networks(together := create_runs())
    for one, alone in zip(together, create_runs(), strict=True):
        train_networks([alone])
        torch.testing.assert_close(one.best.state_dict(), alone.best.state_dict(), rtol=0, atol=0)


def test_the_step_network_has_the_papers_layers():
    assert [tuple(w.shape) for w in StepNetwork(StepDnnSettings()).parameters() if w.ndim == 2] == [
        (512, 1509),
        (128, 512),
        (32, 128),
        (2, 32),
    ]


def test_windows_matches_manual_calculation():
    stay, second = np.array([0, 0, 0, 0, 1]), np.array([300, 21_600, 21_900, 3600 * 85, 600])
    scoring = windows.build_block_windows(stay, second, 1, 0)
    assert np.array([scoring.start, scoring.scored_start, scoring.end]).T.tolist() == [
        [0, 0, 2],
        [0, 2, 3],
        [3, 3, 4],
        [4, 4, 5],
    ]
    assert scoring.list_scored_steps().tolist() == [0, 1, 2, 3, 4]
    published = windows.build_published_windows(stay, second)
    assert (published.start.tolist(), published.end.tolist()) == ([1, 4], [4, 5])
    assert published.hours_before.tolist() == pytest.approx([6 - 1 / 12, 1 / 12])


def test_the_average_warms_up_and_selection_is_accuracy_times_recall():
    assert [recipe.get_average_decay(updates) for updates in (1, 90, 10**5)] == pytest.approx([2 / 11, 0.91, 0.999])
    assert (
        recipe.compute_accuracy_times_recall(np.array([1, 0, 1, 0, 0], bool), np.array([1, 1, 0, 0, 0], bool))
        == 0.6 * 0.5
    )


class Interrupted(Exception):
    pass


def test_training_learns_and_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    stay, second = np.repeat(np.arange(12), 10), np.tile(np.arange(1, 11) * 300, 12)
    label = (stay % 2 == 0) & (second > 1800)
    steps = Steps((torch.randn(120, 1500) + torch.tensor(label)[:, None]).half(), np.zeros((120, 8), np.float32))
    all_windows = windows.build_published_windows(stay, second)
    task = recipe.Task(all_windows[0:8:2], all_windows[1:8:2], 4, 2, 1.0, all_windows[8:], (0, 0))
    settings = DeepPbsSettings(hidden=8, epochs=120)

    def train_network(checkpoint=None, on_progress=lambda fraction: None):
        run = recipe.RecipeRun(lambda: DeepPbsNetwork(settings, True), task, steps, label, settings, "cpu", checkpoint)
        train_networks([run], on_progress)
        return run.best, run.best_score

    def raise_interrupt(fraction):
        raise Interrupted

    unbroken, score = train_network()
    with pytest.raises(Interrupted):
        train_network(tmp_path / "fold", raise_interrupt)
    fractions = []
    resumed, _ = train_network(tmp_path / "fold", fractions.append)
    assert (score, fractions) == (1, [100 / 120, 1])
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_the_class_weight_is_that_of_an_epoch_however_many_quiet_windows_there_are():
    """Windows have 72 steps, and the one case has 18 alerts. An epoch draws it and 3 controls: 270 quiet steps."""
    for block_count in (5, 500):
        second = np.arange(1, 72 * block_count + 1) * 300
        all_windows, label = windows.build_block_windows(np.zeros(len(second), int), second, 0, 0), second > second[-19]
        assert recipe.get_alert_weight(label, [(all_windows[-1:], 1), (all_windows[:-1], 3)], 0.5) == pytest.approx(
            0.5 * 270 / 18
        )


@pytest.mark.parametrize(
    ("name", "expected", "tolerance"),
    [
        ("mean", 36, 0.2),
        ("median", 35, 0.2),
        ("mode", 30, 0.01),
        ("tree", 45, 0.5),
        ("bayesian_ridge", 45, 0.1),
        ("multiple", 45, 1),
    ],
)
def test_imputers_fill_a_gap_with_what_training_showed(name, expected, tolerance):
    rng = np.random.default_rng(1)
    rate = rng.choice([120.0, 140, 160, 180], 4000, p=[0.4, 0.2, 0.2, 0.2])
    samples = np.column_stack(
        [rate, rng.normal(50, 5, (4000, 2)), rate / 4 + rng.normal(0, 0.2, 4000), np.full(4000, np.nan)]
    )
    parts = Parts()
    Imputer.fit(name, samples, np.zeros((4000, 2)), 0).add_to_parts(parts)
    imputer = Imputer.from_parts(parts)

    segments = np.tile(np.array([180, 50, 50, np.nan, 44])[:, None], (1, 1, 300))
    draws = [
        imputer.fill_gaps(segments, np.zeros((1, 2)), np.array([300]), draw)[0, :, 0] for draw in range(imputer.draws)
    ]
    assert len({draw[3] for draw in draws}) == (5 if name == "multiple" else 1)
    filled = np.mean(draws, axis=0)
    assert filled[[0, 3]] / imputer.scale[[0, 3]] + imputer.centre[[0, 3]] == pytest.approx(
        [180, expected], abs=tolerance
    )
    assert filled[4] == 0  # a signal that training never saw
