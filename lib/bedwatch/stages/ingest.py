"""The ingest stage: from extracts to the canonical tables."""

from collections.abc import Sequence

from bedwatch.backends.databases import DatabaseCopy, require_data_directory
from bedwatch.ingest.extracts import Extracts, hash_ingest_settings
from bedwatch.ingest.forgotten import ForgottenPatientError
from bedwatch.ingest.notes import describe_result_times, list_ingest_notes
from bedwatch.stages.canonical_tables import update_canonical_tables
from bedwatch.stages.context import StageContext, open_backend
from bedwatch.stages.erasure import erase_returned_stays
from bedwatch.stages.staging import stage_files
from bedwatch.storage.migrations import find_outdated_study, remove_obsolete_files
from bedwatch.storage.runs import get_last_run
from bedwatch.study.settings import Study


def run_ingest(context: StageContext, erasure_notes: Sequence[str] = ()) -> None:
    study, store, staleness = context.study, context.store, context.staleness
    last_run, settings, data = get_last_run(store, "ingest"), hash_ingest_settings(study), context.find_data_directory()
    require_data_directory(study, data)
    earlier_study = last_run and find_outdated_study(last_run.study, store.has_table)
    if last_run and data and not (context.afresh or context.data_directory or data.is_dir() or study.database_sources):
        # The extracts have been archived.
        sources = Study.model_validate(earlier_study).sources if earlier_study else study.sources
        if staleness.is_ingest_intact(last_run, hash_ingest_settings(study.model_copy(update={"sources": sources}))):
            return context.reuse_run(last_run)
    if last_run and (context.afresh or earlier_study or not staleness.is_ingest_intact(last_run, settings)):
        last_run = None
    # A database cannot say whether it has changed.
    context.data_directory, extracts = data, None if study.database_sources else Extracts(study, data)
    if last_run and extracts and last_run.signature == extracts.fingerprint:
        return context.reuse_run(last_run)
    is_full_refresh = not last_run or last_run.counts.get("ledger") != staleness.hash_ingest_state()
    untracked_changes = staleness.hash_untracked_ingest_changes()
    try:
        with context.begin_run("ingest") as transaction, context.open_backend() as backend:
            run, copies = transaction.run, store.get_scratch_directory() / transaction.run.run_id
            database_copy = DatabaseCopy(study, copies, spark=store.spark)
            extracts = extracts or Extracts(study, data, database_copy.files)
            delivery = stage_files(backend, extracts, database_copy, study, is_full_refresh)
            run.signature = extracts.fingerprint
            run.counts = update_canonical_tables(transaction, backend, extracts, study, delivery) | {
                "settings": settings,
                "untracked": untracked_changes,
                "written": staleness.hash_data_versions(*staleness.ingested_tables),
                "ledger": staleness.hash_ingest_state(),
            }
            run.counts["timing_notes"] = describe_result_times(study, run.counts)
            run.notes = [*list_ingest_notes(study, run.counts, len(extracts.unclaimed_files)), *erasure_notes]
        remove_obsolete_files(store.output_directory)
    except ForgottenPatientError as returned:
        with open_backend(store, study.spark) as backend:
            notes = erase_returned_stays(backend, returned.stays)
        run_ingest(context, notes)
