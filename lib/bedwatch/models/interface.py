"""The interface between a model and the stages that train, score and evaluate it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

import numpy as np
import pyarrow as pa
import safetensors.numpy
from pydantic import Field

from bedwatch.schemas import DEATH
from bedwatch.storage.paths import StoragePath, write_atomically
from bedwatch.study.model_plugins import load_model_class
from bedwatch.study.section import Section
from bedwatch.study.targets import Target

if TYPE_CHECKING:
    import polars as pl
    import pyarrow.dataset as ds

    from bedwatch.labels import Labels
    from bedwatch.statistics.metrics import Metric
    from bedwatch.study.settings import Study


class TargetSettings(Section):
    """Settings of a model whose target the study configures."""

    outcomes: list[str] = Field(default=[DEATH], min_length=1)
    horizon_hours: float | None = Field(default=None, gt=0)
    """The model predicts any of `outcomes` within this many hours or, if None, in the rest of the stay."""


class TrainingRows(Protocol):
    """The feature rows of the cohort's training stays with a known outcome, plus `died` and the index `stay`."""

    @property
    def labels(self) -> Labels: ...

    def sample_stays(self, max_time_steps: int) -> TrainingRows:
        """Sample stays to about `max_time_steps`, oversampling cases. The `is_typical` rows are a uniform sample."""

    def read(
        self, where: ds.Expression | None = None, unlabelled_too: bool = False, skipped_columns: Collection[str] = ()
    ) -> pa.Table:
        """Return the rows that match `where`, sorted by stay and `hours`, with the columns of `Labels.at`.

        The feature table's `skipped_columns` are not read.
        """

    def batches(self, columns: list[str]) -> Iterator[pa.Table]:
        """Yield `columns` in unordered batches, for tables larger than memory."""

    def read_stays(self) -> pl.DataFrame:
        """Return the training rows of `stays`, in the cohort or not, with `stay` and the `spans` of `records`.

        `spans` is null unless the model reads monitor data and the study has the `published` protocol.
        """


type ProgressCallback = Callable[[float], None]
"""Receives the completed fraction of some work, from 0 to 1."""


def ignore_progress(fraction: float) -> None:
    pass


@dataclass(kw_only=True)
class WorkerGroup:
    """One worker's view of the processes that fit a model together. This base class is a single process."""

    rank: int = 0
    size: int = 1
    device: str = "cpu"
    thread_count: int = 1
    """The number of tasks that this worker may run concurrently."""
    checkpoint_directory: StoragePath | None = None
    """Shared only by fits of the same rows and settings, and deleted when the model is stored."""
    report_progress: ProgressCallback = ignore_progress

    def kept(self, name: str, fit: Callable[[], Parts], is_shared: bool = False) -> Parts:
        """Return `fit()` and checkpoint it as `name`, or load that checkpoint in a resumed fit.

        Ranks may call this independently. If `fit` calls `gather`, all ranks must call it with `is_shared` set.
        """
        if not self.checkpoint_directory:
            return fit()
        file = self.checkpoint_directory / f"{name}-{self.rank}-of-{self.size}.safetensors"
        if all(self.gather(file.is_file())) if is_shared else file.is_file():
            return Parts.from_bytes(file.read_bytes())
        parts = fit()
        write_atomically(file, parts.to_bytes())
        return parts

    def gather[T](self, value: T) -> list[T]:
        """Return every worker's `value` in rank order. All ranks must call this."""
        return [value]


