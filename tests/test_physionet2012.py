import shutil

import polars as pl
import pytest

from bedwatch.errors import BedwatchError
from bedwatch.stages import Pipeline
from bedwatch.study.loading import load_study
from extracts import Ingested

RECORD = """Time,Parameter,Value
00:00,RecordID,{id}
00:00,Age,54
00:00,Gender,1
00:00,Height,-1
00:00,ICUType,3
06:00,HR,8.0e+01
06:01,HR,90
06:01,HR,100
07:00,pH,735
13:00,MechVent,1
48:00,Temp,37.5
"""


def test_any_set_is_read_with_or_without_its_outcomes(tmp_path):
    for directory, stay in (("set-a", 1), ("more/set-c", 2)):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / f"{stay}.txt").write_text(RECORD.format(id=stay))
    (tmp_path / "set-a" / "3.txt").write_text("Time,Parameter,Value\n00:00,RecordID,3\n00:00,Gender,-1\n")
    (tmp_path / "Outcomes-a.txt").write_text("RecordID,SOFA,Survival,In-hospital_death\n1,9,4,1\n3,1,-1,0\n")
    ingested = Ingested(tmp_path, "physionet2012")

    assert ingested["stays"].select("stay_id", "age_years", "sex", "unit_type", "started_at", "died").rows() == [
        ("1", 54, "male", "medical", None, True),
        ("2", 54, "male", "medical", None, None),
        ("3", None, None, None, None, False),
    ]
    assert ingested.counts["reasons"] == {"no_value": 2, "out_of_range": 2}
    features = ingested.featurize_periods()
    assert features["hours"].to_list() == [6, 12, 18, 24, 30, 36, 42, 48] * 3
    assert features["heart_rate_mean"][:3].to_list() == [80, 95, 100]
    assert features["ventilated"][:8].to_list() == [False] * 2 + [True] * 6
    assert features["temperature_mean"][:8].to_list() == [None] * 7 + [37.5]


def test_a_directory_without_records_raises(tmp_path):
    with pytest.raises(BedwatchError, match="no PhysioNet 2012 records"):
        Ingested(tmp_path, "physionet2012")


def read_metrics(pipeline, model="cim"):
    metrics = pl.DataFrame(pipeline.store.read_table("metrics")).filter(protocol="prospective", model=model)
    return {(metric, period): value for metric, period, value in metrics.select("metric", "period", "value").rows()}


@pytest.fixture(scope="module")
def pipeline(real_data, tmp_path_factory):
    study = load_study("physionet2012")
    pipeline = Pipeline(study, tmp_path_factory.mktemp("out"), real_data("physionet2012"), ["cim"])
    pipeline.run()
    return pipeline


def test_discrimination_and_calibration_on_real_patients(pipeline, real_data):
    counts = pipeline.runs[0].counts
    assert (counts["stays"], counts["deaths"], pipeline.store.count_rows("scores")) == (8000, 1122, 64_000)
    line_count = sum(len(file.read_text().splitlines()) - 1 for file in real_data("physionet2012").rglob("*.txt"))
    assert counts["read"] == line_count == counts["kept"] + counts["rejected"] + counts["unmapped"]
    metrics = read_metrics(pipeline)
    assert metrics["auroc", 8] >= 0.85
    assert metrics["auroc", None] >= 0.81
    assert 0.85 <= metrics["calibration_slope", None] <= 1.15
    assert 0.85 <= metrics["line_slope", None] <= 1.15


@pytest.mark.slow
def test_the_ensemble_has_a_higher_auroc_than_cim_on_real_patients(pipeline, tmp_path):
    overrides = ["models.ensemble={folds: 2, learners: [random_trees, network]}", "reasons.scores=none"]
    ensemble_pipeline = Pipeline(
        load_study("physionet2012", overrides), shutil.copytree(pipeline.store.output_directory, tmp_path / "out")
    )
    ensemble_pipeline.run()
    ensemble_metrics = read_metrics(ensemble_pipeline, "ensemble")
    assert ensemble_metrics["auroc", None] > read_metrics(ensemble_pipeline)["auroc", None]
    assert 0.85 <= ensemble_metrics["calibration_slope", None] <= 1.15


@pytest.mark.slow
def test_one_and_two_workers_give_equivalent_metrics_on_real_patients(pipeline, tmp_path):
    single_worker = Pipeline(
        load_study("physionet2012", ["ray.workers=1"]),
        shutil.copytree(pipeline.store.output_directory, tmp_path / "out"),
        models=["cim"],
    )
    single_worker.train()
    single_worker.score()
    single_worker.evaluate()
    assert single_worker.runs[0].counts["workers"] == 1
    for key, tolerance in ((("auroc", None), 0.005), (("auroc", 8), 0.01), (("calibration_slope", None), 0.05)):
        assert read_metrics(single_worker)[key] == pytest.approx(read_metrics(pipeline)[key], abs=tolerance)
