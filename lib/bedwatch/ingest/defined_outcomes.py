"""Applies the outcomes' definitions to a partition of stays. Times are seconds since the stay's start."""

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.clinical import onsets, thresholds
from bedwatch.clinical.rules import load_score_rules
from bedwatch.clinical.scores import match_population
from bedwatch.clinical.timeline import Timeline
from bedwatch.clinical.units import find_unit_conversions
from bedwatch.ingest.episodes import exclude_stays, get_order_end, merge_signs, to_signs
from bedwatch.labels import make_second_keys
from bedwatch.study.settings import OutcomeRule, Study


def find_defined_episodes(
    study: Study, stays: pl.DataFrame, records: pa.Table, events: pl.DataFrame, drugs: pl.DataFrame
) -> list[pl.DataFrame]:
    """Return rows as from `find_episodes`, for the outcomes with a `definition` that needs no monitor data.

    `records` has a row for each of `stays`. A stay that a definition does not apply to is excluded throughout.
    """
    frames = []
    for batch in records.combine_chunks().to_batches():
        timeline = Timeline(batch, find_unit_conversions(study.variables), ignore_delays=True)
        for name, rule in study.outcomes.items():
            if rule.variable:
                frames.append(merge_signs(name, rule, _find_threshold_signs(rule, Timeline(batch)), stays))
            elif rule.score_name:
                keys = _find_onsets(rule, timeline, events, drugs)
                is_applicable = match_population(load_score_rules().scores[rule.score_name], timeline)
                frames += [merge_signs(name, rule, to_signs(keys, keys), stays), exclude_stays(name, ~is_applicable)]
    return frames


def _find_threshold_signs(rule: OutcomeRule, timeline: Timeline) -> pl.DataFrame:
    stay, indices = timeline.list_results([variable := str(rule.variable)])
    results = stay, timeline.observed[indices], timeline.get_values(variable, indices)
    intervals, stay_seconds = (
        thresholds.find_variable_intervals(rule, *results),
        timeline.get_static("length_hours") * 3600,
    )
    return to_signs(*thresholds.find_sustained_intervals(rule, intervals, stay_seconds))


def _find_onsets(rule: OutcomeRule, timeline: Timeline, events: pl.DataFrame, drugs: pl.DataFrame) -> np.ndarray:
    if not rule.infection:
        return onsets.find_stage_times(rule, timeline)
    tests = events.filter(pl.col("name").is_in(rule.events))
    orders = drugs.filter(pl.col("drug_class").is_in(rule.drug_classes)).sort("stay", "start")
    suspicions = onsets.find_suspicion_times(
        rule.infection,
        make_second_keys(tests["stay"], tests["observed"].to_numpy()),
        make_second_keys(orders["stay"], orders["start"].to_numpy()),
        orders.select(get_order_end() - pl.col("start")).to_series().to_numpy(),
    )
    return onsets.find_sepsis_onsets(rule, timeline, suspicions)
