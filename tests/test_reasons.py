"""The reasons of the five published models, on models that an earlier release stored."""

from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal
from scipy.special import logit

from bedwatch.features.sepsis_table import SEPSIS_COLUMNS
from bedwatch.features.stream_tables import ROLLING_COLUMNS
from bedwatch.models.common.attribution import compute_secant_slopes
from bedwatch.models.common.deeplift import compute_stack_attributions
from bedwatch.models.common.stack import forward, initialize_weights
from bedwatch.models.common.trees import Trees
from bedwatch.models.sepsis import baseline
from bedwatch.models.sepsis.model import Sepsis
from bedwatch.models.sepsis.reasons import explain_changes
from bedwatch.models.sepsis.selection import Selection
from bedwatch.models.ward.sets import add_ages
from bedwatch.scoring.reasons import fill_variable_labels
from bedwatch.scoring.rows import Scorer
from bedwatch.study.settings import Reasons
from extracts import score_in_batches
from random_monitor import make_segments, make_stored_monitor
from released_models import PRESETS, load_released_model

KEY = ["stay_id", "hours"]


def make_linear_sepsis():
    """Return a model whose log odds are -2 + 0.5 * (3 * the change in `hrv_sdnn` - that in `spo2_mean`)."""
    indices = np.array([list(SEPSIS_COLUMNS).index(name) for name in ("hrv_sdnn", "spo2_mean")])
    arrays = {"linear": np.array([3.0, -1]), "quadratic": np.zeros(2), "offset": np.zeros(1)}
    return Sepsis(Selection(indices, np.zeros(2), np.eye(2)), "logistic", arrays, np.array([-2, 0.5]))


@pytest.fixture(params=PRESETS)
def explained_model(request, build_once):
    """The released `deeppbs` has one block per stay and the released `sepsis` a constant risk, so both are replaced."""
    if request.param == "deeppbs":
        return make_stored_monitor(), make_segments()
    stored, features = load_released_model(build_once, request.param)
    if request.param == "sepsis":
        stored = replace(stored, fit=replace(stored.fit, parts=make_linear_sepsis().to_parts()))
    return stored, features


def explain_all(model, features):
    """Return the scores, their explanation, and each input's attributions."""
    explanation = model.explain_scores(features, scores := model.scores(features))
    return scores, explanation, dict(zip(explanation.inputs, explanation.shares.T, strict=True))


def list_reasons(stored, features, batch_size=1000, scores="all"):
    reasons = score_in_batches(Scorer(stored, reasons=Reasons(scores=scores, most=200)), features, batch_size)[
        "reasons"
    ]
    return reasons.sort(*KEY, "input").drop("rank")


def test_deeplift_matches_manual_calculation():
    # 2 * relu(x + 3 * y - 2): the unit moves from -2 to 2, and its activation from 0 to 2, so its slope is 1/2.
    weights = [np.array([[[1.0], [3]]]), np.full((1, 1, 1, 1), -2.0), np.full((1, 1, 1, 1), 2.0), np.ones((1, 1, 1, 1))]
    attributions, output = compute_stack_attributions(weights, 0, np.array([[1.0, 1], [-1, 0], [3, -1]]), np.zeros(2))
    assert (attributions.tolist(), output) == ([[1, 3], [0, 0], [0, 0]], 1)


def test_deeplift_sums_to_the_change_in_the_mean_output_of_a_slot():
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(2, *layer.shape[1:])) for layer in initialize_weights(5, [4, 6, 3], 3, rng)]
    inputs = rng.normal(size=(600, 5))
    attributions, output = compute_stack_attributions(weights, 1, inputs, inputs[0])
    expected = forward(weights, np.array([inputs, inputs]))[1].mean(0)
    assert output == pytest.approx(expected[0])
    assert attributions.sum(1) == pytest.approx(expected - expected[0], abs=1e-9)


def test_the_secant_slope_is_the_derivative_at_the_reference():
    assert compute_secant_slopes(np.square, np.array([1.0, 3, 5]), 3) == pytest.approx([4, 6, 8], rel=1e-5)


def test_attributions_sum_to_the_log_odds_without_a_remainder(explained_model):
    stored, features = explained_model
    scores, explanation, _ = explain_all(stored.build_model(), features)
    assert np.ptp(scores.risk) > 0
    assert explanation.baseline + explanation.shares.sum(1) == pytest.approx(logit(scores.risk), abs=1e-5)


