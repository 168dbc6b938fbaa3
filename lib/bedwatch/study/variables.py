"""An entry of the variable dictionary."""

import re
from graphlib import CycleError, TopologicalSorter
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from bedwatch.storage.blocks import SIGNALS
from bedwatch.study.expressions import Expression, parse_expression
from bedwatch.study.patterns import Pattern
from bedwatch.study.section import Section, add_setting, format_unknown_name

Conversion = tuple[float, float]
"""A factor and an offset."""


def normalize_unit(spelling: str) -> str:
    key = re.sub(r"[\s.[\]]|\{.*?\}", "", spelling.casefold())  # UCUM writes mm[Hg] and {beats}/min
    return re.sub("\N{GREEK SMALL LETTER MU}|mc(?=[glm])", "u", key)


class Derivation(Section):
    expression: Expression
    at: list[str] = []
    """The variables whose results each trigger a value. By default all those of `expression`."""
    carry_hours: float = Field(default=6, ge=0, le=500_000)
    """The other variables take their last result, if it was observed within this time."""

    @field_validator("at", mode="before")
    @classmethod
    def _parse_names(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        if not (names := parse_expression(self.expression).names):
            raise ValueError("the expression names no variable")
        if others := [name for name in self.at if name not in names]:
            raise ValueError(f"`at` has '{others[0]}', which the expression does not name")
        return self


class Variable(Section):
    label: str
    """The clinical display name."""
    unit: str
    """The unit that values are stored in."""
    range: tuple[float, float]
    """The lowest and highest plausible value, in `unit`."""
    units: dict[str, float | Conversion] = {}
    """Other accepted units, each with the factor, or factor and offset, that converts it to `unit`."""
    self_evident: bool = False
    """The units' plausible ranges are so far apart that the unit is inferred from the value, overriding its label."""
    means_ventilation: bool = False
    """A value above zero shows that the patient is ventilated."""

    laboratory: bool = False
    """A laboratory result, which is available some time after the sample is taken."""
    blood_gas: bool = add_setting(False)
    """A laboratory result that is available within minutes."""
    sum_of: list[str] = add_setting([])
    """Where these variables are all observed at one time and this one is not, their sum counts as a result of it."""
    categories: dict[int, Pattern] = add_setting({})
    """For results that are text: each value's pattern. The first match counts."""
    derived: Derivation | None = add_setting(None)
    """Set by the study's `derived_variables`."""
    loinc: list[str] = []
    names: Pattern | None = None
    """Its common names, in lower case with underscores. `standard_codes` matches these and `loinc`."""

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.range[0] >= self.range[1]:
            raise ValueError("range must be [lowest, highest]")
        return self

    def get_conversions(self) -> dict[str, Conversion]:
        return {
            normalize_unit(unit): rule if isinstance(rule, tuple) else (rule, 0.0)
            for unit, rule in {**self.units, self.unit: 1.0}.items()
        }


def sort_derived_variables(variables: dict[str, Variable]) -> dict[str, Derivation]:
    """Return the derivations, each after those that it reads. Raises ValueError for a cycle."""
    derivations = {name: variable.derived for name, variable in variables.items() if variable.derived}
    operands = {name: parse_expression(derivation.expression).names for name, derivation in derivations.items()}
    try:
        return {name: derivations[name] for name in TopologicalSorter(operands).static_order() if name in derivations}
    except CycleError as error:
        raise ValueError(f"derived_variables: {error.args[1][0]} is derived from itself") from None


def validate_result_name(setting: str, name: str, variables: dict[str, Variable]) -> None:
    """Raise ValueError unless `name`, the value of `setting`, is a variable whose results come from tables."""
    if name not in variables:
        raise ValueError(f"{setting}: {format_unknown_name('variable', name, variables)}")
    if name in (f"monitor_{signal}" for signal in SIGNALS):
        raise ValueError(f"{setting}: {name} is computed later; only a threshold's `signal` can read monitor data")


def validate_derived_variables(variables: dict[str, Variable]) -> None:
    for name, derivation in sort_derived_variables(variables).items():
        for operand in parse_expression(derivation.expression).names:
            validate_result_name(f"derived_variables.{name}", operand, variables)
