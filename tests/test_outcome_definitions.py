"""Outcomes that are defined by measurements, and derived variables."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import example, given, settings, strategies as st
from polars.testing import assert_frame_equal

import bedwatch
from bedwatch.clinical.thresholds import find_sustained_intervals, find_variable_intervals
from bedwatch.errors import BedwatchError
from bedwatch.ingest.notes import list_ingest_notes
from bedwatch.labels import Labels
from bedwatch.models.interface import Target
from bedwatch.simulation.picu import simulate_picu
from bedwatch.stages import Pipeline
from bedwatch.study.expressions import parse_expression
from bedwatch.study.loading import load_study
from bedwatch.study.outcome_definitions import DefinitionSettings
from bedwatch.study.settings import Study
from deliveries import assert_same_tables
from exports import LABS, ingest_exports
from extracts import Ingested
from recordings import ADMITTED, write_infants
from truncation import truncate_picu

START = datetime(2021, 3, 20, 8)
TABLES = {
    "labs": LABS,
    "orders": {"holds": "drug_orders", "stay": "visit", "drug": "drug", "start": "start", "stop": "stop"},
    "tests": {"holds": "events", "stay": "visit", "observed": "time", "code": "test", "events": {"blood_culture": "."}},
}
UNITS = {name: variable.unit for name, variable in load_study("picu").variables.items()}


def format_time(hours):
    return "" if hours is None else str(START + timedelta(hours=hours))


class Cohort:
    """Stays of 500 hours, numbered from 0."""

    def __init__(self, directory):
        self.directory = directory
        headers = ["site,visit,mrn,came,left,born,sex,how", "visit,drawn,reported,test,result,unit"]
        headers += ["visit,drug,start,stop", "visit,time,test"]
        self.lines = {name: [header] for name, header in zip(["visits", *TABLES], headers, strict=True)}

    def add_stay(self, age_years=50, results=(), orders=(), cultures=()):
        """`results` are (hours, variable, value[, hours when reported]), and `orders` (drug, start[, stop])."""
        stay = len(self.lines["visits"]) - 1
        self.lines["visits"].append(
            f"a,{stay},{stay},{START},{format_time(500)},{format_time(-8766 * age_years)},F,home"
        )
        for hours, name, value, *reported in results:
            times = f"{format_time(hours)},{format_time(reported[0] if reported else hours)}"
            self.lines["labs"].append(f"{stay},{times},{name},{value},{UNITS[name]}")
        for drug, start, *stop in orders:
            self.lines["orders"].append(f"{stay},{drug},{format_time(start)},{format_time(stop[0] if stop else None)}")
        self.lines["tests"] += [f"{stay},{format_time(hours)},blood" for hours in cultures]

    def ingest(self, **study_settings):
        files = {name: "\n".join(lines) for name, lines in self.lines.items()}
        return ingest_exports(self.directory, TABLES, settings=study_settings, **files)

    def find_onsets(self, **outcomes):
        """Return, for each of `outcomes`, each stay's list of onset hours."""
        rows, stays = self.ingest(outcomes=outcomes)["outcomes"].sort("hours"), range(len(self.lines["visits"]) - 1)
        return {
            name: [rows.filter(outcome=name, stay_id=str(stay))["hours"].to_list() for stay in stays]
            for name in outcomes
        }


@pytest.fixture
def cohort(tmp_path):
    return Cohort(tmp_path)


