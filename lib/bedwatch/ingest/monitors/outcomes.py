"""The outcomes that are thresholds of a monitor's signal: blocks give intervals, and a stay's intervals episodes."""

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.clinical.thresholds import find_signal_intervals, find_sustained_intervals
from bedwatch.ingest.episodes import build_episode_tables, merge_signs, to_signs
from bedwatch.labels import make_second_keys
from bedwatch.schemas import STAY_KEY, TEXT
from bedwatch.storage.blocks import BLOCK_SECONDS, OVERLAP_SECONDS, STORED_SECONDS, unpack_array
from bedwatch.study.settings import OutcomeRule

INTERVALS = pa.schema([("outcome", TEXT), ("stay", pa.int32()), ("start", pa.int64()), ("end", pa.int64())])
"""`start` and `end` are keys from `make_second_keys`."""


def find_block_intervals(signals: pa.Table, rules: dict[str, OutcomeRule], stays: pl.DataFrame) -> pa.Table:
    """Return the INTERVALS in which each rule's signal is abnormal. `stays` is the result of `index_stays`."""
    blocks = pl.DataFrame(signals.select([*STAY_KEY, "block"]))
    blocks = blocks.join(stays.select(*STAY_KEY, "stay"), on=STAY_KEY, how="left", maintain_order="left")
    first_keys = make_second_keys(blocks["stay"], blocks["block"].to_numpy() * BLOCK_SECONDS - OVERLAP_SECONDS + 1)
    tables = [INTERVALS.empty_table()]
    for name, rule in ((name, rule) for name, rule in rules.items() if rule.signal in signals.column_names):
        for stay, first_key, blob in zip(blocks["stay"], first_keys, signals[rule.signal], strict=True):
            if (values := unpack_array(blob)) is None:
                continue
            # Consecutive blocks overlap, and so do their intervals, which are merged later.
            intervals = find_signal_intervals(rule, values, OVERLAP_SECONDS)
            start, end = (first_key + indices.clip(0, STORED_SECONDS) for indices in intervals)
            columns = [pa.repeat(name, len(start)), np.full(len(start), stay, np.int32), start, end]
            tables.append(pa.table(columns, schema=INTERVALS))
    return pa.concat_tables(tables)


def build_signal_outcomes(
    intervals: pa.Table, rules: dict[str, OutcomeRule], stays: pl.DataFrame
) -> dict[str, pa.Table]:
    """Return the rows of `outcomes` and `episodes`. `intervals` has all the INTERVALS of its stays."""
    frames, stay_seconds = [], stays["length_hours"].to_numpy() * 3600
    for name, rule in rules.items():
        rows = pl.DataFrame(intervals).filter(outcome=name)
        sustained = find_sustained_intervals(rule, (rows["start"].to_numpy(), rows["end"].to_numpy()), stay_seconds)
        frames.append(merge_signs(name, rule, to_signs(*sustained), stays))
    return build_episode_tables(stays, pl.concat(frames))
