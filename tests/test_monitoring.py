"""`bedwatch monitor`."""

import json
import shutil
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import bedwatch
from bedwatch import BedwatchError
from commands import read_files, run_command
from score_stores import MODEL, SETTINGS, ScoreStore, build_stays, to_time

SURVIVOR_DAYS, DEATH_DAYS = 4, 12
WITH_HORIZON = "models={sofa: {horizon_hours: 24}}"


def get_status(store, day, *overrides, **options):
    study = bedwatch.load_study("picu", [*SETTINGS, f"as_of={to_time(day).isoformat()}", *overrides])
    (status,) = bedwatch.monitor_models(study, store.store, **options).models
    return status


def index_metrics(status):
    return {row.metric: row for row in status.metrics}


def simulate_service(stay_count, seed, odds_ratio=1):
    """Return stays admitted on days 0 to 160, and daily scores that are issued from day 100 on.

    Lengths are exponential, and longer before a death, so a stay's true log odds rise linearly with time.
    """
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(-3, 1.8, stay_count)
    died = rng.random(stay_count) < expit(log_odds + np.log(odds_ratio))
    length_days = rng.exponential(np.where(died, DEATH_DAYS, SURVIVOR_DAYS))
    stays = build_stays(rng.uniform(0, 160, stay_count), length_days, died).with_columns(log_odds=log_odds)
    scores = stays.filter(pl.col("start_day") + pl.col("length_days") > 100, pl.col("length_days") > 1)
    scores = scores.with_columns(day=pl.int_ranges(1, pl.col("length_days").floor().cast(int) + 1)).explode("day")
    risk = expit((scores["log_odds"] + scores["day"] * (1 / SURVIVOR_DAYS - 1 / DEATH_DAYS)).to_numpy())
    issue_day = (pl.col("start_day") + pl.col("day")).clip(100)
    return stays, scores.with_columns(hours=pl.col("day") * 24.0, risk=risk, issue_day=issue_day)


def test_calibration_is_unbiased_while_long_stays_are_open(tmp_path):
    stays, scores = simulate_service(60_000, seed=0)
    store = ScoreStore(tmp_path, stays).write_scores(issued_scores=scores)
    metrics = index_metrics(get_status(store, 120))

    in_window = scores.filter(pl.col("issue_day").is_between(100, 120, "right"))
    already_ended = in_window.filter(pl.col("ended_at") <= to_time(120))
    assert already_ended["died"].sum() / already_ended["risk"].sum() < 0.85
    for name, expected in (
        ("observed_over_expected", 1),
        ("calibration_slope", 1),
        ("auroc", roc_auc_score(scores["died"], scores["risk"])),
    ):
        assert metrics[name].low < expected < metrics[name].high, name
    assert metrics["observed_over_expected"].value == pytest.approx(1, abs=0.06)


@pytest.fixture(scope="module")
def miscalibrated(tmp_path_factory):
    stays, scores = simulate_service(6000, seed=1, odds_ratio=4)
    directory = tmp_path_factory.mktemp("service")
    return ScoreStore(directory, stays).write_scores(issued_scores=scores), stays, scores


def test_the_command_prints_json_and_exits_with_3_past_a_limit(miscalibrated):
    store, _, scores = miscalibrated
    files = read_files(store.store.output_directory)
    settings = [argument for setting in SETTINGS for argument in ("--set", setting)]
    command = ["monitor", "picu", "--out", store.store.output_directory, "--as-of", "2020-05-30", *settings]
    command += ["--set", "monitoring={max_alarms_per_100_patient_days: 100, min_auroc: 0.7}", "--days", 30]
    result = json.loads(run_command(*command, "--format", "json", exit_code=3))
    assert result["failures"] == ["sofa.observed_over_expected"]
    assert result["models"][0]["outcome_window"] == {"start": "2020-04-29T00:00:00Z", "end": "2020-05-29T00:00:00Z"}

    values = {row["metric"]: row["value"] for row in result["models"][0]["metrics"]}
    ended = scores.filter(pl.col("ended_at").is_between(to_time(119), to_time(149)))
    assert values["auroc"] == pytest.approx(roc_auc_score(ended["died"], ended["risk"]))
    assert values["observed_over_expected"] == pytest.approx(ended["died"].sum() / ended["risk"].sum())
    recent = scores.filter(pl.col("issue_day").is_between(120, 150))  # each covers a day, and each alert is an alarm
    assert values["alarms_per_100_days"] == pytest.approx(100 * (recent["risk"] >= 0.5).mean())

    assert "Past a limit: sofa.observed_over_expected." in run_command(*command, exit_code=3)
    assert "Past a limit: no metric." in run_command(*command, "--set", "monitoring.calibration_within=2")
    assert read_files(store.store.output_directory) == files


