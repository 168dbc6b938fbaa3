"""Derivation of onsets and episodes from events, moves and orders, and of labels from those."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from bedwatch.errors import BedwatchError
from bedwatch.labels import Labels
from bedwatch.models.interface import Target
from bedwatch.stages import Pipeline
from bedwatch.study.loading import load_study
from extracts import Ingested
from recordings import ADMITTED, write_infants
from wards import Ward


def ingest_sepsis_outcomes(directory, cultures=(), orders=(), age_hours=None):
    """Return the onsets and episodes of one infant with a stay of 1,000 hours."""

    def format_time(hours):
        return "" if hours is None else ADMITTED + timedelta(hours=hours)

    write_infants(directory, (1000,))
    infants = pl.read_csv(directory / "infants.csv").with_columns(age_hours=age_hours)
    infants.write_csv(directory / "infants.csv")
    with (directory / "observations.csv").open("a") as file:
        file.writelines(f"1,1,{format_time(hour)},,Blood Culture (aerobic),pending,\n" for hour in cultures)
    with (directory / "medications.csv").open("a") as file:
        file.writelines(f"1,1,{drug},{format_time(start)},{format_time(stop)}\n" for drug, start, stop in orders)
    ingested = Ingested(directory, "nicu", "sources.monitors=null", "models=[cim]")
    assert ingested.counts["kept"] == 1 + len(set(cultures)) + len(orders)
    for hours, timestamp in ingested["outcomes"].select("hours", "occurred_at").rows():
        assert timestamp.replace(tzinfo=None) == format_time(hours)
    return ingested["outcomes"]["hours"].to_list(), ingested["episodes"].select("start_hours", "end_hours").rows()


@pytest.mark.parametrize(
    ("cultures", "orders", "onsets", "episodes"),
    [
        ([100, 100], [], [100], [(100, 148)]),
        ([100], [("Vancomycin", 101, 269)], [100], [(100, 293)]),
        ([102], [("Vancomycin", 101, 269)], [101], [(101, 293)]),
        # A repeat culture, and a change of drug, belong to the episode; a later culture starts another.
        ([100, 200, 500], [("Vancomycin", 101, 150), ("Meropenem", 160, 300)], [100, 500], [(100, 324), (500, 548)]),
        # Treatment from birth is not a late onset, whatever its duration.
        ([1, 90], [("Ampicillin", 1, 120)], [], [(1, 144)]),
        ([72], [("Ampicillin", 1, 36)], [72], [(1, 60), (72, 120)]),
        ([71.9], [], [], [(71.9, 119.9)]),
        ([], [("Gentamicin", 100, 100.5), ("Gentamicin", 148, 148.5)], [100], [(100, 196)]),
        ([900], [("Vancomycin", 100, None)], [100], [(100, None)]),
        ([], [("Caffeine", 100, 200), ("Erythromycin", 100, 200)], [], []),
    ],
)
def test_sepsis_starts_with_a_culture_or_antibiotics_after_day_3(tmp_path, cultures, orders, onsets, episodes):
    assert ingest_sepsis_outcomes(tmp_path, cultures, orders) == (onsets, episodes)


def test_the_sepsis_age_limit_is_relative_to_birth_not_admission(tmp_path):
    assert ingest_sepsis_outcomes(tmp_path, [-5, 62], age_hours=10) == ([62], [(-5, 43), (62, 110)])
    assert ingest_sepsis_outcomes(tmp_path, [-5], age_hours=200) == ([], [(-5, 43)])


@pytest.mark.parametrize(
    ("moves", "transfers"),
    [
        ([(0, "4 East"), (10, "PICU"), (20, "CICU"), (30, "4 East"), (40, "Intensive care")], [10, 40]),
        ([(0, "Emergency"), (3, "PICU")], []),
        ([(0, "PICU")], []),
        ([(0, "Ward"), (10, "Operating theatre"), (14, "PICU")], []),
        ([(0, "Ward"), (10, "PICU"), (10, "Recovery")], []),
        ([(0, "Ward"), (10, "PICU", "planned")], []),
        ([(0, "Ward"), (10, "PICU"), (10, "PICU", "planned")], []),
        ([(10, "PICU"), (0, "Ward"), (10, "PICU")], [10]),
    ],
)
def test_a_transfer_is_unplanned_if_it_comes_directly_from_a_ward(tmp_path, moves, transfers):
    outcomes = Ward(tmp_path).add_moves(*moves).ingest()["outcomes"]
    assert outcomes.select("outcome", "hours").rows() == [("icu_transfer", hour) for hour in transfers]


def test_every_event_is_retained_or_rejected_with_a_reason(tmp_path):
    ward = (
        Ward(tmp_path)
        .add_event(5)
        .add_event(5)
        .add_event(7)
        .add_event(30)
        .add_event(200)
        .add_event(9, "Fall")
        .add_event("soon")
    )
    ingested = ward.ingest()
    assert ingested["outcomes"]["hours"].to_list() == [5, 30]
    assert ingested.list_reject_reasons() == ["duplicate", "after_stay", "unmapped", "unreadable_time"]
    assert ward.ingest("outcomes.cpr=null", "models=[cim]", "periods.variables=[spo2]").counts["unmapped"] == 7


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("outcomes.cpr.events=[arrest]", "the event 'arrest', which no source maps"),
        ("outcomes.cpr.events=[]", "needs `events` or `drug_classes`"),
        ("outcomes.cpr.drug_classes=[carbapenem]", "did you mean 'carbapenems'"),
        ("models=[cim]", "cim needs `periods`"),
        ("models=[sepsis]", "sepsis needs monitor data"),
    ],
)
def test_a_study_with_unresolvable_outcomes_or_models_raises(override, message):
    with pytest.raises(BedwatchError, match=message):
        load_study("ward", [override])


def test_training_for_an_undefined_outcome_raises_before_ingest(tmp_path):
    with pytest.raises(BedwatchError, match="ward_ann predicts 'cpr', which the study's `outcomes` do not define"):
        Pipeline(load_study("ward", ["outcomes.cpr=null"]), tmp_path).run()


def compute_labels(target, hours, onsets=(), episodes=(), from_age_hours=0, present=(), **stay):
    """Label the second of three stays at `hours`. The others' outcomes and open episodes must not leak into it."""
    key = {"hospital_id": "1", "stay_id": "b"}
    defaults = {"age_years": 0.0, "length_hours": 100.0, "died": False, "transferred": False}
    other_stays = [key | {"stay_id": name, "outcome": target.outcomes[0]} for name in "ac"]
    labeler = Labels.from_frames(
        target,
        pl.DataFrame([key | defaults | stay, *(key | defaults | {"stay_id": name} for name in "ac")]),
        pl.DataFrame(
            [key | {"outcome": name, "hours": onset_hours} for name, onset_hours in onsets]
            + [row | {"hours": 1.0} for row in other_stays]
        ),
        pl.DataFrame(
            [key | {"outcome": target.outcomes[0], "start_hours": start, "end_hours": end} for start, end in episodes]
            + [row | {"start_hours": 1.0, "end_hours": None} for row in other_stays]
        ),
        from_age_hours,
        present,
    )
    return labeler.add_labels(labeler.join_stays(pl.DataFrame(key | {"hours": np.array(hours, float)})))


