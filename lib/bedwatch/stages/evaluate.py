"""The evaluate stage: writes `metrics` and the report."""

from bedwatch.errors import BedwatchError
from bedwatch.evaluation.series import ScoreSeries
from bedwatch.registry.model_files import has_model
from bedwatch.report.files import write_report
from bedwatch.stages.context import StageContext
from bedwatch.stages.featurize import require_features
from bedwatch.storage.runs import get_last_run
from bedwatch.study.external_scores import SOURCE_PREFIX, ExternalScore
from bedwatch.study.splits import is_cross_validated


def run_evaluate(context: StageContext, skip_current: bool = False) -> None:
    """With `skip_current`, a model whose inputs and settings are unchanged keeps its metrics."""
    store = context.store
    current = {name: series for name in context.study.models if (series := _find_model_series(context, name))}
    names = context.select_models(lambda name: get_last_run(store, "score", name) is not None)
    for name in names:
        if name not in current:
            raise BedwatchError(f"{store.output_directory} has no current '{name}' scores; run `bedwatch score` first")
        require_features(context, name)
    for name in context.study.external_scores:
        if series := _find_external_series(context, name):
            current[name] = series
    names = names + [name for name in context.external_names if name in current]
    if not names:
        raise BedwatchError(f"the extracts have no rows of {', '.join(context.external_names)} to evaluate")
    evaluator = None
    for name in names:
        comparator_names = context.study.list_comparators(name)
        series, comparators = current[name], [current[other] for other in comparator_names if other in current]
        signatures = [side.signature for side in (series, *comparators)]
        basis = context.staleness.hash_evaluation_basis(signatures, context.model_store)
        if (
            skip_current
            and (last_run := get_last_run(store, "evaluate", name))
            and last_run.counts.get("basis") == basis
        ):
            context.reuse_run(last_run)
            continue
        from bedwatch.evaluation.evaluate import Evaluator  # a run with nothing new imports no SciPy or Numba

        evaluator = evaluator or Evaluator(store, context.study, context.model_store)
        with context.begin_run("evaluate", name, series.signature) as transaction:
            metrics, counts, transaction.run.notes = evaluator.evaluate(series, comparators)
            if missing := [other for other in comparator_names if other not in current]:
                transaction.run.notes.append(f"Comparators without current scores: {', '.join(missing)}.")
            transaction.write_rows("metrics", metrics, f"model = '{name}'")  # a validated identifier
            transaction.run.counts = counts | {"basis": basis}
    write_report(store, context.study)


def _find_model_series(context: StageContext, name: str) -> ScoreSeries | None:
    """Return None unless the model's scores follow from the current tables and study."""
    run = get_last_run(context.store, "score", name)
    is_current = run and run.signature == context.staleness.hash_scoring_inputs(name, run.counts["version"])
    return ScoreSeries.from_run(run) if run and is_current else None


def _find_external_series(context: StageContext, name: str) -> ScoreSeries | None:
    """Return None for an `optional` score without current rows. For any other, raise BedwatchError."""
    store, study, ingest_run = context.store, context.study, get_last_run(context.store, "ingest")
    settings, ingested = (
        study.external_scores[name],
        ingest_run and ingest_run.study.get("external_scores", {}).get(name),
    )
    if not ingested or ExternalScore.model_validate(ingested).to_score_file() != settings.to_score_file():
        if settings.optional:
            return None
        raise BedwatchError(f"{store.output_directory} has no current '{name}' scores; run `bedwatch ingest` first")
    from bedwatch.evaluation.external import ExternalSeries

    is_fitted_here = not context.foreign_store and any(has_model(store.output_directory, key) for key in study.models)
    has_test_set = is_fitted_here and not is_cross_validated(study.split)
    series = ExternalSeries.from_store(store, study, name, study.split if has_test_set else None)
    if not (series or settings.optional):
        raise BedwatchError(f"{SOURCE_PREFIX}{name}: no row was kept; the table `rejects` has the reasons")
    return series
