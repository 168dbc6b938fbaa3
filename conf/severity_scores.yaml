# Severity scores, and the stages of acute kidney injury. docs/severity.md gives their sources, and
# lib/bedwatch/clinical/rules.py the meaning of each key. Values are in the units of variables.yaml.

drugs:
  dobutamine: [dobutamine]
  dopamine: [dopamine]
  epinephrine: [epinephrine, adrenaline]
  milrinone: [milrinone]
  norepinephrine: [norepinephrine, noradrenaline]
  phenylephrine: [phenylephrine]
  vasopressin: [vasopressin]
  steroids: [dexamethasone, hydrocortisone, methylprednisolone]

default_carry_hours: 6
carry_hours:
  diastolic_pressure: 0.1
  cuff_diastolic_pressure: 0.1
  weight: &unlimited 500000
  dopamine_rate: *unlimited
  dopamine_absolute_rate: *unlimited
  epinephrine_rate: *unlimited
  epinephrine_absolute_rate: *unlimited
  norepinephrine_rate: *unlimited
  norepinephrine_absolute_rate: *unlimited

expressions:
  inspired_oxygen: coalesce(fio2, 0.21 if respiratory_support == 0 else None)
  is_ventilated: >
    coalesce(respiratory_support >= 2,
             max(invasive_ventilation, mechanical_ventilation, peep, cpap, peak_inspiratory_pressure) > 0)

