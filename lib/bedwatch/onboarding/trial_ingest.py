"""A dry run of ingest: it reads every row, packs a sample of the stays and writes nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import polars as pl
import pyarrow as pa

from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.extracts import Extracts, ReadingTask, pack_partition
from bedwatch.ingest.monitors.assembly import Reconciliation, index_stays, read_fragments
from bedwatch.ingest.stay_assignment import StayAssigner
from bedwatch.study.settings import Study
from bedwatch.threads import map_in_threads

MAX_SAMPLED_ROWS = 4_000_000
_RECORDINGS_PER_ARCHIVE = 3

_StagedRows = list[tuple[str, pl.DataFrame]]


@dataclass(frozen=True)
class TrialIngest:
    tables: dict[str, pa.Table]
    """Ingest's outputs for the sampled stays, with counts of rows scaled to the whole extract."""
    cohort_tables: dict[str, pa.Table]
    """Ingest's outputs for every stay, computed from the rows of stays and deaths only."""
    sampling_interval: int
    """One stay in this many is in the sample."""


def run_trial_ingest(extracts: Extracts, study: Study, report_progress: Callable[[float], None] | None) -> TrialIngest:
    """Raises BedwatchError for any file that would stop an ingest. Monitor recordings are only sampled."""
    skipped_readers = [archive for archive in extracts.archives if not archive.source.own_stays]
    tables = [table for table in extracts.list_splits() if table[0] not in skipped_readers]
    interval = max(
        1, math.ceil(sum(split.row_count for *_, splits in tables for _, split in splits) / MAX_SAMPLED_ROWS)
    )
    is_sampled = pl.col("stay_id").is_null() | (pl.col("stay_id").hash() % interval == 0)

    def read_task(task: ReadingTask, assigner: StayAssigner | None = None) -> tuple[_StagedRows, _StagedRows]:
        reader, table, splits = task
        sampled, stays = _StagedRows(), _StagedRows()
        for staged_rows in reader.read(table, splits):
            if assigner:
                assigner.assign_rows(staged_rows)
            for row_type in list(staged_rows.frames):
                sampled.append((row_type, (rows := staged_rows.get_rows(row_type)).filter(is_sampled)))
                stays += [(row_type, rows)] * (row_type in ("stays", "deaths"))
        return sampled, stays

    tasks = extracts.plan_tasks(tables, pa.cpu_count())
    patient_tasks = [task for task in tasks if task[1] in extracts.patient_tables]
    results = map_in_threads(read_task, [task for task in tasks if task not in patient_tasks], report_progress)
    if patient_tasks:
        stay_rows = (rows for _, stays in results for row_type, rows in stays if row_type == "stays")
        assigner = StayAssigner(stay_rows, study, extracts.source_files["source"])
        results += map_in_threads(partial(read_task, assigner=assigner), patient_tasks, report_progress)
    outputs = _pack_rows((sampled for sampled, _ in results), study, extracts)
    cohort_tables = outputs
    if interval > 1:
        cohort_tables = _pack_rows((stays for _, stays in results), study, extracts)
        for name, columns in {"tallies": ["rows"], "rejects": ["rows"], "levels": ["kept", "misread"]}.items():
            scale = pl.when(pl.col("stay_id").is_null()).then(1).otherwise(interval)
            outputs[name] = (
                pl.DataFrame(outputs[name]).with_columns(pl.col(columns) * scale).to_arrow().cast(outputs[name].schema)
            )
    tables_by_name = defaultdict(list)
    for reconciliation in _read_recordings(extracts, index_stays(cohort_tables["clocks"])):
        for name, rows in reconciliation.items():
            tables_by_name[name].append(rows)
    outputs = outputs | {name: pa.concat_tables([outputs[name], *rows]) for name, rows in tables_by_name.items()}
    return TrialIngest(outputs, cohort_tables, interval)


def _pack_rows(task_results: Iterable[_StagedRows], study: Study, extracts: Extracts) -> dict[str, pa.Table]:
    staged = StagedRows()
    for row_type, rows in chain.from_iterable(task_results):
        staged.frames[row_type].append(rows)
    return pack_partition(staged, study, extracts.source_files)


def _read_recordings(extracts: Extracts, stay_timing: pl.DataFrame) -> Iterator[Reconciliation]:
    for archive in extracts.archives if len(stay_timing) else ():
        for file in archive.recordings[:: max(1, len(archive.recordings) // _RECORDINGS_PER_ARCHIVE)]:
            for split in archive.list_sample_splits(file)[:1]:
                reconciliation: Reconciliation = {}
                next(read_fragments(archive, split, stay_timing, reconciliation), None)
                yield reconciliation