def test_reasons_do_not_depend_on_the_batch_the_other_selected_scores_or_later_rows(explained_model):
    stored, features = explained_model
    expected, tolerance = list_reasons(stored, features), {"rel_tol": 1e-4, "abs_tol": 1e-5}
    assert expected["input"].n_unique() > 2
    assert_frame_equal(list_reasons(stored, features, batch_size=1), expected, **tolerance)

    truncated = list_reasons(stored, features.slice(0, len(features) - 1))
    assert_frame_equal(truncated, expected.join(truncated, on=KEY, how="semi", maintain_order="left"), **tolerance)

    risk = stored.build_model().scores(features).risk
    threshold = np.unique(risk)[-2:].mean()
    of_alerts = list_reasons(
        replace(stored, fit=replace(stored.fit, alert_threshold=threshold)), features, scores="alerts"
    )
    assert of_alerts.select(KEY).n_unique() == (risk >= threshold).sum()
    assert_frame_equal(of_alerts, expected.join(of_alerts, on=KEY, how="semi", maintain_order="left"), **tolerance)


@pytest.mark.parametrize("name", PRESETS)
def test_a_released_model_gives_reasons_that_sum_to_its_recalibrated_risk(name, build_once):
    stored, features = load_released_model(build_once, name)
    stored = replace(stored, fit=replace(stored.fit, recalibration=[0.3, 1.5]))
    tables = score_in_batches(Scorer(stored, reasons=Reasons(scores="all")), features, 1000)
    totals = tables["reasons"].group_by(KEY, maintain_order=True).agg(pl.col("log_odds").sum())
    assert totals["log_odds"].to_numpy() == pytest.approx(logit(tables["scores"]["risk"].to_numpy()))
    assert not tables["reasons"]["reason"].str.contains("{", literal=True).any()
    if name == "deeppbs":  # that release stored no reference for race
        assert "race" not in tables["reasons"]["input"]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("heart_rate", pl.col("^heart_rate_(count|mean|sd|min|max)$") + 1),
        ("sodium", pl.col("^sodium_(count|mean|sd|min|max)$") + 1),
        ("age_years", pl.col("age_years") + 0.001),
        ("sex", pl.lit("other").alias("sex")),
    ],
)
def test_cim_credits_the_only_input_that_its_networks_read(name, change, build_once):
    stored, features = load_released_model(build_once, "cim")
    model = stored.build_model()
    changed = pl.DataFrame(features).with_columns(change).to_arrow()
    is_changed = (model.inputs.build_matrix(features) != model.inputs.build_matrix(changed)).any(0)
    weights = [np.abs(layer) for layer in model.weights]
    weights[0] = weights[0] * is_changed[:, None]
    _, _, attributions = explain_all(replace(model, weights=weights), features)
    calibration_inputs = {"hours", "ventilated", "had_icu"}
    assert {key for key, values in attributions.items() if np.abs(values).max() > 1e-9} - calibration_inputs == {name}


def test_cim_reasons_show_the_values_of_the_period(build_once):
    stored, features = load_released_model(build_once, "cim")
    reasons = list_reasons(stored, features).join(pl.DataFrame(features), on=KEY)
    rows = reasons.filter(pl.col("reason").str.contains("^Heart rate, (mean|lowest|highest|SD|number)"))
    statistics = {"mean": "mean", "lowest": "min", "highest": "max", "SD": "sd", "number": "count"}
    assert len(rows)
    for row in rows.to_dicts():
        assert row["value"] == row[f"heart_rate_{statistics[row['reason'].split()[2]]}"]
    drug_rows = reasons.filter(pl.col("reason").str.contains("hours given|periods exposed"))
    assert len(drug_rows)
    for row in drug_rows.to_dicts():
        values = row["drug_hours" if row["unit"] == "h" else "drug_periods"]
        assert row["value"] == values[row["drug_classes"].index(row["input"])]


def test_the_ward_network_credits_the_only_input_that_it_reads_with_its_charted_value(build_once):
    stored, features = load_released_model(build_once, "ward_ann")
    model = stored.build_model()
    _, sets = add_ages(features)
    matrices = (model.inputs.build_matrix(rows) for rows in (sets, sets.with_columns(pl.col("heart_rate") + 1)))
    weights = [np.abs(layer) for layer in model.weights]
    weights[0] = np.full_like(weights[0], 0.01) * np.not_equal(*matrices).any(0)[:, None]
    weights[1] = np.zeros_like(weights[1])
    scores, explanation, attributions = explain_all(replace(model, weights=weights), features)
    assert np.ptp(attributions["heart_rate"]) > 0
    assert attributions["heart_rate"] == pytest.approx(logit(scores.risk) - explanation.baseline)
    column = explanation.inputs.index("heart_rate")
    assert explanation.values[:, column] == pytest.approx(features["heart_rate"].to_numpy(), nan_ok=True)
    labelled = fill_variable_labels(explanation, {name: {"label": "Pulse {0}", "unit": "bpm"} for name in sets.columns})
    assert labelled.aspects[explanation.aspect[0, column]] == ("Pulse {0}, for age", "bpm")