def truncate_service(stays, scores, day):
    """Return the stays and scores of a store that last ran on `day`."""
    has_ended = pl.col("ended_at") <= to_time(day)
    stays = stays.filter(pl.col("start_day") <= day)
    stays = stays.with_columns(pl.when(has_ended).then(name) for name in ("ended_at", "length_hours", "died"))
    return stays, scores.filter(pl.col("issue_day") <= day)


@pytest.mark.parametrize("overrides", [[], [WITH_HORIZON]])
def test_nothing_after_as_of_changes_the_result(miscalibrated, tmp_path, overrides):
    statuses = []
    for index, (stays, scores) in enumerate([miscalibrated[1:], truncate_service(*miscalibrated[1:], 130)]):
        store = ScoreStore(tmp_path / str(index), stays, *overrides).write_scores(issued_scores=scores)
        statuses.append(get_status(store, 130, *overrides))
    assert statuses[0].metrics == statuses[1].metrics
    assert index_metrics(statuses[0])["auroc"].cases > 50


def test_a_horizon_labels_open_stays_once_it_has_passed(tmp_path):
    stays = build_stays([0.0, 0.0, 0.0], [None, 4.5, 9.5], [None, True, True])
    scores = stays.with_columns(day=pl.int_ranges(1, pl.col("length_days").fill_null(10).cast(int) + 1)).explode("day")
    scores = scores.with_columns(hours=pl.col("day") * 24.0, risk=0.1)
    store = ScoreStore(tmp_path, stays, WITH_HORIZON).write_scores(issued_scores=scores)
    # Days 1 to 8 count. The death on day 9.5 is known, but the other stays' scores of day 9 are not yet labelled.
    ratio = index_metrics(get_status(store, 10, WITH_HORIZON))["observed_over_expected"]
    assert (ratio.n, ratio.cases, ratio.value, ratio.grade) == (8 + 4 + 8, 1, pytest.approx(1 / 2), "unsure")


def test_an_alert_issued_after_the_outcome_detects_nothing(tmp_path):
    stays = build_stays([1.0, 1.0, 1.0, 0.0], [1.5, 1.5, 1.5, None], [True, True, False, None])
    scores = stays.with_columns(hours=24.0, risk=0.9, issue_day=pl.Series([2.4, 2.6, 2.4, 1.0]))
    store = ScoreStore(tmp_path, stays, WITH_HORIZON).write_scores(issued_scores=scores)
    status = get_status(store, 5, WITH_HORIZON)
    assert index_metrics(status)["events_caught"].value == 0.5
    assert index_metrics(status)["hours_since_last_score"].grade == "missed"
    assert any("issued 9.6 hours late" in note for note in status.notes)


def test_training_patients_count_in_no_outcome_metric(tmp_path):
    stays = build_stays([0.0, 4.0, 6.0, 6.0, 6.0], [1.0, 3.0, 2.0, 2.0, 2.0], [False, True, False, False, None])
    stays = stays.with_columns(pl.col("patient_id").replace("patient2", "patient0"))
    store = ScoreStore(tmp_path, stays, fit_day=5)
    store.write_scores(issued_scores=stays[1:].with_columns(hours=24.0, risk=pl.Series([0.5, 0.1, 0.3, 0.1])))
    status = get_status(store, 10)
    # The stay that was open at the fit counts. The readmission, and the stay without a disposition, do not.
    assert index_metrics(status)["observed_over_expected"].value == pytest.approx(1 / 0.8)
    assert status.notes[:2] == [
        "1 stays count in no outcome metric: the model may have trained on their patients.",
        "1 stays count in no outcome metric: they ended without a known outcome.",
    ]


