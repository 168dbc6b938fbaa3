"""The base class of every settings block."""

import difflib
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator


def format_unknown_name(category: str, name: str, valid_names: Iterable[str]) -> str:
    """Return an error message for `name` that suggests the closest of `valid_names`, or else lists them."""
    choices = sorted(valid_names)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.4)
    hint = f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(choices)}"
    return f"unknown {category} '{name}'; {hint}"


def add_setting(default: Any, **constraints: Any) -> Any:
    """Declare a field added after a release. It is not serialized at its `default`, so fingerprints stay valid."""
    return Field(default=default, exclude_if=lambda value: value == default, **constraints)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, value: Any) -> Any:
        if isinstance(value, dict):
            for key in value:
                if key not in cls.model_fields:
                    raise ValueError(format_unknown_name("key", str(key), cls.model_fields))
        return value
