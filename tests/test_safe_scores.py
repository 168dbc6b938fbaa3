"""By default, no score is for the future, outside the model's population or without data. Evaluation is unbiased."""

import shutil
from datetime import UTC, timedelta

import numpy as np
import polars as pl
import pytest

from bedwatch.errors import BedwatchError
from bedwatch.models.interface import Population, get_model_class
from bedwatch.notebook import Output
from bedwatch.registry.model_files import load_model
from bedwatch.registry.population import hash_training_stays, match_training_patients
from bedwatch.report.files import write_report
from bedwatch.schemas import STAYS
from bedwatch.scoring.eligibility import get_population_limits
from bedwatch.simulation.picu import simulate_picu
from bedwatch.simulation.ward import simulate_ward
from bedwatch.stages import Pipeline
from bedwatch.stages.summary import describe_runs
from bedwatch.storage.runs import Run
from bedwatch.storage.tables import TableStore
from bedwatch.storage.transactions import Transaction
from bedwatch.study.loading import load_study
from bedwatch.study.settings import Alerts, Split
from extracts import START


def run_with_models(trained, data, out, *overrides, model="cim"):
    pipeline = Pipeline(
        load_study(trained.study.name, overrides), out, data, [model], models_from=trained.store.output_directory
    )
    pipeline.run()
    return pipeline


def read_table(pipeline, name="scores"):
    return pl.DataFrame(pipeline.store.read_table(name))


def get_summary(pipeline):
    return "\n".join(describe_runs(pipeline.runs, pipeline.store))


def read_report(pipeline):
    return " ".join((pipeline.store.output_directory / "report.html").read_text().split())


def transform_files(source, target, transform):
    target.mkdir(exist_ok=True)
    for file in source.glob("*.parquet"):
        transform(file.stem, pl.read_parquet(file)).write_parquet(target / file.name)
    return target


@pytest.mark.parametrize(("as_of_hours", "expected_hours"), [(None, 8), (9.5, 9.5)])
def test_an_open_stay_is_scored_as_of_its_reference_time(picu, extract, tmp_path, as_of_hours, expected_hours):
    extract.add_stay(end=None).add_order("Dopamine", 7, rate=5).add_vital("Heart Rate", 120, "bpm", 5)
    extract.add_vital("Heart Rate", 130, "bpm", 7.5, verified=8).add_stay(2, end=3).add_vital(
        "Heart Rate", 99, "bpm", 1, stay=2
    )
    clock = [f"as_of={START + timedelta(hours=as_of_hours)}"] if as_of_hours else []
    pipeline = run_with_models(picu, extract.write(), tmp_path / "out", *clock)

    scores = read_table(pipeline).sort("stay_id", "hours")
    assert scores.select("hours", "is_provisional", "hours_since_last_measurement").rows() == [
        (6, False, 1),
        (expected_hours, True, expected_hours - 7.5),
        (3, False, 2),
    ]
    features = read_table(pipeline, "period_features").filter("is_provisional")
    assert features["drug_hours"].to_list() == [[expected_hours - 7]]
    latest = Output(pipeline.store.output_directory).sql("SELECT scored_for, is_provisional FROM latest_risk")
    assert latest.to_numpy().tolist() == [[START.replace(tzinfo=UTC) + timedelta(hours=expected_hours), True]]

    reference = load_model(picu.store.output_directory, "cim").fit.population.reference
    frequencies = {
        name: 1 - reference[name]["shares"][-1] for name in picu.study.periods.variables if name in reference
    }
    assert scores["input_coverage"].to_list() == pytest.approx(
        [frequencies["heart_rate"] / sum(frequencies.values())] * 3
    )


def test_provisional_periods_are_evaluated_beside_complete_ones(picu):
    metrics = read_table(picu, "metrics").filter(protocol="provisional", metric="auroc")
    for model in ("cim", "ensemble"):
        complete, cut = metrics.filter(model=model).sort("stratum").to_dicts()
        assert cut["n"] == complete["n"] > 1000
        assert cut["value"] != complete["value"]
        assert cut["value"] == pytest.approx(complete["value"], abs=0.05)
    ratios = read_table(picu, "metrics").filter(
        pl.col("stratum").ne_missing("cut at random"), metric="observed_over_expected", model="cim"
    )
    overall_ratio, sample_ratio = (
        ratios.filter(protocol=name)["value"].item() for name in ("prospective", "provisional")
    )
    assert sample_ratio == pytest.approx(overall_ratio, rel=0.15)
    assert "Provisional scores" in read_report(picu)


