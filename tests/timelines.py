"""A builder of `records`, for tests of the severity scores and outcome definitions. Times are in hours."""

from collections import defaultdict

import polars as pl
import pyarrow as pa

from bedwatch.features.feature_sets import build_feature_set
from bedwatch.schemas import RECORDS
from bedwatch.study.loading import load_study

SCORE_NAMES = ("phoenix", "psofa", "pelod2", "pim3", "nsofa", "sofa", "qsofa", "news2")
ALL_SCORES = f"models={{{', '.join(f'{name}: {{}}' for name in SCORE_NAMES)}}}"
STUDY = load_study("picu", [ALL_SCORES])


def to_seconds(hours):
    return None if hours is None else round(hours * 3600)


class Stay:
    def __init__(self, age_years=50.0, length_hours=24.0, **statics):
        self.statics = {"age_years": age_years, "length_hours": length_hours, **statics}
        self.results, self.spans = defaultdict(list), []

    def add_results(self, hours, available=None, **values):
        """A value of None is skipped."""
        for name, value in values.items():
            if value is not None:
                self.results[name].append((to_seconds(hours), float(value), to_seconds(available or hours)))
        return self

    def add_order(self, name, start, stop=None, ongoing=True, available=None, kind="drug"):
        times = {"start": start, "stop": stop, "available": available or start}
        self.spans.append(
            {"kind": kind, "name": name, "ongoing": ongoing} | {k: to_seconds(v) for k, v in times.items()}
        )
        return self

    def to_row(self, stay_id):
        series = [
            {
                "variable": name,
                **dict(zip(("observed", "value", "available"), zip(*sorted(rows), strict=True), strict=True)),
            }
            for name, rows in self.results.items()
        ]
        return {"hospital_id": "a", "stay_id": str(stay_id), "series": series, "spans": self.spans} | self.statics


def build_records(stays):
    return pa.RecordBatch.from_pylist([stay.to_row(index) for index, stay in enumerate(stays)], RECORDS)


def compute_scores(name, stays, study=STUDY):
    """Return the rows of `severity_scores` for the score `name`, in order of `stays` and time."""
    features = build_feature_set("severity_scores", study, model_name=name)
    return pl.DataFrame(pa.Table.from_batches(features.kernel(build_records(stays)), features.schema))


def compute_points(name, stay, column="points"):
    return compute_scores(name, [stay])[column].to_list()
