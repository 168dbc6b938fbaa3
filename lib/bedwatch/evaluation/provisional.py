"""How well a model scores an incomplete period: test periods, cut at random times and scored again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.evaluation.calibration import fit_calibration_line
from bedwatch.evaluation.folds import TEST_FOLD
from bedwatch.evaluation.protocols import build_sample
from bedwatch.evaluation.series_partition import SeriesPartition
from bedwatch.features.feature_sets import build_feature_set
from bedwatch.registry.model_files import StoredModel
from bedwatch.schemas import STAY_KEY
from bedwatch.scoring.rows import Scorer, apply_scorers
from bedwatch.statistics import intervals
from bedwatch.statistics.discrimination import measure_discrimination
from bedwatch.statistics.metrics import Metric, SampleSize
from bedwatch.statistics.partitions import Partitions, SortedRows
from bedwatch.study.settings import Study
from bedwatch.threads import map_in_threads

PROVISIONAL = "provisional"
CUT, COMPLETE = "cut at random", "at the period's end"
_MIN_CASE_ODDS = 0.25
_MAX_CUTS, _MAX_FEATURE_ROWS, _CUTS_PER_BATCH = 4000, 60_000, 250
"""Each cut recomputes the features of its stay so far."""


def evaluate_cut_periods(
    read_records: Callable[[pl.DataFrame], pa.Table],
    study: Study,
    models: Sequence[StoredModel],
    partitions: Partitions[SeriesPartition],
    size: SampleSize,
) -> Iterator[Metric]:
    """Yield the same metrics for a sample of the scores of `partitions`, cut and complete. Rare cases are oversampled.

    `models` has the fit that made the scores or, for a cross-validation, that of each fold. `read_records`
    takes stay keys.
    """
    case_factor = max(1, _MIN_CASE_ODDS * (size.scores - size.events) / max(size.events, 1))

    def sample_scores(partition: SeriesPartition) -> SortedRows:
        scores, rng = partition.scores, np.random.default_rng([study.seed, partition.index])
        draws = rng.random(len(scores)) / np.where(scores["label"].to_numpy(), case_factor, 1)
        scores = scores.with_columns(draw=draws).bottom_k(_MAX_CUTS, by="draw")
        return SortedRows.from_frame(
            scores.hstack(partition.stays.select(STAY_KEY)[scores["number"]]), ["draw"], _MAX_CUTS
        )

    complete = partitions.compute_summary(sample_scores).rows.filter(pl.col("period").cum_sum() <= _MAX_FEATURE_ROWS)
    if complete.is_empty():
        return
    # The inverse of each row's probability of being sampled, up to a constant. No probability exceeds 1.
    case_weight = max(1 / case_factor, complete["draw"][-1])
    complete = complete.with_columns(
        pl.col("patient").rank("dense") - 1,
        cut=pl.int_range(pl.len()),
        weight=pl.when("label").then(case_weight).otherwise(1.0),
    )
    rng = np.random.Generator(np.random.PCG64(study.seed).advance(size.scores))  # past the first partition's draws
    seconds_before = rng.integers(1, round(study.period_hours * 3600), len(complete))
    cuts = complete.with_columns(hours=((pl.col("hours") * 3600).round() - seconds_before) / 3600)
    risks = _score_cuts(read_records(cuts.select(STAY_KEY).unique()), study, models, cuts)
    scored_cuts = cuts.drop("risk", "stay", "died").join(risks, on="cut")

    def label_cuts(partition: SeriesPartition) -> SortedRows:
        return SortedRows.from_frame(partition.labels.add_labels(partition.labels.join_stays(scored_cuts)), ["cut"])

    cuts = partitions.compute_summary(label_cuts).rows.drop_nulls("label")
    for stratum, rows in ((CUT, cuts), (COMPLETE, complete.join(cuts, on="cut", how="semi"))):
        if len(rows):
            sample = build_sample(rows)
            # Sampling by the outcome changes neither the AUROC nor the slope.
            totals = (np.bincount(rows["patient"], rows["weight"] * rows[name]) for name in ("label", "risk"))
            ratio = sample.size.make_metric("observed_over_expected", *intervals.estimate_ratio(*totals))
            metrics = (next(measure_discrimination(sample, study.seed)), list(fit_calibration_line(sample))[-1], ratio)
            yield from (replace(metric, stratum=stratum) for metric in metrics)


def _score_cuts(records: pa.Table, study: Study, models: Sequence[StoredModel], cuts: pl.DataFrame) -> pl.DataFrame:
    """Return each `cut`'s `risk`, from a copy of its stay's row of `records` that ends at its `hours`."""
    feature_set, scorers = build_feature_set(models[0].table, study), list(map(Scorer, models))
    cuts = cuts.select(*STAY_KEY, "cut", "hours", fold=TEST_FOLD if TEST_FOLD in cuts else 0)
    matches = cuts.join(pl.DataFrame(records.select(STAY_KEY)).with_row_index(), on=STAY_KEY, maintain_order="left")

    def score_chunk(chunk: pl.DataFrame) -> list[pl.DataFrame]:
        copies, scorer = records.take(chunk["index"].to_arrow()), scorers[chunk["fold"][0]]
        for name, values in (("stay_id", chunk["cut"]), ("length_hours", chunk["hours"])):
            index, field = copies.schema.get_field_index(name), copies.schema.field(name)
            copies = copies.set_column(index, field, values.to_arrow().cast(field.type))
        features = pa.concat_tables(feature_set.map_batches([copies]))
        # The one incomplete period is the cut, and the output's `in_cohort` holds that flag.
        features = features.append_column("in_cohort", features["complete"])
        if not scorer.model.looks_back:
            features = features.filter(~features["complete"].to_numpy())
        scores = (pl.DataFrame(rows).filter(~pl.col("in_cohort")) for _, rows in apply_scorers([scorer], [features]))
        return [rows.select(cut=pl.col("stay_id").cast(pl.Int64), risk="risk") for rows in scores]

    chunks = [chunk for rows in matches.partition_by("fold") for chunk in rows.iter_slices(_CUTS_PER_BATCH)]
    parts = chain.from_iterable(map_in_threads(score_chunk, chunks))
    return pl.concat([pl.DataFrame(schema={"cut": pl.Int64, "risk": pl.Float64}), *parts])
