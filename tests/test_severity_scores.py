"""The severity scores: worked values, windows, missing inputs, mappings, and their use as models."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.special import expit

import bedwatch
from bedwatch.clinical.rules import load_score_rules
from bedwatch.errors import BedwatchError
from bedwatch.models.interface import get_model_class
from bedwatch.simulation.nicu import simulate_nicu
from bedwatch.simulation.picu import simulate_picu
from bedwatch.stages import Pipeline
from bedwatch.study.loading import load_study
from bedwatch.study.model_plugins import MODELS
from exports import LABS, format_labs, ingest_exports
from extracts import Ingested, format_time
from timelines import ALL_SCORES, SCORE_NAMES, STUDY, Stay, compute_points, compute_scores
from truncation import truncate_picu

BAND_MONTHS = [0, 1, 12, 24, 60, 144]


def score_instants(name, cases):
    """Return the points of each (age in months, results) in `cases`, for a stay that ends as it starts."""
    stays = [Stay(months / 12, 0).add_results(0, **results) for months, results in cases]
    return compute_scores(name, stays)["points"].to_list()


def assert_thresholds(name, variable, step, thresholds_by_age, points):
    """`step` leads from each threshold's first value with `points` to the last value with the points before."""
    cases, expected = [], []
    for months, thresholds in thresholds_by_age:
        for threshold, before, after in zip(thresholds, [0, *points], points, strict=False):
            cases += [(months, {variable: threshold + step}), (months, {variable: threshold})]
            expected += [before, after]
    assert score_instants(name, cases) == expected


def test_the_rules_name_only_shipped_variables_and_drugs():
    rules = load_score_rules()
    assert {name for score in rules.scores for name in rules.list_variables(score)} <= set(STUDY.variables)
    assert {name for names in rules.drugs.values() for name in names} <= {
        name for names in STUDY.drug_classes.values() for name in names
    }
    assert {name for name in MODELS if get_model_class(name).is_comparator} == {
        *SCORE_NAMES,
        "pews",
        "crib2",
        "latest_pressure",
    }


def test_psofa_thresholds():
    creatinine = [
        [0.8, 1.0, 1.2, 1.6],
        [0.3, 0.5, 0.8, 1.2],
        [0.4, 0.6, 1.1, 1.5],
        [0.6, 0.9, 1.6, 2.3],
        [0.7, 1.1, 1.8, 2.6],
        [1.0, 1.7, 2.9, 4.2],
        [1.2, 2.0, 3.5, 5.0],
    ]
    months = [*BAND_MONTHS, 216]
    assert_thresholds("psofa", "creatinine", -0.01, zip(months, creatinine, strict=True), [1, 2, 3, 4])
    assert_thresholds(
        "psofa", "mean_pressure", 1, zip(months, [[45], [54], [59], [61], [64], [66], [69]], strict=True), [1]
    )
    ratios = [292, 291, 264, 263, 221, 220, 148, 147]
    for support, expected in ((3, [0, 1, 1, 2, 2, 3, 3, 4]), (1, [0, 1, 1, 2, 2, 2, 2, 2])):
        cases = [(30, {"spo2": ratio / 4, "fio2": 0.25, "respiratory_support": support}) for ratio in ratios]
        assert score_instants("psofa", cases) == expected
    saturated, with_gas = {"spo2": 98, "fio2": 0.8}, {"spo2": 90, "fio2": 0.5, "po2": 200}
    assert score_instants("psofa", [(30, saturated), (30, with_gas)]) == [0, 0]


