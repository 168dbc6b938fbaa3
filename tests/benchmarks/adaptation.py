"""Adapting one hospital's `ensemble` to the other, against recalibrating it and against training afresh.

python tests/benchmarks/adaptation.py OUT [--sizes 300 3000] [--draws 5]

OUT is the output directory of `bedwatch featurize physionet2019`. Every draw is tested on the same 6,000 other stays.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from subsets import Subset, compute_metrics, print_means

from bedwatch.models.ensemble.model import Ensemble
from bedwatch.models.interface import WorkerGroup
from bedwatch.models.logistic import calibrated, to_log_odds
from bedwatch.models.recalibration import recalibrate_fit
from bedwatch.storage.tables import TableStore
from bedwatch.study.loading import load_study
from bedwatch.training.rows import TableRows

TEST_STAYS = 6000


def predict_risk(fit, features):
    risk = Ensemble.from_parts(fit.parts).scores(features).risk
    return calibrated(np.array(fit.recalibration), to_log_odds(risk)) if fit.recalibration else risk


def fit_alternatives(source_fit, local):
    study, features = local.rows.study, local.read_features()
    scores = local.label_scores(features, predict_risk(source_fit, features)).with_columns(patient_id="stay_id")
    return {
        "recalibrate": recalibrate_fit(source_fit, scores, local.rows.labels, study.alerts, study.alerts),
        "afresh": local.fit_model("ensemble"),
        "from-model": Ensemble.from_parts(source_fit.parts).adapt(
            study.models["ensemble"], study, local.rows, WorkerGroup()
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[300, 3000])
    parser.add_argument("--draws", type=int, default=5)
    arguments = parser.parse_args()

    study = load_study("physionet2019", ["split.test_share=0"])
    all_rows = TableRows.from_store(TableStore(arguments.out), "ensemble", study)
    stays = pl.DataFrame(all_rows.label_tables[0]).sort("patient_id").sample(fraction=1, shuffle=True, seed=0)
    for source_hospital, hospital in ("AB", "BA"):
        source_ids, ids = (stays.filter(hospital_id=name)["patient_id"] for name in (source_hospital, hospital))
        source_fit = Subset.create(all_rows, source_ids.to_list()).fit_model("ensemble")
        whole_hospital, test = (Subset.create(all_rows, part.to_list()) for part in (ids, ids[:TEST_STAYS]))

        def evaluate_fit(fit, subset, **keys):
            features = subset.read_features()
            scores = subset.label_scores(features, predict_risk(fit, features))
            return keys | compute_metrics(scores, study.alerts, fit.alert_threshold)

        results = [evaluate_fit(source_fit, whole_hospital, stays=0, method="unchanged, on all stays")]
        results.append(evaluate_fit(source_fit, test, stays=0, method="unchanged"))
        for size in arguments.sizes:
            for draw in range(arguments.draws):
                local = Subset.create(all_rows, ids[TEST_STAYS:].sample(size, seed=draw).to_list())
                fits = fit_alternatives(source_fit, local)
                results += [evaluate_fit(fit, test, stays=size, method=name) for name, fit in fits.items()]
        print(f"From {source_hospital} to {hospital}")
        print_means(results, "stays", "method")


if __name__ == "__main__":
    main()
