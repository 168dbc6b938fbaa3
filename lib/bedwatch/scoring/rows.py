"""Converts batches of feature rows to rows of `scores`, `reasons` and `turning_points`."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from bedwatch.models.interface import Explanation, Model, Scores
from bedwatch.models.logistic import calibrated, to_log_odds
from bedwatch.registry.model_files import StoredModel
from bedwatch.schemas import REASONS, SCORES, STAY_KEY, TIME, TURNING_POINT_SCHEMA, TURNING_POINTS
from bedwatch.scoring.coverage import InputCoverage
from bedwatch.scoring.reasons import fill_variable_labels, rank_reasons
from bedwatch.study.settings import DEFAULT_PERIOD_HOURS, Reasons
from bedwatch.study.splits import is_test

PASSED_THROUGH = ["hospital_id", "patient_id", "stay_id", "started_at"]
STATUS_DEFAULTS = {"is_provisional": False, "hours_since_last_measurement": 0.0}
"""Columns of `period_features` that scores repeat, and their values for tables with a row for each new measurement."""
Output = tuple[str, pa.Table]
"""A table's name, and rows for it."""


@dataclass(frozen=True)
class Scorer:
    stored: StoredModel
    table: str = "scores"
    training_patients: pa.Array | Literal[True] = True
    """The ids of the patients that the model may have trained on. True means the training side of its split."""
    reasons: Reasons | None = None
    turning_points: bool = False
    """Whether to yield the rows of `turning_points`. The model must find them."""
    detailed: bool = False
    only: pc.Expression | None = None
    period_hours: float = DEFAULT_PERIOD_HOURS
    coverage: InputCoverage | None = None
    always_explained: pc.Expression | None = None
    """Matches the rows that get reasons even without an alert."""
    _models: dict[int, Model] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        """One instance per thread, because a model may load its weights on first use or keep state between calls."""
        if (thread := threading.get_ident()) not in self._models:
            self._models[thread] = self.stored.build_model()
        return self._models[thread]

    def score_rows(self, rows: pa.Table, first_new_row: int) -> Iterator[Output]:
        """Score `rows`, which have the model's columns, PASSED_THROUGH and `in_cohort`.

        The rows before `first_new_row` are context, and yield no score.
        """
        features, threshold = rows.select(list(dict.fromkeys(self.model.columns()))), self.stored.fit.alert_threshold
        if self.reasons and self.reasons.scores != "none" and self.model.explains:
            min_risk = np.full(len(rows), 0 if self.reasons.scores == "all" else threshold, np.float64)
            if self.always_explained is not None:
                min_risk[ds.dataset(rows).to_table({"mask": self.always_explained})[0].to_numpy()] = 0
            blocks = self.model.score_and_explain(
                features, lambda block: (block.row >= first_new_row) & (self.get_risk(block) >= min_risk[block.row])
            )
        else:
            predict = self.model.predict_detailed_scores if self.detailed else self.model.scores
            blocks = iter([(predict(features), [])])
        is_training = self._is_training(rows["patient_id"])
        get_coverage = self.coverage.measure_scores(rows) if self.coverage else None
        defaults = {name: value for name, value in STATUS_DEFAULTS.items() if name not in rows.column_names}
        for scores, explained in blocks:
            is_new = scores.row >= first_new_row
            row, hours, risk = (array[is_new] for array in (scores.row, scores.hours, self.get_risk(scores)))
            started_at = rows["started_at"].cast(pa.int64()).take(row)
            columns = {
                "hours": hours,
                "period": compute_periods(hours, self.period_hours),
                "scored_for": pc.add(started_at, (hours * 3600).round().astype(np.int64) * 10**6).cast(TIME),
                "risk": risk,
                "alert": risk >= threshold,
                "split": pc.if_else(is_training[row], "train", "test"),
                "input_coverage": get_coverage(row, hours) if get_coverage else pa.nulls(len(row)),
                **{name: np.full(len(row), value) for name, value in defaults.items()},
            }
            yield self.table, self._build_table(SCORES, rows, row, columns)
            if self.turning_points:
                assert scores.turning_points
                columns = {name: values[is_new] for name, values in scores.turning_points.items()}
                yield TURNING_POINTS, self._build_table(TURNING_POINT_SCHEMA, rows, row, columns | {"hours": hours})
            yield from (("reasons", self._build_reasons(rows, *pair)) for pair in explained)

    def get_risk(self, scores: Scores) -> np.ndarray:
        coefficients = self.stored.fit.recalibration
        return calibrated(np.array(coefficients), to_log_odds(scores.risk)) if coefficients else scores.risk

    def _is_training(self, patients: pa.ChunkedArray) -> np.ndarray:
        if self.training_patients is True:
            return ~is_test(patients, self.stored.split)
        return pc.is_in(patients, self.training_patients).to_numpy()

    def _build_reasons(self, rows: pa.Table, scores: Scores, explanation: Explanation) -> pa.Table:
        assert self.reasons
        coefficients = self.stored.fit.recalibration or (0, 1)
        explanation = fill_variable_labels(explanation, self.stored.provenance.study.get("variables", {}))
        reasons = rank_reasons(explanation, to_log_odds(scores.risk), self.reasons.most, *coefficients)
        score = reasons["score"].to_numpy()
        columns = dict(zip(reasons.columns, reasons.to_arrow().columns, strict=True))
        return self._build_table(REASONS, rows, scores.row[score], columns | {"hours": scores.hours[score]})

    def _build_table(self, schema: pa.Schema, rows: pa.Table, row: np.ndarray, columns: dict[str, object]) -> pa.Table:
        identity = {"model": self.stored.name, "model_version": self.stored.version}
        columns = columns | {name: pa.repeat(value, len(row)) for name, value in identity.items()}
        arrays = [columns[name] if name in columns else rows[name].take(row) for name in schema.names]
        return pa.table(arrays, schema=schema)


def compute_periods(hours: np.ndarray, period_hours: float) -> np.ndarray:
    """Return the period, from 1, that holds each of `hours`. A period includes its end."""
    return np.maximum(np.ceil((hours * 3600).round() / (period_hours * 3600)), 1).astype(np.int32)


def apply_scorers(scorers: Sequence[Scorer], batches: Iterable[pa.Table]) -> Iterator[Output]:
    """Apply each of `scorers` to `batches`. A batch may end within a stay, so each model's context carries over."""
    contexts: list[list[pa.Table]] = [[] for _ in scorers]
    for batch in batches:
        for scorer, context in zip(scorers, contexts, strict=True):
            selected = batch if scorer.only is None else batch.filter(scorer.only)
            for rows, first_new_row in iter_with_context(scorer.model, context, selected):
                yield from scorer.score_rows(rows, first_new_row)


def iter_with_context(model: Model, context: list[pa.Table], batch: pa.Table) -> Iterator[tuple[pa.Table, int]]:
    """Yield `context` and a non-empty `batch` together, with the batch's first index; then update `context`."""
    if not len(batch):
        return
    rows = pa.concat_tables([*context, batch]).combine_chunks()
    yield rows, len(rows) - len(batch)
    if model.looks_back:
        last_stay = rows.filter(pc.and_(*(pc.equal(rows[name], rows[name][-1]) for name in STAY_KEY)))
        context[:] = [last_stay.take(model.context(last_stay))]
