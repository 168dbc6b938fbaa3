"""Trains the additive model: logistic regression on each column's normal score z and on |z|, with a Gaussian prior.

The prior has three levels. One coefficient scales a severity score of all columns, weighted by `Priors`; one for each
input scales that input's part of the score; and each column has two of its own. So few cases suffice to fit the first,
and the others take over as cases accumulate.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit, logit

from bedwatch.models.ensemble.additive import AdditiveModel
from bedwatch.models.ensemble.cohort import Cohort
from bedwatch.models.ensemble.inputs import DRUG, MEASUREMENT, STATIC
from bedwatch.models.ensemble.priors import LEVEL_ASPECTS
from bedwatch.models.ensemble.settings import EnsembleSettings
from bedwatch.models.interface import ProgressCallback

_ASPECTS = (
    *(aspect for aspect in LEVEL_ASPECTS if aspect not in ("short_min", "short_max")),
    *("sd", "long_sd", "long_change", "shift", "since", "rate", "short_count", "long_count"),
)
_SEVERITY_WEIGHTS = {
    MEASUREMENT: {"latest": (1, 1), "mean": (1, 1), "long_mean": (1, 1), "long_min": (1, 0), "long_max": (0, 1)},
    DRUG: {"short_count": (2, 2), "long_count": (2, 2)},
    STATIC: {"": (4, 4)},
}
"""The weights in the severity score of each aspect's low and high values. They sum to 4 for each type of input."""
_SEVERITY_MEAN, _SEVERITY_SD = 0.6, 0.4
"""The prior of the log odds ratio per SD of the severity score."""
_INPUT_SD, _COLUMN_SD = 0.0125, 0.035
"""The prior SDs of the other two levels, whose means are 0."""
_MIN_TOTAL_VARIANCE = 1.0
"""A table with few columns gets a larger `_COLUMN_SD`, so that their variances sum to this."""
_DRUG_SCALE, _PROTECTIVE_SLOPE = 0.6, 0.5
"""The factor on a drug column's SD; and the fall in risk on the other side of a one-sided input's median."""
_ROW_FRACTION, _MAX_ITERATIONS = 1 / 3, 100


