# Children in intensive care, from extracts in the Health Facts layout, as in Patel et al. 2022.
name: picu
sources:
  ehr:
    extends: health_facts
    tables:
      # Health Facts has no beds. A table of moves adds them to the census, and changes no feature.
      bed_moves: {holds: locations, optional: true, stay: encounter_id, start: entered_at, unit: unit, bed: bed}
cohort: {under_years: 22, icu_care: true, exclude_nicu: true}
periods:
  hours: 6
  variables:
    [systolic_pressure, diastolic_pressure, heart_rate, respiratory_rate, temperature, coma_score,
     ph, pco2, po2, bicarbonate, base_excess, lactate, venous_lactate, sodium, potassium, chloride, calcium,
     ionised_calcium, glucose, bun, creatinine, albumin, total_protein, alt, ast, bilirubin, direct_bilirubin,
     indirect_bilirubin, white_cells, platelets, haemoglobin, haematocrit, ptt, pt, inr, fibrinogen]
protocols: [prospective, published]
models:
  ensemble: {}
  cim: {}
  phoenix: {}
  psofa: {}
  pelod2: {}
  pim3: {}
