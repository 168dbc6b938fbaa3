"""Chooses the backend. pyspark is imported only if Spark is chosen."""

import importlib.util
import os
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any

from bedwatch.backends import spark_install
from bedwatch.backends.interface import Backend
from bedwatch.backends.local import LocalBackend
from bedwatch.errors import BedwatchError
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import SparkSettings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def create_backend(
    store: TableStore, settings: SparkSettings, report_progress: Callable[[float], None] | None = None
) -> Backend[Any]:
    """Return Spark's if the store has or needs a session, or `settings` or the environment ask for one."""
    is_requested = settings.master or settings.remote or "spark.master" in settings.conf
    is_hosted = spark_install.is_submitted() or {"SPARK_REMOTE", "DATABRICKS_RUNTIME_VERSION"} & set(os.environ)
    if not (store.spark or store.needs_spark or is_requested or is_hosted):
        return LocalBackend(store, report_progress)
    spark = store.spark or _get_session(settings)
    from bedwatch.backends.spark import SparkBackend

    return SparkBackend(store, spark)


def connect_store(
    store: TableStore,
    settings: SparkSettings | None = None,
    spark: SparkSession | None = None,
    at: datetime | None = None,
) -> TableStore:
    """Return a snapshot of `store`, with `spark`. If its tables need a session, `settings` give the default."""
    spark = spark or store.spark
    if store.needs_spark:
        spark = spark or _get_session(settings or SparkSettings())
        from bedwatch.backends.spark_session import upload_package

        upload_package(spark)
    return store.load_snapshot(at, spark)


def _get_session(settings: SparkSettings) -> SparkSession:
    if not importlib.util.find_spec("pyspark"):
        raise BedwatchError("this stage needs Spark, and pyspark is not installed")
    from bedwatch.backends.spark_session import get_spark_session

    return get_spark_session(settings)
