"""The paper's six imputers, fitted on training patients. A gap is filled from the same second alone."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bedwatch.features.stream_tables import STEP_SECONDS
from bedwatch.models.common.infants import compute_column_means
from bedwatch.models.common.trees import Trees
from bedwatch.models.deeppbs.settings import ImputerName
from bedwatch.models.interface import Parts

DRAWS = 5
"""The number of data sets in multiple imputation."""
_TREE_DEPTH = 6
_NOISE_STEPS = 997
_CLIP = 8


@dataclass(frozen=True)
class Imputer:
    centre: np.ndarray
    scale: np.ndarray
    coefficients: np.ndarray
    """[draw, signal, predictor]. A constant imputer has only intercepts."""
    noise: np.ndarray
    """[draw, step, signal]: each draw's residuals, indexed by step number so that scores are reproducible."""
    trees: Trees | None

    @classmethod
    def fit(cls, name: ImputerName, samples: np.ndarray, sizes: np.ndarray, seed: int) -> Self:
        """`samples` is [row, signal]; `sizes` holds each row's standardised gestation and weight."""
        from sklearn.linear_model import BayesianRidge
        from sklearn.tree import DecisionTreeRegressor

        centre = compute_column_means(samples)
        spread = np.sqrt(compute_column_means((samples - centre) ** 2))
        scale = np.where(spread > 1e-6, 1 / np.maximum(spread, 1e-6), 0)
        standard = np.clip((samples - centre) * scale, -_CLIP, _CLIP)
        predictors = _build_predictors(standard[:, :, None], sizes)[:, :, 0]
        rng, signals, draws = np.random.default_rng(seed), samples.shape[1], DRAWS if name == "multiple" else 1
        coefficients, noise = np.zeros((draws, signals, predictors.shape[1])), np.zeros((draws, _NOISE_STEPS, signals))
        trees = []
        for signal in range(signals):
            is_observed = ~np.isnan(samples[:, signal])
            others, values = predictors[is_observed], standard[is_observed, signal]
            others[:, [signal, signals + signal]] = 0
            if len(values) < 2:  # a signal that training never saw stays at zero
                others, values = np.zeros((2, predictors.shape[1])), np.zeros(2)
            elif name == "median":
                coefficients[:, signal, -1] = np.median(values)
            elif name == "mode":
                rounded_values, counts = np.unique(samples[is_observed, signal].round(), return_counts=True)
                coefficients[:, signal, -1] = (rounded_values[counts.argmax()] - centre[signal]) * scale[signal]
            elif name in ("bayesian_ridge", "multiple"):
                ridge = BayesianRidge(fit_intercept=False).fit(others, values)
                coefficients[:, signal] = ridge.coef_
                if name == "multiple":
                    coefficients[:, signal] = rng.multivariate_normal(ridge.coef_, ridge.sigma_, draws, method="eigh")
                    noise[:, :, signal] = rng.normal(0, ridge.alpha_**-0.5, (draws, _NOISE_STEPS))
                coefficients[:, signal, ~others.any(0)] = 0  # these predictors were always 0, so have only a prior
            if name == "tree":
                trees.append(
                    DecisionTreeRegressor(max_depth=_TREE_DEPTH, min_samples_leaf=20, random_state=seed).fit(
                        others, values
                    )
                )
        arrays = (part.astype(np.float32) for part in (centre, scale, coefficients, noise))
        return cls(*arrays, Trees.from_estimators(trees) if trees else None)  # type: ignore[call-arg, arg-type]

    @property
    def draws(self) -> int:
        return len(self.coefficients)

    def fill_gaps(self, segments: np.ndarray, sizes: np.ndarray, second: np.ndarray, draw: int = 0) -> np.ndarray:
        """Return `segments` [step, signal, second] standardized and imputed. `second` is each step's end time."""
        standard = ((segments.astype(np.float32) - self.centre[:, None]) * self.scale[:, None]).clip(-_CLIP, _CLIP)
        gaps, predictors = np.isnan(standard), _build_predictors(standard, sizes)
        if self.trees is None:
            noise = self.noise[draw, second // STEP_SECONDS % _NOISE_STEPS, :, None]
            return np.where(gaps, self.coefficients[draw] @ predictors + noise, standard)
        for signal in range(len(self.centre)):
            is_gap = gaps[:, signal]
            standard[:, signal][is_gap] = self.trees.predict_mean(
                predictors.swapaxes(1, 2)[is_gap], _TREE_DEPTH, slice(signal, signal + 1)
            )
        return standard

    def add_to_parts(self, parts: Parts) -> None:
        parts.put("imputer", **{name: value for name, value in vars(self).items() if name != "trees"})
        parts.put("imputer_trees", **(vars(self.trees) if self.trees else {}))

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        return cls(**parts.get("imputer"), trees=Trees(**trees) if (trees := parts.get("imputer_trees")) else None)


def _build_predictors(standard: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return [step, predictor, second]: the signals, their observed flags, gestation, weight and a constant."""
    steps, signals, seconds = standard.shape
    is_observed = ~np.isnan(standard)
    predictors = np.ones((steps, 2 * signals + sizes.shape[1] + 1, seconds), np.float32)
    predictors[:, :signals], predictors[:, signals : 2 * signals] = (
        np.where(is_observed, standard, np.float32(0)),
        is_observed,
    )
    predictors[:, 2 * signals : -1] = sizes[:, :, None]
    return predictors