inputs:
  # Breathing
  respiratory_rate: {samples: [respiratory_rate], fallbacks: [[monitor_respiratory_rate]]}
  po2: {samples: [po2], worst: low}
  pco2: {samples: [pco2]}
  spo2: {samples: [spo2, monitor_spo2], worst: low}
  fio2: {samples: [fio2, {at: respiratory_support, value: 0.21 if respiratory_support == 0 else None}]}
  pf_ratio: {samples: [{at: po2, value: po2 / inspired_oxygen}], worst: low}
  ventilated_pf_ratio: {samples: [{at: po2, value: po2 / inspired_oxygen if is_ventilated else None}], worst: low, needed: "0"}
  sf_ratio:
    samples: [{at: spo2, value: spo2 / inspired_oxygen if spo2 <= 97 else None}]
    worst: low
    needed: missing(pf_ratio)
  ventilated_sf_ratio:
    samples: [{at: spo2, value: spo2 / inspired_oxygen if spo2 <= 97 and is_ventilated else None}]
    worst: low
    needed: "0"
  invasive_ventilation:
    samples: [{at: respiratory_support, value: respiratory_support == 3}, invasive_ventilation, mechanical_ventilation]
  ventilation:
    samples:
      - {at: respiratory_support, value: respiratory_support >= 2}
      - invasive_ventilation
      - mechanical_ventilation
      - {at: peep, value: peep > 0}
      - {at: cpap, value: cpap > 0}
      - {at: peak_inspiratory_pressure, value: peak_inspiratory_pressure > 0}
  oxygen:
    samples:
      - {at: respiratory_support, value: respiratory_support > 0}
      - {at: fio2, value: fio2 > 0.21}
      - {at: oxygen_flow, value: oxygen_flow > 0}
  hypercapnic_failure: {samples: [hypercapnic_failure], window: &latest {select: last, hours: *unlimited}, needed: "0"}

  # Circulation
  heart_rate: {samples: [heart_rate], fallbacks: [[monitor_heart_rate]]}
  systolic_pressure: {samples: [systolic_pressure, cuff_systolic_pressure], worst: low}
  mean_pressure:
    samples: [mean_pressure, cuff_mean_pressure, monitor_mean_pressure, monitor_cuff_mean_pressure]
    fallbacks:
      - - &calculated {at: systolic_pressure, value: (systolic_pressure + 2 * diastolic_pressure) / 3}
        - &calculated_by_cuff {at: cuff_systolic_pressure, value: (cuff_systolic_pressure + 2 * cuff_diastolic_pressure) / 3}
    worst: low
  preferred_mean_pressure:
    samples: [mean_pressure, monitor_mean_pressure]
    fallbacks: [[*calculated], [cuff_mean_pressure, monitor_cuff_mean_pressure], [*calculated_by_cuff]]
    worst: low
  lactate: {samples: [lactate, venous_lactate]}
  base_excess: {samples: [base_excess], worst: low}
  dobutamine: {samples: [dobutamine]}
  dopamine: {samples: [dopamine]}
  epinephrine: {samples: [epinephrine]}
  norepinephrine: {samples: [norepinephrine]}
  steroids: {samples: [steroids], window: &day {select: worst, hours: 24}}
  # An infusion that runs when the window starts has the last rate before it.
  dopamine_rate:
    samples:
      - dopamine_rate
      - {at: dopamine_absolute_rate, value: dopamine_absolute_rate / weight}
      - {at: window_start, value: dopamine_rate if dopamine else None}
      - {at: window_start, value: dopamine_absolute_rate / weight if dopamine else None}
    needed: dopamine
  epinephrine_rate:
    samples:
      - epinephrine_rate
      - {at: epinephrine_absolute_rate, value: epinephrine_absolute_rate / weight}
      - {at: window_start, value: epinephrine_rate if epinephrine else None}
      - {at: window_start, value: epinephrine_absolute_rate / weight if epinephrine else None}
    needed: epinephrine
  norepinephrine_rate:
    samples:
      - norepinephrine_rate
      - {at: norepinephrine_absolute_rate, value: norepinephrine_absolute_rate / weight}
      - {at: window_start, value: norepinephrine_rate if norepinephrine else None}
      - {at: window_start, value: norepinephrine_absolute_rate / weight if norepinephrine else None}
    needed: norepinephrine
  vasoactive_count:
    samples: [{at: now, value: dobutamine + dopamine + epinephrine + milrinone + norepinephrine + vasopressin}]
  inotrope_count:
    samples:
      - {at: now, value: dobutamine + dopamine + epinephrine + milrinone + norepinephrine + vasopressin + phenylephrine}

  # Blood, liver and kidneys
  platelets: {samples: [platelets], worst: low}
  white_cells: {samples: [white_cells], worst: low}
  inr: {samples: [inr]}
  d_dimer: {samples: [d_dimer]}
  fibrinogen: {samples: [fibrinogen], worst: low}
  bilirubin: {samples: [bilirubin]}
  creatinine: {samples: [creatinine]}
  urine_rate: {samples: [urine_output], window: {select: hourly_rate, hours: 24, min_fraction: 0.75}}
  urine_rate_6h: {samples: [urine_output], window: {select: hourly_rate, hours: 6}}
  urine_rate_12h: {samples: [urine_output], window: {select: hourly_rate, hours: 12}}
  urine_rate_24h: {samples: [urine_output], window: {select: hourly_rate, hours: 24}}
  lowest_creatinine_48h: {samples: [creatinine], worst: low, window: {select: worst, hours: 48}}
  baseline_creatinine: {samples: [creatinine], worst: low, window: {select: worst, hours: 168}}
  renal_replacement: {samples: [renal_replacement]}

  # Brain
  coma_score: {samples: [coma_score], worst: low}
  fixed_pupils: {samples: [fixed_pupils]}
  altered_consciousness: {samples: [altered_consciousness, {at: coma_score, value: coma_score < 15}]}

  # Others
  temperature: {samples: [temperature]}
  weight: {samples: [weight], window: *latest}
  height: {samples: [height], window: *latest}
  elective_admission: {samples: [elective_admission], window: &first {select: first, hours: *unlimited}}
  procedure_recovery: {samples: [procedure_recovery], window: *first}
  diagnosis_risk: {samples: [diagnosis_risk], window: &ever {select: worst, hours: *unlimited}}

