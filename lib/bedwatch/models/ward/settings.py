"""The settings under `models.ward_ann`."""

from pydantic import Field, PositiveInt

from bedwatch.models.ward.sets import WardSettings


class WardAnnSettings(WardSettings):
    hidden: list[PositiveInt] = Field(default=[128, 128, 64], min_length=1)
    dropout: float = Field(default=0.3, ge=0, lt=1)
    learning_rate: float = Field(default=1e-4, gt=0)
    steps: PositiveInt = 10_000
    """The maximum number of updates. Training stops early when the validation loss stops falling."""
    batch_size: int = Field(default=256, ge=16)
    folds: int = Field(default=4, ge=2, le=20)