def test_pelod2_thresholds():
    pressures = [[45, 30, 16], [54, 38, 24], [59, 43, 30], [61, 45, 31], [64, 48, 35], [66, 51, 37]]
    assert_thresholds("pelod2", "mean_pressure", 1, zip(BAND_MONTHS, pressures, strict=True), [2, 3, 6])
    creatinine = [[round(umol * 0.011312, 6)] for umol in (70, 23, 35, 51, 59, 93)]
    assert_thresholds("pelod2", "creatinine", -0.01, zip(BAND_MONTHS, creatinine, strict=True), [2])
    for variable, step, thresholds, points in [
        ("coma_score", 1, [10, 4], [1, 4]),
        ("fixed_pupils", -1, [2], [5]),
        ("lactate", -0.1, [5, 11], [1, 4]),
        ("pco2", -1, [59, 95], [1, 3]),
        ("respiratory_support", -1, [3], [3]),
        ("white_cells", 0.1, [2], [2]),
        ("platelets", 1, [141, 76], [1, 2]),
    ]:
        assert_thresholds("pelod2", variable, step, [(30, thresholds)], points)
    assert score_instants("pelod2", [(30, {"po2": po2, "fio2": 1}) for po2 in (61, 60)]) == [0, 2]
    worst = {"coma_score": 3, "fixed_pupils": 2, "lactate": 12, "mean_pressure": 20, "creatinine": 2, "po2": 50}
    worst |= {"fio2": 1, "pco2": 99, "invasive_ventilation": 1, "white_cells": 1, "platelets": 10}
    [row] = compute_scores("pelod2", [Stay(3, 6).add_results(1, **worst)]).to_dicts()
    assert (row["points"], row["published_risk"]) == (33, pytest.approx(expit(-6.61 + 0.47 * 33)))


def test_nsofa_thresholds():
    assert_thresholds("nsofa", "platelets", 1, [(0, [149, 99, 49])], [1, 2, 3])
    ratios = [300, 299, 200, 199, 150, 149, 100, 99]
    for support, expected in ((3, [0, 2, 2, 4, 4, 6, 6, 8]), (2, [0] * 8)):
        cases = [(0, {"monitor_spo2": ratio / 4, "fio2": 0.25, "respiratory_support": support}) for ratio in ratios]
        assert score_instants("nsofa", cases) == expected
    stay = Stay(0, 60).add_order("dopamine", 7, 25).add_order("phenylephrine", 13, 19).add_results(1, platelets=120)
    stay.add_order("hydrocortisone", 17, ongoing=False)
    assert compute_points("nsofa", stay) == [1, 3, 5, 4, 2, 2, 1, 1, 1, 1]


def test_pim3_equals_the_published_values():
    example = {"cpap": 5, "systolic_pressure": 70, "base_excess": -12, "fio2": 0.7, "po2": 65, "diagnosis_risk": 3}
    stays = [Stay(4, 6), Stay(4, 6).add_results(0.5, **example).add_results(0.5, diagnosis_risk=2)]
    rows = compute_scores("pim3", stays)
    assert rows["points"].to_list() == pytest.approx([-4.39684, -0.11114], abs=1e-5)
    assert rows["published_risk"].to_list() == pytest.approx([0.012167, 0.472243], abs=1e-5)
    terms = {"elective_admission": [-0.5378], "procedure_recovery": [-1.2246, -0.8762, -1.5164]}
    terms |= {"diagnosis_risk": [-2.1766, 1.0725, 1.6225], "fixed_pupils": [0, 3.8233]}
    cases = [(30, {name: level}) for name, values in terms.items() for level in range(1, len(values) + 1)]
    expected = [value - 4.39684 for values in terms.values() for value in values]
    assert score_instants("pim3", cases) == pytest.approx(expected, abs=1e-5)


def test_pim3_takes_the_first_values_around_the_arrival_in_intensive_care():
    stay = Stay(4, 30).add_order("ward", 0, 13, kind="care").add_order("icu", 13, kind="care")
    for hours, base_excess, available in [(5, -30, 5), (12.5, -10, 20), (13.5, -20, 14), (14.5, -1, 15)]:
        stay.add_results(hours, available, base_excess=base_excess)
    rows = compute_scores("pim3", [stay])
    assert rows["hours"].to_list() == [18, 24, 30]
    assert ((rows["points"] + 4.39684) / 0.0671).round(2).to_list() == [20, 10, 10]


def test_a_result_counts_from_its_report_until_a_day_after_its_observation():
    stay = Stay(length_hours=42).add_results(6, 13, platelets=40).add_results(7, platelets=120)
    assert compute_points("sofa", stay) == [0, 1, 3, 3, 3, 0, 0]


