"""Incremental runs give the tables of a full refresh, and recompute only the changed stays."""

import shutil
import subprocess
import time
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings, strategies as st

from bedwatch.errors import BedwatchError
from bedwatch.labels import Labels
from bedwatch.models.interface import Target
from bedwatch.notebook import Output
from bedwatch.simulation.nicu import simulate_nicu
from bedwatch.simulation.picu import simulate_picu
from bedwatch.stages import Pipeline
from bedwatch.study.loading import load_study
from deliveries import (
    FACT_TABLES,
    assert_same_tables,
    count_recomputed_stays,
    get_ingest_counts,
    read_sorted_rows,
    run_scoring,
)
from extracts import START
from shell import VENV_ENVIRONMENT


def corrupt_rows(rows, table, rng):
    """Return an earlier version of a file: shuffled, with rows missing, and with wrong stay ids or open stays."""
    rows = rows.sample(fraction=0.9, shuffle=True, seed=int(rng.integers(1000)))
    is_intact = pl.lit(pl.Series(rng.random(len(rows)) < 0.8))
    if table == "hf_f_encounter":
        return rows.with_columns(pl.when(is_intact).then("discharged_dt_tm"))
    return rows.with_columns(pl.when(is_intact).then("encounter_id").otherwise(pl.col("encounter_id").reverse()))


@settings(max_examples=2)
@given(seed=st.integers(0, 10_000))
def test_increments_in_any_order_equal_a_full_refresh(picu, tmp_path_factory, seed):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("deliveries")
    simulate_picu(data := directory / "data", 30, seed=seed, hospital_count=3)
    steps = []
    for table in FACT_TABLES:
        rows = pl.read_parquet(data / f"{table}.parquet")
        rows.clear().write_parquet(data / f"{table}.parquet")
        file_indices = rng.integers(3, size=len(rows)) if rng.random() < 0.5 else rows["encounter_id"].to_numpy() % 3
        for number in range(3):
            file, file_rows = data / f"{table}_{number}.parquet", rows.filter(file_indices == number)
            if (table, number) == ("hf_f_encounter", 0):
                file_rows.write_parquet(file)
            corrupt_day, correct_day = sorted(rng.integers(4, size=2))
            steps += [(corrupt_day, file, corrupt_rows(file_rows, table, rng)), (correct_day, file, file_rows)]
        duplicate_file = data / f"{table}_again.parquet"
        steps += [
            (0, duplicate_file, rows.head(20)),
            *[(rng.integers(1, 4), duplicate_file, None)] * int(rng.integers(2)),
        ]

    for day in range(4):
        for _, file, rows in (step for step in steps if step[0] == day):
            file.unlink() if rows is None else rows.write_parquet(file)
        limits = picu.study.limits.model_copy(update={"rejected_share": 1})
        changes = {"limits": limits, "missing_files": "delete"}
        incremental = Pipeline(picu.study.model_copy(update=changes), directory / "out", data)
        incremental.ingest() if day == 1 else run_scoring(picu, data, directory / "out", **changes)
    full_refresh = run_scoring(picu, data, directory / "whole", **changes)
    assert_same_tables(directory / "out", directory / "whole")
    assert get_ingest_counts(run_scoring(picu, data, directory / "out", **changes)) == get_ingest_counts(full_refresh)


def test_only_changed_stays_are_recomputed(picu, extract, tmp_path):
    for hospital in (1, 2):
        for stay in (1, 2, 3):
            extract.add_stay(stay, hospital=hospital).add_vital(
                "Heart Rate", 90, "bpm", 1, stay=stay, hospital=hospital
            )
    data, out = extract.write(), tmp_path / "out"
    first = run_scoring(picu, data, out)
    assert set(count_recomputed_stays(first).values()) == {None}
    assert count_recomputed_stays(run_scoring(picu, data, out)) == {}
    before = datetime.now(UTC)

    extract.write()  # the same files again
    assert count_recomputed_stays(run_scoring(picu, data, out)) == {"ingest": 0}

    late = (data / "hf_f_clinical_event.csv").read_text().splitlines()[:2]
    (data / "hf_f_clinical_event_late.csv").write_text("\n".join(late).replace(",90,", ",210,").replace(" 09:", " 15:"))
    second = run_scoring(picu, data, out)
    assert count_recomputed_stays(second) == dict.fromkeys(count_recomputed_stays(first), 1)
    assert second.runs[0].counts["files"] == 1

    current, previous = (pl.DataFrame(Output(out, at).table("scores", model="cim")) for at in (None, before))
    changed = current.join(previous, on=["hospital_id", "stay_id", "hours"]).filter(
        ~pl.col("risk").is_close(pl.col("risk_right"))
    )
    assert changed.select("hospital_id", "stay_id", "hours").sort("hours").rows() == [
        ("1", "1", h) for h in (12, 18, 24)
    ]
    with pytest.raises(BedwatchError, match=r"no run in .* completed by"):
        Output(out, before - timedelta(days=1)).names()


