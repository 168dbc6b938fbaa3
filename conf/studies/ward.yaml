# CPR, unplanned transfer to intensive care or death within 6 hours on children's wards, as in Jeon et al. 2024.
name: ward
sources:
  ehr: {extends: ward_tables}
cohort: {under_years: 18}
outcomes:
  cpr: {label: CPR, events: [cpr], hours_after_sign: 6}
  icu_transfer: {label: unplanned ICU transfer, events: [unplanned_icu_transfer]}
split: {test_share: 0.2}
protocols: [prospective, published]
models:
  ward_ann: {}
  pews: {}
