"""The paper's checks of clinical plausibility: how risk changes over a stay, for deaths and for survivors."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy import special

from bedwatch.statistics.distribution import Distribution, run_mann_whitney
from bedwatch.statistics.metrics import MergeableMetrics, Metric
from bedwatch.statistics.partitions import Partitions

_OUTCOMES = {"deaths": True, "survivors": False}
_BIN_EDGES, _MAGNITUDE_BIN_EDGES = np.linspace(-0.21, 0.21, 22), np.linspace(0, 0.2, 11)
type _Changes = tuple[dict[str, Distribution], int]
"""The changes in risk of each of _OUTCOMES, and the number of deaths among their stays."""


def compute_trajectories(scores: Partitions[pl.DataFrame], last_period: int) -> Iterator[Metric]:
    """Yield mean risk by period. High risk is the top decile of first scores, within deaths and within survivors."""
    is_included, risk = pl.col("period") <= last_period, pl.col("risk")

    def summarize_first_scores(rows: pl.DataFrame) -> dict[bool, Distribution]:
        rows = rows.select("stay", "died", "period", "risk").filter(is_included & pl.col("stay").is_first_distinct())
        return {died: Distribution.from_values(group["risk"]) for (died,), group in rows.group_by("died")}

    first_scores = scores.compute_summary(summarize_first_scores)
    limits = {died: float(risks.compute_quantiles(0.9)) for died, risks in first_scores.items()}

    def sum_stay_means(rows: pl.DataFrame) -> dict[tuple[bool, bool, int], tuple[int, float, float]]:
        limit = pl.when("died").then(limits.get(True, 1)).otherwise(limits.get(False, 1))
        rows = rows.select("stay", "died", "period", "risk").filter(is_included)
        means = (
            rows.with_columns(high=risk.first().over("stay") >= limit).group_by("died", "high", "period", "stay").mean()
        )
        sums = means.group_by("died", "high", "period").agg(pl.len(), risk.sum(), square=(risk**2).sum())
        return {row[:3]: row[3:] for row in sums.iter_rows()}

    for (died, is_high, period), (n, total, square) in sorted(scores.compute_summary(sum_stay_means).items()):
        stratum, mean = f"{'high' if is_high else 'low'}-risk {'deaths' if died else 'survivors'}", total / n
        margin = special.stdtrit(n - 1, 0.975) * np.sqrt(max(square / n - mean**2, 0) / (n - 1)) if n >= 5 else None
        lower, upper = (None, None) if margin is None else (max(mean - margin, 0), min(mean + margin, 1))
        yield Metric("trajectory", mean, n, n * died, lower, upper, stratum, period, cases=n)


def measure_volatility(scores: Partitions[pl.DataFrame], per_change: bool) -> Iterator[Metric]:
    """Compare changes between consecutive scores: `per_change` as in the paper, else as independent per-stay means."""

    def summarize_changes(rows: pl.DataFrame) -> tuple[dict[str, _Changes], MergeableMetrics]:
        summaries = {}
        for direction, directed in _split_by_direction(_diff_risks(rows)):
            by_stay = directed.group_by("stay", "died", maintain_order=True)
            summaries[f"mean_{direction}"] = _split_by_outcome(directed if per_change else by_stay.mean())
            summaries[f"largest_{direction}"] = _split_by_outcome(by_stay.max())
        return summaries, MergeableMetrics(list(bin_risk_changes(rows)), are_means=True)

    summaries, histograms = scores.compute_summary(summarize_changes)
    for metric, (groups, deaths) in summaries.items():
        for name, values in groups.items():
            mean = values.total / values.size if values.size else None
            yield Metric(metric, mean, values.size, values.size * _OUTCOMES[name], stratum=name, cases=deaths)
        sizes = [values.size for values in groups.values()]
        p_value = run_mann_whitney(*groups.values()) if all(sizes) else None
        yield Metric(f"{metric}_p", p_value, sum(sizes), groups["deaths"].size, cases=deaths)
    yield from histograms.metrics


def bin_risk_changes(scores: pl.DataFrame) -> Iterator[Metric]:
    """Yield histograms of all risk changes, and of each stay's largest rise and largest fall."""
    changes = _diff_risks(scores)
    yield from _build_histograms("change_share", changes, _BIN_EDGES)
    for direction, directed in _split_by_direction(changes):
        largest = directed.group_by("stay", "died").max()
        yield from _build_histograms(f"largest_{direction}_share", largest, _MAGNITUDE_BIN_EDGES)


def _build_histograms(metric: str, changes: pl.DataFrame, edges: np.ndarray) -> Iterator[Metric]:
    """Yield the fraction of each outcome's `changes` in each bin. The outer bins include all larger changes."""
    centres = ((edges[1:] + edges[:-1]) / 2).round(2)
    for name, died in _OUTCOMES.items():
        if n := len(rows := changes.filter(died=died)):
            counts, _ = np.histogram(rows["change"].to_numpy().clip(centres[0], centres[-1]), edges)
            stay_count = rows["stay"].n_unique()
            for point, count in zip(centres, counts, strict=True):
                yield Metric(metric, count / n, n, n * died, stratum=name, point=point, cases=stay_count)


def _split_by_direction(changes: pl.DataFrame) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield the rises and then the falls among `changes`, both as positive magnitudes."""
    for direction, sign in (("rise", 1), ("fall", -1)):
        yield direction, changes.with_columns(pl.col("change") * sign).filter(pl.col("change") > 0)


def _diff_risks(scores: pl.DataFrame) -> pl.DataFrame:
    return scores.select("stay", "died", change=pl.col("risk").diff()).filter(pl.col("stay") == pl.col("stay").shift())


def _split_by_outcome(changes: pl.DataFrame) -> _Changes:
    groups = {name: Distribution.from_values(changes.filter(died=died)["change"]) for name, died in _OUTCOMES.items()}
    return groups, changes.filter("died")["stay"].n_unique()
