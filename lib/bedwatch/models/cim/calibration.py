"""Stage 2: a penalised thin-plate spline logistic regression of death on the index and the ventilation flag.

A pooled regression is fitted on all periods first. Each period's regression is then shrunk towards it, with a cross-
validated strength, so a period with few deaths stays close to the pooled fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import null_space
from scipy.special import expit

from bedwatch.models.logistic import compute_log_loss, fit_penalised_logistic

_KNOTS = 8
# A patient's rows are correlated, so terms other than the index need more shrinkage than the row count suggests.
_ROUGHNESS_AND_RIDGE = ((1e6, 1e4), (1e4, 1e3), (1e3, 100), (100, 100), (100, 10), (10, 10), (1, 10))
_PRIOR_PRECISIONS = (1e6, 300, 100, 30, 10)
"""Candidate inverse variances of a period's coefficients around the pooled ones."""
_BIN_WIDTH = 0.04
"""In SDs of the index. Rows that differ only within a bin are fitted as one weighted row, at their mean index."""


@dataclass(frozen=True)
class Spline:
    """A one-dimensional thin-plate spline: a line plus cubed distances to the knots, with linear tails."""

    standard: np.ndarray
    """The index's mean and SD."""
    knots: np.ndarray
    mixing: np.ndarray
    """[knot, term]: makes the tails linear, and the roughness the sum of squared coefficients."""

    @classmethod
    def fit(cls, index: np.ndarray, died: np.ndarray) -> Self:
        mean, sd = index.mean(), max(index.std(), 1e-6)
        # Deaths lie in the index's upper tail, so half of the knots follow them.
        quantiles = [np.quantile(values, np.linspace(0.05, 0.95, _KNOTS // 2)) for values in (index, index[died])]
        knots = np.unique(((np.concatenate(quantiles) - mean) / sd).round(1))
        linear_tails = null_space(np.stack([np.ones_like(knots), knots]))
        roughness, eigenvectors = np.linalg.eigh(linear_tails.T @ _compute_cubic_basis(knots, knots) @ linear_tails)
        return cls(np.array([mean, sd]), knots, linear_tails @ eigenvectors / np.sqrt(roughness))

    def build_design(
        self, index: np.ndarray, ventilated: np.ndarray, had_icu: np.ndarray, period: np.ndarray
    ) -> np.ndarray:
        """Return [row, term]: the intercept, the index, the other parametric terms, then the spline terms."""
        z, time = (index - self.standard[0]) / self.standard[1], np.log(period) - 2
        parametric_terms = [np.ones_like(z), z, ventilated, had_icu, time, time**2, time * z]
        return np.column_stack([*parametric_terms, _compute_cubic_basis(z, self.knots) @ self.mixing])

    def build_penalty(self, roughness: float, ridge: float, term_count: int) -> np.ndarray:
        spline_term_count = self.mixing.shape[1]
        return np.array([1e-6, 1, *[ridge] * (term_count - spline_term_count - 2), *[roughness] * spline_term_count])


@dataclass(frozen=True)
class HeldOut:
    """The inputs of stage 2 for each training row. `index` is out-of-fold."""

    index: np.ndarray
    ventilated: np.ndarray
    had_icu: np.ndarray
    period: np.ndarray
    died: np.ndarray
    fold: np.ndarray

    def merge_rows(self, bin_width: float) -> tuple[HeldOut, np.ndarray]:
        """Merge the rows that are equal except for an `index` in the same bin. Also return each merged row's count."""
        columns = (self.ventilated, self.had_icu, self.period, self.died, self.fold)
        codes = [column.astype(np.int64) for column in (*columns, (self.index - self.index.min()) / bin_width)]
        keys = np.ravel_multi_index(codes, [code.max() + 1 for code in codes])
        _, first_rows, inverse, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        return HeldOut(np.bincount(inverse, self.index) / counts, *(column[first_rows] for column in columns)), counts


@dataclass(frozen=True)
class Calibration:
    spline: Spline
    coefficients: np.ndarray
    """[period - 1, term]"""

    @classmethod
    def fit(cls, rows: HeldOut, period_count: int, fitted_periods: Sequence[int]) -> tuple[Self, float]:
        """Return the calibration and its mean held-out log loss. Only `fitted_periods` differ from the pooled fit."""
        spline = Spline.fit(rows.index, rows.died)
        rows, counts = rows.merge_rows(_BIN_WIDTH * spline.standard[1])
        design = spline.build_design(rows.index, rows.ventilated, rows.had_icu, rows.period)
        term_count = design.shape[1]
        pooled_rows, zeros = (design, rows.died, counts, rows.fold), np.zeros(term_count)
        penalties = [spline.build_penalty(roughness, ridge, term_count) for roughness, ridge in _ROUGHNESS_AND_RIDGE]
        losses = _cross_validate([pooled_rows], penalties, zeros)
        smoothness = penalties[int(np.argmin(losses))]
        pooled = fit_penalised_logistic(design, rows.died, smoothness, zeros, repeats=counts)

        period_rows = [tuple(column[rows.period == period] for column in pooled_rows) for period in fitted_periods]
        period_penalties = [
            spline.build_penalty(smoothness[-1], 0, term_count) + precision for precision in _PRIOR_PRECISIONS
        ]
        period_penalty = period_penalties[int(np.argmin(_cross_validate(period_rows, period_penalties, pooled)))]
        coefficients = np.tile(pooled, (period_count, 1))
        for period, (period_design, died, repeats, _) in zip(fitted_periods, period_rows, strict=True):
            coefficients[period - 1] = fit_penalised_logistic(
                period_design, died, period_penalty, pooled, repeats=repeats
            )
        return cls(spline, coefficients), float(np.min(losses)) / int(counts.sum())

    def predict_risk(
        self, index: np.ndarray, ventilated: np.ndarray, had_icu: np.ndarray, period: np.ndarray
    ) -> np.ndarray:
        return expit(self.predict_log_odds(index, ventilated, had_icu, period))

    def predict_log_odds(
        self, index: np.ndarray, ventilated: np.ndarray, had_icu: np.ndarray, period: np.ndarray
    ) -> np.ndarray:
        return (self.spline.build_design(index, ventilated, had_icu, period) * self.coefficients[period - 1]).sum(1)


def _compute_cubic_basis(points: np.ndarray, knots: np.ndarray) -> np.ndarray:
    distance = np.abs(points[:, None] - knots)
    return distance * distance * distance / 12


def _cross_validate(
    datasets: Sequence[tuple[np.ndarray, ...]], penalties: Sequence[np.ndarray], prior: np.ndarray
) -> np.ndarray:
    """Return each penalty's held-out log loss, summed over `datasets` of (design, outcome, row count, fold)."""
    losses = np.zeros(len(penalties))
    for design, died, counts, fold in datasets:
        for is_held_out in fold == np.unique(fold)[:, None]:
            training_rows, coefficients = (np.asfortranarray(design[~is_held_out]), died[~is_held_out]), None
            for index, penalty in enumerate(penalties):
                coefficients = fit_penalised_logistic(
                    *training_rows, penalty, prior, coefficients, counts[~is_held_out]
                )
                log_odds = design[is_held_out] @ coefficients
                losses[index] += compute_log_loss(log_odds, died[is_held_out], counts[is_held_out])
    return losses
