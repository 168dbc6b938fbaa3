"""Applies the study's outcome rules to events, moves and drug orders. Times are seconds since the stay's start."""

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.labels import split_second_keys
from bedwatch.schemas import EPISODES, HOURS_PER_YEAR, OUTCOMES, conform_table
from bedwatch.study.settings import OutcomeRule
from bedwatch.study.tables import ICU_TRANSFER

_EPISODES = pl.Schema(
    {"stay": pl.Int32, "outcome": pl.String, "first": pl.Float64, "last": pl.Float64, "is_onset": pl.Boolean}
)


def find_unplanned_transfers(locations: pl.DataFrame) -> pl.DataFrame:
    """Return unplanned moves from ward to intensive care. `locations` has one row per move, in order."""
    from_ward = pl.col("name").shift().over("stay") == "ward"
    moves = locations.filter(from_ward, pl.col("name").is_in(["icu", "nicu"]), ~pl.col("planned"))
    return moves.select("stay", "observed", name=pl.lit(ICU_TRANSFER))


def get_order_end() -> pl.Expr:
    """Return a drug span's stop or, without one, infinity if it is ongoing and otherwise the end of a single dose."""
    default_stop = pl.when("ongoing").then(float("inf")).otherwise(pl.col("start") + 3600)
    return pl.col("stop").cast(pl.Float64).fill_null(default_stop)


def find_episodes(
    rules: dict[str, OutcomeRule], stays: pl.DataFrame, events: pl.DataFrame, drugs: pl.DataFrame
) -> pl.DataFrame:
    """Return the episodes of the outcomes without a `definition`. `last` is infinite while an order runs."""
    frames = [pl.DataFrame(schema=_EPISODES)]
    for name, rule in ((name, rule) for name, rule in rules.items() if not rule.definition):
        signs = [
            events.filter(pl.col("name").is_in(rule.events)).select("stay", first="observed", last="observed"),
            drugs.filter(pl.col("drug_class").is_in(rule.drug_classes)).select(
                "stay", first="start", last=get_order_end() + rule.hours_after_treatment * 3600
            ),
        ]
        frames.append(merge_signs(name, rule, pl.concat(signs, how="vertical_relaxed"), stays))
    return pl.concat(frames)


def to_signs(starts: np.ndarray, ends: np.ndarray) -> pl.DataFrame:
    """Convert intervals of keys from `make_second_keys`, which exclude their ends, to signs for `merge_signs`."""
    stay, first = split_second_keys(starts)
    return pl.DataFrame({"stay": stay.astype(np.int32), "first": first, "last": first + (ends - starts - 1).clip(0)})


def merge_signs(name: str, rule: OutcomeRule, signs: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Merge `signs` that overlap into episodes. `is_onset` is false before the stay or `rule.from_age_hours`."""
    first, last = pl.col("first"), pl.col("last")
    signs = signs.with_columns(pl.col("first", "last") + rule.onset_hours_after_sign * 3600)
    signs = signs.with_columns(last=pl.max_horizontal(last, first + rule.hours_after_sign * 3600))
    is_new = (first > last.cum_max().shift().over("stay")).fill_null(True)
    merged = signs.sort("stay", first).group_by("stay", episode=is_new.cum_sum()).agg(first.min(), last.max())
    age = pl.col("age_years").fill_null(0) * HOURS_PER_YEAR + first / 3600
    merged = merged.join(stays.select("stay", "age_years"), on="stay").with_columns(
        outcome=pl.lit(name), is_onset=(first >= 0) & (age.round(6) >= rule.from_age_hours)
    )
    return merged.select(list(_EPISODES)).cast(_EPISODES)


def exclude_stays(name: str, is_excluded: np.ndarray) -> pl.DataFrame:
    """Return an endless episode without an onset for each stay in the mask `is_excluded`, so that it has no label."""
    stays = pl.DataFrame({"stay": np.flatnonzero(is_excluded)})
    return stays.with_columns(outcome=pl.lit(name), first=0, last=float("inf"), is_onset=False).cast(_EPISODES)


def build_episode_tables(stays: pl.DataFrame, episode_rows: pl.DataFrame) -> dict[str, pa.Table]:
    """Return the rows of `outcomes` and of `episodes`."""
    rows = episode_rows.sort("stay", "first", "outcome").join(stays, on="stay", maintain_order="left")
    rows = rows.with_columns(
        start_hours=pl.col("first") / 3600, end_hours=pl.when(pl.col("last").is_finite()).then(pl.col("last") / 3600)
    )
    onsets = rows.filter("is_onset").with_columns(
        hours="start_hours", occurred_at=pl.col("started_at") + pl.duration(seconds=pl.col("first").cast(pl.Int64))
    )
    return {
        "outcomes": conform_table(onsets.to_arrow(), OUTCOMES),
        "episodes": conform_table(rows.to_arrow(), EPISODES),
    }
