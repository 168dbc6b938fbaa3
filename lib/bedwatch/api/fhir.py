"""Export of scores to FHIR."""

from collections.abc import Sequence
from pathlib import Path

from pydantic_core import to_json

from bedwatch.backends.selection import connect_store
from bedwatch.errors import BedwatchError
from bedwatch.notebook.query import run_query
from bedwatch.report.risk_assessments import AssessmentBuilder, ReferenceFormat
from bedwatch.storage.paths import is_url, open_atomically
from bedwatch.storage.permissions import get_export_mode
from bedwatch.storage.runs import get_last_run, list_scored_models
from bedwatch.storage.tables import TableStore
from bedwatch.study.section import format_unknown_name

_ROWS_PER_WRITE = 10_000


def export_risk_assessments(
    store: TableStore,
    path: Path | str,
    *,
    models: Sequence[str] | None = None,
    latest: bool = False,
    patient_system: str | None = None,
    stay_system: str | None = None,
) -> int:
    """Write the scores of `models`, by default all, as FHIR R4 RiskAssessment NDJSON. Returns the number of resources.

    `path` is a local .ndjson file. It is replaced atomically, and is readable only by those who can read the tables.
    With `latest`, only the latest score of each open stay is written. The resources refer to patients and encounters
    by their ids if the stays are from a FHIR source, and otherwise by identifier; `patient_system` and `stay_system`
    are the URIs of those identifiers' systems. Raises BedwatchError if an argument is invalid or there are no scores.
    """
    file = Path(path).expanduser()
    if is_url(path) or file.suffix.lower() != ".ndjson":
        raise BedwatchError(f"cannot write to {path}; expected a local file with the suffix .ndjson")
    (store := connect_store(store)).require_tables()
    score_runs = {name: run for name in list_scored_models(store) if (run := get_last_run(store, "score", name))}
    if not (store.has_table("scores") and (ingest_run := get_last_run(store, "ingest"))):
        raise BedwatchError(f"{store.output_directory} has no scores; `bedwatch score` writes them")
    if unknown := [name for name in models or () if name not in score_runs]:
        raise BedwatchError(format_unknown_name("model", unknown[0], score_runs))
    patient_format = ReferenceFormat.from_ingest(ingest_run, "Patient", patient_system)
    stay_format = ReferenceFormat.from_ingest(ingest_run, "Encounter", stay_system)
    builders = {name: AssessmentBuilder(score_runs[name], patient_format, stay_format) for name in models or score_runs}

    query = f"FROM {'latest_risk' if latest else 'scores'} WHERE list_contains(?, model) AND isfinite(risk)"
    mode, resource_count = get_export_mode(store.output_directory, file), 0
    with (
        run_query(store, f"{query} ORDER BY model, hospital_id, stay_id, hours", [list(builders)]) as batches,
        open_atomically(file, mode) as stream,
    ):
        for batch in batches:
            for offset in range(0, len(batch), _ROWS_PER_WRITE):
                scores = batch.slice(offset, _ROWS_PER_WRITE).to_pylist()
                stream.write(b"".join(to_json(builders[row["model"]].build_resource(row)) + b"\n" for row in scores))
            resource_count += len(batch)
    return resource_count