def test_only_the_version_in_service_is_evaluated(tmp_path):
    stays = build_stays([0.0, 0.0], [5.0, 5.0], [True, False], ["a", "b"])
    store = ScoreStore(tmp_path, stays).write_scores(issued_scores=stays.with_columns(hours=24.0, risk=0.1))
    rescored = stays.with_columns(hours=24.0, risk=0.25, issue_day=2)
    store.write_scores(version := store.add_version(stays=2), issued_scores=rescored)
    status = get_status(store, 7)
    assert (status.version, status.in_service_since) == (version, to_time(2))
    assert index_metrics(status)["observed_over_expected"].value == 2
    assert index_metrics(get_status(store, 7, hospital_id="a"))["observed_over_expected"].value == 4
    earlier = get_status(store, 1.5)
    assert (earlier.version, earlier.outcome_window) == (store.version, None)
    assert "no discrimination or calibration" in earlier.notes[0]

    for day, options, message in (
        (0.5, {}, "had issued no score"),
        (7, {"hospital_id": "aa"}, "unknown hospital 'aa'; did you mean 'a'"),
        (7, {"models": ["sofas"]}, f"did you mean '{MODEL}'"),
        (7, {"models_from": tmp_path / "other"}, "pass the --models-from that scoring used"),
    ):
        with pytest.raises(BedwatchError, match=message):
            get_status(store, day, **options)


@pytest.mark.slow
def test_a_real_service_fails_when_an_input_is_lost(ward, ward_data, tmp_path):
    """Admissions move to days 0 to 12, and heart rates stop on day 8."""
    data = shutil.copytree(ward_data, tmp_path / "data")
    shifts = pl.read_parquet(data / "admissions.parquet").select(
        "stay_id", shift=pl.lit(to_time(0)).dt.replace_time_zone(None) - pl.col("admitted_at")
    )
    shifts = shifts.with_columns(pl.col("shift") + pl.duration(hours=pl.col("stay_id") % 288)).head(600)
    for file in data.glob("*.parquet"):
        rows = pl.read_parquet(file).join(shifts, on="stay_id")
        rows = rows.with_columns(pl.col(pl.Datetime) + pl.col("shift")).drop("shift")
        if file.stem == "admissions":
            rows = rows.with_columns(patient_id="stay_id")
        if file.stem == "vitals":
            is_late = pl.col("observed_at") > to_time(8).replace(tzinfo=None)
            rows = rows.filter(~(is_late & pl.col("name").str.contains("(?i)^(hr|heart rate|pulse)$")))
        rows.write_parquet(file)

    store, options, failures = bedwatch.TableStore(tmp_path / "out"), {"models_from": ward.store}, []
    for day in (5, 8, 11):
        study = bedwatch.load_study("ward", [f"as_of={to_time(day).isoformat()}", "models.pews=null"])
        bedwatch.build_features(study, store, data=data, **options)
        bedwatch.score_patients(study, store, **options)
        limits = (
            "monitoring={window_days: 3, max_alarms_per_100_patient_days: 500, calibration_within: 99, min_auroc: 0}"
        )
        result = bedwatch.monitor_models(bedwatch.load_study("ward", [limits]), store, **options)
        assert result.as_of == to_time(day)
        failures.append(result.failures)
    assert failures[1] == []
    assert "ward_ann.drift_heart_rate" in failures[2]

    issued = bedwatch.Output(store).table("issued_scores")
    recent = issued[issued["scored_for"] > to_time(11) - timedelta(days=3)]
    metrics = index_metrics(result.models[0])
    assert metrics["input_coverage"].value == pytest.approx(recent["input_coverage"].mean(), rel=1e-5)
    assert metrics["drift_respiratory_rate"].grade == "met"
    assert metrics["drift_risk"].n == recent["stay_id"].nunique()
