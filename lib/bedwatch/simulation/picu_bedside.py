"""Simulated inputs of the severity scores and outcome definitions, which are charted as clinical events."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.special import expit

from bedwatch.simulation.picu_cohort import Course, Stays
from bedwatch.simulation.picu_measurements import AGES, CHARTED, UNITS

_INFUSION_MEDIANS = {"dopamine": 6.0, "epinephrine": 0.07, "norepinephrine": 0.08}
_EVENT_UNITS = {
    "Respiratory Support Level": None,
    "FiO2": "%",
    "SpO2": "%",
    "Fixed Pupils": None,
    "Urine Output": "mL",
    "Weight": "kg",
    "Elective Admission": None,
    "Procedure Recovery": None,
    "Diagnosis Risk Tier": None,
    "Blood Culture": None,
    **{f"{drug.title()} Rate": "mcg/kg/min" for drug in _INFUSION_MEDIANS},
}
EVENT_NAMES = [*(test.name for test in CHARTED), *_EVENT_UNITS]
ALL_UNITS = list(dict.fromkeys([*UNITS, *filter(None, _EVENT_UNITS.values())]))
_WEIGHTS_KG = [3.4, 4.9, 8.3, 10.2, 13, 18, 32, 48, 61, 67]
_CULTURED_DRUGS = ("ceftriaxone", "cefotaxime", "vancomycin")
_URINE_HOURS = 6


class BedsideEvents:
    """Rows as from `Measurements`, with `code` an index into EVENT_NAMES and `unit` into ALL_UNITS."""

    def __init__(self, stays: Stays, course: Course, rng: np.random.Generator) -> None:
        self._stays, self._course, self._rng = stays, course, rng
        self._weight = np.interp(stays.age_years, AGES, _WEIGHTS_KG) * rng.lognormal(0, 0.12, len(stays))

    def iter_rounds(self) -> Iterator[pl.DataFrame]:
        course, rng = self._course, self._rng
        is_change = course.moved | (course.on_ventilator != np.roll(course.on_ventilator, 1))
        rounds = np.flatnonzero(
            course.in_icu & (is_change | (course.hour % np.where(course.on_ventilator, 4, 24) == 0))
        )
        stay, severity, is_ventilated = course.stay[rounds], course.severity[rounds], course.on_ventilator[rounds]
        observed = course.draw_times(self._stays, rounds, rng)
        lung_injury = severity + rng.normal(size=len(self._stays))[stay]
        on_oxygen = is_ventilated | (lung_injury > 1)
        fio2 = np.where(on_oxygen, 21 + 79 * expit(0.6 * lung_injury - np.where(is_ventilated, 2, 3.3)), 21)
        spo2 = np.clip(rng.normal(97 - 0.8 * lung_injury, 2), 60, 100)
        yield _build_rows("Respiratory Support Level", stay, observed, np.where(is_ventilated, 3, on_oxygen))
        yield _build_rows("FiO2", stay, observed, fio2.round())
        yield _build_rows("SpO2", stay, observed, spo2.round())
        yield _build_rows("Fixed Pupils", stay, observed, 2 * (is_ventilated & (rng.normal(severity, 0.3) > 3.3)))

        rounds = np.flatnonzero(course.in_icu & (course.hour % _URINE_HOURS == _URINE_HOURS - 1))
        stay = course.stay[rounds]
        hourly = self._weight[stay] * rng.lognormal(0.35 - 0.25 * course.severity[rounds], 0.35)
        volume = np.minimum(hourly * _URINE_HOURS, 3000).round()
        yield _build_rows("Urine Output", stay, course.draw_times(self._stays, rounds, rng), volume)

    def iter_admission_facts(self) -> Iterator[pl.DataFrame]:
        stays, rng = self._stays, self._rng
        stay = np.arange(len(stays))
        is_elective = rng.random(len(stays)) < expit(-1 - 0.5 * stays.acuity)
        procedure = is_elective * rng.choice(4, len(stays), p=[0.2, 0.2, 0.1, 0.5])
        # Tier 1 is that of the low-risk diagnoses, and 0 that of all unlisted ones.
        tier = np.array([1, 0, 2, 3])[np.digitize(rng.normal(0.5 * stays.acuity), [-0.9, 1.5, 2])]
        yield _build_rows("Weight", stay, stays.admitted, self._weight.round(1))
        yield _build_rows("Elective Admission", stay, stays.admitted, is_elective)
        yield _build_rows("Procedure Recovery", stay, stays.admitted, procedure)
        yield _build_rows("Diagnosis Risk Tier", stay, stays.admitted, tier)

    def iter_order_events(self, orders: pl.DataFrame, drugs: list[str]) -> Iterator[pl.DataFrame]:
        """Yield the rates and cultures that go with `orders`, whose `drug` is an index into `drugs`."""
        for drug, median in _INFUSION_MEDIANS.items():
            stay, started = orders.filter(drug=drugs.index(drug), kind="infusion").select("stay", "started")
            rate = median * self._rng.lognormal(0.25 * self._stays.acuity[stay], 0.45)
            yield _build_rows(f"{drug.title()} Rate", stay.to_numpy(), started.to_numpy(), rate.round(3))
        treated = orders.filter(pl.col("drug").is_in([drugs.index(drug) for drug in _CULTURED_DRUGS]))
        stay, entered = treated.filter(self._rng.random(len(treated)) < 0.5).select("stay", "entered")
        yield _build_rows("Blood Culture", stay.to_numpy(), entered.to_numpy(), np.ones(len(stay)))


def _build_rows(name: str, stay: np.ndarray, observed: np.ndarray, value: np.ndarray) -> pl.DataFrame:
    unit = ALL_UNITS.index(spelling) if (spelling := _EVENT_UNITS[name]) else None
    return pl.DataFrame({"stay": stay, "value": value.astype(np.float64)}).with_columns(
        unit=pl.lit(unit, pl.Int64), code=EVENT_NAMES.index(name), observed=observed, verified=observed
    )
