"""External scores: how their files are read, an audit without a model, and a model against them."""

import shutil
from dataclasses import replace
from datetime import datetime

import polars as pl
import pytest
from deltalake import write_deltalake
from sklearn.metrics import roc_auc_score

import bedwatch
from audits import read_report_text, simulate_audit, write_audit_study
from bedwatch.backends.local import LocalBackend
from bedwatch.errors import BedwatchError
from bedwatch.evaluation.external import ExternalSeries, build_external_scan
from bedwatch.evaluation.reading import EXTERNAL_TABLE, read_partitions
from bedwatch.models.ward.pews import Pews
from bedwatch.simulation.ward import simulate_ward
from bedwatch.stages import Pipeline
from bedwatch.stages.partitions import BackendReader
from bedwatch.study.loading import load_study
from bedwatch.study.model_plugins import MODELS
from commands import list_files_with, run_command
from deliveries import assert_same_tables
from exports import STAYS, write_files
from extracts import Ingested

HEADER = "site,visit,filed,value"


def write_extract(directory, *lines, stays=STAYS):
    """STAYS has the stay 1 at hospital a, from 2021-03-20 08:00 for 48 hours."""
    (directory / "data").mkdir(exist_ok=True)
    return write_files(directory / "data", visits=stays, vendor="\n".join([HEADER, *lines]))


def ingest_scores(directory, source=None, **settings):
    ingested = Ingested(directory / "data", write_audit_study(directory, source, vendor=settings))
    return ingested["external_scores"].select("hours", "value").rows(), ingested.list_reject_reasons()


def read_metrics(store, model):
    """Return the pooled rows by metric and stratum."""
    rows = pl.DataFrame(store.read_table("metrics")).filter(
        pl.col("period").is_null(), model=model, protocol="prospective"
    )
    return {(row["metric"], row["stratum"]): row for row in rows.to_dicts()}


def test_every_row_is_retained_from_when_it_was_available_or_rejected_with_a_reason(tmp_path):
    rows = {
        "a,1,2021-03-20 06:00,1": "superseded",
        "a,1,2021-03-20 07:00,2": None,
        "a,1,2021-03-20 09:30,4": None,
        "a,1,2021-03-20 09:30:00,4": "duplicate",
        "a,1,2021-03-20 09:30,3": "conflicting_score",
        "a,1,2021-03-21,5": None,
        "a,1,2021-03-22 08:01,6": "after_stay",
        "a,1,2021-03-18 08:00,6": "before_stay",
        "b,1,2021-03-20 10:00,6": "unknown_stay",
        "a,,2021-03-20 10:00,6": "no_stay_id",
        "a,1,,6": "no_available_time",
        "a,1,soon,6": "unreadable_time",
        "a,1,2021-03-20 10:00,high": "not_a_number",
        "a,1,2021-03-20 10:00,-1": "no_value",
    }
    expected = [(0, 2), (1.5, 4), (pytest.approx(40 - 1 / 3600), 5)]
    for order in (1, -1):
        write_extract(tmp_path, *list(rows)[::order])
        scores, reasons = ingest_scores(tmp_path, blanks={"value": "^-1$"})
        assert (scores, sorted(reasons)) == (expected, sorted(filter(None, rows.values())))


@pytest.mark.parametrize(
    ("time", "settings", "hours"),
    [
        ("2021-03-20 10:00", {}, 2),
        ("2021-03-20T15:00:00Z", {}, 3),
        ("2021-03-20 15:00", {"timezone": "UTC"}, 3),
        ("2021-03-21 00:00", {"midnight_is_a_date": True}, 40 - 1 / 3600),
        ("90", {"offsets": "minutes"}, 1.5),
        ("ignored", {"time": [], "at_hours": 24}, 24),
    ],
)
def test_a_time_is_in_the_zone_of_its_stay_or_an_offset_or_fixed(tmp_path, time, settings, hours):
    write_extract(tmp_path, f"a,1,{time},7")
    assert ingest_scores(tmp_path, {"timezone": "America/New_York"}, **settings) == ([(pytest.approx(hours), 7)], [])


