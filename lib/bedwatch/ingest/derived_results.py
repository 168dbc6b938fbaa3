"""The results of derived variables, each from what was available when the result that triggers it was."""

from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.series import pack_series
from bedwatch.study.expressions import DECIMALS, parse_expression
from bedwatch.study.variables import Derivation, Variable, sort_derived_variables

_KEY = ["stay", "variable", "observed", "value"]


def add_derived_results(
    results: pl.DataFrame, variables: dict[str, Variable], stay_count: int, staged: StagedRows | None = None
) -> pl.DataFrame:
    """Append each derived variable's results, with the other columns of their triggers and `rows` of 0.

    A value that is infinite or outside the variable's range is left out, and added to the rejects of `staged`.
    """
    for name, derivation in sort_derived_variables(variables).items():
        operand_names = [operand for operand in parse_expression(derivation.expression).names if operand in variables]
        operands = drop_repeated_results(results.filter(pl.col("variable").is_in(operand_names)))
        rows = operands.with_columns(
            variable=pl.lit(name, results["variable"].dtype),
            value=pl.Series(_compute_values(derivation, operands, stay_count)),
            rows=pl.lit(0, pl.Int64),
        )
        rows = drop_repeated_results(rows.drop_nans("value"))
        is_invalid = ~pl.col("value").is_between(*variables[name].range)
        rows = staged.reject_rows(rows, "implausible_derived", is_invalid) if staged else rows.filter(~is_invalid)
        results = pl.concat([results, rows.select(results.columns)])
    return results


def drop_repeated_results(results: pl.DataFrame) -> pl.DataFrame:
    order = [*_KEY, *(name for name in ("available", "file", "row") if name in results.columns)]
    return results.sort(order).unique(_KEY, keep="first", maintain_order=True)


def _compute_values(derivation: Derivation, operands: pl.DataFrame, stay_count: int) -> np.ndarray:
    """Return the expression's value at each of the sorted `operands` that triggers it, and NaN at the others."""
    from bedwatch.clinical.timeline import Queries, Timeline  # Numba is slow to import

    timeline = Timeline(pa.record_batch({"series": pack_series(operands, stay_count)}))
    expression, values = parse_expression(derivation.expression), np.full(len(operands), np.nan)

    def find_values(trigger: str, indices: np.ndarray, queries: Queries, name: str) -> np.ndarray | float:
        if name == trigger:
            return timeline.get_values(name, indices)
        return timeline.find_last_values(name, queries, derivation.carry_hours)

    for trigger in filter(timeline.has_variable, derivation.at or expression.names):
        stay, indices = timeline.list_results([trigger])
        observed, available = (times[indices].astype(np.int64) for times in (timeline.observed, timeline.available))
        queries = Queries(stay, observed, observed, available)
        values[indices] = expression.evaluate(partial(find_values, trigger, indices, queries), len(indices))
    with np.errstate(over="ignore"):
        return values.round(DECIMALS)
