"""Warm ingest, features and `cim` scores on a standalone Spark cluster, with two executors and then with one.

    python tests/benchmarks/executors.py DATA FITTED

DATA holds extracts for the `picu` study, and FITTED is an output directory with a fitted `cim`. The master and two
workers listen on loopback. Each executor, with its Python workers, is pinned to its own core. The driver and the master
take the remaining cores; on a host with two, they share the first executor's. One untimed pass precedes both
measurements, and the one with a single executor comes last, so the JVM's warm-up can only lower the ratio.
"""

import argparse
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import bedwatch
from bedwatch.backends.spark_install import get_spark_home

HOST, MODEL, TARGET_RATIO = "127.0.0.1", "cim", 1.7
STAGES = {"ingest": "ingest_sources", "featurize": "build_features", "score": "score_patients"}


class Usage(NamedTuple):
    wall_seconds: float
    executor_seconds: float
    """CPU time of the workers, their executors and their Python processes."""
    driver_seconds: float
    """CPU time of this process, its JVM and the master."""


def wait_until(condition, daemons, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if exit_codes := [daemon.returncode for daemon in daemons if daemon.poll() is not None]:
            sys.exit(f"a Spark daemon exited with code {exit_codes[0]}")
        if time.monotonic() > deadline:
            sys.exit(f"the cluster was not ready within the timeout of {timeout_seconds} s")
        time.sleep(0.2)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def list_process_tree(root):
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill_process_tree(root):
    for process in list_process_tree(root):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def sum_cpu_seconds(roots):
    """Return the user and system time of `roots` and of their live descendants."""
    seconds = 0
    for process in (process for root in roots for process in list_process_tree(root)):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:2])
    return seconds


def start_daemon(cleanup, cores, class_name, *arguments):
    """Start a class of `org.apache.spark.deploy` on `cores`. Its child processes inherit them."""
    command = ["taskset", "-c", ",".join(map(str, cores)), get_spark_home() / "bin/spark-class"]
    command += [f"org.apache.spark.deploy.{class_name}", "-h", HOST, "--webui-port", 0, *arguments]
    options = "-Dspark.master.rest.enabled=false -XX:TieredStopAtLevel=1"
    environment = os.environ | {"SPARK_DAEMON_JAVA_OPTS": options, "SPARK_HOME": str(get_spark_home())}
    daemon = psutil.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    cleanup.callback(kill_process_tree, daemon)
    return daemon


def count_executors(spark):
    return spark.sparkContext._jsc.sc().getExecutorMemoryStatus().size() - 1  # the driver is listed too


def measure_stages(spark, workers, data, fitted, output_directory):
    """Run each stage into the new `output_directory`. Return the Usage by stage, and the counts of stays and scores."""

    def read_usage():
        executor_seconds = sum_cpu_seconds(workers)
        return time.perf_counter(), executor_seconds, sum_cpu_seconds([psutil.Process()]) - executor_seconds

    shutil.copytree(fitted / "models" / MODEL, output_directory / "models" / MODEL)
    study, store, usages, results = bedwatch.load_study("picu"), bedwatch.TableStore(output_directory), {}, {}
    for stage, function_name in STAGES.items():
        before = read_usage()
        results[stage] = getattr(bedwatch, function_name)(study, store, data=data, models=[MODEL], spark=spark)
        usages[stage] = Usage(*(end - start for start, end in zip(before, read_usage(), strict=True)))
        print(output_directory.name, stage, *(f"{value:.1f}" for value in usages[stage]), file=sys.stderr)
    return usages, (results["ingest"].stay_count, results["score"].score_counts[MODEL])


def print_results(one_executor, two_executors, stay_count, output_directory):
    for usages in (one_executor, two_executors):
        usages["all"] = Usage(*map(sum, zip(*usages.values(), strict=True)))
    print(f"{stay_count:,} stays. The target ratio is {TARGET_RATIO}. Each pair is of one executor and of two.")
    print("Stage | Ratio | Seconds | Executors' core-ms per stay | Driver's core-seconds")
    for stage, two in two_executors.items():
        wall, executor, driver = zip(one_executor[stage], two, strict=True)
        pairs = wall, [1000 * seconds / stay_count for seconds in executor], driver
        print(stage, f"{wall[0] / wall[1]:.2f}", *("{:.2f}, {:.2f}".format(*pair) for pair in pairs), sep=" | ")
    print("Table | Bytes per stay")
    for directory in (output_directory / "ledger", *sorted((output_directory / "tables").iterdir())):
        size_bytes = sum(file.stat().st_size for file in directory.rglob("*.parquet"))
        print(directory.name, f"{size_bytes / stay_count:,.0f}", sep=" | ")


def main(data, fitted):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit(f"expected at least 2 cores, found {len(cores)}")
    executor_cores, driver_cores = cores[:2], cores[2:] or cores[:1]
    os.sched_setaffinity(0, driver_cores)  # before any library sizes its thread pool
    os.environ["SPARK_LOCAL_IP"] = HOST
    from bedwatch.backends.spark_session import get_spark_session
    from bedwatch.study.settings import SparkSettings

    with socket.create_server((HOST, 0)) as probe:
        master_url = f"spark://{HOST}:{(port := probe.getsockname()[1])}"
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bedwatch-executors-")))
        os.environ["SPARK_LOCAL_DIRS"] = str(scratch)
        master = start_daemon(cleanup, driver_cores, "master.Master", "-p", port)
        wait_until(lambda: is_listening(port), [master])
        workers = [
            start_daemon(cleanup, [core], "worker.Worker", "-c", 1, "-d", scratch / f"worker-{core}", master_url)
            for core in executor_cores
        ]
        properties = {"spark.driver.host": HOST, "spark.driver.bindAddress": HOST}
        spark = get_spark_session(SparkSettings(master=master_url, conf=properties))
        cleanup.callback(spark.stop)
        wait_until(lambda: count_executors(spark) == 2, workers)
        measure_stages(spark, workers, data, fitted, scratch / "warm-up")
        two_executors, counts = measure_stages(spark, workers, data, fitted, scratch / "two")
        kill_process_tree(workers.pop())
        wait_until(lambda: count_executors(spark) == 1, workers)
        one_executor, other_counts = measure_stages(spark, workers, data, fitted, scratch / "one")
        assert counts == other_counts, "the numbers of stays and scores differ"
        print(f"The executors ran on cores {executor_cores}, and the driver and the master on {driver_cores}.")
        print_results(one_executor, two_executors, counts[0], scratch / "two")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory of extracts")
    parser.add_argument("fitted", type=Path, help=f"an output directory with a fitted {MODEL}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemons are killed too
    main(**vars(parser.parse_args()))
