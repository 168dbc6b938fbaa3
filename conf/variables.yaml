# The variable dictionary. Values are stored in `unit`, and only if they lie within `range`.
# `units` lists the other accepted spellings with the factor, or [factor, offset], that converts them.
# Case, spaces, full stops, UCUM's brackets and the micro sign do not matter in a unit.
# Ranges span preterm infants to adults.

heart_rate:
  label: Heart rate
  unit: /min
  range: [10, 350]
  units: {bpm: 1, beats/min: 1, beats/minute: 1, beats per minute: 1, per minute: 1, 1/min: 1}
respiratory_rate:
  label: Respiratory rate
  unit: /min
  range: [1, 150]
  units: {bpm: 1, br/min: 1, breaths/min: 1, breaths/minute: 1, breaths per minute: 1, pm: 1, rpm: 1, insp/min: 1, per minute: 1, 1/min: 1}
systolic_pressure: {label: Systolic pressure, unit: mmHg, range: [15, 320], units: &pressure {torr: 1}}
diastolic_pressure: {label: Diastolic pressure, unit: mmHg, range: [5, 220], units: *pressure}
mean_pressure: {label: Mean arterial pressure, unit: mmHg, range: [10, 260], units: *pressure}
cuff_systolic_pressure: {label: Systolic pressure by cuff, unit: mmHg, range: [15, 320], units: *pressure}
cuff_diastolic_pressure: {label: Diastolic pressure by cuff, unit: mmHg, range: [5, 220], units: *pressure}
cuff_mean_pressure: {label: Mean pressure by cuff, unit: mmHg, range: [10, 260], units: *pressure}
temperature:
  label: Temperature
  unit: degC
  range: [24, 45]
  self_evident: true
  units:
    {C: 1, °C: 1, Cel: 1, Celsius: 1, degrees C: 1, degrees Celsius: 1,
     degF: &fahrenheit [0.5555555555555556, -17.77777777777778], F: *fahrenheit, °F: *fahrenheit,
     Fahrenheit: *fahrenheit, degrees F: *fahrenheit, degrees Fahrenheit: *fahrenheit}
coma_score:
  label: Glasgow coma score
  unit: points
  range: [3, 15]
  units: &score {score: 1}
  sum_of: [coma_eye, coma_verbal, coma_motor]
coma_eye: {label: Glasgow eye response, unit: points, range: [1, 4], units: *score}
coma_verbal: {label: Glasgow verbal response, unit: points, range: [1, 5], units: *score}
coma_motor: {label: Glasgow motor response, unit: points, range: [1, 6], units: *score}
sao2: {label: Arterial oxygen saturation, unit: "%", range: [10, 100], units: {percent: 1}}
fio2: {label: Inspired oxygen, unit: fraction, range: [0.2, 1], self_evident: true, units: {"%": 0.01, percent: 0.01}}
etco2: {label: End-tidal CO2, unit: mmHg, range: [5, 150], units: {torr: 1, kPa: 7.50062}}
urine_output: {label: Urine output, unit: mL, range: [0, 6000], units: {cc: 1, L: 1000}}
weight:
  label: Weight
  unit: kg
  range: [0.2, 500]
  units: {g: 0.001, lb: &pound 0.45359237, lbs: *pound, lb_av: *pound, lb_us: *pound, oz: &ounce 0.028349523125, oz_av: *ounce}
height: {label: Height, unit: cm, range: [20, 250], units: {m: 100, in: 2.54, inch: 2.54, inches: 2.54, in_i: 2.54, in_us: 2.54}}

# A value above zero of any of these means positive-pressure ventilation.
mechanical_ventilation: {label: Mechanical ventilation, unit: flag, range: [0, 1], means_ventilation: true}
peep: {label: PEEP, unit: cmH2O, range: [0, 45], units: &airway {mbar: 1.01972}, means_ventilation: true}
cpap: {label: CPAP, unit: cmH2O, range: [0, 45], units: *airway, means_ventilation: true}
peak_inspiratory_pressure: {label: Peak inspiratory pressure, unit: cmH2O, range: [0, 100], units: *airway, means_ventilation: true}
invasive_ventilation:
  label: Invasive ventilation
  unit: flag
  range: [0, 1]
  categories: &yes_or_no {0: ^(no?|false)$, 1: ^(y|yes|true)$}
  means_ventilation: true

# Inputs of the severity scores. `categories` gives text its value: the first pattern that matches counts.
mean_airway_pressure: {label: Mean airway pressure, unit: cmH2O, range: [0, 70], units: *airway}
oxygen_flow: {label: Oxygen flow, unit: L/min, range: [0, 100], units: {lpm: 1}}
respiratory_support:
  label: Respiratory support
  unit: level
  range: [0, 3]
  categories:
    0: ^(none|ra|air)$|room.air
    2: non.?invasive|\b(n?ippv|niv|nimv|n?cpap|bi.?pap)\b
    1: cannula|mask|prongs|collar|face.tent|aerosol|t.piece|high.flow|non.?rebreather|venturi|^(nc|hfnc|oxygen)$
    3: ^(imv|ett|hfov|ventilator|intubated|(invasive|mechanical)( mechanical)? ventilation|(endotracheal|tracheostomy) tube)$
