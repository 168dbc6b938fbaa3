"""End-to-end tests, from monitor files to scores."""

import shutil

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from bedwatch.features.feature_sets import build_feature_set
from bedwatch.models.interface import get_model_class
from bedwatch.registry.model_files import load_model
from bedwatch.scoring.rows import Scorer
from bedwatch.stages import Pipeline
from bedwatch.study.loading import load_study
from extracts import score_in_batches
from shell import run_subprocess

KEY = ["model", "stay_id", "hours"]
MODELS = ["deeppbs", "preterm_forest", "step_dnn", "crib2", "static_logistic", "clock"]


def read_sorted(pipeline, name="scores"):
    rows = pl.DataFrame(pipeline.store.read_table(name))
    return rows.sort([key for key in KEY if key in rows.columns] or rows.columns[0])


def run_sql(pipeline, query):
    result = run_subprocess("bedwatch", "sql", "--out", pipeline.store.output_directory, "--format", "csv", query)
    assert result.returncode == 0, result.stderr
    return pl.read_csv(result.stdout.encode())


def test_every_model_scores_every_five_minutes_and_a_corrupt_file_is_rejected(nicu):
    scores = read_sorted(nicu)
    lengths = read_sorted(nicu, "stays").filter(pl.col("stay_id") != "48")["length_hours"]
    for name in set(MODELS) - {"crib2"}:
        assert len(scores.filter(model=name)) == (lengths * 12).floor().sum()
    assert scores.filter(model="crib2")["hours"].min() == 0.75  # when the base excess is reported
    assert scores["risk"].is_between(0, 1, "none").all()
    assert read_sorted(nicu, "rejects").filter(reason="unreadable_recording")["file"].to_list() == [
        "monitors/48.parquet"
    ]
    assert not (nicu.store.output_directory / ".checkpoints" / "deeppbs").exists()


@pytest.mark.parametrize("name", MODELS)
def test_pipeline_scores_equal_direct_model_scores_for_any_batch_size(nicu, name):
    features = build_feature_set(get_model_class(name).feature_set, nicu.study)
    rows = nicu.store.read_table(features.name).sort_by([("stay_id", "ascending"), ("block", "ascending")]).slice(0, 30)
    stored = load_model(nicu.store.output_directory, name)
    direct = stored.build_model().scores(rows)
    expected = pl.DataFrame({"stay_id": rows["stay_id"].take(direct.row), "hours": direct.hours, "risk": direct.risk})
    pipeline_scores = (
        read_sorted(nicu).filter(model=name).join(expected, on=["stay_id", "hours"], how="semi", maintain_order="left")
    )
    assert pipeline_scores["risk"].to_numpy() == pytest.approx(direct.risk, rel=1e-4)

    single_row_scores = score_in_batches(Scorer(stored), rows, 1)["scores"]
    assert single_row_scores["risk"].to_numpy() == pytest.approx(direct.risk, rel=1e-4)


def test_forest_scores_are_the_means_of_its_stored_predictions(nicu):
    step = (pl.col("hours") * 12).round(6).ceil()
    means = (
        read_sorted(nicu, "forest_predictions")
        .group_by("stay_id", step)
        .agg(pl.col("risk").mean(), pl.len())
        .sort("stay_id", "hours")
    )
    assert set(means["len"]) == {30}
    assert means["risk"].to_numpy() == pytest.approx(
        read_sorted(nicu).filter(model="preterm_forest")["risk"].to_numpy()
    )


def test_both_protocols_and_the_searches_are_in_metrics_and_the_report(nicu):
    metrics = read_sorted(nicu, "metrics")
    assert set(metrics.filter(metric="auroc", protocol="prospective")["model"]) == {*MODELS, "sepsis"}
    # The paper of the forest and the static model requires 80 hours of data, which none of these infants has.
    assert set(metrics.filter(metric="accuracy", protocol="published")["model"]) == set(MODELS) - {
        "preterm_forest",
        "static_logistic",
    }
    excluded = metrics.filter(metric="cohort_excluded", stratum="Under 80 hours of monitor data")
    assert excluded["value"].to_list() == excluded["n"].to_list()
    assert set(excluded["model"]) == {"preterm_forest", "static_logistic"}
    assert set(metrics.filter(metric="search_accuracy_x_recall")["stratum"]) == {"imputer mean", "imputer multiple"}
    assert len(metrics.filter(metric="search_auroc")) == 4
    assert metrics.filter(metric="importance").group_by("model").agg(pl.col("value").sum())[
        "value"
    ].to_list() == pytest.approx([1, 1])
    report = (nicu.store.output_directory / "report.html").read_text()
    assert all(
        text in report for text in ("side by side", "death within 6 hours", "Published protocol", "The top of one tree")
    )


