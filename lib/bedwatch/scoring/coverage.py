"""Input coverage: the weighted fraction of a model's measured inputs that a score, or a hospital, has."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from bedwatch.features.channels import Channels, get_time_steps
from bedwatch.features.stream_tables import SEGMENTS
from bedwatch.labels import make_hour_keys
from bedwatch.models.interface import Reference
from bedwatch.registry.model_files import StoredModel
from bedwatch.schemas import PERIOD_FEATURES
from bedwatch.storage.scans import iter_file_batches
from bedwatch.study.settings import Study

_MIN_ROW_FRACTION = 0.02
"""A hospital has an input if at least this fraction of its rows have a value."""


@dataclass(frozen=True)
class InputCoverage:
    channels: Channels
    weights: np.ndarray
    """For each channel, in proportion to how often training had a new value of it. They sum to 1."""

    @classmethod
    def from_model(cls, stored: StoredModel, reference: Reference, study: Study) -> Self | None:
        """Return None for a model that reads no measurement. With an empty `reference`, the weights are equal."""
        channels = Channels.from_study(stored.table, study)
        names = channels.list_input_channels(stored.build_model().columns())
        if stored.table == PERIOD_FEATURES and (stored.provenance.measured or stored.fit.population):
            names = [name for name in names if name in stored.provenance.measured]
        if stored.table == SEGMENTS and study.stream_signals:
            names = [name for name in names if name in study.stream_signals]
        frequencies = {name: 1 - reference[name]["shares"][-1] for name in names if name in reference}
        frequencies = frequencies or dict.fromkeys(names, 1)
        weights = np.array([frequencies.get(name, 0) for name in channels.words], np.float64)
        return cls(channels, weights / weights.sum()) if frequencies else None

    def list_columns(self) -> list[str]:
        return self.channels.columns(("last",))

    def measure_scores(self, features: pa.Table) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """Return a function from scores' rows and hours to their coverage."""
        keys, coverage = make_hour_keys(*get_time_steps(features)), self.weights @ self.channels.is_observed(features)
        return lambda row, hours: coverage[
            np.searchsorted(keys, make_hour_keys(row, hours)).clip(0, len(keys) - 1)
        ].astype(np.float32)

    def find_low_coverage_hospitals(
        self, features: ds.Dataset, where: ds.Expression, min_coverage: float
    ) -> dict[str, list[str]]:
        """Map each hospital with a coverage below `min_coverage` to its absent inputs, by descending weight."""
        files = list(features.get_fragments())
        file_counts = [
            Counter(dict(pl.Series(file.to_table(features.schema, ["hospital_id"], where)[0]).value_counts().rows()))
            for file in files
        ]
        row_counts = sum(file_counts, Counter())
        observed_counts = {hospital: np.zeros(len(self.weights)) for hospital in row_counts}

        def find_present_inputs(hospital: str) -> np.ndarray:
            return observed_counts[hospital] >= _MIN_ROW_FRACTION * row_counts[hospital]

        def select_low_coverage(hospitals: Iterable[str]) -> list[str]:
            return [name for name in hospitals if self.weights @ find_present_inputs(name) < min_coverage - 1e-9]

        for file, counts in zip(files, file_counts, strict=True):
            # Reading stops once each of the file's hospitals has reached `min_coverage`.
            batches = iter_file_batches(file, features.schema, ["hospital_id", *self.list_columns()], where)
            while (hospitals := select_low_coverage(counts)) and (batch := next(batches, None)):
                row, _ = get_time_steps(table := pa.table(batch))
                is_observed, row_weight = self.channels.is_observed(table), 1 / np.bincount(row)[row]
                indices = pc.index_in(table["hospital_id"], pa.array(hospitals)).fill_null(-1).to_numpy()[row]
                for index in np.unique(indices[indices >= 0]):
                    observed_counts[hospitals[index]] += is_observed[:, indices == index] @ row_weight[indices == index]
        names, order = list(self.channels.words), np.argsort(-self.weights, kind="stable")
        return {
            hospital: [
                names[index] for index in order if self.weights[index] and not find_present_inputs(hospital)[index]
            ]
            for hospital in sorted(select_low_coverage(row_counts))
        }
