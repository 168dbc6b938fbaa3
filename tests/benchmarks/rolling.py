"""Rolling features from `signals`, against a row a second through applyInPandas, Polars and tsflex."""

from functools import partial

import numpy as np
import ours
import polars as pl
from alternatives import inputs, rolling_pandas
from alternatives.timing import measure_warm_seconds
from alternatives.workbench import Comparison, configure_for_narrow_rows, ensure_directory

import bedwatch
from bedwatch.features.stream_tables import ROLLING_COLUMNS

INFANTS, TABLE, MODEL = 285, "rolling_features", "preterm_forest"
CHECK_INTERVAL = 10


def iter_comparisons(bench):
    study = bedwatch.load_study("nicu")
    cohort = bench.prepare_cohort("nicu", INFANTS, "ingest", model=MODEL)
    source = ensure_directory(cohort / "long", partial(inputs.export_samples, cohort / "out"))

    our_times, checks = {}, []
    for backend, spark in bench.sessions.items():
        out = bench.copy_output(cohort / "out", without=TABLE)
        seconds = ours.time_features(study, bedwatch.TableStore(out), MODEL, spark)
        checks.append(_build_output_check(out, source))
        out = bench.copy_output(cohort / "out", without=TABLE)
        our_times[backend] = (
            seconds,
            ours.time_command("featurize", "nicu", "--model", MODEL, "--out", out, spark=spark),
        )

    def compare_backends(name, their_seconds, output_directory, local_target):
        for require_equal in checks:
            require_equal(output_directory)
        for backend, (seconds, cold) in our_times.items():
            target = local_target if backend == "local" else None
            yield Comparison("Rolling 1 Hz features", name, their_seconds, seconds, target, cold, backend=backend)

    output_directory = bench.create_path()
    with configure_for_narrow_rows(bench.spark):
        their_seconds = measure_warm_seconds(lambda: rolling_pandas.run(bench.spark, source, output_directory))
    yield from compare_backends("applyInPandas", their_seconds, output_directory, 15)
    for name in ("Polars", "tsflex") if bench.environment else ("Polars",):
        their_seconds, output_directory = bench.time_in_subprocess(
            f"rolling_{name.lower()}", source, third_party=name == "tsflex"
        )
        yield from compare_backends(name, their_seconds, output_directory, 2)


def _build_output_check(out, source):
    """Return a function that checks an alternative's output: every infant's last step, and every tenth one's values.

    bedwatch omits unmonitored steps and continues past the last sample, so only its rows up to that sample count.
    """
    ends = pl.scan_parquet(source).group_by("stay").agg(end=pl.col("second").max() // 10 * 10).sort("stay").collect()
    checked = ends["stay"].gather_every(CHECK_INTERVAL).to_list()
    ids = ", ".join(f"'{stay}'" for stay in checked)
    expected = inputs.query_store(out, f"SELECT stay_id::INT AS stay, * FROM rolling WHERE stay_id IN ({ids})")
    expected = expected.join(ends, "stay").filter(pl.col("second") <= pl.col("end")).cast({"second": pl.Int32})
    assert set(expected["stay"]) == set(checked), "an infant has no rows in `rolling`"

    def require_equal(directory):
        rows = pl.scan_parquet(directory / "*.parquet").cast({"stay": pl.Int32, "second": pl.Int32})
        assert rows.group_by("stay").agg(end=pl.col("second").max()).sort("stay").collect().equals(ends)
        joined = expected.join(
            rows.filter(pl.col("stay").is_in(checked)).collect(), ["stay", "second"], suffix="_actual"
        )
        assert len(joined) == len(expected), "steps are missing"
        for name in ROLLING_COLUMNS:
            pair = joined.select(name, f"{name}_actual")
            if "_z_" in name:  # where the SD is 0, the alternatives divide by it
                pair = pair.filter(joined[name.replace("_z_", "_sd_")].ne_missing(0))
            our_values, their_values = pair.to_numpy().T
            np.testing.assert_allclose(their_values, our_values, rtol=1e-3, atol=1e-3, err_msg=name)

    return require_equal