hypercapnic_failure: {label: Hypercapnic respiratory failure, unit: flag, range: [0, 1], categories: *yes_or_no}
altered_consciousness:
  label: New confusion or reduced consciousness
  unit: flag
  range: [0, 1]
  categories: {0: ^(a|alert|no|false)$, 1: "^([cvpu]|yes|true)$|confus|voice|verbal|pain|unresponsive"}
fixed_pupils:
  label: Fixed pupils
  unit: pupils
  range: [0, 2]
  sum_of: [left_pupil_fixed, right_pupil_fixed]
  categories: {2: ^(both fixed|bilaterally fixed)$, 1: ^one fixed$, 0: ^(both reactive|perrla?)$}
left_pupil_fixed: &pupil
  label: Left pupil fixed
  unit: flag
  range: [0, 1]
  categories: {1: ^(fixed|(non.?|un|not )reactive|yes|true)$, 0: ^(brisk|sluggish|reactive|no|false)$}
right_pupil_fixed: {<<: *pupil, label: Right pupil fixed}
renal_replacement:
  label: Renal replacement therapy
  unit: flag
  range: [0, 1]
  categories: {0: ^(no?|none|false)$, 1: "^(y|yes|true|crrt|cvvh\\w*|scuf|avvh|ihd|((ha?emo|peritoneal )?dialysis))$"}
dopamine_rate: {label: Dopamine rate, unit: ug/kg/min, range: [0, 100], units: &by_weight {ng/kg/min: 0.001, mg/kg/min: 1000, ug/kg/h: &hourly 0.016666666666666666, ug/kg/hr: *hourly, ug/kg/hour: *hourly}}
epinephrine_rate: {label: Epinephrine rate, unit: ug/kg/min, range: [0, 10], units: *by_weight}
norepinephrine_rate: {label: Norepinephrine rate, unit: ug/kg/min, range: [0, 10], units: *by_weight}
dopamine_absolute_rate:
  label: Dopamine rate, not by weight
  unit: ug/min
  range: [0, 10000]
  units: &absolute {mg/min: 1000, ug/h: *hourly, ug/hr: *hourly, ug/hour: *hourly, mg/h: &mg 16.666666666666668, mg/hr: *mg, mg/hour: *mg}
epinephrine_absolute_rate: {label: "Epinephrine rate, not by weight", unit: ug/min, range: [0, 1000], units: *absolute}
norepinephrine_absolute_rate: {label: "Norepinephrine rate, not by weight", unit: ug/min, range: [0, 1000], units: *absolute}
elective_admission:
  label: Elective admission
  unit: flag
  range: [0, 1]
  categories: {1: ^(y|yes|true|elective|planned)$, 0: ^(no?|false|emergency|urgent|unplanned|non.?elective)$}
procedure_recovery:
  label: Recovery from a procedure
  unit: category
  range: [0, 3]
  categories: {0: ^(no|none)$, 1: ^cardiac.? with bypass$, 2: ^cardiac.? without bypass$, 3: ^non.?cardiac$}
diagnosis_risk:
  label: Risk tier of the main diagnosis
  unit: category
  range: [0, 3]
  categories: {0: ^(no|none)$, 1: ^low( risk)?$, 2: ^high( risk)?$, 3: ^very high( risk)?$}

