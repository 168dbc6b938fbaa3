"""Packs the staged rows of a partition of stays into rows of the canonical tables."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from bedwatch import schemas
from bedwatch.ingest.derived_results import add_derived_results
from bedwatch.ingest.distinct import encode_distinct, is_repeat
from bedwatch.ingest.entries import StagedRows
from bedwatch.ingest.episodes import build_episode_tables, find_episodes, find_unplanned_transfers
from bedwatch.ingest.external_scores import pack_scores
from bedwatch.ingest.levels import compute_unit_statistics
from bedwatch.ingest.locations import build_locations, select_latest_reports
from bedwatch.ingest.series import pack_series, pack_spans
from bedwatch.ingest.stays import filter_to_stay, find_last_seconds, list_zoned_sources, resolve_stays, to_stay_seconds
from bedwatch.schemas import conform_table
from bedwatch.storage import blocks
from bedwatch.study.settings import Study
from bedwatch.study.variables import Variable

_MAX_SECOND = 2**31 - 1
STAY_TIMING = pa.schema([*blocks.STAY_COLUMNS, ("start", pa.int64()), ("zone", schemas.TEXT)])
"""The stay columns that the monitor ingest needs. `start` is in milliseconds since the epoch."""


def pack_tables(staged: StagedRows, study: Study, file_sources: pl.Series) -> dict[str, pa.Table]:
    """Build the canonical tables, UNIT_STATISTICS and STAY_TIMING. Invalid rows are added to the rejects of `staged`.

    `file_sources` has the name of each file's source, indexed by the staged rows' `file`.
    """
    variables, limits = study.variables, study.limits
    stays = resolve_stays(staged, limits)
    # Care settings are derived from other rows, which are already counted.
    collectors = dict.fromkeys(["measurements", "orders", "locations", "events"], staged) | {"care": StagedRows()}
    zoned_sources = list_zoned_sources(study, file_sources)
    timed = {
        row_type: to_stay_seconds(staged.get_rows(row_type), stays, collector, zoned_sources)
        for row_type, collector in collectors.items()
    }
    last_seconds = find_last_seconds(stays, list(timed.values()), limits)
    results, orders, locations, events, care = (
        filter_to_stay(timed[row_type], last_seconds, limits, collector) for row_type, collector in collectors.items()
    )

    names, name_indices = encode_distinct(results["variable"])
    results = results.with_columns(names.cast(pl.Enum(sorted(variables))).gather(name_indices))
    results = _add_sums(results, variables)
    results = _deduplicate_results(add_derived_results(results, variables, len(stays), staged), staged)
    moves = _deduplicate_rows(locations, staged, ~pl.col("planned"), pl.col("bed").is_null(), pl.col("unit", "bed"))
    care_moves, events = moves.drop_nulls("name"), _deduplicate_rows(events, staged)
    drugs = _build_drug_spans(orders, staged)
    care_spans = _build_care_spans(pl.concat([care, care_moves], how="diagonal"))
    late = stays.drop_nulls("recorded_from").select("stay", start="recorded_from", available="recorded_from")
    late = late.with_columns(kind=pl.lit(schemas.RECORD_SPAN), name=pl.lit(schemas.RECORD_SPAN), ongoing=True)
    spans = pl.concat([drugs, care_spans, find_ventilation_spans(results, variables), late], how="diagonal")

    def to_timestamp(time: str) -> pl.Expr:
        return pl.when("has_calendar").then(pl.col(time)).dt.replace_time_zone("UTC")

    stays = stays.with_columns(
        started_at=to_timestamp("start"), ended_at=to_timestamp("end"), length_hours=pl.col("length") / 3600
    )
    events = pl.concat([events, find_unplanned_transfers(care_moves)], how="diagonal")
    records = stays.to_arrow().append_column("series", pack_series(results, len(stays)))
    records = records.append_column("spans", pack_spans(spans, len(stays)))
    episodes = [find_episodes(study.outcomes, stays, events, drugs)]
    if any(rule.definition for rule in study.outcomes.values()):
        from bedwatch.ingest.defined_outcomes import find_defined_episodes  # Numba is slow to import

        episodes += find_defined_episodes(study, stays, conform_table(records, schemas.RECORDS), events, drugs)
    return {
        "stays": conform_table(stays.to_arrow(), schemas.STAYS),
        "records": conform_table(records, schemas.RECORDS),
        **_build_outcomes(stays, pl.concat(episodes)),
        "locations": build_locations(stays, moves, care),
        "external_scores": pack_scores(staged, stays, study, zoned_sources),
        "levels": compute_unit_statistics(results, staged.get_rows("rejects"), stays),
        "clocks": conform_table(_with_admission_results(stays, results).to_arrow(), STAY_TIMING),
    }


def _build_outcomes(stays: pl.DataFrame, episode_rows: pl.DataFrame) -> dict[str, pa.Table]:
    deaths = stays.filter("died").with_columns(
        outcome=pl.lit(schemas.DEATH),
        hours=pl.col("death") / 3600,
        occurred_at=pl.col("started_at") + pl.duration(seconds="death"),
    )
    tables = build_episode_tables(stays, episode_rows)
    return tables | {
        "outcomes": pa.concat_tables([conform_table(deaths.to_arrow(), schemas.OUTCOMES), tables["outcomes"]])
    }


def _with_admission_results(stays: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    for variable in blocks.ADMISSION_VARIABLES:
        early = results.filter(pl.col("variable") == variable, pl.col("observed") <= blocks.ADMISSION_SECONDS)
        first = early.sort("available", "observed", "value").unique("stay", keep="first")
        columns = {f"admission_{variable}": pl.col("value"), f"admission_{variable}_hours": pl.col("available") / 3600}
        stays = stays.join(first.select("stay", **columns), on="stay", how="left", maintain_order="left")
    return stays


def _add_sums(results: pl.DataFrame, variables: dict[str, Variable]) -> pl.DataFrame:
    """Add each variable that is a `sum_of` others, at times when all components were observed and the total was not.

    The sum uses each component's first report, is available with the last of those, and survives a later total.
    """
    key = ["stay", "observed"]
    for name, variable in variables.items():
        if not variable.sum_of or (components := results.filter(pl.col("variable").is_in(variable.sum_of))).is_empty():
            continue
        first_reports = components.sort("available", "value", "file", "row").unique([*key, "variable"], keep="first")
        sums = first_reports.group_by(key).agg(
            pl.col("value").sum(), pl.col("available").max(), pl.col("file", "row", "stay_id").min(), count=pl.len()
        )
        totals = results.filter(variable=name).group_by(key).agg(total_available=pl.col("available").min())
        is_first = (pl.col("available") < pl.col("total_available")).fill_null(True)
        sums = sums.join(totals, on=key, how="left").filter(is_first, count=len(variable.sum_of))
        sums = sums.with_columns(variable=pl.lit(name, results["variable"].dtype), rows=pl.lit(0, pl.Int64))
        results = pl.concat([results, sums.select(results.columns)])
    return results


def _deduplicate_results(results: pl.DataFrame, staged: StagedRows) -> pl.DataFrame:
    """Keep the first report of a duplicated result. Different values observed at one time are all retained."""
    variable = pl.col("variable").to_physical().cast(pl.Int64)
    series = pl.col("stay") * (variable.max() + 1) + variable
    sort_keys = results.select(series * 2**32 + pl.col("observed")).to_series().to_numpy()
    # One key sorts much faster than seven, and only the few rows that it ties need the others.
    order = np.argsort(sort_keys, kind="stable")
    repeats = np.flatnonzero(np.diff(sort_keys[order]) == 0)
    tie_indices = np.union1d(repeats, repeats + 1)
    ties = results[order[tie_indices]].with_columns(index=order[tie_indices], key=sort_keys[order[tie_indices]])
    ties = ties.sort("key", "value", "available", "file", "row").with_columns(is_duplicate=is_repeat("key", "value"))
    staged.reject_rows(ties, "duplicate", pl.col("is_duplicate"))
    order[tie_indices] = ties["index"].to_numpy()
    results = results[np.delete(order.astype(np.uint32), tie_indices[ties["is_duplicate"].to_numpy()])]
    staged.count_rows("kept", results)
    return results


def _deduplicate_rows(rows: pl.DataFrame, staged: StagedRows, *tie_breakers: pl.Expr) -> pl.DataFrame:
    """Sort and deduplicate moves or events. Simultaneous moves are ordered ward, theatre, intensive care."""
    name = pl.col("name")
    ordered = rows.sort("stay", "observed", name != "ward", name != "other", name, *tie_breakers, "file", "row")
    rows = staged.reject_rows(ordered, "duplicate", is_repeat("stay", "observed", "name"))
    staged.count_rows("kept", rows)
    return rows


def _build_drug_spans(orders: pl.DataFrame, staged: StagedRows) -> pl.DataFrame:
    orders = staged.reject_rows(orders, "stops_before_start", pl.col("stop") < pl.col("observed"), pl.col("name"))
    # Exports of one order, before and after it was stopped, differ only in the stop.
    key = ("stay", "name", "observed", "available", "ongoing", "is_stop", "order_id")
    orders = orders.sort(*key, "stop", "file", "row", nulls_last=True)
    orders = staged.reject_rows(orders, "duplicate", is_repeat(*key), pl.col("name"))
    staged.count_rows("kept", orders)
    stop = pl.col("stop").clip(upper_bound=_MAX_SECOND)
    if orders["is_stop"].any():
        orders = _match_stops(orders)
        stop = pl.min_horizontal(stop, pl.when("ongoing").then("stopped"))
    return orders.select(
        "stay", "name", "drug_class", "available", "ongoing", stop, start="observed", kind=pl.lit("drug")
    )


def _match_stops(orders: pl.DataFrame) -> pl.DataFrame:
    """Return the rows that start an order, with `stopped`: when the first stop row that ends it was available.

    A stop ends the earlier orders of its drug that have its `order_id` or none. If no order has its id, it ends all.
    """
    drug, order = ["stay", "name"], ["stay", "name", "order_id"]
    starts, stops = (orders.filter(is_stop=is_stop).sort("observed") for is_stop in (False, True))

    def find_next_stop(candidates: pl.DataFrame, by: list[str], inclusive: bool = False) -> pl.Series:
        times = candidates.group_by(*by, "observed").agg(stopped=pl.col("available").min()).sort("observed")
        options: dict[str, Any] = {
            "strategy": "forward",
            "allow_exact_matches": inclusive,
            "check_sortedness": False,
        }
        return starts.join_asof(times, on="observed", by=by, **options)["stopped"]

    stops = stops.join(starts.group_by(order).agg(started=pl.col("observed").min()), on=order, how="left")
    has_order = (pl.col("started") <= pl.col("observed")).fill_null(False)
    by_id = pl.min_horizontal(
        find_next_stop(stops.filter(has_order), order),
        # An order that stops as it starts has no later stop to end it.
        pl.when(pl.col("observed") == pl.col("observed").min().over(order)).then(
            find_next_stop(stops.filter(pl.col("started") == pl.col("observed")), order, inclusive=True)
        ),
        find_next_stop(stops.filter(~has_order), drug),
    )
    return starts.with_columns(
        stopped=pl.when(pl.col("order_id").is_null()).then(find_next_stop(stops, drug)).otherwise(by_id)
    )


def _build_care_spans(care: pl.DataFrame) -> pl.DataFrame:
    """A care setting lasts from the row that reports it until a newer row reports another."""
    care = select_latest_reports(care).filter(~is_repeat("stay", "name"))
    stop = pl.col("available").shift(-1).over("stay")
    return care.select("stay", "name", "available", start="available", stop=stop, ongoing=True, kind=pl.lit("care"))


def find_ventilation_spans(results: pl.DataFrame, variables: dict[str, Variable]) -> pl.DataFrame:
    markers = [name for name, variable in variables.items() if variable.means_ventilation]
    evidence = results.filter(pl.col("variable").is_in(markers) & (pl.col("value") > 0))
    first = evidence.sort("available", "observed", "variable").unique("stay", keep="first")
    name = pl.col("variable").cast(pl.String)
    return first.select("stay", "available", name=name, start="observed", ongoing=True, kind=pl.lit("ventilation"))
