"""The preset for FHIR bulk exports, and the export of scores as RiskAssessment resources."""

import gzip
import json
import stat
from datetime import timedelta

import polars as pl
import pytest
import yaml
from fhir.resources.R4B.riskassessment import RiskAssessment

import bedwatch
from bedwatch.errors import BedwatchError
from bedwatch.report.risk_assessments import AssessmentBuilder, ReferenceFormat
from bedwatch.storage.runs import Run
from commands import run_command
from extracts import Ingested
from fhir_resources import (
    LOINC,
    START,
    format_time,
    make_component,
    make_concept,
    make_encounter,
    make_observation,
    make_patient,
    make_period,
    write_export,
)

HEART_RATE, SODIUM = "8867-4", "2951-2"


def ingest_resources(directory, *resources):
    """Ingest `resources`, with the patient p1, the encounter e1 and a heart rate before its start."""
    defaults = make_patient(), make_encounter(), make_observation(HEART_RATE, 60, "/min", -1)
    return Ingested(write_export(directory, *defaults, *resources), "fhir")


def list_drug_spans(ingested):
    spans = ingested["records"].select("spans").explode("spans").unnest("spans").filter(kind="drug")
    return sorted(spans.select("name", pl.col("start", "stop", "available") / 3600, "ongoing").rows(), key=str)


def test_the_demo_agrees_with_the_tables_that_it_was_converted_from(real_data):
    fhir = Ingested(directory := real_data("mimic-fhir-demo"), "fhir")
    assert (len(fhir["stays"]), fhir["stays"]["patient_id"].n_unique(), fhir["stays"]["died"].sum()) == (275, 100, 15)
    assert yaml.safe_load(bedwatch.draft_study(directory))["extends"] == "fhir"

    def read_resources(name):
        return list(
            map(json.loads, gzip.decompress((directory / f"fhir/Mimic{name}.ndjson.gz").read_bytes()).splitlines())
        )

    stay_ids = {encounter["id"]: encounter["identifier"][0]["value"] for encounter in read_resources("Encounter")}
    tables = Ingested(real_data("mimic-demo"), "mimic_iv")
    for name, columns in (("stays", ["sex", pl.col("died").fill_null(False)]), ("locations", ["unit", "care"])):
        rows = fhir[name].select(pl.col("stay_id").replace_strict(stay_ids), *columns).rows()
        assert sorted(rows) == sorted(tables[name].select("stay_id", *columns).rows())
    rates, expected_rates = (
        sorted(row[0] for row in result.get_values("norepinephrine_rate")) for result in (fhir, tables)
    )
    assert len(rates) == pytest.approx(len(expected_rates), abs=2)  # two are after a `dischtime` that precedes death
    assert sum(rates) == pytest.approx(sum(expected_rates), rel=0.01)
    foley_volumes = [
        output["valueQuantity"]["value"]
        for output in read_resources("ObservationOutputevents")
        if output["code"]["coding"][0]["display"] in ("Foley", "Void")
    ]
    assert sum(value for value, *_ in fhir.get_values("urine_output")) == pytest.approx(sum(foley_volumes), rel=0.05)
    assert len(fhir.get_values("systolic_pressure")) == len(fhir.get_values("diastolic_pressure")) > 900


