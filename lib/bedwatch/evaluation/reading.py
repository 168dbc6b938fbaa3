"""Partitions the stays, outcomes and test scores by patient, and labels a series' scores within a partition."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.evaluation.scans import TableReader, TableScan
from bedwatch.evaluation.stays import number_stays
from bedwatch.labels import Labels
from bedwatch.schemas import EPISODES, ID_COLUMNS, STAY_KEY
from bedwatch.statistics.partitions import Partitions
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Study
from bedwatch.study.targets import Target

MAX_LOCAL_STAYS, MAX_LOCAL_ROWS = 40_000, 2_000_000
"""The limits of a single partition. Above either, each partition targets half of both, since several run at once."""
EXTERNAL_TABLE = "external_scores"
_LABEL_TABLES = ("stays", "outcomes", "episodes")
_SCORE_COLUMNS = ["model", "hours", "period", "risk", "alert", "in_cohort", "split"]


@dataclass(frozen=True)
class PatientPartition:
    index: int
    stays: pl.DataFrame
    """From `number_stays`."""
    label_tables: tuple[pl.DataFrame, ...]
    tables: dict[str, pl.DataFrame]
    """Each has `number`, its row in `stays`, instead of ids, and is sorted by that and `hours`."""
    _labels: dict[tuple[object, ...], Labels] = field(default_factory=dict)

    @classmethod
    def from_tables(cls, partition_count: int, tables: dict[str, pl.DataFrame], index: int) -> Self:
        tables = {"episodes": pl.DataFrame(EPISODES.empty_table())} | tables
        label_tables = tuple(tables.pop(name) for name in _LABEL_TABLES)
        stays = number_stays(label_tables[0], index, partition_count)
        keys = stays.select(*STAY_KEY, "number")

        def number_rows(rows: pl.DataFrame, keys: pl.DataFrame) -> pl.DataFrame:
            rows = rows.drop("patient_id").join(keys, on=STAY_KEY).drop(STAY_KEY)
            return rows.sort("number", "hours")

        scores = {name: number_rows(rows, keys) for name, rows in tables.items() if "split" in rows}
        test_numbers = (rows.filter(split="test")["number"] for rows in scores.values())
        test_keys = keys[pl.concat([keys["number"].clear(), *test_numbers]).unique()]
        for name, rows in tables.items():  # features and turning points are needed only beside a test score
            tables[name] = (
                scores[name] if name in scores else number_rows(rows, keys if name == EXTERNAL_TABLE else test_keys)
            )
        return cls(index, stays, label_tables, tables)

    def get_labels(self, study: Study, target: Target, training_only: bool = False) -> Labels:
        if (key := (tuple(target.outcomes), target.horizon_hours, training_only)) not in self._labels:
            stays, outcomes, episodes = (rows.to_arrow() for rows in self.label_tables)
            self._labels[key] = Labels.from_tables(stays, outcomes, episodes, study, target, training_only)
        return self._labels[key]

    def count_nonzero(self, table: str, columns: Sequence[str]) -> dict[str, int]:
        return {name: int(self.tables[table][name].cast(pl.Boolean).sum()) for name in columns}

    def open_dataset(self, table: str, constants: Mapping[str, bool]) -> ds.Dataset:
        """Return the stay key, the scanned columns of `table` and `constants`, or no rows if it was not scanned."""
        rows = self.tables.get(table, self.stays.select("number").clear()).with_columns(**constants)
        return ds.dataset(self.stays.select(STAY_KEY)[rows["number"]].hstack(rows.drop("number")).to_arrow())

    def select_model_rows(self, tables: Sequence[str], model: str) -> pl.DataFrame:
        rows = pl.concat(self.tables[name].filter(model=model).drop("model") for name in tables)
        return rows.sort("number", "hours") if len(tables) > 1 else rows


@dataclass(frozen=True)
class EvaluatedScores:
    scores: pl.DataFrame
    """Those of test patients whose outcome is recorded, in order of stay and time."""
    stays: pl.DataFrame
    """All stays, with `stay` (the index in `Labels.stays`), and the flags `scored` and `test`."""

    @classmethod
    def from_rows(cls, rows: pl.DataFrame, labels: Labels, stays: pl.DataFrame) -> Self:
        """`rows` have `number` and the columns of `select_model_rows`, in its order."""
        stays = stays.join(
            labels.stays.select(*STAY_KEY, "stay", "died"), on=STAY_KEY, how="left", maintain_order="left"
        )
        is_scored, is_test = np.zeros((2, len(stays)), bool)
        is_scored[rows["number"]] = True
        is_test[(rows := rows.filter(split="test").drop("split"))["number"]] = True
        rows = rows.hstack(stays.select("stay", "patient", "died")[rows["number"]]).drop_nulls("stay")
        scores = labels.add_labels(rows).drop("in_episode").cast({"outcome": pl.Enum(labels.target.outcomes)})
        return cls(scores, stays.with_columns(scored=is_scored, test=is_test))


def build_score_scan(table: str, models: Sequence[str]) -> TableScan:
    """Scan the test scores of `models`, and one other score of each stay, which shows that it was scored."""

    def drop_training_rows(rows: pa.Table) -> pa.Table:
        is_first = pl.any_horizontal(pl.col(name).ne_missing(pl.col(name).shift()) for name in ("model", *STAY_KEY))
        mask = pl.DataFrame(rows.select(["model", *STAY_KEY, "split"])).select(is_first | (pl.col("split") == "test"))
        return rows.filter(mask.to_series().to_arrow())

    return TableScan(table, [*ID_COLUMNS, *_SCORE_COLUMNS], select_models(models), drop_training_rows)


def select_models(models: Sequence[str]) -> pa.Table:
    return pa.table({"model": pa.array(models, pa.string())})


def count_scores(reader: TableReader, table: str) -> dict[str, dict[str, int]]:
    """Return the number of rows in `table` by model and split."""
    columns = ["model", "split"]
    schema = pa.schema([*((name, pa.string()) for name in columns), ("len", pa.int64())])
    scan = TableScan(table, columns, None, lambda rows: pl.DataFrame(rows).group_by(columns).len().to_arrow(), schema)
    counts = defaultdict[str, dict[str, int]](dict)
    for model, split, count in pl.DataFrame(reader.collect_rows(scan)).group_by(columns).sum().rows():
        counts[model][split] = count
    return counts


def read_partitions(
    reader: TableReader, store: TableStore, scans: Mapping[str, TableScan], row_count: int
) -> Partitions[PatientPartition]:
    """Partition the tables of labels and `scans`, which give about `row_count` rows in all."""
    load = max(store.count_rows("stays") / MAX_LOCAL_STAYS, row_count / MAX_LOCAL_ROWS)
    count = 1 if load <= 1 else math.ceil(2 * load)
    label_scans = {name: TableScan(name) for name in _LABEL_TABLES if name != "episodes" or store.has_table(name)}
    return reader.partition_by_patient(label_scans | dict(scans), count, partial(PatientPartition.from_tables, count))
