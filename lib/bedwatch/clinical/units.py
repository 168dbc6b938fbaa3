"""Conversions from a study's units to those of the thresholds."""

from functools import cache

from bedwatch.study.loading import load_default_variables
from bedwatch.study.variables import Conversion, Variable, normalize_unit


def find_unit_conversions(variables: dict[str, Variable]) -> dict[str, Conversion | None]:
    """Return the conversion to the shipped dictionary's unit, in which thresholds are, of each variable in another.

    It is None if the variable's `units` do not include that unit.
    """
    conversions: dict[str, Conversion | None] = {}
    for name, unit in _get_default_units().items():
        if name in variables and (rule := variables[name].get_conversions().get(normalize_unit(unit))) != (1, 0):
            conversions[name] = (1 / rule[0], -rule[1] / rule[0]) if rule and rule[0] else None
    return conversions


@cache
def _get_default_units() -> dict[str, str]:
    return {name: variable["unit"] for name, variable in load_default_variables().items()}