def test_a_hospital_without_measurements_is_not_scored_until_it_delivers_them(picu, tmp_path):
    simulate_picu(complete := tmp_path / "complete", 200, seed=7, hospital_count=3)
    encounters = pl.read_parquet(complete / "hf_f_encounter.parquet")
    hospital = encounters["hospital_id"].min()
    stay_ids = encounters.filter(hospital_id=hospital)["encounter_id"]

    def drop_results(name, rows):
        has_results = name in ("hf_f_clinical_event", "hf_f_lab_procedure")
        return rows.filter(~pl.col("encounter_id").is_in(stay_ids.implode())) if has_results else rows

    pipeline = run_with_models(
        picu, data := transform_files(complete, tmp_path / "data", drop_results), tmp_path / "out"
    )
    assert set(read_table(pipeline)["hospital_id"]) == set(encounters["hospital_id"].cast(str)) - {str(hospital)}
    assert f"stays at hospital {hospital} are not scored: it lacks most of the model's inputs (" in get_summary(
        pipeline
    )
    assert "heart_rate" in get_summary(pipeline)
    assert "are not scored" in read_report(pipeline)
    assert "Missing values by predictor" in read_report(pipeline)

    is_first_code = pl.col("event_code_id") == pl.col("event_code_id").min()
    vitals = pl.read_parquet(complete / "hf_f_clinical_event.parquet")
    vitals.filter(is_first_code | ~pl.col("encounter_id").is_in(stay_ids.implode())).write_parquet(
        data / "hf_f_clinical_event.parquet"
    )
    assert str(hospital) not in read_table(run_with_models(picu, data, tmp_path / "out"))["hospital_id"]

    # One stay is left without results. Its rows have not changed, and it is scored now.
    stay_ids = stay_ids.head(1)
    pipeline = run_with_models(picu, transform_files(complete, data, drop_results), tmp_path / "out")
    scores = read_table(pipeline).filter(stay_id=str(stay_ids[0]))
    assert scores.select("input_coverage", "hours_since_last_measurement").unique().rows() == [(0, None)]


def test_stays_outside_the_population_are_counted_and_not_scored_unless_allowed(picu, extract, tmp_path):
    for stay, years in enumerate((5, 70, 80)):
        extract.add_stay(stay, end=6, age=(years, None, None, None, None)).add_vital(
            "Heart Rate", 80, "bpm", 1, stay=stay
        )
    settings = ["cohort.under_years=120"]
    pipeline = run_with_models(picu, extract.write(), tmp_path / "out", *settings)
    assert read_table(pipeline)["stay_id"].to_list() == ["0"]
    assert "2 stays are not scored: they are outside the model's population, which has age under 2" in get_summary(
        pipeline
    )
    assert "The model scores patients with age under 2" in read_report(pipeline)

    pipeline = run_with_models(
        picu, extract.directory, tmp_path / "out", *settings, "scoring.allow_other_populations=true"
    )
    assert sorted(read_table(pipeline)["stay_id"]) == ["0", "1", "2"]


def test_population_limits_match_worked_examples():
    def get_limits(name, population):
        return get_population_limits(name, get_model_class(name).Settings(), population)

    assert get_limits("cim", Population({"age_years": [20, 90]})) == {"age_years": (14.5, 113)}
    assert get_limits("crib2", Population()) == {"gestation_weeks": (0, 32), "age_years": (0, 1)}
    infants = Population({"age_years": [0, 0], "gestation_weeks": [23, 31]})
    assert get_limits("deeppbs", infants) == {"gestation_weeks": (21, 32), "age_years": (0, 0.5)}


def test_a_model_with_no_eligible_stay_still_gives_a_report(nicu, nicu_data, tmp_path):
    data = shutil.copytree(nicu_data, tmp_path / "data", ignore=lambda _, names: [n for n in names if n[0] in "123"])
    pl.read_parquet(data / "infants.parquet").with_columns(gestation_weeks=32).write_parquet(data / "infants.parquet")
    pipeline = run_with_models(nicu, data, tmp_path / "out", model="crib2")
    assert read_table(pipeline).is_empty()
    assert "48 stays are not scored" in get_summary(pipeline)
    assert "under 32 weeks" in read_report(pipeline)


@pytest.mark.parametrize("change", ["hospitals", "ids", "dates"])
def test_training_patients_are_recognised_from_the_model_alone(ward, ward_data, tmp_path, change):
    def replace_keys(name, rows):
        if change == "ids":
            return rows.with_columns(pl.col("^(stay|patient)_id$").cast(str) + "x")
        rows = rows.with_columns(hospital_id=pl.format("Hospital {}", "hospital_id"))
        return rows.with_columns(pl.col(pl.Datetime, pl.Date) + timedelta(days=70)) if change == "dates" else rows

    shutil.copytree(ward.store.output_directory / "models", tmp_path / "trained/models")
    data = transform_files(ward_data, tmp_path / "data", replace_keys)
    pipeline = Pipeline(ward.study, tmp_path / "out", data, ["pews"], models_from=tmp_path / "trained")
    pipeline.run()
    splits = (
        read_table(run).select(pl.col("stay_id").str.strip_suffix("x"), "split").unique() for run in (ward, pipeline)
    )
    pairs = next(splits).join(next(splits), on="stay_id")
    assert pairs.filter(split="test", split_right="train").is_empty()
    # Without ids, a stay that starts on the hour or is still open cannot be told from others.
    assert len(pairs.filter(split="train", split_right="test")) <= (0.03 if change == "ids" else 0) * len(pairs)
    with pytest.raises(BedwatchError, match="may have learnt from"):
        pipeline.recalibrate()


