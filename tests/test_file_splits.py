"""Large sources in several splits, and small files in groups, against the rows that were written."""

import csv
import io
import random
import shutil
from datetime import UTC, datetime

import polars as pl
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from bedwatch import TableStore, ingest_sources, load_study
from bedwatch.errors import BedwatchError
from bedwatch.ingest import delta_sources, files, small_files, text_splits
from bedwatch.ingest.extracts import Extracts
from bedwatch.ingest.file_rows import MALFORMED, read_batches, split_table_file
from bedwatch.ingest.files import list_files, split_file
from extracts import Ingested

COLUMNS = ["id", "note"]
NOTES = ["calm", 'said "no"', "two\nlines", "a\r\nb\n\nc", '"\n"x', "36 °C, at rest", "ends\n."]


def read_splits(splits, columns=COLUMNS):
    """Return the file index, row number, values and whether it is malformed, for each row of `splits`."""
    batches = [rows.select("file", "row", *columns, MALFORMED) for _, rows in read_batches(splits, columns)]
    return pl.concat(batches).sort("file", "row").rows()


def build_text(row_count, seed, line_end="\n", title=False):
    """Return CSV text with quoted line breaks, bare quotation marks, empty and malformed rows, and its rows."""
    generator, text, expected = random.Random(seed), io.StringIO(), []
    writer = csv.writer(text, lineterminator=line_end)
    writer.writerows([["Notes"]] * title + [["id", "note", "unit", "bed", "shift", "nurse"]])
    for number in range(2 + title, 2 + title + row_count):
        match generator.choice(["quoted"] * 5 + ["inches", "empty", "malformed"]):
            case "quoted":
                writer.writerow([number, note := generator.choice(NOTES), "a", "b", "c", "d"])
                expected.append((number, str(number), note, False))
            case "inches":
                text.write(f'{number},a 2" wound,a,b,c,d{line_end}')
                expected.append((number, str(number), 'a 2" wound', False))
            case "empty":
                text.write(line_end)
            case "malformed":
                text.write(f"{number},short{line_end}")
                expected.append((number, None, None, True))
    return text.getvalue(), expected


@pytest.mark.parametrize(
    ("encoding", "line_end", "title"), [("utf-8", "\n", False), ("utf-8-sig", "\r\n", True), ("cp1252", "\r\n", False)]
)
@pytest.mark.parametrize("split_bytes", [211, 1000])
def test_text_splits_hold_each_row_once_with_its_number(tmp_path, monkeypatch, encoding, line_end, title, split_bytes):
    text, expected = build_text(400, split_bytes, line_end, title)
    (tmp_path / "notes.csv").write_bytes(text.encode(encoding))
    [file] = list_files(tmp_path)
    monkeypatch.setattr(text_splits, "MAX_SPLIT_BYTES", split_bytes)
    splits = split_table_file(file, COLUMNS)
    assert len(splits) >= file.size // split_bytes
    assert read_splits([(0, split) for split in splits]) == [(0, *row) for row in expected]
    assert read_splits([(0, *split_file(file))]) == [(0, *row) for row in expected]


def test_utf_16_is_not_split(tmp_path, monkeypatch):
    text, expected = build_text(100, 0)
    (tmp_path / "notes.csv").write_bytes(text.encode("utf-16"))
    monkeypatch.setattr(text_splits, "MAX_SPLIT_BYTES", 500)
    [split] = split_table_file(*list_files(tmp_path), COLUMNS)
    assert read_splits([(0, split)]) == [(0, *row) for row in expected]


def test_an_unclosed_quotation_mark_in_a_later_split_is_reported_with_its_row(tmp_path, monkeypatch):
    lines = ["id,note,unit", *(f"{number},calm,icu" for number in range(2, 300))]
    lines[149] = '150,"calm,icu'
    (tmp_path / "notes.csv").write_text("\n".join(lines))
    monkeypatch.setattr(text_splits, "MAX_SPLIT_BYTES", 500)
    splits = split_table_file(*list_files(tmp_path), COLUMNS)
    with pytest.raises(BedwatchError, match=r"notes\.csv, row 150: a quotation mark is never closed"):
        read_splits([(0, split) for split in splits])


def test_split_csv_extracts_give_the_same_tables(extract, monkeypatch):
    extract.add_stay()
    for minute in range(200):
        extract.add_lab("Sodium", 140 if minute % 7 else 1400, "mmol/L", minute / 60, 4)
    expected = Ingested(extract.write())
    monkeypatch.setattr(text_splits, "MAX_SPLIT_BYTES", 5000)
    actual = Ingested(extract.directory)
    assert len(actual["rejects"]) == 29
    assert all(actual[name].equals(expected[name]) for name in ("records", "rejects"))


def test_a_file_that_changes_after_it_was_split_is_not_ingested(extract, tmp_path, monkeypatch):
    extract.add_stay()
    for minute in range(200):
        extract.add_lab("Sodium", 140, "mmol/L", minute / 60, 4)
    [path] = extract.write().glob("hf_f_lab_procedure*")
    monkeypatch.setattr(text_splits, "MAX_SPLIT_BYTES", 5000)
    plan_tasks = Extracts.plan_tasks

    def plan_and_change_file(*arguments):
        tasks = plan_tasks(*arguments)
        path.write_bytes(path.read_bytes().replace(b"140", b"14", 1) + b"\n")
        return tasks

    monkeypatch.setattr(Extracts, "plan_tasks", staticmethod(plan_and_change_file))
    with pytest.raises(BedwatchError, match=r"hf_f_lab_procedure\.csv changed while it was read"):
        ingest_sources(load_study("picu"), store := TableStore(tmp_path / "out"), data=extract.directory)
    assert not store.has_table("records")


