"""The ensemble with few cases: its priors, the additive learner, monotone trees, and adaptation to another site."""

from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow.dataset as ds
import pytest
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from bedwatch.errors import BedwatchError
from bedwatch.features.channels import Channels
from bedwatch.models.ensemble.blend import Blend
from bedwatch.models.ensemble.cohort import Cohort
from bedwatch.models.ensemble.fitting import fit_blend
from bedwatch.models.ensemble.inputs import Inputs
from bedwatch.models.ensemble.model import Ensemble
from bedwatch.models.ensemble.priors import Priors
from bedwatch.models.ensemble.settings import EnsembleSettings
from bedwatch.models.ensemble.timeline import Reader, Timeline
from bedwatch.models.ensemble.weighting import compute_prior_weights, fit_blend_weights, select_learners
from bedwatch.models.interface import Parts, WorkerGroup
from bedwatch.package import CONF
from bedwatch.study.loading import load_study, read_yaml
from extracts import Ingested

HIGH_RISK = ["lactate", "bun", "bilirubin", "inr", "fio2", "creatinine"]
LOW_RISK = ["platelets", "albumin", "bicarbonate", "ph", "coma_score", "urine_output"]
VARIABLES = [*HIGH_RISK, *LOW_RISK, "sodium", "own_marker"]


def create_reader(names, drug_classes=(), thresholds=None):
    channels = Channels("period_features", {name: (name, "") for name in names}, [], thresholds or {})
    return Reader(channels, list(drug_classes), {})


def create_timeline(values):
    """Return a timeline of stays with one time step each, from `values` [stay, channel]."""
    channel, stay = np.nonzero(~np.isnan(values.T))
    observed = values[stay, channel]
    readings = np.column_stack([np.ones(len(stay)), observed, np.zeros(len(stay)), *[observed] * 3])
    statics, hours = np.zeros((len(values), 7), np.float32), np.full(len(values), 6.0)
    return Timeline(np.arange(len(values)), hours, statics, channel.astype(np.int32), stay, readings.astype(np.float32))


