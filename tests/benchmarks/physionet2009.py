"""Cross-validates the `physionet2009` preset by record, and evaluates it on independently computed labels.

PYTHONPATH=tests python tests/benchmarks/physionet2009.py RECORDS WORK_DIRECTORY [--model NAME] [--set KEY=VALUE]
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

import bedwatch
from bedwatch.stages import Pipeline
from hypotension import compute_labels

FOLD_COUNT = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--model", action="append", default=[])
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--seed", type=int, default=0, help="assigns the records to folds")
    arguments = parser.parse_args()

    files, data = sorted(arguments.records.glob("*.csv")), arguments.work_directory / f"data-{arguments.seed}"
    if not data.exists():
        for file, index in zip(files, np.random.default_rng(arguments.seed).permutation(len(files)), strict=True):
            (directory := data / f"fold{index % FOLD_COUNT}").mkdir(parents=True, exist_ok=True)
            shutil.copy(file, directory)
    settings = [
        r"sources.challenge.stay_in_name=(?P<hospital>fold\d)/(?P<stay>[^.]+)",
        "split={test_share: 0, leave_one_hospital_out: true}",
    ]
    study = bedwatch.load_study("physionet2009", settings + arguments.set)
    out = arguments.work_directory / f"out-{arguments.seed}"
    Pipeline(study, out, data, models=arguments.model).run()

    scores = bedwatch.Output(out).sql(
        "SELECT model, stay_id, round(hours * 60)::INT AS minute, risk FROM left_out_scores"
    )
    for model, rows in scores.merge(pd.concat(map(compute_labels, files))).groupby("model"):
        auroc, auprc = (measure(rows["label"], rows["risk"]) for measure in (roc_auc_score, average_precision_score))
        print(f"{model}: AUROC {auroc:.3f}, AUPRC {auprc:.3f}; {rows['label'].sum():,} cases in {len(rows):,} steps")


if __name__ == "__main__":
    main()
