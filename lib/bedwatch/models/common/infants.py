"""What the preterm models share: static features and labelled 5-minute steps."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, ClassVar, Literal

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch.features.stream_tables import flatten_steps
from bedwatch.labels import make_second_keys
from bedwatch.models.common.attribution import Contribution, describe_category, describe_static
from bedwatch.models.common.cases import count_cases, validate_class_counts
from bedwatch.models.interface import Model, Target, TargetSettings, TrainingRows
from bedwatch.schemas import DEATH
from bedwatch.study.section import Section, add_setting
from bedwatch.study.settings import Study
from bedwatch.study.splits import assign_folds

HORIZON_HOURS = 6
PUBLISHED_TARGET = Target(horizon_hours=HORIZON_HOURS)
"""The published protocols apply to this target only."""
PUBLISHED_HOURS = 80
"""The papers keep each recording's last 80 hours, or ask for that many."""
STATIC_COLUMNS = ["gestation_weeks", "birth_weight_g", "sex", "race"]
PRETERM_LIMITS = {"gestation_weeks": 32.0, "age_years": 1.0}
RACES = ("white|caucasian", "black|african", "asian")
"""All others, and unknown, are a fourth group."""
_CATEGORIES = {"sex": ("female", "male"), "race": ("white", "black", "Asian")}
"""The display label of each code of `read_statics`."""


class StaticSettings(Section):
    statics: list[Literal["gestation_weeks", "birth_weight_g", "sex", "race", "age_years"]] = add_setting(
        STATIC_COLUMNS
    )
    """The static inputs. Without `gestation_weeks`, the model is not limited to preterm infants."""


class StreamSettings(StaticSettings, TargetSettings):
    outcomes: list[str] = add_setting([DEATH], min_length=1)
    horizon_hours: float = add_setting(HORIZON_HOURS, gt=0)
    """The model predicts any of `outcomes` within this many hours."""


class InfantModel(Model):
    required_statics: ClassVar[tuple[str, ...]] = ("gestation_weeks", "birth_weight_g")
    upper_limits = PRETERM_LIMITS
    follows_alert_rule = True

    @classmethod
    def target(cls, settings: Any) -> Target:
        return super().target(settings) if isinstance(settings, StreamSettings) else PUBLISHED_TARGET

    @classmethod
    def list_required_statics(cls, settings: Any) -> tuple[str, ...]:
        if not isinstance(settings, StaticSettings):
            return cls.required_statics
        return tuple(name for name in (*cls.required_statics, "age_years") if name in settings.statics)

    @classmethod
    def get_upper_limits(cls, settings: Any) -> dict[str, float]:
        is_general = isinstance(settings, StaticSettings) and "gestation_weeks" not in settings.statics
        return {} if is_general else cls.upper_limits


def list_static_columns(names: Collection[str]) -> list[str]:
    """Return the columns of `read_statics`: always the papers' four, so that their positions are fixed."""
    return STATIC_COLUMNS + ["age_years"] * ("age_years" in names)


def read_statics(features: pa.Table, names: Collection[str] = STATIC_COLUMNS) -> np.ndarray:
    """Return [row, (gestation, weight, male, race group, any age)]. NaN is missing, or not among `names`."""
    groups = (pl.when(pl.col("race").str.contains(f"(?i){pattern}")).then(group) for group, pattern in enumerate(RACES))
    rows = pl.DataFrame(features.select(list_static_columns(names)))
    numbers = rows.with_columns(sex=pl.col("sex") == "male", race=pl.coalesce(*groups, len(RACES)))
    return np.where([name in names for name in rows.columns], numbers.cast(pl.Float64).to_numpy(), np.nan)


