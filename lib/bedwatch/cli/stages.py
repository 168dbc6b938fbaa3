"""Commands that run pipeline stages."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import bedwatch
from bedwatch.cli.options import Data, Out, Overrides, StudyName, create_app, handle_errors, print_error

app = create_app()

STAGES = {
    "run": ("run_pipeline", "Run every stage, for the stays that have changed, with the models in service."),
    "ingest": ("ingest_sources", "Read the extracts into the canonical tables."),
    "featurize": ("build_features", "Ingest new data, then build the feature tables."),
    "train": ("train_models", "Fit the models."),
    "recalibrate": (
        "recalibrate_models",
        "Adapt the risks and thresholds of --models-from to these patients, then score and evaluate.",
    ),
    "score": ("score_patients", "Score every patient-period into `scores`."),
    "evaluate": ("evaluate_models", "Write `metrics` and report.html."),
}
"""Maps each command to its public API function and help text."""


def run_stage(
    stage: str,
    study: str,
    overrides: list[str],
    store: bedwatch.TableStore,
    poll_seconds: float | None = None,
    **options: Any,
) -> None:
    """Run a stage and print its summary; with `poll_seconds`, repeatedly."""
    from rich.console import Console

    from bedwatch.progress import Progress

    def print_result(result: object) -> None:
        typer.echo(f"\n{result}")

    loaded_study, options["progress"] = bedwatch.load_study(study, overrides), Progress(Console(stderr=True))
    if poll_seconds is None:
        return print_result(getattr(bedwatch, STAGES[stage][0])(loaded_study, store, **options))
    bedwatch.follow_pipeline(loaded_study, store, print_result, print_error, poll_seconds=poll_seconds, **options)


def _build_command(stage: str) -> Callable[..., None]:
    def make_option(*stages: str, name: str | None = None, **kwargs: Any) -> Any:
        return typer.Option(*[name] if name else [], hidden=stage not in stages, **kwargs)

    def run_command(
        study: StudyName,
        out: Out,
        data: Data = None,
        model: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this model; repeatable.")] = None,
        overrides: Overrides = None,
        models_from: Annotated[
            Path | None, typer.Option(metavar="DIR", help="Score with the models of another output directory.")
        ] = None,
        catalog: Annotated[
            str | None, typer.Option(metavar="SCHEMA", help="Store the tables in Spark's catalogue, such as main.risk.")
        ] = None,
        table_root: Annotated[
            str | None, typer.Option(metavar="URI", help="Store the tables at a URI that only Spark need reach.")
        ] = None,
        as_of: Annotated[
            str | None, typer.Option(metavar="TIME", help="The reference time, such as 2026-03-01T06:00Z.")
        ] = None,
        afresh: Annotated[bool, typer.Option("--afresh", help="Recompute every stay.")] = False,
        retrain: Annotated[bool, make_option("run", name="--retrain", help="Fit the models again.")] = False,
        follow: Annotated[bool, make_option("run", name="--follow", help="Run again whenever files arrive.")] = False,
        every: Annotated[float, make_option("run", min=0.1, metavar="SECONDS", help="--follow's interval.")] = 10,
        promote: Annotated[bool, make_option("train", help="Promote the new versions.")] = True,
        final: Annotated[
            bool, make_option("train", name="--final", help="Refit the evaluated models on all patients.")
        ] = False,
        from_model: Annotated[
            Path | None, make_option("train", metavar="DIR", help="Adapt the models of another output directory.")
        ] = None,
    ) -> None:
        if (stage != "run" and (retrain or follow)) or (stage != "train" and (final or from_model or not promote)):
            raise typer.BadParameter(
                "--retrain and --follow are for `run`, and --no-promote, --final and --from-model are for `train`"
            )
        train_flags: dict[str, Any] = {"promote": promote, "final": final, "from_model": from_model}
        flags = {"run": {"retrain": retrain}, "train": train_flags}.get(stage, {})
        settings = [*(overrides or []), *([f"as_of={as_of}"] if as_of else [])]
        options = {"data": data, "models_from": models_from, "models": model, "afresh": afresh}
        with handle_errors():
            store = bedwatch.TableStore(out, catalog=catalog, table_root=table_root)
            run_stage(stage, study, settings, store, every if follow else None, **options, **flags)

    return run_command


for _stage, (_, _help) in STAGES.items():
    app.command(_stage, help=_help)(_build_command(_stage))
