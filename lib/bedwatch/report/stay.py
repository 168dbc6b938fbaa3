"""One stay: its risk above its vital signs, with the alerts, their reasons, any turning points and the outcome."""

import textwrap
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow.dataset as ds
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bedwatch.errors import BedwatchError
from bedwatch.report.drawing import ALARM_COLOUR, COLOURS, GREY, Style
from bedwatch.report.formatting import format_reason
from bedwatch.schemas import STAY_KEY, TURNING_POINTS
from bedwatch.statistics.alarms import mark_alarms
from bedwatch.storage.runs import get_last_run
from bedwatch.storage.scans import read_matching_rows
from bedwatch.storage.tables import TableStore
from bedwatch.study.section import format_unknown_name
from bedwatch.study.settings import Alerts

_PANELS = (
    ("heart_rate",),
    ("respiratory_rate",),
    ("mean_pressure", "cuff_mean_pressure", "systolic_pressure", "cuff_systolic_pressure"),
    ("spo2", "sao2"),
    ("temperature",),
)
"""Each panel plots whichever of its variables, charted or monitored, has the most values."""
_MAX_EXPLAINED_ALARMS, _REASONS_PER_ALARM, _MAX_ALARM_MARKERS, _MAX_POINT_MARKERS = 3, 3, 400, 150


