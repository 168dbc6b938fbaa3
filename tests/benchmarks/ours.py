"""bedwatch's side of each comparison, through its public API and its commands. `spark=None` is the local backend."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from alternatives.timing import measure_warm_seconds

import bedwatch

SPARK_MASTER = "local[*]"


def time_features(study, store, model, spark):
    """Return the warm seconds of a full refresh of `model`'s feature table, with the Delta write and without ingest.

    `afresh` would ingest again, so the table is dropped instead. Without `data`, the stage finds the extracts of the
    last ingest unchanged, also in a copy of the output directory.
    """
    table = study.get_feature_table(model)

    def drop_table():
        if store.location.catalog:
            spark.sql(f"DROP TABLE IF EXISTS {store.location.catalog}.{table}")
        elif (table_directory := store.output_directory / "tables" / table).exists():
            shutil.rmtree(table_directory)

    def rebuild_table():
        ingest_run, feature_run = bedwatch.build_features(study, store, models=[model], spark=spark).runs
        assert ingest_run.seconds == 0, "the timed call included an ingest"
        assert feature_run.seconds > 0 and "changed" not in feature_run.counts, f"{table} had no full refresh"

    return measure_warm_seconds(rebuild_table, drop_table)


def time_scoring(study, store, model, spark):
    """Return the warm seconds of a full refresh of `model`'s scores, with the Delta write."""
    return measure_warm_seconds(lambda: bedwatch.score_patients(study, store, models=[model], afresh=True, spark=spark))


def time_command(*arguments, spark=None):
    """Return the seconds of a `bedwatch` command, from process start to exit. With `spark`, it starts a JVM."""
    arguments += ("--set", f"spark.master={SPARK_MASTER}") if spark else ()
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("bedwatch"), *map(str, arguments)], check=True, stdout=sys.stderr)
    return time.perf_counter() - start
