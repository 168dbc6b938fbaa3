"""The ensemble's parts against plain references, and the whole on every feature table, without Spark."""

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings, strategies as st
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from bedwatch.errors import BedwatchError
from bedwatch.features.feature_sets import build_feature_set
from bedwatch.models.common.trees import Trees
from bedwatch.models.ensemble.boosted import DEPTH, BoostedTrees
from bedwatch.models.ensemble.descending import Recurrence
from bedwatch.models.ensemble.history import ASPECTS, compute_history
from bedwatch.models.ensemble.model import Ensemble
from bedwatch.models.ensemble.recurrent import RecurrentNetwork, initialize_weights
from bedwatch.models.ensemble.scaling import Scaling
from bedwatch.models.ensemble.timeline import Timeline
from bedwatch.models.ensemble.weighting import fit_blend_weights
from bedwatch.models.interface import Explanation, WorkerGroup
from bedwatch.registry.model_files import Provenance, load_model, save_model
from bedwatch.schemas import STAY_KEY
from bedwatch.scoring.reasons import rank_reasons
from bedwatch.scoring.rows import Scorer
from bedwatch.study.settings import Reasons
from extracts import Ingested, score_in_batches
from recordings import Streams

time_steps = st.lists(st.tuples(st.integers(1, 9), st.lists(st.integers(-20, 20), max_size=3)), min_size=1, max_size=12)


def compute_reference_history(hours, groups):
    """Return the aspects at the last of `hours`, computed directly from the results in `groups`."""
    now, measurements = hours[-1], [(at, group) for at, group in zip(hours, groups, strict=True) if group]
    if not measurements:
        return {name: 0 if name.endswith(("count", "rate")) else np.nan for name in ASPECTS}
    values = pd.Series([value for _, group in measurements for value in group], dtype=float)
    latest, first, several = values.iloc[-1], np.mean(measurements[0][1]), len(values) > 1
    aspects = {"latest": latest, "since": now - measurements[-1][0], "count": len(values), "first": first}
    aspects |= {"rate": len(values) / (now - hours[0] + 1), "mean": values.mean(), "sd": values.std()}
    aspects |= {"min": values.min(), "max": values.max(), "shift": latest - values.mean() if several else np.nan}
    aspects["step"] = latest - measurements[-2][1][-1] if len(measurements) > 1 else np.nan
    for window, width in (("short", 6), ("long", 24)):
        recent = pd.Series([value for at, group in measurements if at > now - width for value in group], dtype=float)
        before = [group[-1] for at, group in measurements if at <= now - width]
        aspects |= {f"{window}_count": len(recent), f"{window}_sd": recent.std()}
        aspects |= {f"{window}_{name}": recent.agg(name) if len(recent) else latest for name in ("mean", "min", "max")}
        aspects[f"{window}_change"] = latest - [first, *before][-1] if len(recent) and several else np.nan
    return aspects


@settings(max_examples=40)
@given(st.lists(time_steps, min_size=1, max_size=3))
def test_history_equals_a_reference_implementation(stays):
    hours = [np.cumsum([gap for gap, _ in stay]).astype(float) for stay in stays]
    groups = [group for stay in stays for _, group in stay]
    readings = [
        [len(group), np.mean(group), np.std(group, ddof=len(group) > 1), min(group), max(group), group[-1]]
        for group in groups
        if group
    ]
    timeline = Timeline(
        np.repeat(np.arange(len(stays)), [len(stay) for stay in stays]),
        np.concatenate(hours),
        np.zeros((len(groups), 0), np.float32),
        np.zeros(len(readings), np.int32),
        np.flatnonzero([bool(group) for group in groups]),
        np.array(readings, np.float32).reshape(-1, 6),
    )
    expected = pd.DataFrame(
        compute_reference_history(at[:end], [group for _, group in stay[:end]])
        for at, stay in zip(hours, stays, strict=True)
        for end in range(1, len(stay) + 1)
    )
    mask, column_indices = np.arange(len(groups)) % 3 != 1, np.arange(len(ASPECTS))[None]
    parts = [
        compute_history(timeline, block, mask[block], column_indices, np.array([6.0, 24.0]))
        for block in timeline.iter_blocks(5)
    ]
    assert (
        pytest.approx(expected[list(ASPECTS)].to_numpy(float)[mask], abs=2e-3, nan_ok=True)
        == np.concatenate(parts, axis=1).T
    )


def test_boosted_trees_give_lightgbms_log_odds_and_attributions_sum_to_them():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(5, 2000)).astype(np.float32)
    label = rng.random(2000) < expit(matrix[1] * matrix[3] + matrix[3])
    matrix[3, ::7] = np.nan
    columns = np.array([3, 1, 3])
    rows = np.nan_to_num(matrix[columns].T, nan=-1e30)
    booster = lightgbm.train({"objective": "binary", "max_depth": DEPTH, "verbose": -1}, lightgbm.Dataset(rows, label))
    trees = BoostedTrees.from_booster(booster, columns, 40)
    log_odds, compute_attributions = trees.predict_block(matrix, None)
    used_columns, attributions = compute_attributions(np.ones(2000, bool))
    assert log_odds == pytest.approx(booster.predict(rows, num_iteration=40, raw_score=True), abs=1e-9)
    assert trees.compute_baseline() + attributions.sum(0) == pytest.approx(log_odds, abs=1e-9)
    assert used_columns[attributions.any(1)].tolist() == [1, 3]


