"""Charts of a single model: its drift, and those that reproduce its paper's figures."""

from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bedwatch.evaluation.risk_intervals import SIGNIFICANCE
from bedwatch.evaluation.turning_points import WITHOUT_OUTCOME
from bedwatch.report.drawing import ALARM_COLOUR, COLOURS, GREY, Style, draw_by_hour, draw_roc, render_charts
from bedwatch.report.results import Results
from bedwatch.report.verdict import LARGE_DRIFT

_DEPENDENCE_CHART_COUNT = 3


def draw_drift_charts(results: Results, identify: bool) -> dict[str, Markup]:
    def plot_by_month(axes: Axes) -> None:
        if len(rows := results.summarize_drift("month")) < 2:
            return
        months = np.array([row["level"] for row in rows], "datetime64[M]")
        x = months if identify else (months - months[0]).astype(int) + 1
        axes.plot(x, np.array([row["risk"] for row in rows], float), "o-", label="scores")
        axes.plot(x, [max(row["value"], default=np.nan) for row in rows], ".-", label="largest input drift")
        axes.axhline(LARGE_DRIFT, linestyle=":", color=GREY)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.set(xlabel="Month" if identify else "Month, from the first", ylabel="Stability index", ylim=(0, None))

    return render_charts({"Drift by month of admission": plot_by_month})


def draw_paper_charts(results: Results) -> dict[str, Markup]:
    plotters: dict[str, tuple[Callable[..., None], str]] = {
        "AUROC by hour under each protocol": (_plot_auroc_by_protocol, "published"),
        "ROC curve under each protocol": (_plot_roc_by_protocol, "published"),
        "Mean risk by outcome and first score": (_plot_trajectories, "trajectory"),
        "Calibration of the risk intervals of all periods": (_plot_risk_intervals, "risk_intervals_as_expected"),
        "Changes in risk between consecutive scores": (
            partial(_plot_risk_changes, metric="change_share"),
            "change_share",
        ),
        **{
            f"Each stay's largest {direction} in risk": (partial(_plot_risk_changes, metric=metric), metric)
            for direction, metric in (("rise", "largest_rise_share"), ("fall", "largest_fall_share"))
        },
        "ROC curves of the paper's design": (_plot_fitted_roc, "fitted_roc"),
        "Turning points known before the outcome": (_plot_turning_points, "turning_point_fraction"),
        "Time of the most probable turning point": (_plot_turning_point_times, "turning_point_lead_hours"),
        "SHAP values of the four most important inputs": (_plot_shap, "shap"),
        **{
            f"SHAP values of {row['stratum'].replace('_', ' ')}, by its strongest interaction": (
                partial(_plot_shap_dependence, name=row["stratum"]),
                "shap_dependence",
            )
            for row in results.rank_rows("importance")[:_DEPENDENCE_CHART_COUNT]
        },
        "The two most important features before an onset, against controls": (_plot_time_courses, "course"),
        "AUROC by training window": (_plot_by_window, "grid_auroc"),
    }
    # Creating axes dominates a chart's time, so charts whose required metric or protocol has no rows are skipped.
    available = set(results.metrics.drop_nulls("value")["metric"]) | set(results.protocols[1:])
    selected = {caption: plot for caption, (plot, required) in plotters.items() if required in available}
    return render_charts({caption: partial(plot, results=results) for caption, plot in selected.items()})


def _split_series(rows: pl.DataFrame, by: str = "stratum") -> dict[str, pl.DataFrame]:
    groups = rows.drop_nulls("value").partition_by(by, as_dict=True)
    return {str(key): group for (key,), group in sorted(groups.items())}


def _label_series(series: dict[str, pl.DataFrame]) -> list[tuple[pl.DataFrame, Style]]:
    return [(rows, {"label": label.replace("_", " ")}) for label, rows in series.items()]


def _list_protocol_curves(results: Results, metric: str) -> list[tuple[pl.DataFrame, Style]]:
    return _label_series({name: results.get_rows(metric, name).drop_nulls("value") for name in results.protocols})


def _plot_auroc_by_protocol(axes: Axes, results: Results) -> None:
    draw_by_hour(axes, _list_protocol_curves(results, "auroc"))
    axes.set(ylabel="AUROC", ylim=(min(0.5, axes.get_ylim()[0]), 1))


def _plot_roc_by_protocol(axes: Axes, results: Results) -> None:
    draw_roc(axes, _list_protocol_curves(results, "false_positive_rate"))


def _plot_fitted_roc(axes: Axes, results: Results) -> None:
    draw_roc(axes, _label_series(_split_series(results.get_rows("fitted_roc", "published"))))


def _plot_trajectories(axes: Axes, results: Results) -> None:
    draw_by_hour(axes, _label_series(_split_series(results.get_rows("trajectory", results.protocols[0]))))
    axes.set(ylabel="Mean risk", ylim=(0, None))


