"""Training rows from a feature table. Test patients and stays with an unknown outcome are excluded."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.features.cohort import is_scored
from bedwatch.features.stream_tables import estimate_time_steps
from bedwatch.labels import Labels, read_label_tables
from bedwatch.models.interface import get_model_class
from bedwatch.registry.model_files import StoredModel
from bedwatch.schemas import EPISODES, MONITOR_FEATURE_TABLES, OUTCOMES, RECORDS, STAY_KEY
from bedwatch.scoring.eligibility import is_outside_limits
from bedwatch.storage.scans import iter_file_batches, match_stays
from bedwatch.storage.tables import TableStore, require_columns
from bedwatch.study.settings import Study
from bedwatch.study.splits import hash_patients
from bedwatch.study.targets import Target
from bedwatch.threads import map_in_threads

_CASE_OVERSAMPLING = 10
"""`sample_stays` samples stays with the outcome at up to this multiple of the other stays' rate."""
_MIN_THREADED_ROWS = 50_000


@dataclass(frozen=True)
class TableRows:
    features: ds.Dataset
    label_tables: tuple[pa.Table, pa.Table, pa.Table]
    """As from `read_label_tables`. They may hold only the sampled stays."""
    model: str
    study: Study
    left_out: tuple[str, ...] = ()
    """The hospitals to exclude."""
    sampling_interval: int = 1
    """About one stay in this many is sampled."""
    source_model: StoredModel | None = None
    """Another site's model, to adapt instead of fitting a new one."""
    records: ds.Dataset | None = None
    """The source of the `spans` of `read_stays`."""

    @classmethod
    def from_store(cls, store: TableStore, model: str, study: Study) -> Self:
        needs_spans = "published" in study.protocols and study.get_feature_table(model) in MONITOR_FEATURE_TABLES
        records = store.open_dataset("records", [*STAY_KEY, "spans"]) if needs_spans else None
        features = store.open_dataset(study.get_feature_table(model))
        max_time_steps = get_model_class(model).get_max_time_steps(study.models[model])
        if (interval := _compute_interval(features, max_time_steps or math.inf)) == 1:
            return cls(features, read_label_tables(store), model, study, records=records)
        label_tables = _read_sampled_label_tables(store, study.get_target(model), study.seed, interval)
        return cls(features, label_tables, model, study, sampling_interval=interval, records=records)

    def sample_stays(self, max_time_steps: int) -> Self:
        return replace(self, sampling_interval=_compute_interval(self.features, max_time_steps))

    @cached_property
    def labels(self) -> Labels:
        target = self.study.get_target(self.model)
        return Labels.from_tables(*self.label_tables, self.study, target, training_only=True, left_out=self.left_out)

    def read(
        self, where: ds.Expression | None = None, unlabelled_too: bool = False, skipped_columns: Collection[str] = ()
    ) -> pa.Table:
        features, in_cohort = self.features, self.is_in_cohort(self.features.schema.names)
        in_cohort &= match_stays(self.sampled_stays.select(STAY_KEY).to_arrow())
        where, files = in_cohort if where is None else in_cohort & where, list(features.get_fragments())
        schema = pa.schema(field for field in features.schema if field.name not in skipped_columns)
        by_file = map_in_threads(
            lambda file: list(iter_file_batches(file, features.schema, schema.names, where)), files
        )
        rows = pa.Table.from_batches([batch for batches in by_file for batch in batches], schema)
        # Sorted, so that the fit for a seed does not depend on the table's file layout.
        matches = self.labels.add_labels(self._join_stays(rows, "hours")).sort("stay", "hours")
        columns = rows.columns
        del by_file, rows
        return _select_rows(columns, schema, (matches if unlabelled_too else matches.drop_nulls("label")).drop("hours"))

    def batches(self, columns: list[str]) -> Iterator[pa.Table]:
        features, in_cohort = self.features, self.is_in_cohort(self.features.schema.names)
        required_columns = list(dict.fromkeys([*STAY_KEY, "patient_id", *columns]))
        require_columns(self.study.get_feature_table(self.model), features.schema.names, required_columns)
        for file in features.get_fragments():
            for batch in iter_file_batches(file, features.schema, required_columns, in_cohort):
                if len(matches := self._join_stays(rows := pa.table(batch))):
                    yield _select_rows(rows.columns, rows.schema, matches)

    def read_stays(self) -> pl.DataFrame:
        stays = self.labels.stays.select(*STAY_KEY, "stay").join(pl.DataFrame(self.label_tables[0]), on=STAY_KEY)
        spans = (self.records or ds.dataset(RECORDS.empty_table())).to_table([*STAY_KEY, "spans"])
        return stays.join(pl.DataFrame(spans), on=STAY_KEY, how="left")

    def is_in_cohort(self, columns: list[str]) -> ds.Expression:
        """Return a filter for the study's cohort and the model's `upper_limits`, on a table with `columns`."""
        rule = is_scored(self.study.cohort, ds.field, columns)
        if self.study.scoring.allow_other_populations:
            return rule
        upper_limits = get_model_class(self.model).get_upper_limits(self.study.models[self.model])
        return rule & ~is_outside_limits({name: (-math.inf, high) for name, high in upper_limits.items()})

    def _join_stays(self, rows: pa.Table, *columns: str) -> pl.DataFrame:
        """Return the `index`, `columns` and stay attributes of those `rows` that belong to a sampled training stay."""
        keys = pl.DataFrame(rows.select([*STAY_KEY, *columns])).with_row_index()
        return keys.join(self.sampled_stays, on=STAY_KEY, maintain_order="left").drop(STAY_KEY)

    @cached_property
    def sampled_stays(self) -> pl.DataFrame:
        """The stay key, `stay`, `died` and `is_typical` of each sampled training stay."""
        stays = self.labels.stays
        draw = pl.Series(_hash_stay_keys(stays.select(STAY_KEY).to_arrow(), self.study.seed, self.sampling_interval))
        stays = stays.select(*STAY_KEY, "stay", "died", is_typical=draw < 1)
        is_case = pl.col("stay").is_in(self.labels.onsets["stay"].implode())
        return stays.filter(pl.col("is_typical") | (is_case & (draw < _CASE_OVERSAMPLING)))


