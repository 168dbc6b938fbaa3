"""The two memory layouts of a batch's sequences. Each block of the network is written once, for both.

A GPU takes the padded layout, whose static shapes a CUDA graph can replay. A CPU takes the packed layout, which
spends no arithmetic on padding.
"""

from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from bedwatch.models.deeppbs import lstm_kernels


class Layout:
    """The padded layout: a batch's steps and its sequences are both [window, step, ...]."""

    def get_padded_length(self, steps: Tensor) -> int:
        return steps.shape[1]

    def select_first_steps(self, steps: Tensor) -> Tensor:
        """Return [window, ...] from the batch's `steps`."""
        return steps[:, 0]

    def gather_sequences(self, steps: Tensor) -> Tensor:
        """Return the sequences of the batch's `steps`, or of any function of each single step."""
        return steps

    def broadcast_windows(self, values: Tensor) -> Tensor:
        """Return `values` [window, ...] in a shape that broadcasts against sequences."""
        return values.unsqueeze(1)

    def pad_sequences(self, sequences: Tensor) -> Tensor:
        """Return `sequences` as [window, step, ...]. The values after a window's dummy step are unspecified."""
        return sequences

    def pack_sequences(self, padded: Tensor) -> Tensor:
        """The inverse of `pad_sequences`."""
        return padded

    def run_lstm(self, lstm: nn.LSTM, sequences: Tensor) -> Tensor:
        return lstm(sequences)[0]


PADDED = Layout()


class PackedLayout(Layout):
    """Sequences are [row, ...]: each window's steps and its dummy step, concatenated in order of the windows.

    The batch's steps are [distinct step, ...], so a step that several windows share is projected once.
    """

    def __init__(self, step: np.ndarray, lengths: np.ndarray) -> None:
        """`step` [window, position] has each window's `lengths` step indices, and then -1."""
        row_counts, self._shape = lengths + 1, step.shape
        positions = np.flatnonzero(np.arange(step.shape[1]) < row_counts[:, None])
        self.distinct_steps, source_rows = np.unique(step.ravel()[positions], return_inverse=True)
        """The index of each of the batch's steps. The dummy step's is -1."""
        starts, longest_first = np.cumsum(row_counts) - row_counts, np.argsort(-row_counts, kind="stable")
        self._spans = starts[longest_first], row_counts[longest_first]
        self._positions, self._windows, self._source_rows, self._first_source_rows = map(
            torch.from_numpy, (positions, positions // step.shape[1], source_rows, source_rows[starts])
        )

    @override
    def get_padded_length(self, steps: Tensor) -> int:
        return self._shape[1]

    @override
    def select_first_steps(self, steps: Tensor) -> Tensor:
        return steps.index_select(0, self._first_source_rows)

    @override
    def gather_sequences(self, steps: Tensor) -> Tensor:
        return steps.index_select(0, self._source_rows)

    @override
    def broadcast_windows(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._windows)

    @override
    def pad_sequences(self, sequences: Tensor) -> Tensor:
        padded = sequences.new_zeros(self._shape[0] * self._shape[1], *sequences.shape[1:])
        return padded.index_copy_(0, self._positions, sequences).unflatten(0, self._shape)

    @override
    def pack_sequences(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._positions)

    @override
    def run_lstm(self, lstm: nn.LSTM, sequences: Tensor) -> Tensor:
        input_weight, recurrent_weight, input_bias, recurrent_bias = lstm.parameters()
        return _PackedLstm.apply(sequences, input_weight, recurrent_weight, input_bias + recurrent_bias, *self._spans)


class _PackedLstm(torch.autograd.Function):
    """On a CPU, `nn.LSTM` takes twice as long for a few long sequences, and longer still for a `PackedSequence`."""

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        input_weight: Tensor,
        recurrent_weight: Tensor,
        bias: Tensor,
        starts: np.ndarray,
        lengths: np.ndarray,
    ) -> Tensor:
        unit_count = recurrent_weight.shape[1]
        weight = nn.functional.pad(recurrent_weight.T, (0, 0, 0, -unit_count % lstm_kernels.UNITS_PER_BLOCK))
        gates = inputs @ input_weight.T
        cells, outputs = (inputs.new_empty(len(inputs), unit_count) for _ in range(2))
        arguments = gates.numpy(), weight.contiguous().numpy(), starts, lengths, cells.numpy()
        lstm_kernels.run_forward(*arguments, bias.detach().view(4, -1).numpy(), outputs.numpy())
        context.kernel_arguments = arguments
        context.save_for_backward(inputs, input_weight, outputs)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, input_weight, outputs = context.saved_tensors
        gates, weight, starts, lengths, cells = context.kernel_arguments
        del context.kernel_arguments  # the kernel overwrites `gates`, so a second call must fail
        lstm_kernels.run_backward(gates, weight, starts, lengths, cells, gradients[0].contiguous().numpy())
        gradient = torch.from_numpy(gates)
        previous_outputs = outputs.roll(1, 0).index_fill_(0, torch.from_numpy(starts), 0)
        return gradient @ input_weight, gradient.T @ inputs, gradient.T @ previous_outputs, gradient.sum(0), None, None
