"""Attributes DeepPBSMonitor's log odds to its signals and statics, by replacing them with reference values.

The network is causal, so one pass over a window gives the output of a coalition of inputs at every step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bedwatch.features.stream_tables import STEP_SECONDS, VALID_RANGES
from bedwatch.models.common import infants
from bedwatch.models.common.cuda_graphs import disable_tf32
from bedwatch.models.common.shapley import average_marginal_contributions
from bedwatch.models.deeppbs.layouts import PADDED
from bedwatch.models.deeppbs.networks import STEP_VALUES, Batch, DeepPbsNetwork
from bedwatch.models.deeppbs.steps import Steps
from bedwatch.models.deeppbs.windows import Windows

_SIGNAL_COUNT = len(VALID_RANGES)


@dataclass(frozen=True)
class WindowExplainer:
    """The inputs are the columns of `read_statics`, then the signals. A reference signal is constant at its mean."""

    networks: Sequence[DeepPbsNetwork]
    reference_statics: np.ndarray
    """[column of `encode_statics`]"""
    static_names: Sequence[str]
    device: str

    def compute_attributions(self, steps: Steps, windows: Windows) -> np.ndarray:
        """Return [time and then each input, scored step of `windows`]. They sum to the output minus the baseline."""
        static_count = len(infants.list_static_columns(self.static_names))
        # Adding the statics first needs no pass through the embedding LSTMs, which take most of the time.
        forward = np.arange(static_count + _SIGNAL_COUNT)
        ranks = np.array([forward, [*forward[:static_count], *forward[static_count:][::-1]]])
        empty_outputs = []

        def evaluate_coalitions(masks: np.ndarray) -> np.ndarray:
            outputs = steps.map_windows(partial(self._predict_coalitions, masks), len(masks), windows, self.device).T
            empty_outputs.append(outputs[~masks.any(1)])
            return outputs.astype(np.float64)

        attributions = average_marginal_contributions(evaluate_coalitions, ranks).T
        return np.vstack([empty_outputs[0] - self.compute_baseline(), attributions])

    @torch.no_grad()
    def compute_baseline(self) -> float:
        """Return the output for the reference infant at the first step of a stay."""
        statics = torch.zeros(1, self.networks[0].statics.in_features, device=self.device)
        batch = Batch(statics.new_zeros(1, 2, STEP_VALUES), statics, torch.tensor([1], device=self.device))
        mask = np.zeros((1, len(infants.list_static_columns(self.static_names)) + _SIGNAL_COUNT), bool)
        with disable_tf32(self.device):
            return self._predict_coalitions(mask, batch)[0, 0, 0].item()

    def _predict_coalitions(self, masks: np.ndarray, batch: Batch) -> Tensor:
        """Return the networks' mean log odds [window, step, coalition], with only the inputs in each of `masks`."""
        reference = torch.tensor([*self.reference_statics, 0], dtype=torch.float32, device=self.device)
        # The last column of `batch.statics`, the time before the window, is never replaced.
        is_included = np.column_stack(
            [masks[:, infants.list_encoded_inputs(self.static_names)], np.ones(len(masks), bool)]
        )
        statics = torch.where(torch.tensor(is_included, device=self.device)[:, None], batch.statics, reference)
        signals, outputs = batch.steps.unflatten(-1, (_SIGNAL_COUNT, STEP_SECONDS)), []
        for network in self.networks:
            projection = network.eval().vitals
            by_signal = torch.einsum("...sv,hsv->s...h", signals, projection.weight.unflatten(1, signals.shape[-2:]))
            without_signals = network.embed_vitals(projection.bias.relu().expand(1, batch.padded_length, -1), PADDED)
            without_signals = batch.layout.pack_sequences(without_signals.expand(len(batch.lengths), -1, -1))
            for mask, coalition_statics in zip(masks[:, -_SIGNAL_COUNT:], statics, strict=True):
                projected = sum((by_signal[signal] for signal in np.flatnonzero(mask)), projection.bias).relu()
                vitals = network.embed_vitals(projected, batch.layout) if mask.any() else without_signals
                logits = network.decode_vitals(vitals, replace(batch, statics=coalition_statics))[2]
                outputs.append(logits[..., 1] - logits[..., 0])
        return torch.stack(outputs, -1).unflatten(-1, (len(self.networks), len(masks))).mean(-2)