@pytest.mark.parametrize("is_outside", [False, True])
@pytest.mark.parametrize("path", ["scores.parquet", "delta", "daily", "ScoreTable"])
def test_a_path_is_a_file_a_delta_table_a_directory_or_a_table_name(tmp_path, path, is_outside):
    data = write_extract(tmp_path)
    root = tmp_path if is_outside and path != "ScoreTable" else data
    rows = pl.DataFrame(
        {"Site": "a", "Visit": 1, "Filed": [datetime(2021, 3, 20, hour) for hour in (9, 10)], "Value": 0.5}
    )
    rows.write_parquet(root / "scores.parquet")
    rows.write_csv(root / "scoretable.csv")
    for mode, table in (("error", rows.with_columns(Value=0.9)), ("overwrite", rows)):
        write_deltalake(root / "delta", table, mode=mode)
    (root / "daily").mkdir()
    for index in range(2):
        rows[index].write_csv(root / f"daily/{index}.csv")
    assert ingest_scores(tmp_path, path=str(root / path) if is_outside else path) == ([(1, 0.5), (2, 0.5)], [])


@pytest.mark.parametrize(
    ("value", "settings", "message"),
    [
        ("1", {"path": "other.csv"}, "external_scores.vendor: no file at other.csv"),
        ("1", {"score": "risk"}, "vendor.csv has no column risk"),
        ("1", {"at_hours": 1}, "give either `time`"),
        ("1", {"outcomes": ["deth"]}, "unknown outcome 'deth'; did you mean 'death'"),
        ("1", {"scale": "percent", "lower_is_worse": True}, "`lower_is_worse` is for points"),
        ("0.5%", {}, "vendor.csv: in value, scores end with %; set `scale: percent`"),
        ("-1", {}, "1 scores are below 0, 0 between 0 and 1"),
        ("0.5", {"threshold": 20}, "`threshold` is 20, and the scores' scale is probability; expected 0 to 1"),
        ("12", {"scale": "probability"}, "no row was kept"),
    ],
)
def test_invalid_settings_and_ambiguous_values_are_errors(tmp_path, value, settings, message):
    write_extract(tmp_path, f"a,1,2021-03-20 09:00,{value}")
    with pytest.raises(BedwatchError, match=message):
        Pipeline(load_study(write_audit_study(tmp_path, vendor=settings)), tmp_path / "out").run()


def test_a_study_needs_something_to_evaluate_and_distinct_names():
    with pytest.raises(BedwatchError, match="give `models`, `external_scores` or both"):
        load_study("ward", ["models=null"])
    with pytest.raises(BedwatchError, match="has the name of one of the study's models"):
        load_study("ward", ["external_scores.pews={path: a, stay: b, time: c, score: d}"])


def test_scores_are_no_inputs_and_depend_on_no_later_row(tmp_path):
    lines = [f"a,1,2021-03-20 {hour}:00,{hour}" for hour in range(10, 20)]
    study, results = write_audit_study(tmp_path), []
    for count in (0, 4, 10):
        results.append(Ingested(write_extract(tmp_path, *lines[:count]), study))
    assert results[0].get_canonical_rows() == results[2].get_canonical_rows()
    assert results[1]["external_scores"].equals(results[2]["external_scores"].head(4))


def test_a_score_after_a_death_is_not_evaluated(tmp_path):
    stays = STAYS.replace("how", "how,at").replace("home", "died,2021-03-20 12:00")
    write_extract(tmp_path, "a,1,2021-03-20 11:00,30%", "a,1,2021-03-20 13:00,90%", stays=stays)
    study = load_study(
        write_audit_study(tmp_path, None, {"died_at": "at"}, vendor={"scale": "percent", "threshold": 30})
    )
    store = bedwatch.ingest_sources(study, bedwatch.TableStore(tmp_path / "out")).store
    series = ExternalSeries.from_store(store, study, "vendor", None)
    scans = {EXTERNAL_TABLE: build_external_scan(["vendor"])}
    partition = read_partitions(BackendReader(LocalBackend(store)), store, scans, 2).value
    scores = series.select_scores(partition, partition.get_labels(study, series.target)).scores
    assert scores.select("hours", "risk", "alert", "label").rows() == [(3, 0.3, True, True), (5, 0.9, True, None)]


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audit")
    scores = simulate_audit(directory / "data")
    study = write_audit_study(
        directory, vendor={"threshold": 0.3}, wellness={"score": "wellness", "lower_is_worse": True, "threshold": 45}
    )
    return directory, scores, bedwatch.run_pipeline(load_study(study), bedwatch.TableStore(directory / "out"))


