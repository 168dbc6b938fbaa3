"""The preset `physionet2009`, and the stream models on another outcome, signals and statics than their papers'."""

import shutil

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

import bedwatch
from bedwatch.features.channels import COUNT, LAST, Channels
from bedwatch.labels import Labels
from bedwatch.models.common import infants
from bedwatch.models.interface import get_model_class
from bedwatch.stages import Pipeline
from hypotension import compute_labels

TARGET = "outcomes: [hypotension], horizon_hours: 1"
SMALL_MODELS = [
    "split.test_share=0.3",
    "protocols=[prospective, published]",
    "models.ensemble={learners: [trees], most_trees: 60, folds: 2}",
    "models.deeppbs={hidden: 4, epochs: 2, folds: 2, imputer: mean, statics: [age_years, sex]}",
    f"models.preterm_forest={{{TARGET}, statics: [], depths: [3], trees: [5], folds: 2}}",
]


def write_record(directory, name, pressures, first_minute=-700):
    directory.mkdir(exist_ok=True)
    rows = pd.DataFrame({"minute": first_minute + np.arange(len(pressures)), "ABPMean": np.round(pressures, 1)})
    rows.to_csv(file := directory / f"{name}.csv", index=False)
    return file


def label_steps(pipeline):
    """Return the labels of every 5-minute step, as `compute_labels` does."""
    labels = Labels.read(pipeline.store, pipeline.study, pipeline.study.get_target("ensemble"))
    minute = pl.int_ranges(5, (pl.col("length_hours") * 60).round().cast(int) + 1, 5)
    steps = labels.stays.select("stay", "stay_id", minute=minute).explode("minute")
    steps = labels.add_labels(steps.with_columns(hours=pl.col("minute") / 60)).drop_nulls("label")
    return steps.select("stay_id", "minute", "label").to_pandas()


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """Every second record falls to 50 mmHg over its third hour, and recovers after the fourth."""
    root, rng = tmp_path_factory.mktemp("hypotension"), np.random.default_rng(0)
    for index in range(30):
        falling = np.interp(np.arange(420), [120, 180, 240, 245], [110, 50, 50, 110])
        write_record(root / "data", f"record{index}", (falling if index % 2 else 110) + rng.normal(0, 2, 420))
    (pipeline := Pipeline(bedwatch.load_study("physionet2009", SMALL_MODELS), root / "out", root / "data")).run()
    return pipeline


def test_a_stay_runs_from_its_earliest_row_to_its_latest(tmp_path):
    file = write_record(tmp_path / "data", "a", [80] * 100 + [55] * 40 + [80] * 100)
    pd.read_csv(file).sample(frac=1, random_state=0).to_csv(file, index=False)
    (pipeline := Pipeline(bedwatch.load_study("physionet2009"), tmp_path / "out", file.parent)).ingest()
    output = bedwatch.Output(pipeline.store)
    assert output.table("stays")[["stay_id", "length_hours"]].values.tolist() == [["a", pytest.approx(239 / 60)]]
    assert output.table("outcomes")["hours"].tolist() == [pytest.approx(100 / 60)]
    labels = label_steps(pipeline).groupby("label")["minute"].apply(list)
    assert labels[True] == list(range(40, 100, 5))
    assert labels[False] == [*range(5, 40, 5), *range(140, 180, 5)]  # later horizons pass the record's end


def test_the_real_records_labels_match_an_independent_computation(real_data, tmp_path):
    data = real_data("physionet2009")
    (pipeline := Pipeline(bedwatch.load_study("physionet2009"), tmp_path, data)).ingest()
    expected = pd.concat(map(compute_labels, sorted(data.glob("records/*.csv"))), ignore_index=True)
    assert expected["stay_id"].nunique() == 56
    assert_frame_equal(label_steps(pipeline), expected, check_dtype=False)


def test_every_model_scores_every_step_and_the_pressure_is_the_comparator(pipeline):
    output = bedwatch.Output(pipeline.store)
    scores = output.table("scores")
    assert scores.groupby("model").size().to_dict() == dict.fromkeys(pipeline.study.models, 30 * 83)
    rows = scores.query("model == 'latest_pressure' and stay_id == 'record1'").sort_values("hours")
    pressures = pd.read_csv(pipeline.context.data_directory / "record1.csv")["ABPMean"].to_numpy()
    means = pressures[1:416].reshape(-1, 5).mean(1)
    assert np.corrcoef(np.log(rows["risk"] / (1 - rows["risk"])), means)[0, 1] == pytest.approx(-1)
    metrics = output.table("metrics").query("metric == 'auroc_difference'")
    assert set(zip(metrics["model"], metrics["stratum"], strict=True)) == {
        (name, "latest_pressure") for name in ("ensemble", "deeppbs", "preterm_forest")
    }
    assert "published" not in set(output.table("metrics")["protocol"])


