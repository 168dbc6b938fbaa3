"""A causal recurrent network: a ReLU layer, a gated running average of its units, and a ReLU layer on both.

The gates depend on the current time step only, as in a minimal GRU. So the matrix products run on whole stays at once,
and the output can be attributed to each input's past. Several networks are stacked on the first axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numba
import numpy as np
from scipy.special import expit

from bedwatch.models.ensemble.prediction import Prediction
from bedwatch.models.ensemble.scaling import Scaling
from bedwatch.models.interface import Parts

_WIDTH, _UNITS_PER_PASS = 64, 8


def initialize_weights(inputs: int, networks: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the weights in the order in which `forward` unpacks them."""

    def draw_weights(rows: int, columns: int, fan_in: int) -> np.ndarray:
        return rng.uniform(-1, 1, (networks, rows, columns)).astype(np.float32) / np.float32(np.sqrt(fan_in))

    shapes = [(inputs, _WIDTH, inputs), (1, _WIDTH, inputs), (_WIDTH, _WIDTH, _WIDTH), (1, _WIDTH, _WIDTH)]
    shapes += [(rows, _WIDTH, 2 * _WIDTH) for rows in (_WIDTH, _WIDTH, 1)] + [(_WIDTH, 1, _WIDTH), (1, 1, _WIDTH)]
    return [draw_weights(*shape) for shape in shapes]


def forward(
    weights: Sequence[Any],
    inputs: Any,
    average_units: Callable[[Any, Any], Any],
    relu: Callable[[Any], Any] = lambda x: np.maximum(x, 0, out=x),
    drop: Callable[[Any], Any] = lambda x: x,
) -> tuple[Any, Any, Any]:
    """Return the log odds [network, time step], the first layer and the second layer, in NumPy or PyTorch."""
    first, first_bias, gate, gate_bias, of_now, of_past, second_bias, last, last_bias = weights
    products = inputs @ first.swapaxes(0, 1).reshape(first.shape[1], -1)  # one product for all networks
    units = drop(relu(products.reshape(len(inputs), len(first), -1).swapaxes(0, 1) + first_bias))
    second = relu(units @ of_now + average_units(units, units @ gate + gate_bias) @ of_past + second_bias)
    return (second @ last + last_bias)[..., 0], units, second


@numba.njit(cache=True, nogil=True)
def run_recurrence(decay: np.ndarray, increment: np.ndarray, backwards: bool) -> np.ndarray:
    """Compute state[t] = decay[t] * state[t - 1] + increment[t] over [network, time step, unit].

    With `backwards`, apply the transpose of that linear map, which gives its gradient.
    """
    states, step_count = increment.copy(), increment.shape[1]
    for network in range(len(increment)):
        for step in range(1, step_count):
            now, other = (step_count - 1 - step, step_count - step) if backwards else (step, step - 1)
            for unit in range(increment.shape[2]):
                states[network, now, unit] += decay[network, max(now, other), unit] * states[network, other, unit]
    return states


def mark_continuations(stay: np.ndarray) -> np.ndarray:
    """Return [time step, 1], which is false at each stay's first time step."""
    return np.append(False, stay[1:] == stay[:-1])[:, None]


