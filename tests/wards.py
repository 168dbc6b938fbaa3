"""A builder of small ward extracts. Times are hours since the admission."""

import csv

import polars as pl

from extracts import Ingested, format_time

COLUMNS = {
    "admissions": "hospital_id stay_id patient_id admitted_at discharged_at age_days sex disposition",
    "locations": "hospital_id stay_id entered_at unit planned",
    "vitals": "hospital_id stay_id observed_at charted_at name value unit",
    "events": "hospital_id stay_id occurred_at event",
}
UNITS = {"HR": "bpm", "RR": "/min", "BP": "mmHg", "Temp": "degC", "SpO2": "%"}


class Ward:
    def __init__(self, directory, end=100):
        self.directory = directory
        self.rows = {table: [] for table in COLUMNS} | {
            "admissions": [[1, format_time(0), format_time(end), 1826, "F", "Discharged"]]
        }

    def add_moves(self, *moves):
        self.rows["locations"] += [[format_time(hour), unit, bool(planned)] for hour, unit, *planned in moves]
        return self

    def add_vitals(self, hour, charted=None, **vitals):
        self.rows["vitals"] += [
            [format_time(hour), format_time(charted or hour), name, value, UNITS[name]]
            for name, value in vitals.items()
        ]
        return self

    def add_event(self, hour, name="CPR"):
        self.rows["events"].append([format_time(hour), name])
        return self

    def ingest(self, *overrides):
        for table, columns in COLUMNS.items():
            with (self.directory / f"{table}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([columns.split(), *([1, 1, *row] for row in self.rows[table])])
        return Ingested(self.directory, "ward", *overrides)

    def list_vital_sets(self, *columns):
        return pl.DataFrame(self.ingest().compute_features("vital_sets")).select("hours", *columns).rows()
