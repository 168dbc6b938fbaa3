"""The part of an ingest that finds the outcomes which are defined on monitor signals."""

from collections.abc import Iterator

import pyarrow as pa

from bedwatch.backends.interface import PARTITION_ID, Backend
from bedwatch.ingest.monitors.assembly import index_stays
from bedwatch.ingest.monitors.outcomes import INTERVALS, build_signal_outcomes, find_block_intervals
from bedwatch.schemas import EPISODES, OUTCOMES, conform_table
from bedwatch.study.settings import Study


def add_signal_outcomes[D](backend: Backend[D], rows: dict[str, D], stay_timing: pa.Table, study: Study) -> None:
    """Append the episodes in `rows["signals"]` to `rows["outcomes"]` and `rows["episodes"]`."""
    if not (rules := {name: rule for name, rule in study.outcomes.items() if rule.signal}):
        return
    stays, partition_count = index_stays(stay_timing), backend.core_count

    def partition_intervals(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for intervals in (find_block_intervals(signals, rules, stays) for signals in batches):
            partition_ids = pa.array(intervals["stay"].to_numpy() % partition_count, PARTITION_ID.type)
            yield intervals.append_column(PARTITION_ID, partition_ids)

    def build_outcomes(batches: Iterator[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
        intervals = pa.concat_tables([INTERVALS.empty_table(), *(conform_table(batch, INTERVALS) for batch in batches)])
        yield from build_signal_outcomes(intervals, rules, stays).items()

    data = backend.map_batches(rows["signals"], partition_intervals, INTERVALS.append(PARTITION_ID))
    schemas = {"outcomes": OUTCOMES, "episodes": EPISODES}
    for name, added in backend.map_outputs(
        backend.shuffle_rows(data, partition_count), build_outcomes, schemas
    ).items():
        rows[name] = backend.concat_datasets(rows[name], added)
