# Death in hospital, from FHIR R4 resources in NDJSON.
extends: hospital
name: fhir
sources:
  ehr: {extends: fhir}
models:
  sofa: {}
  news2: {}
