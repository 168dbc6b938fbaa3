"""The learning curves of `ensemble`, `cim` and a simple baseline, over repeated draws of training patients.

python tests/benchmarks/learning_curve.py STUDY OUT [--sizes 300 1000 3000 all] [--draws 5] [--hours 48]

OUT is the output directory of `bedwatch featurize STUDY`. A draw tests on up to 4,000 other stays. `all` trains on four
fifths of the patients and tests on the rest, so five draws are a cross-validation.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC
from subsets import Subset, compute_metrics, print_means

from bedwatch.models.ensemble.cohort import Cohort
from bedwatch.models.interface import get_model_class
from bedwatch.storage.tables import TableStore
from bedwatch.study.loading import load_study
from bedwatch.training.rows import TableRows

MAX_TEST_STAYS, MAX_BASELINE_ROWS = 4000, 6000
BASELINE_ASPECTS = ("latest", "first", "mean", "min", "max", "sd", "count", "long_mean")


def predict_baseline(training, features, hour):
    """Return an equal blend of extra trees, ridge regression and an RBF SVM on rank-scaled summaries.

    It is fitted at `hour` if that is set, and otherwise on a sample of all time steps.
    """
    study, rng = training.rows.study, np.random.default_rng(0)
    cohort = Cohort.read(study.models["ensemble"], study, training.rows)
    time_steps = cohort.time_steps
    is_used = (time_steps["label"].is_not_null() & (time_steps["hours"] == hour if hour else True)).to_numpy()
    label = time_steps["label"].fill_null(False).to_numpy()
    if not hour:
        class_sizes = np.bincount(label[is_used])[label.astype(int)]
        is_used = is_used & (rng.random(len(label)) * class_sizes < MAX_BASELINE_ROWS * np.where(label, 0.25, 0.75))
    scaling, label = cohort.fit_scaling(BASELINE_ASPECTS, is_used, rng), label[is_used]
    design = np.concatenate([scaling(matrix) for _, matrix in cohort.iter_matrices(is_used)]).astype(np.float32)
    forest, ridge = ExtraTreesClassifier(200, min_samples_leaf=3, random_state=0), Ridge(2000)
    gamma, svm = 1 / float(design.var() * design.shape[1]), SVC(C=0.5, kernel="precomputed", class_weight="balanced")
    forest.fit(design, label), ridge.fit(design, label), svm.fit(rbf_kernel(design, gamma=gamma), label)

    timeline, parts = cohort.inputs.reader.build_timeline(features)[0], []
    for block in timeline.iter_blocks():
        rows = np.ascontiguousarray(scaling(cohort.inputs.build_matrix(timeline, block)), np.float32)
        margins = rbf_kernel(rows, design[svm.support_], gamma) @ svm.dual_coef_[0]
        parts.append(np.column_stack([forest.predict_proba(rows)[:, 1], ridge.predict(rows), margins]))
    predictions = np.concatenate(parts)
    return (predictions / predictions[features["hours"].to_numpy() == hour if hour else slice(None)].std(0)).sum(1)


def draw_patients(stays, size, draw):
    """Return the training and test patients' ids."""
    patients = stays.group_by("patient_id").len().sort("patient_id").sample(fraction=1, shuffle=True, seed=draw // 5)
    order = np.roll(np.arange(len(patients)), draw % 5 * len(patients) // 5)
    ids, stay_counts = patients["patient_id"][order], np.cumsum(patients["len"].to_numpy()[order])
    end = np.searchsorted(stay_counts, len(stays) * 0.8 if size == "all" else int(size), "right")
    test_stays = len(stays) if size == "all" else MAX_TEST_STAYS
    return ids[:end].to_list(), ids[end : np.searchsorted(stay_counts, stay_counts[end] + test_stays)].to_list()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("out", type=Path)
    parser.add_argument("--sizes", nargs="+", default=["300", "1000", "3000", "all"])
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--hours", type=float, nargs="+", help="evaluate at these; the baseline is fitted at the last")
    parser.add_argument("--models", nargs="+", default=["ensemble", "cim", "baseline"])
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()

    study, hours = load_study(arguments.study, ["split.test_share=0", *arguments.set]), arguments.hours or [None]
    all_rows = TableRows.from_store(TableStore(arguments.out), "ensemble", study)
    stays = pl.DataFrame(all_rows.label_tables[0])
    for size in (size for size in arguments.sizes if size == "all" or int(size) < 0.8 * len(stays)):
        results = []
        for draw in range(arguments.draws):
            training, test = (Subset.create(all_rows, ids) for ids in draw_patients(stays, size, draw))
            features = test.read_features()
            for name in arguments.models:
                start = time.perf_counter()
                if name == "baseline":
                    risk, threshold = predict_baseline(training, features, hours[-1]), None
                else:
                    fit = training.fit_model(name)
                    risk, threshold = (
                        get_model_class(name).from_parts(fit.parts).scores(features).risk,
                        fit.alert_threshold,
                    )
                seconds, scores = time.perf_counter() - start, test.label_scores(features, risk)
                for hour in hours[-1:] if name == "baseline" else hours:
                    metrics = compute_metrics(scores.filter(hours=hour) if hour else scores, study.alerts, threshold)
                    results.append({"stays": size, "hour": hour, "model": name, "seconds": seconds} | metrics)
        print_means(results, "stays", "hour", "model")


if __name__ == "__main__":
    main()
