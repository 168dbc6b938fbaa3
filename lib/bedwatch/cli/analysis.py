"""Commands that query and plot the tables."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import typer

import bedwatch
from bedwatch.cli.options import Out, create_app, handle_errors
from bedwatch.errors import BedwatchError

app = create_app()
At = Annotated[
    datetime | None,
    typer.Option(metavar="TIME", parser=datetime.fromisoformat, help="Read the tables as of this time."),
]


@app.command()
def sql(
    query: Annotated[str, typer.Argument(help="DuckDB SQL over the tables and their views.")],
    out: Out,
    output_format: Annotated[Literal["table", "csv"], typer.Option("--format")] = "table",
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a .csv or .parquet file.")] = None,
    at: At = None,
) -> None:
    """Query the tables."""
    with handle_errors():
        from bedwatch.printing import print_csv, print_table, write_file

        print_rows = print_csv if output_format == "csv" else print_table
        with bedwatch.Output(out, at).stream_query(query) as rows:
            write_file(rows, to) if to else print_rows(rows, sys.stdout)


@app.command()
def plot(
    stay: Annotated[str, typer.Argument(help="The source's id of the stay.")],
    out: Out,
    to: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .svg or .pdf file.")],
    hospital: Annotated[str | None, typer.Option(metavar="ID", help="Required if the stay id is ambiguous.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the study's first model.")] = None,
    at: At = None,
) -> None:
    """Draw one stay's risk above its vital signs."""
    with handle_errors():
        from bedwatch.report.drawing import apply_style

        if to.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise BedwatchError("--to requires a .png, .svg or .pdf suffix")
        with apply_style():
            bedwatch.Output(out, at).plot(stay, hospital, model).savefig(to, dpi=150)


@app.command()
def export_fhir(
    out: Out,
    to: Annotated[Path, typer.Option(metavar="FILE", help="An .ndjson file.")],
    models: Annotated[
        list[str] | None, typer.Option("--model", metavar="NAME", help="Repeatable. Default: all.")
    ] = None,
    latest: Annotated[bool, typer.Option("--latest", help="Only the latest score of each open stay.")] = False,
    patient_system: Annotated[str | None, typer.Option(metavar="URI", help="The system of the patient ids.")] = None,
    stay_system: Annotated[str | None, typer.Option(metavar="URI", help="The system of the stay ids.")] = None,
) -> None:
    """Write the scores as FHIR R4 RiskAssessment resources."""
    with handle_errors():
        count = bedwatch.export_risk_assessments(
            bedwatch.TableStore(out),
            to,
            models=models,
            latest=latest,
            patient_system=patient_system,
            stay_system=stay_system,
        )
        typer.echo(f"Wrote {count:,} RiskAssessment resource{'s' * (count != 1)} to {to}.")


@app.command()
def catalogue(schema: Annotated[str, typer.Argument(help="Such as risk, or main.risk.")], out: Out) -> None:
    """Print the Spark SQL that registers the tables and views in your catalogue."""
    with handle_errors():
        for statement in bedwatch.Output(out).list_catalogue_statements(schema):
            typer.echo(f"{statement};")
