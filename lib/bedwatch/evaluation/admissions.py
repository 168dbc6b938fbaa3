"""One risk of death for each admission, at one hour, from a fit that did not train on its patient."""

import polars as pl
import pyarrow.dataset as ds

from bedwatch.errors import BedwatchError
from bedwatch.features.cohort import is_scored
from bedwatch.labels import Labels
from bedwatch.registry.model_files import StoredModel
from bedwatch.registry.unseen_patients import match_unseen_scores
from bedwatch.schemas import LEFT_OUT_SCORES, STAY_KEY
from bedwatch.storage.scans import iter_joined_batches
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Study

RISK_SOURCES = {
    LEFT_OUT_SCORES: "from a refit without their hospital",
    "held_out_scores": "from a fit that held their patient out",
    "scores": "from the model in service, for a test patient or a later one",
}
"""The tables of risks, in order of preference."""
IN_SAMPLE = "in_sample"
EXCLUSIONS = {
    "outside_cohort": "are outside the study's cohort",
    "unknown_outcome": "are still open, or have no known outcome",
    "ended_early": "ended by hour {hour:g}",
    "no_score": "have no evaluated score at hour {hour:g}, such as those that were not yet in intensive care",
    IN_SAMPLE: "have only a risk from a fit that may have trained on their patient",
}
"""Why admissions are not used. Each counts for its first reason."""


def read_admissions(store: TableStore, study: Study, stored: StoredModel, hour: float) -> pl.DataFrame:
    """Return `stays`, with `number`, the `risk` at `hour`, its `source`, and the `exclusion` of those not to use."""
    stays = pl.DataFrame(store.read_table("stays")).sort(STAY_KEY).with_row_index("number")
    labels = Labels.read(store, study, stored.target)
    labeled = labels.add_labels(labels.stays.select(*STAY_KEY, "stay", hours=pl.lit(hour, pl.Float64)))
    stays = stays.join(labeled.select(*STAY_KEY, "stay", "label"), on=STAY_KEY, how="left")

    tables = filter(store.has_table, RISK_SOURCES)
    risks = pl.concat(_read_risks(store, table, study, stored.name, hour, stays) for table in tables)
    is_unseen = (pl.col("split") == "test") | ((pl.col("source") == "scores") & match_unseen_scores(store, stored))
    unseen = risks.filter(is_unseen).unique("number", keep="first").select("number", "risk", "source")
    is_excluded = {
        "outside_cohort": ~is_scored(study.cohort, pl.col, ()).fill_null(False),
        "unknown_outcome": pl.col("stay").is_null(),
        "ended_early": pl.col("label").is_null() | (pl.col("length_hours") <= hour),
        "no_score": ~pl.col("number").is_in(risks["number"].implode()),
        IN_SAMPLE: pl.col("risk").is_null(),
    }
    exclusion = pl.coalesce(pl.when(is_excluded[reason]).then(pl.lit(reason)) for reason in EXCLUSIONS)
    return stays.join(unseen, on="number", how="left").with_columns(exclusion=exclusion).sort("number")


def add_units(store: TableStore, admissions: pl.DataFrame, hour: float) -> pl.DataFrame:
    """Add each admission's `unit` at `hour`, or else its `unit_type`. Raises BedwatchError if none has either."""
    if not store.has_table("locations"):
        raise BedwatchError(f"{store.output_directory} has no table `locations`; `bedwatch run` adds it")
    rows = store.read_table("locations", [*STAY_KEY, "unit", "start_hours"], ds.field("start_hours") <= hour)
    units = pl.DataFrame(rows).sort("start_hours").unique(STAY_KEY, keep="last").drop("start_hours")
    admissions = admissions.join(units, on=STAY_KEY, how="left").with_columns(unit=pl.coalesce("unit", "unit_type"))
    if admissions["unit"].is_null().all():
        raise BedwatchError(f"no admission has a unit at hour {hour:g}; map `unit` in a table of stays or locations")
    return admissions.with_columns(pl.col("unit").fill_null("unknown"))


def _read_risks(
    store: TableStore, table: str, study: Study, model: str, hour: float, stays: pl.DataFrame
) -> pl.DataFrame:
    """Return each stay's last evaluated score in the period that ends at `hour`."""
    columns, hours = ["hours", "risk", "split"], ds.field("hours")
    where = (ds.field("model") == model) & ds.field("in_cohort") & (hours <= hour)
    where &= hours > hour - study.period_hours if hour > study.period_hours else hours >= 0
    dataset = store.open_dataset(table, ["model", "in_cohort", *STAY_KEY, *columns])
    rows = pl.concat(iter_joined_batches(dataset, columns, where, stays.select(*STAY_KEY, "number", "patient_id")))
    return rows.sort("hours").unique("number", keep="last").with_columns(source=pl.lit(table))
