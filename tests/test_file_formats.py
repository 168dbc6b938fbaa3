"""Every input file is read or raises an error, and every row is counted or named in an error."""

import bz2
import csv
import gzip
import io
import zipfile
from datetime import date, datetime

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st

from bedwatch.errors import BedwatchError
from bedwatch.ingest import workbooks
from bedwatch.ingest.file_rows import read_rows
from bedwatch.ingest.files import list_files, split_file
from bedwatch.study.loading import load_study
from exports import LAB_HEADER, LABS, format_labs, ingest_exports

CREATININE = format_labs("Creatinine,110,µmol/L")
EXPECTED_CREATININE = [(1.24432, 1, 2)]
COMMENT_HEADER = f"{LAB_HEADER},comment"


def ingest_labs(directory, content, name="labs.csv", **source):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return ingest_exports(directory, {"labs": LABS}, source)


def build_workbook(**sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("compress", [False, True])
def test_supported_encodings_are_detected(tmp_path, encoding, compress):
    content = CREATININE.replace("\n", "\r\n").encode(encoding)
    result = ingest_labs(tmp_path, *((gzip.compress(content), "labs.csv.gz") if compress else (content,)))
    assert result.get_values("creatinine") == EXPECTED_CREATININE


def test_a_decoding_error_after_the_detection_sample_requires_the_encoding_setting(tmp_path):
    padding = [f"Pain,1,points,{'x' * 100_000}"] * 50
    content = format_labs(*padding, "Creatinine,110,µmol/L,", header=COMMENT_HEADER).encode("cp1252")
    with pytest.raises(BedwatchError, match=r"labs\.csv is not valid utf-8 throughout; set the source's `encoding`"):
        ingest_labs(tmp_path, content)
    assert ingest_labs(tmp_path, content, encoding="cp1252").get_values("creatinine") == EXPECTED_CREATININE


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("labs.csv.bz2", lambda content: bz2.compress(content[:50]) + bz2.compress(content[50:])),
        ("LABS.CSV.GZ", lambda content: gzip.compress(content[:50]) + gzip.compress(content[50:])),
        ("labs.csv.zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
        ("labs.dat", bytes),
        ("labs.tab", bytes),
    ],
)
def test_supported_compressions_and_suffixes_are_read(tmp_path, name, compress):
    assert ingest_labs(tmp_path, compress(CREATININE.encode()), name).get_values("creatinine") == EXPECTED_CREATININE


@pytest.mark.parametrize(
    "name", ["labs_2.zip", "labs_2.csv.xz", "labs.xls", "labs.sas7bdat", "labs.json", "labs.html", "labs_0"]
)
def test_an_unsupported_file_format_raises(tmp_path, name):
    for other_name in ("labs.md", "labs_dictionary.pdf", "notes.zip", "labs.csv"):
        (tmp_path / other_name).write_text(CREATININE)
    assert ingest_labs(tmp_path, CREATININE).counts["kept"] == 2
    with pytest.raises(BedwatchError, match=f"^{name} is not in a supported format"):
        ingest_labs(tmp_path, CREATININE, name)


def test_every_sheet_of_a_workbook_is_read_with_its_types(tmp_path):
    header, midnight = LAB_HEADER.split(","), datetime(2021, 3, 21)
    content = build_workbook(
        query=[["SELECT * FROM labs"]],
        march=[
            ["Labs, March"],
            [],
            header,
            [1, midnight, midnight, "pH", 7.352, None],
            [],
            [1, midnight, None, "K", 4],
        ],
        april=[header[::-1], ["mmol/L", 140, "NA", date(2021, 3, 21), midnight, 1.0]],
    )
    result = ingest_labs(tmp_path, content, "labs.xlsx", decimal=",")
    assert result.get_values("ph") == [(7.352, 16, 16)]
    assert result.get_values("sodium") == [(140, 16, pytest.approx(40 - 1 / 3600))]
    assert result["rejects"].select("row", "reason").rows() == [(6, "no_available_time")]


@pytest.mark.parametrize("layout", ["cells", "below blank rows", "delimited text"])
def test_a_sheet_with_rows_but_no_header_raises(tmp_path, layout):
    row = [1, "2021-03-20 09:00", "2021-03-20 10:00", "Sodium", 140, "mmol/L"]
    sheets_by_layout = {
        "cells": [row],
        "below blank rows": [[None]] * 60 + [row],
        "delimited text": [[",".join(map(str, row))]],
    }
    with pytest.raises(BedwatchError, match=r"labs\.xlsx, sheet 'more' has no column"):
        ingest_labs(
            tmp_path, build_workbook(first=[LAB_HEADER.split(","), row], more=sheets_by_layout[layout]), "labs.xlsx"
        )


def test_a_corrupt_or_oversized_workbook_raises(tmp_path, monkeypatch):
    with pytest.raises(BedwatchError, match=r"labs\.xlsx is damaged"):
        ingest_labs(tmp_path, CREATININE, "labs.xlsx")
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_BYTES", 1000)
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 2000)
    with pytest.raises(BedwatchError, match="unpacks to 2,000 bytes; the limit is"):
        ingest_labs(tmp_path, content.getvalue(), "labs.xlsx")


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(['K,4,mmol/L,"see note', "Na,140,mmol/L,ok"], id="to the end"),
        pytest.param(['K,4,mmol/L,"see note', "Na,140,mmol/L,ok", 'Cl,99,mmol/L,4"', "K,5,mmol/L,"], id="closed later"),
        pytest.param(['K,4,mmol/L,"see note', 'Na,140,mmol/L,"ok"'], id="before a quoted cell"),
        pytest.param(['"K,4,mmol/L,', 'Na",140,mmol/L,'], id="in a middle column"),
        pytest.param(['K,4,mmol/L,"see note', "Na,140,mmol/L"], id="before a short row"),
        pytest.param(['K,4,mmol/L,"x', "Na,140,mmol/L,a, b", 'Cl,99,mmol/L,c, d"'], id="before long rows"),
        pytest.param(['"K,4,mmol/L,', "Na,140,mmol/L,"], id="with too few cells"),
        pytest.param(['K,4,mmol/L,"see note', *["Na,140,mmol/L,ok"] * 60_000], id="over several blocks"),
    ],
)
def test_an_unclosed_quote_raises_with_its_row_number(tmp_path, rows):
    with pytest.raises(BedwatchError, match=r"labs\.csv, row 3: .*quotation mark is never closed"):
        ingest_labs(tmp_path, format_labs("Cl,100,mmol/L,", *rows, header=COMMENT_HEADER))


