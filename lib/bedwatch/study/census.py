"""What a census lists. `bedwatch.write_census` describes each option."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CensusOptions:
    hospital_id: str | None = None
    unit: str | None = None
    model: str | None = None
    stale_hours: float | None = None
