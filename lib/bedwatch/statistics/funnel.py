"""Control limits for the ratios of observed to expected counts of several providers, allowing for overdispersion.

In control, a provider's count is Poisson, and its true ratio is gamma distributed around a common centre.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import optimize, special

MIN_PROVIDERS = 5
"""With fewer providers, or fewer events than this, neither the centre nor the variation is estimated."""
_CLIP = 1.5
_CLIPPED_VARIANCE = 0.77847
"""The mean square of a standard normal variable that is clipped to within _CLIP of 0."""
_MIN_VARIATION, _MAX_VARIATION = 1e-3, 1
"""Beyond 1 the gamma distribution is so skewed that the residuals grow again, and the estimate is not unique."""
_MAX_ITERATIONS = 20


@dataclass(frozen=True)
class Funnel:
    centre: float = 1
    variation: float = 0
    """The coefficient of variation of the providers' true ratios."""
    provider_count: int = 0
    """The providers that the two were estimated from."""

    @classmethod
    def fit(cls, observed: np.ndarray, expected: np.ndarray) -> Self:
        """Estimate the centre and variation by Huber's proposal 2, so that an outlier does not widen its own limits."""
        if min(len(observed), observed.sum()) < MIN_PROVIDERS:
            return cls()
        centre, variation = observed.sum() / expected.sum(), _MIN_VARIATION

        def compute_residuals(centre: float, variation: float) -> np.ndarray:
            """Return each count's normal score, from its mid-p value, clipped to within _CLIP."""
            size, probability = _get_parameters(centre * expected, variation)
            below = np.where(observed > 0, special.betainc(size, observed, probability), 0)
            return special.ndtri((below + special.betainc(size, observed + 1, probability)) / 2).clip(-_CLIP, _CLIP)

        def sum_residuals(log_centre: float) -> float:
            weights = (1 / (centre * expected) + variation**2) ** -0.5
            return weights @ compute_residuals(np.exp(log_centre), variation)

        def compute_excess_variance(variation: float) -> float:
            return np.sum(compute_residuals(centre, variation) ** 2) - (len(observed) - 1) * _CLIPPED_VARIANCE

        for _ in range(_MAX_ITERATIONS):
            previous_variation, log_centre = variation, np.log(centre)
            centre = np.exp(optimize.brentq(sum_residuals, log_centre - 20, log_centre + 20, xtol=1e-4))
            if compute_excess_variance(_MIN_VARIATION) <= 0:
                return cls(float(centre), 0, len(observed))
            if compute_excess_variance(variation := _MAX_VARIATION) < 0:
                variation = optimize.brentq(compute_excess_variance, _MIN_VARIATION, _MAX_VARIATION, xtol=1e-4)
            if abs(variation - previous_variation) < 1e-3:
                break
        return cls(float(centre), float(variation), len(observed))

    def compute_limits(self, expected: np.ndarray, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper ratios that a provider in control reaches with probability under 1 - `coverage`.

        The limits are interpolated between whole counts. A lower limit is negative where no count is that unlikely.
        """
        from scipy import stats  # slow to import, and `monitor` imports this module without using it

        tail, variation = (1 - coverage) / 2, self.variation
        if variation:  # as in a prediction interval of a meta-analysis, since the variation is itself an estimate
            variation *= stats.t.ppf(tail, self.provider_count - 2) / stats.norm.ppf(tail)
        parameters = _get_parameters(self.centre * expected, np.clip(variation, _MIN_VARIATION, _MAX_VARIATION))

        def interpolate_quantile(probability: float) -> np.ndarray:
            count = stats.nbinom.ppf(probability, *parameters)
            return count - (stats.nbinom.cdf(count, *parameters) - probability) / stats.nbinom.pmf(count, *parameters)

        return interpolate_quantile(tail) / expected, (interpolate_quantile(1 - tail) + 1) / expected


def _get_parameters(mean: np.ndarray, variation: float) -> tuple[float, np.ndarray]:
    """Return the size and the probability of the negative binomial distribution of counts."""
    return variation**-2, 1 / (1 + mean * variation**2)
