"""Selects the stays that the report draws."""

import polars as pl

from bedwatch.evaluation.series_partition import SeriesPartition
from bedwatch.schemas import STAY_KEY
from bedwatch.statistics.distribution import Distribution
from bedwatch.statistics.partitions import Partitions, SortedRows

_EXAMPLES = {
    "An event that was caught": (True, True),
    "An event that was missed": (True, False),
    "A false alarm": (False, True),
    "A quiet stay": (False, False),
}


def select_examples(partitions: Partitions[SeriesPartition]) -> dict[str, int]:
    """Return a stay for each of _EXAMPLES, at the 2/3 quantile of score count, regardless of its risks.

    A stay is given by its index among all stays in key order, so that `runs` holds no id.
    """
    score_counts = partitions.compute_summary(
        lambda part: {title: Distribution.from_values(rows["len"]) for title, rows in _list_candidates(part).items()}
    )
    lengths = {
        title: int(counts.get_order_statistics(counts.size * 2 // 3))
        for title, counts in score_counts.items()
        if counts.size
    }

    def find_first_stays(partition: SeriesPartition) -> dict[str, SortedRows]:
        candidates = _list_candidates(partition)
        return {
            title: SortedRows.from_frame(candidates[title].filter(len=length), STAY_KEY, 1)
            for title, length in lengths.items()
        }

    hospital, stay = map(pl.col, STAY_KEY)
    is_earlier = {
        title: (hospital < pl.lit(key[0])) | ((hospital == pl.lit(key[0])) & (stay < pl.lit(key[1])))
        for title, first in partitions.compute_summary(find_first_stays).items()
        for key in first.rows.select(STAY_KEY).rows()
    }
    return partitions.compute_summary(
        lambda part: {title: part.stays.select(rule.sum()).item() for title, rule in is_earlier.items()}
    )


def _list_candidates(partition: SeriesPartition) -> dict[str, pl.DataFrame]:
    """Return the stay key and score count, `len`, of the stays that fit each of _EXAMPLES."""
    stays = partition.scores.group_by("number").agg(
        pl.len(), caught=(pl.col("alert") & pl.col("label")).any(), alerted=pl.col("alert").any()
    )
    stays = stays.join(partition.stays.select("number", *STAY_KEY, "case"), on="number")
    stays = stays.with_columns(alerted=pl.when("case").then("caught").otherwise("alerted"))
    return {title: stays.filter(case=case, alerted=alerted) for title, (case, alerted) in _EXAMPLES.items()}