def test_delta_splits_read_sparks_timestamps_beyond_the_range_of_nanoseconds(tmp_path, monkeypatch):
    times = [datetime(9999, 12, 31, tzinfo=UTC), datetime(2021, 3, 20, tzinfo=UTC)]
    write_deltalake(path := tmp_path / "notes", rows := pl.DataFrame({"id": [1, 2], "at": times}).to_arrow())
    pq.write_table(rows, *path.glob("*.parquet"), use_deprecated_int96_timestamps=True, store_schema=False)
    monkeypatch.setattr(delta_sources, "MAX_UNSPLIT_BYTES", 0)
    [split] = split_table_file(*list_files(tmp_path), ["id", "at"])
    assert split.delta_file
    assert [row[3] for row in read_splits([(0, split)], ["id", "at"])] == times


def test_a_shallow_clone_is_read_whole(tmp_path, monkeypatch):
    write_deltalake(source := tmp_path / "source", pl.DataFrame({"id": [1], "note": ["a"]}).to_arrow())
    [commit] = shutil.copytree(source / "_delta_log", tmp_path / "data/notes/_delta_log").glob("*.json")
    commit.write_text(commit.read_text().replace('"path":"', f'"path":"{source.as_uri()}/'))
    monkeypatch.setattr(delta_sources, "MAX_UNSPLIT_BYTES", -1)
    [split] = split_table_file(*list_files(tmp_path / "data"), COLUMNS)
    assert read_splits([(0, split)]) == [(0, 1, 1, "a", False)]


def test_delta_splits_hold_the_rows_of_the_version_that_was_split(tmp_path, monkeypatch):
    time = datetime(2021, 3, 20, 9, tzinfo=UTC)
    rows = pl.DataFrame({"id": range(12), "Unit": ["a b", "c/d", None] * 4, "at": time})
    write_deltalake(path := tmp_path / "notes", rows.head(9).to_arrow(), partition_by="Unit")
    write_deltalake(path, rows.tail(3).with_columns(note=pl.lit("new")).to_arrow(), mode="append", schema_mode="merge")
    DeltaTable(path).delete("id = 4")
    monkeypatch.setattr(delta_sources, "MAX_UNSPLIT_BYTES", 0)
    monkeypatch.setattr(files, "BATCH_ROWS", 1)
    splits = split_table_file(*list_files(tmp_path), columns := ["id", "unit", "at", "note"])
    DeltaTable(path).delete("id = 5")
    batches = (batch for _, batch in read_batches([(0, split) for split in splits], columns))
    actual = pl.concat(batches)
    assert (len(splits), actual["row"].to_list()) == (6, list(range(1, 12)))
    assert actual.select(columns).sort("id").rows() == [
        (index, ["a b", "c/d", None][index % 3], time, "new" if index > 8 else None)
        for index in range(12)
        if index != 4
    ]


def test_a_delta_table_that_allows_deletion_vectors_is_not_split(tmp_path, monkeypatch):
    rows = pl.DataFrame({"id": [1, 2], "note": ["a", "b"]}).to_arrow()
    write_deltalake(
        tmp_path / "notes", rows, partition_by="note", configuration={"delta.enableDeletionVectors": "true"}
    )
    monkeypatch.setattr(delta_sources, "MAX_UNSPLIT_BYTES", 0)
    [split] = split_table_file(*list_files(tmp_path), COLUMNS)
    assert sorted(row[2:4] for row in read_splits([(0, split)])) == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("max_file_bytes", [0, 10_000])
def test_small_files_keep_their_rows_and_numbers_in_a_group(tmp_path, monkeypatch, max_file_bytes):
    monkeypatch.setattr(small_files, "MAX_FILE_BYTES", max_file_bytes)
    expected = []
    for index in range(24):
        text, rows = build_text(0 if index == 2 else 30, index, "\r\n" if index in (9, 10) else "\n", title=index == 14)
        content = (text.rstrip() if index % 5 == 0 else text).encode("cp1252" if index == 20 else "utf-8")
        (tmp_path / f"notes_{index:02}.csv").write_bytes(content)
        expected += [(index, *row) for row in rows]
    assert read_splits([(index, *split_file(file)) for index, file in enumerate(list_files(tmp_path))]) == expected


def test_an_error_in_a_group_names_its_file_and_row(tmp_path):
    for name, note in {"a": "calm", "b": '"calm', "c": "calm"}.items():
        (tmp_path / f"{name}.csv").write_text(f"id,note,unit\n1,calm,icu\n2,{note},icu\n3,calm,icu\n")
    with pytest.raises(BedwatchError, match=r"b\.csv, row 3: a quotation mark is never closed"):
        read_splits([(index, *split_file(file)) for index, file in enumerate(list_files(tmp_path))])