def test_a_changed_dictionary_updates_the_rows_that_use_it(picu, extract, tmp_path):
    data = (
        extract.add_stay(1)
        .add_stay(2)
        .add_vital("Heart Rate", 90, "bpm", 1)
        .add_lab("Mystery", 140, "mEq/L", 1, 2)
        .write()
    )
    run_scoring(picu, data, tmp_path / "out", ["cim"])
    (data / "hf_d_lab_procedure.csv").write_text("lab_procedure_id,lab_procedure_name\n1,Sodium\n")
    pipeline = run_scoring(picu, data, tmp_path / "out", ["cim"])
    assert set(count_recomputed_stays(pipeline).values()) == {1}
    assert read_sorted_rows(pipeline.store, "period_features")["sodium_mean"].to_list() == [140] * 4 + [None] * 4


def test_recordings_and_their_stays_arrive_in_any_order(nicu, tmp_path):
    simulate_nicu(complete_data := tmp_path / "whole", 5, seed=4, hours=9)
    data, models = shutil.copytree(complete_data, tmp_path / "data"), ["deeppbs", "sepsis"]
    infants = pl.read_parquet(complete_data / "infants.parquet")
    infants.head(4).write_parquet(data / "infants.parquet")  # the fifth recording precedes its stay
    (data / "monitors/1.parquet").unlink()
    pl.read_parquet(complete_data / "monitors/2.parquet").head(4000).write_parquet(data / "monitors/2.parquet")
    run_scoring(nicu, data, tmp_path / "out", models)

    for name in ("infants.parquet", "monitors/1.parquet", "monitors/2.parquet"):
        shutil.copy(complete_data / name, data / name)
    incremental, full_refresh = (
        run_scoring(nicu, data, tmp_path / "out", models),
        run_scoring(nicu, complete_data, tmp_path / "once", models),
    )
    assert set(count_recomputed_stays(incremental).values()) == {3}
    assert_same_tables(incremental.store, full_refresh.store)
    assert get_ingest_counts(incremental) == get_ingest_counts(full_refresh)


def get_scored_hours(pipeline):
    return dict(read_sorted_rows(pipeline.store, "scores").group_by("stay_id").agg(pl.col("hours").sort()).rows())


def test_open_stays_gain_periods_as_as_of_advances_and_nothing_later_is_scored(picu, extract, tmp_path):
    extract.add_stay(1, end=None, outcome=None).add_vital("Heart Rate", 90, "bpm", 1).add_vital(
        "Heart Rate", 200, "bpm", 14
    )
    data = extract.add_stay(2, end=8).add_stay(3, end=20, outcome="Expired").add_stay(4, start=100, end=110).write()

    def score_as_of(hours, out="out"):
        return run_scoring(
            picu, data, tmp_path / out, ["cim"], as_of=START.replace(tzinfo=UTC) + timedelta(hours=hours)
        )

    early = score_as_of(13)
    assert get_scored_hours(early) == {"1": [6, 12, 13], "2": [6, 8], "3": [6, 12, 13]}
    assert Labels.read(early.store, early.study, Target()).stays["stay_id"].to_list() == ["2"]
    risks = read_sorted_rows(early.store, "scores").filter(~pl.col("is_provisional"))
    assert set(risks["hours"]) == {6, 8, 12}

    later = score_as_of(30)
    assert get_scored_hours(later) == {"1": [6, 12, 18, 24, 30], "2": [6, 8], "3": [6, 12, 18, 20]}
    assert set(count_recomputed_stays(later).values()) == {2}
    joined = risks.join(read_sorted_rows(later.store, "scores"), on=["stay_id", "hours"])
    assert joined["risk_right"].to_list() == pytest.approx(risks["risk"].to_list(), rel=1e-12)
    # Scoring stops 14 days after the last data, at hour 14, rounded up to the end of a period.
    assert max(get_scored_hours(score_as_of(10_000))["1"]) == 354
    assert_same_tables(score_as_of(13).store, score_as_of(13, "whole").store)
    with pytest.raises(BedwatchError, match="no stay has anything to score by 2015-03-20T07:00"):
        score_as_of(-1)


