"""Write RELEASE-PRESET.tar.xz: small simulated outputs that every later release must open and score.

Usage, in the environment of the release to freeze: make_sample.py RELEASE PRESET... Never run it twice for a release.

Each archive holds `data/`, the extracts, and `out/`, the output directory. The output has every model of its preset,
the ledger after an increment, an open stay and a forgotten patient, whose ids are in `sample.json`.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

import polars as pl


@dataclass(frozen=True)
class Sample:
    training_options: str
    scoring_options: str
    stay_table: str
    end_columns: list[str]
    """The columns of `stay_table` that are empty in an open stay."""
    settings: list[str]
    is_recalibrated: bool = False


SAMPLES = {
    "picu": Sample(
        "--stays 1500 --hospitals 2",
        "--stays 4 --hospitals 2",
        "hf_f_encounter",
        ["discharged_dt_tm", "discharge_disposition_id"],
        [
            "models.cim={hidden: [2, 2], folds: 2, last_hour: 12, common_steps: 40}",
            "models.ensemble={most_trees: 20, networks: 2, epochs: 1, folds: 2}",
            "models.ensemble.learners=[additive, trees, random_trees, network]",
            "reasons={scores: all, most: 1}",
        ],
        is_recalibrated=True,
    ),
    "nicu": Sample(
        "--stays 40 --hours 8",
        "--stays 3 --hours 1",
        "infants",
        ["discharged_at", "disposition"],
        [
            "models.deeppbs={hidden: 2, epochs: 2, folds: 2, imputer: tree}",
            "models.step_dnn={epochs: 1, folds: 2, imputer: mean}",
            "models.preterm_forest={depths: [3], trees: [4], folds: 2, keep_predictions: true}",
            "models.sepsis={classifier: tree, reduction: pca}",
            "protocols=[prospective]",
        ],
    ),
    "ward": Sample(
        "--stays 400 --hospitals 2 --event-factor 100",
        "--stays 4 --hospitals 2 --event-factor 100",
        "admissions",
        ["discharged_at", "disposition"],
        ["models.ward_ann={hidden: [3, 2], folds: 2, steps: 40}", "split.leave_one_hospital_out=true"],
    ),
}


def run_command(*arguments):
    command = [Path(sys.executable).with_name("bedwatch"), *arguments]
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def build_output(preset, sample, directory):
    """Fit on a larger cohort, then ingest and score a few stays in `directory / preset`."""
    study = [preset, *(f"--set={setting}" for setting in [*sample.settings, "split.test_share=0"])]
    training_data, fitted = directory / "training_data", directory / "fitted"
    data, output = directory / preset / "data", directory / preset / "out"
    run_command("simulate", preset, "--out", training_data, *sample.training_options.split())
    run_command("featurize", *study, "--data", training_data, "--out", fitted)
    run_command("train", *study, "--out", fitted)
    if sample.is_recalibrated:
        local_data, recalibrated = directory / "local_data", directory / "recalibrated"
        run_command("simulate", preset, "--out", local_data, "--seed", 2, *sample.training_options.split())
        run_command("recalibrate", *study, "--data", local_data, "--models-from", fitted, "--out", recalibrated)
        shutil.copytree(recalibrated / "models/ensemble", fitted / "models/ensemble", dirs_exist_ok=True)
    for name in ("models", "left_out"):
        if (fitted / name).is_dir():
            shutil.copytree(fitted / name, output / name)

    run_command("simulate", preset, "--out", data, "--seed", 1, *sample.scoring_options.split())
    stay_file = data / f"{sample.stay_table}.parquet"
    closed_stays = pl.read_parquet(stay_file)
    run_command("run", *study, "--data", data, "--out", output)
    is_closed = pl.int_range(pl.len()) > 0
    closed_stays.with_columns(pl.when(is_closed).then(pl.col(sample.end_columns))).write_parquet(stay_file)
    run_command("run", *study, "--out", output)
    stays = pl.read_delta(output / "tables/stays").sort("ended_at")
    run_command("forget", stays["patient_id"][-1], "--out", output, "--yes")
    run_command("run", *study, "--out", output)
    (output / "report.html").unlink()
    (open_stay,) = pl.read_delta(output / "tables/stays").filter(pl.col("ended_at").is_null())["stay_id"]
    manifest = {"arguments": study, "open_stay": open_stay, "forgotten_patient": stays["patient_id"][-1]}
    (directory / preset / "sample.json").write_text(json.dumps(manifest, indent=1))


if __name__ == "__main__":
    for preset in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            build_output(preset, SAMPLES[preset], Path(temporary_directory))
            with tarfile.open(Path(__file__).with_name(f"{sys.argv[1]}-{preset}.tar.xz"), "x:xz") as archive:
                archive.add(Path(temporary_directory, preset), preset)
