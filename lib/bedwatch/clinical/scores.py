"""The engine of every severity score: applies a score's thresholds to its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from bedwatch.clinical.inputs import InputSelector, create_evaluator
from bedwatch.clinical.rules import AGE_SUFFIX, Organ, Rule, Score
from bedwatch.clinical.searches import NEVER
from bedwatch.clinical.timeline import Timeline
from bedwatch.schemas import HOURS_PER_YEAR
from bedwatch.study.expressions import DECIMALS, parse_expression


@dataclass(frozen=True)
class ScoreValues:
    """Each array has an element for each scoring time."""

    is_applicable: np.ndarray
    """False for a patient of the wrong age, whose other values mean nothing."""
    points: np.ndarray
    organ_points: dict[Organ, np.ndarray]
    is_missing: dict[str, np.ndarray]
    """For each input: whether the score needs it, and has no value."""
    input_coverage: np.ndarray
    """The fraction of the needed inputs that have a value."""
    published_risk: np.ndarray | None


def match_population(score: Score, timeline: Timeline) -> np.ndarray:
    """Return whether `score` applies to each stay. An unknown age excludes a stay only from a score with age bands."""
    age, (min_age, max_age) = timeline.get_static("age_years").round(DECIMALS), score.age_years
    postmenstrual_weeks = timeline.get_static("gestation_weeks") + age * HOURS_PER_YEAR / (7 * 24)
    is_excluded = (age < min_age) | (age >= max_age) | (postmenstrual_weeks < score.min_postmenstrual_weeks)
    return ~(is_excluded | (np.isnan(age) & bool(score.age_bands_months)))


def compute_score(name: str, selector: InputSelector) -> ScoreValues:
    """Compute the score `name` at the times of `selector`, from what was available by each."""
    rules, timeline, queries = selector.rules, selector.timeline, selector.queries
    score = rules.scores[name]
    age_years = timeline.get_static("age_years")[queries.stay] + queries.now / 3600 / HOURS_PER_YEAR
    statics = {
        "age_months": (age_years * 12).round(DECIMALS),
        "birth_weight_g": timeline.get_static("birth_weight_g")[queries.stay],
    }

    def find_values(key: str) -> np.ndarray:
        if key in statics:
            return statics[key]
        values, seconds_observed = selector.select_input(name, key.removesuffix(AGE_SUFFIX))
        if key.endswith(AGE_SUFFIX):
            return np.where(np.isnan(values), np.nan, (queries.now - seconds_observed) / 3600)
        return values

    evaluate = create_evaluator(score.expressions, find_values, len(queries))
    age_band = np.digitize(statics["age_months"], score.age_bands_months)
    organ_points = {organ: _apply_rule(rule, evaluate, age_band) for organ, rule in score.organs.items()}
    points = reduce(np.add, organ_points.values())

    is_needed = {key: evaluate(rules.inputs[key].needed) > 0 for key in rules.list_inputs(name)}
    is_missing = {key: mask & np.isnan(evaluate(key)) for key, mask in is_needed.items()}
    coverage = 1 - np.sum(list(is_missing.values()), 0) / np.sum(list(is_needed.values()), 0)
    is_applicable = match_population(score, timeline)[queries.stay]
    if score.window.around_icu_arrival:
        is_applicable &= selector.icu_arrivals != NEVER
    risk = parse_expression(score.risk).evaluate(lambda _: points, len(points)) if score.risk else None
    return ScoreValues(is_applicable, points, organ_points, is_missing, coverage, risk)


def _apply_rule(rule: Rule, evaluate: Callable[[str], np.ndarray], age_band: np.ndarray) -> np.ndarray:
    if not rule.value:
        parts = (_apply_rule(part, evaluate, age_band) for part in rule.sum or rule.max)
        points = reduce(np.add if rule.sum else np.maximum, parts)
        return points if rule.max_points is None else np.minimum(points, rule.max_points)
    comparisons = [
        (rule.below, np.less),
        (rule.at_most, np.less_equal),
        (rule.at_least, np.greater_equal),
        (rule.above, np.greater),
    ]
    values = evaluate(rule.value)
    for thresholds, compare in (pair for pair in comparisons if pair[0]):
        limits, values, level = np.array(thresholds).T, values.round(DECIMALS), np.zeros(len(values), np.uint8)
        for limit in limits:
            level += compare(values, limit[age_band] if limits.ndim > 1 else limit)
        return np.array([0, *(rule.points or range(1, len(limits) + 1))], np.float64)[level]
    return np.where(np.isnan(values), 0, values)