def _plot_risk_intervals(axes: Axes, results: Results) -> None:
    """Plot the paper's protocol, if its metrics are not suppressed. Periods with too few cases have no points."""
    summaries = {name: results.get_row("risk_intervals_as_expected", protocol=name) for name in results.protocols}
    protocol = next((name for name in reversed(summaries) if summaries[name].get("value") is not None), "prospective")
    expected, observed, p_values = (
        results.get_rows(name, protocol).drop_nulls(["period", "value"])["value"].to_numpy()
        for name in ("group_expected", "group_observed", "group_p")
    )
    if not len(expected):
        return
    limits, is_as_expected = np.array([0, max(expected.max(), observed.max())]), p_values > SIGNIFICANCE
    summary = f"as expected: {summaries[protocol]['value']:.1%} of {summaries[protocol]['n']} ({protocol})"
    axes.plot(limits, limits, ":", color=GREY)
    axes.plot(expected[is_as_expected], observed[is_as_expected], ".", color=COLOURS[0], alpha=0.6, label=summary)
    axes.plot(expected[~is_as_expected], observed[~is_as_expected], "x", color=ALARM_COLOUR, label="not as expected")
    intercept, slope = (
        results.get_row(f"risk_intervals_{name}", protocol=protocol)["value"] for name in ("intercept", "slope")
    )
    axes.plot(limits, intercept + slope * limits, color=COLOURS[1], label="regression line")
    axes.set(xlabel="Expected frequency", ylabel="Observed frequency")


def _plot_risk_changes(axes: Axes, results: Results, metric: str) -> None:
    for label, rows in _split_series(results.get_rows(metric, results.protocols[0])).items():
        axes.step(rows["point"], rows["value"], where="mid", label=label)
    axes.set(xlabel="Change in risk, clipped to this range", ylabel="Fraction of changes")


def _plot_turning_points(axes: Axes, results: Results) -> None:
    labels = {"turning_point_fraction": "fraction detected", "turning_point_probability": "mean probability"}
    for metric, label in labels.items():
        if len(rows := results.get_rows(metric).drop_nulls(["point", "value"])) > 1:
            (line,) = axes.plot(-rows["point"], rows["value"], ".-", label=label)
            if (value := results.get_row(metric, WITHOUT_OUTCOME).get("value")) is not None:
                axes.axhline(value, linestyle=":", color=line.get_color(), label=WITHOUT_OUTCOME)
    axes.set(xlabel="Hours from the outcome", ylabel="Turning point", ylim=(0, None))


def _plot_turning_point_times(axes: Axes, results: Results) -> None:
    if len(rows := results.get_rows("turning_point_lead_hours").drop_nulls("value")) > 1:
        axes.plot(-rows["point"], -rows["value"], ".-", label="median turning point")
        axes.plot(-rows["point"], 0.5 - rows["point"], ":", color=GREY, label="the score's own time")
    axes.set(xlabel="Score, in hours from the outcome", ylabel="Hours from the outcome")


def _select_top_inputs(results: Results, metric: str, protocol: str, count: int) -> pl.DataFrame:
    rows = results.get_rows(metric, protocol).with_columns(input=pl.col("stratum").str.split(",").list.first())
    return rows.filter(pl.col("input").is_in([row["stratum"] for row in results.rank_rows("importance")[:count]]))


def _plot_shap(axes: Axes, results: Results) -> None:
    for label, rows in _split_series(_select_top_inputs(results, "shap", "prospective", 4), "input").items():
        axes.plot(range(1, len(rows) + 1), rows["value"], "o-", label=label.replace("_", " "))
    _label_shap_axes(axes)


def _plot_shap_dependence(axes: Axes, results: Results, name: str) -> None:
    of_input = results.get_rows("shap_dependence").filter(pl.col("stratum").str.starts_with(f"{name}, "))
    for label, rows in _split_series(of_input).items():
        axes.plot(rows["point"], rows["value"], "o-", label=label.removeprefix(f"{name}, ").replace("_", " "))
    _label_shap_axes(axes)


def _label_shap_axes(axes: Axes) -> None:
    axes.set(xlabel="Input quintile, lowest first", ylabel="Mean change in log odds")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _plot_time_courses(axes: Axes, results: Results) -> None:
    for index, (label, rows) in enumerate(_split_series(_select_top_inputs(results, "course", "published", 2)).items()):
        style = ".-" if label.endswith("cases") else ".:"
        axes.plot(-rows["point"], rows["value"], style, color=f"C{index // 2}", label=label)
    axes.set(xlabel="Hours from the onset", ylabel="Change from baseline, in SDs")


def _plot_by_window(axes: Axes, results: Results) -> None:
    classifiers, configs = results.get_grid()
    configs = [config for config in configs if config.split(", ")[1:] == configs[0].split(", ")[1:]]
    for name in classifiers if len(configs) > 1 else ():
        values = [results.get_row("grid_auroc", f"{name}, {config}", "published").get("value") for config in configs]
        hours = [int(config.split()[0]) for config in configs]
        axes.plot(hours, np.array(values, float), "o-", label=name.replace("_", " "))
    axes.set(xlabel="Hours before the onset", ylabel="AUROC", ylim=(0.3, 1))
