# MIMIC-IV's own tables, `hosp` and `icu`, from version 2. A stay is a hospital admission.
format: tables
tables:
  admissions:
    holds: stays
    lookups:
      - {table: patients, key: subject_id, columns: [gender, anchor_age, anchor_year]}
    stay: hadm_id
    patient: subject_id
    start: admittime
    # Some deaths have a `dischtime` at the start of their day, hours before the last measurements.
    end: [deathtime, dischtime]
    age: {years: anchor_age}
    age_in_year: anchor_year
    sex: gender
    race: race
    disposition: discharge_location
    died: {hospital_expire_flag: ^1$}
    survived: {hospital_expire_flag: ^0$}
    died_at: deathtime
    transferred: {discharge_location: ^acute hospital}

  transfers:
    holds: locations
    <<: &in_the_stay {stay: hadm_id, beyond_stays: true}
    only: {hadm_id: ., careunit: .}
    start: intime
    unit: careunit
    care:
      column: careunit
      settings:
        unknown: unknown
        nicu: neonatal intensive
        icu: intensive care|icu\b|coronary care
        other: emergency|pacu
        ward: .

  # Results from the emergency department have no `hadm_id`.
  labevents:
    holds: measurements
    <<: &results
      stay: hadm_id
      beyond_stays: true
      observed: charttime
      available: storetime
      code: itemid
      value: [valuenum, value]
      unit: valueuom
      codes: {extends: mimic_items}
      default_units: {etco2: mmHg, glucose: mg/dL}
    patient: subject_id
    # A result beyond the assay's range, such as <0.2, is only in `comments`.
    parts: {comments: '^(?P<bound>[<>] ?\d+(\.\d+)?)\W*$'}
    value: [valuenum, bound, value]
    optional_columns: [comments]

  chartevents:
    holds: measurements
    <<: *results
    optional: true

  outputevents:
    holds: measurements
    <<: *results
    optional: true
    value: value
    codes: {urine_output: ^2265(57|58|59|60|61|63|64|65|67|84)$}

  # Scheduled orders. As-needed orders and titrated infusions have no `doses_per_24_hrs`, and may never be given.
  prescriptions:
    holds: drug_orders
    <<: *in_the_stay
    optional: true
    only: {doses_per_24_hrs: .}
    unless: {drug_type: ^base$}
    drug: drug
    route: route
    start: starttime
    stop: stoptime
    ongoing: {drug: .}

  inputevents:
    holds: drug_orders
    <<: *in_the_stay
    optional: true
    lookups:
      - {table: d_items, key: itemid, columns: [label]}
    unless: {statusdescription: ^rewritten$}
    drug: label
    start: starttime
    stop: endtime
    available: storetime
    ongoing: {itemid: .}
    order_id: orderid
    rate: rate
    rate_unit: rateuom

  procedureevents:
    holds: events
    <<: *in_the_stay
    optional: true
    observed: starttime
    code: itemid
    events: {culture: ^2254(01|37|44|51|54)$}

  microbiologyevents:
    holds: events
    <<: *in_the_stay
    optional: true
    patient: subject_id
    observed: [charttime, chartdate]
    code: test_name
    events: {culture: culture}