def test_sepsis3_needs_a_culture_an_antibiotic_and_a_rise_of_sofa_near_them(cohort):
    low = [(110, "platelets", 90, 130)]
    cases = [
        ([100], [172], low, [110]),
        ([100], [172.1], low, []),
        ([124], [100], low, [110]),
        ([124.1], [100], low, []),
        ([100], [100], low, [110]),
        ([100], [], low, []),
        ([], [100], low, []),
        ([100], [101], [(110, "platelets", 120)], []),
        ([100], [101], [(124, "platelets", 90)], [124]),
        ([100], [101], [(124.1, "platelets", 90)], []),
        ([100], [101], [(52.1, "platelets", 90)], [52.1]),
        ([100], [101], [(51.9, "platelets", 90)], []),
        # A constant dysfunction is no rise, and a further one is.
        ([100], [101], [(hours, "creatinine", 2.5) for hours in range(0, 200, 12)], []),
        ([100], [101], [(hours, "creatinine", 2.5) for hours in range(0, 200, 12)] + low, [110]),
        ([2], [3], [(1, "creatinine", 2.5)], [1]),
        # A second episode needs 14 days without the criteria.
        ([10, 200], [10, 200], [(11, "platelets", 90), (201, "platelets", 90)], [11]),
        ([10, 400], [10, 400], [(11, "platelets", 90), (401, "platelets", 90)], [11, 401]),
    ]
    for cultures, doses, results, _ in cases:
        cohort.add_stay(results=results, orders=[("Ceftriaxone", hours) for hours in doses], cultures=cultures)
    cohort.add_stay(orders=[("Ceftriaxone", 100), ("Norepinephrine", 90, 95)], cultures=[100])
    variants = {name: {"definition": "sepsis3", "onset_at": name} for name in ("infection", "earlier", "later")}
    onsets = cohort.find_onsets(sepsis={"definition": "sepsis3"}, **variants)
    assert onsets["sepsis"] == [*(expected for *_, expected in cases), [90]]
    assert [(onsets[name][0], onsets[name][-1]) for name in variants] == [([100], [100]), ([100], [90]), ([110], [100])]


def test_phoenix_sepsis_needs_two_doses_and_two_points_at_one_time(cohort):
    two_doses, shock = [("Ceftriaxone", 101), ("Ceftriaxone", 125)], [(105, "lactate", 5), (107, "platelets", 90)]
    cases = [
        (two_doses, shock, [107]),
        ([("Acyclovir", 101, 140)], shock, [107]),
        (two_doses[:1], shock, []),
        (two_doses, [(105, "lactate", 5), (111.1, "platelets", 90)], []),
        (two_doses, [(90, "lactate", 11)], [100]),
        (two_doses, [(69, "lactate", 11), (124.1, "lactate", 11)], []),
        ([("Ceftriaxone", 124.1, 200)], shock, []),
    ]
    for orders, results, _ in cases:
        cohort.add_stay(4, results, orders, [100])
    assert cohort.find_onsets(sepsis={"definition": "phoenix_sepsis"})["sepsis"] == [expected for *_, expected in cases]


def test_a_stay_of_the_wrong_age_has_no_label_and_absent_inputs_are_named(cohort):
    for age_years in (4, 50):
        cohort.add_stay(age_years, [(105, "lactate", 12)], [("Ceftriaxone", 101, 140)], [100])
    ingested = cohort.ingest(outcomes={"sepsis": {"definition": "phoenix_sepsis"}})
    tables = (ingested.tables[name] for name in ("stays", "outcomes", "episodes"))
    labels = Labels.from_tables(*tables, ingested.study, Target(("sepsis",), 6))
    assert labels.at(np.repeat([0, 1], 3), np.tile([6, 102, 108], 2))["label"].to_list() == [False, True] + [None] * 4
    [note] = (note for note in list_ingest_notes(ingested.study, ingested.counts, 0) if "outcome sepsis" in note)
    assert "platelets" in note
    assert "lactate" not in note
    assert Study.model_validate(ingested.study.model_dump(mode="json")) == ingested.study


def list_urine(hourly_volume, first_hour, last_hour, weight=100):
    """Return a weight and hourly volumes: `hourly_volume` after `first_hour` up to `last_hour`, and else 2 mL/kg."""
    volumes = [hourly_volume if first_hour < hours <= last_hour else 2 * weight for hours in range(80)]
    return [(0, "weight", weight), *((hours, "urine_output", volume) for hours, volume in enumerate(volumes))]


