# Death in hospital, from events in the Medical Event Data Standard.
extends: hospital
name: meds
sources:
  ehr: {extends: meds}
models:
  sofa: {}
  news2: {}