def test_an_audit_evaluates_every_patient_from_stays_and_scores_alone(audit):
    directory, scores, result = audit
    vendor, wellness = (read_metrics(result.store, name) for name in ("vendor", "wellness"))
    aurocs = [roc_auc_score(scores["died"], risk) for risk in (scores["value"], -scores["wellness"])]
    assert [rows["auroc", None]["value"] for rows in (vendor, wellness)] == pytest.approx(aurocs)
    assert vendor["observed_over_expected", None]["value"] == pytest.approx(
        scores["died"].sum() / scores["value"].sum()
    )
    assert result.auroc_differences["vendor"]["wellness"][0] == pytest.approx(aurocs[0] - aurocs[1])
    alerted = scores.filter("died").group_by("visit").agg(pl.col("wellness").min() <= 45)["wellness"]
    assert [wellness["events_caught", "in use"][key] for key in ("value", "point")] == pytest.approx(
        [alerted.mean(), 45]
    )
    assert not {"calibration_slope", "net_benefit", "brier"} & {metric for metric, _ in wellness}

    first_screen = read_report_text(result.store, "<nav>")
    assert f"Better vendor beats wellness. Its AUROC is {aurocs[0]:.3f} against {aurocs[1]:.3f}" in first_screen
    assert "Worse wellness is worse than vendor." in first_screen
    assert "No comparator" not in first_screen
    assert "It alerts at or below 45." in read_report_text(result.store)
    assert "Nothing here would stop a run" in run_command("check", directory / "study.yaml")


def test_a_new_threshold_repeats_no_ingest_and_other_columns_do(audit, tmp_path):
    directory, _, _ = audit
    out = shutil.copytree(directory / "out", tmp_path / "out")
    study = load_study(directory / "study.yaml", ["external_scores.vendor.threshold=null"])
    (pipeline := Pipeline(study, out, models=["vendor"])).run()
    assert [(run.stage, run.subject) for run in pipeline.runs if run.seconds] == [("evaluate", "vendor")]
    assert not any(stratum == "in use" for _, stratum in read_metrics(pipeline.store, "vendor"))
    with pytest.raises(BedwatchError, match="no current 'vendor' scores; run `bedwatch ingest` first"):
        Pipeline(load_study(directory / "study.yaml", ["external_scores.vendor.score=wellness"]), out).evaluate()


def test_an_increment_equals_a_full_ingest_and_forget_erases_the_scores_for_good(tmp_path):
    data = write_extract(tmp_path, stays=STAYS + "a,zq77secret,p2,2021-03-20 08:00,2021-03-22 08:00,2016-03-20,F,home")
    (scores := tmp_path / "scores").mkdir()
    study, store = (
        load_study(write_audit_study(tmp_path, vendor={"path": str(scores)})),
        bedwatch.TableStore(tmp_path / "out"),
    )

    def ingest_delivery(hour):
        lines = [f"a,{stay},2021-03-20 {hour}:00,{value}" for stay in (1, "zq77secret") for value in (hour, "unknown")]
        write_files(scores, **{f"hour_{hour}": "\n".join([HEADER, *lines])})
        return bedwatch.ingest_sources(study, store)

    ingest_delivery(10)
    assert ingest_delivery(11).runs[0].counts["files"] == 1
    assert_same_tables(store, bedwatch.ingest_sources(study, bedwatch.TableStore(tmp_path / "full")).store)
    assert list_files_with(tmp_path / "out/tables/external_scores")
    run_command("forget", "p2", "--out", tmp_path / "out", "--yes")
    ingest_delivery(12)
    assert list_files_with(tmp_path / "out") == []
    assert sorted(store.read_table("external_scores")["value"].to_pylist()) == [10, 11, 12]

    # The files of a former `path` are not missing.
    bedwatch.ingest_sources(load_study(write_audit_study(tmp_path)), store, data=data)
    assert store.count_rows("external_scores") == 0


