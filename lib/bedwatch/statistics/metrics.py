"""A row of the `metrics` table, and the sample of labelled scores that metrics are computed from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from bedwatch.statistics import bins
from bedwatch.statistics.distribution import Distribution
from bedwatch.statistics.intervals import PATIENT_BLOCKS

_MAX_RISK_BINS, _BINNED_PATIENT_BLOCKS = 4096, 256


@dataclass(frozen=True)
class Metric:
    metric: str
    value: float | None
    n: int
    events: int
    low: float | None = None
    high: float | None = None
    stratum: str | None = None
    period: int | None = None
    point: float | None = None
    cases: int | None = None

    def to_row(self, protocol: str) -> dict[str, Any]:
        estimates = {"value": self.value, "low": self.low, "high": self.high}
        finite = {key: None if x is None or not math.isfinite(x) else float(x) for key, x in estimates.items()}
        return vars(self) | finite | {"protocol": protocol}


@dataclass(frozen=True)
class MergeableMetrics:
    """One partition's counts or, with `are_means`, means over `n`. Merging adds `n`, `events` and `cases`."""

    metrics: list[Metric]
    are_means: bool = False

    @classmethod
    def merge_parts(cls, parts: Sequence[Self]) -> Self:
        groups: dict[tuple[object, ...], list[Metric]] = {}
        for row in (row for part in parts for row in part.metrics):
            groups.setdefault((row.metric, row.stratum, row.period, row.point), []).append(row)
        merged, are_means = [], parts[0].are_means
        for rows in groups.values():
            n, events = sum(row.n for row in rows), sum(row.events for row in rows)
            value = sum((row.value or 0) * (row.n / n if are_means else 1) for row in rows)
            cases = None if rows[0].cases is None else sum(row.cases or 0 for row in rows)
            merged.append(replace(rows[0], value=value, n=n, events=events, cases=cases))
        return cls(merged, are_means)


@dataclass(frozen=True)
class SampleSize:
    scores: int
    events: int
    """The scores with the outcome."""
    cases: int
    """The patients with the outcome."""

    @classmethod
    def from_frame(cls, scores: pl.DataFrame) -> Self:
        case_patients = scores["patient"].filter(scores["label"])
        return cls(len(scores), len(case_patients), case_patients.n_unique())

    @classmethod
    def merge_parts(cls, parts: Sequence[Self]) -> Self:
        return cls(*(sum(getattr(part, name) for part in parts) for name in ("scores", "events", "cases")))

    @property
    def has_both_outcomes(self) -> bool:
        return 0 < self.events < self.scores

    def make_metric(
        self,
        metric: str,
        value: float | None,
        low: float | None = None,
        high: float | None = None,
        stratum: str | None = None,
        point: float | None = None,
    ) -> Metric:
        return Metric(metric, value, self.scores, self.events, low, high, stratum, point=point, cases=self.cases)


@dataclass(frozen=True)
class Sample:
    """Scores in ascending order of risk. A row stands for `count` equal scores."""

    risk: np.ndarray
    outcome: np.ndarray
    patient: np.ndarray
    """A number for each patient, or block of patients. Intervals resample these, since their scores are correlated."""
    alert: np.ndarray
    count: np.ndarray
    fold: np.ndarray | None = None
    """For the pooled scores of a cross-validation, each score's fold, within which AUROC and slope compare scores."""
    case_count: int | None = None
    """The patients with the outcome, if `patient` may number blocks."""
    bin_shift: int = 0

    @classmethod
    def from_scores(
        cls,
        risk: np.ndarray,
        outcome: np.ndarray,
        patient: np.ndarray,
        alert: np.ndarray | None = None,
        fold: np.ndarray | None = None,
    ) -> Self:
        alert = np.zeros(len(risk), bool) if alert is None else alert
        return cls(risk, outcome, patient, alert, np.ones(len(risk), np.int32), fold).sort_by_risk()

    @classmethod
    def merge_parts(cls, parts: Sequence[Self]) -> Self:
        """Merge samples of different patients.

        Beyond `MAX_EXACT_VALUES` scores, each risk becomes the mean of its bin, and a row counts the scores of one
        block of patients in one bin. Alerts have bins of their own, so that no risk crosses the threshold.
        """
        names = ["risk", "patient", "outcome", "alert", *["fold"] * (parts[0].fold is not None), "count"]
        rows = pl.DataFrame({name: np.concatenate([getattr(part, name) for part in parts]) for name in names})
        rows = rows.with_columns(pl.col("patient") % PATIENT_BLOCKS, pl.col("count").cast(pl.Int64))
        shift, risk, count = max(part.bin_shift for part in parts), pl.col("risk"), pl.col("count")
        if rows["count"].sum() > bins.MAX_EXACT_VALUES:
            keys, shift = bins.assign_bins(rows["risk"].to_numpy(), _MAX_RISK_BINS, shift)
            mean = ((risk * count).sum() / count.sum()).clip(risk.min(), risk.max())  # the clip retains ties
            rows = rows.with_columns(pl.col("patient") % _BINNED_PATIENT_BLOCKS, bin=keys)
            rows = rows.with_columns(mean.over("bin", "alert")).group_by(names[:-1]).agg(count.sum())
        columns = {column.name: column.to_numpy(writable=True) for column in rows.sort(names[:-1])}
        return cls(**columns, case_count=sum(part.size.cases for part in parts), bin_shift=shift)

    def __getitem__(self, rows: np.ndarray) -> Self:
        fold = None if self.fold is None else self.fold[rows]
        return type(self)(
            self.risk[rows], self.outcome[rows], self.patient[rows], self.alert[rows], self.count[rows], fold
        )

    def sort_by_risk(self) -> Self:
        order = pl.Series(self.risk).arg_sort().to_numpy()  # stable, and faster than NumPy's stable sort
        return replace(self[order], case_count=self.case_count)

    def renumber_patients(self) -> Self:
        """Number the patients consecutively, so that few share their bootstrap weights."""
        is_present = np.bincount(self.patient) > 0
        return replace(self, patient=(np.cumsum(is_present, dtype=np.uint32) - 1)[self.patient])

    @cached_property
    def size(self) -> SampleSize:
        cases = len(np.unique(self.patient[self.outcome])) if self.case_count is None else self.case_count
        return SampleSize(int(self.count.sum()), int(self.count[self.outcome].sum()), cases)

    @property
    def has_both_outcomes(self) -> bool:
        return self.size.has_both_outcomes

    @property
    def risks(self) -> Distribution:
        return Distribution(self.risk, self.count)

    @property
    def case_risks(self) -> Distribution:
        return Distribution(self.risk[self.outcome], self.count[self.outcome])

    def sum_by_patient(self, values: np.ndarray | float) -> np.ndarray:
        return np.bincount(self.patient, self.count * values)
