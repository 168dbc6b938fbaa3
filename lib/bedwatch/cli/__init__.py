"""The command-line interface."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from bedwatch.cli import analysis, census, demo, onboarding, quality, service, simulation, stages
from bedwatch.cli.options import create_app
from bedwatch.package import __version__

_YOUNG_COLLECTIONS_PER_FULL = 200

app = create_app("Dynamic clinical risk scores from EHR extracts.")
for _module in (stages, onboarding, simulation, demo, analysis, census, quality, service):
    app.add_typer(_module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"bedwatch {__version__}")
        raise typer.Exit


@app.callback()
def _parse_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    # A full collection traverses every object of the imported libraries, and finds little garbage among them.
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # PyTorch's compiler prints its uncollected objects as leaks
        gc.freeze()


def run_job(stage: str) -> None:
    """The entry point of jobs/<stage>.py."""
    app([stage, *sys.argv[1:]], prog_name="bedwatch")
