"""Features and risks for pandas and Spark DataFrames. The same type comes back."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import pandas as pd
import pyarrow as pa

from bedwatch.backends.interface import Kernel, get_task_device
from bedwatch.errors import BedwatchError
from bedwatch.features.clock import ReferenceTime
from bedwatch.features.feature_sets import build_feature_set
from bedwatch.ingest.event_frames import INPUT_SCHEMAS, REQUIRED_COLUMNS, pack_event_rows
from bedwatch.registry.model_files import StoredModel
from bedwatch.registry.population import get_population
from bedwatch.registry.versions import resolve_model_version
from bedwatch.schemas import PERIOD_FEATURES
from bedwatch.scoring.eligibility import get_population_limits
from bedwatch.scoring.predictions import (
    PREDICTIONS,
    ROW_INDEX,
    get_input_schema,
    get_time_column,
    predict_batches,
    predict_rows,
)
from bedwatch.storage.paths import StoragePath
from bedwatch.storage.tables import TableStore, as_store
from bedwatch.study.settings import Study

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def compute_period_features[Frame: pd.DataFrame | DataFrame](
    events: Frame, stays: Frame, study: Study, spans: Frame | None = None
) -> Frame:
    """Return the rows of `period_features` for `stays`.

    Args:
        events: The columns of the view `events`: `hospital_id`, `stay_id`, `variable`, `value` in the variable's unit,
            `observed_hours` and `available_hours`.
        stays: The columns of `stays`. `hospital_id`, `stay_id`, `age_years` and `length_hours` are required.
        study: Gives `periods`, `variables` and `as_of`. Without `as_of`, an open stay ends at its latest data.
        spans: The columns of the view `spans`. Without it, there are no drugs or care settings.

    Raises:
        BedwatchError: For a missing column, an empty or implausible value, an unknown variable, a repeated stay, or a
            row of no stay. On Spark, faults in the rows are raised when the result is computed.
    """
    if not study.periods:
        raise BedwatchError("the study has no `periods`, with the variables to summarise")
    frames: dict[str, Any] = {"stays": stays, "events": events} | ({} if spans is None else {"spans": spans})
    for name, frame in frames.items():
        if isinstance(frame, pd.DataFrame) != isinstance(stays, pd.DataFrame):
            raise BedwatchError(f"`{name}` and `stays` must both be pandas or both be Spark DataFrames")
        _require_columns(name, frame, REQUIRED_COLUMNS[name])
    features, has_spans = (
        build_feature_set(PERIOD_FEATURES, study, ReferenceTime(study.as_of, bool(study.as_of))),
        spans is not None,
    )

    def compute_features(tables: Mapping[str, pa.Table]) -> Iterator[pa.Table]:
        return features.map_batches(
            [pack_event_rows(tables["stays"], tables["events"], tables["spans"] if has_spans else None, study)]
        )

    if isinstance(stays, pd.DataFrame):
        tables = {name: _convert_to_arrow(name, frame, INPUT_SCHEMAS[name]) for name, frame in frames.items()}
        return pa.concat_tables([features.schema.empty_table(), *compute_features(tables)]).to_pandas()
    from bedwatch.backends.spark_inputs import map_stay_groups

    return cast(Frame, map_stay_groups(frames, INPUT_SCHEMAS, compute_features, features.schema))


@dataclass(frozen=True, repr=False)
class RiskModel:
    """A stored version of a model."""

    _stored: StoredModel
    population_limits: dict[str, tuple[float, float]]
    """For `age_years` or `gestation_weeks`: the half-open interval of the patients whom it scores."""

    @property
    def name(self) -> str:
        return self._stored.name

    @property
    def version(self) -> str:
        return self._stored.version

    @property
    def feature_table(self) -> str:
        """The table whose columns `predict_risk` takes."""
        return self._stored.table

    @property
    def alert_threshold(self) -> float:
        return self._stored.fit.alert_threshold

    def __repr__(self) -> str:
        return f"RiskModel({self.name!r}, {self.version!r})"

    def predict_risk[Frame: pd.DataFrame | DataFrame](
        self, features: Frame, allow_other_populations: bool = False
    ) -> Frame:
        """Return `hospital_id`, `stay_id`, `hours`, `risk` and `alert` for the rows of `features`, in any order.

        `features` must have each stay's rows from its start. A pandas result has their order and index. Outside
        `population_limits`, `risk` and `alert` are null, unless `allow_other_populations` is set. Raises BedwatchError
        if a column that the model reads is missing.
        """
        limits = {} if allow_other_populations else self.population_limits
        schema = get_input_schema(self._stored, limits)
        _require_columns("features", features, schema.names)
        if not isinstance(features, pd.DataFrame):
            from bedwatch.backends.spark_inputs import map_ordered_stays

            kernel: Kernel = partial(predict_batches, self._stored, limits, get_task_device)
            return cast(Frame, map_ordered_stays(features, schema, get_time_column(schema), kernel, PREDICTIONS))
        result = predict_rows(self._stored, limits, get_task_device, _convert_to_arrow("features", features, schema))
        return result.drop_columns(ROW_INDEX).to_pandas().set_axis(features.index[result[ROW_INDEX].to_numpy()])


def load_model(store: TableStore | StoragePath | str, name: str, version: str | None = None) -> RiskModel:
    """Load the promoted version of the model `name`, or the one with the prefix `version`."""
    stored = resolve_model_version(store := as_store(store), name, version)
    return RiskModel(stored, get_population_limits(name, stored.settings, get_population(stored, store)))


def _require_columns(name: str, frame: Any, required_columns: Iterable[str]) -> None:
    if not (isinstance(frame, pd.DataFrame) or hasattr(frame, "sparkSession")):
        raise BedwatchError(f"`{name}` is a {type(frame).__module__} object; expected a pandas or Spark DataFrame")
    columns = set(frame.columns)
    if missing_columns := [column for column in required_columns if column not in columns]:
        raise BedwatchError(f"`{name}` has no column {', '.join(missing_columns[:5])}")


def _convert_to_arrow(name: str, frame: pd.DataFrame, schema: pa.Schema) -> pa.Table:
    """Cast the columns of `schema`, with nulls for those that `frame` lacks."""
    columns = []
    for field in schema:
        try:
            values = pa.array(frame[field.name], from_pandas=True) if field.name in frame else pa.nulls(len(frame))
            columns.append(values.cast(field.type))
        except pa.ArrowException:
            raise BedwatchError(
                f"the column {field.name} of `{name}` has type {frame[field.name].dtype}; expected {field.type}"
            ) from None
    return pa.table(columns, schema=schema)