class AdditiveTrainer:
    def __init__(self, cohort: Cohort, settings: EnsembleSettings, seed: int) -> None:
        rng = np.random.default_rng([seed, 2])
        weight = cohort.sample_weights(np.arange(len(cohort.time_steps)), int(settings.most_rows * _ROW_FRACTION), rng)
        self._sample, self._weight = cohort.time_steps.filter(weight > 0), weight[weight > 0]
        self._scaling = cohort.fit_scaling(_ASPECTS, weight > 0, rng)
        width = len(self._scaling.columns)
        self._design = np.empty((len(self._sample), 2 * width), np.float32)
        for rows, matrix in cohort.iter_matrices(weight > 0):
            self._design[rows, :width] = self._scaling(matrix)
        np.abs(self._design[:, :width], out=self._design[:, width:])
        self._means = (self._weight / self._weight.sum()).astype(np.float32) @ self._design
        self._design -= self._means
        severity = _build_severity_coefficients(cohort, self._scaling.columns)
        variance = np.average((self._design @ severity.astype(np.float32)) ** 2, weights=self._weight)
        self._prior_factor = _build_prior_factor(cohort, self._scaling.columns, severity, np.sqrt(variance) or 1)
        self._prior_mean = np.append(_SEVERITY_MEAN / _SEVERITY_SD, np.zeros(self._prior_factor.shape[1] - 1))

    def fit_fold(self, fold: int, on_progress: ProgressCallback) -> AdditiveModel:
        is_training, target = self._sample["fold"].to_numpy() != fold, self._sample["target"].to_numpy()
        is_case, weight = is_training & self._sample["label"].to_numpy(), is_training * self._weight
        # A stay's time steps are highly correlated, so the positive ones count as one observation for each stay.
        case_count = self._sample["stay"].filter(is_case).n_unique()
        weight *= case_count / weight[is_case].sum() if case_count else 0
        start, intercept_scale = logit(np.average(target, weights=self._weight)), 3 / np.sqrt(case_count + 1)

        def compute_cost(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            """Return the negative log posterior and its gradient. `parameters[1:]` are standard normal a priori."""
            on_progress(0)  # raises after an interrupt
            coefficients = (self._prior_factor @ (self._prior_mean + parameters[1:])).astype(np.float32)
            log_odds = (self._design @ coefficients).astype(np.float64) + start + intercept_scale * parameters[0]
            residual = weight * (expit(log_odds) - target)
            gradient = (residual.astype(np.float32) @ self._design) @ self._prior_factor + parameters[1:]
            cost = weight @ (np.logaddexp(0, log_odds) - target * log_odds) + parameters[1:] @ parameters[1:] / 2
            return cost, np.append(intercept_scale * residual.sum(), gradient)

        options = {"maxiter": _MAX_ITERATIONS, "ftol": 2e-5}
        initial = np.zeros(1 + self._prior_factor.shape[1])
        parameters = minimize(compute_cost, initial, jac=True, method="L-BFGS-B", options=options).x
        coefficients = self._prior_factor @ (self._prior_mean + parameters[1:])
        (slope, curvature), offset = coefficients.reshape(2, -1), (coefficients * self._means).reshape(2, -1).sum(0)
        scores, unknown = (
            slope * z + curvature * np.abs(z) - offset for z in (self._scaling.scores.T, self._scaling.unknown)
        )
        functions = replace(self._scaling, scores=np.ascontiguousarray(scores.T), unknown=unknown)
        return AdditiveModel(functions, float(start + intercept_scale * parameters[0]))

    def fit_final(self, folds: Iterable[AdditiveModel], on_progress: ProgressCallback) -> AdditiveModel:
        return self.fit_fold(-1, on_progress)


def _build_severity_coefficients(cohort: Cohort, columns: np.ndarray) -> np.ndarray:
    """Return the severity score's coefficients of z, and then of |z|, for `columns`."""
    inputs, priors = cohort.inputs, cohort.priors
    input_types, aspects = inputs.column_types[columns], inputs.column_aspects[columns]
    aspect_weights = [_SEVERITY_WEIGHTS[key].get(name, (0, 0)) for key, name in zip(input_types, aspects, strict=True)]
    low, high = np.transpose(aspect_weights) * [priors.low[columns], priors.high[columns]]
    direction = priors.direction[columns]
    low, high = low - _PROTECTIVE_SLOPE * high * (direction > 0), high - _PROTECTIVE_SLOPE * low * (direction < 0)
    return np.append(high - low, high + low) / 2  # high * max(z, 0) + low * max(-z, 0)


def _build_prior_factor(
    cohort: Cohort, columns: np.ndarray, severity: np.ndarray, severity_sd: float
) -> sparse.csr_array:
    """Return F such that F @ F.T is the prior covariance of the coefficients. Its first column scales `severity`."""
    inputs, is_drug = cohort.inputs, cohort.inputs.column_types[columns] == DRUG
    input_index = np.tile(np.unique(inputs.column_names[columns], return_inverse=True)[1], 2)
    column_sd = _COLUMN_SD * cohort.priors.importance[columns] * np.where(is_drug, _DRUG_SCALE, 1)
    column_sd *= np.sqrt(max(1, _MIN_TOTAL_VARIANCE / (column_sd @ column_sd)))
    levels = [
        sparse.csr_array(_SEVERITY_SD / severity_sd * severity[:, None]),
        sparse.csr_array((_INPUT_SD * severity, (np.arange(len(severity)), input_index))),
        sparse.diags_array(np.tile(column_sd, 2)),
    ]
    return sparse.hstack(levels, format="csr")