def test_observations_are_read_with_components_units_comparators_and_status(tmp_path):
    pressures = [make_component("8480-6", 120, "mm[Hg]"), make_component("8462-4", 80, "mm[Hg]")]
    codings = [{"system": "http://hospital.example/codes", "code": HEART_RATE}, {"system": LOINC, "code": "9279-1"}]
    vital_signs = [make_concept("exam"), make_concept("vital-signs")]
    ingested = ingest_resources(
        tmp_path,
        make_observation("85354-9", None, None, 1, valueQuantity=None, component=pressures),
        make_observation("8310-5", 98.6, "[degF]", 1),
        make_observation("2345-7", 5, "mmol/L", 1, issued=format_time(2)),
        make_observation("2524-7", None, None, 1, **make_component("2524-7", 0.05, "mmol/L", comparator="<")),
        make_observation(HEART_RATE, 18, "{breaths}/min", 1, code={"coding": codings}),
        make_observation("2708-6", 97, "%", 1, category=vital_signs),
        make_observation("2708-6", 91, "%", 2),
        make_observation("9187-6", 0.3, "L", 0, effectiveDateTime=None, effectivePeriod=make_period(1, 5)),
        make_observation(SODIUM, None, None, 1, valueQuantity=None, valueString="141", status="preliminary"),
        make_observation(SODIUM, 120, "mmol/L", 2, status="entered-in-error"),
        make_observation(SODIUM, 121, "furlong", 3),
        make_observation(HEART_RATE, 150, "/min", 3, focus=[{"reference": "RelatedPerson/fetus"}]),
    )
    expected = {
        "systolic_pressure": [(120, 1, 1)],
        "diastolic_pressure": [(80, 1, 1)],
        "temperature": [(37, 1, 1)],
        "glucose": [(90.08, 1, 2)],
        "lactate": [(0.1, 1, 5)],
        "respiratory_rate": [(18, 1, 1)],
        "heart_rate": [(60, -1, -1)],
        "spo2": [(97, 1, 1)],
        "sao2": [(91, 2, 2.25)],
        "urine_output": [(300, 5, 5)],
        "sodium": [(141, 1, 5)],
    }
    assert {name: ingested.get_values(name) for name in expected} == expected
    assert ingested.counts["reasons"] == {"filtered": 3, "unknown_unit": 1}
    assert (ingested.counts["unmapped"], ingested.counts["assumed_delay"]) == (1, 3)


def test_no_period_uses_a_result_before_it_was_issued(tmp_path):
    ingested = ingest_resources(
        tmp_path,
        make_observation(SODIUM, 130, "mmol/L", 5, issued=format_time(7)),
        make_observation(SODIUM, 140, "mmol/L", 11),  # without `issued`, it takes the laboratory's delay
        make_observation(HEART_RATE, 90, "/min", 5.5, issued=format_time(6.5)),
    )
    periods = ingested.featurize_periods().head(3)
    assert periods.select("sodium_max", "heart_rate_max").rows()[:2] == [(None, 60), (130, 90)]
    assert periods["sodium_max"][2] == 140


def test_rows_of_other_encounters_go_to_their_admission_and_never_to_a_mother(tmp_path):
    ingested = ingest_resources(
        tmp_path,
        make_encounter("icu", start=2, end=9, code="ACUTE", parent="e1"),
        make_encounter("scan", start=3, end=4, code="AMB", parent="icu"),
        make_encounter("emergency", start=-5, end=0, code="EMER"),
        make_encounter("clinic", start=100, end=101, code="AMB"),
        make_encounter("mistake", status="entered-in-error"),
        make_patient("baby", birthDate="2021-03-20"),
        make_encounter("birth", "baby", start=6, parent="e1"),
        make_observation(HEART_RATE, 61, "/min", 3, "scan"),
        make_observation(HEART_RATE, 62, "/min", -4, "emergency"),
        make_observation(HEART_RATE, 63, "/min", 100, "clinic"),
        make_observation(HEART_RATE, 64, "/min", 10, None),
        make_observation(HEART_RATE, 65, "/min", 11, encounter=None, subject={"reference": "Group/p1"}),
        make_observation(HEART_RATE, 140, "/min", 7, None, "baby")
        | {"encounter": {"reference": "https://hospital.example/fhir/Encounter/birth/_history/2"}},
    )
    rows = ingested["records"].select("stay_id", pl.col("series").list.first().struct["value"]).rows()
    assert rows == [("birth", [140]), ("e1", [62, 60, 61, 64])]
    assert ingested.counts["reasons"] == {"filtered": 12, "outside_stays": 1, "no_stay_id": 1}


