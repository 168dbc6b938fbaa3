"""Whole commands on a simulated `picu` cohort, with this checkout and with another, such as a release's.

python tests/benchmarks/studies.py DATA [--baseline CHECKOUT]    # DATA is from bedwatch simulate picu

Both run in this environment, with `cim` and `ensemble`. Each should have compiled its Numba kernels in an earlier run.
"""

import argparse
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import ours

from bedwatch.storage.tables import TableStore

MODELS = ("--model", "ensemble", "--model", "cim")
COMMANDS = {
    "The whole study": ("run", "picu", *MODELS),
    "A run with nothing new": ("run", "picu", *MODELS),
    "Scoring `ensemble` with reasons": ("score", "picu", "--model", "ensemble", "--afresh"),
}


def time_commands(checkout, data):
    """Return the seconds of each of COMMANDS, and then of each stage of the first."""
    with tempfile.TemporaryDirectory() as out, patch.dict(os.environ, PYTHONPATH=str(checkout / "lib")):
        seconds = {
            name: ours.time_command(*command, "--data", data, "--out", out) for name, command in COMMANDS.items()
        }
        runs = TableStore(Path(out)).read_table("runs", ["started_at", "stage", "subject", "seconds"])
    for run in runs.sort_by("started_at").to_pylist():
        seconds.setdefault(f"{run['stage']} {run['subject']}", run["seconds"])
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--baseline", type=Path)
    options = parser.parse_args()
    baseline = time_commands(options.baseline.resolve(), options.data) if options.baseline else {}
    for name, seconds in time_commands(Path(__file__).resolve().parents[2], options.data).items():
        ratio = f"; baseline {baseline[name]:.1f} s, {baseline[name] / seconds:.1f} times" if name in baseline else ""
        print(f"{name}: {seconds:.1f} s{ratio}")
