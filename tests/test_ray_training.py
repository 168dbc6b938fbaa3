"""Checkpoints, failures and progress, in this process and under Ray Train."""

import os
import signal
import sys
import threading
import time
from dataclasses import replace

import psutil
import pytest

from bedwatch.errors import BedwatchError
from bedwatch.models.common.parallel import map_tasks
from bedwatch.models.interface import WorkerGroup
from bedwatch.study.loading import load_study
from bedwatch.training.cluster import connect_ray
from bedwatch.training.trainer import Trainer
from probe_model import ProbeRows
from servers import filter_non_loopback, list_addresses, wait_until
from shell import ROOT, VENV_ENVIRONMENT

RAY_STEPS = ["step0 on rank 0", "step0 on rank 1", "step1 on rank 1"]
RAY_VALUES = [[2**70], [2**70 + 1] * 2]


@pytest.fixture(scope="module")
def python_path(tmp_path_factory):
    """Register the probe model as installing its package would, for this process and its children."""
    site = tmp_path_factory.mktemp("site")
    (metadata := site / "probe-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: probe\n")
    (metadata / "entry_points.txt").write_text("[bedwatch.models]\nprobe = probe_model:Probe\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", f"{site}{os.pathsep}{ROOT / 'tests'}", prepend=os.pathsep)
        yield os.environ["PYTHONPATH"]


@pytest.fixture(scope="module")
def trainer(python_path):
    with Trainer() as trainer:
        yield trainer


@pytest.fixture
def local_rows(python_path, tmp_path):
    return ProbeRows(load_study("picu", ["models={probe: {}}"]), tmp_path)


@pytest.fixture
def ray_rows(python_path, tmp_path):
    return ProbeRows(load_study("picu", ["models={probe: {}}", "ray.workers=2"]), tmp_path)


def fit_probe(trainer, rows, signature="first", **options):
    with trainer.fit_model(rows, rows.directory, signature, **options) as fit:
        return fit


def test_fit_runs_in_this_process_by_default(trainer, local_rows):
    fractions = []
    fit = fit_probe(trainer, local_rows, on_progress=fractions.append)
    assert (fit.parts.facts["process_ids"], fit.counts, fractions) == ([os.getpid()], {"device": "CPU"}, [0.5])


def test_only_the_same_signature_resumes_and_storing_deletes_checkpoints(trainer, local_rows, tmp_path):
    for signature, expected_count in [("first", 1), ("first", 1), ("second", 2)]:
        with pytest.raises(OSError), trainer.fit_model(local_rows, tmp_path, signature):
            raise OSError("the model could not be stored")
        assert len(local_rows.read_log()) == expected_count
    assert fit_probe(trainer, local_rows).parts.facts["values"] == [[2**70]]
    assert len(local_rows.read_log()) == 2
    assert not (tmp_path / ".checkpoints/probe").exists()


def test_failed_task_cancels_the_other_threads():
    def run_task(task, on_progress):
        if task == "fail":
            raise BedwatchError("too few patients to fit")
        for _ in range(3000):
            on_progress(0)
            time.sleep(0.01)

    start_time, thread_count = time.monotonic(), threading.active_count()
    with pytest.raises(BedwatchError, match="too few patients"):
        map_tasks(WorkerGroup(thread_count=2), run_task, ["wait", "fail", "wait"])
    assert time.monotonic() - start_time < 10
    assert threading.active_count() <= thread_count


def test_killed_worker_resumes_from_checkpoints_on_loopback(trainer, ray_rows, tmp_path):
    fractions, addresses, handler = set(), set(), signal.getsignal(signal.SIGINT)

    def record_progress(fraction):
        fractions.add(fraction)
        addresses.update(list_addresses(psutil.Process().children(recursive=True)))

    fit = fit_probe(trainer, replace(ray_rows, fault="exit_once"), on_progress=record_progress)
    assert (fit.parts.facts["values"], fit.counts) == (RAY_VALUES, {"workers": 2, "device": "CPU"})
    assert ray_rows.read_log() == ["fault", *RAY_STEPS]
    assert not (tmp_path / ".checkpoints/probe").exists()
    assert 0.5 in fractions
    assert any(name.startswith("ray::RayTrain") for name, _ in addresses)
    assert filter_non_loopback(addresses) == []
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.slow
def test_user_error_on_one_rank_is_raised_without_a_retry(trainer, ray_rows):
    with pytest.raises(BedwatchError, match=r"^too few patients to fit$"):
        fit_probe(trainer, replace(ray_rows, fault="reject"))
    assert ray_rows.read_log().count("fault") == 1


def test_cluster_without_capacity_is_reported(trainer, ray_rows, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "1")
    trainer.enter_context(connect_ray(ray_rows.study.ray))
    import ray

    reservation = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    assert reservation.wait(60)
    with pytest.raises(BedwatchError, match=r"no capacity for 2 workers after 1 s: they need \d CPU"):
        fit_probe(trainer, ray_rows)
    ray.util.remove_placement_group(reservation)


@pytest.mark.slow
def test_worker_that_always_dies_fails_after_three_attempts(trainer, ray_rows):
    with pytest.raises(BedwatchError, match="a Ray worker died in each of 3 attempts"):
        fit_probe(trainer, replace(ray_rows, fault="exit"))
    assert ray_rows.read_log().count("fault") == 3


DRIVER = """
import pathlib, sys
from bedwatch.study.loading import load_study
from bedwatch.training.trainer import Trainer
from probe_model import ProbeRows
rows = ProbeRows(load_study("picu", ["models={probe: {}}", "ray.workers=2"]), pathlib.Path(sys.argv[1]), "hang")
with Trainer() as trainer, trainer.fit_model(rows, rows.directory, "first"):
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(("signal_number", "timeout"), [(signal.SIGINT, 20), (signal.SIGKILL, 120)])
def test_stopped_driver_leaves_no_process_and_the_next_resumes(trainer, ray_rows, python_path, signal_number, timeout):
    ray_rows.append_log("")
    command = ["env", "--default-signal=INT", sys.executable, "-c", DRIVER, str(ray_rows.directory)]
    driver = psutil.Popen(command, env=VENV_ENVIRONMENT | {"PYTHONPATH": python_path})
    wait_until(lambda: "fault" in ray_rows.read_log())
    processes = driver.children(recursive=True)
    driver.send_signal(signal_number)
    assert driver.wait(20) == -signal_number
    assert fit_probe(trainer, ray_rows).parts.facts["values"] == RAY_VALUES
    assert ray_rows.read_log() == ["", "fault", *RAY_STEPS]
    _, survivors = psutil.wait_procs(processes, timeout)
    assert [process.cmdline() for process in survivors if process.status() != psutil.STATUS_ZOMBIE] == []
