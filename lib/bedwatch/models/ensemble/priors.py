"""Prior knowledge about the ensemble's columns: how much each matters, and in which direction."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from bedwatch.errors import BedwatchError
from bedwatch.models.ensemble.inputs import DRUG, STATIC, Inputs
from bedwatch.models.ensemble.settings import EnsembleSettings, PriorWeights
from bedwatch.package import CONF
from bedwatch.study.loading import read_yaml
from bedwatch.study.section import format_unknown_name

LEVEL_ASPECTS = (
    "latest",
    "first",
    *(f"{window}{name}" for window in ("", "short_", "long_") for name in ("mean", "min", "max")),
)
"""The aspects that rise with the measured value."""
_CHANNEL_AFFIXES = re.compile(r"^(monitor_)?(any_|cuff_)?|_(mean_5min|mean|median)$")
"""What the name of a channel adds to that of its variable."""
_OUTCOME_WEIGHTS = (3.0, 3.0)
"""For the variable that defines a threshold outcome, whose direction can oppose the usual one."""
_STATIC_IMPORTANCE, _ADULT_YEARS = 4, 18


@dataclass(frozen=True)
class Priors:
    """Arrays by column."""

    low: np.ndarray
    high: np.ndarray
    """How strongly low and high values suggest the outcome. Both are 0 where the column is no level or dose."""
    importance: np.ndarray
    """The expected size of the column's effect, which is 1 for an unlisted variable."""

    @classmethod
    def from_inputs(cls, inputs: Inputs, settings: EnsembleSettings, median_age_years: float | None) -> Self:
        names, aspects, input_types = inputs.column_names, inputs.column_aspects, inputs.column_types
        weights_by_name = _load_weights(inputs, settings, median_age_years)
        is_listed = np.isin(names, list(weights_by_name))
        weights = np.array([weights_by_name.get(name, (0, 0)) for name in names], np.float64)
        importance = (1 + np.where(is_listed | (input_types == DRUG), weights.max(1), 1)) / 2
        has_direction = np.select(
            [input_types == STATIC, input_types == DRUG], [True, aspects != "since"], np.isin(aspects, LEVEL_ASPECTS)
        )
        low, high = weights.T * has_direction
        return cls(low, high, np.where(input_types == STATIC, _STATIC_IMPORTANCE, importance))

    @property
    def direction(self) -> np.ndarray:
        """1 where only high values suggest the outcome, -1 where only low ones do, and otherwise 0."""
        return (self.high > 0).astype(int) - (self.low > 0)


def _load_weights(inputs: Inputs, settings: EnsembleSettings, median_age_years: float | None) -> PriorWeights:
    """Return the weights of each of the channels, drug classes and static features that have any."""
    names, overrides = inputs.reader.list_input_names(), settings.priors
    defaults = read_yaml(CONF / "risk_priors.yaml") if settings.default_priors else {}
    variables = {name: _CHANNEL_AFFIXES.sub("", name) for name in names}
    for name in overrides.keys() - (valid_names := {*names, *variables.values()}):
        raise BedwatchError(f"in models.ensemble.priors: {format_unknown_name('input', name, valid_names)}")
    if (median_age_years or 0) < _ADULT_YEARS:  # among children, the youngest often have the highest risk
        defaults.pop("age_years", None)
    thresholds = inputs.reader.channels.thresholds
    defaults |= dict.fromkeys([*thresholds, *(variables[t["base"]] for t in thresholds.values())], _OUTCOME_WEIGHTS)
    weights_by_variable = defaults | overrides
    weights = {name: weights_by_variable[key] for name, key in variables.items() if key in weights_by_variable}
    # A pressure counts once: in the channel that merges the line and the cuff.
    merged = {name: (0, 0) for name in weights if f"any_{name.removeprefix('cuff_')}" in names}
    return weights | merged | {name: overrides[name] for name in overrides.keys() - set(variables.values())}
