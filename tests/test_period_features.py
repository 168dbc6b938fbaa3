import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from extracts import Extract
from period_reference import compute_reference_features

VITALS = {"heart_rate": ("Heart Rate", "bpm"), "respiratory_rate": ("Respirations", "bpm"), "peep": ("PEEP", "cmH2O")}
CLASSES = {"morphine": "strong_opioids", "fentanyl": "strong_opioids", "dopamine": "catecholamine_vasopressors"}


def test_six_results_aggregate_into_three_periods(extract):
    extract.add_stay(end=16)
    for hour, value in [(-1, 100), (3, 110), (6, 120), (12.5, 90), (15, 96)]:
        extract.add_vital("Heart Rate", value, "bpm", hour)
    features = extract.add_vital("Heart Rate", 200, "bpm", 15.5, verified=17).ingest().featurize_periods()
    assert features.select("hours", "complete", r"^heart_rate_.*$").rows() == [
        (6, True, 3, 110, 10, 100, 120, 120),
        (12, True, 0, 120, 0, 120, 120, 120),
        (16, False, 2, 93, pytest.approx(18**0.5), 90, 96, 96),
    ]
    assert features["first_variables"].to_list() == [["heart_rate"], [], []]
    assert features["first_values"].to_list() == [[100], [], []]


def test_drug_hours_merge_within_a_drug_and_add_within_a_class(extract):
    extract.add_stay().add_order("Morphine", 1, 4, rate=1).add_order("Morphine", 3, 8, rate=1).add_order(
        "Fentanyl", 5.5
    )
    features = extract.add_order("Morphine", 20).ingest().featurize_periods()
    assert features.explode(r"^drug_.*$").select(r"^drug_.*$").rows() == [
        ("strong_opioids", 5.5, 1, 1),
        ("strong_opioids", 2.5, 2, 1),
        ("strong_opioids", 0, 2, pytest.approx(2 / 3)),
        ("strong_opioids", 1, 3, 0.75),
    ]


# Multiples of 30 minutes make ties and times on period boundaries frequent.
minutes = st.integers(-2, 80).map(lambda steps: steps * 30) | st.integers(-60, 2400)
delays = st.sampled_from([0, 0, 1, 30, 120, 700])
results = st.lists(
    st.tuples(st.sampled_from(list(VITALS)), minutes, delays, st.integers(20, 90).map(lambda half: half / 2)),
    max_size=40,
    unique_by=lambda result: (result[0], result[1], result[3]),
)
orders = st.lists(
    st.tuples(
        st.sampled_from(list(CLASSES)),
        minutes,
        delays,
        st.none() | st.sampled_from([0, 20, 90, 360, 1000]),
        st.booleans(),
    ),
    max_size=8,
    unique_by=lambda order: order[:3],
)
stays = st.lists(st.tuples(st.none() | minutes.filter(lambda m: m >= 0), results, orders), min_size=1, max_size=3)


def featurize_stays(stays, hours, cutoff=None):
    """Featurize `stays` in periods of `hours`, omitting data that is unavailable at minute `cutoff`."""
    with tempfile.TemporaryDirectory() as directory:
        extract = Extract(Path(directory))

        def to_hours_before_cutoff(minute):
            return None if minute is None or (cutoff is not None and minute > cutoff) else minute / 60

        for stay, (length, stay_results, stay_orders) in enumerate(stays):
            extract.add_stay(stay, end=to_hours_before_cutoff(length))
            for variable, observed, delay, value in stay_results:
                if to_hours_before_cutoff(observed + delay) is not None:
                    name, unit = VITALS[variable]
                    extract.add_vital(name, value, unit, observed / 60, (observed + delay) / 60, stay)
            for drug, start, delay, duration, ongoing in stay_orders:
                if to_hours_before_cutoff(start + delay) is not None:
                    stop = to_hours_before_cutoff(None if duration is None else start + duration)
                    extract.add_order(drug, start / 60, stop, 5 if ongoing else None, (start + delay) / 60, stay=stay)
        return extract.ingest(f"periods.hours={hours}", f"periods.variables={list(VITALS)}").featurize_periods()


@settings(max_examples=80)
@given(stays, st.sampled_from([6, 6, 4, 12]))
def test_features_equal_a_plain_pandas_reference(stays, hours):
    features = featurize_stays(stays, hours)
    for stay, (length, stay_results, stay_orders) in enumerate(stays):
        expected = compute_reference_features(
            pd.DataFrame(
                [(variable, observed, observed + delay, value) for variable, observed, delay, value in stay_results],
                columns=["variable", "observed", "available", "value"],
            ),
            pd.DataFrame(
                [
                    (drug, CLASSES[drug], start, start + delay, None if duration is None else start + duration, ongoing)
                    for drug, start, delay, duration, ongoing in stay_orders
                ],
                columns=["drug", "drug_class", "start", "available", "stop", "ongoing"],
            ),
            *(length, hours, list(VITALS)),
        )
        for row, expected_row in zip(features.filter(stay_id=str(stay)).to_dicts(), expected, strict=True):
            drugs = expected_row.pop("drugs")
            actual_values, expected_values = (
                [float("nan" if record[name] is None else record[name]) for name in expected_row]
                for record in (row, expected_row)
            )
            assert actual_values == pytest.approx(expected_values, rel=1e-6, nan_ok=True)
            assert sorted(row["drug_classes"]) == sorted(drugs)
            for name, *values in zip(
                *(row[f"drug_{key}"] for key in ("classes", "hours", "periods", "share")), strict=True
            ):
                assert values == pytest.approx(drugs[name], rel=1e-6)


@settings(max_examples=50)
@given(stays, minutes.filter(lambda minute: minute >= 360))
def test_features_up_to_a_cutoff_are_independent_of_later_data(stays, cutoff):
    full_features, truncated_features = featurize_stays(stays, 6), featurize_stays(stays, 6, cutoff)
    key = ["stay_id", "period"]
    earlier = truncated_features.filter(truncated_features["hours"] <= cutoff / 60, is_provisional=False)
    assert earlier.rows() == full_features.join(earlier, on=key, how="semi", maintain_order="left").rows()


def test_a_stay_of_387_days_is_featurized(extract):
    extract.add_stay(end=387 * 24).add_order("Heparin", 0, rate=1)
    for day in range(387):
        extract.add_vital("Heart Rate", 60 + day % 100, "bpm", day * 24 + 1)
    last = extract.ingest().featurize_periods().row(-1, named=True)
    assert (last["period"], last["heart_rate_mean"], last["drug_periods"]) == (387 * 4, 146, [387 * 4])
