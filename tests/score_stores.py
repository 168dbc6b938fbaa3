"""Stores whose stays and scores are written directly, so that a test knows each true risk without fitting a model."""

from datetime import UTC, datetime, timedelta

import polars as pl

import bedwatch
from bedwatch import schemas
from bedwatch.features.severity_table import SEVERITY_SCHEMA
from bedwatch.models.interface import Fit, Parts, Population
from bedwatch.registry.model_files import Provenance, save_model
from bedwatch.storage.locks import acquire_write_lock
from bedwatch.storage.runs import Run
from bedwatch.storage.transactions import Transaction

MODEL, EPOCH = "sofa", datetime(2020, 1, 1, tzinfo=UTC)
SETTINGS = ["cohort=null", "models=[sofa]"]
_SCHEMAS = {
    "stays": schemas.STAYS,
    "outcomes": schemas.OUTCOMES,
    "locations": schemas.LOCATIONS,
    "scores": schemas.SCORES,
    "held_out_scores": schemas.SCORES,
    "left_out_scores": schemas.SCORES,
    "issued_scores": schemas.ISSUED_SCORES,
    "severity_scores": SEVERITY_SCHEMA,
}


def to_time(day):
    return EPOCH + timedelta(days=day)


def to_times(days):
    """Convert an expression of days since EPOCH to timestamps, in whole seconds."""
    return pl.lit(EPOCH) + pl.duration(seconds=(days * 86_400).round().cast(pl.Int64))


def build_stays(start_day, length_days, died, hospital_id="a"):
    """Return rows of `stays`, each of another patient. A null length is an open stay."""
    stays = pl.DataFrame({"start_day": start_day, "length_days": length_days, "died": died, "hospital_id": hospital_id})
    return stays.with_columns(
        stay_id=pl.format("stay{}", pl.int_range(pl.len())),
        patient_id=pl.format("patient{}", pl.int_range(pl.len())),
        started_at=to_times(pl.col("start_day")),
        ended_at=to_times(pl.col("start_day") + pl.col("length_days")),
        length_hours=pl.col("length_days") * 24,
        transferred=False,
    )


class ScoreStore:
    """A store with `stays`, their deaths, and a model that was fitted as of `fit_day` or, if that is None, now."""

    def __init__(self, directory, stays, *overrides, fit_day=-1000, **store_options):
        self.study = bedwatch.load_study("picu", [*SETTINGS, *overrides])
        self.store = bedwatch.TableStore(directory, **store_options)
        deaths = stays.filter("died").with_columns(
            outcome=pl.lit("death"), hours="length_hours", occurred_at="ended_at"
        )
        self.write_tables(Run("ingest"), stays=stays, outcomes=deaths, severity_scores=stays[:0])
        self.settings = self.study.model_copy(update={"as_of": fit_day and to_time(fit_day)}).model_dump(mode="json")
        self.version = self.add_version()

    def add_version(self, **counts):
        fit = Fit(Parts(), 0.5, counts, population=Population())
        version = save_model(self.store.output_directory, MODEL, fit, Provenance("", self.settings, {}, {})).version
        self.write_tables(Run("train", MODEL, counts={"version": version}, study=self.settings))
        return version

    def write_tables(self, run, **tables):
        with acquire_write_lock(self.store) as snapshot:
            transaction = Transaction(snapshot, run)
            for name, rows in tables.items():
                transaction.write_rows(name, schemas.pad_table(rows.to_arrow(), _SCHEMAS[name]))
            transaction.record_run()

    def write_scores(self, version=None, **tables):
        """Append to each of `tables` rows that have a stay's columns, `hours` and `risk`. `issue_day` is optional."""
        version = version or self.version

        def add_defaults(rows):
            day = pl.col("start_day") + pl.col("hours") / 24
            issue_time = to_times(pl.col("issue_day") if "issue_day" in rows else day)
            defaults = {
                "model": pl.lit(MODEL),
                "model_version": pl.lit(version),
                "scored_for": to_times(day),
                "alert": pl.col("risk") >= 0.5,
                "split": pl.lit("train"),
                "in_cohort": True,
                "issued_at": issue_time,
            }
            return rows.with_columns(**{name: value for name, value in defaults.items() if name not in rows})

        run = Run("score", MODEL, counts={"version": version})
        self.write_tables(run, **{name: add_defaults(rows) for name, rows in tables.items()})
        return self
