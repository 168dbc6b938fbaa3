"""What an ingest assumed or could not read, for the summary, the report and `check`."""

from typing import Any

from bedwatch.clinical.rules import load_score_rules
from bedwatch.study.mapping import MappedSource, MedsSource, PhysioNet2012Source
from bedwatch.study.settings import Study
from bedwatch.study.tables import MeasurementTable


def describe_result_times(study: Study, counts: dict[str, Any]) -> list[str]:
    """Return a sentence for each table of laboratory results that has no reporting times. `counts` is ingest's."""
    notes = []
    for source_name, source in study.sources.items():
        tables = source.tables.items() if isinstance(source, MappedSource) else ()
        if isinstance(source, PhysioNet2012Source):
            notes.append(_describe_source_times(source_name))
        for name, table in tables:
            if not isinstance(table, MeasurementTable) or table.requires_available:
                continue
            if (MedsSource.EVENT_TABLE if isinstance(source, MedsSource) else name) not in counts["delayed_tables"]:
                continue
            blood_gas_minutes, laboratory_minutes = table.get_delay_minutes()
            notes.append(
                f"The table {name} does not {'always ' * table.available_is_optional}say when laboratory results were "
                "reported, so a delay is assumed: "
                f"{blood_gas_minutes:g} minutes for blood gases and {laboratory_minutes:g} for the rest. A slower "
                "result is seen early."
                if blood_gas_minutes or laboratory_minutes
                else _describe_source_times(source_name)
            )
    return list(dict.fromkeys(notes))


def _describe_source_times(source_name: str) -> str:
    return (
        f"The times of the source {source_name} are taken as they are, with no delay: it does not say when laboratory "
        "results were reported."
    )


def list_ingest_notes(study: Study, counts: dict[str, Any], unclaimed_file_count: int) -> list[str]:
    """Return the sentences that follow the summary of an ingest with these `counts`."""
    notes = describe_result_times(study, counts)
    if row_count := counts["doubtful_outcome"]:
        notes.append(
            f"Stays whose disposition suggests a death that `died` does not match, or contradicts itself: "
            f"{row_count:,}. None counts as a survivor; `check` lists them."
        )
    if row_count := counts["unreadable_birth"]:
        notes.append(
            f"Stays whose birth date gives no age: {row_count:,}. `rejects` lists them; for dates that are numbers, "
            "set `numeric_dates`."
        )
    if row_count := counts["unusable_rate"]:
        notes.append(
            f"Orders that count without their rate, which is implausible or not a mass per time: {row_count:,}."
        )
    if unmeasured := study.list_unmeasured(counts["variables"]):
        notes.append(f"Variables of the study that the data lack: {', '.join(unmeasured)}.")
    for name, rule in study.outcomes.items():
        absent = [variable for variable in (rule.variable, rule.signal) if variable not in (None, *counts["variables"])]
        absent += load_score_rules().list_absent_inputs(rule.score_name, counts["variables"]) if rule.score_name else []
        if absent:
            notes.append(
                f"The data lack these inputs of the outcome {name}, so it can be missed: {', '.join(map(str, absent))}."
            )
    if unclaimed_file_count:
        notes.append(f"Files of no table, which were not read: {unclaimed_file_count:,}. `check` lists them.")
    return notes
