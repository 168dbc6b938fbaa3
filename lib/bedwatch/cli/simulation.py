"""Commands that simulate hospitals."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import typer

import bedwatch
from bedwatch.cli.options import create_app, handle_errors

app, simulate = create_app(), create_app("Write the extracts of simulated hospitals.")
app.add_typer(simulate, name="simulate")
ExtractsDirectory = Annotated[Path, typer.Option(metavar="DIR", help="The directory to write the extracts to.")]
Count = Annotated[int, typer.Option(min=1)]
Seed = Annotated[int, typer.Option(min=0)]
FileFormat = Annotated[Literal["parquet", "csv"], typer.Option("--format")]
OpenStayCount = Annotated[int, typer.Option(min=0, help="Add this many stays that are still open, with beds.")]
OpenAt = Annotated[
    datetime | None,
    typer.Option(metavar="TIME", parser=datetime.fromisoformat, help="When they are open. Default: now."),
]


def _run_simulator(
    cohort: str, out: Path, stay_count: int, open_stay_count: int, open_at: datetime | None, *options: object
) -> None:
    with handle_errors():
        from rich.console import Console

        from bedwatch.progress import Progress

        simulator = getattr(bedwatch, f"simulate_{cohort}")
        progress = Progress(Console(stderr=True))
        with progress.track_stage(f"simulate {cohort}"):
            row_count = simulator(
                out, stay_count, *options, progress.set_fraction, open_stay_count=open_stay_count, open_at=open_at
            )
        open_text = f" and {open_stay_count:,} open ones" * bool(open_stay_count)
        typer.echo(f"{stay_count:,} simulated stays{open_text}, {row_count:,} rows, in {out}")


@simulate.command()
def picu(
    out: ExtractsDirectory,
    stays: Count = 27_354,
    seed: Seed = 0,
    hospitals: Count = 88,
    ward_share: Annotated[float, typer.Option(min=0, max=0.95, help="The fraction of stays without ICU care.")] = 0,
    file_format: FileFormat = "parquet",
    open_stays: OpenStayCount = 0,
    open_at: OpenAt = None,
) -> None:
    """Children in intensive care, in the Health Facts layout."""
    _run_simulator("picu", out, stays, open_stays, open_at, seed, hospitals, ward_share, file_format)


@simulate.command()
def nicu(
    out: ExtractsDirectory,
    stays: Count = 285,
    seed: Seed = 0,
    hospitals: Count = 4,
    hours: Annotated[float, typer.Option(min=1, max=10_000, help="The typical length of a stay.")] = 80,
    informative: Annotated[bool, typer.Option(help="Whether the vital signs predict death.")] = True,
    file_format: FileFormat = "parquet",
    open_stays: OpenStayCount = 0,
    open_at: OpenAt = None,
) -> None:
    """Preterm infants with 1 Hz monitor data."""
    _run_simulator("nicu", out, stays, open_stays, open_at, seed, hospitals, hours, informative, file_format)


@simulate.command()
def ward(
    out: ExtractsDirectory,
    stays: Count = 22_184,
    seed: Seed = 0,
    hospitals: Count = 4,
    event_factor: Annotated[float, typer.Option(min=0, max=100, help="Multiplies the rates of critical events.")] = 1,
    file_format: FileFormat = "parquet",
    open_stays: OpenStayCount = 0,
    open_at: OpenAt = None,
) -> None:
    """Children on general wards, with irregular charting."""
    _run_simulator("ward", out, stays, open_stays, open_at, seed, hospitals, event_factor, file_format)
