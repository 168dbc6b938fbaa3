"""The paper's SHAP analysis: importance, the effect of each input, and the interactions between inputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from bedwatch.models.common.shapley import compute_interaction_values, compute_shap_values
from bedwatch.models.ward.inputs import NAMES
from bedwatch.statistics.metrics import Metric

_ROWS_PER_CLASS, _BACKGROUND_ROWS = 250, 25


def compute_shap_metrics(
    log_odds: Callable[[np.ndarray], np.ndarray], matrix: np.ndarray, label: np.ndarray, seed: int
) -> Iterator[Metric]:
    """Yield the SHAP metrics of the function `log_odds`, on a balanced sample of `matrix` [row, input]."""
    rng = np.random.default_rng(seed)
    count = min(_ROWS_PER_CLASS, int(label.sum()), int((~label).sum()))
    rows = matrix[np.concatenate([rng.choice(np.flatnonzero(mask), count, replace=False) for mask in (label, ~label)])]
    values = compute_shap_values(log_odds, rows, matrix[rng.choice(len(matrix), _BACKGROUND_ROWS)], rng)
    strengths = np.abs(
        compute_interaction_values(log_odds, rows, matrix.mean(0, np.float64).astype(matrix.dtype))
    ).mean(0)

    def average_values(metric: str, column: int, indices: np.ndarray, stratum: str) -> Metric:
        return Metric(
            metric, values[indices, column].mean(), len(indices), int((indices < count).sum()), stratum=stratum
        )

    for column, name in enumerate(NAMES):
        yield Metric("importance", np.abs(values[:, column]).mean(), 2 * count, count, stratum=name)
        for other in range(column):
            yield Metric(
                "shap_interaction",
                strengths[column, other],
                2 * count,
                count,
                stratum=f"{name}, {NAMES[other]}",
                point=column,
            )
        partner = max(set(range(len(NAMES))) - {column}, key=strengths[column].__getitem__)
        is_high, partner_name = _split_at_median(rows[:, partner]), NAMES[partner]
        levels = ("female", "male") if partner_name == "sex" else (f"low {partner_name}", f"high {partner_name}")
        for quintile, indices in enumerate(np.array_split(np.argsort(rows[:, column], kind="stable"), 5), 1):
            yield average_values("shap", column, indices, f"{name}, fifth {quintile}")
            for level, subset in zip(levels, (indices[~is_high[indices]], indices[is_high[indices]]), strict=True):
                if len(subset):
                    yield replace(
                        average_values("shap_dependence", column, subset, f"{name}, {level}"),
                        point=quintile,
                    )


def _split_at_median(values: np.ndarray) -> np.ndarray:
    """Return a mask of the upper half of `values`. Those equal to the median join the smaller side."""
    above, below = values > np.median(values), values < np.median(values)
    return above if above.sum() >= below.sum() else ~below
