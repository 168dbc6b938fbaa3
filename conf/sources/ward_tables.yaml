# The tables that `bedwatch simulate ward` writes.
format: tables
tables:
  admissions:
    holds: stays
    hospital: hospital_id
    stay: stay_id
    patient: patient_id
    start: admitted_at
    end: discharged_at
    age: {days: age_days}
    sex: sex
    disposition: disposition
    died: {disposition: ^(died|expired)}
    transferred: {disposition: ^transfer}

  locations:
    holds: locations
    hospital: hospital_id
    stay: stay_id
    start: entered_at
    care:
      column: unit
      settings:
        nicu: \bnicu\b|neonatal intensive
        icu: \b[a-z]{0,2}icu\b|intensive|critical care
        other: emergency|\b(ed|er|a&e|pacu)\b|theatre|operating|recovery
        ward: .
    planned: {planned: ^(1|y|yes|true)$}
    bed: bed
    optional_columns: [planned, bed]

  vitals:
    holds: measurements
    hospital: hospital_id
    stay: stay_id
    observed: observed_at
    available: charted_at
    code: name
    value: value
    unit: unit
    codes:
      systolic_pressure: ^(sbp|systolic( blood)? pressure)$
      diastolic_pressure: ^(dbp|diastolic( blood)? pressure)$
      systolic_pressure/diastolic_pressure: ^(bp|blood pressure)$
      heart_rate: ^(hr|heart rate|pulse)$
      respiratory_rate: ^(rr|respiratory rate)$
      temperature: ^(temp|temperature)$
      spo2: ^(spo2|oxygen saturation)$

  events:
    holds: events
    hospital: hospital_id
    stay: stay_id
    observed: occurred_at
    code: event
    events:
      cpr: ^(cpr|cardiopulmonary resuscitation)$
