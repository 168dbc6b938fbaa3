"""Each paper's cohort rules, on stays that each break one rule."""

from datetime import UTC, datetime
from types import SimpleNamespace

import polars as pl
import pyarrow.dataset as ds
import pytest

from bedwatch.labels import Labels
from bedwatch.models.cim.published import select_published_rows
from bedwatch.models.common.infant_cohorts import FENG_RULES, LEE_RULES, select_published_steps
from bedwatch.models.interface import Target
from bedwatch.models.sepsis.cohort import select_published_cohort
from bedwatch.models.sepsis.settings import Grid
from bedwatch.models.ward.sets import select_published_sets
from bedwatch.schemas import EPISODES, OUTCOMES, RECORDS, STAYS, pad_table
from bedwatch.study.loading import load_study
from bedwatch.study.settings import Cohort
from bedwatch.training.rows import TableRows


def build_table(rows, schema, **defaults):
    """Number `rows` as stays "00", "01" and so on, unless they have a `stay_id`."""
    identifiers = ({"hospital_id": "1", "stay_id": f"{n:02}", "patient_id": f"{n:02}"} for n in range(len(rows)))
    rows = [ids | defaults | row for ids, row in zip(identifiers, rows, strict=True)]
    return pad_table(pl.DataFrame(rows, infer_schema_length=None).to_arrow(), schema) if rows else schema.empty_table()


def build_labels(target, stays, outcomes=(), **options):
    tables = (
        build_table(stays, STAYS, died=False, transferred=False),
        build_table(outcomes, OUTCOMES),
        EPISODES.empty_table(),
    )
    return Labels.from_frames(target, *map(pl.DataFrame, tables), **options)


def list_counts(metrics):
    """Return the cohort's initial size, and the excluded and unchecked counts of each rule."""
    rows = [row if isinstance(row, dict) else vars(row) for row in metrics]
    names = ("cohort_size", "cohort_excluded", "cohort_unchecked")
    (size,), excluded, unchecked = ([row["value"] for row in rows if row["metric"] == name] for name in names)
    return size, excluded, unchecked


@pytest.mark.parametrize("has_care_settings", [True, False])
def test_cim_excludes_each_stay_under_the_first_rule_that_it_breaks(has_care_settings):
    # The age, the periods in hospital, the periods with intensive care, and whether any is neonatal.
    cases = [
        (21.9, 400, range(1, 121), False),
        (None, 3, [2], False),
        (22, 3, [], True),
        (0, 3, [2], True),
        (5, 3, [], False),
        (5, 401, [2], False),
        (5, 200, range(1, 122), False),
        (5, 40, [1, 31], False),
    ]
    labels = build_labels(Target(), [{"age_years": age, "length_hours": 6.0 * length} for age, length, *_ in cases])
    features = pl.DataFrame(
        [
            ("1", f"{stay:02}", 6.0 * period, 6.0 * (period in icu and has_care_settings), nicu and has_care_settings)
            for stay, (_, length, icu, nicu) in enumerate(cases)
            for period in range(1, length + 1)
        ],
        ["hospital_id", "stay_id", "hours", "icu_hours", "had_nicu"],
        orient="row",
    )
    features = features.with_columns(any_icu_hours=has_care_settings, any_had_nicu=has_care_settings)
    rows, counts = select_published_rows(Cohort(), labels.join_stays(features), ds.dataset(features.to_arrow()), labels)
    if has_care_settings:
        assert list_counts(counts) == (8, [1] * 6, [1, 0, 0, 0, 0, 0])
        assert rows.select("stay", "hours").rows() == [*((0, 6 * period) for period in range(2, 31)), (1, 12)]
    else:
        assert list_counts(counts) == (8, [1, 0, 0, 1, 0, 0], [1, 7, 7, 0, 6, 0])
        assert rows["stay"].unique().to_list() == [0, 1, 3, 4, 6, 7]


def test_the_ward_paper_excludes_adults_and_sets_after_death():
    stays = [{"age_years": age, "length_hours": 30.0} for age in (17.9, 18, 3)]
    stays[2]["died"] = True
    outcomes = [{"stay_id": "02", "outcome": name, "hours": hours} for name, hours in (("cpr", 10.0), ("death", 10.25))]
    labels = build_labels(Target(("cpr", "death"), 6), stays, outcomes)
    sets = (
        labels.stays.select("stay")
        .join(pl.DataFrame({"hours": [3.0, 4, 10.2, 10.4]}), how="cross")
        .sort("stay", "hours")
    )
    rows, counts = select_published_sets(labels.add_labels(sets), labels)
    assert rows.select("stay", "hours", "label").rows() == [(0, 10.4, False), (2, 4, True), (2, 10.2, True)]
    assert list_counts(counts) == (12, [4, 2, 3], [0, 0, 0])


