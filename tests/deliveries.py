"""Functions to run and compare incremental pipelines."""

import polars as pl
from polars.testing import assert_frame_equal

from bedwatch.stages import Pipeline
from bedwatch.storage.tables import as_store

FACT_TABLES = ("hf_f_encounter", "hf_f_clinical_event", "hf_f_lab_procedure", "hf_f_medication")


def read_sorted_rows(store, name):
    rows = pl.DataFrame(store.read_table(name))
    return rows.sort([name for name, dtype in rows.schema.items() if not dtype.is_nested()])


def assert_same_tables(store, expected_store, excluded=("runs", "issued_scores")):
    actual, expected = (as_store(location).load_snapshot() for location in (store, expected_store))
    assert set(actual.list_tables()) - set(excluded) == set(expected.list_tables()) - set(excluded)
    for name in set(actual.list_tables()) - set(excluded):
        assert_frame_equal(read_sorted_rows(actual, name), read_sorted_rows(expected, name), rel_tol=1e-4, abs_tol=1e-7)


def run_scoring(trained, data, output_directory, models=None, spark=None, **settings):
    """Ingest, featurize and score `data` with the models of the pipeline `trained`."""
    pipeline = Pipeline(
        trained.study.model_copy(update=settings), output_directory, data, models, trained.store, spark=spark
    )
    pipeline.featurize()
    pipeline.score()
    return pipeline


def count_recomputed_stays(pipeline):
    """Return the number of recomputed stays for each stage that ran; None means a full refresh."""
    return {f"{run.stage} {run.subject}".strip(): run.counts.get("changed") for run in pipeline.runs if run.seconds}


def get_ingest_counts(pipeline):
    keys = ("read", "kept", "rejected", "unmapped", "unit_inferred", "reasons", "hospitals", "stays", "variables")
    return {key: pipeline.runs[0].counts[key] for key in keys}
