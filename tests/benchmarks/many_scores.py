"""Prints the seconds and peak driver memory of `evaluate`, with its report, on cohorts of several sizes.

Give it the output directory of `bedwatch run picu` on about 1,000 simulated stays. It repeats those stays, with new ids
and jittered risks, in a copy. Feature columns that evaluation does not read are left null, to save time.
"""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from measured import measure_command
from scipy.special import expit, logit

from bedwatch.features.channels import LATEST
from bedwatch.features.clock import NO_REFERENCE_TIME
from bedwatch.features.period_table import STATISTICS
from bedwatch.schemas import pad_table
from bedwatch.stages.staleness import Staleness
from bedwatch.storage.runs import get_last_run
from bedwatch.storage.tables import TableStore
from bedwatch.storage.transactions import Transaction
from bedwatch.study.loading import load_study
from bedwatch.study.splits import is_test

STAYS_PER_FILE = 7000
UNREAD_COLUMN = re.compile(rf"_({'|'.join(set(STATISTICS) - set(LATEST))})$")


def repeat_stays(rows, stay_indices, start, end):
    """Return the `rows` of stays `start` to `end` of the repeated cohort."""
    rows, size = rows.join(stay_indices, on=["hospital_id", "stay_id"], maintain_order="left"), len(stay_indices)
    return pl.concat(
        rows.filter((pl.col("index") + copy * size).is_between(start, end, "left")).with_columns(
            pl.col("stay_id", "patient_id") + f"-{copy}"
        )
        for copy in range(start // size, -(-end // size))
    )


def write_enlarged_copy(source, store, study, models, stay_count):
    shutil.copytree(source.output_directory / "models", store.output_directory / "models")
    stay_indices = pl.DataFrame(source.read_table("stays", ["hospital_id", "stay_id"])).with_row_index()
    ingest, rng = Transaction(store, get_last_run(source, "ingest")), np.random.default_rng(0)
    feature_tables = {study.get_feature_table(name): name for name in models}
    for name in ("stays", "outcomes", "episodes", "records", "scores", *feature_tables):
        table = source.read_table(name)
        source_rows = pl.DataFrame(table).drop(filter(UNREAD_COLUMN.search, table.column_names))
        source_rows = source_rows.filter(pl.col("model").is_in(models)) if name == "scores" else source_rows
        for start in range(0, stay_count, STAYS_PER_FILE):
            rows = repeat_stays(source_rows, stay_indices, start, min(start + STAYS_PER_FILE, stay_count))
            if name == "scores":
                is_held_out = is_test(rows.select("patient_id").to_arrow()[0], study.split)
                rows = rows.with_columns(
                    risk=expit(logit(rows["risk"].to_numpy()) + rng.normal(0, 0.1, len(rows))),
                    split=pl.when(pl.Series(is_held_out)).then(pl.lit("test")).otherwise(pl.lit("train")),
                )
            ingest.write_rows(name, pad_table(rows.to_arrow(), table.schema))
    ingest.record_run()
    staleness, runs = Staleness(study, store, NO_REFERENCE_TIME), []
    for table, name in feature_tables.items():
        runs.append(run := get_last_run(source, "featurize", table))
        run.signature = staleness.hash_feature_inputs(staleness.get_feature_set(name))
        run.counts["written"] = staleness.hash_data_versions(table)
    for name in models:
        runs.append(run := get_last_run(source, "score", name))
        run.signature = staleness.hash_scoring_inputs(name, run.counts["version"])
    for run in runs:
        Transaction(store, run).record_run()


def main(out, stays, models, keep):
    with tempfile.TemporaryDirectory() as scratch:
        for stay_count in stays:
            if not (directory := Path(keep or scratch, str(stay_count))).exists():
                write_enlarged_copy(
                    TableStore(out), TableStore(directory).load_snapshot(), load_study("picu"), models, stay_count
                )
            usage = measure_command("evaluate", "picu", *(f"--model={name}" for name in models), "--out", directory)
            print(f"{stay_count:,} stays, {TableStore(directory).count_rows('scores'):,} scores: {usage}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--stays", type=int, nargs="+", default=[27_354, 273_540])
    parser.add_argument("--models", nargs="+", default=["cim", "ensemble"], help="add comparators to time their pairs")
    parser.add_argument("--keep", type=Path, help="a directory in which to retain the copies, for another run")
    main(**vars(parser.parse_args()))