def test_the_forest_credits_the_feature_of_its_only_split(build_once):
    stored, features = load_released_model(build_once, "preterm_forest")
    values = np.frombuffer(b"".join(features["spo2_mean_30min"].to_pylist()), np.float32).reshape(-1, 30)
    threshold, feature = np.nanmedian(values), ROLLING_COLUMNS.index("spo2_mean_30min")
    children = np.array([[1, 2], [1, 1], [2, 2]], np.int32)
    stump = Trees(
        np.zeros(1, int),
        np.full(3, feature, np.int32),
        np.full(3, threshold, float),
        children,
        np.array([0.5, 0.9, 0.1]),
    )
    scores, explanation, attributions = explain_all(
        replace(stored.build_model(), trees=stump, line=np.array([-1.0, 1])), features
    )
    assert explanation.baseline == pytest.approx(-1)
    assert attributions["spo2"] == pytest.approx(logit(scores.risk) + 1)
    is_low, column = (values <= threshold).all(1), explanation.inputs.index("spo2")
    assert attributions["spo2"][is_low] == pytest.approx(logit(0.005 + 0.99 * 0.9))
    assert explanation.values[is_low, column].tolist() == values[is_low, 0].tolist()
    assert {explanation.aspects[index][0] for index in explanation.aspect[is_low, column]} == {
        "{label}, 30-minute mean"
    }


def test_sepsis_attributions_of_a_linear_classifier_are_its_terms(build_once):
    _, features = load_released_model(build_once, "sepsis")
    changes = dict(zip(SEPSIS_COLUMNS, baseline.compute_changes(features)[0].T, strict=True))
    _, explanation, attributions = explain_all(make_linear_sepsis(), features)
    assert explanation.baseline == -2
    assert attributions["hrv_sdnn"] == pytest.approx(1.5 * changes["hrv_sdnn"])
    assert attributions["spo2_mean"] == pytest.approx(-0.5 * changes["spo2_mean"])
    assert explanation.values[:, 0].tolist() == changes["hrv_sdnn"].tolist()


def test_every_sepsis_feature_has_a_distinct_label(build_once):
    variables = load_released_model(build_once, "sepsis")[0].provenance.study["variables"]
    explanation = explain_changes(lambda changes: changes.sum(1), np.ones((1, 52)), np.arange(52))
    assert len(set(fill_variable_labels(explanation, variables).aspects)) == 52


def test_deeppbs_attributions_are_differences_between_scores_of_changed_records():
    """The imputer `mean` turns a missing signal into the reference."""
    model, features = make_stored_monitor().build_model(), make_segments()
    segments = np.array(
        [np.frombuffer(cell, np.float16).reshape(-1, 5, 300) for cell in features["segments"].to_pylist()]
    )

    def predict_log_odds(signals):
        masked = np.where(np.isin(np.arange(5), signals)[:, None], segments, np.float16("nan"))
        column = pa.array([block.tobytes() for block in masked])
        return logit(model.scores(features.drop_columns("segments").append_column("segments", column)).risk)

    _, explanation, attributions = explain_all(model, features)
    added_after_earlier = predict_log_odds([0, 1]) - predict_log_odds([0])
    added_after_later = predict_log_odds([1, 2, 3, 4]) - predict_log_odds([2, 3, 4])
    assert np.abs(added_after_earlier).max() > 0.01
    assert attributions["respiratory_rate"] == pytest.approx((added_after_earlier + added_after_later) / 2, abs=1e-5)
    latest = explanation.values[:, explanation.inputs.index("respiratory_rate")]
    assert latest.tolist() == segments[:, :, 1, -1].ravel().tolist()


def test_deeppbs_gives_no_reason_for_an_omitted_static():
    model = make_stored_monitor(statics=["gestation_weeks", "sex"], imputer="multiple").build_model()
    scores, explanation, attributions = explain_all(model, make_segments(2))
    assert {"gestation_weeks", "sex", "race", "birth_weight_g"} & set(attributions) == {"gestation_weeks", "sex"}
    assert explanation.baseline + explanation.shares.sum(1) == pytest.approx(logit(scores.risk), abs=1e-5)
