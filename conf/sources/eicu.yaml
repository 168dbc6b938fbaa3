# The eICU Collaborative Research Database, and its demo. A stay is a unit stay, with the hospital stay's outcome.
format: tables
tables:
  patient:
    holds: stays
    offsets: minutes
    hospital: hospitalid
    stay: patientunitstayid
    patient: uniquepid
    end: unitdischargeoffset
    age: {years: age}
    sex: gender
    race: ethnicity
    unit_type: unittype
    unit: [wardid, unittype]
    disposition: hospitaldischargestatus
    # A death in the unit with a discharge alive from the hospital is a contradiction, and so an unknown outcome.
    died: {hospitaldischargestatus: ^expired, unitdischargestatus: ^expired, unitdischargelocation: ^death}
    survived: {hospitaldischargestatus: ^alive}
    optional_columns: [unitdischargestatus, wardid]
    died_at: hospitaldischargeoffset
    transferred: {unitdischargelocation: ^other hospital}

  lab:
    holds: measurements
    <<: &in_the_hospital_stay {stay: patientunitstayid, offsets: minutes, beyond_stays: true}
    observed: labresultoffset
    available: labresultrevisedoffset
    code: labname
    value: [labresult, labresulttext]
    unit: labmeasurenamesystem
    # A blood gas's temperature is its correction, not a reading.
    unless: {labname: ^temperature$}
    standard_codes: true
    negated: {labname: ^base deficit$}
    codes:
      base_excess: ^base deficit$
      peak_inspiratory_pressure: ^peak airway/pressure$
      glucose: ^bedside glucose$
      platelets: ^platelets x 1000$
      white_cells: ^wbc x 1000$
      sao2: ^o2 sat \(%\)$

  vitalaperiodic:
    holds: measurements
    <<: *in_the_hospital_stay
    observed: observationoffset
    columns:
      noninvasivesystolic: systolic_pressure
      noninvasivediastolic: diastolic_pressure
      noninvasivemean: mean_pressure

  # Medians over five minutes. The small demo lacks this table and the next.
  vitalperiodic:
    holds: measurements
    <<: *in_the_hospital_stay
    optional: true
    observed: observationoffset
    blanks: {heartrate: ^0$, respiration: ^0$, etco2: ^0$}
    columns:
      temperature: temperature
      sao2: spo2
      heartrate: heart_rate
      respiration: respiratory_rate
      etco2: [etco2, mmHg]
      systemicsystolic: systolic_pressure
      systemicdiastolic: diastolic_pressure
      systemicmean: mean_pressure

  nursecharting:
    holds: measurements
    <<: *in_the_hospital_stay
    optional: true
    observed: nursingchartoffset
    available: nursingchartentryoffset
    # Some rows have their name in the label.
    blanks: {nursingchartcelltypevalname: ^value$}
    code: [nursingchartcelltypevalname, nursingchartcelltypevallabel]
    optional_columns: [nursingchartcelltypevallabel]
    default_units: {glucose: mg/dL}
    value: nursingchartvalue
    codes:
      heart_rate: ^(heart rate|pulse)$
      respiratory_rate: ^respiratory rate$
      spo2: ^(o2 saturation|spo2)$
      systolic_pressure: ^(non-)?invasive bp systolic$
      diastolic_pressure: ^(non-)?invasive bp diastolic$
      mean_pressure: ^((non-)?invasive bp mean|(arterial line )?map \(mmhg\))$
      temperature: ^temperature \([cf]\)$
      coma_score: ^(gcs total|score \(glasgow coma scale\))$
      glucose: ^bedside glucose$

  respiratorycharting:
    holds: measurements
    <<: *in_the_hospital_stay
    optional: true
    observed: respchartoffset
    available: respchartentryoffset
    code: respchartvaluelabel
    value: respchartvalue
    default_units: {peep: cmH2O, cpap: cmH2O, peak_inspiratory_pressure: cmH2O, mean_airway_pressure: cmH2O}
    blanks: {respchartvalue: ^other}
    codes:
      respiratory_support: ^o2 device$
      oxygen_flow: ^(lpm o2|oxygen flow rate)$
      mean_airway_pressure: ^mean airway pressure$
      fio2: ^(fio2( \(%\))?|o2 percentage)$
      peep: ^peep(/cpap)?$
      cpap: ^cpap$
      peak_inspiratory_pressure: ^peak insp\. pressure$
      respiratory_rate: ^total rr$
      spo2: ^sao2$

  medication:
    holds: drug_orders
    <<: *in_the_hospital_stay
    optional: true
    # `drugordercancelled` is not read: it is known only once the order has stopped.
    unless: {prn: ^yes}
    blanks: {drugstopoffset: ^0$}
    drug: drugname
    drug_code: drughiclseqno
    route: routeadmin
    optional_columns: [drughiclseqno, routeadmin]
    start: drugstartoffset
    stop: drugstopoffset
    available: [drugorderoffset, drugstartoffset]
    ongoing: {frequency: ^(?!.*(once|one|1xonly|x1|stk|pyxis|call))}

  # A rate is charted about hourly, and each row counts as an hour.
  infusiondrug:
    holds: drug_orders
    <<: *in_the_hospital_stay
    optional: true
    only: {drugrate: "^[0-9.]*[1-9]"}
    drug: drugname
    start: infusionoffset
    parts: {drugname: '\((?P<unit>[^()]+)\)\s*$'}
    rate: drugrate
    rate_unit: unit

  intakeoutput:
    holds: measurements
    <<: *in_the_hospital_stay
    optional: true
    observed: intakeoutputoffset
    available: intakeoutputentryoffset
    code: celllabel
    value: cellvaluenumeric
    default_units: {urine_output: mL}
    codes: {urine_output: ^urine$}

  microlab:
    holds: events
    <<: *in_the_hospital_stay
    optional: true
    observed: culturetakenoffset
    code: culturesite
    events: {culture: .}
