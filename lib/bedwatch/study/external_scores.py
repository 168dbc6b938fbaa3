"""The settings of a score that another system computed, such as a vendor's."""

from typing import Literal, Self

from pydantic import Field, model_validator

from bedwatch.study.mapping import BaseSource
from bedwatch.study.patterns import Column, Columns, Condition

Scale = Literal["probability", "percent", "points"]
FULL_SCALES = {"probability": 1, "percent": 100}
"""The value that means certainty, on each scale that has one."""
SOURCE_PREFIX = "external_scores."


class ScoreFile(BaseSource):
    """The settings that determine an external score's rows. A change to them repeats the ingest."""

    path: str = Field(min_length=1)
    """A file, a Delta table, a directory of files or a table's name: under the data directory, absolute, or a URL."""
    stay: Column
    hospital: Column | None = None
    hospital_id: str | None = None
    """The default for rows without a hospital id."""
    time: Columns = []
    """When staff could see the score: the latest of these."""
    offsets: Literal["seconds", "minutes", "hours", "days"] | None = None
    """`time` is a number of this unit since the stay's start."""
    at_hours: float | None = Field(default=None, ge=0, le=100_000)
    """Instead of `time`, for one score per stay: it is available this long after the stay's start."""
    score: Column
    scale: Scale | None = None
    """By default a probability if every score is from 0 to 1, and otherwise points."""
    blanks: Condition = {}
    """Sentinel values that mean null, such as -1."""
    only: Condition = {}
    """Keeps the rows where all of these match."""
    unless: Condition = {}
    """Leaves out the rows where any of these matches."""
    midnight_is_a_date: bool = False
    """The file has 00:00:00 for an unknown time, which is then taken as the day's end."""
    beyond_stays: bool = False
    """It also covers time outside the stays, so many such rows do not indicate a wrong time zone or unit."""
    optional: bool = False
    """An extract may lack it."""

    @model_validator(mode="after")
    def _validate_time(self) -> Self:
        if bool(self.time) == (self.at_hours is not None):
            raise ValueError(
                "give either `time`, the column with the time at which a score was available, or `at_hours`"
            )
        return self

    def list_file_columns(self) -> list[str]:
        columns = [self.stay, self.hospital, *self.time, self.score, *self.blanks, *self.only, *self.unless]
        return list(dict.fromkeys(filter(None, columns)))


class ExternalScore(ScoreFile):
    threshold: float | None = None
    """A score at or beyond this, on the file's scale, is an alert. Without it, nothing alerts."""
    lower_is_worse: bool = False
    """Fewer points mean more risk."""
    outcomes: list[str] | None = Field(default=None, min_length=1)
    horizon_hours: float | None = Field(default=None, gt=0)
    """What it predicts. With neither, the target of the study's first model, or else death in hospital."""

    @model_validator(mode="after")
    def _validate_direction(self) -> Self:
        if self.lower_is_worse and self.scale in FULL_SCALES:
            raise ValueError(f"`lower_is_worse` is for points, and `scale` is {self.scale}")
        return self

    def to_score_file(self) -> ScoreFile:
        return ScoreFile.model_construct(**{name: getattr(self, name) for name in ScoreFile.model_fields})

    def get_source_name(self, name: str) -> str:
        """Return its name in the file manifest. It has `path`, so a former path's files do not count as missing."""
        return f"{SOURCE_PREFIX}{name} {self.path}"
