"""Fits CI-M in two stages: the index networks, then the calibration of each period."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
from scipy.sparse import csr_array, vstack

from bedwatch.errors import BedwatchError
from bedwatch.features.cohort import is_evaluated
from bedwatch.features.period_table import list_statistic_columns
from bedwatch.models.alerts import alert_threshold
from bedwatch.models.cim.calibration import Calibration, HeldOut
from bedwatch.models.cim.indices import compute_fold_indices
from bedwatch.models.cim.inputs import Inputs
from bedwatch.models.cim.settings import MIN_CLASS_SIZE, CimSettings
from bedwatch.models.common.cases import validate_class_counts
from bedwatch.models.common.descent import Schedule, train_stack
from bedwatch.models.common.examples import Examples, load_inputs
from bedwatch.models.common.parallel import map_tasks, scale_progress
from bedwatch.models.common.stack import initialize_weights, separate_folds
from bedwatch.models.interface import Fit, Parts, ProgressCallback, Serializable, TrainingRows, WorkerGroup
from bedwatch.schemas import DEATH, STAY_KEY
from bedwatch.study.settings import Study
from bedwatch.study.splits import assign_folds
from bedwatch.threads import map_in_threads

_MIN_RELIABLE_CASES = 100
_MIN_WARD_STAYS = 50
_ROWS_PER_BLOCK = 20_000
_PERIODS_PER_CPU_STACK = 2
"""A small stack stays in the processor's cache, and stops as soon as its own periods have converged."""
_MAX_L2 = 0.06
_PERIOD_RATE = 0.5
"""The learning rate for fine-tuning a period, relative to that of the common networks."""


def fit_cim(
    model_class: Callable[..., Serializable],
    settings: CimSettings,
    study: Study,
    source: TrainingRows,
    team: WorkerGroup,
) -> Fit:
    assert study.periods  # the study has checked
    period_count = math.ceil(settings.last_hour / study.periods.hours)
    rows = source.sample_stays(settings.most_moments).read(
        (ds.field("period") <= period_count) & ds.field("complete"),
        skipped_columns=["drug_share", *list_statistic_columns(study.periods.variables, ("last",))],
    )

    stays = _summarize_stays(rows, study)
    deaths = int(stays["label"].sum())
    is_of_death = settings.outcomes == [DEATH]
    _validate_class_counts(stays)
    inputs = Inputs.fit(rows, study.periods.variables, study.seed)
    data = TrainingData.from_rows(rows, inputs, study, settings)
    time_steps, is_evaluated = pl.DataFrame(rows.select(["stay", "hours"])), data.is_evaluated
    del rows

    targets = _select_targets(settings, stays)
    stacks = fit_networks(data, targets, deaths, settings, study.seed, team)
    candidates = [_calibrate_index(data, *pair, settings, team) for pair in zip(targets, stacks, strict=True)]
    best = min(candidates, key=lambda candidate: candidate.loss)

    last = len(best.weights[0])
    notes = []
    if len(targets) > 1:
        notes.append(f"The index learnt {best.target}, which did better in cross-validation than the other target.")
    if best.sparse_periods:
        notes.append(
            f"{len(best.sparse_periods)} of {last} periods, from period {best.sparse_periods[0]}, have under "
            f"{settings.fewest_deaths} cases or controls: they keep the common network or the pooled calibration."
        )
    if deaths < _MIN_RELIABLE_CASES:
        notes.append(f"Only {deaths} training stays have the outcome: expect rough scores.")
    return Fit(
        model_class(inputs, best.weights, best.calibration).to_parts(),
        alert_threshold(study.alerts, source.labels, time_steps.filter(is_evaluated), best.risks[is_evaluated]),
        {
            "stays": len(stays),
            "deaths" if is_of_death else "cases": deaths,
            "periods": last,
            "inputs": inputs.count_inputs(),
            "target": best.target,
        },
        notes,
    )


