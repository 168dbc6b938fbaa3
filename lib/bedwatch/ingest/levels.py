"""Unit statistics: counts and typical values by hospital and variable, to detect results in a wrong unit."""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.ingest.distinct import find_run_starts
from bedwatch.schemas import TEXT, conform_table
from bedwatch.study.settings import Study

UNIT_STATISTICS = pa.schema(
    [
        ("hospital_id", TEXT),
        ("stay_id", TEXT),
        ("variable", TEXT),
        ("stays", pa.int64()),
        ("kept", pa.int64()),
        ("misread", pa.int64()),
        ("values", pa.int64()),
        ("log_sum", pa.float64()),
    ]
)
"""`misread` counts invalid units and values. `values` counts each stay's first value if positive, misread or not."""
_KEY = ["hospital_id", "variable"]
_MIN_RATIO, _MATCH_RATIO = 1.5, 1.4


def compute_unit_statistics(results: pl.DataFrame, rejects: pl.DataFrame, stays: pl.DataFrame) -> pa.Table:
    """Return UNIT_STATISTICS for each stay and variable. `results` must be sorted by stay, variable and time."""
    starts = find_run_starts(results.select("stay", "variable"))
    retained = results.select("stay", "variable", "value")[starts].cast({"variable": pl.String})
    retained = retained.with_columns(kept=np.diff(starts, append=len(results)))
    misread = rejects.filter(pl.col("reason").is_in(["unknown_unit", "no_unit", "out_of_range"]))
    raw_value = pl.col("detail").str.extract(r"^\D{0,2}([\d.,]+)").str.replace(",", ".").cast(pl.Float64, strict=False)
    misread = misread.join(stays.select("stay_id", "stay").unique("stay_id", keep="none"), on="stay_id")
    misread = misread.group_by("stay", "variable").agg(
        misread=pl.len(), written=raw_value.filter(reason="out_of_range").median()
    )
    joined = retained.join(misread, on=["stay", "variable"], how="full", coalesce=True)
    value = pl.coalesce("value", "written")
    joined = joined.with_columns(
        stays.select("hospital_id", "stay_id")[joined["stay"]], log=pl.when(value > 0).then(value.log())
    )
    statistics = joined.with_columns(
        pl.col("kept", "misread").fill_null(0),
        stays=pl.col("kept").is_not_null(),
        values=pl.col("log").is_not_null(),
        log_sum=pl.col("log").fill_null(0),
    )
    return conform_table(statistics.to_arrow(), UNIT_STATISTICS)


def sum_by_key(rows: ds.Dataset, key: list[str]) -> pl.DataFrame:
    """Sum `rows` by the `key` columns, dropping `stay_id` and reading one batch at a time."""
    columns = [name for name in rows.schema.names if name != "stay_id"]
    sums = pl.DataFrame(rows.schema.empty_table().select(columns)).group_by(key).sum()
    parts = [pl.DataFrame(batch).group_by(key).sum() for batch in rows.to_batches(columns, fragment_readahead=1)]
    return pl.concat([sums, *parts]).group_by(key).sum()


def merge_unit_statistics(stay_statistics: ds.Dataset) -> pl.DataFrame:
    return sum_by_key(stay_statistics, _KEY).sort(_KEY)


def summarize_hospitals(rows: pl.DataFrame) -> dict[str, dict[str, int]]:
    sums = rows.group_by("hospital_id").agg(pl.col("kept", "misread").sum(), variables=(pl.col("kept") > 0).sum())
    return {row.pop("hospital_id"): row for row in sums.sort("hospital_id").to_dicts()}


def find_unit_mismatches(rows: pl.DataFrame, study: Study, min_stays: int) -> Iterator[str]:
    """Yield a message for each hospital whose geometric mean matches the others' median only in another unit."""
    rows = rows.filter(pl.col("values") >= min_stays).with_columns(level=(pl.col("log_sum") / pl.col("values")).exp())
    for (name,), group in rows.group_by("variable", maintain_order=True):
        variable = study.variables[name]
        factors = {unit: rule for unit, rule in reversed(variable.units.items()) if isinstance(rule, float)}
        logs = group["level"].log().to_numpy()
        for index, (hospital, mean) in enumerate(group.select("hospital_id", "level").rows() if len(group) > 1 else ()):
            median = math.exp(np.median(np.delete(logs, index)))
            if name in study.limits.trusted_units.get(hospital, []) or _get_ratio(mean, median) < _MIN_RATIO:
                continue
            units = [
                unit
                for unit, factor in factors.items()
                if factor > 0 and _get_ratio(mean * factor, median) < min(_MATCH_RATIO, _get_ratio(factor, 1) ** 0.3)
            ]
            if units:
                yield (
                    f"{name} at hospital {hospital} looks like {units[-1]}, not {variable.unit}: it is about "
                    f"{mean:.3g} there and {median:.3g} elsewhere"
                )


def _get_ratio(first: float, second: float) -> float:
    return max(first / second, second / first)
