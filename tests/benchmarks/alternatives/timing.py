"""The timing procedure of both sides. It needs only the standard library, so any environment can run it.

`python -m alternatives.timing NAME SOURCE TARGET` times `run(source, target)` of that module, without its imports.
"""

import importlib
import shutil
import sys
import time
from pathlib import Path

SHORT_SECONDS = 10


def measure_warm_seconds(function, setup=lambda: None):
    """After a warm-up, return the best of three runs, or one run if it takes SHORT_SECONDS. `setup` is not timed."""

    def time_run():
        setup()
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    time_run()
    first = time_run()
    return min(first, time_run(), time_run()) if first < SHORT_SECONDS else first


def _clear_directory(directory):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()


if __name__ == "__main__":
    module, source, target = importlib.import_module(f"alternatives.{sys.argv[1]}"), *map(Path, sys.argv[2:])
    print(measure_warm_seconds(lambda: module.run(source, target), lambda: _clear_directory(target)))
