"""Drift of inputs and scores from the model's training distribution, by hospital and by month."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.evaluation.reading import select_models
from bedwatch.evaluation.scans import TableScan
from bedwatch.features.channels import LATEST, Channels, get_time_steps
from bedwatch.features.cohort import COHORT_COLUMNS, is_scored
from bedwatch.features.stream_tables import STEPS_PER_BLOCK
from bedwatch.models.interface import RISK, Reference
from bedwatch.schemas import ID_COLUMNS, STAY_KEY, pad_table
from bedwatch.statistics.metrics import Metric
from bedwatch.storage.scans import iter_file_batches
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Study
from bedwatch.study.splits import hash_patients
from bedwatch.threads import map_in_threads

Values = dict[str, tuple[np.ndarray, np.ndarray]]
"""For each input and for the risk: each value's stay `number`, and the values, with NaN where not measured."""
STATICS = ("age_years", "gestation_weeks", "birth_weight_g")
_MAX_TIME_STEPS, _MAX_STAYS = 400_000, 50_000
"""At twice a limit or more, patients are sampled down to about that limit."""
_KEY_FIELDS = [(name, pa.string()) for name in STAY_KEY]
_MIN_STAYS = 30


def build_input_scan(store: TableStore, table: str, study: Study, stay_fraction: float = 1) -> TableScan | None:
    """Scan a sample of `table` for the stay key and input values of each time step. None if it has no such values.

    The sample is sized for a caller that reads about `stay_fraction` of the stays.
    """
    schema, channels = store.get_schema(table), Channels.from_study(table, study)
    if not (channels.words and set(channels.columns(LATEST)) <= set(schema.names)):
        return None  # a table from an earlier release can lack columns
    time_steps = store.count_rows(table) * (STEPS_PER_BLOCK if channels.has_steps else 1) * stay_fraction
    where = is_scored(study.cohort, ds.field, schema.names)
    output_schema = pa.schema([*_KEY_FIELDS, *((name, pa.float32()) for name in channels.words)])

    def extract_inputs(rows: pa.Table) -> pa.Table:
        if not len(rows := _sample_patients(rows.filter(where), time_steps / _MAX_TIME_STEPS)):
            return output_schema.empty_table()
        keys = rows.select(STAY_KEY).take(get_time_steps(rows)[0])
        return pad_table(
            pa.table([*keys.columns, *channels.get_latest_values(rows)], output_schema.names), output_schema
        )

    columns = {*ID_COLUMNS, *COHORT_COLUMNS, *channels.columns(LATEST)}
    return TableScan(table, [name for name in schema.names if name in columns], None, extract_inputs, output_schema)


def build_risk_scan(model: str, score_count: int) -> TableScan:
    """Scan a sample of the `score_count` scores of `model` for their stay key and risk."""
    schema = pa.schema([*_KEY_FIELDS, (RISK, pa.float64())])

    def extract_risks(rows: pa.Table) -> pa.Table:
        return _sample_patients(rows, score_count / _MAX_TIME_STEPS).select(schema.names)

    return TableScan("scores", [*ID_COLUMNS, "model", RISK], select_models([model]), extract_risks, schema)


def match_static_sample(stays: pl.DataFrame, stay_count: int) -> np.ndarray:
    """Mask the sample of a partition's `stays`, of `stay_count` in all, that the drift of STATICS is measured on."""
    return _match_sample(stays.select("patient_id").to_arrow(), stay_count / _MAX_STAYS)


def _match_sample(rows: pa.Table, excess: float) -> np.ndarray:
    """Mask one in floor(`excess`) patients, by a hash, so that the sample does not depend on the file layout."""
    return hash_patients(rows["patient_id"], "drift") * int(excess) < 1 if excess >= 2 else np.ones(len(rows), bool)


def _sample_patients(rows: pa.Table, excess: float) -> pa.Table:
    return rows if (mask := _match_sample(rows, excess)).all() else rows.filter(mask)


