"""Prints the coverage of the paired intervals, and their width relative to DeLong's. Run with PYTHONPATH=tests."""

import sys

import numpy as np

from bedwatch.statistics.intervals import Z
from paired_cohorts import compare_pairs, compute_delong, measure_coverage, simulate_pairs

TRIAL_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
DESIGNS = {
    "600 patients, 1 to 8 scores each": (600, {}),
    "600 patients, a comparator in whole points": (600, {"is_rounded": True}),
    "200 patients, one score each": (200, {"max_scores": 1}),
}

for title, (patient_count, options) in DESIGNS.items():
    print(title, measure_coverage(TRIAL_COUNT, patient_count, 300_000, **options), flush=True)
for patient_count in (200, 2000):
    ratios, agreements = [], []
    for seed in range(200):
        pairs = simulate_pairs(seed, patient_count, max_scores=1)
        value, error = compute_delong(*(pairs[name].to_numpy() for name in ("label", "risk", "comparator_risk")))
        row = compare_pairs(pairs)["auroc_difference"]
        ratios.append((row.high - row.low) / (2 * Z * error))
        agreements.append((row.low > 0) == (value > Z * error))
    print(
        f"{patient_count} patients: width over DeLong's at the 5th, 50th and 95th percentiles",
        np.quantile(ratios, [0.05, 0.5, 0.95]).round(2),
        f"; same verdict in {np.mean(agreements):.1%}",
    )
