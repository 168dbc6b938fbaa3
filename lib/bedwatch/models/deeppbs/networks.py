"""DeepPBSMonitor from its blocks, and the paper's simple network."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bedwatch.features.stream_tables import STEP_SECONDS, VALID_RANGES
from bedwatch.models.common.cuda_graphs import Dropout
from bedwatch.models.deeppbs import blocks
from bedwatch.models.deeppbs.layouts import PADDED, Layout
from bedwatch.models.deeppbs.losses import compute_detection_loss, compute_weighted_nll
from bedwatch.models.deeppbs.settings import DeepPbsSettings, RecipeSettings, StepDnnSettings

STEP_VALUES = len(VALID_RANGES) * STEP_SECONDS


def count_statics(settings: RecipeSettings) -> int:
    """Return the width of `Batch.statics`: the columns of `encode_statics`, and the time before the window."""
    return 9 + ("age_years" in settings.statics)


@dataclass(frozen=True)
class Batch:
    steps: Tensor
    """STEP_VALUES for each step, in `layout`. Each window ends with a dummy step. That and any padding are zeros."""
    statics: Tensor
    lengths: Tensor
    layout: Layout = PADDED

    @property
    def padded_length(self) -> int:
        return self.layout.get_padded_length(self.steps)


class Network(nn.Module):
    """`forward` gives [window, step, (not alert, alert)] logits."""

    def compute_loss(self, batch: Batch, labels: Tensor, alert_weight: float) -> Tensor:
        return compute_weighted_nll(self(batch), labels, alert_weight)


class DeepPbsNetwork(Network):
    def __init__(self, settings: DeepPbsSettings, causal: bool) -> None:
        super().__init__()
        hidden, self.beta, self.causal = settings.hidden, settings.beta, causal
        self.vitals, self.statics = (
            blocks.Projection(STEP_VALUES, hidden),
            blocks.Projection(count_statics(settings), hidden),
        )
        self.highway = nn.Sequential(*(blocks.Highway(hidden) for _ in range(settings.highway_layers)))
        self.embedding = blocks.EmbeddingLstm(hidden)
        self.gate = blocks.Gate(hidden)
        self.modelling = blocks.ResidualLstm(hidden)
        self.detector = blocks.Detector(hidden, settings.cnn_layers)
        self.verifier = blocks.Verifier(hidden)
        self.drop = Dropout(settings.dropout)
        # The window's end is unknown prospectively, so a learnt logit replaces that of the dummy step.
        self.no_turning_point = nn.Parameter(torch.tensor(3.0), requires_grad=causal)

    def compute_outputs(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the turning point's logits, the prediction and the verified prediction."""
        return self.decode_vitals(self.embed_vitals(self.vitals(batch.steps), batch.layout), batch)

    def embed_vitals(self, projected: Tensor, layout: Layout) -> Tensor:
        """(4) to (11): the blocks between the signals' projection and the gate, which do not see the statics."""
        drop = self.drop
        if self.training:  # each window has its own dropout mask, even for a step that it shares
            sequences = drop(self.highway(drop(layout.gather_sequences(projected))))
        else:
            sequences = layout.gather_sequences(self.highway(projected))
        return drop(self.embedding(sequences, layout))

    def decode_vitals(self, vitals: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Like `compute_outputs`, with the result of `embed_vitals` instead of `batch.steps`."""
        drop, layout = self.drop, batch.layout
        state = drop(self.modelling(drop(self.gate(vitals, drop(self.statics(batch.statics)), layout)), layout))
        step, dummy = torch.arange(batch.padded_length, device=state.device), batch.lengths.unsqueeze(1)
        turning = self.detector(state, step <= dummy, layout)
        if self.causal:
            turned = turning.cummax(1).values > self.no_turning_point
            turning = torch.where(step == dummy, self.no_turning_point, turning)
        else:
            turned = step >= turning.argmax(1, keepdim=True)
        return turning, *self.verifier(state, turned, layout)

    def forward(self, batch: Batch) -> Tensor:
        return self.compute_outputs(batch)[2]

    def compute_loss(self, batch: Batch, labels: Tensor, alert_weight: float) -> Tensor:
        """(23)."""
        turning, predicted, verified = self.compute_outputs(batch)
        detection = compute_detection_loss(turning, labels, batch.lengths)
        return (
            self.beta * detection
            + compute_weighted_nll(predicted, labels, alert_weight)
            + 2 * compute_weighted_nll(verified, labels, alert_weight)
        )


class StepNetwork(Network):
    """Takes windows of one step."""

    def __init__(self, settings: StepDnnSettings) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width_in, width_out in ((STEP_VALUES + count_statics(settings), 512), (512, 128), (128, 32)):
            layers += [blocks.Projection(width_in, width_out), Dropout(settings.dropout)]
        self.layers = nn.Sequential(*layers, nn.Linear(32, 2))

    def forward(self, batch: Batch) -> Tensor:
        logits = self.layers(torch.cat([batch.layout.select_first_steps(batch.steps), batch.statics], dim=1))
        return logits.unsqueeze(1).expand(-1, batch.padded_length, -1)
