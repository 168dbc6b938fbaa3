# The Common Longitudinal ICU data Format, version 2. A stay is a hospitalization, at the hospital where it began.
format: tables
ignore: [clif_patient_procedures, clif_patient_diagnosis]
tables:
  clif_hospitalization:
    holds: stays
    lookups:
      - {table: clif_patient, key: patient_id, columns: [sex_category, race_category, death_dttm]}
      - {table: clif_adt, key: hospitalization_id, columns: [hospital_id], first_by: in_dttm}
    hospital: hospital_id
    stay: hospitalization_id
    patient: patient_id
    start: admission_dttm
    end: discharge_dttm
    age: {years: age_at_admission}
    sex: sex_category
    race: race_category
    disposition: discharge_category
    died: {discharge_category: ^expired}
    death_record: death_dttm
    transferred: {discharge_category: ^acute.care.hosp}
    outcome_unknown: {discharge_category: ^missing}
    still_admitted: {discharge_category: ^still.admitted}

  clif_adt:
    holds: locations
    <<: &in_the_stay {stay: hospitalization_id, beyond_stays: true}
    start: in_dttm
    unit: [location_name, location_category]
    optional_columns: [location_name]
    care:
      column: location_category
      settings: {icu: ^icu$, ward: ^(ward|stepdown)$, other: .}

  clif_vitals:
    holds: measurements
    <<: *in_the_stay
    observed: recorded_dttm
    code: vital_category
    value: vital_value
    standard_codes: true
    codes: {weight: ^weight_kg$, height: ^height_cm$}
    default_units: {weight: kg, height: cm}

  clif_labs:
    holds: measurements
    <<: *in_the_stay
    observed: [lab_collect_dttm, lab_order_dttm]
    available: lab_result_dttm
    code: lab_category
    value: [lab_value_numeric, lab_value]
    unit: reference_unit
    specimen: lab_specimen_category
    optional_columns: [lab_value_numeric, lab_specimen_category]
    standard_codes: true

  clif_patient_assessments:
    holds: measurements
    <<: *in_the_stay
    optional: true
    observed: recorded_dttm
    code: assessment_category
    value: numerical_value
    codes: {coma_score: ^gcs_total$}

  clif_respiratory_support:
    holds: measurements
    <<: *in_the_stay
    optional: true
    observed: recorded_dttm
    columns:
      fio2_set: fio2
      peep_set: [peep, cmH2O]
      peak_inspiratory_pressure_obs: [peak_inspiratory_pressure, cmH2O]
      mean_airway_pressure_obs: [mean_airway_pressure, cmH2O]
      device_category: respiratory_support
      lpm_set: oxygen_flow
    optional_columns: [mean_airway_pressure_obs, device_category, lpm_set]

  # Each row shows the therapy, whatever its settings.
  clif_crrt_therapy:
    holds: measurements
    <<: *in_the_stay
    optional: true
    parts: {file_path: (?P<therapy>crrt)}
    observed: recorded_dttm
    code: therapy
    value: therapy
    codes: {renal_replacement: .}

  clif_microbiology_culture:
    holds: events
    <<: *in_the_stay
    optional: true
    observed: [collect_dttm, order_dttm]
    code: fluid_category
    events: {culture: .}

  clif_medication_admin_continuous:
    holds: drug_orders
    <<: *in_the_stay
    optional: true
    drug: med_category
    start: admin_dttm
    ongoing: {med_category: .}
    is_stop: {mar_action_category: ^stop, med_dose: '^0+([.,]0*)?$'}
    order_id: med_order_id
    route: med_route_category
    rate: med_dose
    rate_unit: med_dose_unit
    optional_columns: [med_order_id, med_route_category, med_dose_unit]

  clif_medication_admin_intermittent:
    holds: drug_orders
    <<: *in_the_stay
    optional: true
    unless: {mar_action_category: not.given}
    drug: med_category
    start: admin_dttm
    route: med_route_category
    optional_columns: [med_route_category]