def test_kdigo_stages(cohort):
    def list_creatinine(*pairs):
        return [(hours, "creatinine", value, hours + 5) for hours, value in pairs]

    cases = [
        (50, list_creatinine((1, 0.9), (49, 1.2)), [49, None, None]),
        (50, list_creatinine((1, 0.9), (49.1, 1.2)), [None] * 3),
        (50, list_creatinine((1, 0.9), (20, 1.19)), [None] * 3),
        (50, list_creatinine((1, 0.4), (169, 0.6)), [169, None, None]),
        (50, list_creatinine((1, 0.4), (169.1, 0.6)), [None] * 3),
        (50, list_creatinine((1, 1.1), (20, 1.7), (40, 2.2), (60, 3.3)), [20, 40, 60]),
        (50, list_creatinine((1, 3.7), (20, 4)), [20] * 3),
        (50, list_creatinine((1, 4.5), (20, 4.6)), [None] * 3),
        (50, list_creatinine((1, 3), (20, 1)), [None] * 3),
        (50, [(30, "renal_replacement", 1)], [30] * 3),
        (5, [(0, "height", 110), *list_creatinine((1, 1), (20, 1.3))], [20] * 3),
        (5, [(0, "height", 110), *list_creatinine((1, 0.9), (20, 1.2))], [20, None, None]),
        (50, list_urine(49, 10, 16), [16, None, None]),
        (50, list_urine(49, 10, 15), [None] * 3),
        (50, list_urine(50, 10, 70), [None] * 3),
        (50, list_urine(49, 10, 70), [16, 22, None]),
        (50, list_urine(29, 10, 70), [16, 21, 34]),
        (50, list_urine(0, 10, 22), [15, 20, 22]),
    ]
    for age_years, results, _ in cases:
        cohort.add_stay(age_years, results)
    onsets = cohort.find_onsets(**{f"aki{stage}": {"definition": "kdigo", "min_stage": stage} for stage in (1, 2, 3)})
    actual = [[hours[0] if hours else None for hours in stages] for stages in zip(*onsets.values(), strict=True)]
    assert actual == [expected for *_, expected in cases]


def test_neonatal_kdigo_stages(cohort):
    cases = [
        ([(1, "creatinine", 0.4), (300, "creatinine", 0.8)], [[300], [300], []]),
        ([(1, "creatinine", 2.2), (20, "creatinine", 2.5)], [[20]] * 3),
        (list_urine(2, 10, 70, weight=2), [[34], [], []]),
        (list_urine(0.6, 10, 70, weight=2), [[25], [32], [34]]),
    ]
    for results, _ in cases:
        cohort.add_stay(0.01, results)
    rules = {f"aki{stage}": {"definition": "kdigo", "neonatal": True, "min_stage": stage} for stage in (1, 2, 3)}
    assert list(map(list, zip(*cohort.find_onsets(**rules).values(), strict=True))) == [
        expected for _, expected in cases
    ]


def test_a_threshold_of_a_variable(cohort):
    values = {1: 70, 2: 60, 3: 70, 10: 60, 11: 64, 12: 65, 20: 50, 30: 70, 40: 60, 41: 70, 41.5: 60, 42.5: 70, 499: 50}
    cohort.add_stay(results=[(hours, "mean_pressure", value, hours + 3) for hours, value in values.items()])
    rule = {"definition": "threshold", "variable": "mean_pressure", "below": 65}
    rules = {
        "any": rule,
        "long": rule | {"minutes": 120},
        "charted": rule | {"minutes": 120, "max_gap_minutes": 60},
        "most": rule | {"minutes": 150, "fraction": 0.8, "above": 55},
    }
    assert cohort.find_onsets(**rules) == {
        "any": [[2, 10, 20, 40, 41.5, 499]],
        "long": [[10, 20]],
        "charted": [[10]],
        "most": [[10, 40]],
    }
    assert cohort.ingest(outcomes=rules).study.outcomes["most"].label == "mean pressure below 65 and above 55"


