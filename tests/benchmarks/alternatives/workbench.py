"""The directories, environments and Spark session of a benchmark run, and what a comparison yields."""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ours
from pyspark.sql import SparkSession

from bedwatch.storage.spark_tables import set_session_properties

BENCHMARKS = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Comparison:
    work: str
    alternative: str
    theirs: float | None = None
    """Seconds. None if it was not run, and then the note says why."""
    ours: float | None = None
    target: float | None = None
    cold: float | None = None
    """Seconds for the whole `bedwatch` command."""
    note: str = ""
    equal_quality: bool = True
    backend: str = ""
    """Empty for work that uses no backend."""


@dataclass(frozen=True)
class Workbench:
    directory: Path
    """Caches the inputs between runs."""
    scratch: Path
    scale: float
    environment: Path | None
    """The virtual environment of the third-party alternatives. None skips them."""
    beats: Path | None
    spark: SparkSession | None
    """None if no selected comparison needs it."""
    backends: list[str]

    @property
    def sessions(self):
        """The API's `spark` argument, by selected backend."""
        return {backend: self.spark if backend == "spark" else None for backend in self.backends}

    def prepare_cohort(self, preset, stays, *stages, model):
        """Return a directory with simulated extracts in `data`, and the output of `stages` in `out`."""
        stays = max(4, round(stays * self.scale))
        directory = self.directory / f"{preset}-{stays}"
        ensure_directory(
            directory / "data", lambda data: ours.time_command("simulate", preset, "--stays", stays, "--out", data)
        )
        for stage in stages:
            if stage != "train" or not (directory / "out" / "models" / model).exists():
                ours.time_command(
                    stage, preset, "--data", directory / "data", "--out", directory / "out", "--model", model
                )
        return directory

    def create_path(self):
        return Path(tempfile.mkdtemp(dir=self.scratch), "out")

    def copy_output(self, out, without):
        """Return a copy of `out` for timed work to write to. It lacks the table named by `without`."""
        return shutil.copytree(out, self.create_path(), ignore=shutil.ignore_patterns(without))

    def time_in_subprocess(self, name, source, third_party=False):
        """Return the warm seconds of the alternative `name`, and its output directory."""
        python, target = self.environment / "bin" / "python" if third_party else sys.executable, self.create_path()
        arguments = [python, "-m", "alternatives.timing", name, source, target]
        output = subprocess.run(arguments, cwd=BENCHMARKS, check=True, stdout=subprocess.PIPE, text=True).stdout
        return float(output.split()[-1]), target


def ensure_directory(directory, fill_directory):
    """Create `directory` with `fill_directory` unless it exists. The rename makes this atomic."""
    if not directory.exists():
        temporary_directory = directory.with_suffix(".draft")
        shutil.rmtree(temporary_directory, ignore_errors=True)
        temporary_directory.mkdir(parents=True)
        fill_directory(temporary_directory)
        temporary_directory.rename(directory)
    return directory


def configure_for_narrow_rows(spark, codegen_fields=100):
    """bedwatch's session is set up for rows that hold an entire stay, which would slow the alternatives down."""
    settings = {
        "spark.sql.parquet.columnarReaderBatchSize": "4096",
        "spark.sql.execution.arrow.maxBytesPerBatch": "64m",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "10000",
        "spark.sql.files.maxPartitionBytes": "128m",
        "spark.sql.shuffle.partitions": str(8 * spark.sparkContext.defaultParallelism),
        "spark.sql.codegen.maxFields": str(codegen_fields),
    }
    return set_session_properties(spark, settings)