def test_as_of_accepts_any_iso_8601_format():
    for text in ("2026-03-01", "20260301", "2026-03-01 00:00", "2026-03-01T01:00+01:00"):
        assert load_study("picu", [f"as_of={text}"]).as_of == datetime(2026, 3, 1, tzinfo=UTC)
    with pytest.raises(BedwatchError, match="in as_of: Invalid isoformat"):
        load_study("picu", ["as_of=01/03/2026"])


def test_without_as_of_only_open_stays_with_recent_data_gain_periods(picu, extract, tmp_path):
    now = (datetime.now(UTC).replace(tzinfo=None) - START) / timedelta(hours=1)
    for stay, start in enumerate((0, now - 20, now + 1000), 1):
        extract.add_stay(stay, start=start, end=None, outcome=None).add_vital(
            "Heart Rate", 90, "bpm", start + 1, stay=stay
        )
    pipeline = run_scoring(picu, extract.write(), tmp_path / "out", ["cim"])
    assert get_scored_hours(pipeline) == {"1": [1], "2": [6, 12, 18], "3": [1]}

    later = Pipeline(picu.study, tmp_path / "out", None, ["cim"], picu.store.output_directory)
    later.context.started_at += timedelta(hours=5)
    later.featurize()
    later.score()
    assert (get_scored_hours(later)["2"], set(count_recomputed_stays(later).values())) == ([6, 12, 18, 24], {1})


def test_a_hospital_split_is_updated_when_a_patient_appears_at_another_hospital(extract, tmp_path):
    for stay in range(12):
        extract.add_stay(stay, hospital=1 + stay // 10, person=f"p{stay}", outcome="Expired" if stay % 2 else "Home")
    settings = ["split.test_hospitals=[2]", "models.cim=null", "cohort.icu_care=false"]
    study = load_study("picu", [*settings, "models.ensemble.learners=[trees]"])
    first = Pipeline(study, tmp_path / "out", extract.write())
    for stage in (first.featurize, first.train, first.score):
        stage()
    assert set(read_sorted_rows(first.store, "scores").filter(split="test")["stay_id"]) == {"10", "11"}

    pipeline = Pipeline(study, tmp_path / "out", extract.add_stay(99, person="p10").write())
    pipeline.featurize()
    pipeline.score()
    assert set(read_sorted_rows(pipeline.store, "scores").filter(split="test")["stay_id"]) == {"11"}


def test_follow_ingests_each_delivery_and_continues_after_an_invalid_one(picu, extract, tmp_path):
    data, out = extract.add_stay(1).add_vital("Heart Rate", 90, "bpm", 1).write(), tmp_path / "out"
    arguments = [
        "bedwatch",
        "run",
        "picu",
        "--data",
        data,
        "--out",
        out,
        "--models-from",
        picu.store.output_directory,
        "--model",
        "cim",
    ]

    def wait_for_output(text, min_count=1):
        for _ in range(600):
            if (tmp_path / "log").read_text().count(text) >= min_count:
                return
            time.sleep(0.1)
        pytest.fail((tmp_path / "log").read_text())

    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(
            [*arguments, "--follow", "--every", "0.3"], env=VENV_ENVIRONMENT, stdout=log, stderr=log
        )
    try:
        wait_for_output("report.html")
        (data / "hf_f_medication_2.csv").write_text("encounter_id\n1\n")
        wait_for_output("hf_f_medication_2.csv has no column")
        extract.add_stay(2).write()
        (data / "hf_f_medication_2.csv").unlink()
        wait_for_output("report.html", 2)
    finally:
        process.terminate()
    assert process.wait(20) == 130
    assert set(Output(out).table("scores")["stay_id"]) == {"1", "2"}
