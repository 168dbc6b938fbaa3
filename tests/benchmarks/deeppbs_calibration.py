"""DeepPBSMonitor's calibration slope on its own test infants and on fresh ones, over several simulated cohorts.

Each cohort is simulated with its own seed and fitted with the `nicu` study's settings. The other cohorts' infants are
fresh for that fit. Intervals are clustered by infant. It uses a GPU if there is one, and reuses what DIRECTORY holds.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

import bedwatch
from bedwatch.evaluation.calibration import compute_observed_over_expected, fit_calibration_line
from bedwatch.labels import Labels
from bedwatch.registry.model_files import has_model, load_model
from bedwatch.schemas import STAY_KEY
from bedwatch.scoring.predictions import PREDICTIONS, predict_batches
from bedwatch.statistics.metrics import Sample
from bedwatch.study.splits import is_test

MODEL, BLOCKS_PER_BATCH = "deeppbs", 64


def load_study(options):
    return bedwatch.load_study("nicu", ["protocols=[prospective]", *options.set])


def get_output_directory(options, seed):
    return options.directory / f"out-{seed}"


def fit_cohort(options, seed):
    output_directory, data_directory = get_output_directory(options, seed), options.directory / f"extracts-{seed}"
    if not data_directory.exists():
        bedwatch.simulate_nicu(data_directory, options.infants, seed, hours=options.hours)
    if not has_model(output_directory, MODEL):
        for run_stage in (bedwatch.build_features, bedwatch.train_models):
            run_stage(load_study(options), bedwatch.TableStore(output_directory), data=data_directory, models=[MODEL])


def score_cohort(options, seed):
    """Return every fit's labelled scores of the cohort `seed`."""
    study, store = load_study(options), bedwatch.TableStore(get_output_directory(options, seed))
    features = store.read_table(study.get_feature_table(MODEL))
    features = features.sort_by([(name, "ascending") for name in (*STAY_KEY, "block")])
    stays, labels = store.read_table("stays"), Labels.read(store, study, study.get_target(MODEL))
    splits = pl.DataFrame(stays.select(STAY_KEY)).with_columns(is_test=is_test(stays["patient_id"], study.split))
    frames = []
    for fit_seed in range(options.cohorts):
        stored = load_model(get_output_directory(options, fit_seed), MODEL)
        batches = map(pa.table, features.to_batches(BLOCKS_PER_BATCH))
        predictions = predict_batches(stored, {}, lambda: "cuda:0" if torch.cuda.is_available() else None, batches)
        scores = pl.concat(pl.DataFrame(rows.select(PREDICTIONS.names)) for rows in predictions if len(rows))
        scores = labels.add_labels(labels.join_stays(scores.join(splits, on=STAY_KEY))).drop_nulls("label")
        frames.append(scores.select("stay", "hours", "risk", "label", "is_test", fit=fit_seed, cohort=seed))
    return pl.concat(frames)


def measure_scores(scores):
    """Return the calibration slope of `scores`, and a description with its interval and other metrics."""
    infant = scores.select(pl.struct("cohort", "stay").rank("dense") - 1).to_series().to_numpy()
    sample = Sample.from_scores(scores["risk"].to_numpy(), scores["label"].to_numpy(), infant)
    if (slope := list(fit_calibration_line(sample))[1]).value is None:
        return slope, "no slope"
    return slope, (
        f"{slope.value:.2f} ({slope.low:.2f} to {slope.high:.2f}), {sample.size.cases} deaths, "
        f"O/E {compute_observed_over_expected(sample).value or np.nan:.2f}, "
        f"AUROC {roc_auc_score(sample.outcome, sample.risk):.3f}"
    )


def print_summary(name, slopes):
    values = np.array([slope.value for slope in slopes if slope.value is not None])
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    covering_count = sum(slope.value is not None and slope.low <= 1 <= slope.high for slope in slopes)
    print(
        f"{name}: mean slope {values.mean():.2f} ({values.mean() - margin:.2f} to {values.mean() + margin:.2f}), "
        f"SD {values.std(ddof=1):.2f}; {covering_count} of {len(values)} intervals cover 1"
    )


def main(options):
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        list(pool.map(partial(fit_cohort, options), range(options.cohorts)))
        scores = pl.concat(pool.map(partial(score_cohort, options), range(options.cohorts)))
    scores.write_parquet(options.directory / "scores.parquet")
    is_fitted_cohort = pl.col("cohort") == pl.col("fit")
    for name, is_selected in {
        "own test infants": is_fitted_cohort & pl.col("is_test"),
        "fresh infants": ~is_fitted_cohort,
    }.items():
        results = [measure_scores(scores.filter(is_selected, fit=seed)) for seed in range(options.cohorts)]
        for seed, (_, description) in enumerate(results):
            print(f"seed {seed}, {name}: {description}")
        print_summary(name, [slope for slope, _ in results])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--cohorts", type=int, default=8)
    parser.add_argument("--infants", type=int, default=285)
    parser.add_argument("--hours", type=float, default=80)
    parser.add_argument("--jobs", type=int, default=1, help="the number of cohorts to process at once")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    main(parser.parse_args())
