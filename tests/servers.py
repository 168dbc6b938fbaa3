"""Loopback servers that are killed when the test ends."""

import ipaddress
import secrets
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from pyarrow.fs import S3FileSystem

from shell import VENV_ENVIRONMENT

HOST = "127.0.0.1"
QUICK_JIT = "-XX:TieredStopAtLevel=1"
"""On small data, the JVM's optimising compiler takes more time than it saves."""


def find_free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"condition still false after the timeout of {timeout_seconds} s")
        time.sleep(0.05)
    return result


def wait_for_port(port):
    def is_open():
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    wait_until(is_open)


class Servers(ExitStack):
    def start(self, command, directory=None, **environment):
        null_streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = psutil.Popen(command.split(), env=VENV_ENVIRONMENT | environment, cwd=directory, **null_streams)
        self.callback(kill_process_tree, server)
        return server

    def start_object_store(self):
        """Start a mock S3 server with a bucket named `lake`, and return the environment variables to access it."""
        self.start(f"moto_server -H {HOST} -p {(port := find_free_port())}")
        wait_for_port(port)
        key, secret, endpoint = secrets.token_hex(8), secrets.token_hex(8), f"http://{HOST}:{port}"
        S3FileSystem(
            access_key=key,
            secret_key=secret,
            endpoint_override=endpoint,
            region="us-east-1",
            allow_bucket_creation=True,
        ).create_dir("lake")
        return {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_EC2_METADATA_DISABLED": "true",
        }


def list_addresses(processes):
    """Return (process name, IP address) for each address that one of `processes` listens on or is connected to."""
    addresses = set()
    for process in processes:
        with suppress(psutil.Error):
            connections = (
                conn for conn in process.net_connections() if conn.status == psutil.CONN_LISTEN or conn.raddr
            )
            addresses |= {
                (process.name(), (conn.raddr or conn.laddr).ip.removeprefix("::ffff:")) for conn in connections
            }
    return addresses


def filter_non_loopback(addresses):
    return [(name, address) for name, address in addresses if not ipaddress.ip_address(address).is_loopback]


def kill_process_tree(parent):
    with suppress(psutil.NoSuchProcess):
        for process in (*parent.children(recursive=True), parent):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def create_virtualenv(directory, excluded_packages=()):
    """Link all dependencies but bedwatch and `excluded_packages` into a new environment. Return its interpreter."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    site_packages = next(directory.glob("lib/*/site-packages"))
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in package.name for name in ("bedwatch", "__pycache__", *excluded_packages)):
            (site_packages / package.name).symlink_to(package)
    return directory / "bin/python"
