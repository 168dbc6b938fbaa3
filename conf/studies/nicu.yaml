# Preterm infants' 1 Hz monitor data: death within 6 hours, as in Feng et al. 2021 and Lee et al. 2021, and late-onset
# sepsis, as in Garstman et al. 2023.
name: nicu
sources:
  ehr: {extends: nicu_tables}
  monitors: {extends: monitors, files: ^(monitors|beats)/}
outcomes:
  sepsis:
    label: late-onset sepsis
    events: [blood_culture]
    # Excludes drugs given mostly for prophylaxis or gut motility, such as cefazolin and erythromycin.
    drug_classes:
      [natural_penicillins, aminopenicillins, antistaphylococcal_penicillins, antipseudomonal_penicillins,
       third_generation_cephalosporins, later_cephalosporins, carbapenems, monobactams, glycopeptides, aminoglycosides,
       fluoroquinolones, lincosamides, nitroimidazoles, reserve_antibiotics]
    from_age_hours: 72
    # A culture takes two days to report, and a preterm infant's doses can be as far apart.
    hours_after_sign: 48
    hours_after_treatment: 24
periods:
  hours: 6
  variables:
    [monitor_heart_rate, monitor_respiratory_rate, monitor_spo2, monitor_perfusion_index, monitor_mean_pressure,
     monitor_cuff_mean_pressure, temperature, base_excess]
split: {test_share: 0.25}
protocols: [prospective, published]
models:
  deeppbs: {}
  preterm_forest: {}
  step_dnn: {}
  crib2: {}
  nsofa: {horizon_hours: 6}
  static_logistic: {}
  clock: {}
  sepsis:
    # The paper's full grid, which `grid: null` restores, is 16,320 fits.
    grid: {windows: [48, 24, 6], signals: [all], reductions: [pruning], repeats: 1}