def test_outcomes_and_ages_follow_the_latest_version_of_each_resource(tmp_path):
    def set_version(resource, hours):
        return resource | {"meta": {"lastUpdated": format_time(hours)}}

    write_export(
        tmp_path,
        set_version(make_patient("p2", birthDate="1941", deceasedDateTime=format_time(20.5)), 30),
        set_version(make_encounter("e2", "p2", end=24, disposition="exp"), 30),
        set_version(make_encounter("retracted", "p3", status="entered-in-error"), 30),
        prefix="later",
    )
    ingested = ingest_resources(
        tmp_path,
        set_version(make_patient("p2", birthDate="1941"), 1),
        make_patient("p3", gender="unknown", deceasedDateTime="2022"),
        set_version(make_encounter("e2", "p2", end=None), 1),
        set_version(make_encounter("retracted", "p3"), 1),
        make_encounter("e3", "p3", disposition="other-hcf"),
        make_encounter("e4", "p3", start=100, end=None),
    )
    assert ingested["stays"].select("stay_id", pl.col("age_years").round(), "sex", "died", "transferred").rows() == [
        ("e1", 60, "female", False, False),
        ("e2", 80, "female", True, False),
        ("e3", 60, None, False, True),
        ("e4", 60, None, None, None),
    ]
    assert ingested["outcomes"]["hours"].to_list() == [20.5]


def test_a_bed_takes_the_name_and_care_setting_of_its_ward(tmp_path):
    def make_location(location, name, physical_type, parent=None, **elements):
        resource = {
            "resourceType": "Location",
            "id": location,
            "name": name,
            "physicalType": make_concept(physical_type),
        }
        return resource | ({"partOf": {"reference": f"Location/{parent}"}} if parent else {}) | elements

    def make_move(location, start, **elements):
        return {"location": {"reference": f"Location/{location}"}, "period": make_period(start)} | elements

    moves = [make_move("west", 0), make_move("bed", 5), make_move("west", 9, status="planned")]
    ingested = ingest_resources(
        tmp_path,
        make_location("site", "General Hospital", "si"),
        make_location("west", "7 West", "wa", "site"),
        make_location("east", "4 East", "wa", "site", type=[make_concept("ICU")]),
        make_location("room", "Room 2", "ro", "east"),
        make_location("bed", "Bed 2A", "bd", "room"),
        make_encounter("e2", start=0, location=[*moves, {"location": {"reference": "Location/east"}}]),
    )
    assert ingested["locations"].select("unit", "bed", "care", "start_hours").rows() == [
        ("7 West", None, "ward", 0),
        ("4 East", "Bed 2A", "icu", 5),
    ]


def test_administrations_and_requests_become_drug_orders(tmp_path):
    def make_administration(name, status="completed", **elements):
        resource = {
            "resourceType": "MedicationAdministration",
            "status": status,
            "context": {"reference": "Encounter/e1"},
        }
        return resource | ({"medicationCodeableConcept": {"text": name}} if name else {}) | elements

    def make_request(name, dosage, **elements):
        resource = {"resourceType": "MedicationRequest", "status": "completed", "intent": "order"}
        resource |= {"encounter": {"reference": "Encounter/e1"}, "authoredOn": format_time(3)}
        return resource | {"medicationCodeableConcept": {"text": name}, "dosageInstruction": [dosage]} | elements

    infusion = {"effectivePeriod": make_period(1, 4), "dosage": {"rateQuantity": {"value": 0.2, "code": "ug/kg/min"}}}
    schedule = {"timing": {"repeat": {"period": 8, "periodUnit": "h", "boundsPeriod": make_period(2, 26)}}}
    category = make_concept("discharge", "http://terminology.hl7.org/CodeSystem/medicationrequest-category")
    ingested = ingest_resources(
        tmp_path,
        {"resourceType": "Medication", "id": "m1", "code": {"text": "Norepinephrine 4 mg in 250 mL"}},
        make_administration(None, medicationReference={"reference": "Medication/m1"}, **infusion),
        make_administration("propofol", "in-progress", effectivePeriod=make_period(6)),
        make_administration("furosemide", effectiveDateTime=format_time(7)),
        make_administration("morphine", "not-done", effectiveDateTime=format_time(7)),
        make_administration("gentamicin", effectiveDateTime=format_time(7), dosage={"route": {"text": "Left eye"}}),
        make_request("meropenem", schedule | {"asNeededBoolean": False}),
        make_request("fentanyl", schedule | {"asNeededBoolean": True}),
        make_request("warfarin", schedule, category=[category]),
        make_request("heparin", schedule, doNotPerform=True),
        make_request("vancomycin", schedule, status="cancelled"),
    )
    assert list_drug_spans(ingested) == [
        ("furosemide", 7, None, 7, False),
        ("meropenem", 2, 26, 3, True),
        ("norepinephrine", 1, 4, 1, True),
        ("propofol", 6, None, 6, True),
    ]
    assert ingested.get_values("norepinephrine_rate") == [(0.2, 1, 1)]
    assert ingested.counts["reasons"] == {"filtered": 6, "not_systemic": 1}