def test_tree_attribution_matches_manual_calculation():
    children = np.array([[1, 2], [1, 1], [3, 4], [3, 3], [4, 4]], np.int32)
    tree = Trees(np.array([0]), np.array([0, 0, 1, 0, 0], np.int32), np.zeros(5), children, np.array([1.0, 0, 3, 2, 7]))
    assert tree.compute_attributions(np.array([[1, 1], [1, -1], [np.nan, 1]]), 3).tolist() == [[2, 4], [2, -1], [-1, 0]]


def test_the_recurrences_gradients_are_the_numerical_ones():
    decay, increment = (torch.rand(2, 6, 3, dtype=torch.float64, generator=torch.manual_seed(seed)) for seed in (0, 1))
    assert torch.autograd.gradcheck(Recurrence.apply, (decay.requires_grad_(), increment.requires_grad_()))


def test_the_network_and_its_attributions_equal_a_step_by_step_reference():
    rng, stay = np.random.default_rng(0), np.array([0, 0, 0, 0, 1, 1, 1])
    matrix = rng.normal(size=(4, len(stay))).astype(np.float32)
    network = RecurrentNetwork(Scaling.fit(matrix, np.array([0, 2, 3]), np.zeros(3)), initialize_weights(3, 2, rng))
    inputs = torch.tensor(network.scaling(matrix), requires_grad=True)
    outputs = torch.zeros(len(stay), dtype=torch.float64)
    for member in range(2):
        w1, b1, wg, bg, now, past, b2, w3, b3 = (torch.tensor(tensor[member]).double() for tensor in network.weights)
        for step, values in enumerate(inputs):
            if step == 0 or stay[step] != stay[step - 1]:
                state = torch.zeros(64, dtype=torch.float64)
            units = (values @ w1 + b1[0]).relu()
            state = torch.lerp(state, units, (units @ wg + bg[0]).sigmoid().detach())
            outputs[step] += ((units @ now + state @ past + b2[0]).relu() @ w3 + b3[0])[0] / 2
    prediction = network.predict_block(matrix, stay)
    assert prediction.log_odds == pytest.approx(outputs.detach().numpy())
    traced = [
        (torch.autograd.grad(tensor, inputs, retain_graph=True)[0] * inputs).sum(0).detach() for tensor in outputs
    ]
    is_selected = np.arange(len(stay)) % 3 != 1
    columns, attributions = prediction.compute_attributions(is_selected)
    assert columns.tolist() == [0, 2, 3]
    assert pytest.approx(np.array(traced)[is_selected], rel=1e-5) == attributions.T


