"""Plugin models for the tests of training."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.models.alerts import alert_threshold
from bedwatch.models.common.cases import count_cases
from bedwatch.models.interface import Fit, Model, Parts, Scores, TargetSettings
from bedwatch.models.logistic import calibrated, fitted_line
from bedwatch.study.section import Section
from bedwatch.study.settings import Study


@dataclass(frozen=True)
class ProbeRows:
    study: Study
    directory: Path
    fault: str | None = None
    """What the last rank does after its steps: `exit_once`, `exit`, `reject` or `hang`."""
    model: str = "probe"
    source_model: object = None

    def read_log(self):
        return sorted((self.directory / "log").read_text().splitlines())

    def append_log(self, line):
        with (self.directory / "log").open("a") as log:
            print(line, file=log)


class Probe(Model):
    """Rank r checkpoints r + 1 steps, and logs each one that it computes."""

    Settings = Section
    feature_set = "period_features"
    trains_on = "cores"

    @classmethod
    def fit(cls, settings, study, rows, team):
        def compute_step(name):
            rows.append_log(f"{name} on rank {team.rank}")
            return Parts({"value": 2**70 + team.rank})

        names = [f"step{index}" for index in range(team.rank + 1)]
        values = [team.kept(name, lambda name=name: compute_step(name)).facts["value"] for name in names]
        team.report_progress(0.5)
        team.gather(None)
        if rows.fault and team.rank == team.size - 1:
            simulate_fault(rows)
        return Fit(Parts({"values": team.gather(values), "process_ids": team.gather(os.getpid())}), 0.5)

    @classmethod
    def from_parts(cls, parts):
        return cls()

    def columns(self):
        return []

    def scores(self, features):
        raise NotImplementedError


def simulate_fault(rows):
    if rows.fault == "exit_once" and "fault" in rows.read_log():
        return
    rows.append_log("fault")
    if rows.fault == "reject":
        raise BedwatchError("too few patients to fit")
    if rows.fault == "hang":
        time.sleep(300)
    os._exit(1)


@dataclass
class MemorizingProbe(Model):
    """Scores a patient that it trained on by their label, so that any leak shows. Others get a line in `variable`."""

    Settings = TargetSettings
    feature_set = "period_features"
    trains_on = "cores"
    can_adapt = True

    parts: Parts

    @classmethod
    def fit(cls, settings, study, rows, team):
        return cls(Parts({"labels": {}, "variable": study.periods.variables[0]})).adapt(settings, study, rows, team)

    def adapt(self, settings, study, rows, team):
        periods, facts = pl.DataFrame(rows.read()), self.parts.facts
        counts, _ = count_cases(periods, "the outcome")
        values = periods[f"{facts['variable']}_last"].to_numpy()
        line = fitted_line(values, periods["label"].to_numpy())
        labels = facts["labels"] | dict(periods.select("patient_id", "label").rows())
        threshold = alert_threshold(study.alerts, rows.labels, periods, calibrated(line, values))
        return Fit(Parts(facts | {"labels": labels}, {"line": line}), threshold, counts)

    @classmethod
    def from_parts(cls, parts):
        return cls(parts)

    def columns(self):
        return ["patient_id", "hours", f"{self.parts.facts['variable']}_last"]

    def scores(self, features):
        risk = calibrated(self.parts.arrays["line"], features[self.columns()[-1]].to_numpy())
        labels = [self.parts.facts["labels"].get(patient) for patient in features["patient_id"].to_pylist()]
        risk = np.select([np.equal(labels, True), np.equal(labels, False)], [1.0, 0.0], risk)
        return Scores(np.arange(len(features)), features["hours"].to_numpy(), risk)


class NonAdaptingProbe(MemorizingProbe):
    can_adapt = False


class ComparatorProbe(NonAdaptingProbe):
    is_comparator = True