def _summarize_stays(rows: pa.Table, study: Study) -> pl.DataFrame:
    frame = pl.DataFrame(rows.select([*STAY_KEY, "patient_id", "label", "had_icu", "complete"]))
    return frame.group_by(STAY_KEY).agg(
        pl.col("patient_id").first(),
        pl.col("label", "had_icu").any(),
        is_evaluated=is_evaluated(study.cohort, pl.col, frame.columns).any(),
    )


def _validate_class_counts(stays: pl.DataFrame) -> None:
    if len(stays) and not stays["is_evaluated"].any():
        raise BedwatchError(
            "no training stay shows intensive care; map the care settings, or set cohort.icu_care=false"
        )
    died, survived = (stays.filter("is_evaluated", label=outcome)["patient_id"].n_unique() for outcome in (True, False))
    validate_class_counts(died, survived, "the outcome", MIN_CLASS_SIZE)


def _select_targets(settings: CimSettings, stays: pl.DataFrame) -> list[str]:
    in_icu = int(stays["had_icu"].sum())
    has_both = min(in_icu, len(stays) - in_icu) >= _MIN_WARD_STAYS
    if settings.target == "care" and not has_both:
        raise BedwatchError(
            f"models.cim.target=care needs {_MIN_WARD_STAYS} stays with intensive care and as many without"
        )
    if settings.target == "auto":
        return ["death", "care"] if has_both else ["death"]
    return [settings.target]


@dataclass(frozen=True)
class TrainingData:
    """The training rows as arrays, in order of stay and period."""

    inputs: np.ndarray
    drugs: csr_array
    """The inputs that follow `inputs`."""
    targets: dict[str, np.ndarray]
    period: np.ndarray
    fold: np.ndarray
    ventilated: np.ndarray
    had_icu: np.ndarray
    is_evaluated: np.ndarray
    is_typical: np.ndarray

    @classmethod
    def from_rows(cls, rows: pa.Table, inputs: Inputs, study: Study, settings: CimSettings) -> TrainingData:
        matrix = np.empty((len(rows), len(inputs.centre)), np.float32)

        def convert_block(first: int) -> csr_array:
            block = rows.slice(first, _ROWS_PER_BLOCK)
            matrix[first : first + _ROWS_PER_BLOCK] = inputs.build_scaled_inputs(block)
            return inputs.build_drug_inputs(block).astype(np.float32)

        drugs = vstack(map_in_threads(convert_block, range(0, len(rows), _ROWS_PER_BLOCK)), "csr")
        is_typical = rows["is_typical"].to_numpy()
        return cls(
            matrix,
            drugs,
            {"death": rows["label"].to_numpy(), "care": rows["icu_hours"].to_numpy() > 0},
            rows["period"].to_numpy(),
            assign_folds(rows["patient_id"], study.split, settings.folds),
            rows["ventilated"].to_numpy(),
            rows["had_icu"].to_numpy(),
            is_evaluated(study.cohort, lambda name: rows[name].to_numpy(), rows.column_names) & is_typical,
            is_typical,
        )

    def list_trainable_periods(self, min_count: int, target: str) -> list[int]:
        """Return the periods with at least `min_count` rows of each class of `target`."""
        label, period = self.targets[target][self.is_typical], self.period[self.is_typical]
        counts = [np.bincount(period[label == value], minlength=self.period.max() + 1) for value in (False, True)]
        return [int(period) for period in np.flatnonzero(np.minimum(*counts) >= min_count)]


@dataclass(frozen=True)
class _Candidate:
    target: str
    weights: list[np.ndarray]
    calibration: Calibration
    loss: float
    risks: np.ndarray
    sparse_periods: list[int]


