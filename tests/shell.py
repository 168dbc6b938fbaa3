"""Subprocesses in the activated virtual environment."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
# Spark and Ray set variables in the test process. Subprocesses must set them without inheriting them.
VENV_ENVIRONMENT = {
    key: value
    for key, value in os.environ.items()
    if not key.startswith(("RAY_", "SPARK_", "PYSPARK_", "GLOO_", "PYTHONPATH"))
}
VENV_ENVIRONMENT["PATH"] = f"{BIN}{os.pathsep}{VENV_ENVIRONMENT['PATH']}"


def run_subprocess(*arguments, **environment):
    return subprocess.run(
        list(map(str, arguments)), env=VENV_ENVIRONMENT | environment, cwd=ROOT, capture_output=True, text=True
    )


def assert_one_line_error(result, message):
    assert result.returncode == 1
    assert message in result.stderr
    assert len(result.stderr.strip().splitlines()) == 1, result.stderr
