"""Spark's requirements besides pyspark: Java, Delta's two jars and the default configuration."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from bedwatch.errors import BedwatchError
from bedwatch.package import CONF

DELTA_VERSION = "4.5.0"
DELTA_JARS = {
    f"io.delta:delta-spark_4.3_2.13:{DELTA_VERSION}": (
        "2b764b00df8992ed9443aa7bd2a22c8de3ac09678ffa5b64875fa5f7fbbe8f14"
    ),
    f"io.delta:delta-storage:{DELTA_VERSION}": "995fb0ddb2b4bcbde287abe5094d75fb460df5b3e343e2a7bb2accd6b838a25e",
}
"""The SHA-256 of each Maven artifact."""
S3_JARS = {
    "org.apache.hadoop:hadoop-aws:3.5.0": "66bd9eefb938b1a1657487324b63c13df2d8b17164a1dd24e0ef37b905bc5baa",
    "software.amazon.awssdk:bundle:2.35.4": "db4b55f24ad1b4e70f17eb1717a4de76a8dadc5a27d764be7c44ff67b2c1c677",
    "software.amazon.s3.analyticsaccelerator:analyticsaccelerator-s3:1.3.1": (
        "4959a9747cbb479c73c3ffbcd479bee5b014f8b2880994585a8693fb9d24675e"
    ),
}
MIN_JAVA_VERSION = 25


@cache
def find_java() -> str:
    """Return the `java` that Spark will start. Raises BedwatchError if none is at least MIN_JAVA_VERSION."""
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=str(Path(home) / "bin") if home else None)
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr if java else ""
    version = re.search(r'version "(\d+)', banner)
    if java and version and int(version.group(1)) >= MIN_JAVA_VERSION:
        return java
    search_path = f"JAVA_HOME ({home})" if home else "PATH"
    raise BedwatchError(
        f"Spark needs Java {MIN_JAVA_VERSION} or later and there is none in {search_path}; "
        f"install one, such as with `apt-get install openjdk-{MIN_JAVA_VERSION}-jre-headless`"
    )


def get_spark_home() -> Path:
    if home := os.environ.get("SPARK_HOME"):
        return Path(home)
    package = importlib.util.find_spec("pyspark")
    if package is None or package.origin is None:
        raise BedwatchError("this stage needs Spark, and pyspark is not installed")
    return Path(package.origin).parent


def is_submitted() -> bool:
    """Return whether spark-submit started this process, in which case the JVM is already running."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def require_delta_jars() -> None:
    if not any((get_spark_home() / "jars").glob("*delta-spark*.jar")):
        raise BedwatchError(f"Spark has no Delta jars in {get_spark_home() / 'jars'}; run `bedwatch setup`")


def set_up_spark(jar_directory: Path | None, with_s3: bool = False) -> Path:
    """Put the jars and defaults into Spark's home, where spark-submit finds them too, and return that directory."""
    home = get_spark_home()
    _remove_other_delta_jars(home / "jars")
    for coordinates, checksum in (DELTA_JARS | (S3_JARS if with_s3 else {})).items():
        if (home / "jars" / (name := _get_jar_name(coordinates))).is_file():
            continue
        with tempfile.TemporaryDirectory() as scratch_directory:
            jar = (jar_directory or _download_jar(coordinates, Path(scratch_directory))) / name
            with jar.open("rb") as content:
                if hashlib.file_digest(content, "sha256").hexdigest() != checksum:
                    raise BedwatchError(f"{name} is not the published file: its checksum differs")
            shutil.copyfile(jar, home / "jars" / name)
    (home / "conf").mkdir(exist_ok=True)
    for defaults in (CONF / "spark").iterdir():
        target = home / "conf" / defaults.name
        # A site's own Spark configuration is never overwritten.
        if not target.exists() or "bedwatch" in target.read_text().casefold():
            shutil.copyfile(defaults, target)
    return home


def _remove_other_delta_jars(jar_directory: Path) -> None:
    """An upgrade of pyspark leaves the previous jars in its package. A site's SPARK_HOME is never changed."""
    for jar in (*jar_directory.glob("delta-spark_*.jar"), *jar_directory.glob("delta-storage-[0-9]*.jar")):
        if jar.name in map(_get_jar_name, DELTA_JARS):
            continue
        if os.environ.get("SPARK_HOME"):
            raise BedwatchError(f"{jar} conflicts with Delta {DELTA_VERSION}; remove it, or unset SPARK_HOME")
        jar.unlink()


def _get_jar_name(coordinates: str) -> str:
    return "{1}-{2}.jar".format(*coordinates.split(":"))


def _download_jar(coordinates: str, directory: Path) -> Path:
    """Fetch one jar into `directory`, without its dependencies, with the Ivy that Spark ships."""
    ivy = next((get_spark_home() / "jars").glob("ivy-*.jar"))
    command = [find_java(), "-jar", str(ivy), "-cache", str(directory / "cache"), "-notransitive", "-confs", "master"]
    command += ["-dependency", *coordinates.split(":"), "-retrieve", f"{directory}/[artifact]-[revision].[ext]"]
    if subprocess.run(command, capture_output=True).returncode != 0:
        raise BedwatchError(
            f"could not download {coordinates}; put the jars in a directory and set BEDWATCH_JARS to it"
        )
    return directory
