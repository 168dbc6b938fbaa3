"""The results, drug orders and care settings of a batch of stays, as they were known at any time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bedwatch.clinical import searches
from bedwatch.clinical.searches import NEVER
from bedwatch.schemas import TEXT
from bedwatch.storage.lists import compute_item_offsets, flatten_lists, list_offsets
from bedwatch.study.variables import Conversion

type _Orders = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""Each stay's offset, and each order's `start`, `stop`, `available` and `ongoing`."""

_MAX_SAMPLES_PER_CHUNK = 1 << 17


@dataclass(frozen=True)
class Queries:
    """Windows of observation time, in seconds since each `stay`'s start and with both ends included."""

    stay: np.ndarray
    since: np.ndarray
    until: np.ndarray
    now: np.ndarray
    """Only what is available by this second counts."""

    @classmethod
    def from_times(cls, stay: np.ndarray, second: np.ndarray) -> Self:
        """Return windows of no length at `second`, which see what is available by then."""
        second = second.astype(np.int64)
        return cls(stay.astype(np.int64), second, second, second)

    def __len__(self) -> int:
        return len(self.stay)

    def look_back(self, hours: float) -> Self:
        return replace(self, since=self.until - round(hours * 3600))

    def select_times(self, indices: np.ndarray, second: np.ndarray) -> Self:
        """Return windows of no length at `second`, with the stay and `now` of the queries at `indices`."""
        second = second.astype(np.int64, copy=False)
        return replace(self, stay=self.stay[indices], since=second, until=second, now=self.now[indices])


