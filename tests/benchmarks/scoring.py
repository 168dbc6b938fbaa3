"""Scoring every period with CI-M, against Spark's `predict_batch_udf`. Both read and write Delta."""

import ours
import polars as pl
from alternatives import scoring_udf
from alternatives.timing import measure_warm_seconds
from alternatives.workbench import Comparison, configure_for_narrow_rows
from deltalake import DeltaTable
from period_features import ADMISSIONS, MODEL, TABLE
from polars.testing import assert_frame_equal
from pyspark import cloudpickle

import bedwatch
from bedwatch.registry.model_files import load_model

# The alternative works in single precision.
TOLERANCE = 1e-5
NO_REASONS = "reasons.scores=none"  # the alternative gives none
KEY = ["hospital_id", "stay_id", "hours"]


def iter_comparisons(bench):
    study = bedwatch.load_study("picu", [NO_REASONS])
    fitted = bench.prepare_cohort("picu", ADMISSIONS, "featurize", "train", model=MODEL) / "out"

    stored, output_directory = load_model(fitted, MODEL), bench.create_path()
    cloudpickle.register_pickle_by_value(scoring_udf)  # the workers cannot import it
    with configure_for_narrow_rows(bench.spark, codegen_fields=300):  # or Spark reads so wide a table row by row
        their_seconds = measure_warm_seconds(
            lambda: scoring_udf.run(bench.spark, fitted / "tables" / TABLE, stored, study, output_directory)
        )
    their_scores = pl.from_arrow(DeltaTable(output_directory).to_pyarrow_table()).sort(KEY)

    for backend, spark in bench.sessions.items():
        store = bedwatch.TableStore(bench.copy_output(fitted, without="scores"))
        seconds = ours.time_scoring(study, store, MODEL, spark)
        arguments = ("score", "picu", "--model", MODEL, "--set", NO_REASONS)
        cold = ours.time_command(*arguments, "--out", bench.copy_output(fitted, without="scores"), spark=spark)

        our_scores = pl.from_arrow(store.read_table("scores")).sort(KEY).select(their_scores.columns)
        assert_frame_equal(their_scores.drop("alert"), our_scores.drop("alert"), rel_tol=0, abs_tol=TOLERANCE)
        is_clear = (our_scores["risk"] - stored.fit.alert_threshold).abs() > TOLERANCE
        assert their_scores["alert"].filter(is_clear).equals(our_scores["alert"].filter(is_clear)), "the alerts differ"
        yield Comparison("Scoring all periods", "predict_batch_udf", their_seconds, seconds, 2, cold, backend=backend)
