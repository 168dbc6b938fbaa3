"""The settings under `models.cim`."""

from typing import Literal

from pydantic import Field, PositiveInt

from bedwatch.models.interface import TargetSettings
from bedwatch.study.section import add_setting

MIN_CLASS_SIZE = 5
"""The patients of each outcome that a fit needs."""


class CimSettings(TargetSettings):
    target: Literal["auto", "death", "care"] = "auto"
    """What the index learns: the outcome, or intensive against ward care. With ward patients, `auto` tries both."""
    last_hour: float = Field(default=180, gt=0)
    """Periods up to this hour get their own network and calibrator. Later ones use the last."""
    hidden: list[PositiveInt] = Field(default=[32, 32, 32], min_length=1)
    """The widths of the ReLU layers."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    input_dropout: float = Field(default=0.25, ge=0, lt=1)
    l2: float = Field(default=7, ge=0)
    """The L2 penalty is this over the number of training deaths, up to 0.06: small cohorts need a stronger one."""
    learning_rate: float = Field(default=0.001, gt=0)
    batch_size: int = Field(default=512, ge=16)
    common_steps: PositiveInt = 800
    """The maximum number of updates on all periods together."""
    period_steps: int = Field(default=60, ge=0)
    """The maximum number of fine-tuning updates for each period."""
    folds: int = Field(default=5, ge=2, le=20)
    """Each period has this many networks, so that every training patient has one that never saw them."""
    fewest_deaths: PositiveInt = 10
    """A period with fewer cases or controls keeps the common network and the pooled calibration."""
    most_moments: int = add_setting(1_500_000, ge=1000)
    """The maximum number of time steps to train on. A larger table is sampled by stay, which bounds memory."""
