"""The bias of a cross-validated AUROC and calibration slope from pooling folds, in small simulated cohorts."""

import numpy as np

from bedwatch.evaluation.calibration import fit_calibration_line
from bedwatch.models.logistic import calibrated, fitted_line
from bedwatch.statistics.discrimination import resample_discrimination
from bedwatch.statistics.metrics import Sample

COHORT_COUNT, PATIENT_COUNT, FOLD_COUNT, CASE_FRACTION = 1000, 300, 5, 0.08


def measure_cohort(seed, effect, is_rounded):
    """Return the predictor's own AUROC; then the out-of-fold AUROCs and slopes, each pooled and within folds."""
    rng, patient = np.random.default_rng(seed), np.arange(PATIENT_COUNT)
    label, fold = rng.random(PATIENT_COUNT) < CASE_FRACTION, rng.integers(FOLD_COUNT, size=PATIENT_COUNT)
    predictor, risk = rng.normal(size=PATIENT_COUNT) + effect * label, np.empty(PATIENT_COUNT)
    predictor = predictor.round() if is_rounded else predictor
    for is_held_out in (fold == index for index in range(FOLD_COUNT)):
        risk[is_held_out] = calibrated(
            fitted_line(predictor[~is_held_out], label[~is_held_out]), predictor[is_held_out]
        )
    samples = [Sample.from_scores(*arrays) for arrays in ((predictor, label, patient), (risk, label, patient))]
    samples.append(Sample.from_scores(risk, label, patient, fold=fold))
    slopes = [list(fit_calibration_line(sample))[-1].value for sample in samples[1:]]
    return [resample_discrimination(sample, 0)[0][0] for sample in samples] + slopes


if __name__ == "__main__":
    for effect, is_rounded in ((0.4, False), (1.2, False), (1.2, True)):
        values = np.array([measure_cohort(seed, effect, is_rounded) for seed in range(COHORT_COUNT)])
        print(f"effect {effect}, rounded {is_rounded}: mean AUROCs", values[:, :3].mean(0).round(3), end=", ")
        print("median slopes", np.median(values[:, 3:], axis=0).round(2))
