"""Runs bedwatch and its alternatives on the same cores and inputs, and prints each ratio beside its target.

A comparison whose outputs disagree stops the run. Times are warm; the cold column is the whole `bedwatch` command
on that backend.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import ours
import period_features
import rolling
import scoring
from alternatives import scripts
from alternatives.workbench import Workbench
from rich import box
from rich.console import Console
from rich.table import Table

from bedwatch.backends.spark_session import get_spark_session
from bedwatch.study.settings import SparkSettings

COMPARISONS = {
    "periods": period_features.iter_comparisons,
    "rolling": rolling.iter_comparisons,
    "hrv": scripts.compare_hrv,
    "networks": scripts.compare_period_networks,
    "deeppbs": scripts.compare_deeppbs,
    "scoring": scoring.iter_comparisons,
}
NEEDS_SPARK, THIRD_PARTY = {"periods", "rolling", "scoring"}, {"periods", "rolling", "hrv"}
BACKENDS = ["local", "spark"]


def format_row(row):
    def format_number(number, template):
        return "" if number is None else template.format(number)

    ratio = None if row.theirs is None else row.theirs / row.ours
    if ratio is None:
        verdict = "not run"
    elif row.target is None:
        verdict = ""
    else:
        verdict = "yes" if ratio >= row.target and row.equal_quality else "NO"
    seconds = [format_number(value, "{:.2f}") for value in (row.theirs, row.ours)]
    values = [
        *seconds,
        format_number(ratio, "{:.2f}x"),
        format_number(row.target, "{}x"),
        verdict,
        format_number(row.cold, "{:.1f}"),
    ]
    return [row.work, row.backend, row.alternative + " *" * bool(row.note), *values]


def print_table(rows):
    table = Table("Work", "Backend", "Alternative", box=box.MARKDOWN)
    for title in ("Theirs, s", "Ours, s", "Ratio", "Target", "Met", "Cold, s"):
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*format_row(row))
    Console(width=180).print(table)
    for footnote in dict.fromkeys(f"* {row.work}, {row.alternative}: {row.note}." for row in rows if row.note):
        print(footnote)


def main(options):
    start, rows, startup_note, spark = time.perf_counter(), [], "", None
    environment = None if options.skip_third_party else options.environment
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        if NEEDS_SPARK & set(options.rows):  # also for `--backends local`, since some alternatives run on Spark
            properties = {"spark.sql.warehouse.dir": str(Path(scratch, "warehouse"))}
            spark = get_spark_session(SparkSettings(master=ours.SPARK_MASTER, conf=properties))
            startup_note = f"Starting the JVM took {time.perf_counter() - start:.1f} s, which only cold times include. "
        bench = Workbench(
            options.work, Path(scratch), options.scale, environment, options.beats, spark, options.backends
        )
        for name in options.rows:
            for row in COMPARISONS[name](bench):
                print(*format_row(row), sep="  ", file=sys.stderr)
                rows.append(row)
    print_table(rows)
    print(
        f"{startup_note}Scale {options.scale:g} on {os.cpu_count()} cores; {time.perf_counter() - start:.0f} s in all."
    )
    if options.scale != 1:
        print("The targets are for scale 1.")


def _resolve_path(text):
    return Path(text).resolve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=_resolve_path, default="out/bench", help="the directory that caches the inputs")
    parser.add_argument("--scale", type=float, default=1, help="the cohort size, as a fraction of the full size")
    parser.add_argument("--rows", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS, help="the backends to time")
    parser.add_argument("--skip-third-party", action="store_true", help="skip the alternatives in --environment")
    parser.add_argument(
        "--environment", type=_resolve_path, default=".venv-bench", help="the third-party alternatives' venv"
    )
    parser.add_argument("--beats", type=_resolve_path, help="a directory of real beat intervals, as hrv.py takes")
    options = parser.parse_args()
    if options.scale <= 0:
        parser.error("--scale must be above 0")
    needs_environment = THIRD_PARTY & set(options.rows) and not options.skip_third_party
    if needs_environment and not (options.environment / "bin" / "python").exists():
        parser.error(f"{options.environment} is not a virtual environment; `make bench` creates one")
    main(options)
