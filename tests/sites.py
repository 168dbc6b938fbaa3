"""Small extracts of one site, with probe models, for the tests of cross-validation, final fits and adaptation."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from bedwatch.registry.model_files import load_model
from bedwatch.storage.tables import TableStore
from bedwatch.study.loading import load_study
from bedwatch.study.model_plugins import MODELS
from commands import run_command
from extracts import Extract

PROBES = {"probe": "MemorizingProbe", "rigid_probe": "NonAdaptingProbe", "comparator_probe": "ComparatorProbe"}
STUDY = """
sources: {ehr: {extends: health_facts}}
periods: {hours: 6, variables: [heart_rate]}
split: {test_share: 0.4}
alerts: {sensitivity: 0.7}
report: {smallest_count: 1}
models: {probe: {}}
"""


@pytest.fixture(scope="module", autouse=True)
def register_probes():
    """Also skips the report's charts, which take most of a run's time."""
    with pytest.MonkeyPatch.context() as patch:
        for name, class_name in PROBES.items():
            patch.setitem(MODELS, name, f"probe_model:{class_name}")
        for function in ("draw_comparison_charts", "draw_paper_charts", "draw_drift_charts"):
            patch.setattr(f"bedwatch.report.page.{function}", lambda *_: {})
        yield


@dataclass(frozen=True)
class Site:
    directory: Path

    @property
    def out(self):
        return self.directory / "out"

    @property
    def store(self):
        return TableStore(self.out)

    def write_extracts(self, patients):
        """Each of the numbers `patients` has a stay of 13 hours, whose values depend only on that number.

        Those numbered under 2000 are aged 12 to 16, and the others 1 to 5.
        """
        self.directory.mkdir(exist_ok=True)
        (self.directory / "study.yaml").write_text(STUDY)
        extract = Extract(self.directory / "data")
        for patient in patients:
            rng = np.random.default_rng(patient)
            died, start, age = (
                rng.random() < 0.25,
                patient * 5.01,
                ((12 if patient < 2000 else 1) + patient % 5, None, None, None, None),
            )
            extract.add_stay(
                patient, start, start + 13, "Expired" if died else "Home", 1 + patient % 2, f"p{patient}", age
            )
            for hour in (0, 7):
                for name, mean, unit in (("Heart Rate", 110, "bpm"), ("Respiratory Rate", 40, "br/min")):
                    extract.add_vital(
                        name, round(mean + 5 * (died + rng.normal()), 2), unit, start + hour, stay=patient
                    )
        extract.write()
        return self

    def copy_to(self, directory):
        return replace(self, directory=shutil.copytree(self.directory, directory))

    def load_study(self, *overrides):
        return load_study(self.directory / "study.yaml", overrides)

    def run_stage(self, stage, *arguments, exit_code=0):
        """Return the command's output. An argument with `=` is a setting."""
        options = [part for argument in arguments for part in ["--set"] * ("=" in str(argument)) + [argument]]
        options += ["--data", self.directory / "data"] * (stage in ("run", "recalibrate") or "--from-model" in options)
        return run_command(stage, self.directory / "study.yaml", "--out", self.out, *options, exit_code=exit_code)

    def load_model(self, name="probe"):
        return load_model(self.out, name)

    def read_scores(self, table="scores", model="probe"):
        stays = pl.DataFrame(self.store.read_table("stays", ["stay_id", "died"]))
        return (
            pl.DataFrame(self.store.read_table(table))
            .filter(model=model)
            .join(stays, on="stay_id")
            .sort("stay_id", "hours")
        )

    def read_metric(self, metric, stratum=None, model="probe", protocol="prospective"):
        rows = pl.DataFrame(self.store.read_table("metrics")).filter(model=model, metric=metric, protocol=protocol)
        return rows.filter(pl.col("period").is_null(), pl.col("stratum").eq_missing(stratum)).to_dicts()[0]

    def read_report(self):
        return " ".join((self.out / "report.html").read_text().split())


def get_training_patients(stored):
    return set(stored.fit.parts.facts["labels"])
