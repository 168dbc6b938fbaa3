"""The peak memory of any Python worker over one stay of 387 days. Run: python tests/benchmarks/long_stay.py MODELS

MODELS is an output directory of `bedwatch run nicu`.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from measured import measure_command

from bedwatch.simulation.nicu import simulate_nicu
from bedwatch.simulation.nicu_cohort import Infant


def main(models, directory):
    draw = Infant.draw
    with mock.patch.object(Infant, "draw", lambda *arguments: replace(draw(*arguments), seconds=387 * 86_400)):
        row_count = simulate_nicu(directory / "data", 1)
    usage = measure_command(
        "run", "nicu", "--data", directory / "data", "--out", directory / "out", "--models-from", models
    )
    print(f"{row_count:,} rows in {usage}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
