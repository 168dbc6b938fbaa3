"""Spark replaces a model's rows by whole files where their statistics allow it, and otherwise through delta-spark."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from bedwatch.backends.arrow_writer import find_model_files
from bedwatch.stages.context import open_backend, write_table
from bedwatch.storage.runs import Run
from bedwatch.storage.tables import TableStore
from bedwatch.storage.transactions import Transaction
from bedwatch.study.settings import SparkSettings


def append_file(directory, models, **options):
    write_deltalake(directory, pa.table({"model": models}), mode="append", **options)
    return DeltaTable(directory)


def test_only_files_of_one_model_are_replaced_whole(tmp_path):
    for models in (["cim", "cim"], ["ensemble"], ["cim"], ["phoenix", "psofa"]):
        table = append_file(tmp_path, models)
    contents = [pq.read_table(tmp_path / path)["model"].to_pylist() for path in find_model_files(table, ["cim"])]
    assert sorted(contents) == [["cim"], ["cim", "cim"]]
    assert find_model_files(table, ["sepsis"]) == []
    assert find_model_files(table, ["psofa"]) is None
    assert find_model_files(table, ["pim3"]) is None  # between the last file's minimum and maximum


def test_a_file_without_statistics_may_hold_any_model(tmp_path):
    table = append_file(tmp_path, ["ensemble"], configuration={"delta.dataSkippingNumIndexedCols": "0"})
    assert find_model_files(table, ["cim"]) is None


@pytest.mark.slow
def test_spark_replaces_one_models_rows_before_and_after_compaction(spark, tmp_path):
    transaction = Transaction(store := TableStore(tmp_path, spark=spark).load_snapshot(), Run("score"))

    def replace_rows(model, risk):
        rows = pa.table({"model": [model], "risk": [risk]})
        with open_backend(store, SparkSettings()) as backend:
            write_table(transaction, backend, "scores", backend.create_dataset(rows), rows.schema, rows.select([0]))
        is_by_spark = "Spark" in next(iter(DeltaTable(tmp_path / "tables/scores").history(1)))["engineInfo"]
        return sorted((row["model"], row["risk"]) for row in store.read_table("scores").to_pylist()), is_by_spark

    replace_rows("cim", 0.1)
    replace_rows("ensemble", 0.2)
    assert replace_rows("cim", 0.3) == ([("cim", 0.3), ("ensemble", 0.2)], False)
    store.access.optimize_table("scores", 1 << 20)
    assert replace_rows("cim", 0.4) == ([("cim", 0.4), ("ensemble", 0.2)], True)
