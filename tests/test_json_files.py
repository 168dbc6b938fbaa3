"""NDJSON files as tables of an ordinary mapping."""

import gzip
import json

import pytest

import bedwatch
from bedwatch.errors import BedwatchError
from bedwatch.ingest import json_files
from commands import SECRET
from exports import ingest_exports, write_study

CHART = {
    "holds": "measurements",
    "for_each": "$.readings[*]",
    "paths": {
        "visit": "$.visit.id",
        "at": "$['taken at']",
        "test": "@.name",
        "result": "@.values[?(@.final == true)].n",
    },
    "stay": "visit",
    "observed": "at",
    "code": "test",
    "value": "result",
    "standard_codes": True,
}


def format_record(*heart_rates, **members):
    readings = [
        {"name": "pulse", "values": [{"n": 1, "final": False}, {"n": rate, "final": True}]} for rate in heart_rates
    ]
    record = {"visit": {"id": 1}, "taken at": "2021-03-20 09:00", "readings": readings, "note": "é\u2028"}
    return json.dumps(record | members, ensure_ascii=False)


def ingest_chart(directory, content, name="chart.ndjson", table=CHART, source=None):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return ingest_exports(directory, {"chart": table}, source)


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("chart.jsonl", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("chart_1.ndjson.gz", lambda text: gzip.compress(text.encode("utf-16"))),
    ],
)
def test_each_element_is_a_row_and_each_invalid_line_a_reject(tmp_path, monkeypatch, name, encode):
    monkeypatch.setattr(json_files, "_BATCH_CHARACTERS", 100)
    lines = [format_record(80, 81.5), "", "[1]", format_record(), format_record(999), format_record(82)[:-5]]
    ingested = ingest_chart(tmp_path, encode("\n".join(lines)), name)
    assert ingested.get_values("heart_rate") == [(80, 1, 1), (81.5, 1, 1)]
    rejects = ingested["rejects"].select("row", "reason").rows()
    assert rejects == [(3, "malformed_row"), (4, "unmapped"), (5, "out_of_range"), (6, "malformed_row")]


@pytest.mark.parametrize(
    ("content", "table", "message"),
    [
        (json.dumps({"type": "chart", "a": 1}, indent=1), CHART, "chart.ndjson is not NDJSON"),
        (
            f"{format_record(80, type='Chart')}\n{format_record(81, type=SECRET)}",
            CHART,
            "line 2: its type is not chart",
        ),
        (format_record(80).encode("cp1252", "ignore"), CHART, "is not valid utf-8; set the source's `encoding`"),
        (format_record(80, note="x" * 1000), CHART, "line 1: longer than the limit of 1,000 characters"),
        (format_record(80), CHART | {"unit": "units"}, "has no column units; give each a path in `paths`"),
        (format_record(80), CHART | {"paths": {}}, r"not in a supported format .* NDJSON with `paths`"),
    ],
    ids=range(6),
)
def test_an_unreadable_file_raises_without_quoting_it(tmp_path, monkeypatch, content, table, message):
    monkeypatch.setattr(json_files, "MAX_LINE_CHARACTERS", 1000)
    with pytest.raises(BedwatchError, match=message) as error:
        ingest_chart(tmp_path, content, table=table, source={"type_field": "type"})
    assert SECRET not in str(error.value)


def test_a_truncated_archive_raises(tmp_path):
    content = gzip.compress("\n".join(format_record(rate) for rate in range(60, 200)).encode())
    with pytest.raises(BedwatchError, match="cut short or damaged"):
        ingest_chart(tmp_path, content[:-30], "chart.ndjson.gz")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"paths": {"visit": "visit.id"}}, "must start with"),
        ({"paths": {"visit": "$.visit[?("}}, "is not a JSONPath expression"),
        ({"paths": {"visit": "$.a[?(@.b == 1 || @.b == 2)]"}}, "which is not supported"),
        ({"for_each": []}, "starts with @, but there is no `for_each`"),
        ({"for_each": "$.a'); DROP"}, "is neither"),
    ],
)
def test_an_invalid_path_raises_when_the_study_loads(tmp_path, changes, message):
    with pytest.raises(BedwatchError, match=message):
        bedwatch.load_study(write_study(tmp_path, {"chart": CHART | changes}))


def test_a_cycle_of_parents_raises(tmp_path):
    lookup = {"table": "tests", "key": "test", "parent": "parent", "columns": {"root": "test"}}
    (tmp_path / "tests.csv").write_text("test,parent\na,b\nb,a\n")
    with pytest.raises(BedwatchError, match="in tests, parent has a cycle"):
        ingest_chart(tmp_path, format_record(80), table=CHART | {"lookups": [lookup]})