@dataclass(frozen=True)
class StayChart:
    model: str
    scores: pl.DataFrame
    reasons: pl.DataFrame
    turning_points: pl.DataFrame
    outcomes: pl.DataFrame
    series: dict[str, dict[str, Any]]
    study: dict[str, Any]
    threshold: float | None

    @classmethod
    def read(cls, store: TableStore, stay_id: str, hospital_id: str | None = None, model: str | None = None) -> Self:
        where = ds.field("stay_id") == stay_id
        where &= ds.field("hospital_id").is_valid() if hospital_id is None else ds.field("hospital_id") == hospital_id
        hospitals = store.read_table("stays", STAY_KEY, where)["hospital_id"].to_pylist()
        if len(hospitals) != 1:
            ambiguous = f"hospitals {', '.join(sorted(hospitals))} each have that stay; choose with --hospital"
            raise BedwatchError(ambiguous if hospitals else "there is no such stay")
        scores = pl.DataFrame(read_matching_rows(store.open_dataset("scores"), None, where)).sort("hours")
        if scores.is_empty():
            raise BedwatchError("that stay has no scores")
        models = set(scores["model"])
        if model and model not in models:
            raise BedwatchError(f"for that stay: {format_unknown_name('model', model, models)}")
        score_run = get_last_run(store, "score", model or min(models))
        assert score_run
        model = model or next((name for name in score_run.study["models"] if name in models), score_run.subject)
        score_run, by_model = get_last_run(store, "score", model) or score_run, where & (ds.field("model") == model)
        reasons, turning_points = (
            pl.DataFrame(
                read_matching_rows(store.open_dataset(name), None, by_model) if store.has_table(name) else None
            )
            for name in ("reasons", TURNING_POINTS)
        )
        return cls(
            model,
            scores.filter(model=model),
            reasons,
            turning_points,
            pl.DataFrame(store.read_table("outcomes", where=where)),
            {
                series["variable"]: series
                for series in read_matching_rows(store.open_dataset("records"), ["series"], where)["series"][0].as_py()
            },
            score_run.study,
            score_run.counts.get("threshold"),
        )

    def draw_figure(self, title: str = "") -> Figure:
        """Call this, and save the figure, inside `apply_style`."""
        hours, alert = self.scores["hours"].to_numpy(), self.scores["alert"].to_numpy()
        silence_hours = Alerts.model_validate(self.study["alerts"]).silence_hours
        alarm_rows = self.scores.filter(mark_alarms(np.zeros(len(hours), np.uint32), hours, alert, silence_hours))
        explained = alarm_rows.head(_MAX_EXPLAINED_ALARMS if len(self.reasons) else 0)
        variables, lines = self._select_variables(), self._format_notes(explained["hours"])

        bottom, top = 0.5 + 0.17 * len(lines), 0.4 if title else 0.1
        detector_panel_count = min(len(self.turning_points), 1)
        heights = [2.7] + [1] * (detector_panel_count + len(variables))
        figure = Figure((9, height := 1.7 + 0.62 * len(heights[1:]) + bottom + top))
        grid = {"left": 0.07, "right": 0.83, "bottom": bottom / height, "top": 1 - top / height, "hspace": 0.18}
        subplots = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights, gridspec_kw=grid)
        panels = subplots[:, 0]
        figure.text(0.06, 1 - 0.1 / height, title, va="top", weight="bold")
        figure.text(0.06, 0.03 / height, "\n".join(lines), va="bottom", size=9)
        self._draw_risk(panels[0], alarm_rows.head(_MAX_ALARM_MARKERS), explained)
        if detector_panel_count:
            self._draw_turning_points(panels[0], panels[1], alarm_rows["hours"])
        for axes, name in zip(panels[1 + detector_panel_count :], variables, strict=True):
            self._draw_variable(axes, name)
        for axes in panels:
            self._draw_outcomes(axes)
        panels[0].legend(loc="upper left", bbox_to_anchor=(1, 1))
        panels[-1].set_xlabel("Hours since the stay's start")
        return figure

    def _draw_risk(self, axes: Axes, alarm_rows: pl.DataFrame, explained: pl.DataFrame) -> None:
        hours, risk, alert = (self.scores[name].to_numpy() for name in ("hours", "risk", "alert"))
        axes.plot(hours, risk, ".-" if len(hours) < _MAX_POINT_MARKERS else "-", label=f"{self.model} risk")
        if self.threshold is not None:
            axes.axhline(self.threshold, linestyle="--", linewidth=1, color=GREY, label="threshold")
        if len(alarm_rows):
            axes.plot(hours, np.where(alert, risk, np.nan), color=ALARM_COLOUR)
            axes.plot(alarm_rows["hours"], alarm_rows["risk"], "^", color=ALARM_COLOUR, markersize=7, label="alarm")
        for number, point in enumerate(explained.select("hours", "risk").rows(), 1):
            axes.annotate(str(number), point, (0, 7), textcoords="offset points", ha="center", color=ALARM_COLOUR)
        axes.set_ylim(0, 1.2 * max(risk.max(), self.threshold or 0))
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    def _draw_turning_points(self, risk_axes: Axes, axes: Axes, alarm_hours: pl.Series) -> None:
        """Plot the detector's probability on `axes`. Mark each turning point that is detected, or an alarm's."""
        rows, colour = self.turning_points.sort("hours"), COLOURS[3]
        axes.plot(rows["hours"], rows["probability"], color=colour, linewidth=0.8)
        axes.fill_between(rows["hours"], 0, 1, rows["is_detected"], color=colour, alpha=0.15, linewidth=0)
        axes.set_ylim(0, 1)
        _label_panel(axes, "Probability of a turning point so far")
        turning_hours = rows.filter(pl.col("is_detected") | pl.col("hours").is_in(alarm_hours.implode()))[
            "turning_point_hours"
        ]
        if len(marked := self.scores.filter(pl.col("hours").is_in(turning_hours.implode()))):
            style: Style = {"color": colour, "markersize": 8, "fillstyle": "none"}
            risk_axes.plot(marked["hours"], marked["risk"], "D", label="turning point", **style)

    def _draw_variable(self, axes: Axes, name: str) -> None:
        series, variable = self.series[name], self.study["variables"][name]
        hours, style = np.array(series["observed"]) / 3600, ".-" if len(series["value"]) < _MAX_POINT_MARKERS else "-"
        axes.plot(hours, series["value"], style, color=COLOURS[-1], linewidth=0.8, markersize=3)
        _label_panel(axes, f"{variable['label']}, {variable['unit']}")

    def _draw_outcomes(self, axes: Axes) -> None:
        onsets = self.outcomes.drop_nulls("hours").sort("hours").group_by("outcome", maintain_order=True).agg("hours")
        for (name, times), dashes in zip(onsets.rows(), cycle(("solid", "dotted", "dashdot"))):
            label = textwrap.fill(self._get_label(name), 16)
            axes.vlines(times, 0, 1, "black", linestyle=dashes, label=label, transform=axes.get_xaxis_transform())

    def _select_variables(self) -> list[str]:
        """Return one vital sign per panel, plus the first input among the reasons that has a series and no panel."""
        candidates = [[prefix + name for name in names for prefix in ("", "monitor_")] for names in _PANELS]
        present = [[name for name in names if name in self.series] for names in candidates]
        selected = [max(names, key=lambda name: len(self.series[name]["value"])) for names in present if names]
        inputs = self.reasons.sort("hours", "rank")["input"].to_list() if len(self.reasons) else []
        return selected + [name for name in inputs if name in self.series and name not in selected][:1]

    def _format_notes(self, explained: pl.Series) -> list[str]:
        untimed = self.outcomes.filter(pl.col("hours").is_null())["outcome"]
        lines = [f"Outcome, at an unknown time: {self._get_label(name)}." for name in untimed]
        for number, hours in enumerate(explained, 1):
            reasons = self.reasons.filter(pl.col("rank") <= _REASONS_PER_ALARM, hours=hours).sort("rank")
            phrases = (format_reason(*reason) for reason in reasons.select("input", "reason", "value", "unit").rows())
            lines += textwrap.wrap(f"{number}. {'; '.join(phrases)}", 125, subsequent_indent="    ")
        return lines

    def _get_label(self, outcome: str) -> str:
        return self.study.get("outcomes", {}).get(outcome, {}).get("label", outcome)


def _label_panel(axes: Axes, label: str) -> None:
    axes.text(1.015, 0.5, textwrap.fill(label, 21), transform=axes.transAxes, va="center", size=9)
    axes.yaxis.set_major_locator(MaxNLocator(2))