def _compute_interval(features: ds.Dataset, max_time_steps: float) -> int:
    return max(1, math.ceil(estimate_time_steps(features) / max_time_steps))


def _hash_stay_keys(rows: pa.Table, seed: int, interval: int) -> np.ndarray:
    """Return a number in [0, `interval`) for each of `rows`, which depends only on its stay's key."""
    if interval == 1:
        return np.zeros(len(rows))
    keys = pl.DataFrame(rows.select(STAY_KEY)).select(pl.concat_str(STAY_KEY, separator="\x1f")).to_arrow()
    return hash_patients(keys[0], f"training sample:{seed}") * interval


def _read_sampled_label_tables(
    store: TableStore, target: Target, seed: int, interval: int
) -> tuple[pa.Table, pa.Table, pa.Table]:
    """As `read_label_tables`, for the stays that `sampled_stays` can include. No whole table is held in memory."""

    def read_rows(name: str, max_draw: float, where: ds.Expression | None = None) -> pa.Table:
        dataset = store.open_dataset(name)
        batches = (
            batch for file in dataset.get_fragments() for batch in iter_file_batches(file, dataset.schema, None, where)
        )
        sampled = (rows.filter(_hash_stay_keys(rows, seed, interval) < max_draw) for rows in map(pa.table, batches))
        return pa.concat_tables([dataset.schema.empty_table(), *sampled])

    is_case = match_stays(read_rows("outcomes", _CASE_OVERSAMPLING, ds.field("outcome").isin(target.outcomes)))
    stays = pa.concat_tables([read_rows("stays", 1, ~is_case), read_rows("stays", math.inf, is_case)])
    outcomes, episodes = (
        read_rows(name, math.inf, match_stays(stays)) if store.has_table(name) else schema.empty_table()
        for name, schema in (("outcomes", OUTCOMES), ("episodes", EPISODES))
    )
    return stays, outcomes, episodes


def _select_rows(columns: list[pa.ChunkedArray], schema: pa.Schema, matches: pl.DataFrame) -> pa.Table:
    """Take the rows at the `index` of `matches`. Each item of `columns` is replaced in place, to free its memory."""
    indices = matches["index"].to_arrow()

    def select_column(index: int) -> None:
        columns[index] = columns[index].take(indices)

    if len(indices) < _MIN_THREADED_ROWS:
        columns = [column.take(indices) for column in columns]
    else:
        map_in_threads(select_column, range(len(columns)))
    rows = pa.table(columns, schema=schema)
    for column in matches.drop("index"):
        rows = rows.append_column(column.name, column.to_arrow())
    return rows
