"""CRIB-II (Parry et al. 2003): a score of 0 to 27 from sex, birth weight, gestation, temperature and base excess."""

from typing import Self

import numpy as np
import pyarrow as pa
from scipy.special import expit

from bedwatch.features.stream_tables import ROLLING_FEATURES, flatten_steps
from bedwatch.models.common import infants
from bedwatch.models.common.infant_cohorts import FENG_RULES, LEE_RULES, select_published_steps
from bedwatch.models.common.published import compute_published_metrics
from bedwatch.models.interface import Fit, Parts, Scores, TrainingRows, WorkerGroup
from bedwatch.study.section import Section
from bedwatch.study.settings import Study

ALERT_SCORE = 11
_RESULTS = ["admission_temperature", "admission_base_excess"]
_AVAILABLE_HOURS = [f"{name}_hours" for name in _RESULTS]

_ = np.nan
# [female or male, weight in steps of 250 g from 251-500, completed weeks from 22]. A gap cannot be scored.
_SIZE_POINTS = np.array([
    [
        [14, 13, 12, 11, 11, 10, 10,  _,  _,  _,  _],
        [13, 12, 11, 10,  9,  8,  8,  7,  7,  7,  _],
        [ _, 11, 10,  9,  8,  7,  6,  5,  5,  5,  5],
        [ _, 11, 10,  8,  7,  6,  5,  4,  3,  3,  3],
        [ _,  _,  _,  _,  7,  5,  4,  3,  2,  1,  1],
        [ _,  _,  _,  _,  _,  6,  4,  3,  1,  0,  0],
        [ _,  _,  _,  _,  _,  _,  _,  3,  1,  0,  0],
        [ _,  _,  _,  _,  _,  _,  _,  _,  1,  0,  0],
        [ _,  _,  _,  _,  _,  _,  _,  _,  2,  0,  0],
        [ _,  _,  _,  _,  _,  _,  _,  _,  _,  1,  0],
        [ _,  _,  _,  _,  _,  _,  _,  _,  _,  _,  0],
    ],
    [
        [15, 14, 13, 12, 11, 10, 10,  _,  _,  _,  _],
        [14, 13, 12, 11, 10,  9,  8,  8,  8,  8,  _],
        [ _, 12, 11, 10,  8,  7,  7,  6,  6,  6,  6],
        [ _, 12, 10,  9,  8,  7,  6,  5,  4,  3,  3],
        [ _,  _,  _,  _,  8,  6,  5,  3,  3,  2,  1],
        [ _,  _,  _,  _,  _,  6,  5,  3,  2,  1,  0],
        [ _,  _,  _,  _,  _,  _,  _,  3,  1,  0,  0],
        [ _,  _,  _,  _,  _,  _,  _,  _,  2,  0,  0],
        [ _,  _,  _,  _,  _,  _,  _,  _,  3,  0,  0],
        [ _,  _,  _,  _,  _,  _,  _,  _,  _,  1,  0],
        [ _,  _,  _,  _,  _,  _,  _,  _,  _,  _,  0],
    ],
])  # fmt: skip
_TEMPERATURE_FROM, _TEMPERATURE_POINTS = [29.7, 31.3, 32.9, 34.5, 36.1, 37.6, 39.2, 40.8], [5, 4, 3, 2, 1, 0, 1, 2, 3]
_BASE_EXCESS_FROM = [-26, -22, -17, -12, -7, -2, 3]


def compute_crib2_score(statics: np.ndarray, temperature: np.ndarray, base_excess: np.ndarray) -> np.ndarray:
    """Return the score, or NaN where an input is missing or outside the tables. Inputs are rounded to match."""
    cell = np.array([statics[:, 2], np.ceil(statics[:, 1] / 250) - 2, np.floor(statics[:, 0]) - 22])
    scorable = ((cell >= 0) & (_SIZE_POINTS.shape > cell.T).T).all(0) & ~np.isnan(temperature + base_excess)
    points = _SIZE_POINTS[tuple(np.where(scorable, cell, 0).astype(int))]
    points += np.take(_TEMPERATURE_POINTS, np.digitize(np.floor(temperature * 10 + 0.5) / 10, _TEMPERATURE_FROM))
    points += len(_BASE_EXCESS_FROM) - np.digitize(np.floor(base_excess + 0.5), _BASE_EXCESS_FROM)
    return np.where(scorable, points, np.nan)


def compute_crib2_risk(score: np.ndarray | int) -> np.ndarray:
    """Return the published risk of death before discharge for `score`."""
    return expit(-6.476 + 0.450 * score)


class Crib2(infants.InfantModel):
    Settings = Section
    feature_set = ROLLING_FEATURES
    required_statics = ("gestation_weeks", "birth_weight_g", "sex")
    follows_alert_rule = False
    is_comparator = True

    @classmethod
    def fit(cls, settings: Section, study: Study, rows: TrainingRows, team: WorkerGroup) -> Fit:
        """Evaluate the score with the papers' protocol. It has no parameters to fit."""
        steps = infants.read_labelled_steps(rows, study, 2, _RESULTS)
        stays = steps.filter(is_last := (steps["to_end"] == 0).to_numpy()).with_columns(label="died")
        statics, temperature, base_excess = (stays[name].to_numpy() for name in ("statics", *_RESULTS))
        is_scored = ~np.isnan(compute_crib2_score(statics, temperature, base_excess))
        # Feng et al. draw a missing admission temperature from this range.
        drawn = np.random.default_rng(study.seed).uniform(35, 38, len(stays))
        score = compute_crib2_score(statics, np.where(np.isnan(temperature), drawn, temperature), base_excess)
        in_feng_cohort, figures = select_published_steps(rows, study, steps, FENG_RULES)
        in_lee_cohort, _ = select_published_steps(rows, study, steps, LEE_RULES)
        for evaluation_unit, in_cohort in (("infant", in_feng_cohort), ("infant with 80 hours of data", in_lee_cohort)):
            mask = in_cohort[is_last] & ~np.isnan(score)
            figures += compute_published_metrics(
                study, evaluation_unit, stays.filter(mask), score[mask], score[mask] >= ALERT_SCORE
            )
        notes = (
            []
            if is_scored.all()
            else [f"{(~is_scored).sum():,} of these stays lack an input, or lie outside the tables, and get no score."]
        )
        return Fit(Parts(), float(compute_crib2_risk(ALERT_SCORE)), infants.count_cohort(steps), notes, figures)

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        return cls()

    def columns(self) -> list[str]:
        return ["steps", *infants.STATIC_COLUMNS, *_RESULTS, *_AVAILABLE_HOURS]

    def scores(self, features: pa.Table) -> Scores:
        row, second = flatten_steps(features)
        score = compute_crib2_score(infants.read_statics(features), *(features[name].to_numpy() for name in _RESULTS))[
            row
        ]
        available_hours = np.maximum(*(features[name].to_numpy() for name in _AVAILABLE_HOURS))[row]
        scored = ~np.isnan(score) & (second / 3600 >= available_hours)
        return Scores(row[scored], second[scored] / 3600, compute_crib2_risk(score[scored]))
