"""CSV dialects, file layouts and corrupt files."""

import calendar
import csv
import gzip
import io
import random
import re
from collections import Counter

import polars as pl
import pytest

from bedwatch.errors import BedwatchError
from bedwatch.ingest import file_rows, text_files
from bedwatch.ingest.cells import to_number
from bedwatch.ingest.entry_partitions import SAMPLE, EntryPartitioner
from bedwatch.ingest.extracts import Extracts
from bedwatch.simulation.picu import simulate_picu
from bedwatch.study.loading import load_study
from extracts import Ingested


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    simulate_picu(directory, 12, seed=2, hospital_count=4, file_format="csv")
    return directory, Ingested(directory).get_canonical_rows()


def rewrite_csv(text, map_field=lambda field: field, map_rows=lambda body: body, **dialect):
    header, *body = csv.reader(io.StringIO(text))
    output = io.StringIO()
    csv.writer(output, **dialect).writerows([header, *map_rows([[map_field(field) for field in row] for row in body])])
    return output.getvalue()


VARIANTS = {
    "semicolons and decimal commas": lambda text: rewrite_csv(
        text, lambda c: re.sub(r"^(-?\d+)\.", r"\1,", c), delimiter=";"
    ),
    "tabs": lambda text: rewrite_csv(text, delimiter="\t"),
    "all quoted": lambda text: rewrite_csv(text, quoting=csv.QUOTE_ALL),
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "headers in capitals with spaces": lambda text: re.sub(
        r"^.*", lambda m: m[0].upper().replace("_", " "), text, count=1
    ),
    "a title above": lambda text: "Extract for study 12, March\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n\n,,\n  \n" + "," * text.split("\n")[0].count(",") + "\n", 3),
    "padded cells and NULLs": lambda text: rewrite_csv(text, lambda cell: f" {cell} " if cell else "NULL"),
    "day first": lambda text: re.sub(r"(\d{4})-(\d\d)-(\d\d)", r"\3/\2/\1", text),
    "offsets": lambda text: re.sub(r"(-\d\d) (\d\d:\d\d:\d\d)", r"\1T\2+00:00", text),
    "quoted line breaks": lambda text: rewrite_csv(
        text, lambda cell: re.sub(r"^([A-Z][a-z]+) (?=[A-Z])", "\\1\r\n", cell)
    ),
    "months by name": lambda text: re.sub(
        r"(\d{4})-(\d\d)-(\d\d)", lambda m: f"{m[3]}-{calendar.month_abbr[int(m[2])]}-{m[1]}", text
    ),
    "no last line break": str.rstrip,
    "rows shuffled": lambda text: rewrite_csv(text, map_rows=lambda rows: random.Random(0).sample(rows, len(rows))),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_dialects_give_identical_tables(baseline, tmp_path, variant):
    directory, expected = baseline
    for file in directory.glob("*.csv"):
        (tmp_path / file.name).write_bytes(VARIANTS[variant](file.read_text()).encode())
    assert Ingested(tmp_path).get_canonical_rows() == expected


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "quoted line breaks"])
def test_csv_dialects_give_identical_tables_for_the_eicu_demo(real_data, tmp_path, variant):
    for name in ("patient", "lab", "vitalaperiodic", "medication"):
        lines = gzip.decompress((real_data("eicu-demo") / f"{name}.csv.gz").read_bytes()).decode().splitlines(True)
        for directory, transform in (("clean", str), ("saved", VARIANTS[variant])):
            (tmp_path / directory).mkdir(exist_ok=True)
            (tmp_path / directory / f"{name}.csv").write_bytes(transform("".join(lines[:3000])).encode())
    assert (
        Ingested(tmp_path / "saved", "eicu").get_canonical_rows()
        == Ingested(tmp_path / "clean", "eicu").get_canonical_rows()
    )


