"""Which stays a model may score: those like its training patients, at hospitals that have its inputs."""

import math
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.dataset as ds

from bedwatch.features.cohort import COHORT_COLUMNS, is_outside, is_scored
from bedwatch.fingerprints import compute_fingerprint
from bedwatch.models.interface import Population, get_model_class
from bedwatch.registry.model_files import StoredModel
from bedwatch.scoring.coverage import InputCoverage
from bedwatch.storage.tables import TableStore
from bedwatch.study.section import Section
from bedwatch.study.settings import Study

_MARGINS = {"age_years": (0.25, 0.5), "gestation_weeks": (0, 2)}
"""How far a population's range is widened at each end: by this fraction of the end, and then by this amount."""
_MIN_HOSPITAL_STAYS = 10
"""Fewer stays can lack an input by chance, so such a hospital is excluded only if it has no input at all."""
_MAX_LISTED_HOSPITALS, _MAX_LISTED_INPUTS = 5, 8


@dataclass(frozen=True)
class Eligibility:
    rule: ds.Expression
    """True for the rows of a feature table that may be scored."""
    coverage: InputCoverage | None
    notes: list[str]
    """The numbers of stays that `rule` excludes, with the reasons."""
    fingerprint: str
    """A hash of `rule`."""


def find_eligibility(store: TableStore, study: Study, stored: StoredModel, population: Population) -> Eligibility:
    stays, columns = store.open_dataset("stays"), store.get_schema(stored.table).names
    in_cohort, rule, notes = is_scored(study.cohort, ds.field, ()), ds.scalar(True), []
    if not (stored.fit.population or len(population.fingerprints)):
        notes.append(
            "The model stores no population, and its directory has no `stays`, so its training patients are unknown."
        )
    limits = get_population_limits(stored.name, stored.settings, population)
    limits = {} if study.scoring.allow_other_populations else limits
    for name, (low, high) in limits.items():
        is_excluded = is_outside_limits({name: (low, high)})
        if count := stays.count_rows(filter=in_cohort & rule & is_excluded):
            notes.append(
                f"{count:,} stays are not scored: they are outside the model's population, which has "
                f"{describe_limits(name, low, high)}. `scoring.allow_other_populations` scores them."
            )
        rule &= ~is_excluded

    coverage = InputCoverage.from_model(stored, population.reference, study)
    if coverage and not set(coverage.list_columns()) <= set(columns):
        coverage = None  # an earlier release's table
    where = is_scored(study.cohort, ds.field, columns) & rule
    hospitals = {}
    if coverage:
        required_columns = {"hospital_id", *COHORT_COLUMNS, *limits, *coverage.list_columns()}
        features = store.open_dataset(stored.table, [name for name in columns if name in required_columns])
        hospitals = coverage.find_low_coverage_hospitals(features, where, study.scoring.min_input_coverage)

    def count_stays(names: list[str]) -> int:
        return stays.count_rows(filter=in_cohort & rule & ds.field("hospital_id").isin(names))

    hospitals = {
        hospital: inputs
        for hospital, inputs in hospitals.items()
        if (coverage and len(inputs) == (coverage.weights > 0).sum()) or count_stays([hospital]) >= _MIN_HOSPITAL_STAYS
    }
    for hospital, inputs in list(hospitals.items())[:_MAX_LISTED_HOSPITALS]:
        suffix = f", and {len(inputs) - _MAX_LISTED_INPUTS} more" * (len(inputs) > _MAX_LISTED_INPUTS)
        notes.append(
            f"{count_stays([hospital]):,} stays at hospital {hospital} are not scored: it lacks most of the model's "
            f"inputs ({', '.join(inputs[:_MAX_LISTED_INPUTS])}{suffix})."
        )
    if others := list(hospitals)[_MAX_LISTED_HOSPITALS:]:
        notes.append(
            f"{count_stays(others):,} stays at {len(others):,} more hospitals are not scored, for the same reason."
        )
    rule &= ~ds.field("hospital_id").isin(pa.array(list(hospitals), pa.string()))
    return Eligibility(rule, coverage, notes, compute_fingerprint(limits, list(hospitals)))


def get_population_limits(model: str, settings: Section, population: Population) -> dict[str, tuple[float, float]]:
    """Return, for each static that has one, the half-open interval within which a stay is scored."""
    limits = {name: (0.0, high) for name, high in get_model_class(model).get_upper_limits(settings).items()}
    for name, (low, high) in population.ranges.items():
        (fraction, amount), (_, published_high) = _MARGINS[name], limits.get(name, (0, math.inf))
        limits[name] = max(low * (1 - fraction) - amount, 0), min(high * (1 + fraction) + amount, published_high)
    return limits


def is_outside_limits(limits: dict[str, tuple[float, float]]) -> ds.Expression:
    """Return a filter for the rows with any static outside its half-open interval in `limits`. Nulls are inside."""
    is_excluded = ds.scalar(False)
    for name, (low, high) in limits.items():
        is_excluded |= is_outside(ds.field, name, low, high)
    return is_excluded


def describe_limits(name: str, low: float, high: float) -> str:
    quantity, _, unit = name.partition("_")
    return f"{quantity} {f'from {low:.3g} to ' * bool(low)}under {high:.3g} {unit}"
