# The codes and names that `standard_codes` and `bedwatch init` match to each variable of variables.yaml. Model-labelled.
# `names` must match a whole name, in lower case with underscores for spaces and punctuation. A lab's name may end in
# words such as serum or level. LOINC is copyright Regenstrief Institute, Inc., and used under the LOINC licence.

heart_rate: {loinc: [8867-4], names: hr|pulse(_rate)?|heart_?rate}
respiratory_rate: {loinc: [9279-1], names: rr|resp(_?rate)?|respirations?|respiratory_?rate}
systolic_pressure: {loinc: [8480-6, 76534-7, 76215-3], names: sbp|sys_?bp|systolic(_bp|(_blood)?_pressure)?|(bp|blood_pressure)_sys(tolic)?}
diastolic_pressure: {loinc: [8462-4, 76535-4, 76213-8], names: dbp|dias?_?bp|diastolic(_bp|(_blood)?_pressure)?|(bp|blood_pressure)_dia(stolic)?}
mean_pressure: {loinc: [8478-0, 76536-2, 76214-6], names: map|mbp|mean(_arterial|_blood)?_pressure}
temperature: {loinc: [8310-5, 8331-1, 8332-9, 8328-7], names: "(body_)?temp(erature)?(_[cf])?"}
coma_score: {loinc: [9269-2], names: (gcs|glasgow_coma_(score|scale))(_total)?(_score)?}
spo2: {loinc: [59408-5], names: spo2|o2_?sat(uration)?|oxygen_saturation|pulse_ox(imetry)?|sats}
fio2: {loinc: [3150-0], names: fio2(_set)?|(fraction_of_)?inspired_oxygen}
etco2: {loinc: [19891-1], names: etco2|end_tidal_co2}
urine_output: {loinc: [9187-6]}
weight: {loinc: [29463-7, 3141-9], names: (body_)?weight}
height: {loinc: [8302-2], names: (body_)?height}
peep: {loinc: [20077-4], names: peep(_set)?|positive_end_expiratory_pressure}
peak_inspiratory_pressure: {names: pip|peak_insp(iratory)?_pressure}

sao2: {laboratory: true, blood_gas: true, loinc: [2708-6], names: sao2|so2_arterial}
ph: {laboratory: true, blood_gas: true, loinc: [2744-1, 11558-4], names: (arterial_)?ph(_arterial)?}
pco2: {laboratory: true, blood_gas: true, loinc: [2019-8, 11557-6], names: (arterial_)?pa?co2(_arterial)?}
po2: {laboratory: true, blood_gas: true, loinc: [2703-7], names: pao2|arterial_po2|po2_arterial}
bicarbonate: {laboratory: true, loinc: [1963-8, 1960-4, 1959-6, 2028-9], names: bicarbonate|hco3}
base_excess: {laboratory: true, blood_gas: true, loinc: [1925-7, 11555-0], names: base_?excess}
lactate: {laboratory: true, loinc: [2524-7, 32693-4, 2518-9], names: (arterial_)?(lactate|lactic_acid)(_arterial)?}
venous_lactate: {laboratory: true, loinc: [2519-7], names: venous_lactate|(lactate|lactic_acid)_venous}
sodium: {laboratory: true, loinc: [2951-2, 2947-0], names: sodium|na}
potassium: {laboratory: true, loinc: [2823-3, 6298-4], names: potassium|k}
chloride: {laboratory: true, loinc: [2075-0, 2069-3], names: chloride|cl}
calcium: {laboratory: true, loinc: [17861-6, 2000-8], names: (total_)?calcium}
ionised_calcium: {laboratory: true, loinc: [1994-3, 1995-0], names: "(ioni[sz]ed|free)_calcium|calcium_ioni[sz]ed"}
magnesium: {laboratory: true, loinc: [19123-9, 2601-3], names: magnesium}
phosphate: {laboratory: true, loinc: [2777-1, 14879-1], names: phosphate|phosphorus}
glucose: {laboratory: true, loinc: [2345-7, 2339-0, 14749-6, 15074-8, 41653-7], names: (blood_)?glucose(_fingerstick)?}
bun: {laboratory: true, loinc: [3094-0, 6299-2], names: bun|(blood_)?urea_nitrogen}
creatinine: {laboratory: true, loinc: [2160-0, 38483-4, 14682-9], names: creatinine|creat}
albumin: {laboratory: true, loinc: [1751-7], names: albumin}
total_protein: {laboratory: true, loinc: [2885-2], names: total_protein|protein_total}
alt: {laboratory: true, loinc: [1742-6], names: (alt|sgpt|alanine_(aminotransferase|transaminase))(_alt)?(_sgpt)?}
ast: {laboratory: true, loinc: [1920-8], names: (ast|sgot|aspart?ate_(aminotransferase|transaminase))(_ast)?(_sgot)?}
alkaline_phosphatase: {laboratory: true, loinc: [6768-6], names: alp|alk(aline)?_?phos(phatase)?}
bilirubin: {laboratory: true, loinc: [1975-2, 14631-6], names: (total_)?bilirubin}
direct_bilirubin: {laboratory: true, loinc: [1968-7], names: direct_bilirubin|bilirubin_(direct|conjugated)}
indirect_bilirubin: {laboratory: true, loinc: [1971-1], names: indirect_bilirubin|bilirubin_(indirect|unconjugated)}
cholesterol: {laboratory: true, loinc: [2093-3], names: (total_)?cholesterol}
troponin_i: {laboratory: true, loinc: [10839-9], names: troponin_?i}
troponin_t: {laboratory: true, loinc: [6598-7], names: troponin_?t}
white_cells: {laboratory: true, loinc: [6690-2, 26464-8], names: wbc|white_(blood_)?cells?|leukocytes}
platelets: {laboratory: true, loinc: [777-3, 26515-7], names: platelets?|plt}
haemoglobin: {laboratory: true, loinc: [718-7], names: ha?emoglobin|hg?b}
haematocrit: {laboratory: true, loinc: [4544-3, 20570-8], names: ha?ematocrit|hct}
ptt: {laboratory: true, loinc: [3173-2, 14979-9], names: a?ptt|(activated_)?partial_thromboplastin_time}
pt: {laboratory: true, loinc: [5902-2], names: pt|prothrombin_time}
inr: {laboratory: true, loinc: [6301-6, 34714-6], names: "(pt_)?inr(_pt)?|international_normali[sz]ed_ratio"}
fibrinogen: {laboratory: true, loinc: [3255-7], names: fibrinogen}
# A D-dimer's unit seldom says whether it is in FEU, so other names need a mapping of their own.
d_dimer: {laboratory: true, names: d_?dimer_feu}

# No common names: a procedure called "Invasive Ventilation", say, has a duration as its value. Only these exact names match.
invasive_ventilation: &no_names {names: (?!)}
respiratory_support: *no_names
hypercapnic_failure: *no_names
altered_consciousness: *no_names
fixed_pupils: *no_names
left_pupil_fixed: *no_names
right_pupil_fixed: *no_names
renal_replacement: *no_names
dopamine_rate: *no_names
epinephrine_rate: *no_names
norepinephrine_rate: *no_names
elective_admission: *no_names
procedure_recovery: *no_names
diagnosis_risk: *no_names
