"""Starts or connects to a Spark session, and sends it bedwatch's code."""

import os
import re
import subprocess
import sys
import tempfile
import warnings
import weakref
import zipfile
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from pyspark.sql import SparkSession

from bedwatch.backends import spark_install
from bedwatch.errors import BedwatchError
from bedwatch.interrupts import restore_signal_handlers
from bedwatch.network import require_listening
from bedwatch.package import CONF
from bedwatch.study.settings import SparkSettings

# Spark runs a Python worker for each core, so their libraries must not each start a thread for every core too.
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS")
_RUNTIME_PROPERTY = re.compile(r"spark\.sql\.(parquet|execution|files)\.")
_S3_PROPERTIES = {"AWS_ENDPOINT_URL": "endpoint", "AWS_REGION": "endpoint.region"}
_PREPARED_SESSIONS: weakref.WeakSet[SparkSession] = weakref.WeakSet()

# The tests run our pandas UDFs on pandas 3, and the warning would follow every command's output.
warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)


def get_spark_session(settings: SparkSettings) -> SparkSession:
    """Return a session for `spark.remote` or SPARK_REMOTE; or else the active session; or else a new one."""
    if remote := settings.remote or os.environ.get("SPARK_REMOTE"):
        return _connect_session(remote, tuple(settings.conf.items()))
    return SparkSession.getActiveSession() or _start_session(settings)


def get_runtime_properties() -> dict[str, str]:
    """Return the defaults that a running session can take: batch sizes, which suit rows that hold a whole stay."""
    return {key: value for key, value in _read_defaults().items() if _RUNTIME_PROPERTY.match(key)}


def upload_package(spark: SparkSession) -> None:
    """Make a cluster's workers run this process's bedwatch, whichever they have installed."""
    if spark in _PREPARED_SESSIONS:
        return
    if "connect" in type(spark).__module__ or not re.match(r"local(\[|$)", spark.conf.get("spark.master") or ""):
        spark.addArtifacts(str(Path(_zip_package().name, "bedwatch.zip")), pyfile=True)
    _PREPARED_SESSIONS.add(spark)


@cache
def _connect_session(remote: str, properties: tuple[tuple[str, str], ...]) -> SparkSession:
    if not remote.startswith("sc://"):
        raise BedwatchError("spark.remote must start with sc://; for a local Spark, set spark.master")
    address = urlsplit(remote)  # its parameters can hold a token, so no message quotes them
    require_listening(f"sc://{address.hostname}:{address.port or 15002}", "Spark Connect server")
    return SparkSession.builder.remote(remote).config(map=dict(properties)).create()


def _start_session(settings: SparkSettings) -> SparkSession:
    """The study's properties override spark-submit's, which override our defaults."""
    from pyspark import SparkConf, SparkContext
    from pyspark.java_gateway import launch_gateway

    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    if spark_install.is_submitted():
        SparkContext._ensure_initialized()
        submitted = dict(SparkConf().getAll())
    else:
        spark_install.find_java()
        if not {"spark.jars", "spark.jars.packages"} & set(settings.conf):
            spark_install.require_delta_jars()
        submitted = {}
    properties = _read_defaults() | _get_s3_properties() | submitted | settings.conf
    master = settings.master or properties.get("spark.master", "local[*]")
    if master.startswith("local"):
        properties = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"} | properties
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    for limit in _THREAD_LIMITS:
        properties.setdefault(f"spark.executorEnv.{limit}", properties.get("spark.task.cpus", "1"))
    if master.startswith("spark://") and "," not in master:
        require_listening(master, "Spark master")
    if not SparkContext._gateway:
        # The JVM's output is stack traces, which can quote rows.
        stderr = None if os.environ.get("BEDWATCH_DEBUG") else subprocess.DEVNULL
        conf = SparkConf(loadDefaults=False).setAll(list(properties.items()))
        SparkContext._ensure_initialized(gateway=launch_gateway(conf, {"stderr": stderr}))
    with restore_signal_handlers():
        return SparkSession.builder.config(map={**properties}).master(master).appName("bedwatch").getOrCreate()


@cache
def _zip_package() -> tempfile.TemporaryDirectory:
    """Return the directory of `bedwatch.zip`, which lasts as long as this process."""
    directory, package = tempfile.TemporaryDirectory(prefix="bedwatch-"), Path(__file__).parents[1]
    with zipfile.ZipFile(Path(directory.name, "bedwatch.zip"), "w", strict_timestamps=False) as archive:
        for file in package.rglob("*.py"):
            archive.write(file, file.relative_to(package.parent))
    return directory


def _read_defaults() -> dict[str, str]:
    lines = (CONF / "spark" / "spark-defaults.conf").read_text().splitlines()
    return dict(line.split(None, 1) for line in lines if line.startswith("spark."))


def _get_s3_properties() -> dict[str, str]:
    """Spark passes the AWS keys in its environment to Hadoop's connector, but not the endpoint."""
    values = {key: os.environ[name] for name, key in _S3_PROPERTIES.items() if os.environ.get(name)}
    if "endpoint" in values:
        values = {"path.style.access": "true", "endpoint.region": "us-east-1"} | values
    return {f"spark.hadoop.fs.s3a.{key}": value for key, value in values.items()}