def fit_networks(
    data: TrainingData, targets: list[str], deaths: int, settings: CimSettings, seed: int, team: WorkerGroup
) -> list[list[np.ndarray]]:
    """Stage 1: train networks on all periods, then fine-tune a copy per period. Returns a stack for each target."""
    inputs, drugs = load_inputs(data.inputs, data.drugs, team.device)
    examples = {target: Examples(inputs, data.targets[target], data.fold, drugs) for target in targets}
    decay, rate = min(settings.l2 / deaths, _MAX_L2), settings.learning_rate
    schedule = Schedule(
        settings.common_steps, rate, decay, settings.batch_size, settings.dropout, settings.input_dropout
    )
    input_count = data.inputs.shape[1] + data.drugs.shape[1]
    start = initialize_weights(input_count, settings.hidden, settings.folds, np.random.default_rng(seed))

    def train_common(target: str, on_progress: ProgressCallback) -> list[np.ndarray]:
        def fit_parts() -> Parts:
            layers = train_stack(start, examples[target], {0: np.arange(len(inputs))}, schedule, seed, on_progress)
            (parts := Parts()).put_list("layers", layers)
            return parts

        return team.kept(f"common-{target}", fit_parts).get_list("layers")

    results = map_tasks(
        team, train_common, targets, scale_progress(team.report_progress, 0, 0.5), use_threads=team.device == "cpu"
    )
    common = dict(zip(targets, results, strict=True))
    period_schedule = replace(
        schedule, steps=settings.period_steps, learning_rate=rate * _PERIOD_RATE, validation_rows=512
    )

    def train_periods(task: tuple[str, np.ndarray], on_progress: ProgressCallback) -> list[np.ndarray]:
        target, periods = task
        rows_by_period = {int(period): np.flatnonzero(data.period == period) for period in periods}
        return train_stack(common[target], examples[target], rows_by_period, period_schedule, seed, on_progress)

    tasks = [
        (target, periods)
        for target in targets
        for periods in _group_periods(data.list_trainable_periods(settings.fewest_deaths, target), team)
    ]
    results = map_tasks(
        team, train_periods, tasks, scale_progress(team.report_progress, 0.5, 0.9), use_threads=team.device == "cpu"
    )
    stacks = {target: [np.repeat(layer, data.period.max(), axis=0) for layer in common[target]] for target in targets}
    for (target, periods), layers in zip(tasks, results, strict=True):
        for stack, layer in zip(stacks[target], layers, strict=True):
            stack[periods - 1] = layer
    return list(stacks.values())


def _group_periods(periods: list[int], team: WorkerGroup) -> list[np.ndarray]:
    """Split `periods` into the groups that are each trained as one stack."""
    group_count = team.size
    if team.device == "cpu":
        thread_count = team.size * team.thread_count
        group_count = thread_count * math.ceil(len(periods) / _PERIODS_PER_CPU_STACK / thread_count)
    return np.array_split(periods, min(group_count, len(periods))) if periods else []


def _calibrate_index(
    data: TrainingData, target: str, weights: list[np.ndarray], settings: CimSettings, team: WorkerGroup
) -> _Candidate:
    """Stage 2: calibrate the out-of-fold index of the stack `weights`."""
    index = compute_held_out_index(data, weights, team)
    columns = (index, data.ventilated, data.had_icu, data.period, data.targets["death"], data.fold)
    typical_rows = HeldOut(*(column[data.is_typical] for column in columns))
    periods = data.list_trainable_periods(settings.fewest_deaths, "death")
    calibration, loss = Calibration.fit(typical_rows, len(weights[0]), periods)
    risk = calibration.predict_risk(index, data.ventilated, data.had_icu, data.period)
    with_both = set(periods) & set(data.list_trainable_periods(settings.fewest_deaths, target))
    sparse = [period for period in range(1, len(weights[0]) + 1) if period not in with_both]
    return _Candidate(target, weights, calibration, loss, risk, sparse)


def compute_held_out_index(data: TrainingData, weights: list[np.ndarray], team: WorkerGroup) -> np.ndarray:
    """Return each row's index from the one network of its period in `weights` that did not train on it."""
    networks, slot = separate_folds(weights), (data.period - 1) * weights[1].shape[1] + data.fold

    def compute_block_index(rows: slice, _: ProgressCallback) -> np.ndarray:
        index: np.ndarray = compute_fold_indices(networks, slot[rows], data.inputs[rows], data.drugs[rows])[0]
        return index

    size = math.ceil(len(slot) / team.size / team.thread_count)
    blocks = [slice(first, first + size) for first in range(0, len(slot), size)]
    return np.concatenate(map_tasks(team, compute_block_index, blocks))