@settings(max_examples=300)
@example([True] * 12 + [False] + [True] * 12, 10, 9)
@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(1, 10), st.integers(1, 10))
def test_threshold_episodes_equal_those_of_a_sliding_window(is_low, minutes, min_count):
    min_count = min(min_count, minutes)
    rule = DefinitionSettings(
        definition="threshold", variable="ph", below=1, minutes=minutes, fraction=min_count / minutes, max_gap_minutes=1
    )
    results = np.zeros(len(is_low), int), 60 * np.arange(len(is_low)), 1.0 - np.array(is_low)
    starts, ends = find_sustained_intervals(rule, find_variable_intervals(rule, *results), np.array([np.nan]))
    low_minutes = np.flatnonzero(is_low)
    windows = [low_minutes[(low_minutes >= start) & (low_minutes < start + minutes)] for start in range(-10, 40)]
    expected = {minute for window in windows if len(window) >= min_count for minute in range(window[0], window[-1] + 1)}
    assert {minute for minute in range(40) if ((starts <= 60 * minute) & (60 * minute < ends)).any()} == expected


def write_recordings(directory):
    """Stay 1 has a sample each second, and stay 2 each minute. Their episodes cross the blocks' boundary at hour 6."""
    monitors = write_infants(directory, (8, 8, 8))
    heart_rate = np.full(8 * 3600, 150.0)
    heart_rate[1000:1019] = heart_rate[21_590:21_610] = 70
    heart_rate[5000], heart_rate[5001:5100] = 70, 0  # a lost probe
    pressure = np.full(8 * 60, 80.0)
    pressure[100:126] = pressure[340:370] = 60
    pressure[[345, 350, 362]] = 80
    for stay, column, values, step in ((1, "hr", heart_rate, 1), (2, "abp_mean", pressure, 60)):
        times = [ADMITTED + timedelta(seconds=index * step) for index in range(len(values))]
        pl.DataFrame({"time": times, column: values}).write_parquet(monitors / f"{stay}.parquet")
    rule = "definition: threshold, signal"
    return load_study(
        "nicu",
        [
            f"outcomes.bradycardia={{{rule}: heart_rate, below: 80, minutes: 0.3333}}",
            f"outcomes.hypotension={{{rule}: mean_pressure, at_most: 60, minutes: 30, fraction: 0.9}}",
        ],
    )


def list_episode_seconds(store):
    rows = pl.DataFrame(store.read_table("episodes")).sort("stay_id")
    return rows.select("stay_id", "outcome", (pl.col("start_hours", "end_hours") * 3600).round()).rows()


def test_a_threshold_of_a_monitor_signal_follows_each_delivery(tmp_path):
    study = write_recordings(data := tmp_path / "data")
    (pipeline := Pipeline(study, tmp_path / "out", data)).ingest()
    expected = [("1", "bradycardia", 21_590, 21_609), ("2", "hypotension", 340 * 60, 370 * 60 - 1)]
    assert list_episode_seconds(pipeline.store) == expected
    assert pipeline.runs[0].counts["onsets"] == {"sepsis": 0, "bradycardia": 1, "hypotension": 1}
    (data / "monitors/3.parquet").write_bytes((data / "monitors/2.parquet").read_bytes())
    (pipeline := Pipeline(study, tmp_path / "out", data)).ingest()
    assert pipeline.runs[0].counts["changed"] == 1
    assert list_episode_seconds(pipeline.store) == [*expected, ("3", *expected[1][1:])]


