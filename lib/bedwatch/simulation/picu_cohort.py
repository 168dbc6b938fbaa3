"""Simulated children in intensive care: demographics, length of stay and hourly latent severity.

The cohort's figures follow Table 1 of Patel et al. 2022. All else is invented to be plausible.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.signal import lfilter
from scipy.special import ndtri

DEATH_RATE = 0.018
_VENTILATION_RATE = 0.142
# A little above the paper's quartiles, because the extract rounds ages down.
_AGE_MONTHS_BY_QUANTILE = ([0, 0.02, 0.06, 0.15, 0.25, 0.5, 0.75, 1], [0.01, 0.25, 1, 8, 29, 160, 229, 263.9])
_FIRST_DAY, _DAY_COUNT = np.datetime64("2009-01-01", "s").astype(np.int64), 3652
# The correlation of the latent risk of death with acuity at admission. It bounds a model's discrimination.
_DEATH_CORRELATION = 0.5


@dataclass(frozen=True)
class Hospitals:
    stay_fraction: np.ndarray
    case_mix: np.ndarray
    charting_hours: np.ndarray
    lab_rate: np.ndarray
    """Multiplies the rate of lab orders, as `lab_delay` does their turnaround time. Both are about 1."""
    lab_delay: np.ndarray
    si_units: np.ndarray
    fahrenheit: np.ndarray
    uppercase_units: np.ndarray

    @classmethod
    def draw(cls, count: int, rng: np.random.Generator) -> Self:
        size, case_mix = rng.lognormal(0, 0.8, count), rng.normal(0, 0.15, count)
        fraction = size / size.sum()
        return cls(
            stay_fraction=fraction,
            case_mix=case_mix - case_mix @ fraction,
            charting_hours=rng.choice([1, 1, 2], count),
            lab_rate=rng.lognormal(0, 0.25, count),
            lab_delay=rng.lognormal(0, 0.3, count),
            si_units=np.arange(count) % 5 == 1,
            fahrenheit=np.arange(count) % 3 == 2,
            uppercase_units=np.arange(count) % 4 == 3,
        )


@dataclass(frozen=True)
class Stays:
    encounter: np.ndarray
    person: np.ndarray
    hospital: np.ndarray
    female: np.ndarray
    race: np.ndarray
    age_years: np.ndarray
    admitted: np.ndarray
    """Seconds since 1970. The other times are hours since then."""
    icu_from: np.ndarray
    icu_until: np.ndarray
    length: np.ndarray
    acuity: np.ndarray
    died: np.ndarray
    ventilated: np.ndarray

    def __len__(self) -> int:
        return len(self.encounter)

    @classmethod
    def draw(
        cls, offset: int, count: int, hospitals: Hospitals, ward_fraction: float, rng: np.random.Generator
    ) -> Self:
        hospital = rng.choice(len(hospitals.stay_fraction), count, p=hospitals.stay_fraction)
        acuity = rng.normal(hospitals.case_mix[hospital], 0.99)

        def draw_correlated(correlation: float) -> np.ndarray:
            return correlation * acuity + np.sqrt(1 - correlation**2) * rng.normal(size=count)

        in_icu = rng.random(count) >= ward_fraction
        died = in_icu & (draw_correlated(_DEATH_CORRELATION) > ndtri(1 - DEATH_RATE))
        ventilated = in_icu & (draw_correlated(0.7) > ndtri(1 - _VENTILATION_RATE))
        icu_hours = np.clip(53 * np.exp(1.17 * draw_correlated(0.1)), 2, 24 * 60) * in_icu
        ward_before = rng.lognormal(np.log(12), 0.9, count) * (in_icu & (rng.random(count) < 0.2))
        to_ward = ~died & (~in_icu | (rng.random(count) < 0.8))
        ward_after = to_ward * np.where(in_icu, 28 * (icu_hours / 53) ** 0.4, 48) * rng.lognormal(0, 0.8, count)
        length = np.maximum(np.round((ward_before + icu_hours + ward_after) * 60) / 60, 2)

        age_years = np.interp(rng.random(count), *_AGE_MONTHS_BY_QUANTILE) / 12
        admitted = _FIRST_DAY + 60 * rng.integers(0, _DAY_COUNT * 1440, count)
        # Some stays are readmissions of the patient at the previous index.
        index = np.arange(count)
        is_repeat = (index % 2 == 1) & (rng.random(count) < 0.12) & ~np.roll(died, 1) & (np.roll(age_years, 1) < 20)
        source = index - is_repeat
        delay = is_repeat * (np.round(length[source] * 3600).astype(np.int64) + 86_400 * rng.integers(3, 200, count))
        return cls(
            encounter=offset + index + 1,
            person=offset + source + 1,
            hospital=hospital[source],
            female=(rng.random(count) < 0.456)[source],
            race=rng.choice(
                ["African American", "Caucasian", "Other", "Unknown"], count, p=[0.275, 0.528, 0.13, 0.067]
            )[source],
            age_years=age_years[source] + delay / (365.25 * 86_400),
            admitted=admitted[source] + delay,
            icu_from=ward_before,
            icu_until=np.where(to_ward, ward_before + icu_hours, length),
            length=length,
            acuity=np.where(in_icu, acuity, 0.6 * acuity - 1.2),
            died=died,
            ventilated=ventilated,
        )


@dataclass(frozen=True)
class Course:
    """Each array has an element for each hour, whole or partial, of each stay."""

    stay: np.ndarray
    hour: np.ndarray
    severity: np.ndarray
    in_icu: np.ndarray
    on_ventilator: np.ndarray
    moved: np.ndarray
    """The first hour in hospital, in intensive care, or back on the ward."""

    @classmethod
    def draw(cls, stays: Stays, rng: np.random.Generator) -> Self:
        hours = np.ceil(stays.length).astype(np.int64)
        stay = np.repeat(np.arange(len(stays)), hours)
        hour = np.arange(len(stay)) - (np.cumsum(hours) - hours)[stay]
        start, until = stays.icu_from[stay], stays.icu_until[stay]
        in_icu = (hour + 1 > start) & (hour < until)

        decay = np.exp(-1 / 24)
        noise = lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.normal(size=len(stay)))
        end_weight = np.exp(-np.maximum(until - hour, 0) / 24)
        # Some deaths are sudden, and others follow a long decline.
        decline = stays.died * rng.exponential(1.0, len(stays))
        trend = np.where(stays.died[stay], decline[stay] * end_weight, -0.3 * end_weight)
        severity = stays.acuity[stay] * np.where(in_icu, 1, 0.6) + 0.6 * noise + trend - 0.4 * ~in_icu

        onset = stays.icu_from + (rng.random(len(stays)) < 0.3) * rng.uniform(0, 0.4, len(stays)) * (
            stays.icu_until - stays.icu_from
        )
        weaned = np.where(stays.died, np.inf, onset + 1 + 0.6 * (stays.icu_until - onset))
        on_ventilator = in_icu & stays.ventilated[stay] & (hour + 1 > onset[stay]) & (hour < weaned[stay])
        return cls(stay, hour, severity, in_icu, on_ventilator, (hour == 0) | (in_icu != np.roll(in_icu, 1)))

    def draw_times(self, stays: Stays, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw a whole minute within each hour in `indices` and before discharge, in seconds since 1970."""
        stay, hour = self.stay[indices], self.hour[indices]
        hour_fraction = rng.random(len(indices)) * np.minimum(stays.length[stay] - hour, 1)
        return stays.admitted[stay] + 60 * np.floor((hour + hour_fraction) * 60).astype(np.int64)
