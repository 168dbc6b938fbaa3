"""Commands that prepare a first run."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import bedwatch
from bedwatch.cli.options import Data, Overrides, StudyName, create_app, handle_errors

app = create_app()


@app.command()
def init(
    data: Annotated[Path, typer.Argument(metavar="DIR", help="The directory of extracts.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write to this file instead of stdout.")] = None,
) -> None:
    """Draft a study from a directory of extracts."""
    with handle_errors():
        text = bedwatch.draft_study(data)
        if not out:
            return typer.echo(text, nl=False)
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
        typer.echo(f"Wrote {out}. Read it, then run: bedwatch check {out}")


@app.command()
def check(
    study: StudyName,
    data: Data = None,
    overrides: Overrides = None,
    models_from: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Check against the models of this output directory.")
    ] = None,
) -> None:
    """Validate a study against its extracts, and show what a run would read."""
    with handle_errors():
        from rich.console import Console

        from bedwatch.progress import Progress

        loaded_study, console = bedwatch.load_study(study, overrides or ()), Console(stderr=True)
        with (progress := Progress(console if console.is_terminal else None)).track_stage("check"):
            findings = bedwatch.check_study(loaded_study, data or loaded_study.data, models_from, progress)
        findings.print_report(sys.stdout)
        raise typer.Exit(1 if findings.errors or findings.empty_statics else 0)


@app.command()
def fetch(
    name: Annotated[
        str,
        typer.Argument(help="physionet2012, physionet2019, eicu (its demo), or mimic_iv or meds (MIMIC-IV's demo)."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory to download into.")],
    mirror: Annotated[str | None, typer.Option(metavar="URL", help="A copy of PhysioNet's /files to use.")] = None,
) -> None:
    """Download an open data set from PhysioNet."""
    with handle_errors():
        from rich.console import Console

        from bedwatch.onboarding.fetch import DATA_SETS, PHYSIONET
        from bedwatch.progress import Progress

        with (progress := Progress(Console(stderr=True))).track_stage("fetch"):
            files = bedwatch.fetch_data_set(name, out, mirror or PHYSIONET, progress.set_fraction)
        typer.echo(f"{files:,} files in {out}. Credit and licence: {DATA_SETS[name].credit}.")


@app.command()
def setup(
    jars: Annotated[
        Path | None,
        typer.Option(envvar="BEDWATCH_JARS", metavar="DIR", help="Use the jars in DIR; download nothing."),
    ] = None,
    s3: Annotated[bool, typer.Option("--s3", help="Also install Hadoop's S3 connector (700 MB).")] = False,
) -> None:
    """Install the Delta jars and bedwatch's defaults for Spark."""
    with handle_errors():
        from bedwatch.backends.spark_install import set_up_spark

        typer.echo(f"Spark is ready in {set_up_spark(jars, s3)}")
