"""Cohort rules: who is trained on, scored and evaluated, and the lines of the flow table."""

from datetime import UTC, datetime, timedelta

import polars as pl
import pyarrow.dataset as ds
import pytest

import bedwatch
from audits import read_report_text, simulate_audit, write_audit_study
from bedwatch.errors import BedwatchError
from bedwatch.features.cohort import is_scored
from bedwatch.simulation.ward import simulate_ward
from bedwatch.study.loading import load_study
from bedwatch.study.settings import Cohort
from commands import run_command

NEW_YEAR = datetime(2020, 1, 1, tzinfo=UTC)
STAYS = pl.DataFrame(
    {
        "stay_id": ["below", "at", "unknown"],
        "hospital_id": ["7", "007", "unknown"],
        "started_at": [NEW_YEAR - timedelta(seconds=1), NEW_YEAR, None],
        "age_years": [17.99, 18, None],
        "gestation_weeks": [31.9, 32, None],
        "unit_type": ["PICU", "it's {0}", None],
    }
)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("from_years=18", ["at"]),
        ("from_years=0", ["below", "at"]),
        ("under_years=18", ["below"]),
        ("from_gestation_weeks=32", ["at"]),
        ("under_gestation_weeks=32", ["below"]),
        ("admitted_from=2020-01-01", ["at"]),
        ("admitted_before=2020-01-01", ["below"]),
        ("hospitals=[007]", ["at"]),
        ('unit_types=[PICU, "it\'s {0}"]', ["below", "at"]),
    ],
)
def test_a_lower_limit_is_inclusive_an_upper_one_exclusive_and_unknown_values_are_left_out(setting, expected):
    cohort = load_study("clif", [f"cohort.{setting}"]).cohort
    assert STAYS.filter(is_scored(cohort, pl.col, ()))["stay_id"].to_list() == expected
    assert STAYS.to_arrow().filter(is_scored(cohort, ds.field, ()))["stay_id"].to_pylist() == expected


def test_an_empty_range_is_an_error_and_unset_rules_change_no_fingerprint():
    with pytest.raises(BedwatchError, match=r"in cohort: from_years is 18.0 and under_years is 18.0"):
        load_study("ward", ["cohort.from_years=18"])
    released = ["under_years", "icu_care", "exclude_nicu", "published_hospital_days", "published_icu_days"]
    assert list(Cohort().model_dump()) == released


def read_flow(store, model):
    rows = pl.DataFrame(store.read_table("metrics")).filter(model=model, metric="flow")
    return dict(rows.select("stratum", "value").rows())


def test_each_rule_is_a_line_of_the_flow_table(tmp_path):
    simulate_audit(tmp_path / "data")  # a stay a day from 2015-03-20, at two hospitals in turn
    cohort = "{hospitals: [h0, h9], admitted_from: 2015-04-19, admitted_before: 2015-11-05, from_years: 18}"
    study = load_study(write_audit_study(tmp_path), [f"cohort={cohort}"])
    result = bedwatch.run_pipeline(study, bedwatch.TableStore(tmp_path / "out"))
    flow = read_flow(result.store, "vendor")
    assert sum(flow.values()) == 300
    assert flow["Test, with the outcome"] + flow["Test, without the outcome"] == 100
    assert "No stay matches 'h9' of cohort.hospitals." in result.notes
    assert (
        "Stays 300 - At another hospital 150 - Admitted before 2015-04-19, or date unknown 15 "
        "- Admitted from 2015-11-05 on, or date unknown 35 - Aged under 18 years, or age unknown 0 Test, without"
    ) in read_report_text(result.store).replace("\N{MINUS SIGN}", "-")


def test_only_the_cohort_is_trained_on_and_scored(tmp_path):
    simulate_ward(data := tmp_path / "data", 200, seed=1, event_factor=60)
    settings = [
        "models.ward_ann=null",
        "protocols=[prospective]",
        "cohort={from_years: 2, admitted_before: 2022-01-01}",
    ]
    arguments = [item for setting in settings for item in ("--set", setting)]
    assert "Nothing here would stop a run" in run_command("check", "ward", "--data", data, *arguments)
    result = bedwatch.run_pipeline(load_study("ward", settings), bedwatch.TableStore(tmp_path / "out"), data=data)
    sets, scores = (pl.DataFrame(result.store.read_table(name)) for name in ("vital_sets", "scores"))
    expected = sets.filter(pl.col("age_years").is_between(2, 18, "left"), pl.col("started_at").dt.year() < 2022)
    assert set(scores["stay_id"]) == set(expected["stay_id"]) < set(sets["stay_id"])
    [training] = (run for run in result.runs if run.stage == "train")
    assert training.counts["stays"] <= scores.filter(split="train")["stay_id"].n_unique()
    assert sum(read_flow(result.store, "pews").values()) == 200
    participants = "only patients admitted before 2022-01-01; aged 2 years or more; aged under 18 years."
    assert participants in read_report_text(result.store)