def test_sepsis_is_scored_every_half_hour_and_evaluated_outside_episodes(nicu):
    scores, lengths = (
        read_sorted(nicu).filter(model="sepsis"),
        read_sorted(nicu, "stays").filter(pl.col("stay_id") != "48"),
    )
    assert len(scores) == (lengths["length_hours"] * 2).floor().sum()
    evaluated = run_sql(
        nicu,
        """SELECT risk, coalesce(o.hours - s.hours <= 24, false) AS label
           FROM scores s JOIN stays USING (stay_id) LEFT JOIN outcomes o ON o.stay_id = s.stay_id AND outcome = 'sepsis'
           WHERE model = 'sepsis' AND split = 'test' AND coalesce(s.hours < o.hours, true)
             AND (label OR NOT transferred OR length_hours - s.hours >= 24)""",
    )
    metrics = read_sorted(nicu, "metrics").filter(model="sepsis")
    auroc = metrics.filter(pl.col("stratum").is_null(), metric="auroc").row(0, named=True)
    assert (auroc["n"], auroc["events"]) == (len(evaluated), evaluated["label"].sum())
    assert auroc["value"] == pytest.approx(roc_auc_score(evaluated["label"], evaluated["risk"]))
    assert len(metrics.filter(metric="grid_auroc")) == len(metrics.filter(metric="grid_fit_seconds")) == 8 * 3
    assert "late-onset sepsis within 24 hours" in (nicu.store.output_directory / "report.html").read_text()


def test_stream_and_period_views_match_the_raw_data(nicu, nicu_data):
    raw = pl.read_parquet(nicu_data / "monitors/1.parquet").unique("time", maintain_order=True).filter(pl.col("hr") > 0)
    second = (raw["time"] - pl.read_parquet(nicu_data / "infants.parquet")["admitted_at"][0]).dt.total_seconds()
    samples = run_sql(nicu, "SELECT second, heart_rate FROM samples WHERE stay_id = '1' AND heart_rate > 0 ORDER BY 1")
    assert samples.rows() == list(zip(second, raw["hr"], strict=True))
    first_hour = raw["hr"].filter(second <= 3600).mean()
    hourly = run_sql(
        nicu, "SELECT value FROM events WHERE stay_id = '1' AND variable = 'monitor_heart_rate' AND available_hours = 1"
    )
    assert hourly.item() == pytest.approx(first_hour)
    rolling_mean = run_sql(nicu, "SELECT heart_rate_mean_30min FROM rolling WHERE stay_id = '1' AND second = 1800")
    assert rolling_mean.item() == pytest.approx(raw["hr"].filter(second <= 1800).mean())

    scores = read_sorted(nicu).filter(model="deeppbs", stay_id="1")
    period = run_sql(
        nicu, "SELECT risk, highest_risk FROM period_scores WHERE model = 'deeppbs' AND stay_id = '1' AND period = 1"
    )
    assert period.row(0) == pytest.approx((scores["risk"][71], scores["risk"][:72].max()))
    alert_fractions = run_sql(
        nicu, "SELECT share FROM hourly_alert_share WHERE model = 'deeppbs' AND stay_id = '1' ORDER BY hours"
    )
    assert alert_fractions["share"].to_list() == pytest.approx(
        scores["alert"].cast(float).rolling_mean(12, min_samples=1).to_list()
    )


def test_period_features_include_monitor_streams(nicu, tmp_path):
    study = load_study("nicu", ["models.cim={}"])
    pipeline = Pipeline(study, shutil.copytree(nicu.store.output_directory, tmp_path / "out"), models=["cim"])
    pipeline.featurize()
    first = read_sorted(pipeline, "period_features").filter(pl.col("stay_id") != "48", period=1)
    assert set(first["monitor_heart_rate_count"]) == {6}


def test_real_recordings_are_scored_with_models_from_another_store(nicu, real_data, tmp_path):
    pipeline = Pipeline(
        load_study("monitors"), tmp_path, real_data("monitors"), models_from=nicu.store.output_directory
    )
    pipeline.run()
    scores = read_sorted(pipeline)
    assert scores.filter(pl.col("stay_id").str.starts_with("bidmc")).select("model", "stay_id").n_unique() == 3 * 19
    assert scores["risk"].is_between(0, 1, "none").all()
    assert len(scores.filter(pl.col("stay_id").str.starts_with("infant"), model="sepsis")) > 200
    assert read_sorted(pipeline, "metrics").filter(metric="auroc").is_empty()
