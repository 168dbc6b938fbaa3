"""Reduces the samples in a score's windows to one value of each input for each scoring time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bedwatch.clinical.rules import NOW, WINDOW_START, Sample, ScoreRules, Window
from bedwatch.clinical.searches import find_maxima
from bedwatch.clinical.timeline import Queries, Timeline
from bedwatch.study.expressions import parse_expression

type Selection = tuple[np.ndarray, np.ndarray]
"""For each scoring time: a value or NaN, and for a `last` or `first` value the second of its observation."""


@dataclass(frozen=True)
class InputSelector:
    """Selects inputs at the times of `queries`. Scores that use one input in one window share the result."""

    rules: ScoreRules
    timeline: Timeline
    queries: Queries
    _selections: dict[tuple[str, Window, float], Selection] = field(default_factory=dict)

    @cached_property
    def icu_arrivals(self) -> np.ndarray:
        return self.timeline.find_icu_arrivals(self.queries)

    def select_input(self, score_name: str, input_name: str) -> Selection:
        window, dose_hours = self.rules.get_window(score_name, input_name), self.rules.scores[score_name].dose_hours
        if (key := (input_name, window, dose_hours)) not in self._selections:
            definition = self.rules.inputs[input_name]
            sign = 1 if definition.worst == "high" else -1
            selection = self._create_empty_selection()
            for samples in (definition.samples, *definition.fallbacks):
                if (is_missing := np.isnan(selection[0])).any():
                    pooled = self._pool_samples(samples, window, sign, dose_hours)
                    selection = _merge_selections(is_missing, pooled, selection)
            self._selections[key] = selection
        return self._selections[key]

    def _create_empty_selection(self) -> Selection:
        return np.full(len(self.queries), np.nan), np.zeros(len(self.queries), np.int64)

    def _pool_samples(self, samples: list[Sample], window: Window, sign: int, dose_hours: float) -> Selection:
        """Of samples at one time, the worst counts: the one that is highest after multiplication by `sign`."""
        queries, pooled = self.queries.look_back(window.hours), None
        if window.around_icu_arrival:
            seconds = round(window.hours * 3600)
            until = np.minimum(self.icu_arrivals + seconds, queries.now)
            queries = replace(queries, since=self.icu_arrivals - seconds, until=until)
        for sample in samples:
            if sample.at not in (NOW, WINDOW_START, *self.rules.drugs) and not self.timeline.has_variable(sample.at):
                continue
            values, seconds_observed = selection = self._reduce_sample(sample, window, queries, sign, dose_hours)
            if pooled:
                lead = (seconds_observed - pooled[1]) * {"last": 1, "first": -1}.get(window.select, 0)
                is_better = (lead > 0) | ((lead == 0) & (sign * values > sign * pooled[0]))
                selection = _merge_selections(np.isnan(pooled[0]) | (is_better & ~np.isnan(values)), selection, pooled)
            pooled = selection
        return pooled or self._create_empty_selection()

    def _reduce_sample(
        self, sample: Sample, window: Window, queries: Queries, sign: int, dose_hours: float
    ) -> Selection:
        timeline, evaluate = self.timeline, partial(self._evaluate_sample, sample, dose_hours)
        if sample.at in self.rules.drugs:
            return timeline.find_exposure(self.rules.drugs[sample.at], queries, dose_hours), queries.until
        if sample.at in (NOW, WINDOW_START):
            second = queries.until if sample.at == NOW else queries.since
            return evaluate(replace(queries, since=second, until=second), None), second
        if window.select == "hourly_rate":
            return timeline.compute_hourly_rates(sample.at, queries, window.hours * window.min_fraction), queries.until

        values, seconds_observed = self._create_empty_selection()
        if window.select == "last":
            indices = timeline.find_last_results(sample.at, queries)
            rows = np.flatnonzero(indices >= 0)
            seconds_observed[rows] = timeline.observed[indices[rows]]
            values[rows] = evaluate(queries.select_times(rows, seconds_observed[rows]), indices[rows])
            return values, seconds_observed
        for chunk, rows, indices in timeline.iter_window_results(sample.at, queries):
            results = evaluate(queries.select_times(rows + chunk.start, timeline.observed[indices]), indices)
            if window.select == "worst":
                values[chunk] = sign * find_maxima(rows, sign * results, chunk.stop - chunk.start)
                continue
            valid = np.flatnonzero(~np.isnan(results))
            first = valid[np.diff(rows[valid], prepend=-1) > 0]
            values[chunk][rows[first]] = results[first]
            seconds_observed[chunk][rows[first]] = timeline.observed[indices[first]]
        return values, seconds_observed

    def _evaluate_sample(
        self, sample: Sample, dose_hours: float, times: Queries, indices: np.ndarray | None
    ) -> np.ndarray:
        """Evaluate `sample.value` at `times`. `indices` are those of the results of `sample.at`."""
        rules, timeline = self.rules, self.timeline

        def find_values(name: str) -> Any:
            if name == sample.at and indices is not None:
                return timeline.get_values(name, indices)
            if name in rules.drugs:
                return timeline.find_exposure(rules.drugs[name], times, dose_hours)
            return timeline.find_last_values(name, times, rules.carry_hours.get(name, rules.default_carry_hours))

        return create_evaluator(rules.expressions, find_values, len(times))(sample.value)


def create_evaluator(
    expressions: dict[str, str], find_values: Callable[[str], Any], row_count: int
) -> Callable[[str], np.ndarray]:
    """Return a function that evaluates a text whose names are in `expressions` or known to `find_values`."""
    return partial(_evaluate_text, expressions, find_values, row_count, {})


def _evaluate_text(
    expressions: dict[str, str], find_values: Callable[[str], Any], row_count: int, values: dict[str, Any], text: str
) -> np.ndarray:
    for name in (name for name in parse_expression(text).names if name not in values):
        is_expression, arguments = name in expressions, (expressions, find_values, row_count, values)
        values[name] = _evaluate_text(*arguments, expressions[name]) if is_expression else find_values(name)
    return parse_expression(text).evaluate(values.__getitem__, row_count)


def _merge_selections(mask: np.ndarray, if_true: Selection, otherwise: Selection) -> Selection:
    return np.where(mask, if_true[0], otherwise[0]), np.where(mask, if_true[1], otherwise[1])
