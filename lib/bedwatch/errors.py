"""Errors that the user can correct, and their extraction from a worker's stack trace."""

import re


class BedwatchError(Exception):
    """An error whose message is one line that names the cause. It never quotes patient data."""


class ConcurrentRunError(BedwatchError):
    def __init__(self, output_directory: object) -> None:
        super().__init__(f"another bedwatch run is writing to {output_directory}")


_WORKER_ERROR = re.compile(r"bedwatch\.[a-z_.]+\.[A-Z]\w+: (.+)")
_CAUSE = re.compile(r"\b((?:[a-z_][\w$]*\.)*[A-Z]\w*(?:Error|Exception))(?=:|\s*$)", re.MULTILINE)
_MESSAGES_BY_PATTERN = {
    "No space left on device": "the disk is full",
    "Disk quota exceeded": "the disk is full",
    "File too large": "a file exceeds the file system's size limit",
    "no locator available": "Numba cannot write its cache; set NUMBA_CACHE_DIR to a writable directory",
    "S3AFileSystem not found": "Spark has no S3 connector; run `bedwatch setup --s3` on every node",
    "DATA_SOURCE_NOT_FOUND": "Spark has no Delta jars; run `bedwatch setup` on every node",
    "DELTA_CONFIGURE_SPARK_SESSION": "the Spark session lacks Delta's extension and catalogue; see conf/spark",
    "Forbidden|Access Denied|AccessDenied|Unable to locate credentials": (
        "the object store rejected the credentials; see AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    ),
    "NoSuchBucket|specified bucket does not exist": "the object store has no such bucket",
    "Could not connect to the endpoint URL": "the object store is unreachable; see AWS_ENDPOINT_URL",
    "node running low on memory": "out of memory, so Ray stopped a worker; lower ray.workers, or free some memory",
    "OutOfMemoryError": "out of memory; for Spark, raise spark.driver.memory or spark.executor.memory",
}


def find_worker_error(error: BaseException) -> BedwatchError | None:
    """Return the BedwatchError that a Spark or Ray worker raised, if the trace in `error` has one."""
    return BedwatchError(match[1]) if (match := _WORKER_ERROR.search(str(error))) else None


def format_error(error: BaseException) -> str:
    """Return a one-line message for `error`, which Spark or Ray may have wrapped in a stack trace.

    Another library's message may quote rows, so only its exception type is reported.
    """
    if isinstance(error, BedwatchError):
        return str(error)
    text = str(error)
    if worker_error := find_worker_error(error):
        return str(worker_error)
    for pattern, message in _MESSAGES_BY_PATTERN.items():
        if re.search(pattern, text):
            return message
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if missing := re.search(r"No module named '(\w+)", text):
        return f"the Python package {missing[1]} is not installed here, or on the cluster's workers"
    return f"unexpected {describe_cause(error)}"


def describe_cause(error: BaseException) -> str:
    cause = (_CAUSE.findall(str(error)) or [type(error).__name__])[-1]
    return f"{cause}; set BEDWATCH_DEBUG=1 for the trace, which may quote patient data"
