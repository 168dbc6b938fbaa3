"""The command that simulates three cohorts and runs their studies."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import bedwatch
from bedwatch.cli import simulation
from bedwatch.cli.census import census
from bedwatch.cli.options import create_app, handle_errors
from bedwatch.cli.stages import run_stage

app = create_app()

_REFERENCE_TIME = datetime(2026, 3, 2, 7, tzinfo=UTC)
"""After the end of every closed stay."""
_SHARED_OVERRIDES = ["split.test_share=0.3", f"as_of={_REFERENCE_TIME.isoformat()}"]
# The papers' full training schedules take many minutes.
_PICU_OVERRIDES = ["models.ensemble={folds: 2, most_trees: 200, networks: 1, most_rows: 15000}"]
_NICU_OVERRIDES = [
    "protocols=[prospective]",
    "models.deeppbs.epochs=15",
    "models.step_dnn.epochs=3",
    "models.preterm_forest.trees=[25, 50]",
]
_WARD_OVERRIDES = ["models.ward_ann.steps=2000"]
# On so few rows, the JVM's optimising compiler takes more time than it saves.
_SPARK_OVERRIDES = ["spark.master=local[*]", "spark.conf={spark.driver.extraJavaOptions: '-XX:TieredStopAtLevel=1'}"]
_RAY_MODEL = "cim"
"""Each fit on Ray starts three processes that import PyTorch, so only one model demonstrates it."""


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")] = Path("out/demo"),
    local_cohorts_only: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Simulate hospitals, fit the models for children, and write the reports and censuses."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # two processes share the cores, so no idle thread may spin
    with handle_errors():
        if local_cohorts_only:
            return _run_local_cohorts(out)
        from bedwatch.report.index import write_index
        from bedwatch.storage.locks import restrict_permissions

        restrict_permissions(out)
        with run_in_background("demo", f"--out={out}", "--local-cohorts-only"):
            simulator = partial(simulation.picu, stays=4000, hospitals=12, open_stays=30)
            _run_cohort(out, simulator, _run_on_spark_and_ray)
            typer.echo("Waiting for the preterm infants and the wards, which run in a second process.")
        directories = {"Children in intensive care": out, "Preterm infants": out / "nicu"}
        index = write_index(out, directories | {"Children on wards": out / "ward"})
        typer.echo(f"Open {index.resolve().as_uri()}")


@contextmanager
def run_in_background(*arguments: str) -> Iterator[None]:
    """Run `bedwatch ARGUMENTS` in a subprocess during the block; then wait for it, and print its output.

    An exception in the block terminates the subprocess. Raises `typer.Exit` if the subprocess fails.
    """
    command = [sys.executable, "-P", "-c", "from bedwatch.cli import app; app(prog_name='bedwatch')", *arguments]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            yield
            process.wait()
        finally:
            process.terminate()
            process.wait()
        output.seek(0)
        typer.echo(output.read(), nl=False, err=bool(process.returncode))
    if process.returncode < 0:
        raise bedwatch.BedwatchError(f"`bedwatch {' '.join(arguments)}` was killed by signal {-process.returncode}")
    if process.returncode:
        raise typer.Exit(process.returncode)


def _run_local_cohorts(output_directory: Path) -> None:
    nicu = partial(simulation.nicu, stays=160, hours=16, open_stays=8)
    ward = partial(simulation.ward, stays=3000, event_factor=10, open_stays=30)
    for study, simulator, overrides in (("nicu", nicu, _NICU_OVERRIDES), ("ward", ward, _WARD_OVERRIDES)):
        run_study = partial(run_stage, "run", study, [*_SHARED_OVERRIDES, *overrides])
        _run_cohort(output_directory / study, simulator, run_study)


def _run_cohort(output_directory: Path, simulator: Callable[..., None], run_study: Callable[..., None]) -> None:
    from bedwatch.storage.locks import restrict_permissions

    restrict_permissions(output_directory)
    simulator(data := output_directory / "extracts", open_at=_REFERENCE_TIME)
    run_study(bedwatch.TableStore(output_directory), data=data)
    census(output_directory)
    typer.echo()


def _run_on_spark_and_ray(store: bedwatch.TableStore, data: Path) -> None:
    """Run `picu`: ingest, features and scores on Spark, one fit on Ray, and the rest in this process."""
    from rich.console import Console

    local_study, spark_study, ray_study = (
        bedwatch.load_study("picu", [*_SHARED_OVERRIDES, *_PICU_OVERRIDES, *overrides])
        for overrides in ([], _SPARK_OVERRIDES, ["ray.workers=2"])
    )
    progress = bedwatch.Progress(Console(stderr=True))
    runs = bedwatch.build_features(spark_study, store, data=data, progress=progress).runs
    trained_names: set[str] = set()
    with suppress(bedwatch.BedwatchError):  # the store has no model yet
        trained_names = {row["model"] for row in bedwatch.list_model_versions(store) if row["in_service"]}
    for name in (name for name in local_study.models if name not in trained_names):
        study = ray_study if name == _RAY_MODEL else local_study
        runs += bedwatch.train_models(study, store, models=[name], progress=progress).runs
    runs += bedwatch.score_patients(spark_study, store, progress=progress).runs
    runs += bedwatch.evaluate_models(local_study, store, progress=progress).runs
    typer.echo(f"\n{bedwatch.PipelineResult(store, runs)}")
