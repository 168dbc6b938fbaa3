import polars as pl
import pytest

from bedwatch.errors import BedwatchError
from bedwatch.simulation.picu import simulate_picu
from extracts import Ingested


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    simulate_picu(directory, 6000, seed=4)
    ingested = Ingested(directory)
    return directory, ingested, ingested.featurize_periods()


def test_the_cohort_matches_the_published_statistics(cohort):
    _, ingested, features = cohort
    stays = ingested["stays"]
    by_stay = features.group_by("stay_id").agg(pl.col("icu_hours").sum(), pl.col("ventilated").any())

    def compute_quartiles(values):
        return [values.quantile(fraction) for fraction in (0.25, 0.5, 0.75)]

    assert (len(stays), stays["hospital_id"].n_unique()) == (6000, 88)
    assert stays["patient_id"].n_unique() < 6000
    assert stays["died"].mean() == pytest.approx(0.018, abs=0.005)
    assert (stays["sex"] == "female").mean() == pytest.approx(0.456, abs=0.02)
    assert by_stay["ventilated"].mean() == pytest.approx(0.142, abs=0.015)
    assert compute_quartiles(stays["age_years"] * 12) == pytest.approx([26.6, 155.5, 224.8], rel=0.11)
    assert compute_quartiles(by_stay["icu_hours"]) == pytest.approx([24, 53, 117], rel=0.1)
    assert compute_quartiles(stays["length_hours"]) == pytest.approx([45, 86, 171], rel=0.1)


def test_all_variables_and_drug_classes_are_present_and_consistent_across_hospitals(cohort):
    _, ingested, features = cohort
    assert all(features[f"{name}_count"].sum() > 500 for name in ingested.study.periods.variables)
    assert features["drug_classes"].explode().drop_nulls().n_unique() == 143
    assert ingested.counts["rejected"] < 0.001 * ingested.counts["read"]
    medians = (
        features.filter(period=2)
        .group_by(pl.col("hospital_id").cast(int) % 15)
        .agg(pl.col("glucose_mean", "temperature_mean").median())
    )
    assert medians["glucose_mean"].is_between(95, 120).all()
    assert medians["temperature_mean"].is_between(36.8, 37.2).all()


def test_vitals_depend_on_age_and_lab_results_are_delayed(cohort):
    directory, _, features = cohort
    assert features.filter(pl.col("age_years") < 1)["heart_rate_mean"].median() == pytest.approx(135, abs=10)
    assert features.filter(pl.col("age_years") > 15)["heart_rate_mean"].median() == pytest.approx(73, abs=6)
    labs = pl.read_parquet(directory / "hf_f_lab_procedure.parquet")
    assert (labs["lab_verified_dt_tm"] > labs["lab_drawn_dt_tm"]).all()


def test_simulation_is_deterministic_and_never_overwrites_other_files(tmp_path):
    def simulate_files(seed):
        simulate_picu(tmp_path / "out", 30, seed)
        return {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}

    assert simulate_files(1) == simulate_files(1) != simulate_files(2)
    with pytest.raises(BedwatchError, match="already holds other files"):
        simulate_picu(tmp_path, 1)
