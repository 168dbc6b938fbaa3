"""Frequent values of a categorical column. Rare free text is useless to a model and could identify a patient."""

import polars as pl

_MIN_STAYS = 11


def list_frequent_values(values: pl.Series, max_count: int) -> list[str]:
    return select_frequent_values(values.alias("value").value_counts(), max_count)


def select_frequent_values(counts: pl.DataFrame, max_count: int) -> list[str]:
    """`counts` has each `value` and its `count` of stays."""
    counts = counts.drop_nulls("value").filter(pl.col("count") >= _MIN_STAYS)
    return counts.sort("count", "value", descending=[True, False])["value"].head(max_count).to_list()
