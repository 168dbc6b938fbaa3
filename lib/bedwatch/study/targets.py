"""The prediction target of a model."""

from dataclasses import dataclass

from bedwatch.schemas import DEATH


@dataclass(frozen=True)
class Target:
    """Any of `outcomes` within `horizon_hours`, or in the rest of the stay if that is None."""

    outcomes: tuple[str, ...] = (DEATH,)
    horizon_hours: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "outcomes", tuple(dict.fromkeys(self.outcomes)))

    @property
    def is_death_in_hospital(self) -> bool:
        return (*self.outcomes, self.horizon_hours) == (DEATH, None)

    def is_equivalent(self, other: Target) -> bool:
        """Whether both have the same outcomes, in any order, and the same horizon."""
        return (set(self.outcomes), self.horizon_hours) == (set(other.outcomes), other.horizon_hours)
