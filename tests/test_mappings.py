"""Mapping options and their expected output tables."""

import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

from bedwatch.errors import BedwatchError
from bedwatch.ingest.patterns import find_standard_variable
from bedwatch.onboarding.check import check_study
from bedwatch.stages import Pipeline
from bedwatch.study.loading import load_study
from exports import STAYS, VISITS, ingest_exports, write_files, write_study
from extracts import Ingested

WIDE = {"holds": "measurements", "stay": "visit", "observed": "at"}
LONG = WIDE | {"code": "test", "value": "result", "unit": "unit", "standard_codes": True}


def list_drug_spans(result):
    spans = result["records"]["spans"].explode().struct.unnest()
    return spans.select("name", pl.col("start", "stop") / 3600).rows()


def test_a_wide_table_counts_each_non_empty_field(tmp_path):
    columns = {"Pulse": "heart_rate", "BP": "systolic_pressure/diastolic_pressure", "sugar": ["glucose", "mmol/L"]}
    chart = """
        visit,at,pulse,bp,sugar,note
        1,2021-03-20 09:00,90,120/80,5,fine
        1,2021-03-20 10:00,,,,asleep
        1,2021-03-20 11:00,900,,,
        """
    result = ingest_exports(tmp_path, {"chart": WIDE | {"columns": columns}}, chart=chart)
    assert result.get_values("heart_rate") == [(90, 1, 1)]
    assert result.get_values("diastolic_pressure") == [(80, 1, 1)]
    assert result.get_values("glucose") == [(90.08, 1, 5)]  # no available time, so the default 4-hour delay
    assert (result.counts["read"], result.list_reject_reasons()) == (1 + 3 + 1 + 1, ["empty_row", "out_of_range"])


def test_one_column_maps_to_two_variables_with_disjoint_ranges(tmp_path):
    table = WIDE | {
        "columns": {"ca": "calcium|ionised_calcium"},
        "default_units": {"calcium": "mg/dL", "ionised_calcium": "mmol/L"},
    }
    result = ingest_exports(
        tmp_path, {"chart": table | {"offsets": "hours"}}, chart="visit,at,ca\n1,1,9\n1,2,1.2\n1,3,99\n"
    )
    assert (result.get_values("calcium"), result.get_values("ionised_calcium")) == ([(9, 1, 5)], [(1.2, 2, 6)])
    assert result.list_reject_reasons() == ["out_of_range"]


def test_offsets_are_relative_to_the_stay_start_with_or_without_timestamps(tmp_path):
    table = WIDE | {"offsets": "minutes", "available": "seen", "columns": {"hr": "heart_rate"}}
    chart = "visit,at,seen,hr\n1,-30,90.5,80\n1,soon,1,81\n1,1e30,1,82\n"
    assert ingest_exports(tmp_path, {"chart": table}, chart=chart).get_values("heart_rate") == [(80, -0.5, 90.5 / 60)]
    stays = {
        "holds": "stays",
        "offsets": "minutes",
        "stay": "visit",
        "patient": "visit",
        "start": "came",
        "end": "left",
    }
    result = ingest_exports(
        tmp_path, {"visits": stays, "chart": table}, chart=chart, visits="visit,came,left\n1,-60,120\n"
    )
    assert result.get_values("heart_rate") == [(80, 0.5, 150.5 / 60)]
    assert result["stays"].select("started_at", "length_hours", "died").rows() == [(None, 3, None)]
    assert result.list_reject_reasons() == ["unreadable_time"] * 2


@pytest.mark.parametrize(
    ("code", "variable"),
    [
        ("2345-7", "glucose"),
        ("LOINC/8867-4", "heart_rate"),
        ("Sodium, serum", "sodium"),
        ("Calcium, ionized", "ionised_calcium"),
        ("Bilirubin total", "bilirubin"),
        ("Bilirubin, direct", "direct_bilirubin"),
        ("Glucose, urine", None),
        ("pH venous", None),
        ("Hemoglobin A1c", None),
        ("PO2", None),
    ],
)
def test_standard_codes_resolve_to_variables(code, variable):
    assert find_standard_variable(code, load_study("picu").variables) == variable


