"""The effect of omitting race, by subgroup, on simulated infants. Run: python tests/benchmarks/race.py DIR [STAYS]

The simulator draws race independently of the outcome. So that it has an effect to omit, each infant is reassigned to
one of two groups, with odds of group Black that are ODDS_RATIO times as high among deaths. This is invented: it shows
how the models respond to such an association, and says nothing about real infants.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import bedwatch
from bedwatch.simulation.nicu import simulate_nicu

ODDS_RATIO, SURVIVOR_ODDS = 2.5, 2 / 3
MODELS = ("static_logistic", "preterm_forest")
SETTINGS = [
    "protocols=[prospective]",
    "split.test_share=0.5",
    "models.preterm_forest={depths: [4], trees: [50], folds: 3}",
]
METRICS = ("auroc", "observed_over_expected", "alert_sensitivity", "alert_false_positive_rate")


def write_cohort(directory, stay_count):
    simulate_nicu(directory, stay_count, hours=12)
    infants = pl.read_parquet(directory / "infants.parquet")
    odds = SURVIVOR_ODDS * np.where(infants["disposition"] == "Died", ODDS_RATIO, 1)
    race = np.where(np.random.default_rng(0).random(stay_count) < odds / (1 + odds), "Black", "White")
    infants.with_columns(race=pl.Series(race)).write_parquet(directory / "infants.parquet")


def print_subgroups(store, title):
    metrics = pl.DataFrame(store.read_table("metrics"))
    for model in MODELS:
        for stratum, prefix in ((None, ""), ("race Black", "subgroup_"), ("race White", "subgroup_")):
            rows = metrics.filter(pl.col("stratum").eq_missing(stratum), model=model)
            rows = [rows.filter(metric=prefix + name).row(0, named=True) for name in METRICS]
            cells = (f"{row['value']:.2f} ({row['low']:.2f} to {row['high']:.2f})" for row in rows)
            print(model, title, stratum or "all", rows[0]["cases"], *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    data, store = Path(sys.argv[1], "extracts"), bedwatch.TableStore(Path(sys.argv[1], "out"))
    if not data.exists():
        write_cohort(data, int(sys.argv[2]) if sys.argv[2:] else 600)
    unused = [f"models.{name}=null" for name in bedwatch.load_study("nicu").models if name not in MODELS]
    print("Model", "Inputs", "Infants", "Deaths", *METRICS, sep=" | ")
    for title, race in (("with race", ", race"), ("without race", "")):
        statics = [f"models.{name}.statics=[gestation_weeks, birth_weight_g, sex{race}]" for name in MODELS]
        study = bedwatch.load_study("nicu", [*SETTINGS, *unused, *statics])
        bedwatch.ingest_sources(study, store, data=data)
        for run_stage in (
            bedwatch.build_features,
            bedwatch.train_models,
            bedwatch.score_patients,
            bedwatch.evaluate_models,
        ):
            run_stage(study, store)
        print_subgroups(store, title)
