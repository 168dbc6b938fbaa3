"""Whether a model meets the study's criteria, and where it falls short."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from bedwatch.evaluation.decisions import IN_USE
from bedwatch.report.results import Results, Row
from bedwatch.study.settings import Report

Grade = Literal["met", "unsure", "missed", "unknown"]
LARGE_DRIFT = 0.25
_GRADE_LABELS: dict[Grade, str] = {
    "unknown": "Too few events to evaluate",
    "missed": "Fails the criteria",
    "unsure": "Inconclusive",
    "met": "Meets the criteria",
}
"""In order of precedence: a model's grade is the first that any of its criteria has."""
_POINTS_GRADE_LABELS: dict[Grade, str] = _GRADE_LABELS | {"missed": "AUROC too low", "met": "AUROC sufficient"}
"""For points, which only the AUROC criterion applies to."""
_OVERALL_CRITERIA = {
    "auroc": ("AUROC", "Its discrimination is lower than the study requires"),
    "calibration_slope": ("calibration slope", "Its risks are spread too widely or too narrowly"),
    "observed_over_expected": ("observed/expected ratio", "Its risks are too high or too low on average"),
}


@dataclass(frozen=True)
class Verdict:
    grades: dict[str, Grade]
    weaknesses: list[str]
    unevaluated_count: int
    """The number of hospitals and subgroups with too few events to evaluate."""

    @property
    def grade(self) -> Grade:
        return next(grade for grade in _GRADE_LABELS if grade in self.grades.values())

    @property
    def label(self) -> str:
        return (_GRADE_LABELS if len(self.grades) > 1 else _POINTS_GRADE_LABELS)[self.grade]


def grade_interval(row: Row, minimum: float, maximum: float = float("inf")) -> Grade:
    """Return "met" if the interval of `row` is within [minimum, maximum], and "missed" if it is entirely outside."""
    if row.get("value") is None:
        return "unknown"
    if row["low"] is None or row["high"] is None:
        return "unsure"
    if minimum <= row["low"] and row["high"] <= maximum:
        return "met"
    return "missed" if row["high"] < minimum or row["low"] > maximum else "unsure"


def get_ratio_limits(calibration_within: float) -> tuple[float, float]:
    """Return the range of a calibration slope or an observed/expected ratio that meets `calibration_within`."""
    return 1 / (1 + calibration_within), 1 + calibration_within


def compute_verdict(results: Results, criteria: Report) -> Verdict:
    ratio_limits = get_ratio_limits(criteria.calibration_within)
    benefits = [results.get_row(name, IN_USE) for name in ("net_benefit", "net_benefit_over_all")]
    limits = {
        "auroc": (criteria.least_auroc, math.inf),
        "calibration_slope": ratio_limits,
        "observed_over_expected": ratio_limits,
    }
    grades = {metric: grade_interval(results.get_row(metric), *bounds) for metric, bounds in limits.items()}
    grades["net_benefit"] = "met" if all(grade_interval(row, math.ulp(0)) == "met" for row in benefits) else "unsure"
    if not results.is_probability:
        grades = {"auroc": grades["auroc"]}
    by_severity = sorted(_find_weaknesses(results, criteria.least_auroc, ratio_limits), reverse=True)
    weaknesses = [text for _, text in by_severity]
    if benefits[0].get("value") is not None and grades["net_benefit"] != "met":
        weaknesses.insert(
            0, "At its threshold, its net benefit is not clearly above that of alerting on everyone or on no one"
        )
    overall = [
        text
        if not limits[metric][0] <= results.get_row(metric)["value"] <= limits[metric][1]
        else f"The interval of its {name} extends past the criterion"
        for metric, (name, text) in _OVERALL_CRITERIA.items()
        if grades.get(metric) in ("unsure", "missed")
    ]
    return Verdict(grades, overall + weaknesses, results.get_rows("subgroup_auroc")["value"].null_count())


def _find_weaknesses(results: Results, min_auroc: float, limits: tuple[float, float]) -> Iterator[tuple[float, str]]:
    """Yield a rough severity and a description for each subgroup whose entire interval misses a criterion."""
    # Capped at the overall AUROC, so that poor overall discrimination is not reported again for each subgroup.
    minimum = min(min_auroc, results.get_row("auroc").get("value") or 0)
    aurocs = [(row["stratum"], row) for row in results.get_rows("subgroup_auroc").to_dicts()]
    aurocs += [
        (f"{row['stratum']}, left out", row) for row in results.get_rows("subgroup_auroc", "left_out").to_dicts()
    ]
    for row in results.get_rows("auroc").to_dicts():
        if row["period"]:
            aurocs.append((f"hour {results.period_hours * row['period']:g}", row))
        elif row["stratum"]:
            aurocs.append((row["stratum"].replace("_", " ").replace("h before", "hours before the outcome"), row))
    for subgroup, row in aurocs:
        if grade_interval(row, minimum) == "missed":
            yield 10 * (minimum - row["value"]), f"Poor discrimination for {subgroup} (AUROC {row['value']:.2f})"
    for row in results.get_rows("subgroup_observed_over_expected").to_dicts():
        if grade_interval(row, *limits) == "missed":
            factor, direction = (row["value"], "Under") if row["value"] > 1 else (1 / row["value"], "Over")
            yield factor - 1, f"{direction}states the risk {factor:.1f}-fold for {row['stratum']}"
    for row in results.summarize_drift("hospital"):
        if (row["risk"] or 0) > LARGE_DRIFT:
            yield row["risk"] / 2, f"Scores at hospital {row['level']} differ from those in training"