class Timeline:
    """A result's index is its position in the flattened `series` of `records`."""

    def __init__(
        self,
        records: pa.RecordBatch,
        conversions: dict[str, Conversion | None] | None = None,
        ignore_delays: bool = False,
    ) -> None:
        """`conversions` has a factor and offset for a variable's values, or None to hide the variable.

        With `ignore_delays`, everything is available when it is observed. That is for labels, and never for features.
        """
        self.records, self._conversions, self._ignore_delays = records, conversions or {}, ignore_delays
        series = flatten_lists(records["series"])
        self.observed, self._values = (pc.list_flatten(series[key]).to_numpy() for key in ("observed", "value"))
        self.available = self.observed if ignore_delays else pc.list_flatten(series["available"]).to_numpy()
        self._series_stay, self._variables = series["stay"].to_numpy(), pc.unique(series["variable"]).to_pylist()
        self._series_variable = pc.index_in(series["variable"], pa.array(self._variables, TEXT)).to_numpy()
        self._offsets = compute_item_offsets(series["value"])
        self._bounds: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._orders: dict[tuple[str, ...], _Orders] = {}

    def has_variable(self, variable: str) -> bool:
        return variable in self._variables and self._conversions.get(variable, (1, 0)) is not None

    def get_static(self, name: str) -> np.ndarray:
        """Return a numeric column of `records`, with NaN for null."""
        return self.records[name].to_numpy(zero_copy_only=False)

    def get_values(self, variable: str, indices: np.ndarray) -> np.ndarray:
        """Return the results of `variable` at `indices`, with NaN for the index -1."""
        values = np.where(indices >= 0, self._values[indices], np.nan)
        conversion = self._conversions.get(variable)
        return values * conversion[0] + conversion[1] if conversion else values

    def list_results(self, variables: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the stay and the index of every result of `variables`."""
        stays, indices = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for variable in filter(self.has_variable, variables):
            stay, index = searches.expand_ranges(
                self.available, *self._get_bounds(variable), np.full(len(self.records), NEVER)
            )
            stays.append(stay)
            indices.append(index)
        return np.concatenate(stays), np.concatenate(indices)

    def find_last_results(self, variable: str, queries: Queries) -> np.ndarray:
        """Return the index of the last result in each window, or -1."""
        results = *self._get_bounds(variable), self.observed, self.available
        return searches.find_last_results(*results, queries.stay, queries.since, queries.until, queries.now)

    def find_last_values(self, variable: str, queries: Queries, carry_hours: float) -> np.ndarray | float:
        """Return the latest value within `carry_hours` before each window's end, or NaN."""
        if not self.has_variable(variable):
            return np.nan
        return self.get_values(variable, self.find_last_results(variable, queries.look_back(carry_hours)))

    def find_last_seconds(self, queries: Queries, variable: str) -> np.ndarray:
        """Return when the latest result by each window's end was observed, or NaN."""
        indices = self.find_last_results(variable, replace(queries, since=np.full(len(queries), -NEVER)))
        return np.where(indices >= 0, self.observed[indices], np.nan)

    def iter_window_results(self, variable: str, queries: Queries) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield slices of `queries`, each with its results' query (from the slice's start) and index, in order."""
        low, high = self._find_ranges(variable, queries)
        starts = np.flatnonzero(np.diff(np.cumsum(high - low) // _MAX_SAMPLES_PER_CHUNK, prepend=-1))
        for chunk in map(slice, starts, [*starts[1:], len(queries)], strict=True):
            yield chunk, *searches.expand_ranges(self.available, low[chunk], high[chunk], queries.now[chunk])

    def compute_hourly_rates(self, variable: str, queries: Queries, min_hours: float) -> np.ndarray:
        """Return each window's amount per hour. The result that starts it can be up to one window's length earlier."""
        low, high = self._find_ranges(variable, replace(queries, since=2 * queries.since - queries.until))
        results = self.observed, self.available, self._values
        rates = searches.compute_hourly_rates(*results, low, high, queries.since, queries.now, min_hours * 3600)
        return rates * (self._conversions.get(variable) or (1, 0))[0]

    def find_exposure(self, drug_names: Sequence[str], queries: Queries, dose_hours: float) -> np.ndarray:
        """Return 1 where one of `drug_names` runs in the window, else 0; NaN before the stay's first order of any drug.

        A single dose runs for `dose_hours`.
        """
        orders, times = self._get_orders(tuple(drug_names)), (queries.stay, queries.since, queries.until, queries.now)
        is_exposed = searches.find_exposure(*orders, round(dose_hours * 3600), *times)
        return np.where(self._first_order_seconds[queries.stay] <= queries.now, is_exposed, np.nan)

    def list_order_starts(self, drug_names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the stay and the start of each order of `drug_names`."""
        offsets, start, *_ = self._get_orders(tuple(drug_names))
        return np.repeat(np.arange(len(self.records)), np.diff(offsets)), start

    def find_icu_arrivals(self, queries: Queries) -> np.ndarray:
        """Return the second of arrival in intensive care, or NEVER before it. It is 0 until any setting is known."""
        is_care = pc.field("kind") == "care"
        in_icu = self._find_first_seconds(is_care & pc.field("name").isin(["icu", "nicu"]))[queries.stay]
        has_setting = self._find_first_seconds(is_care)[queries.stay] <= queries.now
        return np.where(in_icu <= queries.now, np.maximum(in_icu, 0), np.where(has_setting, NEVER, 0))

    @cached_property
    def _spans(self) -> pa.Table:
        spans = flatten_lists(self.records["spans"])
        available_index = spans.schema.get_field_index("available")
        return spans.set_column(available_index, "available", spans["start"]) if self._ignore_delays else spans

    @cached_property
    def _first_order_seconds(self) -> np.ndarray:
        return self._find_first_seconds(pc.field("kind") == "drug")

    def _find_first_seconds(self, where: pc.Expression) -> np.ndarray:
        """Return when each stay's first span that matches `where` was available, or NEVER."""
        spans, seconds = self._spans.filter(where), np.full(len(self.records), NEVER)
        np.minimum.at(seconds, spans["stay"].to_numpy(), spans["available"].to_numpy().astype(np.int64))
        return seconds

    def _get_orders(self, drug_names: tuple[str, ...]) -> _Orders:
        if drug_names not in self._orders:
            is_named = pc.is_in(self._spans["name"], pa.array(drug_names, TEXT))
            spans = self._spans.filter(pc.and_(is_named, pc.equal(self._spans["kind"], "drug")))
            start, stop, available = (
                spans[key].fill_null(NEVER).to_numpy().astype(np.int64) for key in ("start", "stop", "available")
            )
            offsets = list_offsets(spans["stay"].to_numpy(), len(self.records))
            self._orders[drug_names] = offsets, start, stop, available, spans["ongoing"].to_numpy()
        return self._orders[drug_names]

    def _get_bounds(self, variable: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each stay's index range of the results of `variable`."""
        if variable not in self._bounds:
            starts, ends = np.zeros((2, len(self.records)), np.int64)
            if self.has_variable(variable):
                series = np.flatnonzero(self._series_variable == self._variables.index(variable))
                stay = self._series_stay[series]
                starts[stay], ends[stay] = self._offsets[series], self._offsets[series + 1]
            self._bounds[variable] = starts, ends
        return self._bounds[variable]

    def _find_ranges(self, variable: str, queries: Queries) -> tuple[np.ndarray, np.ndarray]:
        return searches.find_ranges(
            *self._get_bounds(variable), self.observed, queries.stay, queries.since, queries.until
        )
