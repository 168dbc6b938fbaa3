"""Evaluates each model's scores of test patients under each of the study's protocols, for the `metrics` table."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import polars as pl
import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.evaluation import description, drift
from bedwatch.evaluation.examples import select_examples
from bedwatch.evaluation.external import ExternalSeries, build_external_scan
from bedwatch.evaluation.folds import TEST_FOLD, add_test_folds
from bedwatch.evaluation.paired import PAIRED_COLUMNS, build_pairs, compare_scores
from bedwatch.evaluation.protocols import HEADLINE_HOUR, ProtocolEvaluator
from bedwatch.evaluation.provisional import PROVISIONAL, evaluate_cut_periods
from bedwatch.evaluation.reading import (
    EXTERNAL_TABLE,
    EvaluatedScores,
    PatientPartition,
    build_score_scan,
    count_scores,
    read_partitions,
)
from bedwatch.evaluation.scans import TableReader, TableScan
from bedwatch.evaluation.series import ScoreSeries
from bedwatch.evaluation.series_partition import IS_EVALUATED, SeriesPartition, add_group_indices
from bedwatch.evaluation.stays import GROUPS, StayGroups
from bedwatch.evaluation.turning_points import build_turning_point_scan, measure_turning_points
from bedwatch.features.channels import Channels
from bedwatch.features.cohort import is_scored, list_stay_rules
from bedwatch.models.interface import Model, Population, Reference, get_model_class
from bedwatch.registry.model_files import LEFT_OUT, StoredModel, has_model, load_held_out_models, load_model
from bedwatch.registry.population import get_population, get_reference_file
from bedwatch.schemas import (
    HELD_OUT_SCORES,
    ID_COLUMNS,
    LEFT_OUT_SCORES,
    METRICS,
    PERIOD_FEATURES,
    STAY_KEY,
    TURNING_POINTS,
)
from bedwatch.scoring.eligibility import describe_limits, get_population_limits
from bedwatch.statistics.metrics import MergeableMetrics, Metric, SampleSize
from bedwatch.statistics.partitions import Partitions, SortedRows
from bedwatch.storage.paths import write_atomically
from bedwatch.storage.runs import get_last_run
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Study
from bedwatch.study.splits import is_cross_validated

_MIN_TEST_CASES = 50
"""With fewer, the summary recommends cross-validation."""


class Evaluator:
    """The functions that it gives to `Partitions` may be pickled, so none refers to the instance."""

    def __init__(
        self,
        reader: TableReader,
        store: TableStore,
        study: Study,
        model_store: TableStore,
        series: Sequence[ScoreSeries],
    ) -> None:
        """Read the tables once for all `series` that will be evaluated or compared."""
        self._reader, self._store, self._study, self._model_store = reader, store, study, model_store
        self._models = {
            side.name: self._load_scoring_model(side) for side in {side.name: side for side in series}.values()
        }
        self._inputs: dict[str, pl.DataFrame | None] = {}
        self._records: pa.Table | None = None
        self._stay_count, self._score_counts = store.count_rows("stays"), dict[str, int]()
        self._partitions = read_partitions(reader, store, *self._plan_scans(series))
        self._groups = self._partitions.compute_summary(lambda partition: StayGroups.from_stays(partition.stays))
        self._levels = {name: self._groups.list_levels(name) for name in GROUPS}

    def evaluate(
        self, series: ScoreSeries, comparators: Sequence[ScoreSeries] = ()
    ) -> tuple[pa.Table, dict[str, Any], list[str]]:
        """Return the rows of `metrics`, the counts and the notes for `series`, alone and against `comparators`."""
        store, study, name, target = self._store, self._study, series.name, series.target
        if any(isinstance(side, ExternalSeries) for side in (series, *comparators)):
            self._require_cohort()
        if (model := self._models[name]) and not series.held_out_version:
            series = replace(series, threshold=model.fit.alert_threshold)
        # Metrics from training are reported only in the output directory that holds the training patients.
        local_fit = model.fit if model and self._model_store == store else None
        population = get_population(model, self._model_store, with_fingerprints=False) if model else Population()
        partitions = self._partitions.map_partitions(
            partial(SeriesPartition.from_partition, series, study, self._groups, self._levels)
        )
        size, icu_count, cohort = partitions.compute_summary(
            lambda part: (
                SampleSize.from_frame(part.scores),
                part.icu_score_count,
                description.CohortSummary.from_stays(part.stays, part.scores, part.labels, study.cohort),
            )
        )
        prospective, descriptions = partitions.map_partitions(attrgetter("scores")), list(cohort.counts.metrics)
        unmatched_notes = list(description.list_unmatched_values(self._groups, study.cohort))
        notes = [*series.notes, *unmatched_notes, *_list_folds_without_cases(prospective, series)]

        comparisons = {}
        for comparator in comparators:
            differences, comparisons[comparator.name] = self._compare_series(series, comparator)
            descriptions += differences

        metrics: dict[str, list[Metric]] = {}
        if "prospective" in study.protocols:
            metrics["prospective"] = list(self._measure_scores("prospective", prospective, series))
        if _has_published_cohort(study, name):
            metrics["published"] = self._measure_published_cohort(series)
        headline = _select_headline(next(iter(metrics.values()), []), study)
        # The examples' `scores` and `turning_points` are in-sample if other fits are evaluated.
        examples = {} if series.held_out_version else select_examples(partitions)
        if _has_turning_points(store, study, series):
            descriptions += measure_turning_points(partitions.map_partitions(attrgetter("turning_points")))
        if model and model.table == PERIOD_FEATURES and size.scores:
            if icu_count:
                descriptions.append(Metric("share_in_intensive_care", icu_count / size.scores, size.scores, 0))
            if "prospective" in study.protocols:
                root = self._model_store.output_directory
                fits = load_held_out_models(root, model) if series.held_out_version else [model]
                metrics[PROVISIONAL] = list(evaluate_cut_periods(self._read_records, study, fits, partitions, size))
        if self._has_left_out_scores(name):
            rows = self._partitions.map_partitions(
                partial(_select_left_out_scores, series, study, self._levels["hospital"])
            )
            metrics[LEFT_OUT] = list(self._measure_scores(LEFT_OUT, rows, series))
            for title, value in _select_headline(metrics[LEFT_OUT], study).items():
                headline[f"{title}, hospitals left out"] = value
        ingest_run = get_last_run(store, "ingest")
        descriptions += cohort.summarize_characteristics()
        descriptions += cohort.measure_data_quality(ingest_run.counts.get("hospitals", {}) if ingest_run else {})
        metrics.setdefault("prospective", []).extend(descriptions)

        identity = {"model": name, "model_version": series.held_out_version or series.version}
        table = [metric.to_row(protocol) | identity for protocol, group in metrics.items() for metric in group]
        drift_metrics = self._measure_drift(model, population.reference, partitions) if model else ()
        drift_rows = [metric.to_row("prospective") for metric in drift_metrics]
        identity |= {"model_version": series.version}
        table += [row | identity for row in drift_rows + (local_fit.figures if local_fit else [])]
        counts = {
            "version": series.version,
            "stays": cohort.count_stays(description.CONTROLS) + cohort.count_stays(description.CASES),
            "cases": cohort.count_stays(description.CASES),
            "outcome": study.describe_target(target),
            "headline": headline,
            "is_comparator": study.is_comparator(name),
            "is_probability": series.is_probability,
            **series.describe_origin(),
            "comparators": comparisons,
            "period_hours": study.period_hours,
            "cohort_rules": [rule.exclusion_label for rule in list_stay_rules(study.cohort)],
            "exclusions": [*unmatched_notes, *series.exclusions],
            "exhibits": local_fit.exhibits if local_fit else {},
            "examples": examples,
            "examples_from": [store.get_data_version("stays"), self._stay_count],
            "card": _build_model_card(model, bool(local_fit), population, series) if model else {},
        }
        if model and local_fit and counts["cases"] < _MIN_TEST_CASES and "fold_count" not in counts:
            counts["recommendation"] = _build_recommendation(model, study)
        if not headline:
            notes.append("No metrics: the test patients do not include both cases and controls.")
        return pa.Table.from_pylist(table, METRICS), counts, notes

    def _plan_scans(self, series: Sequence[ScoreSeries]) -> tuple[dict[str, TableScan], int]:
        """Return the scan of each table that `series` need, and about how many rows they give in all."""
        store, study = self._store, self._study

        def list_series(table: str) -> list[str]:
            return sorted({side.name for side in series if table in side.list_tables()})

        scans, row_count, left_out = {}, 0, list(filter(self._has_left_out_scores, self._models))
        score_tables = {table: list_series(table) for table in ("scores", HELD_OUT_SCORES)} | {
            LEFT_OUT_SCORES: left_out
        }
        for table, names in score_tables.items():
            if names:
                scans[table], counts = build_score_scan(table, names), count_scores(self._reader, table)
                row_count += sum(counts[name].get("test", 0) for name in names)
                self._score_counts |= {name: sum(counts[name].values()) for name in names if table == "scores"}
        if names := list_series(EXTERNAL_TABLE):
            scans[EXTERNAL_TABLE] = build_external_scan(names)
        if names := sorted({side.name for side in series if _has_turning_points(store, study, side)}):
            scans[TURNING_POINTS] = build_turning_point_scan(names)
        columns: dict[str, list[str]] = {}
        for name, model in self._models.items():
            if model and model.table == PERIOD_FEATURES:
                columns.setdefault(PERIOD_FEATURES, []).append("icu_hours")
            if _has_published_cohort(study, name) and (published_columns := get_model_class(name).published_columns):
                columns.setdefault(study.get_feature_table(name), []).extend(published_columns)
        for table, names in columns.items():
            scans[table] = TableScan(table, list(dict.fromkeys([*ID_COLUMNS, "hours", *names])))
        return scans, row_count + sum(store.count_rows(table) for table in scans if table not in score_tables)

    def _load_scoring_model(self, series: ScoreSeries) -> StoredModel | None:
        directory, name = self._model_store.output_directory, series.name
        model = load_model(directory, name) if has_model(directory, name) else None
        return model if model and model.version == series.version else None

    def _read_records(self, keys: pl.DataFrame) -> pa.Table:
        """Return the `records` of at least the stays `keys`. Models with equal test scores ask for the same stays."""
        if self._records is None or len(
            keys.join(pl.DataFrame(self._records.select(STAY_KEY)), on=STAY_KEY, how="anti")
        ):
            self._records = self._reader.collect_rows(TableScan("records", keys=keys.to_arrow())).combine_chunks()
        return self._records

    def _has_left_out_scores(self, name: str) -> bool:
        return bool((model := self._models[name]) and self._model_store == self._store and LEFT_OUT in model.fit.counts)

    def _require_cohort(self) -> None:
        in_cohort = is_scored(self._study.cohort, pl.col, ())
        if not self._partitions.compute_summary(lambda partition: len(partition.stays.filter(in_cohort))):
            raise BedwatchError("no stay meets the study's cohort rules, so there is nothing to evaluate")

    def _compare_series(self, series: ScoreSeries, comparator: ScoreSeries) -> tuple[list[Metric], dict[str, Any]]:
        """Return the paired metrics, and the comparator's entry of `comparators` in the run's counts."""
        pairs = self._partitions.map_partitions(partial(_select_pairs, series, comparator, self._study))
        metrics = list(compare_scores(pairs, series, comparator, self._study))
        difference = next(metric for metric in metrics if metric.metric == "auroc_difference").to_row("prospective")
        hours = pairs.compute_summary(lambda rows: dict.fromkeys(rows["hours"].unique().sort().head(2), 1))
        return metrics, {
            "outcome": None if comparator.has_target(series.target) else self._study.describe_target(comparator.target),
            "hour": next(iter(hours)) if len(hours) == 1 else None,
            "auroc_difference": [difference["value"], difference["low"], difference["high"]],
        }

    def _measure_published_cohort(self, series: ScoreSeries) -> list[Metric]:
        study, model_class = self._study, get_model_class(series.name)
        table = study.get_feature_table(series.name)
        whole_table = self._store.open_dataset(table) if model_class.published_columns is None else None
        flags = {}
        if columns := model_class.published_columns:
            counts = self._partitions.compute_summary(methodcaller("count_nonzero", table, columns))
            flags = {f"any_{name}": count > 0 for name, count in counts.items()}

        def select_cohort(partition: PatientPartition) -> tuple[pl.DataFrame, MergeableMetrics]:
            labels = partition.get_labels(study, series.target)
            scores, features = (
                series.select_scores(partition, labels).scores,
                whole_table or partition.open_dataset(table, flags),
            )
            rows, exclusions = model_class.select_published_cohort(study, scores, features, labels)
            return add_test_folds(rows, partition.stays, [series.held_out_split]), MergeableMetrics(exclusions)

        cohort = self._partitions.map_partitions(select_cohort)
        exclusions = cohort.compute_summary(itemgetter(1)).metrics
        return [*self._measure_scores("published", cohort.map_partitions(itemgetter(0)), series), *exclusions]

    def _measure_scores(self, protocol: str, scores: Partitions[pl.DataFrame], series: ScoreSeries) -> Iterator[Metric]:
        if not scores.compute_summary(len):
            return
        evaluator = ProtocolEvaluator(self._study, series.target, series.is_probability, series.has_alerts)
        yield from evaluator.evaluate_pooled(scores, protocol == "prospective", series.threshold)
        if protocol == LEFT_OUT:
            yield from evaluator.evaluate_subgroups(scores, {"hospital": self._levels["hospital"]})
            return
        yield from evaluator.evaluate_over_time(scores, per_change=protocol == "published")
        if protocol == "prospective":
            for metric in evaluator.evaluate_alerts(scores, series.threshold):
                yield replace(metric, point=-metric.point) if series.is_negated and metric.point else metric
            yield from evaluator.evaluate_subgroups(scores, self._levels)

    def _measure_drift(
        self, model: StoredModel, reference: Reference, partitions: Partitions[SeriesPartition]
    ) -> Iterator[Metric]:
        if model.table not in self._inputs:
            scan = drift.build_input_scan(self._store, model.table, self._study)
            self._inputs[model.table] = pl.DataFrame(self._reader.collect_rows(scan)).rechunk() if scan else None
        risks = pl.DataFrame(
            self._reader.collect_rows(drift.build_risk_scan(model.name, self._score_counts[model.name]))
        )
        samples = [rows for rows in (self._inputs[model.table], risks) if rows is not None]
        keys, stay_count = pl.concat(rows.select(STAY_KEY).unique() for rows in samples), self._stay_count

        def select_stays(partition: SeriesPartition) -> SortedRows:
            stays = partition.stays.select(*STAY_KEY, *drift.STATICS, "hospital", "month", "scored", "test")
            stays = stays.with_columns(has_statics=drift.match_static_sample(partition.stays, stay_count))
            others = stays.filter(~pl.col("has_statics")).join(keys, on=STAY_KEY, how="semi")
            return SortedRows.from_frame(pl.concat([stays.filter("has_statics"), others]), STAY_KEY)

        stays = partitions.compute_summary(select_stays).rows.with_row_index("number")
        values = {name: column for rows in samples for name, column in drift.number_values(rows, stays).items()}
        names = Channels.from_study(model.table, self._study).list_input_channels(model.build_model().columns())
        yield from description.measure_missingness({name: values[name] for name in names if name in values}, stays)

        values |= drift.get_static_values(stays.filter("has_statics"))
        is_complete = {drift.RISK, "age_years"} <= reference.keys()
        if not is_complete and self._model_store == self._store and not model.fit.recalibration:
            # Training patients' risks exist only after scoring. Store them for other hospitals that use the model.
            is_training = (stays["scored"] & (~stays["test"] | model.has_held_out_fits)).to_numpy()
            measured = drift.build_reference(
                {name: values[name] for name in values if name not in reference}, is_training
            )
            if reference := measured | reference:
                file = get_reference_file(self._store.output_directory, model)
                write_atomically(file, json.dumps(reference).encode())
        yield from drift.measure_drift(values, reference, stays)


def _has_published_cohort(study: Study, name: str) -> bool:
    if "published" not in study.protocols or name not in study.models:
        return False
    subclasses = (base for base in get_model_class(name).__mro__ if base is not Model)
    return any({"published_rows", "select_published_cohort"} & vars(base).keys() for base in subclasses)


def _has_turning_points(store: TableStore, study: Study, series: ScoreSeries) -> bool:
    is_supported = series.name in study.models and get_model_class(series.name).finds_turning_points
    return is_supported and not series.held_out_version and store.has_table(TURNING_POINTS)


def _select_pairs(
    series: ScoreSeries, comparator: ScoreSeries, study: Study, partition: PatientPartition
) -> pl.DataFrame:
    labels, sides = partition.get_labels(study, series.target), (series, comparator)
    model_rows, comparator_rows = (
        side.select_scores(partition, labels).scores.filter("in_cohort").select(PAIRED_COLUMNS) for side in sides
    )
    pairs = build_pairs(model_rows, comparator_rows, labels)
    return add_test_folds(pairs, partition.stays, [side.held_out_split for side in sides])


def _select_left_out_scores(
    series: ScoreSeries, study: Study, hospitals: list[str], partition: PatientPartition
) -> pl.DataFrame:
    labels = partition.get_labels(study, series.target, training_only=True)
    rows = partition.select_model_rows([LEFT_OUT_SCORES], series.name)
    scores = EvaluatedScores.from_rows(rows, labels, partition.stays).scores.filter(IS_EVALUATED)
    return add_group_indices(scores, partition.stays, {"hospital": hospitals})


def _select_headline(metrics: list[Metric], study: Study) -> dict[str, float]:
    titles = {
        ("auroc", None): "AUROC over all periods",
        ("auroc", HEADLINE_HOUR / study.period_hours): f"AUROC at hour {HEADLINE_HOUR}",
        ("calibration_slope", None): "calibration slope",
        ("utility", None): "utility",
    }
    values: dict[tuple[str, float | None], float] = {
        (row.metric, row.period): row.value for row in metrics if row.value is not None and not row.stratum
    }
    return {title: float(values[key]) for key, title in titles.items() if math.isfinite(values.get(key, math.nan))}


def _list_folds_without_cases(scores: Partitions[pl.DataFrame], series: ScoreSeries) -> list[str]:
    if not ((split := series.held_out_split) and is_cross_validated(split)):
        return []
    if not (
        case_counts := scores.compute_summary(lambda rows: dict(rows.filter("label")[TEST_FOLD].value_counts().rows()))
    ):
        return []
    fold_count = split.folds or 0
    empty_count = fold_count - len(case_counts)
    note = f"{empty_count} of {fold_count} folds have no score before an outcome, so the AUROC omits their controls."
    return [note] * bool(empty_count)


def _build_recommendation(model: StoredModel, study: Study) -> str | None:
    """Recommend cross-validation, except for a comparator beside other models, which may apply to few patients."""
    if study.is_comparator(model.name) and not all(map(study.is_comparator, study.models)):
        return None
    command = "run --retrain"
    if model.is_transferred:
        command = "recalibrate --models-from DIR" if model.fit.recalibration else "train --from-model DIR"
    return (
        f"The test set has under {_MIN_TEST_CASES} cases, so its metrics are imprecise. To evaluate on all patients by "
        f"cross-validation, use `{command} --set split.folds=5`."
    )


def _build_model_card(
    model: StoredModel, is_local: bool, population: Population, series: ScoreSeries
) -> dict[str, Any]:
    study = model.provenance.study
    if series.held_out_split:
        study = study | {"split": series.held_out_split.model_dump(mode="json")}
    return {
        "is_own": is_local,
        "table": model.table,
        "population": [
            describe_limits(name, *limits)
            for name, limits in get_population_limits(model.name, model.settings, population).items()
        ],
        "follows_alert_rule": bool(model.fit.recalibration) or get_model_class(model.name).follows_alert_rule,
        "study": {key: study.get(key) for key in ("name", "cohort", "split", "alerts")},
        "settings": study["models"][model.name],
        "table_versions": model.provenance.table_versions,
        "counts": model.fit.counts,
        "notes": model.fit.notes,
        "recalibration": model.fit.recalibration,
        "threshold": model.fit.alert_threshold,
        "evaluated_threshold": series.threshold,
    }
