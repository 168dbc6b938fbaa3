"""Which rows of a score table are for patients whom the scoring model was not fitted on.

The column `split` alone cannot say: a hash split marks most patients `train`, even if they came after the fit.
"""

from datetime import UTC, datetime

import polars as pl
import pyarrow.dataset as ds

from bedwatch.errors import BedwatchError
from bedwatch.registry.model_files import StoredModel, list_versions, load_model
from bedwatch.registry.population import get_population, match_training_patients
from bedwatch.schemas import DEATH, ID_COLUMNS, STAY_KEY
from bedwatch.storage.runs import list_runs
from bedwatch.storage.tables import TableStore


def load_scoring_model(model_store: TableStore, name: str, version: str) -> StoredModel:
    """Load the `version` that rows of a score table name. Raises BedwatchError if `model_store` lacks it."""
    if version not in list_versions(model_store.output_directory, name):
        raise BedwatchError(
            f"the scores are from version {version} of {name}, which {model_store.output_directory} does not hold; "
            "pass the --models-from that scoring used"
        )
    return load_model(model_store.output_directory, name, version)


def match_unseen_scores(store: TableStore, stored: StoredModel) -> pl.Expr:
    """Return a filter on `split` and `patient_id`: test patients, and those with no outcome until after the fit."""
    is_test = pl.col("split") == "test"
    runs = [run for stage in ("train", "recalibrate") for run in list_runs(store, stage, stored.name)]
    if not (fits := [run for run in runs if run.counts["version"] == stored.version]):
        return is_test  # another store's model, for which `split` comes from fingerprints

    stays = pl.DataFrame(store.read_table("stays", [*ID_COLUMNS, "ended_at", "length_hours", "died"]))
    deaths = pl.DataFrame(store.read_table("outcomes", [*STAY_KEY, "occurred_at"], ds.field("outcome") == DEATH))
    outcome_time, is_later = pl.min_horizontal("ended_at", "occurred_at"), pl.lit(True)
    for run in fits:
        if as_of := run.study.get("as_of"):
            is_later &= outcome_time > datetime.fromisoformat(as_of)
        else:  # de-identified dates can lie in the future, and such a fit uses those stays
            is_later &= outcome_time.is_between(run.started_at, datetime.now(UTC), "right")
    is_open = pl.col("length_hours").is_null() & pl.col("died").is_null()
    earlier_stays = stays.join(deaths, on=STAY_KEY, how="left").filter(~(is_open | is_later).fill_null(False))
    patients = earlier_stays["patient_id"]
    # A version made from another site's keeps that one's signature. A later delivery can hold that site's patients.
    if all(run.signature != stored.provenance.signature for run in fits):
        matches = match_training_patients(store, get_population(stored, store), stored.provenance.signature)
        patients = pl.concat([patients, pl.Series(matches)])
    return is_test | ~pl.col("patient_id").is_in(patients.unique().implode())
