"""Charts of the models of one outcome, side by side."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import polars as pl
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from bedwatch.evaluation.decisions import IN_USE
from bedwatch.report.drawing import COLOURS, GREY, Style, draw_by_hour, draw_roc, drop_ties, render_charts
from bedwatch.report.results import Results

Models = Sequence[Results]


def draw_comparison_charts(models: Models) -> dict[str, Markup]:
    plotters: dict[str, Callable[..., None]] = {
        "ROC curves": _plot_roc,
        "Precision-recall curves": _plot_precision,
        "Calibration: a smooth curve and deciles of risk, with 95% intervals": _plot_calibration,
        "Decision curves: net benefit by threshold": _plot_net_benefit,
        "AUROC by hour, with 95% intervals": partial(_plot_by_hour, metric="auroc", title="AUROC"),
        "Calibration slope by hour": partial(_plot_by_hour, metric="calibration_slope", title="Slope (ideally 1)"),
        "Event sensitivity against false alarms; rings mark the thresholds in use": _plot_alarm_burden,
        "Alert rate in the hours before the outcome": _plot_alert_timing,
    }
    return render_charts({caption: partial(draw, models=models) for caption, draw in plotters.items()})


def _iter_curves(models: Models, metric: str) -> Iterator[tuple[Results, pl.DataFrame, Style]]:
    """Yield the results, rows and style of each model that has `metric`. Its colour is the same in every chart."""
    for index, results in enumerate(models):
        if len(rows := results.get_rows(metric).drop_nulls("value")):
            yield results, rows, {"color": COLOURS[index % len(COLOURS)], "label": results.name}


def _plot_roc(axes: Axes, models: Models) -> None:
    draw_roc(axes, (curve[1:] for curve in _iter_curves(models, "false_positive_rate")))


def _plot_precision(axes: Axes, models: Models) -> None:
    for _, rows, style in _iter_curves(models, "curve_precision"):
        axes.plot(drop_ties(rows)["point"], drop_ties(rows)["value"], **style)
        axes.axhline(rows["events"][0] / rows["n"][0], linestyle=":", color=GREY)
    axes.set(xlabel="Sensitivity", ylabel="Positive predictive value", ylim=(0, None))


def _plot_calibration(axes: Axes, models: Models) -> None:
    axes.axline((0, 0), slope=1, linestyle=":", color=GREY)
    for results, rows, style in _iter_curves(models, "group_expected"):
        is_pooled, colour = pl.col("period").is_null(), style["color"]
        expected, observed = rows.filter(is_pooled), results.get_rows("group_observed").filter(is_pooled)
        axes.plot(expected["value"], observed["value"], "o", **style)
        axes.vlines(expected["value"], observed["low"].to_numpy(), observed["high"].to_numpy(), colour, linewidth=1)
        if len(curve := results.get_rows("calibration_curve").drop_nulls("value")):
            axes.plot(curve["point"], curve["value"], color=colour)
            axes.fill_between(curve["point"], curve["low"], curve["high"], color=colour, alpha=0.12, linewidth=0)
    axes.set(xlabel="Predicted risk", ylabel="Observed frequency")


def _plot_net_benefit(axes: Axes, models: Models) -> None:
    axes.axhline(0, linestyle=":", color=GREY)
    curves = list(_iter_curves(models, "net_benefit"))
    for _, rows, style in curves:
        rows = rows.filter(pl.col("stratum").is_null())
        axes.plot(rows["point"], 100 * rows["value"], **style)
    for results, _, _ in curves[:1]:
        alert_all = results.get_rows("net_benefit_of_all").filter(pl.col("stratum").is_null())
        axes.plot(alert_all["point"], 100 * alert_all["value"], "--", color=GREY, label="alert on everyone")
        axes.set(ylim=(-15 * alert_all["value"][0], 105 * alert_all["value"][0]), xlim=(0, alert_all["point"][-1]))
    axes.set(xlabel="Threshold probability", ylabel="Net benefit per 100 scores")


def _plot_by_hour(axes: Axes, models: Models, metric: str, title: str) -> None:
    draw_by_hour(axes, (curve[1:] for curve in _iter_curves(models, metric)))
    axes.set_ylabel(title)


def _plot_alarm_burden(axes: Axes, models: Models) -> None:
    for results, sensitivity, style in _iter_curves(models, "events_caught"):
        false_alarms = results.get_rows("false_alarms_per_100_days")
        rows = sensitivity.join(false_alarms, on=["point", "stratum"], nulls_equal=True).sort("point")
        axes.plot(rows["value_right"], rows["value"], ".-", **style)
        in_use = rows.filter(stratum=IN_USE)
        axes.plot(in_use["value_right"], in_use["value"], "o", color=style["color"], markersize=10, fillstyle="none")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="False alarms per 100 patient-days", ylabel="Event sensitivity", xlim=(0, None), ylim=(0, 1.04))


def _plot_alert_timing(axes: Axes, models: Models) -> None:
    for _, rows, style in _iter_curves(models, "alert_share_before"):
        axes.plot(-rows["point"], rows["value"], **style)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Hours from the outcome", ylabel="Alert rate", ylim=(0, 1.04))
