"""Ray sends no request. Each test runs in a network namespace with only loopback, under `network_guard`."""

import re
import secrets
import shutil
import subprocess
import sys
import tempfile

import pytest

from shell import ROOT, VENV_ENVIRONMENT

ISOLATE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# The dashboard logs this line after its metadata requests, and posts its report directly afterwards.
WAIT_FOR_USAGE_MODULE = """
import os, pathlib, time
logs = pathlib.Path(os.environ["RAY_TMPDIR"], "ray/session_latest/logs/dashboard.log")
deadline = time.monotonic() + 120
while not (logs.is_file() and "Usage reporting is disabled" in logs.read_text()):
    assert time.monotonic() < deadline
    time.sleep(0.1)
time.sleep(2)
"""


@pytest.fixture
def run_isolated(tmp_path):
    """Run Python source with an empty HOME, and return its standard output and the guard's log lines."""
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        pytest.skip("this host cannot create a network namespace")
    (tmp_path / "home").mkdir()
    log = tmp_path / "guard.log"
    guard = {"PYTHONPATH": str(ROOT / "tests/network_guard"), "NETWORK_GUARD_LOG": str(log)}

    def run(source, **environment):
        with tempfile.TemporaryDirectory(prefix="") as ray_directory:  # Ray's socket paths must be short
            directories = {"HOME": str(tmp_path / "home"), "RAY_TMPDIR": ray_directory}
            command, variables = (
                [*ISOLATE, sys.executable, "-c", source],
                VENV_ENVIRONMENT | directories | environment | guard,
            )
            result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        return result.stdout, log.read_text().splitlines()

    return run


def assert_no_request(log_lines):
    assert any("dashboard.py" in line for line in log_lines)
    assert [line for line in log_lines if line.startswith("refused")] == []


def test_the_guard_refuses_a_lookup(run_isolated):
    source = "import contextlib, socket\nwith contextlib.suppress(OSError): socket.getaddrinfo('example.invalid', 80)"
    assert run_isolated(source)[1][-1] == "refused example.invalid"


def test_the_embedded_ray_sends_no_request_and_leaves_home_empty(run_isolated, tmp_path):
    source = f"""
import os
from bedwatch.study.settings import RaySettings
from bedwatch.training.cluster import connect_ray
with connect_ray(RaySettings()):
    import ray
    exec({WAIT_FOR_USAGE_MODULE!r})
    print(os.environ["HOME"], ray.get(ray.remote(lambda: os.environ["HOME"]).remote()))
"""
    output, log_lines = run_isolated(source)
    assert_no_request(log_lines)
    assert output.split() == [str(tmp_path / "home")] * 2
    assert list((tmp_path / "home").iterdir()) == []


def test_a_head_with_the_environment_of_the_images_sends_no_request(run_isolated, tmp_path):
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    environment = dict(re.findall(r"\b(RAY_\w+|HOME)=(\S*)", dockerfile.partition("FROM base")[0]))
    source_file, image_home = re.search(r"^COPY (\S+) (\S+)/$", dockerfile, re.MULTILINE).groups()
    assert environment.pop("HOME") == image_home
    shutil.copy(ROOT / source_file, tmp_path / "home")
    source = f"""
import subprocess
head = subprocess.Popen("ray start --head --block --num-cpus 0 --object-store-memory 100000000".split())
try:
    exec({WAIT_FOR_USAGE_MODULE!r})
finally:
    head.terminate()
    head.wait()
"""
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    assert_no_request(run_isolated(source, **environment)[1])
