"""Commands that manage model versions and maintain the tables."""

from pathlib import Path
from typing import Annotated

import typer

import bedwatch
from bedwatch.cli.options import Out, create_app, handle_errors, print_rows

app, models = create_app(), create_app("List, compare, promote, roll back and export the models' versions.")
app.add_typer(models, name="models")
Name = Annotated[str, typer.Argument(metavar="MODEL")]
Version = Annotated[str, typer.Argument(help="A version, or a unique prefix of one.")]


@models.command("list")
def list_versions(out: Out) -> None:
    """Show every version, and which are in service."""
    with handle_errors():
        print_rows(bedwatch.list_model_versions(bedwatch.TableStore(out)))


@models.command()
def compare(
    name: Name,
    version: Version,
    out: Out,
    other: Annotated[str | None, typer.Argument(help="By default the version in service.")] = None,
) -> None:
    """Evaluate two versions on the patients that neither was trained on."""
    with handle_errors():
        print_rows(bedwatch.compare_model_versions(bedwatch.TableStore(out), name, version, other))


@models.command()
def promote(name: Name, version: Version, out: Out) -> None:
    """Put a version into service. The next run scores every stay with it."""
    with handle_errors():
        typer.echo(f"{name} {bedwatch.promote_model(bedwatch.TableStore(out), name, version)} is in service.")


@models.command()
def rollback(name: Name, out: Out) -> None:
    """Return the previously promoted version to service."""
    with handle_errors():
        typer.echo(f"{name} {bedwatch.rollback_model(bedwatch.TableStore(out), name)} is in service.")


@models.command()
def export(
    name: Name,
    out: Out,
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty directory.")],
    version: Annotated[str | None, typer.Argument(help="By default the version in service.")] = None,
) -> None:
    """Write a version as an MLflow pyfunc model."""
    with handle_errors():
        typer.echo(f"Exported {name} {bedwatch.export_model(bedwatch.TableStore(out), name, to, version)} to {to}.")


@app.command()
def compact(out: Out) -> None:
    """Merge the small files that incremental runs write."""
    with handle_errors():
        result = bedwatch.compact_tables(bedwatch.TableStore(out))
        typer.echo(f"{result.removed_file_count:,} small files are now {result.added_file_count:,}.")


@app.command()
def vacuum(
    out: Out,
    keep_days: Annotated[float, typer.Option(min=0, max=36_500, help="Keep this many days' versions readable.")] = 30,
) -> None:
    """Delete the files of old versions."""
    with handle_errors():
        typer.echo(f"Deleted {bedwatch.vacuum_tables(bedwatch.TableStore(out), keep_days):,} files.")


@app.command()
def forget(
    patient: Annotated[str, typer.Argument(help="The `patient_id` in the tables.")],
    out: Out,
    hospital: Annotated[
        str | None, typer.Option(metavar="ID", help="Required if several hospitals have the id.")
    ] = None,
    all_hospitals: Annotated[
        bool, typer.Option("--all-hospitals", help="The id means one person at every hospital, now and later.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Confirm deleting all earlier table versions.")] = False,
) -> None:
    """Remove a patient from bedwatch's tables and every later ingest. This drops everyone's earlier versions."""
    with handle_errors():
        from bedwatch.printing import format_value

        result = bedwatch.forget_patient(
            bedwatch.TableStore(out), patient, hospital_id=hospital, all_hospitals=all_hospitals, drop_history=yes
        )
        typer.echo(
            f"Removed {result.stay_count:,} stays at {result.hospital_count:,} hospitals, "
            "the tables' earlier versions, and the report until the next run."
        )
        if result.unowned_tables:
            typer.echo(
                format_value(f"Not changed, because bedwatch does not own them: {', '.join(result.unowned_tables)}.")
            )
