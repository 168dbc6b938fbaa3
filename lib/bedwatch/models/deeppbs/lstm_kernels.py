"""An LSTM's recurrence and its gradient, over sequences that are concatenated without padding.

A row is one step of one sequence. Sequence `i` has `lengths[i]` rows from `starts[i]`, and `lengths` is in descending
order. The other arrays are C-contiguous float32. The gates are in PyTorch's order: input, forget, candidate, output.
`weight` is the transposed recurrent matrix [unit, gate * unit], with rows of zeros up to a multiple of UNITS_PER_BLOCK.
"""

import numba
import numpy as np

UNITS_PER_BLOCK = 8
_SEQUENCES_PER_GROUP = 8
"""These advance together, so that a block of `weight` is reused while it is in the L1 cache."""
_MAX_LOGIT = np.float32(30)
_ONE, _TWO = np.float32(1), np.float32(2)

_compile_kernel = numba.njit(cache=True, nogil=True, fastmath={"contract", "reassoc", "nsz"}, error_model="numpy")


@_compile_kernel
def run_forward(
    gates: np.ndarray,
    weight: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    cells: np.ndarray,
    bias: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Fill `cells` and `outputs` [row, unit]. Each sequence starts from a state of zeros.

    `gates` [row, gate * unit] holds the input's terms, and is overwritten with the activations.
    `bias` is [gate, unit].
    """
    unit_count, width = cells.shape[1], gates.shape[1]
    by_gate = gates.reshape(len(gates), 4, unit_count)
    for first in range(0, len(starts), _SEQUENCES_PER_GROUP):
        hidden, cell = _allocate_state(weight), _allocate_state(weight)
        for step in range(lengths[first]):
            active_count = _count_active(lengths, first, step)
            for unit in range(0, len(weight), UNITS_PER_BLOCK):
                for sequence in range(active_count):
                    row = starts[first + sequence] + step
                    h0, h1 = hidden[sequence, unit], hidden[sequence, unit + 1]
                    h2, h3 = hidden[sequence, unit + 2], hidden[sequence, unit + 3]
                    h4, h5 = hidden[sequence, unit + 4], hidden[sequence, unit + 5]
                    h6, h7 = hidden[sequence, unit + 6], hidden[sequence, unit + 7]
                    for column in range(width):
                        gates[row, column] += (
                            (h0 * weight[unit, column] + h1 * weight[unit + 1, column])
                            + (h2 * weight[unit + 2, column] + h3 * weight[unit + 3, column])
                            + (h4 * weight[unit + 4, column] + h5 * weight[unit + 5, column])
                            + (h6 * weight[unit + 6, column] + h7 * weight[unit + 7, column])
                        )
            for sequence in range(active_count):
                row = starts[first + sequence] + step
                for unit in range(unit_count):
                    input_gate = _compute_sigmoid(by_gate[row, 0, unit] + bias[0, unit])
                    forget = _compute_sigmoid(by_gate[row, 1, unit] + bias[1, unit])
                    candidate = _compute_tanh(by_gate[row, 2, unit] + bias[2, unit])
                    output = _compute_sigmoid(by_gate[row, 3, unit] + bias[3, unit])
                    by_gate[row, 0, unit], by_gate[row, 1, unit] = input_gate, forget
                    by_gate[row, 2, unit], by_gate[row, 3, unit] = candidate, output
                    cells[row, unit] = cell[sequence, unit] = forget * cell[sequence, unit] + input_gate * candidate
                for unit in range(unit_count):
                    outputs[row, unit] = hidden[sequence, unit] = by_gate[row, 3, unit] * _compute_tanh(
                        cells[row, unit]
                    )


@_compile_kernel
def run_backward(
    gates: np.ndarray,
    weight: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    cells: np.ndarray,
    output_gradient: np.ndarray,
) -> None:
    """Overwrite the activations `gates` of `run_forward` with the gradient of their logits."""
    unit_count, width = cells.shape[1], gates.shape[1]
    by_gate = gates.reshape(len(gates), 4, unit_count)
    for first in range(0, len(starts), _SEQUENCES_PER_GROUP):
        hidden_gradient, cell_gradient = _allocate_state(weight), _allocate_state(weight)
        for step in range(lengths[first] - 1, -1, -1):
            active_count, has_previous = _count_active(lengths, first, step), np.float32(step > 0)
            for sequence in range(active_count):
                row = starts[first + sequence] + step
                previous_row = row - (step > 0)
                for unit in range(unit_count):
                    total = output_gradient[row, unit] + hidden_gradient[sequence, unit]
                    activation, output = _compute_tanh(cells[row, unit]), by_gate[row, 3, unit]
                    cell_gradient[sequence, unit] += total * output * (_ONE - activation * activation)
                    by_gate[row, 3, unit] = total * activation * output * (_ONE - output)
                for unit in range(unit_count):
                    total, forget = cell_gradient[sequence, unit], by_gate[row, 1, unit]
                    by_gate[row, 1, unit] = total * has_previous * cells[previous_row, unit] * forget * (_ONE - forget)
                    cell_gradient[sequence, unit] = total * forget
                    input_gate, candidate = by_gate[row, 0, unit], by_gate[row, 2, unit]
                    by_gate[row, 0, unit] = total * candidate * input_gate * (_ONE - input_gate)
                    by_gate[row, 2, unit] = total * input_gate * (_ONE - candidate * candidate)
            # Four units of two sequences share their loads. The last of an odd count is paired with itself.
            for unit in range(0, unit_count, 4):
                for left in range(0, active_count, 2):
                    right = min(left + 1, active_count - 1)
                    left_row, right_row = starts[first + left] + step, starts[first + right] + step
                    l0 = l1 = l2 = l3 = r0 = r1 = r2 = r3 = np.float32(0)
                    for column in range(width):
                        w0, w1 = weight[unit, column], weight[unit + 1, column]
                        w2, w3 = weight[unit + 2, column], weight[unit + 3, column]
                        x, y = gates[left_row, column], gates[right_row, column]
                        l0, l1, l2, l3 = l0 + x * w0, l1 + x * w1, l2 + x * w2, l3 + x * w3
                        r0, r1, r2, r3 = r0 + y * w0, r1 + y * w1, r2 + y * w2, r3 + y * w3
                    hidden_gradient[left, unit], hidden_gradient[left, unit + 1] = l0, l1
                    hidden_gradient[left, unit + 2], hidden_gradient[left, unit + 3] = l2, l3
                    hidden_gradient[right, unit], hidden_gradient[right, unit + 1] = r0, r1
                    hidden_gradient[right, unit + 2], hidden_gradient[right, unit + 3] = r2, r3


@_compile_kernel
def _allocate_state(weight: np.ndarray) -> np.ndarray:
    return np.zeros((_SEQUENCES_PER_GROUP, len(weight)), np.float32)


@_compile_kernel
def _count_active(lengths: np.ndarray, first: int, step: int) -> int:
    """Return how many sequences of the group that starts at `first` have more than `step` rows."""
    count = 0
    for sequence in range(first, min(first + _SEQUENCES_PER_GROUP, len(lengths))):
        count += lengths[sequence] > step
    return count


@_compile_kernel
def _compute_tanh(x: np.float32) -> np.float32:
    return _TWO * _compute_sigmoid(_TWO * x) - _ONE


@_compile_kernel
def _compute_sigmoid(x: np.float32) -> np.float32:
    """Accurate to 2e-7. LLVM can vectorize a loop over this function, but not over `np.exp`.

    exp(-x) = 2**n exp(r) with |r| <= log(2) / 2, and the (3, 3) Padé approximant of exp(r) is
    (even + odd) / (even - odd).
    """
    x = _MAX_LOGIT if x > _MAX_LOGIT else x
    x = -_MAX_LOGIT if x < -_MAX_LOGIT else x
    n = np.rint(x * np.float32(-1.4426950408889634))
    r = n * np.float32(-0.6931471805599453) - x
    even, odd = _ONE + r * r * np.float32(1 / 10), r * (np.float32(1 / 2) + r * r * np.float32(1 / 120))
    power = np.int32((n + np.float32(127)) * np.float32(2**23)).view(np.float32)  # the bits of 2**n
    return (even - odd) / (even - odd + power * (even + odd))
