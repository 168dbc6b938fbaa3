"""Calls the stages in order, under the output directory's write lock.

Each stage is imported when it runs, so that a command loads Ray or the plotting library only if it needs them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from bedwatch.backends.selection import connect_store
from bedwatch.errors import BedwatchError
from bedwatch.progress import Progress
from bedwatch.registry.compatibility import add_model_variables
from bedwatch.registry.model_files import has_model, is_adapted, is_recalibrated, load_model
from bedwatch.stages.context import StageContext
from bedwatch.stages.featurize import run_featurize
from bedwatch.stages.ingest import run_ingest
from bedwatch.stages.score import load_compatible_model, run_score
from bedwatch.storage.locks import acquire_write_lock
from bedwatch.storage.paths import StoragePath, parse_path
from bedwatch.storage.runs import Run
from bedwatch.storage.tables import TableStore, as_store
from bedwatch.study.section import format_unknown_name
from bedwatch.study.settings import Study

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class Pipeline:
    """The stages of `study`, on the store `out`. `bedwatch.StageOptions` describes the other arguments."""

    def __init__(
        self,
        study: Study,
        out: TableStore | StoragePath | str,
        data: StoragePath | str | None = None,
        models: list[str] | None = None,
        models_from: TableStore | StoragePath | str | None = None,
        *,
        spark: SparkSession | None = None,
        afresh: bool = False,
        progress: Progress | None = None,
    ) -> None:
        valid_names = [*study.models, *study.external_scores]
        for name in (names := list(dict.fromkeys(models or valid_names))):
            if name not in valid_names:
                raise BedwatchError(format_unknown_name("model", name, valid_names))
        self.store = as_store(out)
        self.context = context = StageContext(
            study,
            connect_store(self.store, study.spark, spark),
            model_names=[name for name in names if name in study.models],
            external_names=[name for name in names if name in study.external_scores],
            are_models_named=bool(models),
            data_directory=parse_path(directory).resolve() if (directory := data or study.data) else None,
            afresh=afresh,
            progress=progress or Progress(),
            configured_study=study,
        )
        if models_from and (model_store := as_store(models_from)) != self.store:
            context.foreign_store = model_store.load_snapshot(spark=context.store.spark)
            context.model_names = context.select_models(lambda name: has_model(model_store.output_directory, name))
        root = context.model_store.output_directory
        # Also for the local models that are not selected, since they share the feature table.
        for name in context.model_names if context.foreign_store else study.models:
            if context.foreign_store or is_recalibrated(root, name) or is_adapted(root, name):
                context.study = add_model_variables(load_model(root, name), context.study)

    @property
    def study(self) -> Study:
        return self.context.study

    @property
    def runs(self) -> list[Run]:
        """The stages that ran, or were found up to date."""
        return self.context.runs

    def run(self, retrain: bool = False) -> None:
        """Run every stage. Only the models that the store lacks are trained, unless `retrain` is set."""
        from bedwatch.stages.evaluate import run_evaluate
        from bedwatch.stages.train import run_train

        if retrain and self.context.foreign_store:
            raise BedwatchError("--models-from trains nothing, so it cannot go with --retrain")
        with self._lock_store() as context:
            names = [] if context.foreign_store else context.model_names
            untrained = [name for name in names if retrain or not has_model(self.store.output_directory, name)]
            for name in context.model_names:  # before the long work
                if name in untrained:
                    self.study.validate_outcomes(name, self.study.get_target(name))
                else:
                    load_compatible_model(context, name)
            run_ingest(context)
            run_featurize(context)
            if names:
                run_train(context, untrained)
            run_score(context)
            run_evaluate(context, skip_current=not context.afresh)

    def ingest(self) -> None:
        with self._lock_store() as context:
            run_ingest(context)

    def featurize(self) -> None:
        with self._lock_store() as context:
            run_ingest(context)
            run_featurize(context)

    def train(
        self, promote: bool = True, final: bool = False, from_model: TableStore | StoragePath | str | None = None
    ) -> None:
        """`bedwatch.train_models` describes the arguments."""
        from bedwatch.stages.adaptation import load_source_models, require_unseen_patients
        from bedwatch.stages.final_fit import load_version_to_refit
        from bedwatch.stages.train import run_train

        with self._lock_store() as context:
            names, spark = context.model_names, context.store.spark
            sources = load_source_models(context, as_store(from_model).load_snapshot(spark=spark)) if from_model else {}
            evaluated = {name: load_version_to_refit(context, name, sources.get(name)) for name in names if final}
            for source in sources.values():
                context.study = add_model_variables(source, context.study)
            if sources:  # the feature table may lack their variables
                run_ingest(context)
                for source in sources.values():
                    require_unseen_patients(context.store, source)
                run_featurize(context)
            run_train(context, names, promote, sources, evaluated)

    def recalibrate(self) -> None:
        from bedwatch.stages.evaluate import run_evaluate
        from bedwatch.stages.recalibrate import load_models_to_recalibrate, run_recalibrate

        with self._lock_store() as context:
            models = load_models_to_recalibrate(context)
            run_ingest(context)
            run_featurize(context)
            run_recalibrate(context, models)
            run_score(context)
            run_evaluate(context)

    def score(self) -> None:
        with self._lock_store() as context:
            run_score(context)

    def evaluate(self) -> None:
        from bedwatch.stages.evaluate import run_evaluate

        with self._lock_store() as context:
            run_evaluate(context)

    @contextmanager
    def _lock_store(self) -> Iterator[StageContext]:
        try:
            with acquire_write_lock(self.context.store) as self.context.store:
                yield self.context
                if self.study.mlflow.tracking_uri:
                    from bedwatch.stages.mlflow_tracking import log_model_runs

                    log_model_runs(self.context)
        finally:
            self.context.store = self.context.store.load_snapshot()