def simulate_cohort(stay_count, compute_log_odds, seed=0, default_priors=True, unmeasured=(), base=None):
    """Return a cohort with standard normal `VARIABLES`, whose outcome has `compute_log_odds` of them by name."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(stay_count, len(VARIABLES)))
    label = rng.random(stay_count) < expit(compute_log_odds(dict(zip(VARIABLES, values.T, strict=True))))
    values[:, np.isin(VARIABLES, unmeasured)] = np.nan
    timeline = create_timeline(values)
    inputs = Inputs.fit(create_reader(VARIABLES), timeline, 6, 24)
    inputs = inputs.add_columns(base) if base else inputs
    time_steps = pl.DataFrame({"stay": timeline.stay, "label": label}).with_columns(
        target=pl.col("label").cast(float), weight=1.0, fold=pl.col("stay") % 3, is_typical=True
    )
    priors = Priors.from_inputs(inputs, EnsembleSettings(default_priors=default_priors), 60)
    return Cohort(timeline, inputs, priors, time_steps, {"cases": int(label.sum())}, [])


def fit_learners(cohort, *learners, source=None):
    settings = EnsembleSettings(learners=list(learners), most_trees=60, networks=1, epochs=1)
    return fit_blend(cohort, settings, 0, WorkerGroup(), source)[0]


def build_matrix(blend, timeline):
    return blend.inputs.build_matrix(timeline, slice(0, len(timeline.stay)))


def predict_log_odds(blend, timeline):
    return blend.predict_block(build_matrix(blend, timeline), timeline.stay).log_odds


def vary_variable(name, values):
    rows = np.zeros((len(values), len(VARIABLES)))
    rows[:, VARIABLES.index(name)] = values
    return create_timeline(rows)


def compute_severity(values):
    return 0.4 * (sum(values[name] for name in HIGH_RISK) - sum(values[name] for name in LOW_RISK)) - 2.5


def compute_auroc(blend, cohort):
    return roc_auc_score(cohort.time_steps["label"], predict_log_odds(blend, cohort.timeline))


def describe_priors(reader, overrides, median_age_years=60, **settings):
    channel_count = len(reader.channels.get_display_labels()) + len(reader.drug_classes)
    inputs = Inputs.fit(reader, create_timeline(np.ones((10, channel_count))), 6, 24)
    priors = Priors.from_inputs(inputs, EnsembleSettings(priors=overrides, **settings), median_age_years)
    rows = zip(priors.low, priors.high, priors.importance, priors.direction, strict=True)
    return dict(zip(zip(inputs.column_names, inputs.column_aspects, strict=True), rows, strict=True))


def test_priors_match_manual_values():
    names = ["lactate", "sodium", "height", "own_marker", "mean_pressure", "cuff_mean_pressure", "monitor_spo2"]
    reader = create_reader(names, ["vasopressins", "statins"])
    priors = describe_priors(reader, {})
    assert priors["lactate", "long_max"] == (0, 3, 2, 1)
    assert priors["lactate", "sd"] == priors["lactate", "since"] == (0, 0, 2, 0)
    assert priors["sodium", "latest"] == (1, 1, 1, 0)
    assert (priors["height", "latest"], priors["own_marker", "latest"]) == ((0, 0, 0.5, 0), (0, 0, 1, 0))
    assert priors["any_mean_pressure", "min"] == priors["monitor_spo2", "min"] == (2, 0, 1.5, -1)
    assert priors["mean_pressure", "min"] == priors["cuff_mean_pressure", "min"] == (0, 0, 0.5, 0)
    assert priors["vasopressins", "long_count"] == (0, 2, 1.5, 1)
    assert (priors["vasopressins", "since"], priors["statins", "count"]) == ((0, 0, 1.5, 0), (0, 0, 0.5, 0))
    assert priors["age_years", ""] == (0, 4, 4, 1)
    assert describe_priors(reader, {}, median_age_years=3)["age_years", ""] == (0, 0, 4, 0)
    assert not any(low or high for low, high, *_ in describe_priors(reader, {}, default_priors=False).values())

    priors = describe_priors(reader, {"own_marker": (5, 0), "mean_pressure": (0, 1), "monitor_spo2": (0, 0)})
    assert [priors[name, "latest"][3] for name in ("own_marker", "any_mean_pressure", "monitor_spo2")] == [-1, 1, 0]
    with pytest.raises(BedwatchError, match="priors: unknown input 'lactat'; did you mean 'lactate'"):
        describe_priors(reader, {"lactat": (0, 1)})


def test_the_variable_of_a_threshold_outcome_has_no_direction():
    thresholds = {"hypertension_values": {"base": "mean_pressure", "limits": {"above": 110}}}
    priors = describe_priors(create_reader(["mean_pressure"], thresholds=thresholds), {})
    assert priors["mean_pressure", "latest"] == priors["hypertension_values", "latest"] == (3, 3, 2, 0)


def test_adults_outside_the_cohort_give_age_no_direction_and_rare_statics_are_not_stored(extract, tmp_path):
    for stay in range(30):
        extract.add_stay(stay, outcome="Expired" if stay < 4 else "Home", age=(3 if stay < 8 else 70, *[None] * 4))
    ingested = extract.ingest("split.test_share=0", "cohort.icu_care=false")
    study, rows = ingested.study, ingested.get_training_rows(tmp_path, "ensemble")
    cohort = Cohort.read(study.models["ensemble"], study, rows)
    assert cohort.counts["stays"] == 8
    assert cohort.priors.direction[cohort.inputs.column_names == "age_years"].tolist() == [0]
    assert not cohort.fit_scaling((), np.ones(len(cohort.time_steps), bool), np.random.default_rng(0)).knots.any()


def test_every_default_prior_names_an_input():
    study = load_study("picu")
    reader = create_reader(study.variables, study.drug_classes)
    assert set(read_yaml(CONF / "risk_priors.yaml")) - set(reader.list_input_names()) == {"lab_tests"}


def test_the_additive_learner_recovers_true_functions_even_against_its_prior():
    def compute_log_odds(values):
        return np.abs(values["sodium"]) - 0.7 * values["lactate"] + 0.5 * values["own_marker"] - 2

    blend, values = fit_learners(simulate_cohort(8000, compute_log_odds), "additive"), np.array([0, -1.5, 1.5])
    for name, expected in {
        "sodium": [1.5, 1.5],
        "lactate": [1.05, -1.05],
        "own_marker": [-0.75, 0.75],
        "ph": [0, 0],
    }.items():
        log_odds = predict_log_odds(blend, vary_variable(name, values))
        assert log_odds[1:] - log_odds[0] == pytest.approx(expected, abs=0.25)


def test_priors_raise_the_auroc_with_few_cases():
    test_cohort = simulate_cohort(4000, compute_severity, seed=99)
    with_priors, without_priors = (
        np.mean(
            [
                compute_auroc(
                    fit_learners(simulate_cohort(100, compute_severity, seed, priors), "additive"), test_cohort
                )
                for seed in range(3)
            ]
        )
        for priors in (True, False)
    )
    assert with_priors > without_priors + 0.03


def test_trees_are_monotone_and_treat_a_missing_value_as_the_median():
    blend = fit_learners(simulate_cohort(1500, compute_severity), "trees")
    for name, direction in (("lactate", 1), ("platelets", -1)):
        log_odds = predict_log_odds(blend, vary_variable(name, np.linspace(-3, 3, 61)))
        assert (direction * np.diff(log_odds) >= 0).all()
        assert direction * (log_odds[-1] - log_odds[0]) > 0.1
        assert predict_log_odds(blend, vary_variable(name, [np.nan])) == pytest.approx(log_odds[30], abs=0.15)


def test_learners_and_prior_weights_follow_the_number_of_cases():
    assert select_learners(99) == ["additive", "trees"]
    assert select_learners(500) == ["additive", "trees", "random_trees", "network"]
    assert compute_prior_weights(["additive", "trees", "network"], 140) == pytest.approx([0.5, 0.25, 0.25])
    assert compute_prior_weights(["additive", "trees"], 35) == pytest.approx([2 / 3, 1 / 3])
    assert compute_prior_weights(["trees", "source"], 15) == pytest.approx([1 / 3, 2 / 3])
    assert compute_prior_weights(["additive"], 5) == pytest.approx([1])


def test_few_cases_keep_the_weights_near_their_prior():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(size=(20_000, 2))
    label = rng.random(len(log_odds)) < expit(log_odds @ [0.1, 0.9] - 2)
    assert fit_blend_weights(log_odds, label, 1, np.array([0.7, 0.3]))[1] == pytest.approx([0.7, 0.3], abs=0.03)


def test_an_adapted_model_keeps_the_source_and_learns_a_local_variable():
    def compute_log_odds(values):
        return compute_severity(values) + values["own_marker"]

    source_cohort = simulate_cohort(3000, compute_log_odds, 1, False, unmeasured=["lactate", "own_marker"])
    source = fit_learners(source_cohort, "additive", "trees", "network")
    local_cohort = simulate_cohort(300, compute_log_odds, 2, False, unmeasured=["bun"], base=source.inputs)
    assert "bun" not in local_cohort.inputs.column_names[local_cohort.inputs.get_aspect_columns(("latest", "count"))]
    test_cohort, remapped = simulate_cohort(4000, compute_log_odds, 3), source.replace_inputs(local_cohort.inputs)
    timeline = test_cohort.timeline
    assert len(remapped.inputs.descriptions) > len(source.inputs.descriptions)
    assert predict_log_odds(remapped, timeline) == pytest.approx(predict_log_odds(source, timeline), abs=1e-12)

    adapted = fit_learners(local_cohort, "additive", "trees", source=remapped)
    adapted = Blend.from_parts(Parts.from_bytes(adapted.to_parts().to_bytes()))
    assert compute_auroc(adapted, test_cohort) > compute_auroc(source, test_cohort) + 0.01
    effects = {
        name: [np.diff(predict_log_odds(blend, vary_variable(name, [-1, 1]))).item() for blend in (source, adapted)]
        for name in ("bun", "own_marker")
    }
    source_weight = adapted.weights["source_additive"] / source.weights["additive"]
    assert effects["bun"][1] == pytest.approx(source_weight * effects["bun"][0])
    assert min(effects["bun"]) > 0.1
    assert effects["own_marker"][0] == 0
    assert effects["own_marker"][1] > 0.1


def test_attributions_of_the_additive_learner_and_trees_sum_to_the_log_odds():
    cohort = simulate_cohort(300, compute_severity, unmeasured=["ph"])
    blend, timeline = fit_learners(cohort, "additive", "trees"), vary_variable("lactate", [np.nan, -1, 0, 2])
    is_selected = np.array([True, False, True, True])
    risk, explain_scores = blend.score_block(timeline, slice(0, len(timeline.stay)))
    explanation, expected = explain_scores(is_selected), logit(risk)[is_selected]
    assert explanation.baseline + explanation.shares.sum(1) == pytest.approx(expected, abs=1e-9)
    assert explanation.inputs[explanation.shares[-1].argmax()] == "lactate"


def test_300_real_stays_give_an_auroc_above_0_8(real_data, tmp_path):
    for file in [
        *sorted(real_data("physionet2012").glob("set-a/*.txt"))[:1300],
        *real_data("physionet2012").glob("Out*"),
    ]:
        (tmp_path / file.name).symlink_to(file)
    cohort = Ingested(tmp_path, "physionet2012", "split.test_share=0", "limits.rejected_share=1")
    rows, study = cohort.get_training_rows(tmp_path / "out", "ensemble"), cohort.study
    stays = cohort["stays"].sort("stay_id")
    training_rows = replace(rows, label_tables=(stays[:300].to_arrow(), *rows.label_tables[1:]))
    fit = Ensemble.fit(study.models["ensemble"], study, training_rows, WorkerGroup())
    features = rows.read(ds.field("stay_id").isin(stays["stay_id"][300:].to_list()))
    scores = Ensemble.from_parts(fit.parts).scores(features)
    is_last = scores.hours == 48
    assert fit.counts["stays"] == 300
    assert roc_auc_score(features["label"].to_numpy()[is_last], scores.risk[is_last]) > 0.8