def test_a_gzipped_file_is_read_in_batches_and_its_rejects_are_partitioned(extract, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW_BYTES", 20_000)
    monkeypatch.setattr(text_files, "_BATCH_BYTES", 1)
    monkeypatch.setattr(file_rows, "_COALESCE_ROWS", 500)
    for stay in range(200):
        extract.add_stay(stay)
        for minute in range(25):
            extract.add_lab("Sodium", 140, "furlongs", minute / 60, 1, stay=stay)
    labs = extract.write() / "hf_f_lab_procedure.csv"
    labs.with_suffix(".csv.gz").write_bytes(gzip.compress(labs.read_bytes()))
    labs.unlink()
    [(reader, table, splits)] = (
        task for task in Extracts(load_study("picu"), extract.directory).list_splits() if "lab" in task[1]
    )
    rejects = (staged_rows.get_rows("rejects") for staged_rows in reader.read(table, splits))
    partitioner = EntryPartitioner(SAMPLE.empty_table(), 2000, 4)
    batch_sizes = pl.DataFrame(
        [
            pair
            for frame in rejects
            for pair in Counter(partitioner.assign_partitions("rejects", frame.to_arrow()).to_pylist()).items()
        ],
        orient="row",
    )
    partition_sizes = batch_sizes.group_by("column_0").sum()["column_1"]
    assert (partition_sizes.sum(), partition_sizes.max() < 2000, batch_sizes["column_1"].max() <= 500) == (
        5000,
        True,
        True,
    )


def test_tables_are_independent_of_file_format_and_partition_count(baseline, tmp_path):
    directory, expected = baseline
    simulate_picu(tmp_path / "parquet", 12, seed=2, hospital_count=4)
    assert Ingested(tmp_path / "parquet", partition_count=5).get_canonical_rows() == expected
    for file in directory.glob("*.csv"):
        (tmp_path / "gz" / file.stem).mkdir(parents=True)
        (tmp_path / "gz" / file.stem / "part-0.csv.gz").write_bytes(gzip.compress(file.read_bytes()))
    assert Ingested(tmp_path / "gz").get_canonical_rows() == expected


def test_delta_data_files_are_not_read_as_extracts(extract):
    directory = extract.add_stay().write()
    (directory / "hf_f_encounter" / "_delta_log").mkdir(parents=True)
    (directory / "hf_f_encounter" / "part-0.parquet").write_bytes(b"rows that the log may have deleted")
    assert len(Ingested(directory)["stays"]) == 1


def test_rejects_have_spreadsheet_row_numbers(extract):
    extract.add_stay().add_lab("Sodium", 140, "mEq/L", 1, 2).add_lab("Sodium", 999, "mEq/L", 2, 3)
    labs = extract.write() / "hf_f_lab_procedure.csv"
    header, valid_row, invalid_row = labs.read_text().splitlines()
    labs.write_text("\n".join(["Labs", header, "", "1,2", valid_row, "1,2,3", invalid_row, "2 rows selected"]))
    rejects = Ingested(extract.directory)["rejects"].select("row", "reason")
    assert rejects.rows() == [(4, "malformed_row"), (6, "malformed_row"), (7, "out_of_range"), (8, "malformed_row")]


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda file: file.unlink(), "no CSV or Parquet file for hf_f_lab_procedure"),
        (lambda file: file.write_text(file.read_text().replace("numeric_result", "x")), "has no column numeric_result"),
        (lambda file: file.write_text(""), "has no column"),
        (lambda file: file.write_bytes(bytes(range(256)) * 9), "is not text in UTF-8"),
        (lambda file: file.write_text(file.read_text().replace(",140,", ',"140,')), "quotation mark is never closed"),
        (lambda file: file.rename(file.with_suffix(".parquet")), "is not a whole Parquet file"),
        (lambda file: file.with_suffix(".csv.gz").write_bytes(gzip.compress(file.read_bytes())[:-20]), "cut short"),
        (lambda file: file.write_text(file.read_text().replace("2015-03-20", "03/04/2015")), "date_order"),
    ],
)
def test_an_invalid_file_raises_with_its_name_and_the_cause(extract, corrupt_file, message):
    extract.add_stay().add_lab("Sodium", 140, "mEq/L", 1, 2).add_lab("Sodium", 141, "mEq/L", 2, 3)
    corrupt_file(extract.write() / "hf_f_lab_procedure.csv")
    with pytest.raises(BedwatchError, match=message) as error:
        Ingested(extract.directory)
    assert "hf_f_lab_procedure" in str(error.value)


def test_the_decimal_mark_is_inferred_from_the_column():
    assert to_number(pl.Series(["1,234", "7.5", "1,234.5"]), None).to_list() == [1234, 7.5, 1234.5]
    assert to_number(pl.Series(["7,352", "7,4", "1.234,5"]), None).to_list() == [7.352, 7.4, 1234.5]
    assert to_number(pl.Series(["1 250,5", "1\xa0100", "1'100", "120 80"]), None).to_list() == [
        1250.5,
        1100,
        1100,
        None,
    ]
    assert to_number(pl.Series(["1.234"]), ",").to_list() == [1234]
    with pytest.raises(BedwatchError, match="`decimal`"):
        to_number(pl.Series(["1,234", "80"]), None)
