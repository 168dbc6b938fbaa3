"""The installed package, run from outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from bedwatch.package import copy_package
from extracts import SMALL_PICU
from servers import create_virtualenv
from shell import ROOT, VENV_ENVIRONMENT, assert_one_line_error, run_subprocess


def install_package(directory, source, without=()):
    python = create_virtualenv(directory, without)
    result = run_subprocess("uv", "pip", "install", "--python", python, "--no-deps", source)
    assert result.returncode == 0, result.stderr

    def run_bedwatch(*arguments):
        command = [python.with_name("bedwatch"), *map(str, arguments)]
        return subprocess.run(command, env=VENV_ENVIRONMENT, cwd=directory, capture_output=True, text=True)

    return run_bedwatch


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    run_subprocess(
        "uv", "build", "--wheel", "--out-dir", directory := tmp_path_factory.mktemp("dist")
    ).check_returncode()
    return next(directory.glob("*.whl"))


def test_a_node_without_spark_trains_and_reports_from_the_wheel(nicu, wheel, tmp_path):
    bedwatch, out = install_package(tmp_path / "node", wheel, ["pyspark", "py4j"]), tmp_path / "out"
    stage = ("nicu", "--out", shutil.copytree(nicu.store.output_directory, out), "--model", "crib2")
    for name in ("evaluate", "train"):
        assert (result := bedwatch(name, *stage)).returncode == 0, result.stderr
    assert_one_line_error(
        bedwatch("score", *stage, "--afresh", "--set", "spark.master=local"), "pyspark is not installed"
    )


def test_training_requirements_exclude_spark():
    complete, training = (
        set((ROOT / name).read_text().splitlines()) for name in ("requirements.txt", "requirements-train.txt")
    )
    assert training < complete
    assert {"ray", "torch", "deltalake"} <= (names := {line.partition("==")[0] for line in training})
    assert not names & {"pyspark", "py4j", "pytest"}


@pytest.mark.slow
def test_ray_trains_without_spark(picu, wheel, tmp_path):
    out, settings = (
        shutil.copytree(picu.store.output_directory, tmp_path / "out"),
        [f"--set={setting}" for setting in SMALL_PICU],
    )
    result = install_package(tmp_path / "node", wheel, ["pyspark", "py4j"])("train", "picu", "--out", out, *settings)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_package(wheel, tmp_path, source):
    result = install_package(tmp_path / "node", wheel if source == "wheel" else f"git+{ROOT.as_uri()}")("demo")
    assert result.returncode == 0, result.stderr
    assert len(list((tmp_path / "node").glob("out/demo/**/report.html"))) == 3


def test_a_copy_of_the_package_has_its_defaults_without_the_checkout(tmp_path):
    copy_package(tmp_path)
    script = "from bedwatch.package import CONF; print(next(CONF.glob('risk_priors.yaml')))"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert result.stdout.strip() == str(tmp_path / "bedwatch/conf/risk_priors.yaml")
