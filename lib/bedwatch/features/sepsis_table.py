"""The columns of `sepsis_features`: Table A1 of Garstman et al. 2023, for each half hour."""

import pyarrow as pa

from bedwatch import schemas
from bedwatch.schemas import make_field

SEPSIS_FEATURES = "sepsis_features"
WINDOW_SECONDS = 1800

HRV_FEATURES = {
    "mean": "Mean interval, ms",
    "sdnn": "SD of the intervals, ms",
    "sdsd": "SD of the successive differences, ms",
    "rmssd": "Root mean square of the successive differences, ms",
    "max": "Longest interval, ms",
    "min": "Shortest interval, ms",
    "range": "The distance between those, ms",
    "nn50": "Successive differences above 50 ms",
    "pnn50": "Their share, %",
    "nn20": "Successive differences above 20 ms",
    "pnn20": "Their share, %",
    "cvsd": "RMSSD over the mean",
    "cvnn": "SDNN over the mean",
    "total_power": "Power from 0.003 to 0.4 Hz, ms²",
    "vlf": "Power from 0.003 to 0.04 Hz, ms²",
    "lf": "Power from 0.04 to 0.15 Hz, ms²",
    "hf": "Power from 0.15 to 0.4 Hz, ms²",
    "lf_hf": "LF over HF",
    "lf_norm": "LF's share of LF and HF, %",
    "hf_norm": "HF's share of LF and HF, %",
    "csi": "Cardiac sympathetic index",
    "cvi": "Cardiac vagal index",
    "entropy": "Sample entropy",
    "skewness": "Skewness",
    "triangular_index": "Intervals over those in the fullest 8 ms bin",
    "sd1": "The Poincaré plot's SD across the line of identity, ms",
    "sd2": "Its SD along that line, ms",
    "sd2_sd1": "SD2 over SD1",
}
SIGNAL_FEATURES = ("mean", "median", "sd", "max", "min", "range", "entropy", "skewness")
OTHER_SIGNALS = ("respiratory_rate", "perfusion_index", "spo2")
SEPSIS_COLUMNS = {f"hrv_{name}": comment for name, comment in HRV_FEATURES.items()} | {
    f"{signal}_{name}": f"The half hour's {name} of {signal}" for signal in OTHER_SIGNALS for name in SIGNAL_FEATURES
}

SEPSIS_SCHEMA = pa.schema(
    [
        schemas.HOSPITAL,
        schemas.PATIENT,
        schemas.STAY,
        schemas.STARTED,
        *schemas.STATICS,
        schemas.HOURS,
        make_field("hrv_source", schemas.TEXT, "Where the intervals came from: beats, or heart_rate"),
        *(make_field(name, pa.float32(), comment) for name, comment in SEPSIS_COLUMNS.items()),
    ]
)
