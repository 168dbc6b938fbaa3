"""Attributes the log odds of the forest's 5-minute scores to its inputs."""

from collections.abc import Callable, Sequence

import numpy as np

from bedwatch.features.stream_tables import ROLLING_COLUMNS
from bedwatch.models.common import infants
from bedwatch.models.common.attribution import Contribution, build_explanation, compute_secant_slopes
from bedwatch.models.interface import Explanation
from bedwatch.models.logistic import to_log_odds
from bedwatch.models.preterm_forest.inputs import ROWS_PER_STEP

_STATISTIC_LABELS = {"mean": ("mean", "{unit}"), "sd": ("SD", "{unit}"), "z": ("absolute z-score", "")}


def explain_steps(
    matrix: np.ndarray,
    vote_attributions: np.ndarray,
    root_vote: float,
    predict_risk: Callable[[np.ndarray], np.ndarray],
    statics: Sequence[str],
) -> Explanation:
    """Explain each step's mean risk. `predict_risk` maps votes to risks.

    `matrix`, with its gaps, and `vote_attributions` are [10-second row, feature], in whole steps. A row's attributions
    sum to its vote minus `root_vote`.
    """
    vote, root_risk = root_vote + vote_attributions.sum(1), predict_risk(np.array([root_vote]))
    # A score is a mean of risks, so the attributions are averaged as risks, and then converted to log odds.
    by_row = vote_attributions.T * compute_secant_slopes(predict_risk, vote, root_vote)
    by_row, values = (array.reshape(matrix.shape[1], -1, ROWS_PER_STEP) for array in (by_row, matrix.T))
    attributions = by_row.mean(2)
    attributions *= compute_secant_slopes(to_log_odds, root_risk + attributions.sum(0), root_risk)
    values = np.take_along_axis(values, by_row.argmax(2, keepdims=True), 2)[:, :, 0]

    contributions = []
    for column, attribution, value in zip(ROLLING_COLUMNS, attributions, values, strict=False):
        signal, statistic, window = column.rsplit("_", 2)
        label, unit = _STATISTIC_LABELS[statistic]
        label = f"{{label}}, {window.removesuffix('min')}-minute {label}"
        contributions.append(Contribution(signal, label, unit, attribution, value, signal))
    static_columns = slice(len(ROLLING_COLUMNS), None)
    contributions += infants.describe_statics(statics, attributions[static_columns], values[static_columns])
    return build_explanation(to_log_odds(root_risk).item(), contributions)
