"""A function for each stage. Each takes `StageOptions`, and raises BedwatchError for a user's error."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypedDict, Unpack

from bedwatch.api.results import (
    EvaluationResult,
    FeatureResult,
    IngestResult,
    PipelineResult,
    ScoringResult,
    TrainingResult,
)
from bedwatch.progress import Progress
from bedwatch.stages.follow import watch_inputs
from bedwatch.stages.pipeline import Pipeline
from bedwatch.storage.paths import StoragePath
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Study

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class StageOptions(TypedDict, total=False):
    """The keyword arguments of every stage."""

    spark: SparkSession | None
    """Runs the stage on this session. Otherwise it runs locally, unless the study or the store asks for Spark."""
    data: StoragePath | str | None
    """The directory of extracts. By default the study's `data`, or else the one last ingested."""
    models: list[str] | None
    """Only these of the study's models."""
    models_from: TableStore | StoragePath | str | None
    """Uses the models of this other store."""
    afresh: bool
    """Recomputes every stay."""
    progress: Progress | None
    """Shows a progress bar."""


def ingest_sources(study: Study, store: TableStore, **options: Unpack[StageOptions]) -> IngestResult:
    """Read the new and changed extracts into `stays`, `records`, `outcomes`, `episodes`, `signals` and `rejects`."""
    (pipeline := Pipeline(study, store, **options)).ingest()
    return IngestResult(pipeline.store, pipeline.runs)


def build_features(study: Study, store: TableStore, **options: Unpack[StageOptions]) -> FeatureResult:
    """Ingest what is new, and bring the feature tables of the study's models up to date."""
    (pipeline := Pipeline(study, store, **options)).featurize()
    return FeatureResult(pipeline.store, pipeline.runs)


def train_models(
    study: Study,
    store: TableStore,
    *,
    promote: bool = True,
    final: bool = False,
    from_model: TableStore | StoragePath | str | None = None,
    **options: Unpack[StageOptions],
) -> TrainingResult:
    """Fit the study's models on the training patients, store them and, if `promote` is set, put them into service.

    With `final`, each evaluated model in service is fitted again on all patients; its metrics remain those of the
    earlier fit. With `from_model`, another site's store, the features are brought up to date, and that site's models
    are adapted to the local training patients.
    """
    (pipeline := Pipeline(study, store, **options)).train(promote, final, from_model)
    return TrainingResult(pipeline.store, pipeline.runs)


def score_patients(study: Study, store: TableStore, **options: Unpack[StageOptions]) -> ScoringResult:
    """Bring each promoted model's rows of `scores`, `reasons` and `issued_scores` up to date."""
    (pipeline := Pipeline(study, store, **options)).score()
    return ScoringResult(pipeline.store, pipeline.runs)


def evaluate_models(study: Study, store: TableStore, **options: Unpack[StageOptions]) -> EvaluationResult:
    """Evaluate each model's scores of the test patients into `metrics`, and write `report.html`."""
    (pipeline := Pipeline(study, store, **options)).evaluate()
    return EvaluationResult(pipeline.store, pipeline.runs)


def recalibrate_models(study: Study, store: TableStore, **options: Unpack[StageOptions]) -> PipelineResult:
    """Adapt the risks and thresholds of `models_from` to this store's patients, then score and evaluate."""
    (pipeline := Pipeline(study, store, **options)).recalibrate()
    return PipelineResult(pipeline.store, pipeline.runs)


def run_pipeline(
    study: Study, store: TableStore, *, retrain: bool = False, **options: Unpack[StageOptions]
) -> PipelineResult:
    """Run every stage for the stays that have changed. Without `retrain`, only missing models are fitted."""
    (pipeline := Pipeline(study, store, **options)).run(retrain)
    return PipelineResult(pipeline.store, pipeline.runs)


def follow_pipeline(
    study: Study,
    store: TableStore,
    on_result: Callable[[PipelineResult], None],
    on_error: Callable[[Exception], None],
    *,
    poll_seconds: float = 10,
    retrain: bool = False,
    **options: Unpack[StageOptions],
) -> NoReturn:
    """Repeat `run_pipeline` whenever files arrive, a model is promoted or an open stay reaches its next period.

    `retrain` and `afresh` apply to the first run, whose error is raised. Later errors go to `on_error`.
    """

    def run_once(pipeline: Pipeline) -> None:
        nonlocal retrain
        pipeline.run(retrain)
        retrain = options["afresh"] = False
        on_result(PipelineResult(pipeline.store, pipeline.runs))

    watch_inputs(lambda: Pipeline(study, store, **options), run_once, on_error, poll_seconds)
