"""The ward models' parts, and their simulated cohort, without Spark or Ray."""

import itertools
import math

import numpy as np
import polars as pl
import pytest

from bedwatch.features.vital_set_table import VITALS
from bedwatch.labels import Labels
from bedwatch.models.common.shapley import compute_shap_values
from bedwatch.models.interface import Target
from bedwatch.models.ward.age_curves import AgeCurves
from bedwatch.models.ward.inputs import Inputs
from bedwatch.models.ward.pews import compute_pews_points
from bedwatch.models.ward.sets import select_published_sets
from bedwatch.simulation.ward import simulate_ward
from bedwatch.simulation.ward_cohort import PAPER_STAY_COUNT
from extracts import Ingested
from wards import Ward

CRITICAL = Target(("cpr", "icu_transfer", "death"), 6)


def test_a_set_counts_from_its_charting_and_its_gaps_take_the_previous_set(tmp_path):
    ward = Ward(tmp_path, end=10).add_vitals(1, HR=100, BP="95/60").add_vitals(4, 5.5, RR=30).add_vitals(9, 11, HR=150)
    assert ward.list_vital_sets(*VITALS[:4], "minutes_since_previous") == [
        (1, 95, 60, 100, None, None),
        (5.5, 95, 60, 100, 30, 180),
    ]


def test_results_minutes_apart_are_one_set(tmp_path):
    ward = (
        Ward(tmp_path)
        .add_vitals(1, HR=100)
        .add_vitals(3, 3.25, HR=110)
        .add_vitals(3.05, 3.25, RR=20)
        .add_vitals(3.05, 3.5, SpO2=97)
    )
    assert ward.list_vital_sets("heart_rate", "spo2", "minutes_since_previous") == [
        (1, 100, None, None),
        (3.25, 110, None, 120),
        (3.5, 110, 97, 120),
    ]


def test_a_set_charted_late_changes_no_earlier_score_and_hides_no_newer_value(tmp_path):
    ward = (
        Ward(tmp_path)
        .add_vitals(1, HR=100)
        .add_vitals(2, 4, HR=180, RR=40)
        .add_vitals(3, HR=110)
        .add_vitals(3, HR=120)
        .add_vitals(6, SpO2=95)
    )
    assert ward.list_vital_sets("heart_rate", "respiratory_rate", "minutes_since_previous") == [
        (1, 100, None, None),
        (3, 115, None, 120),
        (6, 115, 40, 180),
    ]


def test_sets_from_the_emergency_department_and_intensive_care_are_left_out(tmp_path):
    ward = Ward(tmp_path).add_moves((0, "Emergency"), (2, "Ward"), (5, "PICU"), (9, "Ward"))
    ward.add_vitals(1, 2.5, RR=50).add_vitals(3, HR=100).add_vitals(4.5, 5.5, HR=190).add_vitals(6, RR=60).add_vitals(
        10, HR=105
    )
    assert ward.list_vital_sets("heart_rate", "respiratory_rate") == [(3, 100, None), (10, 105, None)]


def test_a_stay_without_vitals_has_no_sets(tmp_path):
    assert Ward(tmp_path).list_vital_sets() == []


def test_age_curves_follow_the_training_patients_where_they_are_many_and_else_the_reference():
    rng = np.random.default_rng(0)
    years = rng.uniform(0.5, 6, 20_000)
    vitals = np.column_stack([np.full((20_000, 2), np.nan), rng.normal(160 - 6 * years, 9), np.full(20_000, np.nan)])
    # One child, closely watched, with a very fast heart.
    years, vitals = (
        np.append(years, [3] * 20_000),
        np.vstack([vitals, np.tile([np.nan, np.nan, 200, np.nan], (20_000, 1))]),
    )
    curves = AgeCurves.fit(years, vitals, np.minimum(np.arange(40_000), 20_000))
    z = curves.compute_z_scores(
        np.array([3, 3, 10, 10]), np.array([[0, 0, 142, 0], [0, 0, 160, 0], [102.1, 72.06, 84, 19], [0, 0, 98, 0]])
    )
    assert z[:2, 2] == pytest.approx([0, 2], abs=0.12)
    # At ten years: NHLBI's 102.1 and 60.8 (SD 11.3), and Fleming's 84 (centiles 67 to 103) and 19.
    assert [*z[2], z[3, 2]] == pytest.approx([0, 1, 0, 0, 14 / (36 / 2.563)], abs=0.01)


def make_sets(**columns):
    return pl.DataFrame(columns, strict=False).with_columns(
        pl.lit(None, pl.Float32).alias(name) for name in VITALS if name not in columns
    )


