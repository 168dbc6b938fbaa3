"""Times the NDJSON reader, assignment by patient and time, and the FHIR export, on synthetic rows.

Usage, with tests/ on PYTHONPATH: sources.py SCRATCH_DIRECTORY [SCORED_OUTPUT_DIRECTORY]
"""

import sys
import time
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import bedwatch
from exports import LABS, write_study
from fhir_resources import format_time, make_encounter, make_observation, make_patient, write_export

ROWS_PER_STAY, STAYS_PER_PATIENT = 100, 4


def print_duration(label, function):
    start = time.perf_counter()
    function()
    print(f"{label}: {time.perf_counter() - start:.1f} s", flush=True)


def make_ingest(study, directory):
    store = bedwatch.TableStore(directory / "out")
    return partial(bedwatch.ingest_sources, bedwatch.load_study(study), store, data=directory / "data")


def time_fhir_ingest(directory, stay_count):
    resources = []
    for stay in range(stay_count):
        encounter, patient = f"e{stay}", f"p{stay}"
        resources += [make_patient(patient), make_encounter(encounter, patient)]
        for row in range(ROWS_PER_STAY):
            hours = row / 4 + stay / 3600
            resources.append(
                make_observation("8867-4", 60 + row, "/min", hours, encounter, patient, issued=format_time(hours + 1))
            )
    directory.mkdir(parents=True)
    write_export(directory / "data", *resources)
    print_duration(f"{stay_count * ROWS_PER_STAY:,} Observations", make_ingest("fhir", directory))


def time_assignment(directory, stay_count, id_key):
    stays = pl.DataFrame({"visit": np.arange(stay_count)}).with_columns(
        site=pl.lit("a"),
        mrn=pl.col("visit") // STAYS_PER_PATIENT,
        came=datetime(2021, 1, 1) + pl.duration(days=pl.col("visit") % STAYS_PER_PATIENT * 30, minutes="visit"),
        born=datetime(1960, 1, 1),
        sex=pl.lit("F"),
        how=pl.lit("home"),
    )
    stays = stays.with_columns(left=pl.col("came") + pl.duration(days=5))
    labs = stays.join(pl.DataFrame({"hour": np.arange(ROWS_PER_STAY)}), how="cross")
    drawn = pl.col("came") + pl.duration(hours="hour")
    labs = labs.select(
        "visit", "mrn", drawn=drawn, reported=drawn, test=pl.lit("sodium"), result=140, unit=pl.lit("mmol/L")
    )
    (directory / "data").mkdir(parents=True)
    labs.write_csv(directory / "data/labs.csv")
    stays[10:].write_csv(directory / "data/visits.csv")
    table = LABS | ({"stay": None, "patient": "mrn"} if id_key == "patient" else {})
    ingest = make_ingest(write_study(directory, {"labs": table}), directory)
    print_duration(f"{len(labs):,} results by {id_key}", ingest)
    stays[:10].write_csv(directory / "data/visits_late.csv")
    print_duration("  then 10 late stays", ingest)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for stay_count in (10, 3000):
        time_fhir_ingest(root / f"fhir-{stay_count}", stay_count)
    for stay_count, id_key in ((100, "patient"), (20_000, "stay"), (20_000, "patient")):
        time_assignment(root / f"{id_key}-{stay_count}", stay_count, id_key)
    for scored_store in map(bedwatch.TableStore, sys.argv[2:]):
        export = partial(bedwatch.export_risk_assessments, scored_store, root / "risk.ndjson")
        print_duration(f"{scored_store.count_rows('scores'):,} scores exported", export)
