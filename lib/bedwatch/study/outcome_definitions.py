"""The settings of an outcome that is defined by measurements. Their defaults are in conf/outcome_definitions.yaml."""

from typing import Literal, Self

from pydantic import Field, model_validator

from bedwatch.storage.blocks import OVERLAP_SECONDS, SIGNALS
from bedwatch.study.section import Section, add_setting, format_unknown_name

SEPSIS_DEFINITIONS = ("phoenix_sepsis", "sepsis3")
LIMIT_KEYS = ("below", "at_most", "above", "at_least")
_KEYS_BY_DEFINITION = {
    **dict.fromkeys(SEPSIS_DEFINITIONS, ("infection", "dysfunction", "onset_at")),
    "kdigo": ("min_stage", "neonatal"),
    "threshold": ("variable", "signal", *LIMIT_KEYS, "minutes", "fraction", "max_gap_minutes"),
}


class Infection(Section):
    """Suspected infection: a test and an antimicrobial. Its time is that of the earlier one."""

    treatment_within_hours: float = Field(ge=0, le=720)
    """The longest time from a test to a later dose."""
    test_within_hours: float = Field(ge=0, le=720)
    """The longest time from a dose to a later test."""
    second_dose_within_hours: float | None = Field(default=None, ge=0, le=720)
    """If set, an order of up to an hour counts only with another order within this time."""


class Dysfunction(Section):
    """Organ dysfunction: `min_points` of `score`, in a window around the suspected infection."""

    score: Literal["phoenix", "psofa", "pelod2", "nsofa", "sofa"]
    min_points: float = Field(gt=0)
    is_rise: bool = False
    """The points count from their lowest earlier value in the window."""
    hours_before: float = Field(ge=0, le=720)
    hours_after: float = Field(ge=0, le=720)


class DefinitionSettings(Section):
    definition: Literal["phoenix_sepsis", "sepsis3", "kdigo", "threshold"] | None = add_setting(None)

    infection: Infection | None = add_setting(None)
    dysfunction: Dysfunction | None = add_setting(None)
    onset_at: Literal["dysfunction", "infection", "earlier", "later"] | None = add_setting(None)

    min_stage: int = add_setting(1, ge=1, le=3)
    neonatal: bool = add_setting(False)

    variable: str | None = add_setting(None)
    signal: str | None = add_setting(None)
    """A monitor's signal, instead of a `variable`."""
    below: float | None = add_setting(None)
    at_most: float | None = add_setting(None)
    above: float | None = add_setting(None)
    at_least: float | None = add_setting(None)
    """A value is abnormal if it meets every limit that is set."""
    minutes: float = add_setting(0, ge=0, le=100_000)
    fraction: float = add_setting(1, gt=0, le=1)
    """The value is abnormal for at least this fraction of `minutes`."""
    max_gap_minutes: float | None = add_setting(None, gt=0, le=100_000)
    """A value holds until the next, for at most this long. By default 120, or a signal's sampling interval."""

    @property
    def score_name(self) -> str | None:
        """The entry of conf/severity_scores.yaml that the definition evaluates."""
        if self.definition == "kdigo":
            return "neonatal_kdigo" if self.neonatal else "kdigo"
        return self.dysfunction.score if self.dysfunction else None

    @model_validator(mode="after")
    def _validate_definition(self) -> Self:
        valid_keys = _KEYS_BY_DEFINITION.get(self.definition or "", ())
        for definition, keys in _KEYS_BY_DEFINITION.items():
            if invalid_keys := [key for key in keys if key in self.model_fields_set and key not in valid_keys]:
                raise ValueError(f"`{invalid_keys[0]}` needs `definition: {definition}`")
        if self.definition in SEPSIS_DEFINITIONS and not (self.infection and self.dysfunction and self.onset_at):
            raise ValueError(f"{self.definition} needs `infection`, `dysfunction` and `onset_at`")
        if self.definition == "threshold":
            self._validate_threshold()
        return self

    def _validate_threshold(self) -> None:
        if bool(self.variable) == bool(self.signal):
            raise ValueError("a threshold needs either `variable` or `signal`")
        if self.signal and self.signal not in SIGNALS:
            raise ValueError(format_unknown_name("signal", self.signal, SIGNALS))
        if self.signal and (self.max_gap_minutes or 0) * 60 > OVERLAP_SECONDS:
            raise ValueError(f"`max_gap_minutes` of a signal is at most {OVERLAP_SECONDS // 60}")
        upper_limits = [limit for limit in (self.below, self.at_most) if limit is not None]
        lower_limits = [limit for limit in (self.above, self.at_least) if limit is not None]
        if not (upper_limits or lower_limits):
            raise ValueError(f"a threshold needs a limit: {', '.join(LIMIT_KEYS)}")
        if upper_limits and lower_limits and max(lower_limits) > min(upper_limits):
            raise ValueError("no value meets all of the threshold's limits; for either of two, define two outcomes")
