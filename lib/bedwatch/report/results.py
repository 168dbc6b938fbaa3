"""Lookups in one model's rows of `metrics`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from bedwatch.evaluation.stays import BANDS
from bedwatch.statistics.intervals import MIN_CASES
from bedwatch.storage.runs import Run
from bedwatch.study.settings import DEFAULT_PERIOD_HOURS

Row = dict[str, Any]


def suppress_small_samples(metrics: pl.DataFrame, smallest_count: int) -> pl.DataFrame:
    """Set metrics with too few cases to null before rendering, so that no part of the report can show one."""
    has_enough_cases = (pl.col("cases") >= max(smallest_count, MIN_CASES)).fill_null(True)
    return metrics.with_columns(pl.when(has_enough_cases).then(name) for name in ("value", "low", "high"))


@dataclass(frozen=True)
class Results:
    metrics: pl.DataFrame
    evaluation: Run

    @property
    def name(self) -> str:
        return self.evaluation.subject

    @property
    def version(self) -> str:
        return self.evaluation.counts["version"]

    @property
    def outcome(self) -> str:
        return self.evaluation.counts.get("outcome", "death in hospital")

    @property
    def is_comparator(self) -> bool:
        return self.evaluation.counts.get("is_comparator", False)

    @property
    def is_external(self) -> bool:
        return "external" in self.evaluation.counts

    @property
    def is_probability(self) -> bool:
        return self.evaluation.counts.get("is_probability", True)

    @property
    def period_hours(self) -> float:
        return self.evaluation.counts.get("period_hours", DEFAULT_PERIOD_HOURS)

    @property
    def protocols(self) -> list[str]:
        return [name for name in ("prospective", "published") if self.get_row("auroc", protocol=name)]

    def get_row(self, metric: str, stratum: str | None = None, protocol: str = "prospective", **at: Any) -> Row:
        """Return the matching row, or {}. `at` is `period`, or `point` for a curve without a stratum per point."""
        rows = self._rows_by_key.get((protocol, metric, stratum, at.get("period")), [])
        return next((row for row in rows if "point" not in at or row["point"] == at["point"]), {})

    def get_rows(self, metric: str, protocol: str = "prospective") -> pl.DataFrame:
        rows = self.metrics.filter(protocol=protocol, metric=metric).sort("period", "point", "stratum")
        return rows.with_columns(hours=pl.col("period") * self.period_hours)

    def list_strata(self, metric: str, prefix: str = "", protocol: str = "prospective") -> list[str]:
        """Return the strata of `metric` that start with `prefix`: age bands first, then numbers, then text."""
        strata = {name for name in self.get_rows(metric, protocol)["stratum"] if name and name.startswith(prefix)}

        def get_sort_key(stratum: str) -> tuple:
            first_word = (level := stratum.removeprefix(prefix)).split(" ")[0]
            band_index = BANDS.index(level) if level in BANDS else len(BANDS)
            return band_index, int(first_word) if first_word.isdecimal() else 1e99, level

        return sorted(strata, key=get_sort_key)

    def list_periods(self, protocol: str) -> list[int]:
        """Return the periods with enough cases to report an AUROC."""
        return self.get_rows("auroc", protocol).drop_nulls(["period", "value"])["period"].to_list()

    def rank_rows(self, prefix: str) -> list[Row]:
        rows = self.metrics.filter(pl.col("metric").str.starts_with(prefix))
        return rows.sort("value", descending=True, nulls_last=True).to_dicts()

    def summarize_drift(self, dimension: str) -> list[Row]:
        """Return per hospital or month the stay count `n`, and the stability index of `risk` and inputs, descending."""
        rows = self.metrics.filter(
            pl.col("metric").str.starts_with("drift_"), pl.col("stratum").str.starts_with(f"{dimension} ")
        )
        rows = rows.with_columns(input=pl.col("metric").str.strip_prefix("drift_")).sort("value", descending=True)
        is_risk = pl.col("input") == "risk"
        groups = rows.group_by(level=pl.col("stratum").str.strip_prefix(f"{dimension} ")).agg(
            pl.col("n").max(), pl.col("input", "value").filter(~is_risk), risk=pl.col("value").filter(is_risk).first()
        )
        return groups.sort("level").to_dicts()

    def get_grid(self) -> tuple[list[str], list[str]]:
        """Return the classifiers and the configurations (window, signals, reduction) of the sepsis paper's grid."""
        pairs = [stratum.split(", ", 1) for stratum in self.list_strata("grid_auroc", protocol="published")]
        configs = sorted(
            {config for _, config in pairs},
            key=lambda config: ("pca" in config, config.split(", ")[1], -int(config.split()[0])),
        )
        return sorted({name for name, _ in pairs}), configs

    @cached_property
    def _rows_by_key(self) -> dict[tuple, list[Row]]:
        rows_by_key: dict[tuple, list[Row]] = {}
        for row in self.metrics.iter_rows(named=True):
            rows_by_key.setdefault((row["protocol"], row["metric"], row["stratum"], row["period"]), []).append(row)
        return rows_by_key
