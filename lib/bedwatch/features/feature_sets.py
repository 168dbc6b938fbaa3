"""The feature tables that a model can read, each with its source table and kernel."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from bedwatch.clinical.rules import load_score_rules
from bedwatch.clinical.units import find_unit_conversions
from bedwatch.features.clock import NO_REFERENCE_TIME, ReferenceTime
from bedwatch.features.period_table import build_period_schema
from bedwatch.features.sepsis_table import OTHER_SIGNALS, SEPSIS_FEATURES, SEPSIS_SCHEMA
from bedwatch.features.severity_table import SEVERITY_SCHEMA
from bedwatch.features.stream_tables import ROLLING_FEATURES, ROLLING_SCHEMA, SEGMENT_SCHEMA, SEGMENTS, VALID_RANGES
from bedwatch.features.vital_set_table import CHARTED_AS, VITAL_SET_SCHEMA, VITAL_SETS
from bedwatch.fingerprints import compute_fingerprint
from bedwatch.schemas import PERIOD_FEATURES, SEVERITY_SCORES
from bedwatch.storage.blocks import BEATS

if TYPE_CHECKING:
    from bedwatch.study.settings import Study

UNIT_OF, STREAM_SIGNALS = "the unit of ", "stream_signals"


@dataclass(frozen=True)
class FeatureSet:
    name: str
    source: str
    """The table whose rows it is computed from."""
    schema: pa.Schema
    kernel: Callable[[pa.RecordBatch], Iterator[pa.RecordBatch]]
    definition: dict[str, Any]
    """The units and period length. A model can score a table whose definition includes its training table's."""
    unused_columns: tuple[str, ...] = ()
    """Columns of `source` that `kernel` does not read."""

    @property
    def time_column(self) -> str:
        """It orders a stay's rows."""
        return "hours" if "hours" in self.schema.names else "block"

    def map_batches(self, batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Apply the kernel to batches of the source."""
        for batch in (batch for rows in batches for batch in rows.to_batches() if len(batch)):
            yield from map(pa.table, self.kernel(batch))


def build_feature_set(
    name: str, study: Study, reference_time: ReferenceTime = NO_REFERENCE_TIME, model_name: str | None = None
) -> FeatureSet:
    """With `model_name`, the kernel and the definition omit the rows that only the study's other models read."""
    if model_name:
        study = study.model_copy(update={"models": {model_name: study.models[model_name]}})
    features = _FEATURE_SETS[name](study)
    return replace(features, kernel=partial(features.kernel, reference_time=reference_time))  # type: ignore[call-arg]


def _call_kernel(name: str, *args: Any, **kwargs: Any) -> Iterator[pa.RecordBatch]:
    """Import and call the kernel `name` ("module:function"), so that only the workers import Numba."""
    return resolve_name(f"bedwatch.features.{name}")(*args, **kwargs)


def _get_units(study: Study, variables: Iterable[str]) -> dict[str, Any]:
    """Return the unit of each of `variables`, and the derivation of each derived one."""
    entries = {name: study.variables[name] for name in variables}
    return {UNIT_OF + name: variable.unit for name, variable in entries.items()} | {
        f"the derivation of {name}": variable.derived.model_dump_json()
        for name, variable in entries.items()
        if variable.derived
    }


def _build_periods(study: Study) -> FeatureSet:
    periods = study.periods
    assert periods  # validated by Study
    kernel = partial(_call_kernel, "periods:compute_period_features", periods=periods, limits=study.limits)
    definition = {"the period's length in hours": periods.hours, **_get_units(study, periods.variables)}
    return FeatureSet(PERIOD_FEATURES, "records", build_period_schema(periods.variables), kernel, definition)


def _build_severity_scores(study: Study) -> FeatureSet:
    rules = load_score_rules()
    names = sorted(name for name in study.models if study.get_feature_table(name) == SEVERITY_SCORES)
    variables = {variable for name in names for variable in rules.list_variables(name)} & study.variables.keys()
    conversions = find_unit_conversions({name: study.variables[name] for name in variables})
    options = {"names": names, "conversions": conversions, "period_hours": study.period_hours, "limits": study.limits}
    definition = {
        "the period's length in hours": study.period_hours,
        **{f"the definition of {name}": compute_fingerprint(rules.dump_score(name)) for name in names},
        **_get_units(study, sorted(variables)),
    }
    kernel = partial(_call_kernel, "severity_scores:compute_severity_scores", **options)
    return FeatureSet(SEVERITY_SCORES, "records", SEVERITY_SCHEMA, kernel, definition)


def _build_streams(name: str, schema: pa.Schema, study: Study) -> FeatureSet:
    unused = ("perfusion_index", "beat_times", "beat_intervals")
    ranges: dict[Any, tuple[float, float]] = study.stream_signals or VALID_RANGES
    definition = _get_units(study, ranges)
    if study.stream_signals:
        limits = (f"{signal} {low:g} to {high:g}" for signal, (low, high) in sorted(ranges.items()))
        definition[STREAM_SIGNALS] = ", ".join(limits)
    kernel = partial(_call_kernel, f"streams:compute_{name}", ranges=ranges)
    return FeatureSet(name, "signals", schema, kernel, definition, unused)


def _build_half_hours(study: Study) -> FeatureSet:
    units, unused = _get_units(study, ["heart_rate", BEATS, *OTHER_SIGNALS]), ("mean_pressure", "cuff_mean_pressure")
    kernel = partial(_call_kernel, "half_hours:compute_sepsis_features")
    return FeatureSet(SEPSIS_FEATURES, "signals", SEPSIS_SCHEMA, kernel, units, unused)


def _build_vital_sets(study: Study) -> FeatureSet:
    kernel = partial(_call_kernel, "vital_sets:compute_vital_sets")
    return FeatureSet(VITAL_SETS, "records", VITAL_SET_SCHEMA, kernel, _get_units(study, CHARTED_AS))


_FEATURE_SETS: dict[str, Callable[[Study], FeatureSet]] = {
    PERIOD_FEATURES: _build_periods,
    SEVERITY_SCORES: _build_severity_scores,
    SEGMENTS: partial(_build_streams, SEGMENTS, SEGMENT_SCHEMA),
    ROLLING_FEATURES: partial(_build_streams, ROLLING_FEATURES, ROLLING_SCHEMA),
    SEPSIS_FEATURES: _build_half_hours,
    VITAL_SETS: _build_vital_sets,
}
