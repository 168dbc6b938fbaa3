# Recordings with no clinical tables: each is a stay of its own, to be scored with --models-from.
name: monitors
sources:
  monitors: {extends: monitors, own_stays: true}
periods:
  variables: [monitor_heart_rate, monitor_respiratory_rate, monitor_spo2, monitor_mean_pressure, monitor_cuff_mean_pressure]
models:
  deeppbs: {}
  preterm_forest: {}
  sepsis: {}
