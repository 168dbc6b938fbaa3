"""An external score as a series to evaluate. Nothing is fitted to it: points stay points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.errors import BedwatchError
from bedwatch.evaluation.reading import EXTERNAL_TABLE, EvaluatedScores, PatientPartition
from bedwatch.evaluation.scans import TableScan
from bedwatch.evaluation.series import ScoreSeries
from bedwatch.features.cohort import is_scored
from bedwatch.fingerprints import compute_fingerprint
from bedwatch.labels import Labels
from bedwatch.schemas import ID_COLUMNS
from bedwatch.scoring.rows import compute_periods
from bedwatch.storage.tables import TableStore
from bedwatch.study.external_scores import FULL_SCALES, SOURCE_PREFIX, ExternalScore, Scale
from bedwatch.study.settings import Split, Study
from bedwatch.study.splits import is_by_patient, is_test, match_held_out


@dataclass(frozen=True, kw_only=True)
class ExternalSeries(ScoreSeries):
    study: Study
    scale: Scale
    split: Split | None
    """Selects the test patients, as for the models beside it. With None, every patient is one."""

    @classmethod
    def from_store(cls, store: TableStore, study: Study, name: str, split: Split | None) -> Self | None:
        """Return None if the score has no rows. Raises BedwatchError if its scale is ambiguous."""
        settings, rows, is_score = (
            study.external_scores[name],
            store.open_dataset(EXTERNAL_TABLE),
            ds.field("score") == name,
        )
        if not rows.count_rows(filter=is_score):
            return None
        scale = settings.scale or _infer_scale(rows, name, settings)
        threshold = None if settings.threshold is None else settings.threshold / _get_divisor(settings, scale)
        if scale in FULL_SCALES and threshold is not None and not 0 <= threshold <= 1:
            raise BedwatchError(
                f"{SOURCE_PREFIX}{name}: `threshold` is {settings.threshold:g}, and the scores' scale is {scale}; "
                f"expected 0 to {FULL_SCALES[scale]}"
            )
        version = compute_fingerprint(settings)
        return cls(
            name=name,
            version=version,
            signature=compute_fingerprint(version, store.get_data_version(EXTERNAL_TABLE), split),
            target=study.get_target(name),
            threshold=threshold,
            has_alerts=threshold is not None,
            is_probability=scale in FULL_SCALES,
            is_negated=settings.lower_is_worse,
            notes=[f"The study sets no `scale` for it, so its values imply the scale: {scale}."] * (not settings.scale),
            study=study,
            scale=scale,
            split=split,
        )

    def describe_origin(self) -> dict[str, Any]:
        settings = self.study.external_scores[self.name]
        described = settings.model_dump(include={"time", "at_hours", "threshold", "lower_is_worse"})
        return {"external": described | {"scale": self.scale, "is_split": self.split is not None}}

    def list_tables(self) -> list[str]:
        return [EXTERNAL_TABLE]

    def select_scores(self, partition: PatientPartition, labels: Labels) -> EvaluatedScores:
        stays = partition.stays.select("number", split=self._assign_splits(partition.stays))
        cohort = stays.filter(partition.stays.select(is_scored(self.study.cohort, pl.col, ())).to_series())
        rows = partition.tables[EXTERNAL_TABLE].filter(score=self.name).join(cohort, on="number", maintain_order="left")
        risk = pl.col("value") / _get_divisor(self.study.external_scores[self.name], self.scale)
        rows = rows.select(
            "number",
            "hours",
            "split",
            period=compute_periods(rows["hours"].to_numpy(), self.study.period_hours),
            risk=risk,
            alert=risk >= (np.inf if self.threshold is None else self.threshold),
            in_cohort=True,
        )
        return EvaluatedScores.from_rows(rows, labels, partition.stays)

    def _assign_splits(self, numbered_stays: pl.DataFrame) -> pl.Expr:
        stays = numbered_stays.select("hospital_id", "patient_id", "started_at").to_arrow()
        if self.split is None:
            is_held_out = pl.lit(True)
        elif is_by_patient(self.split):
            is_held_out = pl.lit(is_test(stays["patient_id"], self.split))
        else:
            training_patients = pl.Series(stays.filter(~match_held_out(self.split))["patient_id"])
            is_held_out = ~pl.col("patient_id").is_in(training_patients.implode())
        return pl.when(is_held_out).then(pl.lit("test")).otherwise(pl.lit("train"))


def build_external_scan(names: Sequence[str]) -> TableScan:
    return TableScan(EXTERNAL_TABLE, [*ID_COLUMNS, "score", "hours", "value"], pa.table({"score": names}))


def _get_divisor(settings: ExternalScore, scale: Scale) -> int:
    """Return the number by which a value is divided to give a `risk`, which is higher for a sicker patient."""
    return -1 if settings.lower_is_worse else FULL_SCALES.get(scale, 1)


def _infer_scale(rows: ds.Dataset, name: str, settings: ExternalScore) -> Scale:
    """Raises BedwatchError if the values could be probabilities or points with a sentinel, such as -1, among them."""
    value = ds.field("value")
    fraction_count, negative_count, large_count = (
        rows.count_rows(filter=(ds.field("score") == name) & where)
        for where in ((value > 0) & (value < 1), value < 0, value > 1)
    )
    if negative_count or 0 < large_count < fraction_count:
        raise BedwatchError(
            f"{SOURCE_PREFIX}{name}: {negative_count:,} scores are below 0, {fraction_count:,} between 0 and 1, and "
            f"{large_count:,} above 1; set `scale` to probability, percent or points, and put any sentinel in `blanks`"
        )
    return "probability" if fraction_count and not (large_count or settings.lower_is_worse) else "points"