def test_no_score_depends_on_later_rows(pipeline, tmp_path):
    for file in pipeline.context.data_directory.glob("record1*.csv"):
        write_record(tmp_path / "data", file.stem, pd.read_csv(file)["ABPMean"][:183])
    Pipeline(pipeline.study, tmp_path / "out", tmp_path / "data", models_from=pipeline.store).run()
    truncated, whole = (bedwatch.Output(out).table("scores") for out in (tmp_path / "out", pipeline.store))
    pairs = truncated.merge(whole, on=["model", "stay_id", "hours"])
    assert len(pairs) == len(truncated) == 4 * 11 * 36
    assert pairs["risk_x"].to_numpy() == pytest.approx(pairs["risk_y"].to_numpy(), rel=1e-4)


@pytest.mark.parametrize("signals", ["null", "{mean_pressure: [10, 90]}"])
def test_a_model_refuses_other_signal_ranges_than_it_was_trained_on(pipeline, tmp_path, signals):
    study = bedwatch.load_study("physionet2009", [f"stream_signals={signals}"])
    with pytest.raises(bedwatch.BedwatchError, match="stream_signals was mean_pressure 10 to 260 in training"):
        Pipeline(study, tmp_path, pipeline.context.data_directory, models_from=pipeline.store).run()


@pytest.mark.slow
def test_spark_gives_the_local_tables_for_hypotension(pipeline, spark, tmp_path):
    from deliveries import assert_same_tables

    shutil.copytree(pipeline.store.output_directory / "models", tmp_path / "spark/models")
    shutil.copytree(tmp_path / "spark", tmp_path / "local")
    for name, session in (("spark", spark), ("local", None)):
        Pipeline(pipeline.study, tmp_path / name, pipeline.context.data_directory, spark=session).run()
    assert_same_tables(tmp_path / "spark", tmp_path / "local")


def test_a_threshold_outcome_adds_a_channel_of_its_abnormal_values():
    rule = "outcomes.low={definition: threshold, variable: mean_pressure, above: 10, at_most: 60}"
    study = bedwatch.load_study("picu", [rule, "periods.variables=[mean_pressure]"])
    channels = Channels.from_study("period_features", study).add_thresholds(study, ["low"])
    values = dict.fromkeys(channels.columns(), (61.0, 60.0, 60.0, 10.0)) | {"mean_pressure_count": [1, 2, 0, 1]}
    statistics = channels.compute_statistics(pa.table(values))["low_values"]
    assert (statistics[COUNT].tolist(), statistics[LAST, 1]) == ([0, 1, 0, 0], 60)
    assert channels.get_display_labels()["low_values"] == (
        "Mean arterial pressure when at most 60 and above 10",
        "mmHg",
    )


def test_a_static_that_is_not_chosen_is_no_input():
    columns = {"gestation_weeks": [26.0, 30], "birth_weight_g": [800.0, 900], "sex": ["male", "female"]}
    features = pa.table(columns | {"race": ["White", "Asian"], "age_years": [1.0, 7]})
    inputs = infants.encode_statics(infants.read_statics(features, ["sex", "age_years"]), np.array([0, 0, 0, 0, 3]))
    assert inputs == pytest.approx(np.array([[0, 0, 0, 1, *[0] * 4, np.log(0.5)], [0, 0, 1, 0, *[0] * 4, np.log(2)]]))


@pytest.mark.parametrize(
    ("statics", "expected_statics", "is_limited"),
    [(["gestation_weeks", "sex"], ("gestation_weeks",), True), (["age_years"], ("age_years",), False)],
)
def test_the_population_and_requirements_follow_the_statics(statics, expected_statics, is_limited):
    model = get_model_class("deeppbs")
    settings = model.Settings(statics=statics)
    assert model.list_required_statics(settings) == expected_statics
    assert bool(model.get_upper_limits(settings)) == is_limited


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("stream_signals={spo2: [100, 0]}", "lower limit first"),
        ("sources.challenge.own_stays=false", "whole_stays needs own_stays"),
        ("models.deeppbs.sweep={horizon_hours: [1, 2]}", "cannot be swept"),
    ],
)
def test_invalid_settings_are_refused(setting, message):
    with pytest.raises(bedwatch.BedwatchError, match=message):
        bedwatch.load_study("physionet2009", [setting])