def test_ids_that_collide_without_dates_are_not_training_patients(tmp_path):
    def write_stays(seed):
        rng, ids = np.random.default_rng(seed), pl.int_range(2000, eager=True).cast(str)
        stays = pl.DataFrame({"patient_id": ids, "stay_id": ids, "age_years": rng.integers(20, 90, 2000)})
        stays = pl.concat(
            [pl.DataFrame(STAYS.empty_table()), stays.with_columns(length_hours=48)], how="diagonal_relaxed"
        )
        transaction = Transaction(TableStore(tmp_path / str(seed)).load_snapshot(), Run("ingest"))
        transaction.write_rows("stays", stays.to_arrow().cast(STAYS))
        return transaction.store

    training, other = write_stays(0), write_stays(1)
    population = Population(fingerprints=hash_training_stays(training, Split(test_share=0), "salt"))
    assert [len(match_training_patients(store, population, "salt")) for store in (training, other)] == [2000, 0]


def test_score_periods_use_the_period_length_of_the_study(ward, tmp_path):
    study = load_study("ward", ["periods={hours: 4, variables: [heart_rate]}"])
    pipeline = Pipeline(study, shutil.copytree(ward.store.output_directory, tmp_path / "out"), models=["pews"])
    pipeline.run()
    scores = read_table(pipeline).filter(model="pews")
    assert scores["period"].to_list() == (scores["hours"] / 4).ceil().clip(1).to_list()


def test_the_default_threshold_is_an_alarm_budget_and_a_stored_sensitivity_is_preserved(picu):
    assert (Alerts().per_100_patient_days, load_study("nicu").alerts.per_100_patient_days) == (20, 20)
    assert Alerts.model_validate(Alerts(sensitivity=0.85).model_dump()).per_100_patient_days is None
    assert load_study("physionet2019").alerts.per_100_patient_days is None
    rates = read_table(picu, "metrics").filter(metric="alarms_per_100_days", stratum="in use")
    assert rates["value"].to_list() == pytest.approx([20, 20], rel=0.4)


def test_drift_is_relative_to_the_training_patients_after_recalibration(ward, tmp_path):
    simulate_ward(tmp_path / "simulated", 500, seed=5, hospital_count=1, event_factor=75)

    def adjust_ages(name, rows):
        return rows.with_columns(pl.col("age_days") // 2 + 2500) if name == "admissions" else rows

    data = transform_files(tmp_path / "simulated", tmp_path / "data", adjust_ages)
    pipeline = run_with_models(ward, data, tmp_path / "out", model="ward_ann")

    def read_drift():
        rows = read_table(pipeline, "metrics").filter(pl.col("metric").str.starts_with("drift_"), stratum="hospital 1")
        return dict(rows.select("metric", "value").rows())

    initial_drift = read_drift()
    assert initial_drift["drift_age_years"] > 0.25
    assert initial_drift["drift_risk"] > 0.05
    pipeline.recalibrate()
    assert read_drift() == pytest.approx(initial_drift, abs=1e-3)


def test_the_report_states_counts_threshold_and_care_setting_per_model(picu, nicu):
    evaluated = read_table(picu).filter("in_cohort", model="cim", split="test")
    features = read_table(picu, "period_features").join(evaluated, on=["stay_id", "hours"], how="semi")
    icu_fraction = read_table(picu, "metrics").filter(model="cim", metric="share_in_intensive_care")["value"].item()
    assert icu_fraction == pytest.approx((features["icu_hours"] > 0).mean(), abs=0.005)
    report = read_report(picu)
    assert f"{icu_fraction:.0%} are in intensive care" in report
    assert "for 20 alarms per 100 patient-days" in report
    assert report.index("<svg") < report.index("Data quality by hospital")
    assert read_report(nicu).partition("<nav>")[0].count("with the outcome</span>") == len(nicu.study.models)
    assert read_report(nicu).count("That is the published cut-off") == 1


def test_real_patients_are_plotted_only_on_request(ward, ward_data, tmp_path):
    assert "Single stays" in read_report(ward)
    data = transform_files(ward_data, tmp_path / "data", lambda _, rows: rows)
    pipeline = run_with_models(ward, data, tmp_path / "out", model="pews")
    assert "Single stays" not in read_report(pipeline)
    write_report(pipeline.store, load_study("ward", ["report.single_stays=true"]))
    assert "Single stays" in read_report(pipeline)
