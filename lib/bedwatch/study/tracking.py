"""The settings under `mlflow`."""

from pydantic import Field

from bedwatch.study.section import Section


class MlflowSettings(Section):
    tracking_uri: str | None = Field(default=None, min_length=1, repr=False)
    """Logs each fit's settings, metrics and report to this MLflow tracking server."""
    experiment: str | None = Field(default=None, min_length=1)
    """The experiment's name; by default `bedwatch-` and the study's name."""
