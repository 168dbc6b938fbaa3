# Death in hospital from adults' first 48 hours in intensive care: PhysioNet/CinC Challenge 2012, any of its sets.
name: physionet2012
sources:
  challenge: {extends: physionet2012}
periods:
  hours: 6
  variables:
    [heart_rate, respiratory_rate, systolic_pressure, diastolic_pressure, mean_pressure, cuff_systolic_pressure,
     cuff_diastolic_pressure, cuff_mean_pressure, temperature, coma_score, sao2, fio2, mechanical_ventilation,
     urine_output, weight, height, ph, pco2, po2, bicarbonate, lactate, sodium, potassium, magnesium, glucose, bun,
     creatinine, albumin, alt, ast, alkaline_phosphatase, bilirubin, cholesterol, troponin_i, troponin_t,
     white_cells, platelets, haematocrit]
models:
  ensemble: {}
  cim: {}
  sofa: {}
