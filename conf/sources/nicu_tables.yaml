# The clinical tables that `bedwatch simulate nicu` writes beside its monitor files.
format: tables
tables:
  infants:
    holds: stays
    hospital: hospital_id
    stay: stay_id
    patient: patient_id
    start: admitted_at
    end: discharged_at
    age: {hours: age_hours}
    sex: sex
    race: race
    gestation_weeks: gestation_weeks
    birth_weight_g: birth_weight_g
    disposition: disposition
    died: {disposition: ^(died|expired)}
    transferred: {disposition: ^transfer}
    unit: unit
    bed: bed
    optional_columns: [age_hours, race, unit, bed]

  observations:
    holds: measurements
    hospital: hospital_id
    stay: stay_id
    observed: observed_at
    available: reported_at
    code: name
    value: value
    unit: unit
    codes:
      temperature: ^temperature$
      base_excess: ^base excess$
      respiratory_support: ^respiratory support$
      fio2: ^fio2$
      platelets: ^platelets$
    events:
      blood_culture: ^blood culture

  medications:
    holds: drug_orders
    hospital: hospital_id
    stay: stay_id
    drug: drug
    start: started_at
    stop: stopped_at
    available: started_at
    ongoing: {drug: .}
