"""The settings under `models.preterm_forest`."""

from pydantic import Field, PositiveInt

from bedwatch.models.common.infants import StreamSettings


class ForestSettings(StreamSettings):
    depths: list[PositiveInt] = Field(default=[2, 4, 8, 12], min_length=1)
    trees: list[PositiveInt] = Field(default=[25, 50, 100, 200], min_length=1)
    """The grid to search."""
    folds: int = Field(default=5, ge=2, le=20)
    rows_a_tree: PositiveInt = 10_000
    """The size of a tree's bootstrap sample. Rows 10 seconds apart are nearly copies, so more add only time."""
    keep_predictions: bool = Field(default=False, exclude=True)
    """Also write every 10-second prediction, to `forest_predictions`."""
