"""The detector's turning point at each step, from the steps of its window so far."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bedwatch.models.deeppbs.networks import Batch, DeepPbsNetwork

OUTPUT_COUNT = 4


def predict_with_turning_points(networks: Sequence[DeepPbsNetwork], batch: Batch) -> Tensor:
    """Return [window, step, OUTPUT_COUNT * network]: each network's log odds, then its `locate_turning_points`."""
    outputs = []
    for network in networks:
        turning, _, logits = network.eval().compute_outputs(batch)
        outputs += [logits[..., 1] - logits[..., 0], *locate_turning_points(turning, network.no_turning_point)]
    return torch.stack(outputs, -1)


def locate_turning_points(logits: Tensor, no_turning_point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return three [window, step] tensors, from the detector's `logits` so far and the logit `no_turning_point`.

    They are the steps since the highest logit, the probability of any turning point by the softmax (15), and whether
    the highest logit exceeds `no_turning_point`.
    """
    highest, position = logits.cummax(1)
    steps_since = torch.arange(logits.shape[1], device=logits.device) - position
    probability = (logits.logcumsumexp(1) - no_turning_point).sigmoid()
    return steps_since.float(), probability, (highest > no_turning_point).float()


def combine_turning_points(
    second: np.ndarray, steps_since: np.ndarray, probability: np.ndarray, is_detected: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the columns of `turning_points`, given each step's end `second` and the others as [step, network].

    The turning point is the networks' median: the later of two middle values.
    """
    step = np.arange(len(second)) - np.quantile(steps_since, 0.5, axis=1, method="lower").astype(int)
    return {
        "turning_point_hours": second[step] / 3600,
        "probability": probability.mean(1),
        "is_detected": is_detected.mean(1) >= 0.5,
    }