def test_the_nine_inputs_are_scaled_by_the_training_sets():
    training = make_sets(
        stay=[0, 0, 1],
        years=[2, 2, 12],
        sex=["male", "male", "female"],
        spo2=[90, 100, 98],
        minutes_since_previous=[None, 60, 300],
    )
    other = make_sets(years=[4.5], sex=[None], spo2=[70], minutes_since_previous=[None]).cast({"sex": pl.String})
    assert Inputs.fit(training).build_matrix(other)[0] == pytest.approx([0.25, 2 / 3, 0, 0, 0, 0, 0, 0, 0.5])


@pytest.mark.parametrize(
    ("years", "heart_rate", "systolic_pressure", "respiratory_rate", "spo2", "points"),
    [
        (0.1, 111, 79, 60, 95, 0),
        (0.1, 110, 80, 61, 94, 4),
        (0.25, 170, 60, 81, 90, 2 + 4 + 4 + 2),
        (1, 169, 75, 19, 91, 2 + 2 + 1 + 1),
        (4, 150, 100, 25, 99, 2),
        (4, 151, 100, 25, 99, 4),
        (12, 50, 115, 14, 99, 1),
        (12, 49, 115, 30, 99, 2 + 4),
        (15, np.nan, np.nan, 23, np.nan, 2),
    ],
)
def test_pews_matches_manual_calculation(years, heart_rate, systolic_pressure, respiratory_rate, spo2, points):
    sets = make_sets(
        years=years,
        heart_rate=heart_rate,
        systolic_pressure=systolic_pressure,
        respiratory_rate=respiratory_rate,
        spo2=spo2,
    )
    assert compute_pews_points(sets).tolist() == [points]


def test_shap_values_add_up_and_approach_their_definition():
    def compute_output(x):
        return np.maximum(x[:, 0] + x[:, 1] * x[:, 2], 0) + 2 * x[:, 3]

    rng = np.random.default_rng(0)
    rows, background = rng.normal(size=(3, 4)), np.tile(rng.normal(size=(4, 4)), (300, 1))
    exact = np.zeros((3, 4))
    for row, index in itertools.product(range(3), range(4)):
        for is_included in map(np.array, itertools.product([False, True], repeat=4)):
            if not is_included[index]:
                without, with_it = (
                    compute_output(np.where(mask, rows[row], background)).mean()
                    for mask in (is_included, is_included | (np.arange(4) == index))
                )
                exact[row, index] += (with_it - without) / (4 * math.comb(3, is_included.sum()))
    values = compute_shap_values(compute_output, rows, background, rng)
    assert values == pytest.approx(exact, abs=0.02)
    assert values.sum(1) == pytest.approx(compute_output(rows) - compute_output(background).mean())


def get_labelled_sets(ingested):
    labels = Labels.from_frames(CRITICAL, ingested["stays"], ingested["outcomes"], ingested["episodes"])
    return labels.add_labels(labels.join_stays(pl.DataFrame(ingested.compute_features("vital_sets")))), labels


def test_the_paper_takes_the_half_hour_after_cpr_as_cases_and_only_a_quiet_stays_last_set_as_a_control(tmp_path):
    ward = Ward(tmp_path)
    for hour in (1, 4, 10.5, 11, 30):
        ward.add_vitals(hour, HR=100)
    assert select_published_sets(*get_labelled_sets(ward.ingest()))[0].select("hours", "label").rows() == [(30, False)]
    sets, labels = get_labelled_sets(ward.add_event(10).ingest())
    assert select_published_sets(sets, labels)[0].select("hours", "label", "outcome").rows() == [
        (4, True, "cpr"),
        (10.5, True, "cpr"),
    ]
    assert sets["label"].to_list() == [False, True, None, None, False]


def test_the_simulated_ward_has_the_papers_figures(tmp_path):
    simulate_ward(tmp_path, 6000, event_factor=30)
    ingested = Ingested(tmp_path, "ward")
    stays, (sets, labels) = ingested["stays"], get_labelled_sets(ingested)
    assert ingested.counts["kept"] == ingested.counts["read"]
    assert np.quantile(stays["age_years"] * 12, [0.25, 0.5, 0.75]) == pytest.approx([23, 69, 135], abs=6)
    assert (stays["sex"] == "female").mean() == pytest.approx(0.428, abs=0.03)
    assert stays["patient_id"].n_unique() / 6000 == pytest.approx(13_787 / 22_184, abs=0.04)
    critical = select_published_sets(sets, labels)[0].filter("label")["outcome"].value_counts()
    assert {name: count / 30 / 6000 * PAPER_STAY_COUNT for name, count in critical.rows()} == pytest.approx(
        {"cpr": 261, "icu_transfer": 238, "death": 141}, rel=0.2
    )
    quiet, worried = (sets.filter(label=label)["minutes_since_previous"].median() for label in (False, True))
    assert quiet == pytest.approx(161, rel=0.1)
    assert worried < quiet / 2
