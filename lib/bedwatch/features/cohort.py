"""The study's cohort rules, from the data available at each time step, for Arrow, Polars and NumPy columns.

Only `period_features` has care settings and incomplete periods, so the rules on those apply only to its rows.
"""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import date
from typing import Any

import pyarrow.dataset as ds

from bedwatch.study.settings import Cohort
from bedwatch.study.splits import to_midnight

COHORT_COLUMNS = ("hospital_id", "stay_id", "started_at", "age_years", "gestation_weeks", "unit_type", "had_nicu")
"""The columns that `is_scored` reads, where a table has them."""
Field = Callable[[str], Any]
"""Maps a name to its column, such as `pyarrow.dataset.field` or `polars.col`."""


def _is_in(column: Any, values: list[str]) -> Any:
    return column.isin(values) if isinstance(column, ds.Expression) else column.is_in(values)


_STAY_RULES: dict[str, tuple[str, Callable[[Any, Any], Any], str, str]] = {
    "hospitals": ("hospital_id", _is_in, "at hospital {}", "At another hospital"),
    "admitted_from": ("started_at", operator.ge, "admitted from {}", "Admitted before {}, or date unknown"),
    "admitted_before": ("started_at", operator.lt, "admitted before {}", "Admitted from {} on, or date unknown"),
    "unit_types": ("unit_type", _is_in, "admitted to {}", "Admitted to another type of unit, or unit unknown"),
    "from_years": ("age_years", operator.ge, "aged {} years or more", "Aged under {} years, or age unknown"),
    "under_years": ("age_years", operator.lt, "aged under {} years", "Aged {} years or more, or age unknown"),
    "from_gestation_weeks": (
        "gestation_weeks",
        operator.ge,
        "born at {} weeks or more",
        "Born at under {} weeks, or gestation unknown",
    ),
    "under_gestation_weeks": (
        "gestation_weeks",
        operator.lt,
        "born at under {} weeks",
        "Born at {} weeks or more, or gestation unknown",
    ),
}
"""For each setting, in the flow table's order: its column, its comparison, and who is included and excluded."""


@dataclass(frozen=True)
class StayRule:
    """A cohort rule on a column of `stays` that is known when the stay starts."""

    setting: str
    value: Any
    column: str
    compare: Callable[[Any, Any], Any]
    inclusion_label: str
    exclusion_label: str

    def match_rows(self, field: Field) -> Any:
        """Whether a row meets the rule; null or false where its column is null."""
        limit = to_midnight(self.value) if isinstance(self.value, date) else self.value
        return self.compare(field(self.column), limit)


def list_stay_rules(cohort: Cohort) -> list[StayRule]:
    """Return the rules that `cohort` sets."""
    rules = []
    for setting, (column, compare, *labels) in _STAY_RULES.items():
        if (value := getattr(cohort, setting)) not in (None, []):
            text = " or ".join(value) if isinstance(value, list) else str(value).removesuffix(".0")
            rules.append(StayRule(setting, value, column, compare, *(label.format(text) for label in labels)))
    return rules


def is_scored(cohort: Cohort, field: Field, columns: Collection[str]) -> Any:
    """Whether the row's patient is in `cohort`. `columns` lists the table's column names."""
    rule = _match_all_rows(field)
    for stay_rule in list_stay_rules(cohort):
        rule &= stay_rule.match_rows(field)
    if cohort.exclude_nicu and "had_nicu" in columns:
        rule &= ~field("had_nicu")
    return rule


def is_outside(field: Field, name: str, low: float, high: float) -> Any:
    """Whether the Arrow column `name` is non-null, and below `low` or at or above `high`."""
    return field(name).is_valid() & ((field(name) < low) | (field(name) >= high))


def is_evaluated(cohort: Cohort, field: Field, columns: Collection[str]) -> Any:
    """Whether a scored row counts in prospective metrics. An incomplete period leaks that the stay has ended."""
    if "complete" not in columns:
        return _match_all_rows(field)
    return field("complete") & field("had_icu") if cohort.icu_care else field("complete")


def _match_all_rows(field: Field) -> Any:
    return field("stay_id") == field("stay_id")
