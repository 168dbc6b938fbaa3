"""Builders of small FHIR R4 bulk exports. Times are hours since the start of the default encounter."""

import json
from collections import defaultdict
from datetime import datetime, timedelta

START = datetime.fromisoformat("2021-03-20T08:00:00-05:00")
LOINC = "http://loinc.org"


def format_time(hours):
    return (START + timedelta(hours=hours)).isoformat()


def make_concept(code, system="http://hospital.example/codes"):
    return {"coding": [{"system": system, "code": code}]}


def make_period(start, end=None):
    return {"start": format_time(start)} | ({} if end is None else {"end": format_time(end)})


def make_patient(patient="p1", **elements):
    return {"resourceType": "Patient", "id": patient, "gender": "female", "birthDate": "1961-03-20"} | elements


def make_encounter(
    encounter="e1", patient="p1", start=0, end=48, disposition="home", code="IMP", parent=None, **elements
):
    resource = {
        "resourceType": "Encounter",
        "id": encounter,
        "status": "in-progress" if end is None else "finished",
        "class": {"code": code},
        "subject": {"reference": f"Patient/{patient}"},
        "period": make_period(start, end),
    }
    if end is not None:
        resource["hospitalization"] = {"dischargeDisposition": make_concept(disposition)}
    return resource | ({"partOf": {"reference": f"Encounter/{parent}"}} if parent else {}) | elements


def make_component(loinc, value, unit, **quantity):
    return {"code": make_concept(loinc, LOINC), "valueQuantity": {"value": value, "code": unit} | quantity}


def make_observation(loinc, value, unit, hours, encounter="e1", patient="p1", **elements):
    resource = {"resourceType": "Observation", "status": "final", "subject": {"reference": f"Patient/{patient}"}}
    resource |= make_component(loinc, value, unit) | {"effectiveDateTime": format_time(hours)}
    resource |= {"encounter": {"reference": f"Encounter/{encounter}"}} if encounter else {}
    return {name: element for name, element in (resource | elements).items() if element is not None}


def write_export(directory, *resources, prefix="output"):
    """Write a file for each resource type, with a name that does not show the type."""
    lines_by_type = defaultdict(list)
    for resource in resources:
        lines_by_type[resource["resourceType"]].append(f"{json.dumps(resource)}\n")
    directory.mkdir(exist_ok=True)
    for index, lines in enumerate(lines_by_type.values()):
        (directory / f"{prefix}_{index}.ndjson").write_text("".join(lines))
    return directory