@pytest.mark.slow
def test_both_backends_give_the_same_outcomes_points_and_scores(spark, tmp_path):
    simulate_picu(tmp_path / "picu", 500, seed=5, hospital_count=2)
    picu = [
        "outcomes={sepsis: {definition: phoenix_sepsis}, aki: {definition: kdigo}}",
        "derived_variables.pf=po2 / fio2",
    ]
    picu += [
        "models={cim: null, ensemble: null, phoenix: null, pelod2: null, psofa: {outcomes: [aki], horizon_hours: 24}}"
    ]
    for name, study in (("picu", load_study("picu", picu)), ("nicu", write_recordings(tmp_path / "nicu"))):
        local = Pipeline(study, tmp_path / f"{name}-local", tmp_path / name)
        local.ingest()
        if name == "picu":
            for stage in (local.featurize, local.train, local.score):
                stage()
        models_from = local.store if name == "picu" else None
        other = Pipeline(study, tmp_path / f"{name}-spark", tmp_path / name, models_from=models_from, spark=spark)
        for stage in (other.featurize, other.score) if name == "picu" else (other.ingest,):
            stage()
        assert local.store.count_rows("episodes") >= 2
        assert_same_tables(other.store, local.store)


def test_a_derived_result_uses_only_what_was_available_with_its_trigger(cohort):
    results = [(1, "fio2", 0.5), (1, "mean_airway_pressure", 10), (2, "po2", 100, 3), (2.5, "fio2", 1)]
    results += [(4, "fio2", 0.8, 9), (5, "po2", 50, 6), (20, "po2", 50), (30, "bun", 20, 32), (30, "creatinine", 2, 33)]
    cohort.add_stay(results=results)
    derived = {
        "doubled": "2 * oxygenation_index",
        "oxygenation_index": {"expression": "100 * fio2 * mean_airway_pressure / po2", "at": "po2"},
        "ratio": "bun / creatinine",
        "undefined": "1 / (creatinine - 2)",
    }
    ingested = cohort.ingest(
        derived_variables=derived,
        periods={"variables": ["oxygenation_index"]},
        outcomes={"severe": {"definition": "threshold", "variable": "oxygenation_index", "at_least": 16}},
    )
    assert [ingested.get_values(name) for name in derived] == [
        [(10, 2, 3), (40, 5, 6)],
        [(5, 2, 3), (20, 5, 6)],
        [(10, 30, 33)],
        [],
    ]
    assert ingested["rejects"].select("reason", "variable").rows() == [("implausible_derived", "undefined")]
    assert ingested["outcomes"]["hours"].to_list() == [5]

    key = {"hospital_id": "a", "stay_id": "0"}
    events = [
        key | {"variable": name, "value": value, "observed_hours": hours, "available_hours": max([hours, *reported])}
        for hours, name, value, *reported in results
    ]
    stays = pd.DataFrame([key | {"age_years": 50, "length_hours": 500}])
    features = bedwatch.compute_period_features(pd.DataFrame(events), stays, ingested.study)
    assert features["oxygenation_index_mean"][0] == ingested.featurize_periods()["oxygenation_index_mean"][0] == 12.5