def sample_inputs(
    store: TableStore, table: str, study: Study, stays: pl.DataFrame, row_filter: ds.Expression | None = None
) -> Values:
    """Sample the input values of the numbered `stays` in this process. `row_filter` selects among their rows."""
    where = ds.field("stay_id").isin(stays["stay_id"].to_arrow())
    where = where if row_filter is None else where & row_filter
    if not (scan := build_input_scan(store, table, study, len(stays) / max(store.count_rows("stays"), 1))):
        return {}
    features, columns = store.open_dataset(table), list(scan.columns or ())

    def sample_file(file: ds.Fragment) -> list[pa.Table]:
        return list(scan.apply_transform(map(pa.table, iter_file_batches(file, features.schema, columns, where))))

    parts = list(chain.from_iterable(map_in_threads(sample_file, list(features.get_fragments()))))
    return number_values(pl.DataFrame(pa.concat_tables(parts)), stays) if parts else {}


def number_values(rows: pl.DataFrame, stays: pl.DataFrame) -> Values:
    """Return the other columns of the `rows` that have the key of one of the numbered `stays`."""
    keys = rows.select(STAY_KEY).join(stays.select(*STAY_KEY, "number"), on=STAY_KEY, how="left", maintain_order="left")
    rows = rows.filter(keys["number"].is_not_null()) if keys["number"].has_nulls() else rows
    number = keys["number"].drop_nulls().cast(pl.Int64).to_numpy()
    return {column.name: (number, column.to_numpy()) for column in rows.drop(STAY_KEY) if len(column)}


def get_static_values(stays: pl.DataFrame) -> Values:
    return {name: (stays["number"].to_numpy(), stays[name].to_numpy()) for name in STATICS}


def build_reference(values: Values, is_training: np.ndarray) -> Reference:
    reference = {}
    for name, (number, column) in values.items():
        if len(np.unique(number[is_training[number] & ~np.isnan(column)])) >= _MIN_STAYS:
            edges = np.unique(np.nanquantile(column := column[is_training[number]], np.arange(1, 10) / 10))
            fractions = np.bincount(_assign_bins(edges, column), minlength=len(edges) + 2) / len(column)
            reference[name] = {"edges": edges.tolist(), "shares": fractions.tolist()}
    return reference


def measure_drift(
    values: Values, reference: Reference, stays: pl.DataFrame, group_columns: tuple[str, ...] = ("hospital", "month")
) -> Iterator[Metric]:
    """Yield the population stability index, minus an upper bound on its expected value by chance at that stay count."""
    groupings = {key: _encode_groups(stays[key]) for key in group_columns}

    def measure_input(name: str) -> list[Metric]:
        (number, inputs), expected = values[name], np.array(reference[name]["shares"])
        flat_index = number.astype(np.int64, copy=False) * len(expected) + _assign_bins(
            np.array(reference[name]["edges"]), inputs
        )
        by_stay = np.bincount(flat_index, minlength=len(stays) * len(expected)).reshape(len(stays), -1)
        columns, is_sampled, metrics = by_stay.T.astype(np.float64, order="C"), by_stay.any(axis=1), []
        for key, (levels, group) in groupings.items():
            sizes, *counts = (np.bincount(group, column, len(levels) + 1)[:-1] for column in (is_sampled, *columns))
            sizes, rows = sizes[is_large := sizes >= _MIN_STAYS], np.transpose(counts)[is_large]
            indices = compute_stability_index(rows / rows.sum(axis=1, keepdims=True), expected)
            indices = (indices - (np.count_nonzero(expected) - 1) / sizes).clip(0)
            for level, index, size in zip(levels.filter(is_large), indices.tolist(), sizes.tolist(), strict=True):
                metrics.append(Metric(f"drift_{name}", index, int(size), 0, stratum=f"{key} {level}"))
        return metrics

    return chain.from_iterable(map_in_threads(measure_input, [name for name in values if name in reference]))


def _encode_groups(labels: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """Return the sorted distinct `labels`, and each stay's index among them; a null gets the index after the last."""
    levels = labels.drop_nulls().unique().sort()
    return levels, labels.cast(pl.Enum(levels)).to_physical().cast(pl.Int64).fill_null(len(levels)).to_numpy()


def compute_stability_index(fractions: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the index of each distribution along the last axis of `fractions`."""
    fractions, expected = np.maximum(fractions, 1e-3), np.maximum(expected, 1e-3)
    return ((fractions - expected) * np.log(fractions / expected)).sum(axis=-1)


def _assign_bins(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    bins = np.isnan(values) * np.uint8(len(edges) + 1)
    for edge in edges:  # faster than a binary search for at most 9 edges
        bins += values > edge
    return bins