@dataclass(frozen=True)
class RecurrentNetwork:
    scaling: Scaling
    weights: list[np.ndarray]

    @classmethod
    def from_parts(cls, parts: Parts, name: str) -> Self:
        return cls(Scaling(**parts.get(f"{name}_scaling")), parts.get_list(name))

    def add_to_parts(self, parts: Parts, name: str) -> None:
        parts.put(f"{name}_scaling", **vars(self.scaling))
        parts.put_list(name, self.weights)

    def remap_columns(self, new_indices: np.ndarray) -> Self:
        return replace(self, scaling=self.scaling.remap_columns(new_indices))

    def predict_block(self, matrix: np.ndarray, stay: np.ndarray) -> Prediction:
        log_odds, *layers = self._run_forward(inputs := self.scaling(matrix), stay)
        return Prediction(
            log_odds.mean(0),
            lambda is_selected: (self.scaling.columns, self._compute_attributions(inputs, stay, is_selected, *layers)),
        )

    def compute_baseline(self) -> float:
        """Return the log odds at a first time step with every input at its median."""
        return float(self._run_forward(np.zeros((1, len(self.scaling.columns))), np.zeros(1))[0].mean())

    def _compute_attributions(
        self, inputs: np.ndarray, stay: np.ndarray, is_selected: np.ndarray, *layers: np.ndarray
    ) -> np.ndarray:
        """Return [input, selected time step]: gradient times input over the stay so far, with constant gates."""
        # An attribution depends only on the selected time step and on earlier ones of its stay.
        next_selected = np.minimum.accumulate(np.where(is_selected, np.arange(len(stay)), len(stay))[::-1])[::-1]
        is_needed = np.append(stay, -1)[next_selected] == stay
        inputs = np.asarray(inputs, np.float32, order="C")[is_needed]
        units, second, gate = (layer.compress(is_needed, 1).astype(np.float32) for layer in layers)
        first, _, _, _, of_now, of_past, _, last, _ = self.weights
        stay, is_selected, is_active, by_unit = stay[is_needed], is_selected[is_needed], units > 0, first.mT.copy()
        assert by_unit.shape[1] % _UNITS_PER_PASS == 0
        slopes = (second[:, is_selected] > 0) * last.mT / np.float32(len(last))
        attributions = np.hstack((slopes @ of_now.mT) * is_active[:, is_selected]) @ by_unit.reshape(
            -1, inputs.shape[1]
        )
        attributions *= inputs[is_selected]
        for arrays in zip(by_unit, is_active, gate, slopes @ of_past.mT, strict=True):
            _add_past_attributions(attributions, inputs, stay, is_selected, *arrays)
        return attributions.T

    def _run_forward(self, inputs: np.ndarray, stay: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the results of `forward`, and the gates."""
        gates = []

        def average_units(units: np.ndarray, gate_logits: np.ndarray) -> np.ndarray:
            gates.append(gate := expit(gate_logits, out=gate_logits))
            return run_recurrence((1 - gate) * mark_continuations(stay), np.multiply(gate, units, order="C"), False)

        return *forward(self._double_weights, inputs, average_units), *gates

    @cached_property
    def _double_weights(self) -> list[np.ndarray]:
        """Double precision makes a score independent of the other rows in its batch."""
        return [weight.astype(np.float64) for weight in self.weights]


@numba.njit(cache=True, nogil=True, fastmath=True)
def _add_past_attributions(
    attributions: np.ndarray,
    inputs: np.ndarray,
    stay: np.ndarray,
    is_selected: np.ndarray,
    first: np.ndarray,
    is_active: np.ndarray,
    gate: np.ndarray,
    slopes: np.ndarray,
) -> None:
    """Propagate each input's contribution to the running average through time, and add it to `attributions`.

    `first` is [unit, input]. A unit's state changes only while it is active, so its decay is applied lazily.
    """
    past, pending_decay, done = np.zeros_like(first), np.zeros(len(first), np.float32), 0
    for time_step in range(len(inputs)):
        if time_step == 0 or stay[time_step] != stay[time_step - 1]:
            pending_decay[:] = 0
        for unit in range(len(first)):
            decay, increment = pending_decay[unit] * (np.float32(1) - gate[time_step, unit]), gate[time_step, unit]
            pending_decay[unit] = decay = decay if decay > 1e-12 else np.float32(0)
            if is_active[time_step, unit]:
                for index in range(first.shape[1]):
                    past[unit, index] = (
                        decay * past[unit, index] + increment * first[unit, index] * inputs[time_step, index]
                    )
                pending_decay[unit] = 1
        if is_selected[time_step]:
            factors = slopes[done] * pending_decay
            for start in range(0, len(first), _UNITS_PER_PASS):
                for index in range(first.shape[1]):
                    total = attributions[done, index]
                    for offset in range(_UNITS_PER_PASS):
                        total += factors[np.uint64(start + offset)] * past[np.uint64(start + offset), index]
                    attributions[done, index] = total
            done += 1
