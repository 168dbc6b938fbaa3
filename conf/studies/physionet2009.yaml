# An episode of hypotension within 60 minutes, every 5 minutes: the records of PhysioNet/CinC Challenge 2009.
name: physionet2009
sources:
  challenge:
    extends: monitors
    files: \.csv(\.gz)?$
    own_stays: true
    whole_stays: true
    elapsed: {minutes: minute}
outcomes:
  hypotension:
    {label: hypotension, definition: threshold, signal: mean_pressure, above: 10, at_most: 60, minutes: 30, fraction: 0.9}
# The challenge's test records have no other signal.
stream_signals: {mean_pressure: [10, 260]}
split: {test_share: 0.25}
models:
  # The records are few and long, so cross-validation by record prefers small trees on recent values.
  ensemble:
    {outcomes: [hypotension], horizon_hours: 1, features: rolling_features, short_hours: 0.5, long_hours: 4,
     whole_stay: false, learners: [random_trees], max_leaves: 4, most_rows: 50000}
  deeppbs: {outcomes: [hypotension], horizon_hours: 1, statics: []}
  latest_pressure: {outcomes: [hypotension], horizon_hours: 1}
