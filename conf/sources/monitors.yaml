# Monitor numerics under their common names. Patterns must match a whole column name, taken in lower case with
# underscores for spaces and punctuation: "Time [s]" is time_s. In a long file they match the signal's code likewise.
format: monitors
files: .
stay_in_name: (?P<stay>[^/.]+)[^/]*$
stay: stay_id|encounter_id
hospital: hospital_id
time: time|timestamp|date_?time
elapsed:
  seconds: time_s|time_sec|seconds|elapsed_s
  minutes: time_min|minutes
  hours: time_h|hours
code: signal|parameter|variable
value: value
unit: units?
signals:
  heart_rate: (hr|heart_rate)(_bpm)?
  respiratory_rate: (rr|resp|resp_rate|respiratory_rate)(_bpm|_min)?
  spo2: spo2
  perfusion_index: pi|perf|perfusion_index
  mean_pressure: (abp_?mean|art_?m|art_?mean)(_mmhg)?
  cuff_mean_pressure: (nbp_?mean|nibp_?m|nibp_?mean)(_mmhg)?
  beat_interval: (rr|ibi|beat_interval)_ms
