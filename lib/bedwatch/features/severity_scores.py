"""Computes `severity_scores` from a batch of `records`, at the same times as `period_features`."""

from collections.abc import Iterator, Sequence
from functools import cache, partial, reduce
from typing import get_args

import numpy as np
import pyarrow as pa

from bedwatch.clinical.inputs import InputSelector
from bedwatch.clinical.rules import Organ, load_score_rules
from bedwatch.clinical.scores import compute_score, match_population
from bedwatch.clinical.timeline import Queries, Timeline
from bedwatch.features.clock import ReferenceTime
from bedwatch.features.period_rows import PeriodRows
from bedwatch.features.severity_table import SEVERITY_SCHEMA
from bedwatch.schemas import TEXT
from bedwatch.study.settings import Limits
from bedwatch.study.variables import Conversion


def compute_severity_scores(
    records: pa.RecordBatch,
    names: Sequence[str],
    conversions: dict[str, Conversion | None],
    period_hours: float,
    limits: Limits,
    reference_time: ReferenceTime,
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of the scores `names`. `conversions` is the result of `find_unit_conversions`."""
    rules = load_score_rules()
    for rows in PeriodRows.iter_batches(records, period_hours, limits, reference_time):
        timeline, queries = (
            Timeline(rows.records, conversions),
            Queries.from_times(rows.grid.stay, rows.grid.end_second),
        )
        selector, shared_columns = InputSelector(rules, timeline, queries), rows.build_columns(SEVERITY_SCHEMA)
        find_last_seconds, nulls = cache(partial(timeline.find_last_seconds, queries)), pa.nulls(len(queries))
        for name in (name for name in names if match_population(rules.scores[name], timeline).any()):
            values, variables = compute_score(name, selector), filter(timeline.has_variable, rules.list_variables(name))
            last_observed = reduce(np.fmax, map(find_last_seconds, variables), np.full(len(queries), np.nan))
            columns = shared_columns | {
                "score": pa.repeat(name, len(queries)),
                "hours_since_last_measurement": rows.get_hours_since(last_observed),
                "points": values.points,
                **{f"{organ}_points": values.organ_points.get(organ, nulls) for organ in get_args(Organ)},
                "missing_inputs": _list_true_keys(values.is_missing),
                "input_coverage": values.input_coverage,
                "published_risk": nulls if values.published_risk is None else values.published_risk,
            }
            yield reference_time.drop_future_rows(rows.build_batch(SEVERITY_SCHEMA, columns, values.is_applicable))


def _list_true_keys(masks: dict[str, np.ndarray]) -> pa.Array:
    """Return, for each row, the keys of the `masks` that are true there."""
    bits = reduce(np.add, (mask.astype(np.int64) << index for index, mask in enumerate(masks.values())))
    patterns = pa.array(bits).dictionary_encode()
    lists = [
        [key for index, key in enumerate(masks) if pattern >> index & 1] for pattern in patterns.dictionary.to_pylist()
    ]
    return pa.array(lists, pa.list_(TEXT)).take(patterns.indices)
