"""The effect of recalibrating on a few hundred stays, evaluated on the rest of a hospital, over many samples.

Give it the output directory of `bedwatch run physionet2019 --set 'split.test_hospitals=[B]'`. Besides the utility's
threshold, it tries one for a budget of alarms, first set on the training hospital's scores.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

from bedwatch.evaluation.calibration import compute_observed_over_expected, fit_calibration_line
from bedwatch.evaluation.decisions import measure_utility
from bedwatch.labels import Labels
from bedwatch.models.alerts import alert_threshold
from bedwatch.models.logistic import calibrated, to_log_odds
from bedwatch.models.recalibration import recalibrate_fit
from bedwatch.registry.model_files import load_model
from bedwatch.statistics.alarms import compute_covered_hours, mark_alarms
from bedwatch.statistics.metrics import Sample
from bedwatch.statistics.partitions import SinglePartition
from bedwatch.storage.tables import TableStore
from bedwatch.study.loading import load_study
from bedwatch.study.settings import Alerts

DRAWS, BUDGET = 40, Alerts(per_100_patient_days=50)


def compute_metrics(scores, rule, utility_threshold, budget_threshold):
    stay, hours, risk, label = (scores[name].to_numpy() for name in ("stay", "hours", "risk", "label"))
    sample, scores = (
        Sample.from_scores(risk, label, stay),
        scores.with_columns(patient="stay", alert=risk >= utility_threshold),
    )
    results = [
        *measure_utility(SinglePartition(scores), rule),
        compute_observed_over_expected(sample),
        list(fit_calibration_line(sample))[1],
    ]
    rate = (
        2400
        * mark_alarms(stay, hours, risk >= budget_threshold, BUDGET.silence_hours).sum()
        / compute_covered_hours(stay, hours).sum()
    )
    return {result.metric: float(result.value) for result in results} | {"alarms": float(rate)}


def main(out):
    store, study, stored = TableStore(out), load_study("physionet2019"), load_model(out, "ensemble")
    labels, rule = Labels.read(store, study, stored.target), study.alerts
    all_scores = labels.add_labels(labels.join_stays(pl.DataFrame(store.read_table("scores")).filter(model="ensemble")))
    training_scores, scores = (all_scores.filter(split=split).sort("stay", "hours") for split in ("train", "test"))
    budget_threshold = alert_threshold(BUDGET, labels, training_scores, training_scores["risk"].to_numpy())
    baseline = compute_metrics(scores, rule, stored.fit.alert_threshold, budget_threshold)
    print("as fitted:", {name: round(value, 3) for name, value in baseline.items()})
    for size in (300, 1000):
        results = []
        for seed in range(DRAWS):
            is_local = pl.col("stay").is_in(scores["stay"].unique().sort().sample(size, seed=seed).implode())
            local, others = scores.filter(is_local), scores.filter(~is_local)
            fits = [recalibrate_fit(stored.fit, local, labels, alerts, rule) for alerts in (rule, BUDGET)]
            risk = calibrated(np.array(fits[0].recalibration), to_log_odds(others["risk"].to_numpy()))
            results.append(
                compute_metrics(others.with_columns(risk=risk), rule, *(fit.alert_threshold for fit in fits))
            )
        quantiles = {
            column.name: np.quantile(column, [0.5, 0.1, 0.9]).round(3).tolist() for column in pl.DataFrame(results)
        }
        print(f"{size} stays (median, 10th and 90th centile):", quantiles)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    main(parser.parse_args().out)