def test_neither_later_data_nor_an_outcome_definition_changes_an_earlier_feature(tmp_path):
    simulate_picu(data := tmp_path / "data", 600, seed=5, hospital_count=2)
    (cut_data := tmp_path / "cut").mkdir()
    stay_ids, hours = truncate_picu(data, cut_data)
    derived = ["derived_variables={pf: po2 / fio2, ratio: bun / creatinine}", "periods.variables=[pf, ratio]"]
    outcomes = (
        "outcomes={phoenix: {definition: phoenix_sepsis}, adult: {definition: sepsis3}, aki: {definition: kdigo}}"
    )
    complete, cuts = (
        Ingested(data, "picu", *derived, outcomes),
        pl.DataFrame({"stay_id": stay_ids.cast(str), "cut": hours}),
    )
    assert set(complete["outcomes"]["outcome"]) == {"death", "phoenix", "adult", "aki"}
    expected, actual = (
        ingested.featurize_periods().join(cuts, on="stay_id").filter("complete", pl.col("hours") <= pl.col("cut"))
        for ingested in (complete, Ingested(cut_data, "picu", *derived))
    )
    assert actual["pf_count"].sum() > 500
    expected = expected.join(actual, on=["stay_id", "hours"], how="semi")
    assert_frame_equal(actual.sort("stay_id", "hours"), expected.sort("stay_id", "hours"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-a + 2 * b ** 2 / 4", [1, np.nan]),
        ("0 < a <= 1 < b", [1, 0]),
        ("a > 2 or b > 1", [1, 1]),
        ("not (a > 2 and b > 1)", [1, np.nan]),
        ("a if b > 1 else None", [1, np.nan]),
        ("coalesce(b, a) + missing(b)", [2, 4]),
        ("max(a, b) - min(a, b) + round(2.5) + round(0.25, 1)", [4.3, 3.3]),
        ("1.2 - 0.9 >= 0.3", [1, 1]),
        ("9 ** 9 ** 9 ** 9 / (a - a)", [np.inf, np.inf]),
    ],
)
def test_an_expression_treats_a_missing_value_as_sql_does(text, expected):
    values = {"a": np.array([1.0, 3]), "b": np.array([2, np.nan])}
    assert parse_expression(text).evaluate(values.__getitem__, 2) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("derived_variables.x=po2.real", "in derived_variables.x.expression: 'po2.real' is not allowed"),
        ("derived_variables.x=open(po2)", "not allowed"),
        ("derived_variables.x=po2[0]", "not allowed"),
        ("derived_variables.x=po2 + 'a'", "not allowed"),
        ("derived_variables.x=po2 +", "not a valid expression"),
        (f"derived_variables.x={'(' * 400}po2{')' * 400}", "not a valid expression"),
        (f"derived_variables.x=0{'-' * 900}po2", "over 300 terms"),
        ("derived_variables.x=log(po2, 2)", r"log\(\) cannot take 2 arguments"),
        ("derived_variables.x=2", "names no variable"),
        ("derived_variables.x=pao2 / fio2", "derived_variables.x: unknown variable 'pao2'; did you mean"),
        ("derived_variables.x=monitor_spo2 / fio2", "monitor_spo2 is computed later"),
        ("derived_variables={x: y, y: x}", "is derived from itself"),
        ("derived_variables.x={expression: po2, at: ph}", "`at` has 'ph'"),
        ("derived_variables.x={expression: po2, unti: mmHg}", "did you mean 'unit'"),
        ("derived_variables=[po2]", "must map each name"),
        ("outcomes.x={definition: sepsis}", "'sepsis3', 'kdigo' or 'threshold'"),
        ("outcomes.x={definition: kdigo, min_stage: 4}", "min_stage: Input should be less than or equal to 3"),
        ("outcomes.x={definition: sepsis3, min_stage: 2}", "`min_stage` needs `definition: kdigo`"),
        ("outcomes.x={definition: sepsis3, events: [swab]}", "the event 'swab', which no source maps"),
        ("outcomes.x={definition: sepsis3, drug_classes: []}", "the antimicrobials"),
        ("outcomes.x={definition: kdigo, events: [culture]}", "takes no `events`"),
        ("outcomes.x={definition: threshold, below: 1}", "either `variable` or `signal`"),
        ("outcomes.x={definition: threshold, variable: ph}", "needs a limit"),
        ("outcomes.x={definition: threshold, variable: ph, below: 7, above: 7.6}", "no value meets"),
        ("outcomes.x={definition: threshold, variable: lactat, above: 2}", "did you mean 'lactate'"),
        ("outcomes.x={definition: threshold, signal: spo2, below: 80}", "needs monitor data"),
    ],
    ids=lambda value: value[:50],
)
def test_an_invalid_definition_raises_a_one_line_error(override, message):
    with pytest.raises(BedwatchError, match=message) as error:
        load_study("picu", [override])
    assert "\n" not in str(error.value)
