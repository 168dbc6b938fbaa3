"""The settings under `models.ensemble`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from bedwatch.models.interface import TargetSettings
from bedwatch.study.section import add_setting

Learner = Literal["additive", "trees", "random_trees", "network"]
_PriorWeight = Annotated[float, Field(ge=0, le=10)]
PriorWeights = dict[str, tuple[_PriorWeight, _PriorWeight]]


class EnsembleSettings(TargetSettings):
    features: Literal["period_features", "vital_sets", "sepsis_features", "rolling_features", "segments"] = (
        "period_features"
    )
    short_hours: float = Field(default=6, gt=0, le=720)
    long_hours: float = Field(default=24, gt=0, le=720)
    """The lengths of the two trailing windows that are summarised in addition to the whole stay."""
    whole_stay: bool = add_setting(True)
    """Whether the elapsed time and the whole stay's summaries are inputs. They can identify a few long stays."""
    learners: list[Learner] | None = Field(default=None, min_length=1)
    """The candidates for the blend. By default, those that help with the cohort's number of cases."""
    priors: PriorWeights = add_setting({})
    """How strongly [low, high] values of an input suggest the outcome. They override conf/risk_priors.yaml."""
    default_priors: bool = add_setting(True)
    """Whether that file applies. It suits outcomes that are a deterioration."""
    most_trees: PositiveInt = 1200
    """The maximum for each tree learner. Boosting stops early when the validation loss stops falling."""
    max_leaves: int = add_setting(31, ge=2, le=256)
    """The maximum for each tree."""
    networks: PositiveInt = 3
    """The number of recurrent networks to average."""
    epochs: PositiveInt = 6
    most_rows: int = Field(default=150_000, ge=1000)
    """A learner takes a sample of this size from a larger cohort, favouring the cases."""
    folds: int | None = Field(default=None, ge=2, le=20)
    """By default 5, or 3 from 300 cases on."""
    most_moments: int = add_setting(1_500_000, ge=1000)
    """The maximum number of time steps to train on. A larger table is sampled by stay, which bounds memory."""
