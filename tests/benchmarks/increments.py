"""An incremental run that changes 1% of the stays, against a full refresh. Neither trains.

python tests/benchmarks/increments.py DATA OUT [--delivery recent|new|scattered] [--model NAME]...

DATA is from `bedwatch simulate picu`, and OUT from `bedwatch run picu` on that; only its models are read.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import ours
import polars as pl

from bedwatch.storage.tables import TableStore

FACT_TABLES = ("hf_f_encounter", "hf_f_clinical_event", "hf_f_lab_procedure", "hf_f_medication")
DELIVERIES = {
    "recent": "late results and discharges for the stays that were admitted last",
    "new": "all rows of those stays",
    "scattered": "late results and discharges for random stays, so that every file of every table holds one",
}


def split_delivery(data, delivery_directory, delivery):
    """Move the rows of `delivery` from `data` to files in `delivery_directory`, and return its number of stays."""
    stays = pl.read_parquet(data / "hf_f_encounter.parquet")
    count = max(len(stays) // 100, 1)
    selected = stays.sample(count, seed=0) if delivery == "scattered" else stays.top_k(count, by="admitted_dt_tm")
    is_selected = pl.col("encounter_id").is_in(selected["encounter_id"].implode())
    delivery_directory.mkdir()
    for name in FACT_TABLES if delivery == "new" else ["hf_f_lab_procedure"]:
        rows = pl.read_parquet(data / f"{name}.parquet")
        rows.filter(~is_selected).write_parquet(data / f"{name}.parquet", row_group_size=250_000)
        rows.filter(is_selected).write_parquet(delivery_directory / f"{name}_late.parquet")
    if delivery != "new":
        stays.write_parquet(delivery_directory / "hf_f_encounter.parquet")
        open_stays = stays.with_columns(pl.when(~is_selected).then("discharged_dt_tm"))
        open_stays.write_parquet(data / "hf_f_encounter.parquet")
    return count


def time_stages(arguments, out):
    """Run a command, and return the seconds of each stage, of the rest, and of the whole."""

    def read_runs():
        return pl.DataFrame(TableStore(out).read_table("runs", ["started_at", "stage", "seconds"])).sort("started_at")

    previous_count = len(read_runs()) if TableStore(out).has_table("runs") else 0
    total_seconds = ours.time_command(*arguments, "--out", out)
    seconds = dict(read_runs()[previous_count:].group_by("stage", maintain_order=True).agg(pl.sum("seconds")).rows())
    return seconds | {"imports, staleness and report": total_seconds - sum(seconds.values()), "total": total_seconds}


def main(options):
    with tempfile.TemporaryDirectory() as scratch:
        data, out, late = (
            shutil.copytree(options.data, Path(scratch, "data")),
            Path(scratch, "out"),
            Path(scratch, "late"),
        )
        shutil.copytree(options.out / "models", out / "models")
        stay_count = split_delivery(data, late, options.delivery)
        arguments = ["run", "picu", "--data", data, *(f"--model={name}" for name in options.model)]
        full = time_stages(arguments, out)
        shutil.copytree(late, data, dirs_exist_ok=True)
        increment = time_stages(arguments, out)
        unchanged = time_stages(arguments, out)
    print(
        f"| {stay_count:,} stays, {options.delivery} | Full refresh, s | Increment, s | Fraction |\n|---|---|---|---|"
    )
    for name, seconds in full.items():
        print(f"| {name} | {seconds:.1f} | {increment.get(name, 0):.1f} | {increment.get(name, 0) / seconds:.0%} |")
    print(f"\nA run with nothing new: {unchanged['total']:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    descriptions = "; ".join(f"{name}: {description}" for name, description in DELIVERIES.items())
    parser.add_argument("--delivery", choices=DELIVERIES, default="recent", help=descriptions)
    parser.add_argument("--model", action="append", default=[], help="only this model; repeatable")
    main(parser.parse_args())
