"""Computes `period_features` from a batch of `records`, as a pure function of each stay."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bedwatch.features.clock import ReferenceTime
from bedwatch.features.exposure import compute_exposure
from bedwatch.features.period_rows import PeriodRows, mask_nans
from bedwatch.features.period_table import STATISTICS, build_period_schema, list_statistic_columns
from bedwatch.features.statistics import compute_period_statistics
from bedwatch.schemas import TEXT
from bedwatch.storage.lists import to_list_array
from bedwatch.study.settings import Limits, Periods


def compute_period_features(
    records: pa.RecordBatch, periods: Periods, limits: Limits, reference_time: ReferenceTime
) -> Iterator[pa.RecordBatch]:
    for rows in PeriodRows.iter_batches(records, periods.hours, limits, reference_time):
        yield reference_time.drop_future_rows(_compute_batch(rows, periods))


def _compute_batch(rows: PeriodRows, periods: Periods) -> pa.RecordBatch:
    series, grid, schema = rows.series, rows.grid, build_period_schema(periods.variables)
    observed, available, value = (pc.list_flatten(series[key]).to_numpy() for key in ("observed", "available", "value"))
    variable = pc.index_in(series["variable"], pa.array(periods.variables, TEXT)).fill_null(-1).to_numpy()
    results = series["stay"].to_numpy(), variable, rows.series_offsets, observed, available, value
    statistics = _allocate_floats((len(periods.variables), len(STATISTICS), len(grid)))
    first_value, first_row, last_observed = compute_period_statistics(
        grid.offsets, grid.end_second, grid.seconds, *results, statistics
    )
    ordered = np.flatnonzero(first_row >= 0)
    ordered = ordered[np.argsort(first_row[ordered], kind="stable")]

    statistic_arrays = map(mask_nans, statistics.reshape(-1, len(grid)))
    columns = {
        **rows.build_columns(schema),
        "hours_since_last_measurement": rows.get_hours_since(last_observed),
        **dict(zip(list_statistic_columns(periods.variables), statistic_arrays, strict=True)),
        "first_variables": to_list_array(
            series["variable"].take(ordered).combine_chunks(), first_row[ordered], len(grid)
        ),
        "first_values": to_list_array(first_value[ordered], first_row[ordered], len(grid)),
        **_compute_treatments(rows),
    }
    return rows.build_batch(schema, columns)


def _allocate_floats(shape: tuple[int, ...]) -> np.ndarray:
    """Arrow's pool reuses the previous batch's pages, where malloc would fault in new ones."""
    return np.frombuffer(pa.allocate_buffer(4 * math.prod(shape)), np.float32).reshape(shape)


def _compute_treatments(rows: PeriodRows) -> dict[str, np.ndarray | pa.Array]:
    grid, spans = rows.grid, rows.spans
    drugs = compute_exposure(grid, spans.filter(pc.equal(spans["kind"], "drug")), "drug_class")
    icu, icu_hours = compute_exposure(grid, rows.select_care("icu"), "kind"), np.zeros(len(grid), np.float32)
    icu_hours[np.diff(icu.offsets) > 0] = icu.hours
    return {
        "ventilated": rows.has_started(spans.filter(pc.equal(spans["kind"], "ventilation"))),
        "icu_hours": icu_hours,
        "drug_classes": pa.ListArray.from_arrays(drugs.offsets, drugs.group),
        "drug_hours": pa.ListArray.from_arrays(drugs.offsets, drugs.hours),
        "drug_periods": pa.ListArray.from_arrays(drugs.offsets, drugs.periods),
        "drug_share": pa.ListArray.from_arrays(drugs.offsets, drugs.fraction),
    }
