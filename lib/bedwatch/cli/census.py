"""The command that lists the patients who are in hospital now."""

from pathlib import Path
from typing import Annotated

import typer

import bedwatch
from bedwatch.cli.options import Out, create_app, handle_errors

app = create_app()


@app.command()
def census(
    out: Out,
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="An .html file. Default: DIR/census.html.")] = None,
    hospital: Annotated[str | None, typer.Option(metavar="ID", help="Only this hospital.")] = None,
    unit: Annotated[str | None, typer.Option(metavar="NAME", help="Only this unit.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the study's first model.")] = None,
    stale_hours: Annotated[
        float | None, typer.Option(metavar="HOURS", help="Mark older data as stale. Default: one period.")
    ] = None,
) -> None:
    """Write a page of the patients who are in now, highest risk first. Each later run rewrites it."""
    with handle_errors():
        result = bedwatch.write_census(
            bedwatch.TableStore(out), to, hospital_id=hospital, unit=unit, model=model, stale_hours=stale_hours
        )
        typer.echo(
            f"{'census':<10}{result.path}: {result.patient_count:,} in now, {result.alert_count:,} with an alert, "
            f"{result.stale_count:,} stale, {result.unscored_count:,} unscored"
        )
        if not result.is_registered:
            typer.echo(f"{out} is not writable, so neither later runs nor `forget` will rewrite that file.")
