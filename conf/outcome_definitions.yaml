# The default settings of an outcome with each `definition`. docs/outcomes.md explains them.

sepsis3:
  label: sepsis by Sepsis-3
  drug_classes:
    [natural_penicillins, aminopenicillins, antistaphylococcal_penicillins, antipseudomonal_penicillins,
     first_generation_cephalosporins, second_generation_cephalosporins, third_generation_cephalosporins,
     later_cephalosporins, carbapenems, monobactams, glycopeptides, aminoglycosides, macrolides, fluoroquinolones,
     lincosamides, nitroimidazoles, tetracyclines, folate_antagonist_antibiotics, reserve_antibiotics, antimycobacterials]
  hours_after_sign: 336
  infection: {treatment_within_hours: 72, test_within_hours: 24}
  dysfunction: {score: sofa, min_points: 2, is_rise: true, hours_before: 48, hours_after: 24}
  onset_at: dysfunction

phoenix_sepsis:
  label: sepsis by the Phoenix criteria
  # Not the polyenes, whose class has oral nystatin.
  drug_classes:
    [natural_penicillins, aminopenicillins, antistaphylococcal_penicillins, antipseudomonal_penicillins,
     first_generation_cephalosporins, second_generation_cephalosporins, third_generation_cephalosporins,
     later_cephalosporins, carbapenems, monobactams, glycopeptides, aminoglycosides, macrolides, fluoroquinolones,
     lincosamides, nitroimidazoles, tetracyclines, folate_antagonist_antibiotics, reserve_antibiotics, antimycobacterials,
     azole_antifungals, echinocandins, herpes_antivirals, respiratory_antivirals]
  hours_after_sign: 336
  infection: {treatment_within_hours: 24, test_within_hours: 24, second_dose_within_hours: 48}
  dysfunction: {score: phoenix, min_points: 2, hours_before: 24, hours_after: 24}
  onset_at: later

kdigo:
  label: acute kidney injury
  hours_after_sign: 48