@pytest.mark.parametrize("horizon", [None, 6])
@pytest.mark.parametrize(("outcome", "label_before"), [("death", True), ("cpr", False)])
def test_a_score_between_a_death_and_the_recorded_discharge_has_no_label(horizon, outcome, label_before):
    rows = compute_labels(Target((outcome,), horizon), [9, 10.5, 12], [("death", 10.0)], died=True)
    assert rows["label"].to_list() == [label_before, None, None]


@pytest.mark.parametrize(
    ("horizon", "death", "stay", "expected"),
    [
        (6, 10, {"died": True}, [False, True, True, None]),
        (6, None, {"died": True}, [None] * 4),
        (None, 10, {"died": True}, [True, True, True, None]),
        (None, None, {"died": True}, [True] * 4),
        (6, None, {}, [False] * 4),
        (6, None, {"transferred": True}, [False, False, None, None]),
        (6, None, {"died": None}, []),
    ],
)
def test_death_labels_depend_on_horizon_and_censoring(horizon, death, stay, expected):
    onsets = [("death", death)] * bool(stay.get("died"))
    labels = compute_labels(Target(horizon_hours=horizon), [3.9, 4, 4.1, 10], onsets, length_hours=10.0, **stay)
    assert labels["label"].to_list() == expected


def test_time_under_treatment_is_neither_a_case_nor_a_control():
    expected = {47.5: None, 48: False, 75.5: False, 76: True, 99.5: True, 100: None, 290: None, 290.5: True, 310: None}
    expected |= {400.5: False, 476: False, 477: None}  # the infant goes to another hospital
    onsets, episodes = [("sepsis", 100), ("sepsis", 310), ("cpr", 60)], [(100, 290), (310, 400)]
    labels = compute_labels(
        Target(("sepsis",), 24), list(expected), onsets, episodes, 72, length_hours=500.0, transferred=True
    )
    assert dict(labels.select("hours", "label").rows()) == expected


def test_a_present_outcome_is_labelled_positive_during_its_episode():
    labels = compute_labels(
        Target(("sepsis",), 6), [3, 4, 10, 12, 21], [("sepsis", 10)], [(10, 20)], present=("sepsis",)
    )
    assert labels.select("label", "lead_hours").rows() == [(False, 7), (True, 6), (True, 0), (True, -2), (False, None)]
    before_the_stay = compute_labels(Target(("sepsis",), 6), [3], [], [(0, 20)], present=("sepsis",))
    assert before_the_stay["label"].to_list() == [None]


def test_a_label_names_the_next_of_several_outcomes():
    labels = compute_labels(Target(("cpr", "death"), 6), [1, 6, 19, 30], [("cpr", 8), ("death", 20)], died=True)
    assert labels.select("label", "outcome", "lead_hours").rows() == [
        (False, "cpr", 7),
        (True, "cpr", 2),
        (True, "death", 1),
        (None, None, None),
    ]