def serialize_arrays(arrays: dict[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save({key: array.copy(order="C") for key, array in arrays.items()})


@dataclass
class Parts:
    """A fitted model's state as JSON values (`facts`) and NumPy `arrays`, which are stored without pickles."""

    facts: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = safetensors.numpy.load(content)
        return cls(json.loads(arrays.pop("").tobytes()), arrays)

    def to_bytes(self) -> bytes:
        return serialize_arrays(self.arrays | {"": np.frombuffer(json.dumps(self.facts).encode(), np.uint8)})

    def put(self, prefix: str, /, **values: Any) -> None:
        for name, value in values.items():
            (self.arrays if isinstance(value, np.ndarray) else self.facts)[f"{prefix}.{name}"] = value

    def put_list(self, prefix: str, arrays: Sequence[np.ndarray]) -> None:
        self.put(prefix, **{str(index): array for index, array in enumerate(arrays)})

    def get_list(self, prefix: str) -> list[np.ndarray]:
        arrays = self.get(prefix)
        return [arrays[str(index)] for index in range(len(arrays))]

    def get(self, prefix: str) -> dict[str, Any]:
        items = (self.facts | self.arrays).items()
        return {name.removeprefix(f"{prefix}."): value for name, value in items if name.startswith(f"{prefix}.")}


class Serializable(Protocol):
    """A fitted model as its fitting module sees it. That module is passed the class, to avoid an import cycle."""

    def to_parts(self) -> Parts: ...


RISK = "risk"
"""The key of the risk's own distribution in a `Reference`."""
Reference = dict[str, dict[str, list[float]]]
"""For each input: the `edges` of its deciles among training patients, and the `shares` between them, missing last."""


@dataclass(frozen=True)
class Population:
    """The patients that a model was fitted on."""

    ranges: dict[str, list[float]] = field(default_factory=dict)
    """The 1st and 99th percentiles of `age_years` and `gestation_weeks`, where enough stays have them."""
    reference: Reference = field(default_factory=dict)
    fingerprints: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Salted hashes that identify the training stays."""


@dataclass
class Fit:
    parts: Parts
    alert_threshold: float
    counts: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    figures: list[dict[str, Any]] = field(default_factory=list)
    """Rows for `metrics` that only training can compute, such as a paper's cross-validation."""
    exhibits: dict[str, str] = field(default_factory=dict)
    """Text for the report, by title."""
    recalibration: list[float] | None = None
    """An intercept and slope applied to the log odds of the model's risks. `alert_threshold` applies after them."""
    population: Population | None = None
    """Set by the training job, not by the model."""


@dataclass(frozen=True)
class Scores:
    row: np.ndarray
    """The index of each score's feature row."""
    hours: np.ndarray
    risk: np.ndarray
    """A calibrated probability."""
    turning_points: dict[str, np.ndarray] | None = None
    """With `finds_turning_points`: each score's `turning_point_hours`, `probability` and `is_detected`."""


@dataclass(frozen=True)
class Explanation:
    """Scores' log odds as a `baseline` plus an attribution per input. Any remainder is unattributed."""

    baseline: float
    inputs: list[str]
    shares: np.ndarray
    """[score, input]: the attributions, in log odds."""
    aspects: list[tuple[str, str]]
    """The display label and unit of each summary of an input, such as its latest value or its increase."""
    aspect: np.ndarray
    """[score, input]: the index in `aspects` of the summary with the largest contribution."""
    values: np.ndarray
    """[score, input]: that aspect's value."""
    variables: list[str | None] | None = None
    """For each of `aspects`: the study's variable, if any, that fills its placeholders `{label}` and `{unit}`."""


class Model(ABC):
    Settings: ClassVar[type[Section]]
    feature_set: ClassVar[str]
    trains_on: ClassVar[Literal["driver", "cores", "gpus"]] = "driver"
    """`driver` always fits in this process. The others checkpoint and can run on Ray; `gpus` falls back to cores."""
    looks_back: ClassVar[bool] = False
    """Whether a score depends on the stay's earlier rows. If so, rows come in order of stay and time."""
    explains: ClassVar[bool] = False
    can_adapt: ClassVar[bool] = False
    """Whether it implements `adapt`, which `train --from-model` calls."""
    finds_turning_points: ClassVar[bool] = False
    is_comparator: ClassVar[bool] = False
    """Whether it is a clinical score in current use, which the other models are compared with."""
    required_statics: ClassVar[tuple[str, ...]] = ()
    """Columns of `stays` that the model requires. `check` fails if one is empty in every stay."""
    upper_limits: ClassVar[dict[str, float]] = {}
    """Its paper's population: a stay with one of these statics at or above its limit is not trained on or scored."""
    follows_alert_rule: ClassVar[bool] = False
    """Whether `fit` takes its threshold from `alert_threshold`. The model card then states the study's rule."""
    min_class_size: ClassVar[int] = 3
    """The minimum number of training patients with the outcome, and without it."""

    @classmethod
    def table(cls, settings: Any) -> str:
        """Return the name of the feature table to read. Override it if that depends on `settings`."""
        return cls.feature_set

    @classmethod
    def list_required_statics(cls, settings: Any) -> tuple[str, ...]:
        return cls.required_statics

    @classmethod
    def get_upper_limits(cls, settings: Any) -> dict[str, float]:
        return cls.upper_limits

    @classmethod
    def should_use_processes(cls, settings: Any, study: Study) -> bool:
        """Whether the fit is long and holds the GIL, so that Ray workers are faster than threads despite start-up."""
        return False

    @classmethod
    def can_train_on_gpu(cls, settings: Any, rows: TrainingRows) -> bool:
        """Whether `fit` uses `team.device`. With `trains_on = "cores"`, a worker for each core shares the GPUs."""
        return cls.trains_on == "gpus"

    @classmethod
    def target(cls, settings: Any) -> Target:
        is_configured = isinstance(settings, TargetSettings)
        return Target(tuple(settings.outcomes), settings.horizon_hours) if is_configured else Target()

    @classmethod
    @abstractmethod
    def fit(cls, settings: Any, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        """Fit the model. Runs on every worker of `team`, and the result of rank 0 is stored."""

    def adapt(self, settings: Any, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        """Fit this model, which another site trained, to the local `rows`. Required if `can_adapt` is set.

        Runs like `fit`, with the local `settings`. `study.periods.variables` include this model's, which may have no
        local values. The result is complete: its risks are calibrated, and it has no `recalibration`.
        """
        raise NotImplementedError

    @classmethod
    @abstractmethod
    def from_parts(cls, parts: Parts) -> Self: ...

    @abstractmethod
    def columns(self) -> list[str]:
        """Return the feature columns that `scores` reads."""

    @abstractmethod
    def scores(self, features: pa.Table) -> Scores:
        """Score `features`. A score may depend only on its row and, with `looks_back`, earlier rows of its stay."""

    def explanations(
        self, features: pa.Table, chosen: Callable[[Scores], np.ndarray]
    ) -> Iterator[tuple[Scores, Explanation]]:
        """Yield blocks of the scores that the mask function `chosen` selects. Required if `explains` is set."""
        raise NotImplementedError

    def score_and_explain(
        self, features: pa.Table, select: Callable[[Scores], np.ndarray]
    ) -> Iterator[tuple[Scores, Iterable[tuple[Scores, Explanation]]]]:
        """Yield all scores in blocks, each with its `explanations`. Override it to compute both in one pass."""
        yield self.scores(features), self.explanations(features, select)

    def context(self, stay_so_far: pa.Table) -> np.ndarray:
        """Return the indices of the rows of `stay_so_far` that later scores depend on. Only those are retained."""
        return np.arange(len(stay_so_far))

    @classmethod
    def can_score_on_gpu(cls) -> bool:
        """Whether the class overrides `move_to`."""
        return cls.move_to is not Model.move_to

    def move_to(self, device: str) -> None:  # noqa: B027
        """Use the GPU `device` for later scoring, if the model benefits."""

    @classmethod
    def get_detail_table(cls, settings: Any) -> str | None:
        """Return the table for `predict_detailed_scores`, or None if `settings` do not request it."""
        return None

    def predict_detailed_scores(self, features: pa.Table) -> Scores:
        return self.scores(features)

    @classmethod
    def published_rows(
        cls, study: Study, scores: pl.DataFrame, features: ds.Dataset, labels: Labels
    ) -> pl.DataFrame | None:
        """Return the labelled `scores` that the model's paper evaluates, with the paper's `label`."""
        return None

    @classmethod
    def select_published_cohort(
        cls, study: Study, scores: pl.DataFrame, features: ds.Dataset, labels: Labels
    ) -> tuple[pl.DataFrame, list[Metric]]:
        """Return `published_rows`. Override this instead to add the counts of `apply_cohort_rules`."""
        rows = cls.published_rows(study, scores, features, labels)
        return scores.clear() if rows is None else rows, []


def get_model_class(name: str) -> type[Model]:
    """Return the class that is registered as `name`."""
    return load_model_class(name)
