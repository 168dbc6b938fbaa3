"""The benchmark's page, with its funnel plots and CUSUM charts, and its table as CSV."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from markupsafe import Markup
from matplotlib.axes import Axes

from bedwatch.errors import BedwatchError
from bedwatch.evaluation.mortality import ALL_PERIODS, SIGNAL_COVERAGE, WARNING_COVERAGE, MortalityComparison
from bedwatch.printing import format_value, print_csv
from bedwatch.report.drawing import ALARM_COLOUR, COLOURS, GREY, Style, render_charts
from bedwatch.report.files import write_private_file
from bedwatch.report.privacy import CountFormatter
from bedwatch.report.templating import create_environment
from bedwatch.statistics.cusum import ODDS_RATIO
from bedwatch.statistics.funnel import MIN_PROVIDERS, Funnel
from bedwatch.storage.paths import StoragePath
from bedwatch.storage.runs import get_last_run
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Study

_MAX_PERIOD_CHARTS, _MAX_CUSUM_CHARTS = 6, 18
_MAX_POINT_LABELS, _MAX_LABEL_LENGTH = 8, 24
_IS_SIGNAL = pl.col("funnel_position").str.ends_with(f"{100 * SIGNAL_COVERAGE:g}%")


@dataclass(frozen=True)
class Benchmark:
    model: str
    version: str
    by: str
    hour: float
    deaths_per_false_signal: float
    comparison: MortalityComparison
    exclusion_counts: dict[str, int]
    notes: list[str]

    @property
    def rows(self) -> pl.DataFrame:
        """The comparison's rows, with each group's `label`, and `is_signal` for those outside the outer limits."""
        columns = self.comparison.group_columns
        is_one_hospital = self.by == "unit" and self.comparison.rows["hospital_id"].n_unique() == 1
        label = pl.col("unit") if is_one_hospital else "Hospital " + pl.concat_str(columns, separator=", ")
        return self.comparison.rows.with_columns(label=label, is_signal=_IS_SIGNAL)

    def list_signals(self) -> list[str]:
        """Describe each ratio outside a funnel's outer limits, and each group whose CUSUM has signalled."""
        signals = []
        for (label,), rows in self.rows.sort("label", "period").group_by("label", maintain_order=True):
            findings = [
                f"{position} in {'all periods together' if period == ALL_PERIODS else period}"
                for period, position in rows.filter("is_signal").select("period", "funnel_position").rows()
            ]
            alarms = rows.filter(pl.col("cusum_signals") > 0)["period"].to_list()
            if alarms:
                findings.append("CUSUM signal" + f" in {', '.join(alarms[:-1])}" * (len(alarms) > 1))
            signals += [f"{format_value(label)}: {'; '.join(findings)}"] * bool(findings)
        return signals


def write_benchmark(store: TableStore, study: Study, benchmark: Benchmark, page_path: StoragePath) -> None:
    """Write the page to `page_path`, and the table beside it with the suffix .csv."""
    rows, comparison = benchmark.rows, benchmark.comparison
    shown = rows.filter(pl.col("deaths").sum().over("period") >= study.report.smallest_count)
    periods = sorted(set(shown["period"]), reverse=True)[: 1 + _MAX_PERIOD_CHARTS]  # ALL_PERIODS sorts after any year
    funnel_plotters: dict[str, Callable[[Axes], None]] = {
        "All periods" if period == ALL_PERIODS else period: partial(
            _draw_funnel, rows.filter(period=period), comparison.funnels[period]
        )
        for period in periods
    }
    environment = create_environment()
    environment.globals |= {"study": study, "formatter": CountFormatter(study.report.smallest_count)}
    page = environment.get_template("benchmark.html.jinja").render(
        benchmark=benchmark,
        totals=rows.filter(period=ALL_PERIODS).to_dicts(),
        periods=shown.filter(pl.col("period") != ALL_PERIODS).sort("label", "period").to_dicts(),
        omitted_period_count=len(set(rows["period"]) - {*shown["period"], ALL_PERIODS}),
        funnel=comparison.funnels[ALL_PERIODS],
        funnel_charts=render_charts(funnel_plotters),
        cusum_charts=_draw_cusum_charts(benchmark, study.report.smallest_count),
        ingest=get_last_run(store, "ingest"),
        MIN_PROVIDERS=MIN_PROVIDERS,
        ODDS_RATIO=ODDS_RATIO,
    )
    identity = {"model": benchmark.model, "model_version": benchmark.version, "hour": benchmark.hour}
    table_rows = comparison.rows.with_columns(pl.lit(value).alias(name) for name, value in identity.items())
    print_csv(table_rows.to_arrow().to_reader(), table := io.StringIO())
    if (table_path := page_path.with_suffix(".csv")).is_file():
        with table_path.open("rb") as stream:
            if b"expected_deaths" not in stream.readline(4096):
                raise BedwatchError(f"{table_path} exists and is not a benchmark's table; choose another name for --to")
    write_private_file(store, table_path, table.getvalue())
    write_private_file(store, page_path, page)


