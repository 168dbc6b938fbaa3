"""Shared options and error handling. Commands import heavy modules lazily, so that --help is fast."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from bedwatch.errors import format_error
from bedwatch.interrupts import handle_interrupts, is_interrupt

Out = Annotated[Path, typer.Option(metavar="DIR", help="The output directory, or a URL such as s3://BUCKET/PREFIX.")]
StudyName = Annotated[
    str,
    typer.Argument(
        metavar="STUDY",
        help="A YAML file, or: picu, nicu, ward, monitors, eicu, clif, fhir, meds, mimic_iv, omop, physionet2009, "
        "physionet2012, physionet2019.",
    ),
]
Data = Annotated[Path | None, typer.Option(metavar="DIR", help="The directory of extracts.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting; repeatable.")
]


def create_app(title: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=title, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )


def print_rows(rows: list[dict[str, Any]]) -> None:
    import pyarrow as pa

    from bedwatch.printing import print_table

    print_table(pa.Table.from_pylist(rows).to_reader(), sys.stdout)


def print_error(error: Exception) -> None:
    if os.environ.get("BEDWATCH_DEBUG"):
        raise error
    typer.echo(f"bedwatch: {format_error(error)}", err=True)


@contextmanager
def handle_errors() -> Iterator[None]:
    if not os.environ.get("BEDWATCH_DEBUG"):
        logging.disable()  # Spark and Ray log tracebacks, which can contain patient data
    try:
        with handle_interrupts():
            yield
    except BaseException as error:
        if is_interrupt(error):
            typer.echo("bedwatch: stopped; the tables are as the last whole stage left them", err=True)
            raise typer.Exit(130) from None
        if isinstance(error, BrokenPipeError | typer.Exit) or not isinstance(error, Exception):
            raise
        print_error(error)
        raise typer.Exit(1) from None
