# PhysioNet/CinC Challenge 2019: a file for each stay, and a row for each hour. A directory such as training_setA
# names the hospital.
format: physionet2019
tables:
  hours:
    holds: measurements
    parts: {file_path: "(?:set_?(?P<set>[a-c])/(?:.*/)?)?(?P<record>p\\d+)[^/]*$"}
    hospital: set
    stay: record
    offsets: hours
    observed: iculos
    # The challenge lists each result in the hour in which it is available.
    laboratory_delay_minutes: 0
    default_units: {calcium: mg/dL, ionised_calcium: mmol/L}
    columns:
      hr: heart_rate
      o2sat: spo2
      temp: temperature
      sbp: systolic_pressure
      map: mean_pressure
      dbp: diastolic_pressure
      resp: respiratory_rate
      etco2: [etco2, mmHg]
      baseexcess: base_excess
      hco3: bicarbonate
      fio2: fio2
      ph: ph
      paco2: [pco2, mmHg]
      sao2: sao2
      ast: [ast, U/L]
      bun: [bun, mg/dL]
      alkalinephos: [alkaline_phosphatase, U/L]
      calcium: calcium|ionised_calcium
      chloride: chloride
      creatinine: [creatinine, mg/dL]
      bilirubin_direct: [direct_bilirubin, mg/dL]
      glucose: [glucose, mg/dL]
      # The challenge's table says mg/dL for lactate and mmol/dL for magnesium. The values contradict that.
      lactate: [lactate, mmol/L]
      magnesium: [magnesium, mg/dL]
      phosphate: [phosphate, mg/dL]
      potassium: potassium
      bilirubin_total: [bilirubin, mg/dL]
      troponini: [troponin_i, ng/mL]
      hct: haematocrit
      hgb: [haemoglobin, g/dL]
      ptt: ptt
      wbc: [white_cells, 10^9/L]
      fibrinogen: [fibrinogen, mg/dL]
      platelets: [platelets, 10^9/L]
