"""The training patients' time steps, their targets, and the learners' samples of them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.features.categories import list_frequent_values
from bedwatch.features.channels import Channels
from bedwatch.features.cohort import is_evaluated
from bedwatch.models.common.cases import assign_stratified_folds, count_cases
from bedwatch.models.ensemble.inputs import MIN_STAYS, Inputs
from bedwatch.models.ensemble.priors import Priors
from bedwatch.models.ensemble.scaling import Scaling
from bedwatch.models.ensemble.settings import EnsembleSettings
from bedwatch.models.ensemble.timeline import CATEGORIES, Reader, Timeline
from bedwatch.models.interface import TrainingRows
from bedwatch.schemas import PERIOD_FEATURES
from bedwatch.study.settings import Study

_NEAR_MISS = 0.3
"""The soft target just beyond the horizon. It decays exponentially, with a time constant of four horizons."""
_MAX_CATEGORIES, _MANY_CASES = 30, 300
_LATE_EXPONENT = 1.5
"""Without a horizon, a time step's weight falls by this power of its position beyond the median stay's length."""
_READ_THREADS = 2
"""The threads that build timelines. Two match the throughput of the table's scan."""
_SCALING_ROWS, _ROWS_PER_BLOCK = 8000, 1024
_NEVER_MEASURED = 2.5
"""The standardized time since the last reading, for a channel that has none."""


