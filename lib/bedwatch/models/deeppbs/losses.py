"""The paper's losses, (20) to (23)."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

NO_LABEL = -100
"""Marks padding, the dummy step, and steps that are only context."""
_DUMMY_WEIGHT = 1.3


def compute_detection_loss(turning_logits: Tensor, labels: Tensor, lengths: Tensor) -> Tensor:
    """(20): the focal loss, with gamma 2, of the first alert step; without one, of the dummy step."""
    has_alert = (labels == 1).any(1)
    turning_point = torch.where(has_alert, (labels == 1).int().argmax(1), lengths)
    nll = cross_entropy(turning_logits, turning_point, reduction="none")
    return ((has_alert + _DUMMY_WEIGHT * ~has_alert) * (1 - (-nll).exp()) ** 2 * nll).mean()


def compute_weighted_nll(logits: Tensor, labels: Tensor, alert_weight: float) -> Tensor:
    """(21) and (22)."""
    weights = (labels == 0) + alert_weight * (labels == 1)
    nll = softplus((logits[..., 0] - logits[..., 1]) * (2 * (labels == 1) - 1))
    return (weights * nll).sum() / weights.sum()