def test_an_unclosed_quote_is_detected_among_hexadecimal_ids(tmp_path):
    (tmp_path / "a.csv").write_text('id,comment,test\na1f3,"x,K\n9bc2,ok,K\n77de,5",K\n')
    with pytest.raises(BedwatchError, match="row 2: a quotation mark"):
        list(read_rows(next(split_file(list_files(tmp_path)[0])), ["id", "test"]))


def test_a_quoted_multiline_field_is_one_row(tmp_path):
    note = 'K,4,mmol/L,"Seen by ""A"".\nPale, cold, wet, tired, 2 days, no fever, no rash\n\nRepeat at 10:00"'
    result = ingest_labs(tmp_path, format_labs(note, 'Na,140,mmol/L,4" gauze', header=COMMENT_HEADER))
    assert (result.counts["read"], result.counts["kept"]) == (3, 3)


def test_the_unquoted_setting_disables_quote_parsing(tmp_path):
    content = format_labs('K,4,mmol/L,"see note', "Na,140,mmol/L,", header=COMMENT_HEADER).replace(",", "\t")
    assert ingest_labs(tmp_path, content, unquoted=["labs"]).counts["kept"] == 3


@settings(max_examples=150)
@given(st.lists(st.tuples(*[st.sampled_from(["", "ok", '"a, b"', '"open', '4"', '"x\ny"'])] * 2), max_size=6))
def test_no_row_is_silently_dropped_for_any_quoting(tmp_path_factory, comments):
    directory = tmp_path_factory.mktemp("quotes")
    lines = [f"{index},{first},2021-03-20,{second}\n" for index, (first, second) in enumerate(comments)]
    (directory / "a.csv").write_text("".join(["id,first,day,second\n", *lines]))
    try:
        row_count = sum(map(len, read_rows(next(split_file(list_files(directory)[0])), ["id", "day"])))
    except BedwatchError as error:
        assert "row " in str(error)
        assert any('"open' in fields for fields in comments)
    else:
        has_stray_quote = any('"open' in fields for fields in comments)  # it can split a row into two malformed ones
        assert row_count >= len(comments) if has_stray_quote else row_count == len(comments)


def test_rows_above_the_header_or_with_only_unmapped_fields_are_counted(tmp_path):
    header, row = format_labs("K,4,mmol/L,", header=COMMENT_HEADER).splitlines()
    result = ingest_labs(tmp_path, "\n".join(["Labs,,,,,,", row, header, row, ",,,,,,lost sample", ",,,,,,"]))
    assert result["rejects"].sort("row").select("row", "reason").rows() == [(2, "malformed_row"), (5, "empty_row")]


def test_a_header_field_may_contain_a_newline(tmp_path):
    text = io.StringIO()
    csv.writer(text).writerow(["Free\ntext", *LAB_HEADER.split(",")])
    content = f"{text.getvalue()}x,{CREATININE.splitlines()[1]}\n"
    assert ingest_labs(tmp_path, content).get_values("creatinine") == EXPECTED_CREATININE


@pytest.mark.parametrize(
    ("make_content", "message"),
    [
        (lambda: CREATININE + "\n" * 3_000_000, "too many empty rows; the limit is 2,000,000"),
        (lambda: LAB_HEADER + "".join(f",c{n}" for n in range(50_000)), "line 1: 50,006 columns; the limit is 16,384"),
        (lambda: CREATININE + "x\n" * 200_000, "row 3: more or fewer cells than the header; the limit is 100,000"),
        (lambda: "x" * 5_000_000, "line 1: longer than the limit of 1 MiB"),
        (lambda: CREATININE + "x" * 5_000_000, "row 3: longer than the limit of 1 MiB"),
    ],
)
def test_a_file_exceeding_a_size_limit_raises(tmp_path, make_content, message):
    with pytest.raises(BedwatchError, match=message):
        ingest_labs(tmp_path, gzip.compress(make_content().encode(), 1), "labs.csv.gz")


def test_empty_lines_below_a_wide_header_are_not_materialized(tmp_path):
    extra_columns = "".join(f",c{number}" for number in range(5000))
    content = format_labs("Creatinine,110,µmol/L" + "," * 5000, header=LAB_HEADER + extra_columns) + "\n" * 3_000_000
    assert ingest_labs(tmp_path, content).get_values("creatinine") == EXPECTED_CREATININE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30)), "500,000 values"),
        ("a: &a [*a]", "500,000 values"),
        ("a: " + "[" * 200, "50 levels"),
        ("a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 900)), "50 levels"),
    ],
    ids=["nested aliases", "recursive alias", "nesting", "chained aliases"],
)
def test_a_study_file_exceeding_a_size_limit_raises(tmp_path, text, message):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(BedwatchError, match=message):
        load_study(str(tmp_path / "study.yaml"))
