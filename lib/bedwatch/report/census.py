"""The census page: a self-contained file whose only script sorts, filters and reloads it."""

import base64
import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl
from markupsafe import Markup

from bedwatch.report.census_rows import TREND_HOURS, StalenessLimits
from bedwatch.report.formatting import format_reason
from bedwatch.report.templating import create_environment
from bedwatch.schemas import HOURS_PER_YEAR

_SPARKLINE_WIDTH, _SPARKLINE_HEIGHT = 100, 30
_MAX_STEADY_RATIO, _MAX_STEADY_THRESHOLD_FRACTION = 1.2, 0.1


@dataclass(frozen=True)
class Census:
    rows: pl.DataFrame
    """The result of `build_census_rows`."""
    title: str
    now: datetime
    """The reference time, in the zone in which to show it."""
    is_as_of: bool
    is_simulated: bool
    model: str
    model_version: str
    target: str
    threshold: float | None
    limits: StalenessLimits
    severity_labels: dict[str, str]
    temperature_unit: str
    notes: list[str]
    unlocated_count: int
    """In the census of one unit: the patients who are not listed because their unit is unknown."""

    def count_rows(self, flag_column: str) -> int:
        return int(self.rows[flag_column].sum())


def render_census(census: Census, generator: str) -> str:
    """Return the HTML. `generator` is the content of its `<meta name="generator">`."""
    environment = create_environment()
    environment.filters |= {"format_risk": format_risk, "format_duration": format_duration, "format_age": format_age}
    assert environment.loader
    script = environment.loader.get_source(environment, "census.js")[0]
    return environment.get_template("census.html.jinja").render(
        census=census,
        generator=generator,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        format_reason=format_reason,
        build_sparkline=build_sparkline,
        classify_trend=classify_trend,
        TREND_HOURS=TREND_HOURS,
        HOURS_PER_YEAR=HOURS_PER_YEAR,
    )


def format_risk(risk: float) -> str:
    """Format a probability as a percentage, which is never rounded to 0% or 100%."""
    if risk < 0.00005 or risk >= 0.995:
        return ">99%" if risk > 0.5 else "<0.01%"
    return f"{risk:.{2 if risk < 0.00995 else 1 if risk < 0.0995 else 0}%}"


def format_duration(hours: float) -> str:
    if (minutes := round(hours * 60)) < 60:
        return f"{minutes} min"
    return f"{round(hours, 1 if hours < 10 else 0):g} h" if hours < 48 else f"{int(hours // 24):,} days"


def format_age(years: float) -> str:
    if years >= 2:
        return f"{int(years)} y"
    days = round(years * 365.25, 3)
    return f"{int(round(years * 12, 3))} mo" if days >= 61 else f"{int(days)} d"


def classify_trend(first_risk: float, last_risk: float, threshold: float | None) -> str:
    """Return `rising` or `falling` if the change is large both as a ratio and beside `threshold`; else `steady`."""
    low, high = sorted((first_risk, last_risk))
    if high <= low * _MAX_STEADY_RATIO or high - low <= (threshold or 0) * _MAX_STEADY_THRESHOLD_FRACTION:
        return "steady"
    return "rising" if last_risk > first_risk else "falling"


def build_sparkline(trend: list[dict[str, float]], threshold: float | None) -> dict[str, Any]:
    """Return the SVG coordinates of the risks in `trend` and of `threshold`, on an axis from 0 to the highest.

    The right edge is the reference time, and the left edge is TREND_HOURS before it.
    """
    max_risk = max(threshold or 0, *(point["risk"] for point in trend)) or 1

    def to_y(risk: float) -> float:
        return round(_SPARKLINE_HEIGHT * (1 - risk / max_risk), 1)

    points = [
        (round(_SPARKLINE_WIDTH * (1 - point["hours_ago"] / TREND_HOURS), 1), to_y(point["risk"])) for point in trend
    ]
    return {
        "view_box": f"0 -4 {_SPARKLINE_WIDTH + 4} {_SPARKLINE_HEIGHT + 8}",
        "width": _SPARKLINE_WIDTH,
        "points": points,
        "threshold_y": None if threshold is None else to_y(threshold),
    }
