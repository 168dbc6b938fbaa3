"""Simulated preterm infants: demographics, length of stay and outcomes.

Gestation, weight, sex and deaths follow Feng et al. 2021. Stays are far shorter than real ones, so that a cohort's
monitor data fit a laptop. All else is invented to be plausible.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

DEATH_RATE = 65 / 285
_FIRST_DAY, _DAY_COUNT = np.datetime64("2012-01-01", "s").astype(np.int64), 2500
_SEPSIS_FROM_HOUR = 72
_SEPSIS_FRACTION = 14 / 39
"""Among infants still admitted after day 3, as in Garstman et al. 2023."""
_FIRST_SEPSIS_WITHIN_HOURS, _HOURS_BETWEEN_SEPSIS = 400, 400
TREATMENT_HOURS = 168
_DEFAULT_HOURS = 80


@dataclass(frozen=True)
class Infant:
    number: int
    hospital: int
    gestation_weeks: float
    birth_weight_g: int
    male: bool
    race: str
    frailty: float
    """About -2 to 2: a function of gestation and birth weight only, with no other information about the outcome."""
    died: bool
    admitted: int
    """Seconds since 1970."""
    age_hours: int
    seconds: int
    temperature: float
    base_excess: float
    decline_hours: float
    """How long before death the vital signs start to deteriorate; 0 for a sudden death or a survivor."""
    sepsis_hours: np.ndarray

    @classmethod
    def draw(cls, number: int, hospital_count: int, hours: float, informative: bool, rng: np.random.Generator) -> Self:
        died = bool(rng.random() < DEATH_RATE)
        gestation = float(np.clip(rng.normal(24.8, 1.6) if died else rng.normal(27.2, 2.1), 22.3, 31.9))
        weight = np.clip(680 * np.exp(0.145 * (gestation - 24.8) + rng.normal(0, 0.15)), 330, 1900)
        frailty = (26.7 - gestation) / 4.6 + (929 - weight) / 562
        stay_hours = max(hours * (rng.lognormal(-0.3, 0.65) if died else rng.lognormal(-0.02, 0.35)), min(hours, 7))
        has_signs = died and informative
        # Shorter stays start at a later age, so that as many reach day 3.
        age = round(_SEPSIS_FROM_HOUR * max(1 - hours / _DEFAULT_HOURS, 0))
        at_risk_from = _SEPSIS_FROM_HOUR - age
        intervals = rng.exponential(_HOURS_BETWEEN_SEPSIS, 40) + TREATMENT_HOURS + 48
        intervals[0] = np.clip(stay_hours - at_risk_from, 0, _FIRST_SEPSIS_WITHIN_HOURS) * rng.random()
        onsets = (at_risk_from + np.cumsum(intervals))[: 40 * (rng.random() < _SEPSIS_FRACTION)]
        return cls(
            number=number,
            hospital=int(rng.integers(hospital_count)) + 1,
            gestation_weeks=round(gestation * 7) / 7,
            birth_weight_g=int(round(weight, -1)),
            male=bool(rng.random() < 0.51),
            race=str(rng.choice(["White", "Black", "Asian", "Other"], p=[0.53, 0.41, 0.02, 0.04])),
            frailty=frailty,
            died=died,
            admitted=int(_FIRST_DAY + rng.integers(_DAY_COUNT * 86_400)),
            age_hours=age,
            seconds=round(stay_hours * 3600),
            temperature=round(rng.normal(36.4 - 0.25 * frailty - 0.2 * has_signs, 0.6), 1),
            base_excess=round(rng.normal(-4 - frailty - 2.5 * has_signs, 3.5), 1),
            decline_hours=float(rng.uniform(4, 16)) if has_signs and rng.random() < 0.75 else 0.0,
            sepsis_hours=onsets[onsets < stay_hours],
        )
