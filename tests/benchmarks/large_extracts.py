"""Ingest of one large gzipped CSV, and of many small files. Run: large_extracts.py gzip|files DIRECTORY

Both hold simulated ward stays. DIRECTORY caches them for the next run.
"""

import argparse
import gzip
import shutil
from pathlib import Path

import polars as pl
from measured import measure_command

from bedwatch.simulation.ward import simulate_ward


def write_large_gzip(data, size_bytes):
    """Write copies of a cohort with new ids, until the compressed file has `size_bytes`."""
    simulate_ward(data, 4000, file_format="csv")
    tables = {name: pl.read_csv(data / f"{name}.csv", infer_schema=False) for name in ("vitals", "admissions")}
    (data / "vitals.csv").unlink()
    with (data / "vitals.csv.gz").open("wb") as vitals, (data / "admissions.csv").open("wb") as admissions:
        copy = 0
        while vitals.tell() < size_bytes:
            copies = {
                name: rows.with_columns(pl.col("stay_id").cast(int) + 4000 * copy) for name, rows in tables.items()
            }
            vitals.write(gzip.compress(copies["vitals"].write_csv(include_header=not copy).encode(), 1))
            copies["admissions"].write_csv(admissions, include_header=not copy)
            copy += 1


def write_small_files(data, file_count):
    """Write a file of vitals for each stay."""
    simulate_ward(data, file_count)
    (data / "vitals").mkdir()
    for (stay,), rows in pl.read_parquet(data / "vitals.parquet").group_by("stay_id"):
        rows.write_csv(data / "vitals" / f"{stay}.csv")
    (data / "vitals.parquet").unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("layout", choices=["gzip", "files"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--size", type=float, help="Bytes (4e8), or files (40,000)")
    options = parser.parse_args()
    data, out = options.directory / options.layout, options.directory / "out"
    if not data.exists() and options.layout == "gzip":
        write_large_gzip(data, options.size or 4e8)
    elif not data.exists():
        write_small_files(data, int(options.size or 40_000))
    shutil.rmtree(out, ignore_errors=True)
    print("check:", measure_command("check", "ward", "--data", data))
    print("ingest:", measure_command("ingest", "ward", "--data", data, "--out", out))
