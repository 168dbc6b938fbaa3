"""Converts a model's `Explanation` to rows of `reasons`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from bedwatch.models.interface import Explanation

_MIN_ATTRIBUTION = 1e-5
"""Smaller log odds are not listed: they can be rounding errors, whose sign depends on the batch."""


def fill_variable_labels(explanation: Explanation, variables: Mapping[str, Mapping[str, Any]]) -> Explanation:
    """Fill the placeholders in `explanation.aspects` from `variables`, the dictionary of the training study."""
    if explanation.variables is None:
        return explanation
    aspects = [
        (label.format_map(variables[name]), unit.format_map(variables[name])) if name else (label, unit)
        for (label, unit), name in zip(explanation.aspects, explanation.variables, strict=True)
    ]
    return replace(explanation, aspects=aspects, variables=None)


def rank_reasons(
    explanation: Explanation, log_odds: np.ndarray, max_reasons: int, intercept: float = 0, slope: float = 1
) -> pl.DataFrame:
    """Return each score's top `max_reasons` positive attributions, the sum of the rest, and the baseline.

    `log_odds` are the scores before the recalibration by `intercept` and `slope`.
    """
    attributions = slope * explanation.shares
    top = _find_largest(attributions, max_reasons)
    score, rank = np.nonzero(np.take_along_axis(attributions, top, 1) > _MIN_ATTRIBUTION)
    index = score, top[score, rank]
    labels, units = (pl.Series(column, dtype=pl.String) for column in zip(*explanation.aspects, strict=True))
    top_reasons = {
        "score": score,
        "rank": (rank + 1).astype(np.int32),
        "input": pl.Series(explanation.inputs).gather(index[1]),
        "reason": labels.gather(explanation.aspect[index]),
        "value": pl.Series(explanation.values[index], dtype=pl.Float64).fill_nan(None),
        "unit": units.gather(explanation.aspect[index]),
        "log_odds": attributions[index].astype(np.float64),
    }
    remainder = slope * (log_odds - explanation.baseline) - np.bincount(score, attributions[index], len(attributions))
    baseline = float(intercept + slope * explanation.baseline)
    summary_rows = (
        {"score": np.arange(len(attributions)), "input": name, "reason": reason, "log_odds": attribution}
        for name, reason, attribution in (("other", "Everything else", remainder), ("baseline", "Baseline", baseline))
    )
    return pl.concat(map(pl.DataFrame, (top_reasons, *summary_rows)), how="diagonal").sort("score", maintain_order=True)


def _find_largest(attributions: np.ndarray, count: int) -> np.ndarray:
    """Return [score, rank]: the indices of the `count` largest attributions, the first of equal ones first."""
    remaining, top = np.fmax(attributions, np.finfo(np.float32).min, order="C"), []
    for _ in range(min(count, remaining.shape[1])):
        top.append(remaining.argmax(1))
        remaining[np.arange(len(remaining)), top[-1]] = -np.inf
    return np.transpose(top)
