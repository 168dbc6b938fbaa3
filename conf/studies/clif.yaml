# Death in hospital, from tables in the Common Longitudinal ICU data Format.
extends: hospital
name: clif
sources:
  ehr: {extends: clif}
models:
  sofa: {}
  news2: {}
