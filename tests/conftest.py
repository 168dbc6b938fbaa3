import os
import pickle
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from bedwatch.simulation.nicu import simulate_nicu
from bedwatch.simulation.picu import simulate_picu
from bedwatch.simulation.ward import simulate_ward
from bedwatch.stages import Pipeline
from bedwatch.study.loading import load_study
from extracts import SMALL_PICU, Extract
from servers import QUICK_JIT

os.environ["DO_NOT_TRACK"] = "true"  # disables MLflow's telemetry, also in Spark's workers
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture
def extract(tmp_path):
    return Extract(tmp_path / "data")


@pytest.fixture(scope="session")
def spark():
    from bedwatch.backends.spark_session import get_spark_session

    return get_spark_session(load_study("picu", [f"spark.conf={{spark.driver.extraJavaOptions: '{QUICK_JIT}'}}"]).spark)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return a function that fills a named directory once for all of pytest-xdist's workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    root = Path(os.environ.get("BEDWATCH_TEST_CACHE", root))  # keeps the fitted cohorts between runs

    def get_directory(name, fill_directory):
        with FileLock(root / f"{name}.lock"):
            if not (marker := root / f"{name}.done").exists():
                (root / name).mkdir(exist_ok=True)
                fill_directory(root / name)
                marker.touch()
        return root / name

    return get_directory


@pytest.fixture(scope="session")
def real_data(build_once):
    """Return a function that unpacks one of the PhysioNet archives by name."""
    if not (archive_directory := os.environ.get("BEDWATCH_TEST_DATA")):
        pytest.skip("BEDWATCH_TEST_DATA is not set")

    def unpack_archive(name):
        archive = Path(archive_directory, f"{name}.tar.xz")
        return (
            build_once(f"real-{name}", lambda directory: shutil.unpack_archive(archive, directory, filter="data"))
            / name
        )

    return unpack_archive


@pytest.fixture(scope="session")
def picu_data(build_once):
    return build_once("picu", lambda directory: simulate_picu(directory, 3000, seed=1, hospital_count=8))


@pytest.fixture(scope="session")
def small_picu_data(build_once):
    return build_once("small-picu", lambda directory: simulate_picu(directory, 150, seed=3, hospital_count=2))


@pytest.fixture(scope="session")
def nicu_data(build_once):
    def simulate(directory):
        simulate_nicu(directory, 48, seed=2, hours=20)
        (directory / "monitors/48.parquet").write_bytes(b"corrupt")

    return build_once("nicu", simulate)


@pytest.fixture(scope="session")
def ward_data(build_once):
    return build_once("ward", lambda directory: simulate_ward(directory, 1500, seed=1, event_factor=25))


def get_finished_pipeline(build_once, study, data):
    """Tests that write work on a copy of its output directory."""

    def run_pipeline(directory):
        (pipeline := Pipeline(study, directory / "out", data)).run()
        (directory / "runs.pickle").write_bytes(pickle.dumps(pipeline.runs))

    directory = build_once(f"{data.name}-run", run_pipeline)
    pipeline = Pipeline(study, directory / "out", data)
    pipeline.runs.extend(pickle.loads((directory / "runs.pickle").read_bytes()))
    return pipeline


@pytest.fixture(scope="session")
def picu(build_once, picu_data):
    return get_finished_pipeline(build_once, load_study("picu", SMALL_PICU), picu_data)


@pytest.fixture(scope="session")
def nicu(build_once, nicu_data):
    settings = [
        "models.deeppbs={hidden: 16, epochs: 12, folds: 2, sweep: {imputer: [mean, multiple]}}",
        "models.step_dnn={epochs: 2, folds: 2, imputer: tree}",
        "models.preterm_forest={depths: [2, 5], trees: [5, 20], folds: 3, keep_predictions: true}",
        "models.sepsis={folds: 2, grid: {windows: [12], signals: [all, spo2], reductions: [pca, pruning]}}",
        "models.sepsis.grid.min_recording_hours=0",  # these stays last about 20 hours
        "models.nsofa=null",
    ]
    return get_finished_pipeline(build_once, load_study("nicu", settings), nicu_data)


@pytest.fixture(scope="session")
def ward(build_once, ward_data):
    study = load_study("ward", ["split.test_share=0.3", "models.ward_ann={steps: 600, folds: 2}"])
    return get_finished_pipeline(build_once, study, ward_data)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs every test that needs the Spark session, so that only one JVM starts. The other tests are
    grouped by file, so that a module's fixtures are built once.
    """
    for item in items:
        item.add_marker(pytest.mark.xdist_group("spark" if "spark" in item.fixturenames else item.path.stem))