@dataclass(frozen=True)
class Cohort:
    timeline: Timeline
    inputs: Inputs
    priors: Priors
    time_steps: pl.DataFrame
    """In timeline order: `stay`, `hours`, `label`, `target`, `weight`, `fold`, `is_typical` and `is_evaluated`."""
    counts: dict[str, int]
    notes: list[str]

    @classmethod
    def read(cls, settings: EnsembleSettings, study: Study, source: TrainingRows, base: Inputs | None = None) -> Self:
        """Read the training rows. The inputs include all those of `base`, with its channels and windows."""
        source, has_periods = source.sample_stays(settings.most_moments), settings.features == PERIOD_FEATURES
        reader = _create_reader(settings, study, _read_categories(source), base)

        def read_batch(batch: pa.Table) -> tuple[Timeline, pl.DataFrame]:
            timeline, row = reader.build_timeline(batch, batch["stay"].to_numpy())
            rows = pl.DataFrame(
                batch.select(["stay", "stay_id", "patient_id", "is_typical", *["complete", "had_icu"] * has_periods])
            )
            rows = rows.select(
                "stay",
                "patient_id",
                "is_typical",
                complete=pl.col("complete") if has_periods else True,
                is_evaluated=is_evaluated(study.cohort, pl.col, rows.columns) & pl.col("is_typical"),
            )
            return timeline, source.labels.add_labels(rows[row].with_columns(hours=timeline.hours))

        with ThreadPoolExecutor(_READ_THREADS) as pool:
            batches = source.batches([*reader.columns(), *["complete"] * has_periods])
            results = list(pool.map(read_batch, batches, buffersize=2 * _READ_THREADS))
        timelines, parts = [timeline for timeline, _ in results], [rows for _, rows in results]
        schema = {"stay": pl.UInt32, "patient_id": pl.String, "complete": pl.Boolean, "label": pl.Boolean}
        # An incomplete period would leak that the stay has ended.
        time_steps = (pl.concat(parts) if parts else pl.DataFrame(schema=schema)).with_columns(
            pl.when("complete").then("label")
        )
        counts, notes = count_cases(time_steps.drop_nulls("label"), "the outcome")
        count_cases(time_steps.filter("is_evaluated").drop_nulls("label"), "the outcome within the study's cohort")

        timeline, order = Timeline.concatenate_parts(timelines)
        time_steps, horizon = time_steps[order], settings.horizon_hours or 1
        near = (_NEAR_MISS * ((1 - pl.col("lead_hours") / horizon) / 4).exp()).fill_null(0)
        time_steps = time_steps.select(
            "stay",
            "hours",
            "label",
            "is_evaluated",
            "is_typical",
            target=pl.when("label").then(1.0).when(~pl.col("label")).then(near),
            weight=pl.lit(1.0) if settings.horizon_hours else _compute_position_weights(timeline),
            fold=assign_stratified_folds(
                time_steps, settings.folds or (5 if counts["cases"] < _MANY_CASES else 3), study.seed
            ),
        )
        short_hours, long_hours = base.windows if base else (settings.short_hours, settings.long_hours)
        inputs = Inputs.fit(reader, timeline, short_hours, long_hours, settings.whole_stay)
        inputs = inputs.add_columns(base) if base else inputs
        notes += _list_source_notes(settings, study, base) if base else []
        priors = Priors.from_inputs(inputs, settings, timeline.compute_median_age())
        return cls(timeline, inputs, priors, time_steps, counts, notes)

    def iter_matrices(self, mask: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the time steps that `mask` selects in blocks: their range among those, and [column, time step]."""
        end = 0
        for block in self.timeline.iter_blocks(_ROWS_PER_BLOCK * len(mask) // max(mask.sum(), 1)):
            matrix = self.inputs.build_matrix(self.timeline, block, mask[block])
            yield slice(end, end := end + matrix.shape[1]), matrix

    def fit_scaling(self, aspects: tuple[str, ...], mask: np.ndarray, rng: np.random.Generator) -> Scaling:
        """Fit the normal scores of `aspects` and the static features, on a sample of the time steps in `mask`."""
        columns = np.append(self.inputs.get_aspect_columns(aspects), self.inputs.statics)
        unknown = _NEVER_MEASURED * (self.inputs.column_aspects[columns] == "since")
        return Scaling.fit(self.sample_matrix(mask, rng), columns, unknown)

    def sample_matrix(self, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return [column, time step] for a sample of the time steps in `mask`, to take quantiles of."""
        is_sampled = mask & (rng.random(len(mask)) * mask.sum() < _SCALING_ROWS)
        matrix = np.concatenate([matrix for _, matrix in self.iter_matrices(is_sampled)], axis=1)
        stay = self.timeline.stay[is_sampled]
        for column in self.inputs.statics:  # the knots of a rare static would be a few patients' values
            if len(np.unique(stay[~np.isnan(matrix[column])])) < MIN_STAYS:
                matrix[column] = np.nan
        return matrix

    def sample_weights(self, unit: np.ndarray, max_rows: int, rng: np.random.Generator) -> np.ndarray:
        """Return each time step's weight, 0 outside the sample. Those with the same `unit` are drawn together."""
        label = self.time_steps["label"].fill_null(False).to_numpy()
        is_case = (np.bincount(unit, label) > 0)[unit]
        is_used = (np.bincount(unit, self.time_steps["label"].is_not_null().to_numpy()) > 0)[unit]
        cases, controls = is_case.sum(), (is_used & ~is_case).sum()
        control_fraction = min(1, max(max_rows - cases, max_rows / 2) / max(controls, 1))
        probability = np.where(is_case, min(1, (max_rows - control_fraction * controls) / cases), control_fraction)
        # The blend's calibration restores the rest of the balance.
        weight = self.time_steps["weight"].to_numpy() * np.sqrt(probability.max() / probability)
        return (is_used & (rng.random(unit[-1] + 1)[unit] < probability)) * weight


def _create_reader(
    settings: EnsembleSettings, study: Study, categories: dict[str, list[str]], base: Inputs | None
) -> Reader:
    if base:
        merged = {
            name: list(dict.fromkeys(old + categories.get(name, []))) for name, old in base.reader.categories.items()
        }
        return replace(base.reader, categories=merged)
    drugs = sorted(study.drug_classes) if settings.features == PERIOD_FEATURES else []
    return Reader(
        Channels.from_study(settings.features, study).add_thresholds(study, settings.outcomes), drugs, categories
    )


def _list_source_notes(settings: EnsembleSettings, study: Study, base: Inputs) -> list[str]:
    local_names = _create_reader(settings, study, {}, None).list_input_names()
    source_names = set(base.reader.list_input_names())
    unused = [name for name in local_names if name not in source_names]
    notes = [f"It leaves out {', '.join(unused)}, which the other site's study lacks."] * bool(unused)
    if (windows := tuple(base.windows)) != (settings.short_hours, settings.long_hours):
        notes.append(f"It keeps the other site's short_hours and long_hours: {windows[0]:g} and {windows[1]:g}.")
    return notes


def _compute_position_weights(timeline: Timeline) -> np.ndarray:
    """Keep a few long stays from dominating. A weight depends only on the past, so it biases no risk."""
    median_length = np.median(np.unique(timeline.stay, return_counts=True)[1])
    return np.minimum(1, median_length / (timeline.get_positions() + 1)) ** _LATE_EXPONENT


def _read_categories(source: TrainingRows) -> dict[str, list[str]]:
    rows = [pl.DataFrame(batch.select(["stay", *CATEGORIES])).unique() for batch in source.batches(list(CATEGORIES))]
    if not rows:
        return {}
    stays = pl.concat(rows).unique()
    return {name: list_frequent_values(stays[name], _MAX_CATEGORIES) for name in CATEGORIES}
