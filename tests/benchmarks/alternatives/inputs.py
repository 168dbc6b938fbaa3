"""The cohorts as plain long Parquet, for the alternatives.

They get what ingest gives bedwatch: clean values, no stay split across files, and rows in order of time. They also get
an integer key, `stay`, which is the simulator's stay id.
"""

import shutil

import polars as pl

from bedwatch.features.stream_tables import VALID_RANGES
from bedwatch.notebook.query import run_query
from bedwatch.storage.tables import TableStore

_STAYS_PER_FILE = 1000
_INFANTS_PER_QUERY = 16


def query_store(out, sql):
    with run_query(TableStore(out), sql) as rows:
        return pl.from_arrow(rows.read_all())


def export_results(out, variables, directory):
    """Times are seconds since the stay's start. Of a variable's results, the later in the file is the newer."""
    stays = query_store(
        out,
        """SELECT stay_id::INT AS stay, patient_id, started_at, ended_at, age_years,
                  round(length_hours * 3600)::INT AS seconds FROM stays ORDER BY stay""",
    )
    results = query_store(
        out,
        """SELECT stay_id::INT AS stay, variable, round(observed_hours * 3600)::INT AS observed,
                  round(available_hours * 3600)::INT AS available, value FROM events""",
    ).filter(pl.col("variable").is_in(variables))
    stays.write_parquet(directory / "stays.parquet")
    (directory / "variables.txt").write_text("\n".join(variables))
    (directory / "results").mkdir()
    for file_index, file_stays in enumerate(stays.iter_slices(_STAYS_PER_FILE)):
        rows = results.filter(pl.col("stay").is_between(file_stays["stay"][0], file_stays["stay"][-1]))
        rows.sort(rows.columns).write_parquet(directory / "results" / f"{file_index:04}.parquet", compression="snappy")


def export_first_file(source, directory):
    """Copy the first file's stays, for the alternatives that are far slower."""
    (directory / "results").mkdir()
    shutil.copy(source / "results" / "0000.parquet", directory / "results")
    shutil.copy(source / "variables.txt", directory)
    pl.read_parquet(source / "stays.parquet").head(_STAYS_PER_FILE).write_parquet(directory / "stays.parquet")


def export_samples(out, directory):
    """Write a file for each infant, with a row for each second that has a sample."""
    for ids in query_store(out, "SELECT DISTINCT stay_id FROM signals").iter_slices(_INFANTS_PER_QUERY):
        rows = query_store(
            out,
            f"""SELECT stay_id::INT AS stay, second::INT AS second, {", ".join(VALID_RANGES)} FROM samples
                WHERE stay_id IN ({", ".join(map(repr, ids["stay_id"]))})""",
        )
        for (stay,), stay_rows in rows.partition_by("stay", as_dict=True).items():
            stay_rows.sort("second").write_parquet(directory / f"{stay}.parquet", compression="snappy")
