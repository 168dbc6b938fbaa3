"""Each vital sign's mean and SD by age: a healthy reference, updated with the training patients."""

from dataclasses import dataclass
from typing import Self

import numpy as np

BY_AGE = ["systolic_pressure", "diastolic_pressure", "heart_rate", "respiratory_rate"]
_OLDEST, _POINTS = 18, 121
_BANDWIDTH = 0.15
"""Of the Gaussian kernel over sqrt(age in years): a few weeks at birth, and one year at age 12."""
_REFERENCE_STAYS = 10
"""The reference counts as this many stays at each age."""

# Fleming et al. 2011: the middle of each age band, and its centiles 10, 50 and 90.
_RATE_YEARS = [0, 0.125, 0.375, 0.625, 0.875, 1.25, 1.75, 2.5, 3.5, 5, 7, 10, 13.5, 16.5]
_RATES = {
    "heart_rate": [
        [107, 123, 120, 114, 109, 103, 98, 92, 86, 81, 74, 67, 62, 58],
        [127, 143, 140, 134, 128, 123, 116, 110, 104, 98, 91, 84, 78, 73],
        [148, 164, 159, 152, 145, 140, 135, 128, 123, 117, 111, 103, 96, 92],
    ],
    "respiratory_rate": [
        [34, 34, 33, 31, 30, 28, 25, 22, 21, 20, 18, 16, 15, 13],
        [43, 43, 41, 39, 37, 35, 31, 28, 25, 23, 21, 19, 18, 16],
        [57, 57, 55, 52, 50, 46, 40, 34, 29, 27, 24, 22, 21, 19],
    ],
}
# The mean of boys and girls. Gemelli et al. 1990 by month, then the NHLBI's Fourth Report as a polynomial in age - 10.
_INFANT_YEARS = np.array([1, 3, 6, 9]) / 12
_PRESSURES = {
    "systolic_pressure": ([83, 90.5, 94, 96.5], [102.104, 1.88407, 0.06687, -0.0027, -0.00097], 10.6),
    "diastolic_pressure": ([46, 54.5, 57, 58.5], [60.75864, 0.84808, -0.04339, 0.010675, -0.00046], 11.3),
}


def compute_reference(years: np.ndarray) -> np.ndarray:
    """Return the healthy reference at the ages `years`, as [(mean, SD), vital, age]."""
    curves = {}
    for name, (infants, polynomial, sd) in _PRESSURES.items():
        # The two sources disagree at one year, so a line joins 9 months to 3 years.
        children = np.arange(3, 18)
        means = [*infants, *np.polynomial.polynomial.polyval(children - 10, polynomial)]
        curves[name] = np.interp(years, [*_INFANT_YEARS, *children], means), np.full(len(years), sd)
    for name, centiles in _RATES.items():
        low, median, high = (np.interp(years, _RATE_YEARS, curve) for curve in centiles)
        curves[name] = median, (high - low) / 2.563
    return np.array([curves[name] for name in BY_AGE]).swapaxes(0, 1)


@dataclass(frozen=True)
class AgeCurves:
    years: np.ndarray
    mean: np.ndarray
    """[vital, age]"""
    sd: np.ndarray

    @classmethod
    def fit(cls, years: np.ndarray, vitals: np.ndarray, stay: np.ndarray) -> Self:
        """Fit to `vitals` [row, vital]. Each stay has a total weight of 1, so frequent charting does not dominate."""
        roots = np.linspace(0, np.sqrt(_OLDEST), _POINTS)
        healthy = cls(roots**2, *compute_reference(roots**2))
        point = np.clip(np.round(np.sqrt(years) / roots[1]), 0, _POINTS - 1).astype(int)
        kernel = np.exp(-0.5 * ((roots[:, None] - roots) / _BANDWIDTH) ** 2)
        mean, sd = healthy.mean.copy(), healthy.sd.copy()
        for vital, z in enumerate(healthy.compute_z_scores(years, vitals).clip(-6, 6).T):
            is_observed = ~np.isnan(z)
            weight = 1 / np.bincount(stay[is_observed])[stay[is_observed]]
            stays, total, squares = (
                kernel @ np.bincount(point[is_observed], weight * z[is_observed] ** power, _POINTS)
                for power in range(3)
            )
            shift = total / (stays + _REFERENCE_STAYS)
            mean[vital] += shift * healthy.sd[vital]
            sd[vital] *= np.sqrt((squares + _REFERENCE_STAYS) / (stays + _REFERENCE_STAYS) - shift**2)
        return cls(healthy.years, mean, sd)

    def compute_z_scores(self, years: np.ndarray, vitals: np.ndarray) -> np.ndarray:
        mean, sd = (
            np.column_stack([np.interp(years, self.years, curve) for curve in curves])
            for curves in (self.mean, self.sd)
        )
        return (vitals - mean) / sd
