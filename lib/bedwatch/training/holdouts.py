"""Validates the study's split against the ingested stays, and groups hospitals for leave-one-out refits."""

import pyarrow as pa
import pyarrow.compute as pc

from bedwatch.errors import BedwatchError
from bedwatch.study.section import format_unknown_name
from bedwatch.study.settings import Split
from bedwatch.study.splits import is_by_patient, match_held_out, select_training_stays

COLUMNS = ["hospital_id", "patient_id", "started_at", "ended_at"]


def validate_split(stays: pa.Table, split: Split) -> list[str]:
    """Raise BedwatchError if `stays` cannot be split by `split`. Returns a note on any overlap of patients."""
    if is_by_patient(split):
        return []
    hospitals = pc.unique(stays["hospital_id"]).to_pylist()
    for hospital in set(split.test_hospitals) - set(hospitals):
        raise BedwatchError(f"in split.test_hospitals: {format_unknown_name('hospital', hospital, hospitals)}")
    if split.test_from and stays["started_at"].null_count:
        raise BedwatchError(f"split.test_from needs dates, and {stays['started_at'].null_count:,} stays have none")
    held_out, others = stays.filter(match_held_out(split)), stays.filter(~match_held_out(split))
    if not (held_out and select_training_stays(stays, split)):
        raise BedwatchError(f"the split leaves no {'training' if held_out else 'test'} stays")
    overlap = len(held_out.filter(pc.is_in(held_out["patient_id"], pc.unique(others["patient_id"]))))
    note = f"{overlap:,} of {len(held_out):,} held-out stays are not judged: their patient's id has other stays too."
    return [note] * bool(overlap)


def group_hospitals(stays: pa.Table, split: Split) -> list[list[str]]:
    """Return the groups of hospitals to leave out in turn, with about equal numbers of training stays."""
    if not split.leave_one_hospital_out:
        return []
    counts = pc.value_counts(select_training_stays(stays, split)["hospital_id"]).to_pylist()
    sizes = {entry["values"]: entry["counts"] for entry in counts}
    if len(sizes) < 2:
        raise BedwatchError("split.leave_one_hospital_out needs training patients from two hospitals or more")
    groups: list[list[str]] = [[] for _ in range(min(len(sizes), split.most_refits))]
    for hospital in sorted(sizes, key=lambda name: (-sizes[name], name)):
        min(groups, key=lambda group: sum(sizes[name] for name in group)).append(hospital)
    return groups
