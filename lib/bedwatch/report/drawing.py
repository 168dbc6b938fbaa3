"""Shared chart style and rendering. Labels are escaped in the SVG and never parsed as mathtext."""

import io
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import polars as pl
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Style = dict[str, Any]
COLOURS = ["#1f5fa8", "#d1731f", "#2f8a5c", "#8a4fa3", "#b3324a", "#1a9aa8", "#7a6a2a", "#555c66"]
ALARM_COLOUR, GREY = "#b3324a", "#8b94a1"
_LEGEND_WIDTH_CHARS = 66
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "bedwatch",
    "text.parse_math": False,
    "font.size": 10,
    "font.family": "sans-serif",
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "axes.titley": 1,  # otherwise each drawing measures the axes to position a title
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.markersize": 4,
}


def apply_style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


def drop_ties(curve: pl.DataFrame) -> pl.DataFrame:
    """Keep the highest sensitivity of each threshold: with tied scores, several sensitivities map to one."""
    return curve.filter((pl.col("value") != pl.col("value").shift(-1)).fill_null(True))


def draw_roc(axes: Axes, curves: Iterable[tuple[pl.DataFrame, Style]]) -> None:
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    for rows, style in curves:
        if len(rows := drop_ties(rows)):
            axes.plot([0, *rows["value"], 1], [0, *rows["point"], 1], **style)
    axes.set(xlabel="False-positive rate", ylabel="Sensitivity")


def draw_by_hour(axes: Axes, curves: Iterable[tuple[pl.DataFrame, Style]]) -> None:
    for rows, style in curves:
        if len(rows := rows.drop_nulls("period")) > 1:
            (line,) = axes.plot(hours := rows["hours"], rows["value"], ".-", **style)
            axes.fill_between(hours, rows["low"], rows["high"], color=line.get_color(), alpha=0.12, linewidth=0)
    axes.set_xlabel("Hours since the stay's start")


def to_svg(figure: Figure) -> Markup:
    figure.savefig(buffer := io.StringIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return Markup(buffer.getvalue()[buffer.getvalue().index("<svg") :])


def render_charts(plotters: dict[str, Callable[[Axes], None]]) -> dict[str, Markup]:
    """Render each of `plotters` to SVG, keyed by caption. Charts without a labelled series are omitted."""
    charts = {}
    with apply_style():
        for caption, draw in plotters.items():
            figure = Figure((4.5, 3.4))
            draw(axes := figure.add_subplot())
            if labels := axes.get_legend_handles_labels()[1]:
                column_count = max(1, _LEGEND_WIDTH_CHARS // (max(map(len, labels)) + 6))
                axes.set_position((0.18, 0.15, 0.79, 0.81 - 0.058 * -(-len(labels) // column_count)))
                axes.legend(loc="lower left", bbox_to_anchor=(-0.12, 1), ncols=column_count, columnspacing=1)
                axes.locator_params(axis="x", nbins=6)
                charts[caption] = to_svg(figure)
    return charts
