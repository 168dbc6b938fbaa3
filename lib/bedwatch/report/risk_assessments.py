"""Rows of `scores` as FHIR R4 RiskAssessment resources."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from bedwatch.errors import BedwatchError
from bedwatch.schemas import DEATH
from bedwatch.storage.runs import Run
from bedwatch.study.targets import Target

type Element = dict[str, Any]

MODEL_SYSTEM = "urn:bedwatch:model"
_FHIR_ID, _URI = re.compile(r"[A-Za-z0-9.-]{1,64}"), re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:\S+")


@dataclass(frozen=True)
class ReferenceFormat:
    """How the ids of the tables refer to resources of one type."""

    resource_type: str
    is_literal: bool
    """Whether they are the resources' own ids. Otherwise they are identifiers, such as record numbers."""
    system: str | None

    @classmethod
    def from_ingest(cls, ingest_run: Run, resource_type: str, system: str | None) -> Self:
        """Use literal references only if every stay is from a FHIR source, and `system` is None.

        On a server, another kind of id could be that of another patient. Raises BedwatchError if `system` is no URI.
        """
        if system is not None and not _URI.fullmatch(system):
            raise BedwatchError(f"the system '{system}' is not a URI, such as https://hospital.example/mrn")
        stay_sources = [
            source
            for source in ingest_run.study["sources"].values()
            if source.get("own_stays")
            or source["format"].startswith("physionet")
            or any(table["holds"] == "stays" for table in source.get("tables", {}).values())
        ]
        is_fhir = all(source.get("type_field") == "resourceType" for source in stay_sources)
        return cls(resource_type, is_fhir and system is None, system)

    def build_reference(self, source_id: str, hospital_id: str) -> Element:
        if self.is_literal and _FHIR_ID.fullmatch(source_id):
            return {"reference": f"{self.resource_type}/{source_id}"}
        identifier = {"system": self.system} if self.system else {"assigner": {"display": hospital_id}}
        return {"type": self.resource_type, "identifier": identifier | {"value": source_id}}


class AssessmentBuilder:
    def __init__(self, score_run: Run, patient_format: ReferenceFormat, stay_format: ReferenceFormat) -> None:
        """`score_run` is the last run of `score` for the model whose rows will be converted."""
        self._patient_format, self._stay_format = patient_format, stay_format
        target = Target(**score_run.counts["target"])
        labels = {name: rule["label"] for name, rule in score_run.study["outcomes"].items()} | {DEATH: "Death"}
        self._horizon = timedelta(hours=target.horizon_hours) if target.horizon_hours else None
        period = f"within {target.horizon_hours:g} hours" if target.horizon_hours else "during this stay"
        self._outcome = {"text": f"{' or '.join(labels.get(name, name) for name in target.outcomes)} {period}"}

    def build_resource(self, score: dict[str, Any]) -> Element:
        """Convert a row of `scores`. FHIR has no nulls, so an element without a value is omitted."""
        model, hospital_id, scored_for = score["model"], score["hospital_id"], score["scored_for"]
        key = json.dumps([model, hospital_id, score["stay_id"], round(score["hours"] * 3600)])
        # R4 defines this element as a percentage.
        prediction = {"outcome": self._outcome, "probabilityDecimal": round(100 * score["risk"], 6)}
        if score["alert"]:
            prediction["qualitativeRisk"] = {"text": "At or above the alert threshold"}
        if scored_for and self._horizon:
            prediction["whenPeriod"] = {
                "start": scored_for.isoformat(),
                "end": (scored_for + self._horizon).isoformat(),
            }
        return {
            "resourceType": "RiskAssessment",
            "id": hashlib.sha256(key.encode()).hexdigest()[:32],
            "status": "preliminary" if score.get("is_provisional") else "final",
            "method": {"coding": [{"system": MODEL_SYSTEM, "version": score["model_version"], "code": model}]},
            "subject": self._patient_format.build_reference(score["patient_id"], hospital_id),
            "encounter": self._stay_format.build_reference(score["stay_id"], hospital_id),
            **({"occurrenceDateTime": scored_for.isoformat()} if scored_for else {}),
            "prediction": [prediction],
            "note": [{"text": f"Hour {score['hours']:g} of the stay. The probability is a percentage."}],
        }