def encode_statics(statics: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return [row, 8 or 9]: gestation and weight centred on `means`, indicators of sex and race, and any log age."""
    sizes = np.nan_to_num((statics[:, :2] - means[:2]) / [2.3, 280])
    age = np.nan_to_num(np.log1p(statics[:, 4:]) - np.log1p(means[4:]))
    return np.column_stack([sizes, statics[:, 2:3] == [0, 1], statics[:, 3:4] == np.arange(len(RACES) + 1), age])


def list_encoded_inputs(names: Collection[str]) -> list[int]:
    """Return, for each column of `encode_statics`, the index of its column of `read_statics`."""
    return [0, 1, 2, 2, *[3] * (len(RACES) + 1), *[4] * ("age_years" in names)]


def encode_reference_statics(means: np.ndarray, race_fractions: np.ndarray, names: Collection[str]) -> np.ndarray:
    """Return the `encode_statics` of an infant with the training `means` and `race_fractions`."""
    sex = np.array([1 - means[2], means[2]]) * ("sex" in names)
    return np.concatenate([[0, 0], sex, race_fractions * ("race" in names), [0] * ("age_years" in names)])


def compute_race_fractions(steps: pl.DataFrame) -> np.ndarray:
    """Return the fraction of the stays of `steps` in each race group."""
    race = steps.unique("stay", maintain_order=True)["statics"].to_numpy()[:, 3:4]
    return (race == np.arange(len(RACES) + 1)).mean(0)


def describe_statics(names: Collection[str], attributions: np.ndarray, statics: np.ndarray) -> Iterator[Contribution]:
    """Yield the contributions of the inputs `names`. Both arrays are [column of `read_statics`, score]."""
    for name, attribution, value in zip(list_static_columns(names), attributions, statics, strict=True):
        if name not in names:
            continue
        if categories := _CATEGORIES.get(name):
            yield from describe_category(
                name, attribution, categories, [value == code for code in range(len(categories))]
            )
        else:
            yield describe_static(name, attribution, value)


def compute_column_means(values: np.ndarray) -> np.ndarray:
    """Return each column's mean without NaNs, or 0 for a column that has no values."""
    return np.nansum(values, 0, np.float64) / np.maximum((~np.isnan(values)).sum(0), 1)


def compute_static_means(steps: pl.DataFrame) -> np.ndarray:
    """Return the means of the static features over the stays of `steps`."""
    return compute_column_means(steps.unique("stay", maintain_order=True)["statics"].to_numpy())


def read_labelled_steps(
    source: TrainingRows,
    study: Study,
    folds: int,
    columns: Iterable[str] = (),
    statics: Collection[str] = STATIC_COLUMNS,
    with_context: bool = False,
) -> pl.DataFrame:
    """Return the labelled steps, sorted by stay and time, with `columns`, `statics`, `fold` and `to_end`.

    `with_context` adds the steps without a label that precede one with, such as those in an episode.
    Raises BedwatchError if there are too few patients of either class.
    """
    column_names = ["stay", "patient_id", "died", *columns]
    parts = []
    for batch in source.batches(["steps", *list_static_columns(statics), *columns]):
        row, second = flatten_steps(batch)
        rows = pl.DataFrame(batch.select(column_names)).with_columns(
            statics=read_statics(batch, statics), fold=assign_folds(batch["patient_id"], study.split, folds)
        )
        label = source.labels.at(batch["stay"].to_numpy()[row], second / 3600)["label"]
        parts.append(rows[row].with_columns(label, second=second))
    schema = {"stay": pl.UInt32, "second": pl.Int32, "patient_id": pl.String, "label": bool, "died": bool}
    steps, has_label = pl.concat(parts) if parts else pl.DataFrame(schema=schema), pl.col("label").is_not_null()
    last_labelled = pl.col("second").filter(has_label).max().over("stay")
    steps = steps.filter(pl.col("second") <= last_labelled if with_context else has_label)
    if source.labels.target.outcomes == (DEATH,):
        died, survived = (steps.filter(rule)["patient_id"].n_unique() for rule in (pl.col("label"), ~pl.col("died")))
        validate_class_counts(died, survived, "a monitored death")
    else:
        count_cases(steps, "the outcome")
    to_end = (pl.col("second").max().over("stay") - pl.col("second")) / 3600
    return steps.sort("stay", "second").with_columns(
        hours=pl.col("second") / 3600, to_end=to_end, patient=pl.col("patient_id").rank("dense")
    )


def locate_steps(keys: np.ndarray, stay: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each (`stay`, `second`) in the sorted `keys`, and whether it is present."""
    step_key = make_second_keys(stay, second)
    index = np.minimum(np.searchsorted(keys, step_key), len(keys) - 1)
    return index, keys[index] == step_key


def count_cohort(steps: pl.DataFrame, target: Target = PUBLISHED_TARGET) -> dict[str, Any]:
    if target.outcomes != (DEATH,):
        return count_cases(steps, "the outcome")[0]
    return {"stays": steps["stay"].n_unique(), "deaths": steps.filter("died")["stay"].n_unique()}
