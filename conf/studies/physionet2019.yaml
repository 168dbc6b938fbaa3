# Sepsis within 6 hours, every hour: PhysioNet/CinC Challenge 2019.
name: physionet2019
sources:
  challenge:
    extends: physionet2019
    tables: {hours: {columns: {hospadmtime: [hours_in_hospital_before, h from the stay's start]}}}
variables:
  hours_in_hospital_before:
    {label: Time in hospital before this stay, unit: h, range: [-48, 20000], units: {h from the stay's start: -1}}
outcomes:
  # The files' label starts 6 hours before the onset, and stays positive.
  sepsis: {label: sepsis, events: [sepsis_label], onset_hours_after_sign: 6, hours_after_sign: 10000, present_is_case: true}
periods:
  hours: 1
  variables:
    [heart_rate, spo2, temperature, systolic_pressure, mean_pressure, diastolic_pressure, respiratory_rate, etco2,
     base_excess, bicarbonate, fio2, ph, pco2, sao2, ast, bun, alkaline_phosphatase, calcium, ionised_calcium, chloride,
     creatinine, direct_bilirubin, glucose, lactate, magnesium, phosphate, potassium, bilirubin, troponin_i,
     haematocrit, haemoglobin, ptt, white_cells, fibrinogen, platelets, hours_in_hospital_before]
alerts: {utility: {}}
models:
  # Cross-validation gives the network negligible weight here.
  ensemble: {outcomes: [sepsis], horizon_hours: 6, short_hours: 2, long_hours: 8, learners: [additive, trees, random_trees]}
  cim: {outcomes: [sepsis], horizon_hours: 6, last_hour: 96, period_steps: 0}
  sofa: &sepsis {outcomes: [sepsis], horizon_hours: 6}
  qsofa: *sepsis
  news2: *sepsis