def test_loinc_codes_are_unique_and_have_valid_check_digits():
    codes = [code for variable in load_study("picu").variables.values() for code in variable.loinc]
    assert len(codes) == len(set(codes)) > 60
    for code in codes:
        digits = [int(digit) * (1 + index % 2) for index, digit in enumerate(code.replace("-", "")[::-1])]
        assert sum(digit // 10 + digit % 10 for digit in digits) % 10 == 0, code


def test_a_code_takes_precedence_over_the_name_and_ucum_units_are_parsed(tmp_path):
    labs = """
        visit,at,loinc,test,result,unit
        1,2021-03-20 09:00,2350-7,Glucose,100,mg/dL
        1,2021-03-20 09:00,,Glucose,110,mg/dL
        1,2021-03-20 09:00,8310-5,,98.6,[degF]
        1,2021-03-20 09:00,8867-4,,70,{beats}/min
        """
    result = ingest_exports(tmp_path, {"labs": LONG | {"code": ["loinc", "test"]}}, labs=labs)
    assert [result.get_values(name)[0][0] for name in ("glucose", "temperature", "heart_rate")] == [110, 37, 70]
    assert result.list_reject_reasons() == ["unmapped"]


def test_hospital_units_override_default_units(tmp_path):
    table = LONG | {
        "hospital": "site",
        "lookups": [{"table": "visits", "key": "visit", "columns": "site"}],
        "default_units": {"glucose": "mg/dL"},
        "hospital_units": {"b": {"glucose": "mmol/L"}},
    }
    labs = "visit,at,test,result,unit\n" + "".join(
        f"{row},2021-03-20 09:00,glucose,10,{unit}\n" for row, unit in ((1, ""), (2, ""), (2, "mg/dL"))
    )
    result = ingest_exports(
        tmp_path, {"labs": table}, labs=labs, visits=STAYS + STAYS.splitlines()[1].replace("a,1", "b,2")
    )
    assert [value for value, *_ in result.get_values("glucose")] == [10, 10, 180.16]


def test_row_filters_blank_patterns_and_path_captures_are_applied(tmp_path):
    table = {
        "holds": "measurements",
        "parts": {"file_path": r"stay_(?P<visit>\d+)"},
        "stay": "visit",
        "observed": "at",
        "columns": {"hr": "heart_rate"},
        "blanks": {"hr": "^-1$"},
        "only": {"status": "final|amended"},
        "unless": {"bed": "test"},
    }
    rows = ["80,final,7", "81,draft,7", "82,,7", "83,amended,test bed", "-1,final,7"]
    chart = "at,hr,status,bed\n" + "".join(f"2021-03-20 09:00,{row}\n" for row in rows)
    result = ingest_exports(tmp_path, {"chart": table}, chart__stay_1=chart)
    assert result.get_values("heart_rate") == [(80, 1, 1)]
    assert result.counts["reasons"] == {"filtered": 3, "empty_row": 1}


def test_a_stop_row_ends_all_active_orders_of_the_drug(tmp_path):
    table = {"holds": "drug_orders", "stay": "visit", "offsets": "hours", "drug": "drug", "start": "at"}
    table |= {"ongoing": {"drug": "."}, "is_stop": {"action": "stop"}}
    rows = ["1,dopamine,start", "3,dopamine,change", "5,dopamine,stop", "5,dopamine,start", "4,heparin,stop"]
    result = ingest_exports(
        tmp_path, {"pumps": table}, pumps="visit,at,drug,action\n" + "".join(f"1,{row}\n" for row in rows)
    )
    assert list_drug_spans(result) == [("dopamine", 1, 5), ("dopamine", 3, 5), ("dopamine", 5, None)]
    assert result.counts["kept"] == 6


@pytest.mark.parametrize(
    ("disposition", "deaths", "died", "hours"),
    [
        ("home", ["2021-04-01 10:00"], False, []),  # after discharge
        ("home", ["2021-03-22"], False, []),
        ("", ["2021-03-22"], True, [48]),
        ("", ["2021-03-22 08:30"], True, [48]),
        ("", ["2021-03-22 18:00"], None, []),
        ("", ["2021-04-01"], None, []),
        ("", [], None, []),
        ("died", [], True, [48]),  # a death with no time
        ("died", ["2021-03-21 20:00"], True, [36]),
        ("home", ["2021-03-25 10:00", "2021-03-21 20:00"], True, [36]),  # two records
        ("home", ["2020-01-01"], None, []),  # before the admission
    ],
)
def test_death_records_are_joined_from_a_registry(tmp_path, disposition, deaths, died, hours):
    table = VISITS | {
        "death_record": "on",
        "lookups": [{"table": "deaths", "key": "mrn", "columns": "on", "first_by": "on"}],
    }
    registry_csv = "mrn,on\n" + "".join(f"p1,{death}\n" for death in deaths)
    result = ingest_exports(tmp_path, {"visits": table}, visits=STAYS.replace("home", disposition), deaths=registry_csv)
    assert (result["stays"]["died"].item(), result["outcomes"]["hours"].to_list()) == (died, hours)
    assert result["stays"]["age_years"].item() == pytest.approx((1826 + 1 / 3) / 365.25)


def test_a_flat_file_gives_both_stays_and_results(tmp_path):
    header, row = STAYS.splitlines()
    flat = f"{header},at,hr\n{row},1,80\n{row},2,90\n"
    table = WIDE | {"from_table": "visits", "offsets": "hours", "columns": {"hr": "heart_rate"}}
    result = ingest_exports(tmp_path, {"chart": table}, visits=flat)
    assert (len(result["stays"]), result.get_values("heart_rate")) == (1, [(80, 1, 1), (90, 2, 2)])


def test_sources_with_different_layouts_timezones_and_ids_are_combined(tmp_path):
    stays = {key: value for key, value in VISITS.items() if key != "hospital"}
    north = {
        "format": "tables",
        "folder": "north",
        "tables": {"visits": stays, "chart": LONG},
        "timezone": "Europe/Oslo",
    }
    south = {
        "format": "tables",
        "folder": "south",
        "tables": {"visits": stays, "chart": WIDE | {"offsets": "hours", "columns": {"hr": "heart_rate"}}},
    }
    write_files(
        tmp_path,
        north__visits=STAYS,
        north__chart="visit,at,test,result,unit\n1,2021-03-20 09:00,Pulse,80,bpm\n",
        south__visits=STAYS,
        south__chart="visit,at,hr\n1,2,90\n",
    )
    with pytest.raises(BedwatchError, match="north and south name no hospital"):
        load_study(write_study(tmp_path, sources={"north": north, "south": south}))
    sources = {"north": north | {"hospital_id": "n"}, "south": south | {"hospital_id": "s"}}
    result = Ingested(tmp_path, write_study(tmp_path, sources=sources))
    assert result["stays"].select("hospital_id", pl.col("started_at").dt.hour()).rows() == [("n", 7), ("s", 8)]
    assert result.get_values("heart_rate") == [(80, 1, 1), (90, 2, 2)]


def test_a_result_in_two_tables_is_deduplicated_to_its_earliest_availability(tmp_path):
    labs = "visit,at,test,result,unit\n1,2021-03-20 09:00,Temperature,98.6,F\n"
    tables = {"labs": LONG, "chart": WIDE | {"available": "seen", "columns": {"t": "temperature"}}}
    result = ingest_exports(
        tmp_path, tables, labs=labs, chart="visit,at,seen,t\n1,2021-03-20 09:00,2021-03-20 12:00,37\n"
    )
    assert (result.get_values("temperature"), result.list_reject_reasons()) == ([(37, 1, 1)], ["duplicate"])


def test_a_custom_variable_is_ingested_and_featurized(tmp_path):
    crp = {
        "label": "CRP",
        "unit": "mg/L",
        "range": [0, 800],
        "units": {"mg/dL": 10},
        "names": "c_reactive_protein",
        "laboratory": True,
    }
    settings = {"variables": {"crp": crp}, "periods": {"variables": ["crp"]}}
    labs = "visit,at,test,result,unit\n1,2021-03-20 13:00,C-reactive protein,4.2,mg/dl\n"
    features = ingest_exports(tmp_path, {"labs": LONG}, settings=settings, labs=labs).featurize_periods()
    assert features["crp_mean"][:2].to_list() == [None, 42]


def test_a_delta_source_yields_current_rows_with_partition_columns(tmp_path, spark):
    rows = pl.DataFrame({"Visit": "1", "at": [1, 2, 3], "hr": [80, 81, 82]})
    write_deltalake(tmp_path / "chart", rows.to_arrow(), partition_by="Visit")
    DeltaTable(tmp_path / "chart").delete("hr = 81")
    table = WIDE | {"offsets": "hours", "columns": {"hr": "heart_rate"}}
    assert ingest_exports(tmp_path, {"chart": table}).get_values("heart_rate") == [(80, 1, 1), (82, 3, 3)]

    # As Databricks writes them: deleted rows stay in the files, whose columns have other names.
    path = tmp_path / "later"
    options = {"delta.enableDeletionVectors": "true", "delta.columnMapping.mode": "name"}
    spark.createDataFrame(rows.to_arrow()).coalesce(1).write.format("delta").options(**options).save(str(path))
    spark.sql(f"DELETE FROM delta.`{path}` WHERE hr = 80")
    assert ingest_exports(tmp_path, {"later": table}).get_values("heart_rate") == [(81, 2, 2), (82, 3, 3)]


def test_a_jdbc_source_matches_files_and_its_credentials_are_not_stored(tmp_path, spark, monkeypatch):
    table = WIDE | {"columns": {"hr": "heart_rate"}}
    expected = ingest_exports(
        tmp_path, {"chart": table}, {"timezone": "Asia/Tokyo"}, chart="visit,at,hr\n1,2021-03-20 09:00,80.5\n"
    )
    spark._jvm.System.setProperty("derby.stream.error.file", str(tmp_path / "derby.log"))
    url = f"jdbc:derby:memory:{tmp_path.name};create=true"
    connection = spark._jvm.java.sql.DriverManager.getConnection(url)
    for statement in (
        'CREATE TABLE visits (site CHAR(1), visit INT, mrn VARCHAR(9), came TIMESTAMP, "LEFT" TIMESTAMP, born DATE, '
        "sex CHAR(1), how VARCHAR(9))",
        "INSERT INTO visits VALUES "
        "('a', 1, 'p1', '2021-03-20 08:00:00', '2021-03-22 08:00:00', '2016-03-20', 'F', 'home')",
        'CREATE TABLE obs (visit DECIMAL(9), "AT" TIMESTAMP, hr DECIMAL(4, 1))',
        "INSERT INTO obs VALUES (1, '2021-03-20 09:00:00', 80.5)",
    ):
        connection.createStatement().execute(statement)

    def build_pipeline(**jdbc):
        jdbc_settings = {"url": url, "user": "app", "password_env": "WARD_DB"} | jdbc
        study = write_study(tmp_path, {"chart": table}, {"timezone": "Asia/Tokyo", "jdbc": jdbc_settings})
        return Pipeline(load_study(study), tmp_path / "out")

    with pytest.raises(BedwatchError, match=r"WARD_DB .* is not set"):
        build_pipeline().ingest()
    monkeypatch.setenv("WARD_DB", "s3cret")
    with pytest.raises(BedwatchError, match="table chart cannot be read"):
        build_pipeline().ingest()
    (pipeline := build_pipeline(tables={"chart": "obs"})).ingest()
    for name in ("stays", "records"):
        assert pipeline.store.read_table(name).to_pylist() == expected.tables[name].to_pylist()
    assert dict(check_study(pipeline.study, None).sections)["Variables"].select("variable", "kept").rows() == [
        ("heart_rate", 1)
    ]
    assert "jdbc" not in pipeline.store.read_table("runs")["study"][0].as_py()
    assert not list(pipeline.store.output_directory.glob(".scratch/*"))


def ingest_lactates(directory, factor_at_b, b_count=40, a_count=120, **settings):
    visits = [
        f"{'ab'[stay < b_count]},{stay},p{stay},2021-03-20 08:00,2021-03-22 08:00,2016-03-20,F,home"
        for stay in range(b_count + a_count)
    ]
    labs = [
        f"{stay},2021-03-20 0{hour}:00,lactate,{(1 + stay % 5 / 4) * (factor_at_b if stay < b_count else 1)},mmol/L"
        for stay in range(b_count + a_count)
        for hour in range(6, 10)
    ]
    files = {
        "visits": "\n".join([STAYS.splitlines()[0], *visits]),
        "labs": "\n".join(["visit,at,test,result,unit", *labs]),
    }
    return ingest_exports(directory, {"labs": LONG}, settings=settings, **files)


def test_a_hospital_with_a_mislabelled_unit_raises(tmp_path):
    with pytest.raises(
        BedwatchError, match=r"lactate at hospital b looks like mg/dL, not mmol/L: it is about 13\.1 there and 1\.46"
    ):
        ingest_lactates(tmp_path, 9)
    assert ingest_lactates(tmp_path, 9, limits={"trusted_units": {"b": ["lactate"]}}).counts["rejected"] == 0
    assert ingest_lactates(tmp_path, 2).counts["rejected"] == 0  # sicker patients
    with pytest.raises(
        BedwatchError, match="160 of 160 rows of lactate at hospital b have an unknown unit or an implausible"
    ):
        ingest_lactates(tmp_path, 1000, a_count=400)


def test_one_mostly_rejected_file_among_valid_ones_raises(tmp_path):
    def format_chart(year, row_count):
        return "visit,at,hr\n" + "".join(
            f"1,{year}-03-20 09:{row // 60:02}:{row % 60:02},80\n" for row in range(row_count)
        )

    table = WIDE | {"columns": {"hr": "heart_rate"}}
    with pytest.raises(BedwatchError, match=r"150 of 150 rows of chart_2\.csv were rejected, mostly as after_stay"):
        ingest_exports(tmp_path, {"chart": table}, chart_1=format_chart(2021, 3000), chart_2=format_chart(2022, 150))
    assert ingest_exports(tmp_path, {"chart": table | {"beyond_stays": True}}).counts["reasons"] == {"after_stay": 150}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"chart": WIDE}, "for a long table, or `columns`"),
        ({"chart": WIDE | {"columns": {"hr": "hart_rate"}}}, "did you mean 'heart_rate'"),
        ({"chart": LONG | {"hospital_units": {"a": {"glucose": "mmol/L"}}}}, "needs `hospital`"),
        ({"visits": VISITS | {"died": {}}}, "every disposition would count as survival"),
        ({"visits": VISITS | {"start": []}}, "give `start`, or `offsets`"),
        ({"visits": VISITS | {"end": "TODO"}}, "decide what is marked TODO: sources.own.tables.visits.end"),
    ],
)
def test_an_invalid_mapping_raises(tmp_path, tables, message):
    with pytest.raises(BedwatchError, match=message):
        load_study(write_study(tmp_path, tables))
