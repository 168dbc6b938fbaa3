# The Medical Event Data Standard, with the codes of its MIMIC-IV conversion. MEDS leaves codes to each dataset.
format: meds
ignore: [subject_splits, d_labitems]
stay_codes:
  admission: ^HOSPITAL_ADMISSION
  discharge: ^HOSPITAL_DISCHARGE
  birth: ^MEDS_BIRTH
  death: ^MEDS_DEATH
  sex: ^(GENDER|SEX)//
  race: ^RACE//
tables:
  stays:
    holds: stays
    stay: stay_id
    patient: subject_id
    start: admitted
    end: discharged
    birth: birth
    sex: sex
    sexes: {female: //f(emale)?$, male: //m(ale)?$}
    race: race
    disposition: discharge
    died: {discharge: //(died|expired)}
    death_record: death
    transferred: {discharge: //acute hospital}
    outcome_unknown: {discharge: //unk$}

  # Charted vitals share this prefix. LAB//RESULT rows are timed when they were stored; other results take the delay.
  results:
    holds: measurements
    only: {code: ^(LAB|LOINC)/(?!/SPECIMEN_COLLECTED//)}
    parts: {code: "^(LAB//(RESULT//)?)?(?P<item>(LOINC/)?[^/]+)(//(?P<item_unit>.*))?"}
    timed_when_reported: {code: ^LAB//RESULT//}
    <<: &in_the_stay {stay: stay_id, beyond_stays: true}
    observed: time
    code: item
    value: [numeric_value, text_value]
    unit: [item_unit, unit]
    standard_codes: true
    default_units: {etco2: mmHg, glucose: mg/dL}
    codes: {extends: mimic_items}

  urine:
    holds: measurements
    only: {code: ^SUBJECT_FLUID_OUTPUT//}
    parts: {code: "//(?P<item>[^/]+)(//(?P<item_unit>.*))?"}
    <<: *in_the_stay
    observed: time
    code: item
    value: numeric_value
    unit: [item_unit, unit]
    codes: {urine_output: ^2265(57|58|59|60|61|63|64|65|67|84)$}

  cultures:
    holds: events
    only: {code: ^PROCEDURE//START//}
    <<: *in_the_stay
    observed: time
    code: code
    events: {culture: //2254(01|37|44|51|54)$}

  moves:
    holds: locations
    only: {code: ^TRANSFER_TO//}
    <<: *in_the_stay
    parts: {code: "^TRANSFER_TO//([^/]*//)?(?P<care_unit>.+)"}
    start: time
    unit: care_unit
    care:
      column: code
      settings:
        unknown: //discharge//|unknown
        nicu: neonatal intensive
        icu: intensive care|icu\b|coronary care
        other: emergency|pacu
        ward: .

  doses:
    holds: drug_orders
    # MEDICATION//drug//action, which later conversions follow with the NDC.
    only: {code: "^MEDICATION//(?!START//|STOP//).*//((Delayed|Partial) )?(Administered|(Re)?started|Applied)"}
    parts: {code: "//(?P<drug>.*?)//"}
    <<: *in_the_stay
    drug: drug
    start: time

  infusions:
    holds: drug_orders
    only: {code: ^INFUSION_(START|END)//}
    parts: {code: "//(?P<itemid>[^/]+)"}
    lookups:
      - {table: d_items, key: itemid, columns: [label], optional: true}
      - {table: codes, key: code, columns: [description], only: {code: ^INFUSION_}, optional: true,
         optional_columns: [description]}
    <<: *in_the_stay
    drug: [label, description]
    start: time
    ongoing: {code: .}
    is_stop: {code: ^INFUSION_END}
    order_id: order_id
    rate: numeric_value
    rate_unit: unit