class Pulse(Pews):
    """A model that fits quickly and is no comparator."""

    is_comparator = False

    def scores(self, features):
        scores = super().scores(features)
        return replace(scores, risk=features["heart_rate"].fill_null(0).to_numpy()[scores.row] / 1000)


def test_a_model_is_compared_with_each_comparator_on_the_models_outcome_and_test_patients(tmp_path, monkeypatch):
    monkeypatch.setattr(Pews, "is_comparator", True, raising=False)
    monkeypatch.setitem(MODELS, "pulse", f"{__name__}:Pulse")
    simulate_ward(data := tmp_path / "data", 300, seed=1, event_factor=60)
    settings = ["split.test_share=0.5", "models=[pulse, pews]", "protocols=[prospective]"]
    sets = Ingested(data, "ward", *settings)
    # A score with hindsight, at the times of the model's: it counts down to the stay's next outcome.
    onsets = sets["outcomes"].select("stay_id", onset="hours").sort("onset")
    vendor = pl.DataFrame(sets.compute_features("vital_sets")).sort("hours")
    vendor = vendor.join_asof(
        onsets, left_on="hours", right_on="onset", by="stay_id", strategy="forward", check_sortedness=False
    )
    vendor.select("stay_id", "hours", value=(pl.col("onset") - pl.col("hours")).fill_null(9999)).write_parquet(
        data / "v.pq"
    )
    columns = "stay: stay_id, time: hours, offsets: hours, score: value"
    external = f"{{path: v.pq, {columns}, lower_is_worse: true, horizon_hours: 24}}"
    study = load_study("ward", [*settings, f"external_scores.vendor={external}"])
    result = bedwatch.run_pipeline(study, bedwatch.TableStore(tmp_path / "out"), data=data)

    pulse, pews, vendor = (read_metrics(result.store, name) for name in ("pulse", "pews", "vendor"))
    auroc = pulse["auroc", None]["value"]
    assert pulse["auroc_difference", "pews"]["value"] == pytest.approx(auroc - pews["auroc", None]["value"])
    assert pulse["auroc_difference", "vendor"]["value"] == pytest.approx(auroc - 1)
    assert pulse["auroc_difference", "vendor"]["n"] == pulse["auroc", None]["n"]
    assert vendor["flow", "Training patients"]["value"] == pulse["flow", "Training patients"]["value"]
    assert [name for name, differences in result.auroc_differences.items() if differences] == ["pulse"]
    assert "AUROC minus that of vendor: -0." in repr(result)
    first_screen = read_report_text(result.store, "<nav>")
    assert "pulse is worse than vendor, the best of 2 comparators, for CPR," in first_screen
    assert "vendor predicts death within 24 hours, and is evaluated here on another outcome." in first_screen


def test_apache_counts_from_hour_24_in_the_eicu_demo(real_data):
    data = real_data("eicu-demo")
    unused = ["lab", "vitalaperiodic", "respiratorycharting", "medication", "infusiondrug"]
    scores = Ingested(data, "eicu", *(f"sources.ehr.tables.{name}=null" for name in unused))["external_scores"]
    expected = (
        pl.read_csv(data / "apachepatientresult.csv.gz", infer_schema_length=None)
        .join(pl.read_csv(data / "patient.csv.gz", infer_schema_length=None), on="patientunitstayid")
        .filter(pl.col("predictedhospitalmortality") >= 0, pl.col("unitdischargeoffset") >= 1440, apacheversion="IVa")
        .select(pl.col("patientunitstayid").cast(str), "predictedhospitalmortality")
    )
    assert dict(scores.filter(hours=24).select("stay_id", "value").rows()) == dict(expected.rows())
    assert len(scores) == len(expected) > 1000


@pytest.mark.slow
def test_spark_reads_the_same_scores(audit, spark, tmp_path):
    directory, _, result = audit
    on_spark = bedwatch.ingest_sources(load_study(directory / "study.yaml"), bedwatch.TableStore(tmp_path), spark=spark)
    assert_same_tables(on_spark.store, result.store, excluded=("runs", "metrics"))