def test_scaling_follows_the_quantiles():
    scaling = Scaling.fit(np.exp(np.random.default_rng(0).normal(size=(1, 50_000))), np.array([0]), np.array([2.5]))
    values = np.array([[np.exp(-1), 1, np.e, 1e9, np.nan]], np.float32)
    assert scaling(values)[:, 0] == pytest.approx([-1, 0, 1, 2.75, 2.5], abs=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_scaling_equals_numpys_quantiles_and_interpolation(seed):
    rng = np.random.default_rng(seed)
    shape = 4, 300
    matrix = (rng.normal(size=shape) * [[1], [1e6], [0.4], [0]]).astype(np.float32)
    matrix[2] = matrix[2].round()  # repeated knots
    matrix[rng.random(shape) < 0.2] = np.nan
    scaling = Scaling.fit(matrix, np.arange(4), np.full(4, 2.5))
    assert scaling.knots == pytest.approx(np.nanquantile(matrix.astype(float), np.linspace(0, 1, 33), axis=1).T)

    at_knots, extremes = scaling.knots.astype(np.float32), np.tile([-np.inf, np.inf], (4, 1))
    neighbors = [np.nextafter(at_knots, np.float32(limit)) for limit in (-np.inf, np.inf)]
    values = np.hstack([matrix, 2 * matrix, at_knots, *neighbors, extremes], dtype=np.float32)
    expected = np.array(list(map(np.interp, values, scaling.knots, scaling.scores, strict=True)))
    assert pytest.approx(np.where(np.isnan(values), 2.5, expected), abs=1e-12) == scaling(values).T


def test_the_blend_recovers_true_weights_and_drops_a_harmful_learner():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(size=(100_000, 3))
    label = rng.random(len(log_odds)) < expit(log_odds @ [0.8, -0.3, 0.4] - 2)
    intercept, weights = fit_blend_weights(log_odds, label, label.sum(), np.full(3, 1 / 3))
    assert [intercept, *weights] == pytest.approx([-1.97, 0.79, 0, 0.39], abs=0.03)


def test_reasons_matches_manual_calculation():
    aspects = [("Lactate, latest", "mmol/L"), ("Age", "years"), ("pH, lowest so far", "pH")]
    attributions, values = np.array([[0.5, -0.2, 1.0], [-0.1, 0.3, 0]]), np.array([[4, 2, 7.1], [1, 80, 7.4]])
    explanation = Explanation(
        -3, ["lactate", "age", "ph"], attributions, aspects, np.tile(np.arange(3), (2, 1)), values
    )
    rows = pl.DataFrame(rank_reasons(explanation, np.array([-1.6, -2.8]), max_reasons=2, intercept=1, slope=2))
    assert rows.select("score", "rank", "input", "value", pl.col("log_odds").round(9)).rows() == [
        (0, 1, "ph", 7.1, 2),
        (0, 2, "lactate", 4, 1),
        (0, None, "other", None, -0.2),
        (0, None, "baseline", None, -5),
        (1, 1, "age", 80, 0.6),
        (1, None, "other", None, -0.2),
        (1, None, "baseline", None, -5),
    ]


SMALL = "learners: [additive, trees, random_trees, network], "
SMALL += "most_trees: 60, networks: 1, epochs: 2, folds: 2, most_rows: 10000"
TABLES = {
    "period_features": ("picu", "outcomes: [death]"),
    "vital_sets": ("ward", "outcomes: [cpr, icu_transfer, death], horizon_hours: 6"),
    "sepsis_features": ("nicu", "outcomes: [sepsis], horizon_hours: 6"),
    "rolling_features": ("nicu", "horizon_hours: 6"),
    "segments": ("nicu", "horizon_hours: 6, short_hours: 0.5, long_hours: 3"),
}


@pytest.mark.parametrize("table", TABLES)
def test_it_learns_from_every_feature_table_and_sees_only_the_past(table, request, tmp_path):
    preset, target_settings = TABLES[table]
    cohort = (Streams if preset == "nicu" else Ingested)(
        request.getfixturevalue(f"{preset}_data"),
        preset,
        f"models.ensemble={{features: {table}, {target_settings}, {SMALL}}}",
    )
    study, source = cohort.study, cohort.get_training_rows(tmp_path, "ensemble")
    fit = Ensemble.fit(study.models["ensemble"], study, source, WorkerGroup())
    if fit.counts["cases"] > 4:  # with the four onsets of sepsis, the seed moves this AUROC from 0.2 to 0.8
        assert next(row["value"] for row in fit.figures if row["stratum"] == "blend") > 0.6
    save_model(tmp_path, "ensemble", fit, Provenance("", study.model_dump(mode="json"), {}, {}))
    stored, schema = load_model(tmp_path, "ensemble"), build_feature_set(table, study).schema

    time = "block" if "block" in schema.names else "hours"
    features = cohort.compute_features(table).sort_by([(key, "ascending") for key in (*STAY_KEY, time)])
    scores = stored.build_model().scores(features)
    rows = pl.DataFrame(features.select(STAY_KEY))[scores.row].with_columns(hours=scores.hours, risk=scores.risk)
    labelled = source.labels.add_labels(source.labels.join_stays(rows)).drop_nulls("label")
    assert roc_auc_score(labelled["label"], labelled["risk"]) > 0.75

    # A batch of a few rows cannot hold the stay's later ones.
    scorer = Scorer(stored, reasons=Reasons(scores="all", most=3))
    tables = score_in_batches(scorer, *((features[:12], 1) if time == "block" else (features[:150], 7)))
    risk, reasons = tables["scores"]["risk"].to_numpy(), tables["reasons"]
    assert risk == pytest.approx(scores.risk[: len(risk)], rel=1e-10)

    totals = reasons.group_by(*STAY_KEY, "hours", maintain_order=True).agg(pl.col("log_odds").sum())
    assert totals["log_odds"].to_numpy() == pytest.approx(logit(risk))
    assert reasons["rank"].max() == 3


def test_the_minimum_cases_with_no_results_give_a_near_constant_model(extract, tmp_path):
    for stay in range(7):
        extract.add_stay(stay, outcome="Expired" if stay < 3 else "Home")
    cohort = extract.ingest("split.test_share=0", "cohort.icu_care=false")
    fit = Ensemble.fit(
        cohort.study.models["ensemble"], cohort.study, cohort.get_training_rows(tmp_path, "ensemble"), WorkerGroup()
    )
    risk = Ensemble.from_parts(fit.parts).scores(cohort.compute_features("period_features")).risk
    assert (risk > 0.1).all() and (risk < 0.7).all()


def test_too_few_cases_are_refused(extract, tmp_path):
    cohort = extract.add_stay(1).add_stay(2).add_vital("Heart Rate", 80, "bpm", 1).ingest("split.test_share=0")
    with pytest.raises(BedwatchError, match="too few patients to fit: 0 training patients have the outcome and 2"):
        Ensemble.fit(
            cohort.study.models["ensemble"], cohort.study, cohort.get_training_rows(tmp_path, "ensemble"), WorkerGroup()
        )
