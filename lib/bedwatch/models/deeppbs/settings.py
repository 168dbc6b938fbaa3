"""The settings under `models.deeppbs` and `models.step_dnn`. The defaults are the paper's unless said otherwise."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from bedwatch.models.common.infants import StreamSettings

ImputerName = Literal["mean", "median", "mode", "tree", "bayesian_ridge", "multiple"]


class RecipeSettings(StreamSettings):
    imputer: ImputerName = "bayesian_ridge"
    dropout: float = Field(default=0.1, ge=0, lt=1)
    learning_rate: float = Field(default=0.5, gt=0)
    weight_decay: float = Field(default=3e-7, ge=0)
    batch_size: PositiveInt = 6
    epochs: PositiveInt = 60
    folds: int = Field(default=4, ge=2, le=20)
    sweep: dict[str, list[Any]] = {}
    """Values to try, for one setting after another, each time keeping the best so far."""

    @model_validator(mode="before")
    @classmethod
    def _drop_parallel(cls, values: Any) -> Any:
        """`parallel` is a documented setting that no longer has an effect."""
        return (
            {key: value for key, value in values.items() if key != "parallel"} if isinstance(values, dict) else values
        )

    @model_validator(mode="after")
    def _validate_sweep(self) -> Self:
        for name, values in self.sweep.items():
            for value in values:
                self.with_value(name, value)
        return self

    def with_value(self, name: str, value: Any) -> Self:
        if name == "folds" or name in StreamSettings.model_fields:
            raise ValueError(f"the {name} cannot be swept")
        return self.model_validate(self.model_dump() | {"sweep": {}, name: value})


class DeepPbsSettings(RecipeSettings):
    hidden: PositiveInt = 64
    highway_layers: PositiveInt = 1
    cnn_layers: PositiveInt = 1
    beta: float = Field(default=1, ge=0)
    """The weight of the detection loss."""
    context_blocks: int = Field(default=2, ge=1, le=16)
    """Not in the paper: a prospective score sees its own 6-hour block so far, and this many before it."""


class StepDnnSettings(RecipeSettings):
    batch_size: PositiveInt = 128
    epochs: PositiveInt = 10