scores:
  phoenix:
    label: Phoenix
    age_years: [0, 18]
    min_postmenstrual_weeks: 37
    age_bands_months: &bands [1, 12, 24, 60, 144]
    window: {select: last, hours: 6}
    windows:
      coma_score: {select: last, hours: 12}
      platelets: &last_of_day {select: last, hours: 24}
      inr: *last_of_day
      d_dimer: *last_of_day
      fibrinogen: *last_of_day
    dose_hours: 12
    expressions:
      # A ratio is void once the FiO2 is newer than its numerator.
      pf: po2 / fio2 if fio2_age_hours >= po2_age_hours else None
      sf: spo2 / fio2 if fio2_age_hours >= spo2_age_hours and spo2 <= 97 else None
      is_supported: oxygen or ventilation or invasive_ventilation
    organs:
      respiratory:
        max:
          - {value: pf if is_supported else None, below: [400]}
          - {value: sf if is_supported else None, below: [292]}
          - {value: pf if invasive_ventilation else None, below: [200, 100], points: [2, 3]}
          - {value: sf if invasive_ventilation else None, below: [220, 148], points: [2, 3]}
      cardiovascular:
        sum:
          - {value: vasoactive_count, at_least: [1, 2]}
          - {value: lactate, at_least: [5, 11]}
          - {value: preferred_mean_pressure, below: [[31, 17], [39, 25], [44, 31], [45, 32], [49, 36], [52, 38]]}
      haematological:
        sum:
          - {value: platelets, below: [100]}
          - {value: inr, above: [1.3]}
          - {value: d_dimer, above: [2]}
          - {value: fibrinogen, below: [100]}
        max_points: 2
      neurological:
        max:
          - {value: coma_score, at_most: [10]}
          - &fixed_pupils {value: fixed_pupils, at_least: [2], points: [2]}

  sofa:
    label: SOFA
    age_years: &adults [18, 200]
    window: *day
    organs:
      respiratory:
        max:
          - &pf_ratio {value: pf_ratio, below: [400, 300]}
          - &ventilated_pf_ratio {value: ventilated_pf_ratio, below: [200, 100], points: [3, 4]}
      cardiovascular:
        max:
          - {value: mean_pressure, below: [70]}
          # A drug whose rate is unknown has its lowest grade.
          - &vasopressors
            max:
              - {value: dopamine or dobutamine, above: [0], points: [2]}
              - {value: epinephrine or norepinephrine, above: [0], points: [3]}
              - {value: dopamine_rate, above: [0, 5, 15], points: [2, 3, 4]}
              - {value: "max(epinephrine_rate, norepinephrine_rate)", above: [0, 0.1], points: [3, 4]}
      haematological: &platelets {value: platelets, below: [150, 100, 50, 20]}
      hepatic: &bilirubin {value: bilirubin, at_least: [1.2, 2, 6, 12]}
      renal:
        max:
          - {value: creatinine, at_least: &adult_creatinine [1.2, 2, 3.5, 5]}
          - {value: 24 * urine_rate, below: [500, 200], points: [3, 4]}
      neurological: &coma_score {value: coma_score, below: [15, 13, 10, 6]}

  psofa:
    label: pSOFA
    age_years: [0, 22]
    age_bands_months: [1, 12, 24, 60, 144, 216]
    window: *day
    organs:
      respiratory:
        max:
          - *pf_ratio
          - *ventilated_pf_ratio
          - {value: sf_ratio if missing(pf_ratio) else None, below: [292, 264]}
          - {value: ventilated_sf_ratio if missing(pf_ratio) else None, below: [221, 148], points: [3, 4]}
      cardiovascular:
        max:
          - {value: mean_pressure, below: [[46], [55], [60], [62], [65], [67], [70]]}
          - *vasopressors
      haematological: *platelets
      hepatic: *bilirubin
      renal:
        value: creatinine
        at_least:
          [[0.8, 1.0, 1.2, 1.6], [0.3, 0.5, 0.8, 1.2], [0.4, 0.6, 1.1, 1.5], [0.6, 0.9, 1.6, 2.3], [0.7, 1.1, 1.8, 2.6],
           [1.0, 1.7, 2.9, 4.2], *adult_creatinine]
      neurological: *coma_score

  nsofa:
    label: nSOFA
    age_years: [0, 0.5]
    window: *latest
    organs:
      respiratory: {value: spo2 / fio2 if invasive_ventilation else None, below: [300, 200, 150, 100], points: [2, 4, 6, 8]}
      cardiovascular:
        sum:
          - {value: inotrope_count, at_least: [1, 2], points: [2, 3]}
          - {value: steroids}
      haematological: {value: platelets, below: [150, 100, 50]}

  pelod2:
    label: PELOD-2
    age_years: [0, 18]
    age_bands_months: *bands
    window: *day
    risk: 1 / (1 + exp(6.61 - 0.47 * points))
    organs:
      respiratory:
        sum:
          - {value: pf_ratio, at_most: [60], points: [2]}
          - {value: pco2, at_least: [59, 95], points: [1, 3]}
          - {value: invasive_ventilation, above: [0], points: [3]}
      cardiovascular:
        sum:
          - {value: lactate, at_least: [5, 11], points: [1, 4]}
          - value: mean_pressure
            below: [[46, 31, 17], [55, 39, 25], [60, 44, 31], [62, 46, 32], [65, 49, 36], [67, 52, 38]]
            points: [2, 3, 6]
      haematological:
        sum:
          - {value: white_cells, at_most: [2], points: [2]}
          - {value: platelets, below: [142, 77]}
      # In umol/L, by the factor of variables.yaml.
      renal: {value: creatinine / 0.011312, at_least: [[70], [23], [35], [51], [59], [93]], points: [2]}
      neurological:
        sum:
          - {value: coma_score, at_most: [10, 4], points: [1, 4]}
          - {<<: *fixed_pupils, points: [5]}

  # Its points are the log odds of death.
  pim3:
    label: PIM3
    age_years: [0, 18]
    window: {select: first, hours: 1, around_icu_arrival: true}
    windows:
      ventilation: {select: worst, hours: 1, around_icu_arrival: true}
    is_integer: false
    risk: 1 / (1 + exp(-points))
    expressions:
      pressure: coalesce(systolic_pressure, 120)
    organs:
      respiratory:
        sum:
          - {value: ventilation, above: [0], points: [0.9763]}
          - {value: "0.4214 * coalesce(100 / pf_ratio, 0.23)"}
      cardiovascular:
        sum:
          - {value: -0.0431 * pressure + 0.1716 * pressure ** 2 / 1000}
          - {value: 0.0671 * abs(base_excess)}
      neurological: {<<: *fixed_pupils, points: [3.8233]}
      other:
        sum:
          - {value: "-1.7928"}
          - {value: elective_admission, above: [0], points: [-0.5378]}
          - {value: procedure_recovery, at_least: [1, 2, 3], points: [-1.2246, -0.8762, -1.5164]}
          - {value: diagnosis_risk, at_least: [1, 2, 3], points: [-2.1766, 1.0725, 1.6225]}

  qsofa:
    label: qSOFA
    age_years: *adults
    window: *last_of_day
    organs:
      respiratory: {value: respiratory_rate, at_least: [22]}
      cardiovascular: {value: systolic_pressure, at_most: [100]}
      neurological: {value: altered_consciousness, above: [0]}

  news2:
    label: NEWS2
    age_years: [16, 200]
    window: *last_of_day
    organs:
      respiratory:
        sum:
          - {value: round(respiratory_rate), at_most: [11, 8], points: [1, 3]}
          - {value: round(respiratory_rate), above: [20, 24], points: [2, 3]}
          - {value: None if hypercapnic_failure else round(spo2), at_most: [95, 93, 91]}
          - {value: round(spo2) if hypercapnic_failure else None, at_most: [87, 85, 83]}
          - {value: round(spo2) if hypercapnic_failure and oxygen else None, above: [92, 94, 96]}
          - {value: oxygen, above: [0], points: [2]}
      cardiovascular:
        sum:
          - {value: round(heart_rate), at_most: [50, 40], points: [1, 3]}
          - {value: round(heart_rate), above: [90, 110, 130]}
          - {value: round(systolic_pressure), at_most: [110, 100, 90]}
          - {value: round(systolic_pressure), above: [219], points: [3]}
      neurological: {value: altered_consciousness, above: [0], points: [3]}
      other:
        sum:
          - {value: "round(temperature, 1)", at_most: [36, 35], points: [1, 3]}
          - {value: "round(temperature, 1)", above: [38, 39]}

  # The stages of KDIGO, for the outcome `kdigo`, which evaluates them at each observation.
  kdigo:
    label: KDIGO
    window: &instant {select: worst, hours: 0}
    expressions:
      has_risen: &has_risen creatinine - lowest_creatinine_48h >= 0.3 or creatinine / baseline_creatinine >= 1.5
    organs:
      renal:
        max:
          - &creatinine_stages
            max:
              - {value: has_risen}
              - {value: creatinine / baseline_creatinine, at_least: [2, 3], points: [2, 3]}
              - {value: renal_replacement, above: [0], points: [3]}
          - {value: creatinine if has_risen else None, at_least: [4], points: [3]}
          # The bedside Schwartz estimate of the filtration rate, which is normally under 35 in the first weeks.
          - {value: 0.413 * height / creatinine if has_risen and 3 <= age_months < 216 else None, below: [35], points: [3]}
          - {value: urine_rate_6h / weight, below: [0.5]}
          - {value: urine_rate_12h / weight, below: [0.5], points: [2]}
          - {value: urine_rate_24h / weight, below: [0.3], points: [3]}
          - {value: urine_rate_12h, at_most: [0], points: [3]}

  neonatal_kdigo:
    label: neonatal KDIGO
    age_years: [0, 0.5]
    window: *instant
    windows: {baseline_creatinine: *ever}
    expressions: {has_risen: *has_risen}
    organs:
      renal:
        max:
          - *creatinine_stages
          - {value: creatinine if has_risen else None, at_least: [2.5], points: [3]}
          - {value: "urine_rate_24h / coalesce(weight, birth_weight_g / 1000)", at_most: [1, 0.5, 0.3]}
