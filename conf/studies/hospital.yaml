# Death in hospital from common vitals and labs, every 6 hours. It has no source: other studies extend it.
periods:
  hours: 6
  variables:
    [heart_rate, respiratory_rate, systolic_pressure, diastolic_pressure, mean_pressure, temperature, spo2, coma_score,
     fio2, peep, ph, pco2, po2, bicarbonate, base_excess, lactate, sodium, potassium, chloride, calcium, ionised_calcium,
     magnesium, phosphate, glucose, bun, creatinine, albumin, alt, ast, alkaline_phosphatase, bilirubin, white_cells,
     platelets, haemoglobin, haematocrit, ptt, inr]
models:
  cim: {}
