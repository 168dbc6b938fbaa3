# Cerner Health Facts. Codes and care-setting ids differ between copies, so this matches on descriptions.
# Patterns are case-insensitive regular expressions; where several match, the first wins.
format: tables
ignore: [hf_d_patient_type, hf_d_hospital, hf_f_diagnosis, hf_d_diagnosis]

tables:
  hf_f_encounter:
    holds: stays
    lookups:
      - {table: hf_d_patient, key: patient_id, columns: [patient_sk, gender, race]}
      - {table: hf_d_dischg_disp, key: dischg_disp_id, by: discharge_disposition_id,
         columns: [dischg_disp_code, dischg_disp_code_desc]}
    hospital: hospital_id
    stay: encounter_id
    patient: patient_sk
    start: admitted_dt_tm
    end: discharged_dt_tm
    age: {years: age_in_years, months: age_in_months, weeks: age_in_weeks, days: age_in_days, hours: age_in_hours}
    sex: gender
    race: race
    disposition: dischg_disp_code_desc
    died: {dischg_disp_code_desc: ^expired, dischg_disp_code: ^(20|40|41|42)$}
    transferred: {dischg_disp_code_desc: transfer.*hospital}
    outcome_unknown: {dischg_disp_code_desc: "^(null|not mapped|unknown|still (a )?patient)"}

  hf_f_clinical_event:
    holds: measurements
    lookups:
      - {table: hf_d_event_code, key: event_code_id, columns: [event_code_desc]}
      - &units {table: hf_d_unit, key: unit_id, by: result_units_id, columns: [unit_display]}
    hospital: hospital_id
    stay: encounter_id
    observed: [event_end_dt_tm, event_start_dt_tm, performed_dt_tm]
    available: [event_end_dt_tm, event_start_dt_tm, performed_dt_tm, verified_dt_tm]
    optional_columns: [hospital_id, event_start_dt_tm]
    code: event_code_desc
    value: result_value_num
    unit: unit_display
    codes:
      heart_rate: ^(heart rate|pulse|pulse rate|peripheral pulse rate|apical heart rate)( monitored)?$
      respiratory_rate: ^(respiratory rate|respirations)( total)?$
      systolic_pressure: ^(systolic (blood pressure|bp)|(blood pressure|bp),? systolic)(,? (non-?)?invasive)?$
      diastolic_pressure: ^(diastolic (blood pressure|bp)|(blood pressure|bp),? diastolic)(,? (non-?)?invasive)?$
      systolic_pressure/diastolic_pressure: ^(blood pressure|bp)$
      temperature: ^(body )?temperature(,? (oral|axillary|rectal|tympanic|temporal artery|core))?$
      coma_score: ^(glasgow coma (score|scale)|gcs)( total)?( score)?$
      fio2: ^(fio2|fraction of inspired oxygen)$
      peep: ^(peep|positive end.expiratory pressure)( \(peep\))?$
      cpap: ^(cpap|continuous positive airway pressure)( \(cpap\))?$
      peak_inspiratory_pressure: ^(pip|peak inspiratory pressure)( \(pip\))?$
      spo2: ^(spo2|pulse oximetry)$
      urine_output: ^urine output$
      weight: ^weight$
      # `bedwatch simulate picu` charts these. A copy of Health Facts may name them otherwise, or lack them.
      respiratory_support: ^respiratory support level$
      fixed_pupils: ^fixed pupils$
      dopamine_rate: ^dopamine rate$
      epinephrine_rate: ^epinephrine rate$
      norepinephrine_rate: ^norepinephrine rate$
      elective_admission: ^elective admission$
      procedure_recovery: ^procedure recovery$
      diagnosis_risk: ^diagnosis risk tier$
    events: {culture: ^blood culture}

  hf_f_lab_procedure:
    holds: measurements
    lookups:
      - {table: hf_d_lab_procedure, key: lab_procedure_id, by: detail_lab_procedure_id, columns: [lab_procedure_name]}
      - {table: hf_d_caresetting, key: caresetting_id, by: lab_order_caresetting_id, columns: [caresetting_desc]}
      - *units
    hospital: hospital_id
    stay: encounter_id
    observed: [lab_drawn_dt_tm, lab_received_dt_tm, lab_ordered_dt_tm]
    available: [lab_performed_dt_tm, lab_verified_dt_tm, lab_completed_dt_tm]
    time_is_valid:
      lab_drawn_dt_tm: lab_drawn_tm_vld_flg
      lab_performed_dt_tm: lab_performed_tm_vld_flg
      lab_verified_dt_tm: lab_verified_tm_vld_flg
      lab_completed_dt_tm: lab_completed_tm_vld_flg
    optional_columns:
      [hospital_id, lab_received_dt_tm, lab_ordered_dt_tm, lab_performed_dt_tm, lab_completed_dt_tm,
       lab_drawn_tm_vld_flg, lab_performed_tm_vld_flg, lab_verified_tm_vld_flg, lab_completed_tm_vld_flg]
    code: lab_procedure_name
    value: numeric_result
    unit: unit_display
    # A trailing "serum", "plasma" or "blood" is allowed. Other specimens, such as urine, stay unmapped.
    code_suffix: "(,? (level|count|total|serum|plasma|serum/plasma|blood|whole blood))*"
    codes:
      ph: ^(arterial )?ph(,? arterial)?$
      pco2: ^(arterial )?pa?co2(,? arterial)?$
      po2: ^(pao2|arterial po2|po2,? arterial)$
      bicarbonate: ^(bicarbonate|hco3)(,? arterial)?$
      base_excess: ^base excess(,? arterial)?$
      venous_lactate: ^(venous lactate|(lactate|lactic acid),? venous)$
      lactate: ^(arterial )?(lactate|lactic acid)(,? arterial)?$
      sodium: ^sodium$
      potassium: ^potassium$
      chloride: ^chloride$
      ionised_calcium: ^(ioni[sz]ed calcium|calcium,? ioni[sz]ed)$
      calcium: ^(total )?calcium$
      glucose: ^glucose$
      bun: ^(bun|(blood )?urea nitrogen)$
      creatinine: ^creatinine$
      albumin: ^albumin$
      total_protein: ^(total protein|protein,? total)$
      alt: ^(alt|sgpt|alanine aminotransferase)( ?/ ?sgpt)?$
      ast: ^(ast|sgot|aspartate aminotransferase)( ?/ ?sgot)?$
      direct_bilirubin: ^(direct bilirubin|bilirubin,? (direct|conjugated))$
      indirect_bilirubin: ^(indirect bilirubin|bilirubin,? (indirect|unconjugated))$
      bilirubin: ^(total )?bilirubin$
      white_cells: ^(wbc|white blood cells?|leukocytes)$
      platelets: ^platelets?$
      haemoglobin: ^ha?emoglobin$
      haematocrit: ^ha?ematocrit$
      ptt: ^(a?ptt|(activated )?partial thromboplastin time)$
      pt: ^(pt|prothrombin time)$
      inr: ^(inr|international normali[sz]ed ratio)$
      fibrinogen: ^fibrinogen$
    events: {culture: '\bculture\b'}
    # There is no transfer table: an order's care setting gives the patient's location.
    care:
      column: caresetting_desc
      settings:
        unknown: ^(null|not mapped|unknown|care setting undefined)|laboratory|pharmacy|radiology
        nicu: \bnicu\b|(neonatal|newborn).*(intensive|\bicu\b)|(intensive|\bicu\b).*(neonatal|newborn|nursery)
        icu: intensive care|critical care|coronary care|\b[a-z]{0,2}icu\b
        ward: .

  hf_f_medication:
    holds: drug_orders
    lookups:
      - {table: hf_d_medication, key: medication_id, columns: [generic_name, route_description, dose_form_description],
         optional_columns: [route_description, dose_form_description]}
    hospital: hospital_id
    stay: encounter_id
    optional_columns: [hospital_id, med_discontinued_dt_tm, infusion_rate, frequency_id]
    drug: generic_name
    route: [route_description, dose_form_description]
    start: med_started_dt_tm
    stop: [med_stopped_dt_tm, med_discontinued_dt_tm]
    available: [med_entered_dt_tm, med_started_dt_tm]
    ongoing: {infusion_rate: "[1-9]", frequency_id: "^[1-9]"}
