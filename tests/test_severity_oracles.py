"""The severity scores against independent implementations, at and beside every threshold."""

import random

import clincalc
import numpy as np
import phoenix
import polars as pl
import pytest

from extracts import Ingested
from timelines import Stay, compute_scores

CASE_COUNT = 3000
VASOACTIVES = ["dobutamine", "dopamine", "epinephrine", "milrinone", "norepinephrine", "vasopressin"]


def list_neighbours(step, *thresholds):
    return [round(threshold + offset, 6) for threshold in thresholds for offset in (-step, 0, step)]


def draw_cases(**choices):
    rng = random.Random(0)
    return [{name: rng.choice(values) for name, values in choices.items()} for _ in range(CASE_COUNT)]


def test_phoenix_equals_the_package_of_its_authors():
    cases = draw_cases(
        age=[0, 0.5, 1, 11.9, 12, 23.9, 24, 59.9, 60, 143.9, 144, 215],
        pf_ratio=[None] * 5 + list_neighbours(1, 100, 200, 400),
        sf_ratio=[None, *list_neighbours(1, 148, 220, 292)],
        support=[0, 1, 3],
        vasoactives=[0, 1, 2, 3],
        lactate=[None, *list_neighbours(0.1, 5, 11)],
        map=[None, *list_neighbours(0.5, 17, 25, 31, 32, 36, 38, 39, 44, 45, 49, 52)],
        platelets=[None, 99, 100],
        inr=[None, 1.3, 1.31],
        d_dimer=[None, 2, 2.01],
        fibrinogen=[None, 99, 100],
        gcs=[None, 3, 10, 11, 15],
        pupils=[None, 0, 1, 2],
    )
    stays = []
    for index, case in enumerate(cases):
        fio2 = 0.25 if case["support"] else 0.21
        stay = Stay(case["age"] / 12, 0).add_order("paracetamol", 0)
        stay.add_results(
            0,
            fio2=fio2,
            po2=case["pf_ratio"] and case["pf_ratio"] * fio2,
            spo2=case["sf_ratio"] and case["sf_ratio"] * fio2,
            respiratory_support=case["support"],
            mean_pressure=case["map"],
            coma_score=case["gcs"],
            fixed_pupils=case["pupils"],
            **{name: case[name] for name in ("lactate", "platelets", "inr", "d_dimer", "fibrinogen")},
        )
        for drug in np.roll(VASOACTIVES, index)[: case["vasoactives"]]:
            stay.add_order(drug, 0)
        stays.append(stay)
    columns = {name: np.array([case[name] for case in cases], float) for name in cases[0]}
    support, pupils = columns.pop("support"), columns.pop("pupils")
    expected = phoenix.phoenix(
        imv=1 * (support == 3), other_respiratory_support=1 * (support > 0), fixed_pupils=1 * (pupils == 2), **columns
    )
    actual = compute_scores("phoenix", stays)
    for column, name in {
        "respiratory_points": "respiratory",
        "cardiovascular_points": "cardiovascular",
        "haematological_points": "coagulation",
        "neurological_points": "neurologic",
        "points": "sepsis",
    }.items():
        assert actual[column].to_list() == expected[f"phoenix_{name}_score"].tolist()
    assert set(actual["points"]) >= set(range(12))


def test_sofa_equals_clincalc():
    grades = {
        "map-at-least70": [("paracetamol", None)],
        "map-below70": [("paracetamol", None)],
        "dopamine-low": [("dopamine", 5), ("dopamine", None), ("dobutamine", None)],
        "moderate-vasopressors": [("dopamine", 5.1), ("dopamine", 15), ("epinephrine", 0.1), ("norepinephrine", None)],
        "high-vasopressors": [("dopamine", 15.1), ("epinephrine", 0.11), ("norepinephrine", 0.11)],
    }
    cases = draw_cases(
        pao2_fio2=list_neighbours(1, 100, 200, 300, 400),
        respiratory_support=[False, True],
        platelets=list_neighbours(1, 20, 50, 100, 150),
        bilirubin=list_neighbours(0.1, 1.2, 2, 6, 12),
        creatinine=list_neighbours(0.1, 1.2, 2, 3.5, 5),
        gcs=range(3, 16),
        cardiovascular=list(grades),
    )
    stays = []
    for index, case in enumerate(cases):
        drug, rate = (options := grades[case["cardiovascular"]])[index % len(options)]
        stay = Stay(length_hours=6).add_order(drug, 1).add_results(1, **{f"{drug}_rate": rate})
        stays.append(
            stay.add_results(
                1,
                fio2=0.3,
                po2=round(case["pao2_fio2"] * 0.3, 6),
                respiratory_support=1 + case["respiratory_support"],
                coma_score=case["gcs"],
                mean_pressure=69.9 if case["cardiovascular"] == "map-below70" else 70,
                **{name: case[name] for name in ("platelets", "bilirubin", "creatinine")},
            )
        )
    units = {"bilirubin_unit": "mg/dL", "creatinine_unit": "mg/dL"}
    expected = [clincalc.calculate("sofa", case | units)["result"] for case in cases]
    assert compute_scores("sofa", stays)["points"].to_list() == expected


def test_news2_and_qsofa_equal_clincalc():
    cases = draw_cases(
        respiratory_rate=range(7, 27),
        pulse=list_neighbours(1, 40, 50, 90, 110, 130),
        systolic_bp=list_neighbours(1, 90, 100, 110, 219),
        temperature=list_neighbours(0.1, 35.0, 36.0, 38.0, 39.0),
        spo2=range(82, 100),
        spo2_scale=["1", "2"],
        on_oxygen=[False, True],
        consciousness=["alert", "confusion-or-vpu"],
    )
    stays = [
        Stay(length_hours=6).add_results(
            1,
            heart_rate=case["pulse"],
            systolic_pressure=case["systolic_bp"],
            hypercapnic_failure=1 if case["spo2_scale"] == "2" else None,
            oxygen_flow=2 * case["on_oxygen"],
            coma_score=15 if case["consciousness"] == "alert" else 14,
            **{name: case[name] for name in ("respiratory_rate", "temperature", "spo2")},
        )
        for case in cases
    ]
    expected = [clincalc.calculate("news2", case)["result"] for case in cases]
    assert compute_scores("news2", stays)["points"].to_list() == expected
    inputs = [
        {name: case[name] for name in ("respiratory_rate", "systolic_bp")}
        | {"altered_mentation": case["consciousness"] != "alert"}
        for case in cases
    ]
    expected = [clincalc.calculate("qsofa", case)["result"] for case in inputs]
    assert compute_scores("qsofa", stays)["points"].to_list() == expected


@pytest.mark.slow
def test_sofa_of_the_mimic_demo_is_the_same_from_clif_and_from_meds(real_data):
    """The two conversions are independent, so each validates the other's mapping of devices and infusion rates."""
    clif, meds = (
        pl.DataFrame(Ingested(real_data(f"mimic-demo-{name}"), name).compute_features("severity_scores"))
        for name in ("clif", "meds")
    )
    joined = clif.join(meds, on=["score", "stay_id", "hours"]).filter("had_icu", score="sofa")
    assert len(joined) > 3000
    assert (joined["cardiovascular_points"] == 4).sum() > 100
    for organ in ("respiratory", "cardiovascular", "haematological", "hepatic"):
        assert (joined[f"{organ}_points"] == joined[f"{organ}_points_right"]).mean() == pytest.approx(1, abs=0.05)
