"""From rows of `period_features` to the networks' inputs: imputation and scaling, fitted on training patients."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from bedwatch.features.period_table import list_statistic_columns
from bedwatch.models.common.feature_rows import encode_categories, index_list_items
from bedwatch.schemas import STAY_KEY
from bedwatch.storage.lists import list_offsets

# Under 1 week, 1-4 weeks, to 90 days, to 1 year, 1-2, 2-3, 3-8, 8-12, 12-22 years, and adults.
AGE_LIMITS = np.array([7 / 365.25, 28 / 365.25, 90 / 365.25, 1, 2, 3, 8, 12, 22])
_UNKNOWN_AGE = len(AGE_LIMITS) + 1
_MIN_VALUES_PER_MEDIAN = 5
_SCALING_ROWS = 40_000
_CLIP = 4.0
_ORIGINAL_ORDER = slice(None)
_CATEGORIES = ("sex", "unit_type")
_STATISTICS = ("count", "mean", "sd", "min", "max")
INPUTS_PER_VARIABLE, INPUTS_PER_DRUG = 6, 3


@dataclass(frozen=True)
class Inputs:
    variables: list[str]
    drug_classes: list[str]
    categories: dict[str, list[str]]
    medians: np.ndarray
    """[age class, variable]: the imputed value before the first result. The last class is for an unknown age."""
    log_offset: np.ndarray
    """[variable]: a variable with a long upper tail is taken as log(value + offset); NaN for the others."""
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, rows: pa.Table, variables: list[str], seed: int) -> Self:
        def list_distinct(values: pa.ChunkedArray) -> list[str]:
            return sorted(pc.unique(values).drop_null().to_pylist())

        row, variable = index_list_items(rows["first_variables"], variables)
        age_class, value = _classify_ages(rows)[row], pc.list_flatten(rows["first_values"]).to_numpy()
        medians, log_offset = np.zeros((_UNKNOWN_AGE + 1, len(variables))), np.full(len(variables), np.nan)
        for index in np.unique(variable):
            ages, values = age_class[variable == index], value[variable == index].astype(np.float64)
            medians[:, index] = np.median(values)
            for age in np.flatnonzero(np.bincount(ages)[:_UNKNOWN_AGE] >= _MIN_VALUES_PER_MEDIAN):
                medians[age, index] = np.median(values[ages == age])
            low, middle, high = np.quantile(values, [0.02, 0.5, 0.98])
            if values.min() >= 0 and middle > 0 and high - middle > 2 * (middle - low):
                log_offset[index] = middle / 10

        names = (
            variables,
            list_distinct(pc.list_flatten(rows["drug_classes"])),
            {name: list_distinct(rows[name]) for name in _CATEGORIES},
        )
        unscaled = cls(*names, medians, log_offset, np.zeros(0), np.zeros(0))
        # Drawn from each row's key, so that the sample does not depend on the order of the rows.
        keys = pl.DataFrame(rows.select([*STAY_KEY, "period"])).hash_rows(seed).to_numpy()
        is_sampled = keys / 2**64 * len(rows) < _SCALING_ROWS
        sample = np.array(list(unscaled._iter_raw_inputs(rows.filter(is_sampled))), np.float64)
        centre, spread = sample.mean(1), sample.std(1)
        # An input that never varied in training has untrained weights, so it must stay at zero.
        return cls(*names, medians, log_offset, centre, np.where(spread > 1e-6, 1 / np.maximum(spread, 1e-6), 0))

    def columns(self) -> list[str]:
        drugs = ["drug_classes", "drug_hours", "drug_periods"] if self.drug_classes else []
        statistics = list_statistic_columns(self.variables, _STATISTICS)
        return ["period", "age_years", "ventilated", *self.categories, *statistics, *drugs]

    def count_inputs(self) -> int:
        return len(self.centre) + INPUTS_PER_DRUG * len(self.drug_classes)

    def build_matrix(self, rows: pa.Table, last_period: int | None = None) -> np.ndarray:
        """Return all inputs of `rows`, as [row, input]."""
        return np.hstack(
            [self.build_scaled_inputs(rows, last_period), self.build_drug_inputs(rows, last_period).toarray()]
        )

    def build_scaled_inputs(
        self, rows: pa.Table, last_period: int | None = None, order: np.ndarray | slice = _ORIGINAL_ORDER
    ) -> np.ndarray:
        """Return the standardized inputs other than drugs, as [row, input]. Periods are clipped to `last_period`."""
        matrix = np.empty((len(self.centre), len(rows)))
        for column, values, centre, scale in zip(
            matrix, self._iter_raw_inputs(rows, last_period), self.centre, self.scale, strict=True
        ):
            ((values[order] - centre) * scale).clip(-_CLIP, _CLIP, column)
        return matrix.T

    def scale_period(self, period: int) -> float:
        """Return the first standardized input of a row in `period`."""
        return float(np.clip((np.log(period) - self.centre[0]) * self.scale[0], -_CLIP, _CLIP))

    def build_drug_inputs(self, rows: pa.Table, last_period: int | None = None) -> csr_array:
        """Return the drug inputs as [row, input]. Standardizing them would turn a rare class into an outlier."""
        shape = len(rows), INPUTS_PER_DRUG * len(self.drug_classes)
        if not self.drug_classes:
            return csr_array(shape)
        row, drug = index_list_items(rows["drug_classes"], self.drug_classes)
        is_known = drug >= 0
        hours, periods = (pc.list_flatten(rows[name]).to_numpy()[is_known] for name in ("drug_hours", "drug_periods"))
        row, first_column = row[is_known], INPUTS_PER_DRUG * drug[is_known]
        values, columns = np.empty((len(row), INPUTS_PER_DRUG)), np.empty((len(row), INPUTS_PER_DRUG), np.int32)
        values[:, 0] = np.log1p(hours, dtype=np.float64) / 2
        values[:, 1] = (np.log1p(np.arange(periods.max(initial=0) + 1).clip(0, last_period)) / 2)[periods]
        values[:, 2] = periods / rows["period"].to_numpy()[row]
        for index in range(INPUTS_PER_DRUG):
            columns[:, index] = first_column + index
        offsets = INPUTS_PER_DRUG * list_offsets(row, len(rows))
        (drugs := csr_array((values.ravel(), columns.ravel(), offsets), shape)).eliminate_zeros()
        return drugs

    def _iter_raw_inputs(self, rows: pa.Table, last_period: int | None = None) -> Iterator[np.ndarray]:
        """Yield each input other than drugs. Values are relative to the age's median, so imputed ones are 0."""
        age_class, age = _classify_ages(rows), np.nan_to_num(rows["age_years"].to_numpy())
        yield np.log(np.clip(rows["period"].to_numpy(), 1, last_period))
        yield from (rows["ventilated"].to_numpy(), age, np.log(age + 0.05), age_class == _UNKNOWN_AGE)
        yield from encode_categories(rows, self.categories)
        for index, variable in enumerate(self.variables):
            count, mean, sd, low, high = (
                rows[name].to_numpy().astype(np.float64) for name in list_statistic_columns([variable], _STATISTICS)
            )
            median, offset = self.medians[:, index], self.log_offset[index]
            if not np.isnan(offset):
                sd = sd / (np.abs(mean) + offset)
                median, mean, low, high = (np.log(np.maximum(level, 0) + offset) for level in (median, mean, low, high))
            median, unmeasured = median[age_class], np.isnan(mean)
            yield from (np.log1p(count), unmeasured, np.where(unmeasured, 0, np.sqrt(sd)))
            yield from (np.where(unmeasured, 0, level - median) for level in (mean, low, high))


def _classify_ages(rows: pa.Table) -> np.ndarray:
    age = rows["age_years"].to_numpy()
    return np.where(np.isnan(age), _UNKNOWN_AGE, np.digitize(age, AGE_LIMITS))
