"""The sepsis model's parts, without Spark or Ray."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.special import expit, logit
from sklearn.decomposition import PCA
from sklearn.preprocessing import minmax_scale

from bedwatch.errors import BedwatchError
from bedwatch.features.sepsis_table import SEPSIS_COLUMNS
from bedwatch.labels import Labels
from bedwatch.models.common.cases import assign_stratified_folds, count_cases
from bedwatch.models.interface import Target, WorkerGroup
from bedwatch.models.sepsis import baseline, classifiers, grid
from bedwatch.models.sepsis.cohort import select_published_windows
from bedwatch.models.sepsis.model import Sepsis
from bedwatch.models.sepsis.selection import Selection
from bedwatch.models.sepsis.settings import Grid, SepsisSettings
from bedwatch.registry.model_files import Provenance, load_model, save_model
from bedwatch.schemas import RECORDS
from bedwatch.scoring.rows import Scorer
from bedwatch.study.loading import load_study
from extracts import score_in_batches


def make_features(stays=2, count=240, seed=0):
    """With gaps, a probe that comes late, and beats now and then."""
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((stays * count, 52)) < 0.1, np.nan, rng.normal(size=(stays * count, 52)))
    rows = pd.DataFrame(values.astype(np.float32), columns=list(SEPSIS_COLUMNS)).assign(
        hospital_id="1",
        stay_id=np.repeat([f"{stay:02}" for stay in range(stays)], count),
        hours=np.tile(np.arange(1, count + 1) / 2, stays),
        hrv_source=rng.choice(["beats", "heart_rate"], stays * count),
    )
    rows.loc[rows["hours"] < 60, "perfusion_index_mean"] = np.nan
    return rows[rng.random(len(rows)) < 0.9].reset_index(drop=True)


@pytest.mark.parametrize("name", ["hrv_sdnn", "spo2_mean", "perfusion_index_mean"])
def test_the_baseline_is_the_median_of_the_first_48_hours_or_of_those_so_far(name):
    rows = make_features()
    expected = pd.Series(0.0, rows.index)
    for _, group in rows.dropna(subset=name).groupby(["stay_id", "hrv_source"][: 1 + name.startswith("hrv")]):
        early = group[name].where(group["hours"] < group["hours"].min() + 48)
        expected[group.index] = group[name] - early.expanding().median()
    changes, _ = baseline.compute_changes(pa.Table.from_pandas(rows))
    assert changes[:, list(SEPSIS_COLUMNS).index(name)] == pytest.approx(expected.to_numpy(), abs=1e-6)


def test_selection_keeps_what_differs_in_every_step_and_one_of_each_correlated_pair():
    rng = np.random.default_rng(0)
    label, lead = np.arange(2400) % 2 == 0, rng.uniform(0, 24, 2400)
    always, other = rng.normal(label, 1), rng.normal(label, 1)
    noise = np.repeat(rng.normal(size=1200), 2)
    only_early = np.where(lead > 6, rng.normal(label, 1), 0)
    changes = np.column_stack([noise, always, always * 3 + 0.1 * other, only_early, other, np.ones(2400)])
    pruned = Selection.fit(changes, label, lead, np.arange(6), "pruning")
    assert pruned.kept.tolist() == [1, 4]
    assert pruned.transform_features(changes) == pytest.approx(minmax_scale(changes[:, [1, 4]]))
    by_pca = Selection.fit(changes, label, lead, np.arange(6), "pca").transform_features(changes)
    assert abs(by_pca) == pytest.approx(abs(PCA(0.95).fit_transform(minmax_scale(changes[:, [1, 2, 4]]))))
    assert Selection.fit(changes, label, lead, np.array([0, 5]), "pruning").kept.tolist() == [0]


@pytest.mark.parametrize("name", Grid().classifiers)
def test_a_stored_classifier_equals_scikit_learns(name):
    rng = np.random.default_rng(0)
    inputs, others = rng.random((2, 400, 5))
    label = inputs[:, 0] * inputs[:, 1] + 0.1 * rng.normal(size=400) > 0.35
    estimator = classifiers.fit_classifier(name, inputs, label, 0)
    ours = classifiers.predict_log_odds(name, classifiers.export_classifier(name, estimator, inputs, label), others)
    if hasattr(estimator, "decision_function"):
        assert ours == pytest.approx(estimator.decision_function(others))
    elif name == "naive_bayes":
        assert np.sinh(ours) == pytest.approx(logit(estimator.predict_proba(others)[:, 1]))
    else:
        assert (expit(ours) - 0.005) / 0.99 == pytest.approx(estimator.predict_proba(others)[:, 1])


def test_the_whole_grid_has_the_papers_cells():
    cells = Grid().list_cells()
    assert len(cells) == 8 * 2 + 8 * 4 + 3  # both reductions; each signal alone; each added to HRV
    assert (48, "hrv+spo2", "pruning") in cells
    mean, low, high = grid.compute_mean_with_interval(np.array([0.6, 0.7, 0.7, 0.8]), 4, 1)
    assert (mean, mean - low, high - mean) == pytest.approx(
        (0.7, *[3.18245 * np.sqrt(0.02 / 3 * (1 / 4 + 1 / 3))] * 2), 1e-4
    )


def test_folds_keep_a_patient_whole_and_spread_a_rare_outcome():
    rows = pl.DataFrame({"patient_id": np.repeat(np.arange(40), 3).astype(str), "label": np.arange(120) % 30 == 0})
    assignments = [rows.with_columns(fold=assign_stratified_folds(rows, 4, seed)) for seed in (0, 1)]
    assert assignments[0].select("patient_id", "fold").n_unique() == 40
    assert sorted(assignments[0].filter("label")["fold"]) == [0, 1, 2, 3]
    assert (assignments[0]["fold"] != assignments[1]["fold"]).any()
    with pytest.raises(BedwatchError, match="2 training patients have sepsis and 18 do not"):
        count_cases(rows.head(60).with_columns(stay="patient_id"), "sepsis")


class Infants:
    """Every other one has sepsis at hour 100, and a higher SpO2 SD for the day before."""

    def __init__(self, stays=12):
        rows = pl.from_pandas(make_features(stays)).with_columns(patient_id="stay_id", age_years=0.0)
        is_septic = pl.col("stay_id").cast(int) % 2 == 0
        rows = rows.with_columns(
            pl.col("spo2_sd") + 4 * (is_septic & pl.col("hours").is_between(76, 100)).cast(pl.Float32)
        )
        stays = rows.unique("stay_id").with_columns(length_hours=120.0, died=False, transferred=False)
        onsets = stays.filter(is_septic).select("hospital_id", "stay_id", outcome=pl.lit("sepsis"), hours=100.0)
        episodes = onsets.with_columns(start_hours="hours", end_hours=pl.lit(None, pl.Float64))
        self.labels = Labels.from_frames(Target(("sepsis",), 24), stays, onsets, episodes, 72)
        self.rows = self.labels.add_labels(self.labels.join_stays(rows))

    def read(self, where=None, unlabelled_too=False):
        return self.rows.to_arrow()

    def read_stays(self):
        return self.labels.stays.join(pl.DataFrame(RECORDS.empty_table()).select("stay_id", "spans"), "stay_id", "left")


def test_the_published_windows_end_at_the_onset_or_a_random_time_after_day_3():
    infants = Infants()
    rows = select_published_windows(infants.rows, infants.labels, 48, 0)
    stays = rows.group_by("stay", "label").agg(
        first=pl.col("hours").min(), last=pl.col("hours").max(), end=pl.col("onset").first()
    )
    assert sorted(stays.filter("label")["stay"]) == [0, 2, 4, 6, 8, 10]
    assert set(stays.filter("label")["end"]) == {100}
    assert stays.filter(label=False)["end"].n_unique() > 3
    assert (
        stays.select((pl.col("end") >= 72) & (pl.col("first") >= pl.col("end") - 48) & (pl.col("last") < pl.col("end")))
        .to_series()
        .all()
    )


@pytest.mark.parametrize("classifier", ["forest", "svm"])
def test_it_learns_and_a_long_stay_scores_the_same_in_any_batches(classifier, tmp_path):
    infants, study = Infants(), load_study("nicu")
    grid_settings = {
        "classifiers": ["logistic"],
        "windows": [24, 6],
        "signals": ["spo2", "hrv", "hrv+spo2"],
        "repeats": 2,
    }
    fit = Sepsis.fit(SepsisSettings(classifier=classifier, grid=grid_settings), study, infants, WorkerGroup())
    figures = pl.DataFrame(fit.figures)
    assert figures.filter(metric="importance").sort("value")["stratum"][-1] == "spo2_sd"
    aurocs = dict(figures.filter(metric="grid_auroc").select("stratum", "value").rows())
    assert len(aurocs) == 5
    assert aurocs["logistic, 24 h, spo2, pruning"] > 0.9 > 0.65 > aurocs["logistic, 24 h, hrv, pruning"]

    save_model(tmp_path, "sepsis", fit, Provenance("", study.model_dump(mode="json"), {}, {}))
    stored, rows = load_model(tmp_path, "sepsis"), infants.rows.filter(pl.col("stay") < 2)
    risk = stored.build_model().scores(rows.to_arrow()).risk
    assert risk[rows["label"].fill_null(False)].mean() > 0.7 > 0.1 > risk[~rows["label"].fill_null(True)].mean()
    features = rows.with_columns(started_at=pl.lit(None, pl.Datetime("us", "UTC"))).to_arrow()
    assert score_in_batches(Scorer(stored), features, 7)["scores"]["risk"].to_numpy() == pytest.approx(risk)
