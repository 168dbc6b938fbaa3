"""Commands that monitor the models in service, and compare mortality between hospitals or units."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import bedwatch
from bedwatch.cli.options import Out, Overrides, StudyName, create_app, handle_errors, print_rows

app = create_app()
PAST_LIMIT_EXIT_STATUS = 3
"""1 is an error, and 2 a wrong argument."""
ModelsFrom = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The output directory of the models, if scoring used another's.")
]
AsOf = Annotated[str | None, typer.Option(metavar="TIME", help="Use only what was known by this time.")]


def _load_study(name: str, overrides: list[str] | None, settings: dict[str, object]) -> bedwatch.Study:
    """Load the study with `overrides`, and then the `settings` that are not None."""
    options = [f"{key}={value}" for key, value in settings.items() if value is not None]
    return bedwatch.load_study(name, [*(overrides or []), *options])


@app.command()
def monitor(
    study: StudyName,
    out: Out,
    model: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this model; repeatable.")] = None,
    days: Annotated[
        float | None, typer.Option(help="The window's length; by default `monitoring.window_days`.")
    ] = None,
    hospital: Annotated[str | None, typer.Option(metavar="ID", help="Only this hospital.")] = None,
    as_of: AsOf = None,
    models_from: ModelsFrom = None,
    overrides: Overrides = None,
    output_format: Annotated[Literal["table", "json"], typer.Option("--format")] = "table",
) -> None:
    """Evaluate the issued scores against later outcomes. Exit with status 3 if a metric is past its limit."""
    with handle_errors():
        result = bedwatch.monitor_models(
            _load_study(study, overrides, {"as_of": as_of, "monitoring.window_days": days}),
            bedwatch.TableStore(out),
            models=model,
            hospital_id=hospital,
            models_from=models_from,
        )
        if output_format == "json":
            typer.echo(result.to_json())
        else:
            for status in result.models:
                _print_status(status)
            typer.echo(f"Past a limit: {', '.join(result.failures) or 'no metric'}.")
    if result.failures:
        raise typer.Exit(PAST_LIMIT_EXIT_STATUS)


@app.command()
def benchmark(
    study: StudyName,
    out: Out,
    by: Annotated[Literal["hospital", "unit"], typer.Option(help="The unit is the one at --hour.")] = "hospital",
    period: Annotated[Literal["month", "quarter", "year", "all"], typer.Option(help="Of a stay's end.")] = "quarter",
    hour: Annotated[float | None, typer.Option(help="Of the risk; by default the first period's end.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the study's first model.")] = None,
    deaths_per_false_signal: Annotated[
        float, typer.Option(metavar="N", help="A CUSUM signals falsely at most once in this many expected deaths.")
    ] = 2000,
    to: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An .html file; by default benchmark.html in --out.")
    ] = None,
    as_of: AsOf = None,
    models_from: ModelsFrom = None,
    overrides: Overrides = None,
) -> None:
    """Write standardised mortality ratios, funnel plots and CUSUM charts, as a page and a CSV table."""
    with handle_errors():
        result = bedwatch.benchmark_mortality(
            _load_study(study, overrides, {"as_of": as_of}),
            bedwatch.TableStore(out),
            by=by,
            period=period,
            hour=hour,
            model=model,
            deaths_per_false_signal=deaths_per_false_signal,
            page_path=to,
            models_from=models_from,
        )
        typer.echo(repr(result))


def _print_status(status: bedwatch.ModelStatus) -> None:
    """Of the inputs' drift, only the largest and those past the limit are printed."""
    typer.echo(f"{status.model} {status.version}, in service since {status.in_service_since:%Y-%m-%d %H:%M} UTC")
    for title, window in (("score window", status.score_window), ("outcome window", status.outcome_window)):
        typer.echo(
            f"{title:<16}{f'{window.start:%Y-%m-%d %H:%M} to {window.end:%Y-%m-%d %H:%M}' if window else 'empty'}"
        )
    inputs = [row for row in status.metrics if row.metric.startswith("drift_") and row.metric != "drift_risk"]
    omitted = [row for row in sorted(inputs, key=lambda row: row.value or 0)[:-1] if row.grade != "missed"]

    def format_cell(value: object) -> str:
        return "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)

    rows = (vars(row) for row in status.metrics if row not in omitted)
    print_rows([{name: format_cell(value) for name, value in row.items()} for row in rows])
    typer.echo("\n".join([*status.notes, ""]))