def test_init_names_what_an_incomplete_export_lacks(tmp_path):
    with pytest.raises(BedwatchError, match="cannot be read as a FHIR export: no NDJSON file for observation"):
        bedwatch.draft_study(write_export(tmp_path, make_patient(), make_encounter()))


@pytest.fixture(scope="module")
def scored_store(tmp_path_factory):
    """NEWS2 fitted on 120 synthetic stays of 12 hours, and scored on those and an open one."""
    directory, resources = tmp_path_factory.mktemp("fhir"), []
    for index in range(121):
        patient, encounter, has_died = f"p{index}", f"e{index}", index % 3 == 0
        resources += [
            make_patient(patient),
            make_encounter(encounter, patient, end=12 if index else None, disposition="exp" if has_died else "home"),
            make_observation(HEART_RATE, 70 + 45 * has_died + index % 7 * 5, "/min", 1, encounter, patient),
            make_observation("9279-1", 16 + 14 * has_died, "/min", 1, encounter, patient),
        ]
    study = bedwatch.load_study("fhir", ["models=[news2]", "alerts.sensitivity=0.8", f"as_of={format_time(14)}"])
    store = bedwatch.TableStore(directory / "out")
    bedwatch.build_features(study, store, data=write_export(directory / "data", *resources))
    bedwatch.train_models(study, store)
    bedwatch.score_patients(study, store)
    return store


def read_assessments(path):
    return [RiskAssessment.model_validate_json(line) for line in path.read_text().splitlines()]


