"""Attributes CI-M's log odds to its inputs, relative to a patient with the training means and no drugs."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bedwatch.features.period_table import list_statistic_columns
from bedwatch.models.cim.calibration import Calibration
from bedwatch.models.cim.inputs import INPUTS_PER_DRUG, INPUTS_PER_VARIABLE, Inputs
from bedwatch.models.common.attribution import (
    Contribution,
    build_explanation,
    compute_secant_slopes,
    describe_category,
    describe_static,
)
from bedwatch.models.common.deeplift import compute_stack_attributions
from bedwatch.models.common.feature_rows import encode_categories, index_list_items
from bedwatch.models.interface import Explanation

# Column indices in the networks' input matrix.
_PERIOD, _VENTILATED, _AGE, _FIRST_CATEGORY = 0, 1, slice(2, 5), 5
_LEVEL_LABELS = {"mean": "mean", "min": "lowest", "max": "highest"}


def explain_rows(inputs: Inputs, weights: list[np.ndarray], calibration: Calibration, rows: pa.Table) -> Explanation:
    """Explain the score of each of `rows`. The baseline is the reference patient's log odds in period 1."""
    last_period = len(weights[0])
    period = np.minimum(rows["period"].to_numpy(), last_period)
    matrix = inputs.build_matrix(rows, last_period)
    attributions, reference_indices = np.empty(matrix.shape), np.zeros(last_period + 1)
    for number in np.union1d(period, 1):
        reference, in_period = np.zeros(matrix.shape[1]), period == number
        reference[_PERIOD] = inputs.scale_period(number)
        attributions[in_period], reference_indices[number] = compute_stack_attributions(
            weights, number - 1, matrix[in_period], reference
        )

    def predict_log_odds(
        index: np.ndarray,
        ventilated: np.ndarray | float = inputs.centre[_VENTILATED],
        had_icu: np.ndarray | bool = True,
        period: np.ndarray = period,
    ) -> np.ndarray:
        return calibration.predict_log_odds(*np.broadcast_arrays(index, ventilated, had_icu, period))

    reference_index, by_input = reference_indices[period], np.ascontiguousarray(attributions.T)
    by_input *= compute_secant_slopes(predict_log_odds, reference_index + by_input.sum(0), reference_index)
    # The calibration is additive in the index and the two flags.
    ventilated, had_icu = rows["ventilated"].to_numpy(), rows["had_icu"].to_numpy()
    at_reference = predict_log_odds(reference_index)
    by_input[_VENTILATED] += predict_log_odds(reference_index, ventilated=ventilated) - at_reference
    baseline = predict_log_odds(reference_indices[1:2], period=np.ones(1, int)).item()
    contributions = [
        describe_static("hours", at_reference - baseline, rows["hours"].to_numpy()),
        describe_static("had_icu", predict_log_odds(reference_index, had_icu=had_icu) - at_reference, had_icu),
        describe_static("ventilated", by_input[_VENTILATED], ventilated),
        describe_static("age_years", by_input[_AGE].sum(0), rows["age_years"].to_numpy()),
    ]
    start = _FIRST_CATEGORY
    for name, categories in inputs.categories.items():
        attribution = by_input[start : (start := start + len(categories))].sum(0)
        contributions += describe_category(name, attribution, categories, encode_categories(rows, {name: categories}))
    for variable in inputs.variables:
        contributions += _describe_variable(variable, by_input[start : (start := start + INPUTS_PER_VARIABLE)], rows)
    contributions += _describe_drugs(inputs.drug_classes, by_input[start:], rows)
    return build_explanation(baseline, contributions)


def _describe_variable(variable: str, attributions: np.ndarray, rows: pa.Table) -> Iterator[Contribution]:
    """`attributions` is [(count, never measured, SD, mean, minimum, maximum), row]."""

    def read_statistic(statistic: str) -> np.ndarray:
        return rows[list_statistic_columns([variable], (statistic,))[0]].to_numpy()

    def describe_aspect(label: str, unit: str, attribution: np.ndarray, value: np.ndarray) -> Contribution:
        return Contribution(variable, f"{{label}}, {label}", unit, attribution, value, variable)

    is_measured = ~np.isnan(read_statistic("mean"))
    of_flag = np.where(is_measured, attributions[1], attributions.sum(0))
    of_count, _, of_sd, *of_levels = attributions * is_measured
    yield describe_aspect("measured so far", "", of_flag, is_measured)
    yield describe_aspect("number of measurements in this period", "", of_count, read_statistic("count"))
    yield describe_aspect("SD in this period", "{unit}", of_sd, read_statistic("sd"))
    # The three levels are nearly collinear, so they compete with the other aspects as one sum.
    total, largest = np.sum(of_levels, 0), np.argmax(of_levels, 0)
    for index, (statistic, label) in enumerate(_LEVEL_LABELS.items()):
        yield describe_aspect(
            f"{label} in this period", "{unit}", total * (largest == index), read_statistic(statistic)
        )


def _describe_drugs(drug_classes: list[str], attributions: np.ndarray, rows: pa.Table) -> Iterator[Contribution]:
    """`attributions` is [(hours, periods, fraction of periods) of each class in turn, row]."""
    if not drug_classes:
        return
    row, drug = index_list_items(rows["drug_classes"], drug_classes)
    hours, periods = np.zeros(
        (2, len(drug_classes) + 1, len(rows))
    )  # the extra row takes the index -1: unknown classes
    hours[drug, row], periods[drug, row] = (
        pc.list_flatten(rows[name]).to_numpy() for name in ("drug_hours", "drug_periods")
    )
    by_drug = attributions.reshape(len(drug_classes), INPUTS_PER_DRUG, len(rows))
    for index in np.unique(drug[drug >= 0]):  # the attributions of absent classes are 0
        name, label = drug_classes[index], drug_classes[index].replace("_", " ").capitalize()
        yield Contribution(name, f"{label}, hours given in this period", "h", by_drug[index, 0], hours[index])
        yield Contribution(name, f"{label}, periods exposed so far", "", by_drug[index, 1:].sum(0), periods[index])