def test_a_ratio_uses_the_latest_fio2_that_is_available_at_the_scoring_time():
    stay = Stay(length_hours=18).add_results(1, fio2=0.25).add_results(2, 13, fio2=0.4).add_results(3, po2=90)
    assert compute_points("sofa", stay.add_results(4, fio2=1)) == [1, 1, 2]
    stale = Stay(length_hours=12).add_results(1, fio2=0.5).add_results(8, po2=90)
    assert compute_points("sofa", stale) == [0, 0]


def test_phoenix_voids_a_ratio_whose_fio2_is_newer_and_prefers_an_arterial_pressure():
    stay = Stay(4, 24).add_results(5, fio2=0.5, po2=90, invasive_ventilation=1)
    stay.add_results(10, po2=90, invasive_ventilation=1).add_results(11, fio2=0.6).add_results(17, po2=90)
    assert compute_points("phoenix", stay) == [2, 0, 0, 0]
    stay = Stay(4, 18).add_results(1, systolic_pressure=60, diastolic_pressure=30).add_results(5, cuff_mean_pressure=60)
    assert compute_points("phoenix", stay.add_results(11, cuff_mean_pressure=30)) == [1, 2, 0]


def test_an_infusion_keeps_its_rate_until_it_stops_and_a_later_stop_is_not_seen():
    stay = Stay(length_hours=72).add_order("noradrenaline", 1, 40).add_results(1, norepinephrine_rate=0.3)
    assert compute_points("sofa", stay) == [4] * 10 + [0] * 2
    # Until its stop, an order that is not ongoing is a single dose.
    assert compute_points("sofa", Stay(length_hours=42).add_order("dobutamine", 1, 40, False)) == [2] * 4 + [0, 0, 2]
    late_weight = Stay(length_hours=12).add_order("epinephrine", 1).add_results(1, epinephrine_absolute_rate=8)
    rows = compute_scores("sofa", [late_weight.add_results(0, 7, weight=70)])
    assert rows["points"].to_list() == [3, 4]
    assert rows["missing_inputs"].list.contains("epinephrine_rate").to_list() == [True, False]


@pytest.mark.parametrize(("daily_volume", "points"), [(500, 0), (499, 3), (200, 3), (199, 4)])
def test_urine_counts_in_sofa_once_it_spans_most_of_a_day(daily_volume, points):
    stay = Stay(length_hours=30)
    for hours in range(2, 31, 2):
        stay.add_results(hours, urine_output=daily_volume / 12)
    assert compute_points("sofa", stay) == [0, 0, 0, points, points]


def test_missing_inputs_are_listed():
    stay = Stay(length_hours=12).add_results(7, respiratory_rate=30, cuff_systolic_pressure=120)
    rows = compute_scores("qsofa", [stay]).select("points", "missing_inputs", pl.col("input_coverage") * 3)
    assert rows.rows() == [
        (0, ["respiratory_rate", "systolic_pressure", "altered_consciousness"], 0),
        (1, ["altered_consciousness"], 2),
    ]


def test_a_score_is_not_applied_to_other_ages():
    ages = [0, 0.4, 5, 16, 17.9, 18, 21.9, 22, None]
    stays = [Stay(age, 6) for age in ages] + [Stay(0, 6, gestation_weeks=30), Stay(0.4, 6, gestation_weeks=30)]
    applied = {name: compute_scores(name, stays)["stay_id"].cast(int).to_list() for name in SCORE_NAMES}
    assert applied == {
        "phoenix": [0, 1, 2, 3, 4, 10],
        "psofa": [0, 1, 2, 3, 4, 5, 6, 9, 10],
        "pelod2": [0, 1, 2, 3, 4, 9, 10],
        "pim3": [0, 1, 2, 3, 4, 8, 9, 10],
        "nsofa": [0, 1, 8, 9, 10],
        "sofa": [5, 6, 7, 8],
        "qsofa": [5, 6, 7, 8],
        "news2": [3, 4, 5, 6, 7, 8],
    }


@pytest.mark.parametrize(("units", "points"), [("{mg/dL: 88.4}", 2), ("{}", 0)])
def test_a_variable_in_another_unit_is_converted_or_else_missing(units, points):
    study = load_study("clif", [f"variables.creatinine={{unit: umol/L, range: [4, 2600], units: {units}}}"])
    [row] = compute_scores("sofa", [Stay(length_hours=6).add_results(1, creatinine=176.8)], study).to_dicts()
    assert (row["points"], "creatinine" in row["missing_inputs"]) == (points, not points)


