"""The settings of `bedwatch monitor`."""

from pydantic import Field

from bedwatch.study.section import Section


class Monitoring(Section):
    """The window that `bedwatch monitor` evaluates, and the limits past which it fails."""

    window_days: float = Field(default=90, gt=0, le=36_500)
    outcome_delay_days: float | None = Field(default=None, ge=0, le=365)
    """The time until an outcome or a disposition is in the extracts. By default 7 for a sepsis definition, else 1."""
    min_auroc: float | None = Field(default=None, ge=0, le=1)
    """By default `report.least_auroc`."""
    calibration_within: float | None = Field(default=None, gt=0)
    """By default `report.calibration_within`."""
    max_alarms_per_100_patient_days: float | None = Field(default=None, gt=0)
    """By default 1.5 times the budget that the model's threshold was set for, if it had one."""
    max_drift: float | None = Field(default=None, gt=0)
    """The population stability index of the risk, and of each input. By default 0.25."""
    min_input_coverage: float | None = Field(default=None, ge=0, le=1)
    """The mean of the scores' `input_coverage`. By default `scoring.min_input_coverage`."""
    max_hours_since_last_score: float = Field(default=48.0, gt=0)
