"""Stays, outcomes, repeated rows and drug orders."""

import shutil

import pytest

from extracts import Ingested


def test_stay_ids_are_strings_scoped_by_hospital(extract):
    extract.add_stay("007").add_stay("7").add_stay(1001).add_stay(1001, hospital=2)
    extract.add_vital("Heart Rate", 70, "bpm", 1, stay="007").add_vital(
        "Heart Rate", 80, "bpm", 1, stay=1001, hospital=2
    )
    ingested = extract.add_vital("Heart Rate", 90, "bpm", 1, stay=1001).ingest()
    first_period = ingested.featurize_periods().filter(period=1).select("hospital_id", "stay_id", "heart_rate_mean")
    assert first_period.rows() == [("1", "007", 70), ("1", "1001", None), ("1", "7", None), ("2", "1001", 80)]
    assert ingested.list_reject_reasons() == ["stay_id_in_two_hospitals"]


def test_a_readmission_restarts_time_and_carries_no_values_forward(extract):
    extract.add_stay(1, end=6, person="x").add_stay(2, start=100, end=112, person="x")
    features = (
        extract.add_vital("Heart Rate", 70, "bpm", 1)
        .add_vital("Heart Rate", 80, "bpm", 107, stay=2)
        .ingest()
        .featurize_periods()
    )
    assert features.select("patient_id", "hours", "heart_rate_mean").rows() == [
        ("x", 6, 70),
        ("x", 6, None),
        ("x", 12, 80),
    ]


@pytest.mark.parametrize(
    ("age", "years"),
    [((0, 7, 0, 0, 0), 7 / 12), ((None, None, 3, None, None), 21 / 365.25), ((0, None, None, None, 12), 0.5 / 365.25)],
)
def test_infant_age_is_read_from_the_column_of_its_unit(extract, age, years):
    assert extract.add_stay(age=age).ingest()["stays"]["age_years"][0] == pytest.approx(years)


def test_an_unknown_outcome_is_not_survival(extract):
    for stay, outcome in enumerate(["Expired in a medical facility", "Home", None, "Not Mapped"]):
        extract.add_stay(stay, outcome=outcome)
    ingested = extract.ingest()
    assert ingested["stays"]["died"].to_list() == [True, False, None, None]
    assert ingested["outcomes"].select("stay_id", "outcome", "hours").rows() == [("0", "death", 24)]


def test_death_takes_precedence_among_rows_of_one_stay(extract):
    ingested = (
        extract.add_stay(end=None, outcome=None)
        .add_stay(outcome="Expired")
        .add_stay(end=30)
        .add_stay(outcome="Expired")
        .ingest()
    )
    assert ingested["stays"].select("length_hours", "died").rows() == [(24, True)]
    assert ingested.list_reject_reasons() == ["superseded", "superseded", "duplicate"]


def test_invalid_stays_are_rejected(extract):
    ingested = (
        extract.add_stay(1, end=-1)
        .add_stay(2, start=None)
        .add_stay(3, end=24 * 5000)
        .add_stay(None)
        .add_stay(5)
        .ingest()
    )
    assert ingested.list_reject_reasons() == ["ends_before_start", "no_start_time", "too_long", "no_stay_id"]


def test_a_duplicated_file_is_deduplicated(extract):
    once = extract.add_stay().add_lab("Sodium", 140, "mEq/L", 1, 2).add_order("Morphine", 1).ingest()
    shutil.copytree(extract.directory, extract.directory / "again")
    shutil.copy(extract.directory / "hf_f_lab_procedure.csv", extract.directory / "HF_F_Lab_Procedure (1).csv")
    twice = Ingested(extract.directory)
    assert twice.get_canonical_rows() == once.get_canonical_rows()
    assert twice.counts["reasons"] == {"duplicate": 4}


@pytest.mark.parametrize("values", [(4, 6), (6, 4)])
def test_simultaneous_values_are_all_aggregated_and_the_maximum_carries_forward(extract, values):
    extract.add_stay(end=12)
    for value in values:
        extract.add_lab("Potassium", value, "mEq/L", 1, 2)
    assert extract.ingest().featurize_periods().select("potassium_count", "potassium_mean").rows() == [(2, 5), (0, 6)]


def test_orders_that_stop_before_their_start_are_rejected(extract):
    extract.add_stay().add_order("Morphine", 5, stop=4).add_order("Morphine", 6, stop=9, discontinued=5).add_order(
        "Eye of newt", 1
    )
    ingested = extract.add_order("FENTANYL citrate in sodium chloride", 1).ingest()
    assert ingested.list_reject_reasons() == ["stops_before_start", "stops_before_start", "unmapped"]
    assert ingested.featurize_periods()["drug_classes"][0].to_list() == ["strong_opioids"]


def test_an_order_exported_with_and_without_its_stop_is_merged(extract):
    ingested = (
        extract.add_stay(end=12).add_order("Dopamine", 1, rate=2).add_order("Dopamine", 1, stop=4, rate=2).ingest()
    )
    assert ingested.featurize_periods()["drug_hours"].to_list() == [[3], [0]]


def test_the_care_setting_follows_the_newest_order(extract):
    extract.add_stay().add_lab("Sodium", 140, "mEq/L", 1, 2, setting="Pediatrics")
    extract.add_lab("Unheard-of test", 1, None, 7, 8, setting="Intensive Care Unit - Pediatric")
    extract.add_lab("Sodium", 141, "mEq/L", 5, 9, setting="Pediatrics")  # a late result of an older order
    extract.add_lab("Sodium", 142, "mEq/L", 14, 15, setting="Medical/Surgical")
    extract.add_lab("Sodium", 143, "mEq/L", 20, 21, setting="Intensive Care Unit - Neonatal")
    features = extract.ingest().featurize_periods().select("icu_hours", "had_icu", "had_nicu")
    assert features.rows() == [(0, False, False), (4, True, False), (3, True, False), (0, True, True)]