def test_text_results_take_their_category(tmp_path):
    devices = {"Room Air": 0, "High Flow NC": 1, "BiPAP mask": 2, "Non-invasive ventilation": 2, "IMV": 3, "2": 2}
    rows = [f"1,2021-03-20 1{index}:00,{text},," for index, text in enumerate([*devices, "Other"])]
    rows += ["1,2021-03-20 09:00,,Non-reactive,Fixed", "1,2021-03-20 10:00,,Brisk,Fixed"]
    columns = {"device": "respiratory_support", "left": "left_pupil_fixed", "right": "right_pupil_fixed"}
    table = {"holds": "measurements", "stay": "visit", "observed": "time", "columns": columns}
    ingested = ingest_exports(tmp_path, {"chart": table}, chart="\n".join(["visit,time,device,left,right", *rows]))
    assert [value for value, *_ in ingested.get_values("respiratory_support")] == list(devices.values())
    assert ingested.get_values("fixed_pupils") == [(2, 1, 1), (1, 2, 2)]
    assert ingested.list_reject_reasons() == ["not_a_number"]


def test_a_d_dimer_needs_a_unit_that_names_its_calibration(tmp_path):
    labs = format_labs("d_dimer,2500,ng/mL FEU", "d_dimer,500,ng/mL DDU", "d_dimer,700,ng/mL", "D-Dimer,700,ng/mL")
    ingested = ingest_exports(tmp_path, {"labs": LABS}, labs=labs)
    assert [value for value, *_ in ingested.get_values("d_dimer")] == [1, 2.5]
    assert ingested.list_reject_reasons() == ["unknown_unit", "unmapped"]


def test_the_rates_of_orders_become_results(tmp_path):
    table = {"holds": "drug_orders", "stay": "visit", "drug": "drug", "start": "time", "rate": "rate"}
    orders = """
        visit,time,drug,rate,unit,action
        1,2021-03-20 09:00,Noradrenaline,0.2,mcg/kg/min,start
        1,2021-03-20 10:00,Noradrenaline,6,mcg/kg/hr,start
        1,2021-03-20 11:00,Noradrenaline,6,mcg/kg/hr,stop
        1,2021-03-20 09:00,Dopamine,12,mg/h,start
        1,2021-03-20 09:00,Epinephrine,5,mL/h,start
        1,2021-03-20 10:00,Epinephrine,500,mcg/kg/min,start
        1,2021-03-20 09:00,Fentanyl,5,mL/h,start
        """
    with pytest.raises(BedwatchError, match="give both `rate` and `rate_unit`"):
        ingest_exports(tmp_path, {"orders": table}, orders=orders)
    table |= {"rate_unit": "unit", "is_stop": {"action": "stop"}}
    ingested = ingest_exports(tmp_path, {"orders": table}, orders=orders)
    assert ingested.get_values("norepinephrine_rate") == [(0.2, 1, 1), (0.1, 2, 2), (0, 3, 3)]
    assert (ingested.get_values("dopamine_absolute_rate"), ingested.get_values("epinephrine_rate")) == (
        [(200, 1, 1)],
        [],
    )
    assert (ingested.counts["kept"], ingested.counts["unusable_rate"]) == (1 + 7, 2)


@pytest.fixture(scope="module")
def cohort_data(tmp_path_factory):
    simulate_picu(directory := tmp_path_factory.mktemp("severity"), 600, seed=5, hospital_count=2)
    return directory


def test_truncating_a_stay_or_changing_its_outcome_changes_no_earlier_points(cohort_data, tmp_path):
    stay_ids, hours = truncate_picu(cohort_data, tmp_path)
    cuts, key = pl.DataFrame({"stay_id": stay_ids.cast(str), "cut": hours}), ["score", "stay_id", "hours"]
    complete, cut = (
        pl.DataFrame(Ingested(data, "picu", ALL_SCORES, "periods.hours=2").compute_features("severity_scores"))
        .join(cuts, on="stay_id")
        .filter("complete", pl.col("hours") <= pl.col("cut"))
        .sort(key)
        for data in (cohort_data, tmp_path)
    )
    assert len(cut) > 0.95 * len(complete)  # an open stay has no period after that of its latest data
    assert_frame_equal(cut, complete.join(cut, on=key, how="semi", maintain_order="left"))
    variety = dict(cut.group_by("score").agg(pl.col("points").n_unique()).rows())
    assert all(variety[name] >= 3 for name in SCORE_NAMES)


