# Death in hospital, from the eICU Collaborative Research Database.
extends: hospital
name: eicu
sources:
  ehr: {extends: eicu}
external_scores:
  # The unit's own prediction, from the worst values of the first day. Its table does not say when it was computed.
  apache_iva:
    path: apachepatientresult
    optional: true
    stay: patientunitstayid
    at_hours: 24
    score: predictedhospitalmortality
    scale: probability
    only: {apacheversion: ^IVa$}
    blanks: {predictedhospitalmortality: ^-1(\.0*)?$}
    outcomes: [death]
models:
  ensemble: {}
  sofa: {}
  news2: {}
