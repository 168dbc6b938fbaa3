"""Adam and the logistic regression, against their libraries' implementations."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from bedwatch.models.common.adam import FusedAdam
from bedwatch.models.logistic import compute_log_loss, fit_penalised_logistic


@pytest.mark.parametrize("reference_class", [torch.optim.Adam, torch.optim.AdamW])
def test_fused_adam_equals_pytorchs_optimizer(reference_class):
    generator = torch.Generator().manual_seed(0)
    initial = [torch.randn(shape, generator=generator) for shape in ((3, 4), (5,))]
    actual, expected = ([weight.clone().requires_grad_() for weight in initial] for _ in range(2))
    optimizers = (
        FusedAdam(actual, 0.01, 0.1, is_decoupled=reference_class is torch.optim.AdamW),
        reference_class(expected, 0.01, weight_decay=0.1),
    )
    for _ in range(20):
        for weight, reference_weight in zip(actual, expected, strict=True):
            weight.grad = reference_weight.grad = torch.randn(weight.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual, expected)


def test_a_logistic_fit_over_several_blocks_equals_scikit_learns():
    rng = np.random.default_rng(0)
    design, repeats = rng.normal(size=(40_000, 3)), rng.integers(1, 4, 40_000)
    outcome = rng.logistic(design @ [1, -2, 0.5]) > 0
    expected = LogisticRegression(alpha=500, fit_intercept=False, tol=1e-10).fit(design, outcome, repeats).coef_[0]
    actual = fit_penalised_logistic(design, outcome, np.full(3, 500.0), np.zeros(3), repeats=repeats)
    assert actual == pytest.approx(expected, abs=1e-6)
    assert compute_log_loss(np.array([-800.0, 0, 800]), np.ones(3, bool)) == pytest.approx(800 + np.log(2))
