"""Attributes the sepsis model's log odds to its features, relative to an infant whose features equal its baseline."""

from collections.abc import Callable

import numpy as np

from bedwatch.features.sepsis_table import SEPSIS_COLUMNS
from bedwatch.models.common.attribution import Contribution, build_explanation
from bedwatch.models.common.shapley import compute_shap_values
from bedwatch.models.interface import Explanation

_PERMUTATION_COUNT = 4
_HRV_LABELS = {
    "mean": ("mean interval", "ms"),
    "sdnn": ("SDNN", "ms"),
    "sdsd": ("SDSD", "ms"),
    "rmssd": ("RMSSD", "ms"),
    "max": ("longest interval", "ms"),
    "min": ("shortest interval", "ms"),
    "range": ("range of intervals", "ms"),
    "nn50": ("NN50", ""),
    "pnn50": ("pNN50", "%"),
    "nn20": ("NN20", ""),
    "pnn20": ("pNN20", "%"),
    "cvsd": ("RMSSD over the mean", ""),
    "cvnn": ("SDNN over the mean", ""),
    "total_power": ("total power", "ms²"),
    "vlf": ("VLF power", "ms²"),
    "lf": ("LF power", "ms²"),
    "hf": ("HF power", "ms²"),
    "lf_hf": ("LF over HF power", ""),
    "lf_norm": ("normalised LF power", "%"),
    "hf_norm": ("normalised HF power", "%"),
    "csi": ("cardiac sympathetic index", ""),
    "cvi": ("cardiac vagal index", ""),
    "entropy": ("sample entropy", ""),
    "skewness": ("skewness", ""),
    "triangular_index": ("triangular index", ""),
    "sd1": ("Poincaré SD1", "ms"),
    "sd2": ("Poincaré SD2", "ms"),
    "sd2_sd1": ("Poincaré SD2 over SD1", ""),
}
_SIGNAL_LABELS = {
    "mean": ("mean", "{unit}"),
    "median": ("median", "{unit}"),
    "sd": ("SD", "{unit}"),
    "max": ("highest", "{unit}"),
    "min": ("lowest", "{unit}"),
    "range": ("range", "{unit}"),
    "entropy": ("sample entropy", ""),
    "skewness": ("skewness", ""),
}


def explain_changes(
    predict_log_odds: Callable[[np.ndarray], np.ndarray], changes: np.ndarray, feature_indices: np.ndarray
) -> Explanation:
    """Explain `predict_log_odds(changes)`. `changes` is [score, feature], for `feature_indices` of SEPSIS_COLUMNS."""
    references = np.zeros((_PERMUTATION_COUNT, len(feature_indices)), changes.dtype)
    # A fixed seed gives every batch the same permutations.
    attributions = compute_shap_values(predict_log_odds, changes, references, np.random.default_rng(0))
    names = [list(SEPSIS_COLUMNS)[index] for index in feature_indices]
    return build_explanation(
        predict_log_odds(references[:1]).item(), map(_describe_feature, names, attributions.T, changes.T, strict=True)
    )


def _describe_feature(name: str, attribution: np.ndarray, change: np.ndarray) -> Contribution:
    if name.startswith("hrv_"):
        label, unit = _HRV_LABELS[name.removeprefix("hrv_")]
        return Contribution(name, f"Heart-rate variability, {label}, change from baseline", unit, attribution, change)
    signal, statistic = name.rsplit("_", 1)
    label, unit = _SIGNAL_LABELS[statistic]
    return Contribution(name, f"{{label}}, {label}, change from baseline", unit, attribution, change, signal)
