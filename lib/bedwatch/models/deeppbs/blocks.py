"""The network's blocks, with the numbers of the paper's equations. Sequences are in a `Layout`.

Every block is causal, so padding after a window's end does not affect earlier steps.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, pad

from bedwatch.models.deeppbs.layouts import PADDED, Layout


class Projection(nn.Linear):
    """(1) and (2)."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).relu_()


class Highway(nn.Module):
    """(4) to (6)."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.gate, self.transform = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)

    def forward(self, steps: Tensor) -> Tensor:
        return _mix_values(self.gate(steps).sigmoid_(), self.transform(steps).relu_(), steps)


class ResidualLstm(nn.Module):
    """(7) and (8)."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(hidden, hidden, batch_first=True)

    def forward(self, steps: Tensor, layout: Layout = PADDED) -> Tensor:
        return layout.run_lstm(self.lstm, steps) + steps


class EmbeddingLstm(nn.Module):
    """(9) to (11): three residual layers, mixed by a softmax at each step."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(ResidualLstm(hidden) for _ in range(3))
        self.mix = nn.Linear(3 * hidden, 3)

    def forward(self, steps: Tensor, layout: Layout = PADDED) -> Tensor:
        outputs = [steps := layer(steps, layout) for layer in self.layers]
        # The softmax is along the first axis, because PyTorch's CPU kernel is slow along a short last axis.
        logits = self.mix(torch.cat(outputs, -1)).movedim(-1, 0).contiguous()
        weights = logits.softmax(0).unsqueeze(-1).unbind()
        return (weights[0] * outputs[0]).addcmul_(weights[1], outputs[1]).addcmul_(weights[2], outputs[2])


class Gate(nn.Module):
    """(3), (12) and (13)."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.share = nn.Linear(4 * hidden, hidden)

    def forward(self, vitals: Tensor, statics: Tensor, layout: Layout = PADDED) -> Tensor:
        """Collect the terms of `share([vitals, statics, vitals * statics, vitals - statics])`, halving its cost."""
        vitals_weight, statics_weight, product_weight, difference_weight = self.share.weight.chunk(4, 1)
        offset = layout.broadcast_windows(linear(statics, statics_weight - difference_weight, self.share.bias))
        statics = layout.broadcast_windows(statics)
        logits = linear(vitals, vitals_weight + difference_weight) + linear(vitals * statics, product_weight) + offset
        return _mix_values(logits.sigmoid_(), vitals, statics)


class RealStepNorm(nn.BatchNorm1d):
    """Batch normalisation that ignores padding. It weights the steps, so that every shape is static."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def forward(self, steps: Tensor, real: Tensor) -> Tensor:  # type: ignore[override]
        mean, variance = self.running_mean, self.running_var
        if self.training:
            count = real.sum()
            weight = (real / count).flatten()
            mean = weight @ steps.flatten(0, -2)
        deviations = steps - mean
        if self.training:
            variance = weight @ (deviations * deviations).flatten(0, -2)
            self.running_mean.lerp_(mean.detach(), self.momentum)
            self.running_var.lerp_(variance.detach() * count / (count - 1), self.momentum)
        return torch.addcmul(self.bias, deviations, self.weight * (variance + self.eps).rsqrt())


class SeparableConvolution(nn.Module):
    """(14), padded on the left only."""

    KERNEL = 7

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv1d(hidden, hidden, self.KERNEL, groups=hidden, bias=False)
        self.pointwise = nn.Linear(hidden, hidden)
        self.norm = RealStepNorm(hidden)

    def forward(self, steps: Tensor, real: Tensor, layout: Layout = PADDED) -> Tensor:
        image = pad(layout.pad_sequences(steps), (0, 0, self.KERNEL - 1, 0)).unsqueeze(1).permute(0, 3, 1, 2)
        image = image.contiguous() if image.is_cuda else image  # a CPU is four times as fast with channels last
        local = conv2d(image, self.depthwise.weight.unsqueeze(2), groups=self.depthwise.groups).squeeze(2).mT
        return self.norm(self.pointwise(layout.pack_sequences(local)), layout.pack_sequences(real)).relu_()


class Detector(nn.Module):
    """(15), before its softmax: each step's logit of being the turning point."""

    def __init__(self, hidden: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(SeparableConvolution(hidden) for _ in range(layers))
        self.logit = nn.Linear(hidden, 1)

    def forward(self, steps: Tensor, real: Tensor, layout: Layout = PADDED) -> Tensor:
        """`real` and the result are [window, step]."""
        for layer in self.layers:
            steps = layer(steps, real, layout)
        return layout.pad_sequences(self.logit(steps)).squeeze(-1).masked_fill(~real, -torch.inf)


class Verifier(nn.Module):
    """(16) to (19), before their softmax: the prediction, and the verified prediction."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.before, self.after = nn.Linear(hidden, 2), nn.Linear(hidden, 2)
        self.check_before, self.check_after = nn.LSTM(2, 2, batch_first=True), nn.LSTM(2, 2, batch_first=True)

    def forward(self, steps: Tensor, turned: Tensor, layout: Layout = PADDED) -> tuple[Tensor, Tensor]:
        """`turned` is [window, step], and each result is [window, step, 2]."""
        before, after = self.before(steps), self.after(steps)
        predicted = torch.where(layout.pack_sequences(turned).unsqueeze(-1), after, before)
        verified = predicted - layout.run_lstm(self.check_before, before) + layout.run_lstm(self.check_after, after)
        return layout.pad_sequences(predicted), layout.pad_sequences(verified)


def _mix_values(weight: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return `weight * first + (1 - weight) * second`."""
    return torch.addcmul(second, weight, first - second)
