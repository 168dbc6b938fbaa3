"""The rolling features' parameters, for environments without bedwatch. The output check verifies them."""

STEP = 10
MINUTES = (5, 30)
# Valid values are in (low, high].
RANGES = {
    "heart_rate": (0, 250),
    "respiratory_rate": (0, 120),
    "spo2": (0, 100),
    "mean_pressure": (10 - 1e-6, 90),
    "cuff_mean_pressure": (10, 90),
}
