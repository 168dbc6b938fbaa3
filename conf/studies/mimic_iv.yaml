# Death in hospital, from MIMIC-IV's own tables.
extends: hospital
name: mimic_iv
sources:
  ehr: {extends: mimic_iv}
models:
  sofa: {}
  news2: {}
