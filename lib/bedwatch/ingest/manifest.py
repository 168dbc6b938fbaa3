"""The file manifest (the ledger's `deliveries`): the files that the last ingest read, and handling of missing ones."""

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.errors import BedwatchError
from bedwatch.fingerprints import compute_fingerprint
from bedwatch.ingest.account import compute_file_id
from bedwatch.ingest.extracts import SOURCE_FILES, Extracts
from bedwatch.ingest.forgotten import ForgottenPatients
from bedwatch.schemas import TEXT, pad_table
from bedwatch.storage.tables import TableStore
from bedwatch.study.external_scores import SOURCE_PREFIX
from bedwatch.study.settings import Study

MANIFEST = pa.schema(
    [
        ("file_id", pa.int64()),
        ("fingerprint", TEXT),
        ("source", TEXT),
        ("source_table", TEXT),
        ("file", TEXT),
        ("mapping", TEXT),
    ]
)
"""`mapping` is a hash of the settings that determine the file's staged rows. A dictionary has no `fingerprint`.

`file` is null where the name contains a forgotten stay's id.
"""
_MAX_NAMED_FILES = 3


def read_manifest(store: TableStore) -> pl.DataFrame:
    rows = store.read_table("deliveries") if store.has_table("deliveries") else MANIFEST.empty_table()
    return pl.DataFrame(pad_table(rows, MANIFEST))


def build_manifest(extracts: Extracts, study: Study, forgotten: ForgottenPatients) -> pl.DataFrame:
    """List the files that are in the data directory now."""
    dictionaries = [
        (source, table, name, compute_file_id(table, name), None) for source, table, name in extracts.dictionary_files
    ]
    files = pl.concat([extracts.source_files, pl.DataFrame(dictionaries, SOURCE_FILES, orient="row")])
    events = sorted(event for rule in study.outcomes.values() for event in rule.events)
    mappings = {
        name: compute_fingerprint(source, study.variables, study.drug_classes, study.drug_routes, events)
        for name, source in study.ingested_sources.items()
    }
    names = [None if forgotten.has_stay_in_path(name) else name for name in files["file"]]
    return files.with_columns(
        file=pl.Series(names, dtype=pl.String),
        mapping=pl.col("source").replace_strict(mappings, return_dtype=pl.String),
    ).select(MANIFEST.names)


def select_retained_files(
    previous: pl.DataFrame, current: pl.DataFrame, extracts: Extracts, study: Study, store: TableStore
) -> pl.DataFrame:
    """Return the rows of the `previous` manifest whose files are missing, and whose staged rows stay in the ledger.

    Raises BedwatchError if files are missing and `missing_files` is `stop`, or is `keep` and their rows cannot be kept.
    """
    if (
        study.missing_files == "delete"
        or (missing := _find_missing(previous, current, extracts, study, store)).is_empty()
    ):
        return previous.clear()
    if study.missing_files == "stop":
        raise BedwatchError(
            f"missing since the last ingest: {describe_files(missing)}; restore the files, or set `missing_files` to "
            "keep or delete their rows"
        )
    unreadable = missing.filter(
        pl.col("fingerprint").is_null() | ~pl.col("mapping").is_in(current["mapping"].implode()).fill_null(False)
    )
    if len(unreadable):
        raise BedwatchError(
            f"missing_files is keep, but a dictionary or a changed mapping needs {describe_files(unreadable)} "
            "again; restore the files, or set `missing_files` to delete"
        )
    return missing


def describe_files(files: pl.DataFrame) -> str:
    names = files["file"].drop_nulls().unique().sort().to_list()
    other_count = max(len(names) - _MAX_NAMED_FILES, 0) + files["file"].null_count()
    others = f"{other_count:,} {'more' if names else 'unnamed'} file{'s' * (other_count > 1)}"
    return ", ".join([*names[:_MAX_NAMED_FILES], *[others] * bool(other_count)])


def _find_missing(
    previous: pl.DataFrame, current: pl.DataFrame, extracts: Extracts, study: Study, store: TableStore
) -> pl.DataFrame:
    """Return the missing files of `previous`, except unmapped files, database copies and files without rows."""
    is_database = pl.col("source").is_in(list(study.database_sources)).fill_null(False)
    absent = previous.join(current, on="file_id", how="anti").filter(~is_database)
    # An external score's files can lie outside the data directory, and leave the study with its `path`.
    is_former_score = pl.col("source").str.starts_with(SOURCE_PREFIX) & ~pl.col("source").is_in(
        list(study.ingested_sources)
    )
    absent = absent.filter(~is_former_score.fill_null(False))
    absent = absent.filter(~pl.col("file").is_in(list(extracts.file_names)).fill_null(False))
    if absent["file"].has_nulls():
        existing_ids = [compute_file_id(table, name) for table, _ in extracts.files for name in extracts.file_names]
        absent = absent.filter(~pl.col("file_id").is_in(existing_ids))
    if absent.is_empty() or not store.has_table("entries"):
        return absent.clear()
    has_id = ds.field("stay_id").is_valid() | ds.field("patient_id").is_valid()
    entries = store.open_dataset("entries", ["file", "stay_id", "patient_id"])
    batches = entries.to_batches(["file"], filter=ds.field("file").isin(absent["file_id"].to_arrow()) & has_id)
    ids_with_rows = list({value for batch in batches for value in batch["file"].unique().to_pylist()})
    return absent.filter(pl.col("file_id").is_in(ids_with_rows) | pl.col("fingerprint").is_null())
