"""Simulated children on general wards: demographics, transfers and critical events.

Age, sex, length of stay, readmissions and the numbers of critical records follow Jeon et al. 2024.
The rest is invented.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

PAPER_STAY_COUNT = 22_184
_EVENTS_PER_STAY = {"cpr": 29 / PAPER_STAY_COUNT, "icu_transfer": 38 / PAPER_STAY_COUNT, "death": 25 / PAPER_STAY_COUNT}
"""The paper counts records, not events. These rates reproduce its record counts of 261, 238 and 141."""
_SUDDEN_FRACTION = {"cpr": 0.3, "icu_transfer": 0.1, "death": 0.05}
_FIRST_DAY, _DAY_COUNT = np.datetime64("2020-01-01", "s").astype(np.int64), 1095
_AGE_QUARTILE_MONTHS = [0, 23, 69, 135, 215]
_READMISSION_RATE = 1 - 13_787 / PAPER_STAY_COUNT


@dataclass(frozen=True)
class Child:
    patient: int
    hospital: int
    male: bool
    born: int
    """Seconds since 1970."""


@dataclass(frozen=True)
class Admission:
    number: int
    child: Child
    start: int
    hours: float
    disposition: str
    moves: list[tuple[float, str, bool]]
    """(hours since admission, unit, is planned) for each transfer."""
    event: str | None
    event_hours: float
    decline_hours: float
    """How long before the event the vital signs start to deteriorate; 0 for a sudden event."""

    @property
    def age_years(self) -> float:
        return (self.start - self.child.born) / (365.25 * 86_400)

    @classmethod
    def draw(
        cls, number: int, previous: Self | None, hospital_count: int, event_factor: float, rng: np.random.Generator
    ) -> Self:
        if previous and previous.disposition != "Died" and previous.age_years < 17 and rng.random() < _READMISSION_RATE:
            child, start = previous.child, previous.start + round((previous.hours + rng.uniform(48, 2000)) * 3600)
        else:
            start = int(_FIRST_DAY + rng.integers(_DAY_COUNT * 86_400))
            months = np.interp(rng.random(), np.linspace(0, 1, 5), _AGE_QUARTILE_MONTHS)
            child = Child(
                number,
                int(rng.integers(hospital_count)) + 1,
                bool(rng.random() < 0.572),
                start - round(months * 30.4375 * 86_400),
            )
        hours = float(np.clip(rng.lognormal(np.log(80), 1.0), 6, 3000))
        arrival = rng.uniform(1, 5) * (rng.random() < 0.35)
        moves = [(0.0, "Emergency", False)] * (arrival > 0) + [(arrival, "Ward", False)]
        disposition = "Transferred" if rng.random() < 0.02 else "Discharged"

        probabilities = np.array(list(_EVENTS_PER_STAY.values())) * event_factor
        event = [*_EVENTS_PER_STAY, None][np.searchsorted(np.cumsum(probabilities), rng.random())]
        event_hours = arrival + 1 + 2 * hours * rng.random()
        if event == "death" or (event == "cpr" and rng.random() < 0.1):
            hours, disposition = event_hours + 0.7 * (event == "cpr"), "Died"
        elif event:
            return_hours = event_hours + 1 + rng.lognormal(np.log(70), 0.7)
            moves += [(event_hours + 0.7 * (event == "cpr"), "PICU", False), (return_hours, "Ward", False)]
            hours += return_hours
        elif hours > 70 and rng.random() < 0.1:  # an operation, and a night in intensive care
            moves += [(20, "Operating theatre", True), (24, "PICU", True), (48, "Ward", False)]
        decline = rng.uniform(3, 14) if event and rng.random() > _SUDDEN_FRACTION[event] else 0
        return cls(number, child, start, hours, disposition, moves, event, event_hours, decline)