def test_nsofa_reads_the_simulated_monitors_and_settings(tmp_path):
    simulate_nicu(tmp_path / "data", 4, seed=1, hours=7)
    (pipeline := Pipeline(load_study("nicu"), tmp_path / "out", tmp_path / "data", ["nsofa"])).featurize()
    rows = pl.DataFrame(pipeline.store.read_table("severity_scores"))
    assert (rows["stay_id"].n_unique(), rows["input_coverage"].min()) == (4, 1)


def test_scores_are_fitted_and_evaluated_as_models(cohort_data, tmp_path):
    models = "models={ensemble: null, cim: null, psofa: null, pelod2: null, nsofa: {}}"
    study = load_study("picu", [models, "split.test_share=0.4", "report.single_stays=false", "protocols=[prospective]"])
    (pipeline := Pipeline(study, tmp_path / "out", cohort_data)).run()
    notes = {run.subject: " ".join(run.notes) for run in pipeline.runs if run.stage == "train"}
    assert "The data lack these inputs of Phoenix, which score as normal: d_dimer." in notes["phoenix"]
    assert "Too few training patients have nSOFA" in notes["nsofa"]
    points, scores = (pl.DataFrame(pipeline.store.read_table(name)) for name in ("severity_scores", "scores"))
    assert (set(points["score"]), set(scores["model"])) == ({"phoenix", "pim3", "nsofa"}, {"phoenix", "pim3"})
    joined = scores.join(points, left_on=["model", "stay_id", "hours"], right_on=["score", "stay_id", "hours"])
    assert len(joined) == len(scores) == len(points.filter(pl.col("input_coverage") > 0, pl.col("score") != "nsofa"))
    for name, rows in joined.sort("points").partition_by("model", as_dict=True).items():
        assert rows["risk"].is_sorted(), name
        assert 0 < rows["alert"].sum() < len(rows) / 4
    predicted = bedwatch.load_model(pipeline.store, "phoenix").predict_risk(points.to_pandas())
    assert sorted(predicted["risk"]) == scores.filter(model="phoenix")["risk"].sort().to_list()

    # Another study with fewer scores can use the model.
    other_study = load_study("picu", [models, "models.pim3=null", "report.single_stays=false"])
    other = Pipeline(other_study, tmp_path / "other", cohort_data, ["phoenix"], pipeline.store)
    other.featurize()
    other.score()
    assert other.store.count_rows("scores") == len(predicted)


def test_a_score_for_other_ages_does_not_stop_a_run(extract, tmp_path):
    data = extract.add_stay(1).add_stay(2, outcome="Expired").add_vital("Heart Rate", 90, "bpm", 1).write()
    (pipeline := Pipeline(load_study("picu", ["models.sofa={}"]), tmp_path / "out", data, ["sofa"])).run()
    [note] = next(run for run in pipeline.runs if run.stage == "train").notes
    assert note.startswith("SOFA is not applied: it is for ages from 18 years")
    assert pipeline.store.count_rows("scores") == 0


def test_an_open_stay_gains_periods_as_time_passes(extract, tmp_path):
    data = extract.add_stay(1, end=None).add_lab("Platelet Count", 40, "K/uL", 1, 7).write()
    for hours, expected in ((8, [(6, 0, False), (8, 3, True)]), (12, [(6, 0, False), (12, 3, False)])):
        study = load_study("picu", ["models=[psofa]", f"as_of={format_time(hours)}"])
        (pipeline := Pipeline(study, tmp_path / "out", data)).featurize()
        rows = pl.DataFrame(pipeline.store.read_table("severity_scores")).sort("hours")
        assert rows.select("hours", "points", "is_provisional").rows() == expected
