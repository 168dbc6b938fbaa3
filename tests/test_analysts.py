"""The views, the documented queries, and table access from notebooks, commands and Spark."""

import re
import shutil
from datetime import UTC, date, datetime, timedelta

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from bedwatch.errors import BedwatchError
from bedwatch.notebook import Output
from bedwatch.schemas import SCORES, STAYS
from bedwatch.storage.runs import Run
from bedwatch.storage.tables import TableStore
from bedwatch.storage.transactions import Transaction
from shell import ROOT, assert_one_line_error, run_subprocess

QUERIES_PAGE = (ROOT / "docs/queries.md").read_text()
EXPECTED = {
    "SELECT model, hospital_id, hours, risk, alert FROM {}latest_risk": [
        ("a", "1", 12, 0.4, False),
        ("b", "1", 6, 0.9, True),
    ],
    "SELECT hospital_id, period, a_risk, coalesce(b_risk, -1) FROM {}period_risks": [
        ("1", 1, 0.5, 0.9),
        ("1", 2, 0.4, -1),
        ("2", 1, 0.25, -1),
    ],
    "SELECT model, hospital_id, hours, risk_before, rise FROM {}largest_rises": [("a", "1", 6, 0.125, 0.375)],
    "SELECT hospital_id, day, stays, stays_with_alert, alerts FROM {}daily_alerts WHERE model = 'a'": [
        ("1", date(2020, 1, 1), 1, 0, 0),
        ("1", date(2020, 1, 2), 1, 1, 1),
        ("2", date(2020, 1, 2), 1, 0, 0),
    ],
}


def list_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", QUERIES_PAGE, re.DOTALL)


@pytest.fixture
def small_output(tmp_path):
    """An output with stay 7 at two hospitals. That of hospital 1 is open."""
    store, start = TableStore(tmp_path / "it's ${here}"), datetime(2020, 1, 1, 20, tzinfo=UTC)
    key = {"stay_id": "7", "patient_id": "p"}
    scores = [("a", "1", 3, 0.125), ("a", "1", 6, 0.5), ("a", "1", 12, 0.4), ("b", "1", 6, 0.9), ("a", "2", 6, 0.25)]
    rows = [
        key
        | {"model": model, "hospital_id": hospital, "hours": hours, "risk": risk, "alert": risk >= 0.5}
        | {"period": -(-hours // 6), "scored_for": start + timedelta(hours=hours)}
        for model, hospital, hours, risk in scores
    ]
    transaction = Transaction(store.load_snapshot(), Run("ingest"))
    transaction.write_rows("scores", pa.Table.from_pylist(rows, SCORES))
    transaction.write_rows(
        "stays",
        pa.Table.from_pylist([key | {"hospital_id": "1"}, key | {"hospital_id": "2", "length_hours": 9}], STAYS),
    )
    transaction.record_run()
    for model in "ab":
        Transaction(store.load_snapshot(), Run("score", model)).record_run()
    return Output(store.output_directory)


def test_views_give_the_expected_rows_in_duckdb_and_in_the_spark_catalogue(small_output, spark):
    small_output.register(spark, "risk")
    small_output.register(spark, "risk")
    for query, rows in EXPECTED.items():
        assert sorted(small_output.sql(query.format("")).itertuples(index=False, name=None)) == rows
        assert sorted(map(tuple, spark.sql(query.format("risk.")).collect())) == rows
    assert spark.catalog.getTable("risk.latest_risk").description.startswith("A row for each model and open stay")
    assert spark.sql("DESCRIBE DETAIL risk.scores").first().description == "A row for each model, stay and scoring time"
    spark.sql("DROP SCHEMA risk CASCADE")
    assert len(small_output.table("scores")) == 5


def test_notebook_filters_are_parameterized_and_invalid_arguments_are_rejected(small_output):
    assert small_output.table("scores", model="a", hospital_id="2")["risk"].tolist() == [0.25]
    assert small_output.table("scores", model="a' OR '1'='1").empty
    with pytest.raises(BedwatchError, match="did you mean 'scores'"):
        small_output.table("score")
    with pytest.raises(BedwatchError, match="hospitals 1, 2 each have that stay"):
        small_output.plot("7")
    with pytest.raises(BedwatchError, match="no such stay"):
        small_output.plot("8")


def test_every_table_and_column_has_a_comment(picu, nicu, ward):
    for store in (pipeline.store for pipeline in (picu, nicu, ward)):
        for table in map(store.access.open_table, store.list_tables()):
            assert table.metadata().description
            assert [field.name for field in table.schema().fields if not field.metadata.get("comment")] == []


def test_the_table_reference_matches_the_schemas():
    assert run_subprocess("python", "scripts/table-reference").stdout == (ROOT / "docs/reference.md").read_text()


def test_documented_queries_commands_and_notebook_code_run(picu, tmp_path, monkeypatch):
    shutil.copytree(picu.store.output_directory, tmp_path / "out/demo")
    monkeypatch.chdir(tmp_path)
    empty_queries = [query for query in list_code_blocks("sql") if Output("out/demo").sql(query).empty]
    assert ["latest_risk" in query for query in empty_queries] == [True]  # no simulated stay is open

    exec(list_code_blocks("python")[0], namespace := {})
    assert len(namespace["results"]) > 10
    assert len(namespace["figure"].axes) > 3

    result = run_subprocess("sh", "-ec", f'cd "$0"\n{list_code_blocks("sh")[0]}', tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(pl.read_parquet("lactate.parquet")) == len(Output("out/demo").table("events", variable="lactate")) > 0
    assert pd.read_csv("alerts.csv")["alerts"].sum() == pl.DataFrame(picu.store.read_table("scores"))["alert"].sum()
    assert "CREATE OR REPLACE VIEW `risk`.`latest_risk`" in (tmp_path / "register.sql").read_text()

    plot = ("bedwatch", "plot", namespace["stay"].stay_id, "--out", picu.store.output_directory, "--to")
    assert run_subprocess(*plot, tmp_path / "stay.svg").returncode == 0
    assert all(text in (tmp_path / "stay.svg").read_text() for text in ("ensemble risk", "Heart rate", "1. "))
    assert_one_line_error(
        run_subprocess("bedwatch", "sql", "--out", picu.store.output_directory, "--to", "a.xlsx", "SELECT 1"),
        ".csv or .parquet",
    )