def _draw_funnel(rows: pl.DataFrame, funnel: Funnel, axes: Axes) -> None:
    max_expected = 1.1 * rows["expected_deaths"].to_numpy().max()
    expected = max_expected * np.linspace(0.02, 1, 120) ** 2
    axes.axhline(funnel.centre, color=GREY, linewidth=1)
    for coverage, linestyle in ((WARNING_COVERAGE, ":"), (SIGNAL_COVERAGE, "--")):
        low, high = funnel.compute_limits(expected, coverage)
        axes.plot(expected, high, linestyle, color=GREY, label=f"{100 * coverage:g}% limits")
        axes.plot(expected, np.where(low >= 0, low, np.nan), linestyle, color=GREY)
    colours = np.where(rows["is_signal"], ALARM_COLOUR, COLOURS[0])
    axes.scatter(rows["expected_deaths"], rows["smr"], s=22, c=colours, zorder=3, clip_on=False)
    outside = rows.filter(pl.col("funnel_position") != "within").sort("is_signal", "expected_deaths", descending=True)
    for label, x, y in outside.select("label", "expected_deaths", "smr").head(_MAX_POINT_LABELS).rows():
        side = -1 if x > max_expected / 2 else 1
        options: Style = {"textcoords": "offset points", "ha": "right" if side < 0 else "left", "fontsize": 8}
        axes.annotate(format_value(label)[:_MAX_LABEL_LENGTH], (x, y), (4 * side, 3), **options)
    top = 1.15 * max(rows["smr"].to_numpy().max(), high[-1], 2)
    axes.set(xlim=(0, max_expected), ylim=(0, top), xlabel="Expected deaths", ylabel="Observed / expected deaths")


def _draw_cusum_charts(benchmark: Benchmark, min_deaths: int) -> dict[str, Markup]:
    """Draw the groups with a signal, then those with the most expected deaths. Each rise shows one death."""
    comparison = benchmark.comparison
    groups = benchmark.rows.filter(pl.col("deaths") >= min_deaths, period=ALL_PERIODS).drop_nulls("cusum_signals")
    groups = groups.sort("cusum_signals", "expected_deaths", descending=True).head(_MAX_CUSUM_CHARTS)
    sequences = comparison.sequences.partition_by(comparison.group_columns, as_dict=True)
    return render_charts(
        {
            label: partial(_draw_cusum, sequences[tuple(key)]["cusum"].to_numpy(), comparison.cusum_threshold)
            for label, *key in groups.select("label", *comparison.group_columns).rows()
        }
    )


def _draw_cusum(cusum: np.ndarray, threshold: float, axes: Axes) -> None:
    number, is_signal = np.arange(1, len(cusum) + 1), cusum >= threshold
    axes.plot(number, cusum, linewidth=1)
    axes.axhline(threshold, linestyle="--", color=GREY, label="Threshold")
    if is_signal.any():
        axes.plot(number[is_signal], cusum[is_signal], "o", color=ALARM_COLOUR, label="Signal")
    axes.set(ylim=(0, threshold + 1), xlabel="Admissions, in order of their end", ylabel="CUSUM")