def build_infant_rows(stays, records=None, model="clock", outcomes=()):
    study = load_study("nicu", ["split.test_share=0"])
    label_tables = stays, build_table(outcomes, OUTCOMES), EPISODES.empty_table()
    return TableRows(None, label_tables, model, study, records=records and ds.dataset(records))


def test_the_preterm_papers_count_monitored_time_and_report_what_they_cannot_check():
    infants = [{"step_count": 960}] * 6 + [
        {"step_count": 959, "gestation_weeks": None},
        {"step_count": 72, "birth_weight_g": 1499},
        {"step_count": 71},
        {"step_count": 960, "gestation_weeks": 32},
        {"step_count": 0},
        {"step_count": 960, "birth_weight_g": 1500},
        {"step_count": 960, "patient_id": "05", "started_at": datetime(2020, 6, 1, tzinfo=UTC)},
    ]
    defaults = {"gestation_weeks": 31.9, "birth_weight_g": 900, "started_at": datetime(2020, 1, 1, tzinfo=UTC)}
    stays = build_table(infants, STAYS, died=False, length_hours=500.0, **defaults)
    # Every other step is missing, so that each recording spans twice its monitored time.
    step_lists = [[600 * step for step in range(infant["step_count"])] for infant in infants]
    features = pl.DataFrame(stays).with_columns(steps=pl.Series(step_lists)).filter(pl.col("steps").list.len() > 0)
    table_rows = build_infant_rows(stays)
    numbered = table_rows.labels.join_stays(features)
    source = SimpleNamespace(
        labels=table_rows.labels, read_stays=table_rows.read_stays, batches=lambda _: [numbered.to_arrow()]
    )
    steps = numbered.with_columns(label=pl.col("stay") < 3)

    is_selected, counts = select_published_steps(source, table_rows.study, steps, FENG_RULES)
    assert steps.filter(is_selected)["stay"].to_list() == [0, 1, 2, 3, 4, 5, 6, 7]
    assert list_counts(counts) == (13, [1, 1, 1, 1, 0, 1], [1, 0, 0, 0, 9, 0])
    is_selected, counts = select_published_steps(source, table_rows.study, steps, LEE_RULES)
    assert steps.filter(is_selected)["stay"].to_list() == [0, 1, 2, 3, 4, 5, 11, 12]
    assert list_counts(counts) == (13, [1, 1, 3], [1, 0, 0])
    with_two_deaths = steps.with_columns(label=pl.col("stay") < 2)
    assert not select_published_steps(source, table_rows.study, with_two_deaths, LEE_RULES)[0].any()


@pytest.mark.parametrize("has_orders", [True, False])
def test_the_sepsis_paper_excludes_early_onsets_and_briefly_treated_controls(has_orders):
    # The first and last monitored hour, the onset, and each order's class, start and stop.
    infants = [
        (52, 120, 100, [("glycopeptides", 100, 110)]),
        (0, 120, None, [("methylxanthines", 1, 2)]),
        (0, 120, None, [("glycopeptides", 1, 2), ("glycopeptides", 48, 49)]),
        (0, 0, None, []),
        (0, 120, 100, [("glycopeptides", 1, 50)]),
        (53, 120, 100, [("glycopeptides", 100, 110)]),
        (0, 120, None, [("glycopeptides", 1, 48.9)]),
        (0, 70, None, []),
    ]
    span_lists = [
        {
            "spans": [
                {
                    "kind": "drug",
                    "name": "",
                    "drug_class": name,
                    "start": round(3600 * start),
                    "stop": round(3600 * stop),
                    "available": 0,
                    "ongoing": False,
                }
                for name, start, stop in orders
            ]
        }
        for *_, orders in infants
    ]
    stays = build_table([{}] * len(infants), STAYS, died=False, transferred=False, length_hours=200.0, age_years=0.0)
    outcomes = [
        {"stay_id": f"{n:02}", "outcome": "sepsis", "hours": 100.0} for n, infant in enumerate(infants) if infant[2]
    ]
    source = build_infant_rows(stays, build_table(span_lists, RECORDS) if has_orders else None, "sepsis", outcomes)
    half_hours = [
        (stay, step / 2)
        for stay, (first, last, *_) in enumerate(infants)
        for step in range(2 * first + 1, 2 * last + 1)
    ]
    rows = pl.DataFrame(half_hours, {"stay": pl.UInt32, "hours": float}, orient="row").with_columns(age_years=0.0)
    arguments = source.labels.add_labels(rows), source.read_stays(), source.labels, ["glycopeptides"]
    windows, counts = select_published_cohort(*arguments, Grid(), 0)
    if has_orders:
        assert list_counts(counts) == (8, [1] * 5, [0] * 5)
        assert sorted(windows.select("stay", "label").unique().rows()) == [(0, True), (1, False), (2, False)]
    else:
        assert list_counts(counts) == (8, [1, 0, 1, 0, 1], [0, 3, 0, 4, 0])
    assert 5 in select_published_cohort(*arguments, Grid(min_recording_hours=0), 0)[0]["stay"]
