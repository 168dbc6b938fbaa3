"""CI-M's parts, without Spark or Ray."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest
import statsmodels.api as sm
import torch
from scipy.sparse import csr_array
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from bedwatch.errors import BedwatchError
from bedwatch.labels import Labels
from bedwatch.models.alerts import find_sensitivity_threshold
from bedwatch.models.cim.calibration import Calibration, HeldOut, Spline
from bedwatch.models.cim.fitting import compute_held_out_index
from bedwatch.models.cim.inputs import Inputs
from bedwatch.models.cim.model import CriticalityIndex
from bedwatch.models.cim.settings import CimSettings
from bedwatch.models.common.stack import forward, initialize_weights
from bedwatch.models.interface import Target, WorkerGroup, get_model_class
from bedwatch.models.logistic import fit_penalised_logistic
from bedwatch.schemas import EPISODES, STAY_KEY
from bedwatch.simulation.picu import simulate_picu
from bedwatch.study.loading import load_study
from bedwatch.training.rows import TableRows
from extracts import SMALL_PICU, Ingested


def test_the_stack_equals_its_networks_one_by_one():
    rng = np.random.default_rng(0)
    stack = [rng.normal(size=(3, *part.shape[1:])) for part in initialize_weights(7, [4, 5, 6], 2, rng)]
    inputs = rng.normal(size=(3, 11, 7))
    logits = forward(stack, inputs)
    assert forward([torch.tensor(part) for part in stack], torch.tensor(inputs)).numpy() == pytest.approx(logits)
    for slot in range(3):
        for fold in range(2):
            units = inputs[slot] @ stack[0][slot][:, 4 * fold : 4 * fold + 4] + stack[1][slot, fold]
            for layer in (2, 4, 6):
                units = np.where(units > 0, units, 0) @ stack[layer][slot, fold] + stack[layer + 1][slot, fold]
            assert logits[slot, fold] == pytest.approx(units[:, 0])


def test_unpenalised_logistic_regression_equals_statsmodels():
    rng = np.random.default_rng(1)
    design = np.column_stack([np.ones(500), rng.normal(size=(500, 2))])
    outcome = rng.random(500) < expit(design @ [-2, 1, 0.5])
    coefficients = fit_penalised_logistic(design, outcome, np.zeros(3), np.zeros(3))
    assert coefficients == pytest.approx(sm.Logit(outcome, design).fit(disp=0).params, abs=1e-4)


def test_the_splines_penalty_is_its_squared_curvature_and_its_tails_are_straight():
    rng = np.random.default_rng(2)
    index = rng.normal(size=2000)
    spline = Spline.fit(index, index > 1)
    bends = rng.normal(size=spline.mixing.shape[1])
    z, step = np.linspace(-8, 8, 16_001, retstep=True)
    ones = np.ones_like(z)
    curve = spline.build_design(z * spline.standard[1] + spline.standard[0], ones, ones, ones)[:, -len(bends) :] @ bends
    curvature = np.diff(curve, 2) / step**2
    assert (curvature**2).sum() * step == pytest.approx(bends @ bends, rel=1e-3)
    assert curvature[[0, 1000, -1000, -1]] == pytest.approx(0, abs=1e-5)


def test_calibration_recovers_a_true_curve_and_a_periods_specific_level():
    rng = np.random.default_rng(3)
    index, ventilated, period = rng.normal(size=60_000), rng.random(60_000) < 0.3, rng.integers(1, 7, 60_000)
    truth = expit(-3 + index + 0.8 * np.maximum(index, 0) + 0.7 * ventilated + 0.6 * (period == 3))
    rows = HeldOut(
        index, ventilated, np.ones(60_000, bool), period, rng.random(60_000) < truth, rng.integers(0, 5, 60_000)
    )
    calibration, _ = Calibration.fit(rows, 6, range(1, 7))
    error = np.abs(calibration.predict_risk(index, ventilated, rows.had_icu, period) - truth)
    assert max(error.mean(), error[period == 3].mean()) < 0.012


def test_merging_rows_into_index_bins_changes_no_risk_by_one_percent(monkeypatch):
    rng = np.random.default_rng(4)
    index, ventilated, period = rng.normal(size=8000), rng.random(8000) < 0.3, rng.integers(1, 3, 8000)
    died = rng.random(8000) < expit(-3 + 2 * index + 0.7 * ventilated)
    rows = HeldOut(index, ventilated, np.ones(8000, bool), period, died, rng.integers(0, 3, 8000))
    merged, counts = rows.merge_rows(0.04)
    assert len(counts) < 2000
    assert (counts.sum(), counts @ merged.died) == (8000, died.sum())
    actual, actual_loss = Calibration.fit(rows, 2, [1, 2])
    monkeypatch.setattr(HeldOut, "merge_rows", lambda self, bin_width: (self, np.ones(8000, int)))
    expected, expected_loss = Calibration.fit(rows, 2, [1, 2])
    columns = index, ventilated, rows.had_icu, period
    assert actual.predict_risk(*columns) == pytest.approx(expected.predict_risk(*columns), rel=0.01)
    assert actual_loss == pytest.approx(expected_loss, rel=1e-3)


def test_the_held_out_index_is_that_of_the_rows_period_and_fold():
    rng = np.random.default_rng(5)
    stack = [rng.normal(size=(3, *layer.shape[1:])) for layer in initialize_weights(7, [4, 5], 2, rng)]
    matrix = rng.normal(size=(50, 7)) * (rng.random((50, 7)) < 0.5)
    period, fold = rng.integers(1, 4, 50), rng.integers(0, 2, 50)
    data = SimpleNamespace(inputs=matrix[:, :3], drugs=csr_array(matrix[:, 3:]), period=period, fold=fold)
    expected = forward(stack, np.array([matrix] * 3))[period - 1, fold, np.arange(50)]
    assert compute_held_out_index(data, stack, WorkerGroup(thread_count=3)) == pytest.approx(expected)


def test_the_threshold_is_the_highest_that_reaches_the_sensitivity():
    assert [find_sensitivity_threshold(sensitivity, np.arange(1, 21) / 100) for sensitivity in (0.85, 0.86, 1)] == [
        0.04,
        0.03,
        0.01,
    ]


def test_before_its_first_result_a_variable_takes_the_median_of_first_values_at_that_age(extract):
    infant, child = (None, 6, None, None, None), (5, None, None, None, None)
    for stay in range(10):
        first = [130, 140, 150, 160, 200, 80, 85, 90, 95, 100][stay]
        extract.add_stay(stay, end=12, age=infant if stay < 5 else child)
        extract.add_vital("Heart Rate", first, "bpm", 7, stay=stay).add_vital("Heart Rate", 20, "bpm", 8, stay=stay)
    rows = extract.ingest().featurize_periods().to_arrow()
    inputs = Inputs.fit(rows, ["heart_rate"], 0)
    everyone = (100 + 130) / 2
    assert inputs.medians[:, 0].tolist() == [everyone] * 3 + [150] + [everyone] * 2 + [90] + [everyone] * 4

    unmeasured = pl.DataFrame(rows)[[0, 10]]
    at_median = unmeasured.with_columns(
        **dict.fromkeys(["heart_rate_mean", "heart_rate_min", "heart_rate_max"], pl.Series([150.0, 90.0]))
    )
    assert inputs.build_matrix(unmeasured.to_arrow())[:, -3:] == pytest.approx(
        inputs.build_matrix(at_median.to_arrow())[:, -3:]
    )


class Rows:
    def __init__(self, rows):
        stays = rows.select(*STAY_KEY, "age_years", died="label", length_hours=None, transferred=False).unique()
        deaths = stays.filter("died").select(*STAY_KEY, outcome=pl.lit("death"), hours=pl.lit(None, float))
        self.labels = Labels.from_frames(Target(), stays, deaths, pl.DataFrame(EPISODES.empty_table()))
        self.rows = self.labels.join_stays(rows).with_columns(is_typical=True).to_arrow()

    def sample_stays(self, most_moments):
        return self

    def read(self, where, skipped_columns):
        return self.rows.filter(where).drop_columns(skipped_columns)


def fit_cim(rows, **settings):
    settings = CimSettings(common_steps=150, period_steps=10, **settings)
    return CriticalityIndex.fit(settings, load_study("picu"), Rows(rows), WorkerGroup())


@pytest.fixture(scope="module")
def with_ward_patients(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ward")
    simulate_picu(directory, 1500, seed=3, hospital_count=4, ward_fraction=0.2)
    ingested = Ingested(directory)
    return ingested.featurize_periods().join(ingested["stays"].select("stay_id", label="died"), on="stay_id")


def test_periods_with_few_deaths_share_a_model_and_later_hours_take_the_last(with_ward_patients):
    fit = fit_cim(with_ward_patients, target="death")
    model = CriticalityIndex.from_parts(fit.parts)
    assert any("periods, from period" in note and "under 10 cases" in note for note in fit.notes)
    assert np.array_equal(model.weights[0][-1], model.weights[0][-2])
    late = with_ward_patients.filter(period=40).with_columns(pl.col("drug_periods").list.eval(pl.element() * 0))
    risk = model.predict_risk(late.to_arrow())
    assert ((risk > 0) & (risk < 1)).all()
    assert risk == pytest.approx(model.predict_risk(late.with_columns(period=30).to_arrow()))


def test_the_index_can_learn_intensive_care_where_there_are_ward_patients(with_ward_patients):
    rows = with_ward_patients.filter(pl.col("period") <= 4)
    fit = fit_cim(rows, target="care")
    model = CriticalityIndex.from_parts(fit.parts)
    first = rows.filter(period=1)
    index = forward([layer[:1] for layer in model.weights], model.inputs.build_matrix(first.to_arrow())[None])[0].mean(
        0
    )
    assert fit.counts["target"] == "care"
    assert roc_auc_score(first["icu_hours"] > 0, index) > 0.9
    assert "cross-validation" in fit_cim(rows).notes[0]
    with pytest.raises(BedwatchError, match="target=care needs"):
        fit_cim(rows.filter("had_icu"), target="care")


@pytest.mark.parametrize("keep", [~pl.col("label"), pl.lit(False)])
def test_too_few_deaths_to_fit_at_all_raises_a_clear_error(with_ward_patients, keep):
    with pytest.raises(BedwatchError, match="too few patients to fit: 0 training patients"):
        fit_cim(with_ward_patients.filter(keep))


def test_a_score_does_not_depend_on_its_batch(with_ward_patients):
    rows = with_ward_patients.filter(pl.col("period") <= 2)
    model = CriticalityIndex.from_parts(fit_cim(rows, target="death").parts)
    table = pa.table(rows.to_arrow())
    alone = [model.predict_risk(table.slice(row, 1))[0] for row in range(20)]
    assert model.predict_risk(table)[:20] == pytest.approx(alone, rel=1e-11)


@pytest.mark.parametrize("name", ["cim", "ensemble"])
def test_a_thinned_cohort_keeps_its_cases_and_its_risks_level(picu, name):
    # The blend is calibrated on its folds' learners, and with two folds those are too unlike the final ones.
    settings = [*SMALL_PICU, "split.test_share=0", "models.ensemble.folds=5", "models.ensemble.learners=[trees]"]
    study = load_study("picu", [*settings, f"models.{name}.most_moments=25000"])
    rows, sampled_rows = (
        TableRows.from_store(picu.store, name, each) for each in (load_study("picu", settings), study)
    )
    retained = pl.DataFrame(sampled_rows.read()).unique("stay")
    assert retained["died"].sum() == pl.DataFrame(rows.read()).unique("stay")["died"].sum()
    assert retained["is_typical"].sum() == pytest.approx(len(rows.labels.stays) / 3, rel=0.1)

    model = get_model_class(name).from_parts(
        get_model_class(name).fit(study.models[name], study, sampled_rows, WorkerGroup()).parts
    )
    all_rows = rows.read(ds.field("complete") & (ds.field("hours") <= 180))
    typical_rows = all_rows.filter(pc.is_in(all_rows["stay_id"], retained.filter("is_typical")["stay_id"].to_arrow()))
    unseen = all_rows.filter(pc.invert(pc.is_in(all_rows["stay_id"], retained["stay_id"].to_arrow())))
    # If calibrated on the whole case-enriched sample, its risks would be three times too high.
    assert model.scores(unseen).risk.mean() == pytest.approx(typical_rows["label"].to_numpy().mean(), rel=0.4)