def test_every_score_is_exported_as_a_valid_private_resource(scored_store, tmp_path):
    output = run_command(
        "export-fhir", "--out", scored_store.output_directory, "--to", path := tmp_path / "risk.ndjson"
    )
    assessments, scores = (
        read_assessments(path),
        pl.DataFrame(scored_store.read_table("scores")).sort("stay_id", "hours"),
    )
    assert output == f"Wrote 243 RiskAssessment resources to {path}.\n"
    assert len({assessment.id for assessment in assessments}) == len(scores) == 243
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for assessment, score in zip(assessments, scores.to_dicts(), strict=True):
        [prediction], [method] = assessment.prediction, assessment.method.coding
        assert assessment.subject.reference == f"Patient/{score['patient_id']}"
        assert assessment.encounter.reference == f"Encounter/{score['stay_id']}"
        assert assessment.occurrenceDateTime == START + timedelta(hours=score["hours"])
        assert (method.code, method.version) == ("news2", score["model_version"])
        assert float(prediction.probabilityDecimal) == pytest.approx(100 * score["risk"], abs=1e-6)
        assert (prediction.outcome.text, bool(prediction.qualitativeRisk)) == ("Death during this stay", score["alert"])
    assert 0 < scores["alert"].sum() < len(scores)

    assert bedwatch.export_risk_assessments(scored_store, path, latest=True, patient_system="urn:oid:1.2.3") == 1
    [latest] = read_assessments(path)
    assert (latest.id, latest.status) == (assessments[2].id, "preliminary")
    assert (latest.subject.reference, latest.subject.identifier.system) == (None, "urn:oid:1.2.3")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("risk.json", {}, "expected a local file with the suffix .ndjson"),
        ("risk.ndjson", {"models": ["news"]}, "unknown model 'news'; did you mean 'news2'"),
        ("risk.ndjson", {"stay_system": "visit number"}, "'visit number' is not a URI"),
    ],
)
def test_an_invalid_export_raises_and_leaves_the_file(scored_store, tmp_path, name, options, message):
    (path := tmp_path / name).write_text("earlier")
    with pytest.raises(BedwatchError, match=message):
        bedwatch.export_risk_assessments(scored_store, path, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("scored_for", [START, None])
def test_ids_of_other_sources_are_identifiers_and_a_horizon_is_a_period(scored_for):
    study = bedwatch.load_study("ward").model_dump(mode="json")
    run = Run("score", study=study, counts={"target": {"outcomes": ["death"], "horizon_hours": 24}})
    formats = (ReferenceFormat.from_ingest(run, name, None) for name in ("Patient", "Encounter"))
    score = {"model": "pews", "model_version": "1", "hospital_id": "a", "patient_id": '7"\n', "stay_id": "9"}
    score |= {"hours": 6, "scored_for": scored_for, "risk": 0.125, "alert": False}
    assessment = RiskAssessment.model_validate(AssessmentBuilder(run, *formats).build_resource(score))
    assert (assessment.encounter.reference, assessment.encounter.identifier.value) == (None, "9")
    assert (assessment.subject.identifier.value, assessment.subject.identifier.assigner.display) == ('7"\n', "a")
    [prediction] = assessment.prediction
    assert (prediction.probabilityDecimal, prediction.outcome.text) == (12.5, "Death within 24 hours")
    assert (prediction.whenPeriod and prediction.whenPeriod.end) == (scored_for and START + timedelta(hours=24))


def test_a_newborns_result_in_the_mothers_encounter_belongs_to_the_newborn(tmp_path):
    newborn = make_patient("baby"), make_encounter("e2", "baby", start=2)
    ingested = ingest_resources(tmp_path, *newborn, make_observation(HEART_RATE, 155, "/min", 3, "e1", "baby"))
    assert sorted(ingested.get_values("heart_rate")) == [(60, -1, -1), (155, 1, 1)]


def test_the_latest_version_of_an_encounter_corrects_its_outcome_and_end(tmp_path):
    first, second = ({"meta": {"lastUpdated": f"2021-04-0{day}T00:00:00Z"}} for day in (1, 2))
    ingested = ingest_resources(
        tmp_path,
        *map(make_patient, ("p2", "p3")),
        make_encounter("e2", "p2", end=100, disposition="exp", **first),
        make_encounter("e2", "p2", end=24, **second),
        make_encounter("e3", "p3", end=None, **second),
        make_encounter("e3", "p3", **first),
    )
    assert ingested["stays"].sort("stay_id").select("length_hours", "died").rows() == [
        (48, False),
        (24, False),
        (None, None),
    ]


def test_numeric_dispositions_conditional_references_and_rates_without_a_code(tmp_path):
    def make_discharge(stay, system):
        disposition = {"dischargeDisposition": {"coding": [{"system": system, "code": "20", "display": "Twenty"}]}}
        provider = {"reference": f"Organization?identifier=http://hospital.example/ids|{stay}"}
        return make_patient(stay), make_encounter(stay, stay, hospitalization=disposition, serviceProvider=provider)

    infusion = {
        "resourceType": "MedicationAdministration",
        "status": "completed",
        "subject": {"reference": "Patient/p1"},
        "medicationCodeableConcept": {"text": "norepinephrine"},
        "effectivePeriod": make_period(1, 5),
        "dosage": {"rateQuantity": {"value": 0.25, "unit": "mcg/kg/min"}},
    }
    discharges = (
        *make_discharge("a", "https://www.nubc.org/CodeSystem/PatDischargeStatus"),
        *make_discharge("b", "local"),
    )
    ingested = ingest_resources(tmp_path, *discharges, infusion)
    assert ingested["stays"].filter("died").select("hospital_id", "stay_id").rows() == [("a", "a")]
    assert ingested.get_values("norepinephrine_rate")[0][0] == 0.25
