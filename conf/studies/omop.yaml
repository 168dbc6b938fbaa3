# Death in hospital, from tables in the OMOP Common Data Model.
extends: hospital
name: omop
sources:
  ehr: {extends: omop}
models:
  sofa: {}
  news2: {}
