"""A table's mapping, inferred from its column names and values. An undetermined key is marked for the user."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from bedwatch.onboarding.profiles import Profile
from bedwatch.study.loading import PLACEHOLDER

ID_SUFFIX = "_?(id|key|no|nr|num|number)$"
STAY_IDS = (
    f"(encounter|enc|stay|admission|hadm|visit|hospitali[sz]ation|case|episode|spell){ID_SUFFIX}",
    "^(pat_enc_)?csn|^(encounter|stay|visit|admission)$",
)
_HOSPITALS = (f"^(hospital|site|facility|centre|center)({ID_SUFFIX}|_code$|_name$|$)",)
END_RE = "stop|end|discontinu|disch|out|left"
OFFSET_RE = "offset|(^|_)(minutes?|hours?)(_|$)"


@dataclass
class InferredMapping:
    """The YAML keys of a table's mapping, each with an optional comment."""

    keys: dict[str, Any] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    variables: list[str] = field(default_factory=list)

    def set_key(self, key: str, value: Any, comment: str = "") -> None:
        if value or comment:
            self.keys[key], self.comments[key] = value or None, comment

    def require_key(self, key: str, value: Any, question: str) -> None:
        self.set_key(key, value or PLACEHOLDER, "" if value else question)


def to_regex(values: list[str]) -> str:
    escaped = (re.sub(r"([\\.^$*+?{}[\]|()])", r"\\\1", " ".join(value.split())) for value in values)
    return f"^({'|'.join(dict.fromkeys(escaped))})$"


def format_list(values: Collection[str], limit: int = 8) -> str:
    return ", ".join(list(values)[:limit]) + ", ..." * (len(values) > limit)


def drop_stay_times(times: list[str]) -> list[str]:
    """Exclude the time columns of the patient or the stay, which a flat file repeats in each row."""
    return [name for name in times if not re.search("birth|dob|dod|death|died|^adm(?!in)|admit|admiss|disch", name)]


def make_mapping(table: Profile, holds: str, stay: str) -> tuple[InferredMapping, list[str]]:
    """Return a mapping with the keys that all tables have, and the table's time or offset columns."""
    mapping, times = InferredMapping(), table.find_columns("", "time")
    mapping.set_key("holds", holds)
    mapping.set_key("stay", stay)
    mapping.set_key("hospital", table.find_column(*_HOSPITALS))
    if holds != "stays" and table.rows[stay].is_null().mean() > 0.05:  # type: ignore[operator]
        mapping.set_key("only", {stay: "."}, "many rows belong to no stay")
    offsets = [name for name in table.find_columns(OFFSET_RE, "number") if "age" not in name.split("_")]
    if not times and (times := offsets):
        units = (unit for unit in ("minutes", "hours") if all(unit[:-1] in name for name in times))
        mapping.require_key("offsets", next(units, None), "the unit of its times: seconds, minutes, hours or days")
    return mapping, times
