"""A database table with a column of update times is read incrementally. The database is Spark's embedded Derby."""

from datetime import UTC, datetime

import pytest

import bedwatch
from bedwatch.errors import BedwatchError
from bedwatch.storage.runs import get_last_run
from deliveries import assert_same_tables
from exports import write_study

CHART = {"holds": "measurements", "patient": "mrn", "observed": "taken", "columns": {"hr": "heart_rate"}}
UPDATE_TIMES = {"chart": "last_update", "visits": "changed_on"}


@pytest.fixture
def database(spark, tmp_path):
    """Return the URL of a database with one stay and no results, and a function that executes SQL in it."""
    spark._jvm.System.setProperty("derby.stream.error.file", str(tmp_path / "derby.log"))
    url = f"jdbc:derby:memory:{tmp_path.name};create=true"
    statement = spark._jvm.java.sql.DriverManager.getConnection(url).createStatement()
    create_tables(statement.execute)
    return url, statement.execute


def create_tables(execute_sql):
    execute_sql(
        'CREATE TABLE visits (site CHAR(1), visit INT, mrn VARCHAR(9), came TIMESTAMP, "LEFT" TIMESTAMP, born DATE, '
        "sex CHAR(1), how VARCHAR(9), changed_on DATE)"
    )
    execute_sql('CREATE TABLE chart (mrn VARCHAR(9), taken TIMESTAMP, hr INT, "Last Update" TIMESTAMP)')
    insert_stay(execute_sql, 1, "2021-03-20")


def insert_stay(execute_sql, stay, update_day):
    values = f"'a', {stay}, 'p{stay}', '2021-03-20 08:00:00', NULL, '2016-03-20', 'F', NULL, '{update_day}'"
    execute_sql(f"INSERT INTO visits VALUES ({values})")


def insert_heart_rates(execute_sql, *rows):
    """Insert `(patient, heart rate, update time)`. A heart rate is taken that many seconds after 09:00, modulo 60."""
    for patient, heart_rate, update_time in rows:
        times = f"'2021-03-20 09:00:{heart_rate % 60:02}'", f"'{update_time}'" if update_time else "NULL"
        execute_sql(f"INSERT INTO chart VALUES ('{patient}', {times[0]}, {heart_rate}, {times[1]})")


def load_database_study(directory, url, update_times=UPDATE_TIMES, table=CHART):
    jdbc = {"url": url, "update_times": update_times}
    return bedwatch.load_study(write_study(directory, {"chart": table}, {"jdbc": jdbc}))


def ingest_database(study, output_directory, **options):
    """Return the stored heart rates, and the number of days that were read."""
    bedwatch.ingest_sources(study, store := bedwatch.TableStore(output_directory), **options)
    values = bedwatch.Output(store).sql("SELECT value FROM events ORDER BY value")["value"].tolist()
    empty_file_count = len(UPDATE_TIMES)
    return values, get_last_run(store, "ingest").counts["files"] - empty_file_count


@pytest.mark.parametrize("compare_with_full_read", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_inserts_updates_and_deletes_are_read_by_day(database, tmp_path, compare_with_full_read):
    url, execute_sql = database
    study, today = load_database_study(tmp_path, url), datetime.now(UTC).date()
    insert_heart_rates(
        execute_sql,
        ("p1", 61, "2021-03-20 23:59:59.999999"),
        ("p1", 62, "2021-03-21 00:00:00"),
        ("p1", 63, "2021-03-21 12:00:00"),
        ("p1", 64, "2021-03-22 00:00:00"),
        ("p2", 65, "2021-03-22 12:00:00"),
        ("p1", 66, "2021-03-23 12:00:00"),
        ("p1", 67, "2021-03-24 12:00:00"),
        ("p1", 68, None),
        ("p1", 69, f"{today} 00:00:00"),
    )
    assert ingest_database(study, tmp_path / "out") == ([61, 62, 63, 64, 66, 67, 68, 69], 8)

    insert_stay(execute_sql, 2, "2021-03-25")  # its result is in a day that is not read again
    execute_sql("""UPDATE chart SET hr = 73, "Last Update" = '2021-03-26 10:00:00' WHERE hr = 63""")
    execute_sql("DELETE FROM chart WHERE hr = 66")
    insert_heart_rates(execute_sql, ("p1", 70, "2021-03-24 11:00:00"))  # committed after later update times were read
    execute_sql("UPDATE chart SET hr = hr + 10 WHERE hr IN (68, 69)")
    # The days read are the new stay's; 21, 24 and 26 March; today; and the rows without an update time.
    assert ingest_database(study, tmp_path / "out") == ([61, 62, 64, 65, 67, 70, 73, 78, 79], 6)
    assert not list((tmp_path / "out").glob(".scratch/*"))
    if compare_with_full_read:
        assert ingest_database(study, tmp_path / "full")[1] == 9
        assert_same_tables(tmp_path / "out", tmp_path / "full")


@pytest.mark.slow
def test_an_old_day_is_read_again_only_afresh_or_with_another_query(database, tmp_path):
    url, execute_sql = database
    insert_heart_rates(execute_sql, ("p1", 61, "2021-03-20 12:00:00"))
    assert ingest_database(study := load_database_study(tmp_path, url), tmp_path / "out") == ([61], 2)
    execute_sql("UPDATE chart SET hr = 62")
    assert ingest_database(study, tmp_path / "out") == ([61], 0)
    assert ingest_database(study, tmp_path / "out", afresh=True) == ([62], 2)
    query = 'SELECT mrn, taken, hr + 1 AS hr, "Last Update" FROM chart'
    study = bedwatch.load_study(tmp_path / "study.yaml", [f"sources.own.jdbc.tables.chart.query={query}"])
    assert ingest_database(study, tmp_path / "out") == ([63], 1)
    assert dict(bedwatch.check_study(study, None).sections)["Variables"]["kept"].to_list() == [1]


@pytest.mark.parametrize(
    ("column", "cause"), [("visit", "its type is int"), ("absent", "the table has no such column")]
)
def test_an_update_column_must_hold_times(database, tmp_path, column, cause):
    with pytest.raises(BedwatchError, match=f"jdbc.update_times.visits must be a date or timestamp .* {cause}"):
        ingest_database(load_database_study(tmp_path, database[0], {"visits": column}), tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "message"),
    [("charts", "unknown table 'charts'; did you mean 'chart'"), ("codes", "needs all of its rows")],
)
def test_only_a_mapped_table_can_have_update_times(tmp_path, name, message):
    table = CHART | {"lookups": [{"table": "codes", "key": "code", "columns": ["label"]}]}
    with pytest.raises(BedwatchError, match=message):
        load_database_study(tmp_path, "jdbc:derby:memory:unused", {name: "last_update"}, table)
