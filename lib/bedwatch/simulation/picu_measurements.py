"""Simulated vital signs and labs: functions of age, latent severity and a random effect for each stay."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from bedwatch.simulation.picu_cohort import Course, Hospitals, Stays

# Medians by age in years: rates after Fleming et al. 2011, pressures after Gemelli et al. 1990 and the NHLBI's report.
AGES = [0, 0.125, 0.625, 1.25, 2.5, 5, 10, 13.5, 16.5, 22]


@dataclass(frozen=True)
class Test:
    name: str
    unit: str | None
    normal: float | list[float]
    """The median in health, or one for each of AGES."""
    effect: float
    """The change in its logarithm for one SD of severity."""
    spread: float
    decimals: int = 0
    si: tuple[str, float] | None = None
    """The unit in hospitals that use SI, and the factor to it."""
    limits: tuple[float, float] = (0, np.inf)
    offset: float = 0
    """Subtracted from the log-normal draw, for values that can be negative."""


VITALS = [
    Test("Heart Rate", "bpm", [127, 143, 134, 123, 110, 98, 84, 78, 73, 72], 0.06, 0.12, limits=(20, 280)),
    Test("Respiratory Rate", "br/min", [45, 43, 39, 35, 28, 23, 19, 18, 16, 15], 0.07, 0.18, limits=(4, 120)),
    Test("Blood Pressure Systolic", "mmHg", [72, 85, 95, 92, 90, 95, 102, 109, 114, 118], -0.04, 0.10),
    Test("Blood Pressure Diastolic", "mmHg", [42, 47, 56, 50, 48, 54, 61, 63, 66, 70], -0.05, 0.14),
    Test("Temperature", "degC", 37.0, 0.003, 0.013, 1),
    Test("Glasgow Coma Score", None, 15.5, -0.13, 0.12, limits=(3, 15)),
    Test("Pain Score", None, 2, 0.0, 0.7, limits=(0, 10)),
]
VENTILATOR = [
    Test("PEEP", "cmH2O", 5, 0.12, 0.2, limits=(2, 24)),
    Test("Peak Inspiratory Pressure", "cmH2O", 18, 0.1, 0.2, limits=(8, 60)),
]


@dataclass(frozen=True)
class Panel:
    on_arrival: float
    """The probability that it is ordered on arrival in intensive care."""
    daily: float
    delay_hours: float
    tests: list[Test]


_KPA, _GRAMS, _BILIRUBIN = ("kPa", 1 / 7.50062), ("g/L", 10), ("umol/L", 17.104)
_CREATININE = [0.6, 0.3, 0.25, 0.28, 0.32, 0.4, 0.53, 0.65, 0.8, 0.85]
_WHITE_CELLS = [16, 12, 11, 11, 10, 9, 8.5, 8.5, 8.5, 8.5]
_TOTAL_BILIRUBIN = [5, 1.5, 0.5, 0.4, 0.4, 0.4, 0.5, 0.6, 0.6, 0.6]
_INDIRECT_BILIRUBIN = [4.8, 1.3, 0.3, 0.25, 0.25, 0.25, 0.3, 0.4, 0.4, 0.4]
PANELS = [
    Panel(0.4, 1.2, 0.2, [
        Test("pH, Arterial", None, 7.39, -0.004, 0.007, 2),
        Test("PCO2, Arterial", "mmHg", 40, 0.05, 0.17, 0, _KPA),
        Test("PO2, Arterial", "mmHg", 100, -0.08, 0.33, 0, _KPA, (20, 600)),
        Test("Bicarbonate", "mEq/L", 24, -0.06, 0.14, 0, ("mmol/L", 1), (3, 55)),
        Test("Base Excess", "mmol/L", 40, -0.04, 0.08, 1, offset=40),
        Test("Lactate, Arterial", "mmol/L", 1.3, 0.3, 0.45, 1, limits=(0.3, 30)),
        Test("Calcium, Ionized", "mg/dL", 4.8, -0.015, 0.07, 1, ("mmol/L", 0.2495)),
    ]),
    Panel(1.0, 1.4, 1.0, [
        Test("Sodium, Serum", "mEq/L", 139, 0.005, 0.027, 0, ("mmol/L", 1)),
        Test("Potassium, Serum", "mEq/L", [5, 4.9, 4.6, 4.4, 4.2, 4.1, 4, 4, 4, 4], 0.015, 0.12, 1, ("mmol/L", 1)),
        Test("Chloride, Serum", "mEq/L", 104, 0.008, 0.04, 0, ("mmol/L", 1)),
        Test("Calcium, Serum", "mg/dL", 9.1, -0.025, 0.07, 1, ("mmol/L", 1 / 4.008)),
        Test("Glucose, Serum", "mg/dL", 108, 0.09, 0.28, 0, ("mmol/L", 1 / 18.016)),
        Test("Blood Urea Nitrogen", "mg/dL", 11, 0.18, 0.45, 0, ("mmol/L", 1 / 2.801), (2, 250)),
        Test("Creatinine, Serum", "mg/dL", _CREATININE, 0.15, 0.3, 2, ("umol/L", 88.4)),
    ]),
    Panel(0.85, 0.9, 0.8, [
        Test("White Blood Cell Count", "K/uL", _WHITE_CELLS, 0.1, 0.42, 1, ("10^9/L", 1)),
        Test("Platelet Count", "K/uL", 260, -0.18, 0.38, 0, ("10^9/L", 1), (3, 1500)),
        Test("Hemoglobin", "g/dL", [16, 12, 11, 11.5, 11.8, 12, 12.5, 13, 13, 13], -0.05, 0.14, 1, _GRAMS, (3, 24)),
        Test("Hematocrit", "%", [48, 36, 33, 34, 35, 36, 37, 39, 39, 39], -0.05, 0.14, 1, limits=(9, 72)),
    ]),
    Panel(0.45, 0.3, 1.5, [
        Test("Albumin, Serum", "g/dL", 3.6, -0.07, 0.15, 1, _GRAMS, (1, 6)),
        Test("Protein Total, Serum", "g/dL", 6.3, -0.05, 0.13, 1, _GRAMS),
        Test("Alanine Aminotransferase", "U/L", 28, 0.35, 0.75, limits=(3, 20_000)),
        Test("Aspartate Aminotransferase", "U/L", 35, 0.4, 0.7, limits=(3, 20_000)),
        Test("Bilirubin Total", "mg/dL", _TOTAL_BILIRUBIN, 0.18, 0.55, 1, _BILIRUBIN, (0.1, 50)),
        Test("Bilirubin Direct", "mg/dL", 0.18, 0.25, 0.55, 2, _BILIRUBIN),
        Test("Bilirubin Indirect", "mg/dL", _INDIRECT_BILIRUBIN, 0.14, 0.55, 2, _BILIRUBIN, (0, 45)),
    ]),
    Panel(0.35, 0.25, 1.2, [
        Test("Partial Thromboplastin Time", "sec", 31, 0.09, 0.2, 1, limits=(15, 200)),
        Test("Prothrombin Time", "sec", 13.5, 0.07, 0.14, 1),
        Test("INR", None, 1.15, 0.08, 0.15, 2, limits=(0.7, 15)),
        Test("Fibrinogen", "mg/dL", 290, -0.1, 0.35, 0, ("g/L", 0.01), (30, 1500)),
    ]),
    Panel(0.25, 0.15, 0.5, [Test("Lactate, Venous", "mmol/L", 1.6, 0.28, 0.45, 1, limits=(0.3, 30))]),
]  # fmt: skip
CHARTED = [*VITALS, *VENTILATOR]
LABS = [test for panel in PANELS for test in panel.tests]
_SPELLINGS = [unit for test in (*CHARTED, *LABS) for unit in (test.unit, test.si and test.si[0]) if unit] + ["degF"]
UNITS = sorted({*_SPELLINGS, *(unit.upper() for unit in _SPELLINGS)})


class Measurements:
    """Rows with `stay`, `code` (an index into CHARTED or LABS), `value`, `unit` (into UNITS) and times in seconds."""

    def __init__(self, hospitals: Hospitals, stays: Stays, course: Course, rng: np.random.Generator) -> None:
        self._hospitals, self._stays, self._course, self._rng = hospitals, stays, course, rng
        self._hospital = stays.hospital[course.stay]

    def iter_charted(self) -> Iterator[pl.DataFrame]:
        course, rng = self._course, self._rng
        interval = np.where(course.in_icu, self._hospitals.charting_hours[self._hospital], 4)
        rounds = np.flatnonzero(course.moved | (course.hour % interval == 0))
        observed = course.draw_times(self._stays, rounds, rng)
        verified = observed + 60 * rng.exponential(8, len(rounds)).astype(np.int64)
        for code, test in enumerate(CHARTED):
            probability = {"Temperature": 0.6, "Glasgow Coma Score": 0.35, "Pain Score": 0.1}.get(test.name, 0.98)
            mask = course.on_ventilator[rounds] if test in VENTILATOR else rng.random(len(rounds)) < probability
            yield self._draw_results(test, code, rounds[mask]).with_columns(
                observed=observed[mask], verified=verified[mask]
            )

    def iter_labs(self) -> Iterator[pl.DataFrame]:
        course, rng = self._course, self._rng
        order_rate = (
            self._hospitals.lab_rate[self._hospital] * np.exp(0.35 * course.severity) * np.where(course.in_icu, 1, 0.4)
        )
        for panel_index, panel in enumerate(PANELS):
            # Every transfer has a basic panel, because the extract shows the care setting through lab orders.
            on_transfer = 1.0 if panel.on_arrival == 1 else panel.on_arrival * order_rate
            orders = np.flatnonzero(
                rng.random(len(order_rate)) < np.where(course.moved, on_transfer, panel.daily / 24 * order_rate)
            )
            drawn = course.draw_times(self._stays, orders, rng)
            delay = (
                panel.delay_hours
                * self._hospitals.lab_delay[self._hospital[orders]]
                * rng.lognormal(0, 0.6, len(orders))
            )
            verified = drawn + 60 * np.ceil(delay * 60).astype(np.int64)
            for test in panel.tests:
                yield self._draw_results(test, LABS.index(test), orders).with_columns(
                    observed=drawn, verified=verified, in_icu=course.in_icu[orders], panel=panel_index
                )

    def _draw_results(self, test: Test, code: int, indices: np.ndarray) -> pl.DataFrame:
        hospitals, rng = self._hospitals, self._rng
        stay, hospital = self._course.stay[indices], self._hospital[indices]
        normal = np.interp(self._stays.age_years, AGES, np.broadcast_to(test.normal, len(AGES)))[stay]
        # Most of the variance is between stays, so repeating a test does not average it away.
        noise = 0.8 * rng.normal(size=len(self._stays))[stay] + 0.6 * rng.normal(size=len(stay))
        value = np.clip(
            normal * np.exp(test.effect * self._course.severity[indices] + test.spread * noise), *test.limits
        )
        value = (value - test.offset).round(test.decimals)

        def encode_unit(spelling: str) -> np.ndarray:
            return np.where(hospitals.uppercase_units[hospital], UNITS.index(spelling.upper()), UNITS.index(spelling))

        unit = encode_unit(test.unit) if test.unit else np.full(len(stay), -1)
        if test.si:
            is_si = hospitals.si_units[hospital]
            value = np.where(is_si, (value * test.si[1]).round(2), value)
            unit = np.where(is_si, encode_unit(test.si[0]), unit)
        if test.unit == "degC":
            is_fahrenheit = hospitals.fahrenheit[hospital]
            value = np.where(is_fahrenheit, (value * 1.8 + 32).round(1), value)
            unit = np.where(is_fahrenheit, encode_unit("degF"), unit)
        value[rng.random(len(value)) < 0.0002] = 99_999  # data entry errors
        return pl.DataFrame({"stay": stay, "value": value, "unit": unit}).with_columns(
            pl.col("unit").replace(-1, None), code=code
        )
