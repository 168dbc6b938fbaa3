"""A study from its simulated extracts, with each stage's time, the Spark jobs, the peak memory and the storage.

python tests/benchmarks/scale.py picu|nicu|ward DIRECTORY --stays N [--stage STAGE] [-- MORE OPTIONS]

The default backend is the local one, which has no Spark jobs. For Spark, end with `-- --set 'spark.master=local[*]'`.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import ours
from measured import measure_command

from bedwatch.storage.tables import TableStore


def run_study(options, extra_arguments, data, out):
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryDirectory() as events:
        logged = {"enabled": "true", "dir": events, "compress": "false", "rolling.enabled": "false"}
        settings = [f"--set=spark.conf.spark.eventLog.{key}={value}" for key, value in logged.items()]
        usage = measure_command(options.stage, options.study, "--data", data, "--out", out, *settings, *extra_arguments)
        job_count = sum(file.read_text().count('"SparkListenerJobStart"') for file in Path(events).glob("[!.]*"))
    print(f"{usage}; {job_count} Spark jobs")
    for run in (
        TableStore(out)
        .read_table("runs", ["started_at", "stage", "subject", "seconds"])
        .sort_by("started_at")
        .to_pylist()
    ):
        print(f"{run['stage']} {run['subject']}: {run['seconds']:.1f} s")
    for directory in (data, out / "ledger", out / "tables", *sorted(out.glob("tables/*"))):
        print(f"{directory.name}: {sum(file.stat().st_size for file in directory.rglob('*')) / 1e6:,.0f} MB")


def main(options, extra_arguments):
    data, out = options.directory / "data", options.directory / "out"
    if not data.exists():
        seconds = ours.time_command(
            "simulate", options.study, "--stays", options.stays, *options.simulate.split(), "--out", data
        )
        print(f"simulate: {seconds:.1f} s")
    run_study(options, extra_arguments, data, out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("study", choices=["picu", "nicu", "ward"])
    parser.add_argument("directory", type=Path, help="caches the extracts for the next run")
    parser.add_argument("--stays", required=True)
    parser.add_argument("--simulate", default="", help="the simulator's options, as in --simulate='--hospitals 2'")
    parser.add_argument("--stage", default="run")
    options, extra_arguments = parser.parse_known_args()
    main(options, [argument for argument in extra_arguments if argument != "--"])