ph: {label: pH, unit: pH, range: [6.3, 8], units: {pH units: 1, units: 1, unit: 1, U: 1}}
pco2: {label: PCO2, unit: mmHg, range: [5, 250], units: &gas {torr: 1, kPa: 7.50062}}
po2: {label: Arterial PO2, unit: mmHg, range: [10, 750], units: *gas}
bicarbonate: {label: Bicarbonate, unit: mmol/L, range: [1, 70], units: &monovalent {mEq/L: 1, 10*-3.eq/L: 1}}
base_excess: {label: Base excess, unit: mmol/L, range: [-45, 45], units: *monovalent}
lactate: {label: Lactate, unit: mmol/L, range: [0.1, 40], units: &lactate {mEq/L: 1, 10*-3.eq/L: 1, mg/dL: 0.11101}}
venous_lactate: {label: Venous lactate, unit: mmol/L, range: [0.1, 40], units: *lactate}
sodium: {label: Sodium, unit: mmol/L, range: [90, 200], units: *monovalent}
potassium: {label: Potassium, unit: mmol/L, range: [1, 12], units: *monovalent}
chloride: {label: Chloride, unit: mmol/L, range: [55, 170], units: *monovalent}
calcium: {label: Calcium, unit: mg/dL, range: [3, 22], units: {mmol/L: 4.008, mEq/L: 2.004, 10*-3.eq/L: 2.004}}
ionised_calcium: {label: Ionised calcium, unit: mmol/L, range: [0.2, 3], units: {mg/dL: 0.2495, mEq/L: 0.5, 10*-3.eq/L: 0.5}}
magnesium: {label: Magnesium, unit: mg/dL, range: [0.2, 15], units: {mmol/L: 2.4305, mEq/L: 1.2153, 10*-3.eq/L: 1.2153}}
phosphate: {label: Phosphate, unit: mg/dL, range: [0.1, 25], units: {mmol/L: 3.097}}
glucose: {label: Glucose, unit: mg/dL, range: [5, 2500], units: {mmol/L: 18.016, g/L: 100}}
bun: {label: Blood urea nitrogen, unit: mg/dL, range: [1, 300], units: {mmol/L: 2.801}}
creatinine: {label: Creatinine, unit: mg/dL, range: [0.05, 30], units: {umol/L: 0.011312}}
albumin: {label: Albumin, unit: g/dL, range: [0.5, 7], units: &grams {g/L: 0.1, gm/dL: 1}}
total_protein: {label: Total protein, unit: g/dL, range: [1, 14], units: *grams}
alt: {label: ALT, unit: U/L, range: [1, 30000], units: &enzyme {IU/L: 1, unit/L: 1, units/L: 1, ukat/L: 60}}
ast: {label: AST, unit: U/L, range: [1, 40000], units: *enzyme}
alkaline_phosphatase: {label: Alkaline phosphatase, unit: U/L, range: [5, 10000], units: *enzyme}
bilirubin: {label: Total bilirubin, unit: mg/dL, range: [0, 80], units: &bilirubin {umol/L: 0.058467}}
direct_bilirubin: {label: Direct bilirubin, unit: mg/dL, range: [0, 60], units: *bilirubin}
indirect_bilirubin: {label: Indirect bilirubin, unit: mg/dL, range: [0, 60], units: *bilirubin}
cholesterol: {label: Cholesterol, unit: mg/dL, range: [10, 1500], units: {mmol/L: 38.67}}
troponin_i: {label: Troponin I, unit: ng/mL, range: [0, 1000], units: &troponin {ug/L: 1, ng/L: 0.001, pg/mL: 0.001}}
troponin_t: {label: Troponin T, unit: ng/mL, range: [0, 100], units: *troponin}
white_cells:
  label: White cells
  unit: 10^9/L
  range: [0, 1000]
  units: &cells
    {10*9/L: 1, x10^9/L: 1, 10e9/L: 1, x10e9/L: 1, 10^3/uL: 1, 10*3/uL: 1, x10^3/uL: 1, 10e3/uL: 1, x10e3/uL: 1,
     10*3/mm3: 1, 10^3/mm3: 1, x10^3/mm3: 1, K/uL: 1, K/mm3: 1, K/cumm: 1, thou/uL: 1, thous/uL: 1, thousand/uL: 1, /nL: 1,
     /uL: 0.001, cells/uL: 0.001, /mm3: 0.001, /cumm: 0.001}
platelets: {label: Platelets, unit: 10^9/L, range: [1, 3000], units: *cells}
haemoglobin: {label: Haemoglobin, unit: g/dL, range: [1, 28], units: {g/L: 0.1, gm/dL: 1, mmol/L: 1.611}}
haematocrit: {label: Haematocrit, unit: "%", range: [4, 80], self_evident: true, units: {percent: 1, L/L: 100, fraction: 100}}
ptt: {label: Partial thromboplastin time, unit: s, range: [10, 300], units: &seconds {sec: 1, secs: 1, second: 1, seconds: 1}}
pt: {label: Prothrombin time, unit: s, range: [5, 200], units: *seconds}
inr: {label: INR, unit: ratio, range: [0.5, 25], units: {INR: 1, "1": 1}}
fibrinogen: {label: Fibrinogen, unit: mg/dL, range: [15, 2000], units: {g/L: 100}}
d_dimer:
  label: D-dimer
  unit: mg/L FEU
  range: [0, 500]
  units: {ug/mL FEU: 1, ng/mL FEU: 0.001, ug/L FEU: 0.001, mg/L DDU: 2, ug/mL DDU: 2, ng/mL DDU: 0.002, ug/L DDU: 0.002}

# Monitor-only signals.
spo2: &spo2 {label: Pulse oximetry, unit: "%", range: [10, 100], units: {percent: 1}}
perfusion_index: &perfusion {label: Perfusion index, unit: "%", range: [0.01, 25], units: {percent: 1}}
beat_interval: {label: Interval between beats, unit: ms, range: [150, 6000], units: {s: 1000}}

# Each monitor signal's mean over an hour, available at the hour's end, for the period models.
monitor_heart_rate: {label: Hourly mean heart rate, unit: /min, range: [10, 350]}
monitor_respiratory_rate: {label: Hourly mean respiratory rate, unit: /min, range: [1, 150]}
monitor_spo2: {<<: *spo2, label: Hourly mean pulse oximetry}
monitor_perfusion_index: {<<: *perfusion, label: Hourly mean perfusion index}
monitor_mean_pressure: {label: Hourly mean arterial pressure, unit: mmHg, range: [10, 260]}
monitor_cuff_mean_pressure: {label: Hourly mean pressure by cuff, unit: mmHg, range: [10, 260]}
