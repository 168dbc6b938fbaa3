"""Runs commands in this process, and inspects output directories with other tools than bedwatch's."""

import pyarrow as pa
import pyarrow.parquet as pq
from typer.testing import CliRunner

from bedwatch.cli import app

SECRET = "zq77secret"
ON_SPARK = ("--set", "spark.master=local[2]")


def run_command(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def list_files_with(directory, text=SECRET):
    """Return the files that hold `text`, in their bytes or, for Parquet, in their decompressed values."""

    def read_text(file):
        try:
            return str(pq.read_table(file, partitioning=None).to_pylist()) + str(file.read_bytes())
        except pa.ArrowInvalid, OSError:
            return str(file.read_bytes())

    return [file for file in directory.rglob("*") if file.is_file() and text in read_text(file)]


def read_files(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}
