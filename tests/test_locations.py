"""The table `locations`: units and beds from moves, results and stays."""

import polars as pl
import pytest

from bedwatch.errors import BedwatchError
from bedwatch.ingest.entries import ROW_SCHEMAS, StagedRows
from bedwatch.ingest.entry_store import decode_entries, encode_entries
from exports import VISITS, ingest_exports
from extracts import Ingested

MOVES = {"holds": "locations", "stay": "visit", "start": "moved", "unit": "ward", "bed": "bed"}
CARE = {"column": "ward", "settings": {"icu": "icu", "ward": "^ward"}}
MOVE_ROWS = """\
visit,moved,ward,bed
1,2021-03-20 09:00,Ward 7,007
1,2021-03-20 12:00,Ward 7,007
1,2021-03-20 14:00,Ward 7,
1,2021-03-20 14:00,Ward 7,12
1,2021-03-20 20:00,PICU,3
1,2021-03-21 08:00,Radiology,
"""


def list_locations(ingested):
    return ingested["locations"].select("unit", "bed", "care", "start_hours", "end_hours").rows()


def test_moves_keep_their_unit_and_bed_until_the_next_move(tmp_path):
    ingested = ingest_exports(tmp_path, {"moves": MOVES | {"care": CARE}}, moves=MOVE_ROWS)
    assert list_locations(ingested) == [
        ("Ward 7", "007", "ward", 1, 6),
        ("Ward 7", "12", "ward", 6, 12),
        ("PICU", "3", "icu", 12, 24),
        ("Radiology", None, None, 24, 48),
    ]
    assert ingested["locations"]["entered_at"][2].isoformat() == "2021-03-20T20:00:00+00:00"
    assert ingested.list_reject_reasons() == ["duplicate"]


def test_units_and_beds_do_not_change_the_records(tmp_path):
    only_care = {"holds": "locations", "stay": "visit", "start": "moved", "care": CARE}
    mappings = {
        "care": {"moves": only_care},
        "both": {"moves": MOVES | only_care},
        "beds": {"moves": MOVES},
        "none": {},
    }
    ingested = {name: ingest_exports(tmp_path / name, tables, moves=MOVE_ROWS) for name, tables in mappings.items()}
    assert ingested["both"].get_canonical_rows() == ingested["care"].get_canonical_rows()
    assert ingested["beds"].get_canonical_rows() == ingested["none"].get_canonical_rows()
    assert list_locations(ingested["care"]) == [("Ward 7", None, "ward", 1, 12), ("PICU", None, "icu", 12, 48)]


def test_the_location_of_a_stay_applies_until_its_first_move(tmp_path):
    visits = "site,visit,mrn,came,left,born,sex,how,ward,bed\na,1,p1,2021-03-20 08:00,,2016-03-20,F,,Emergency,E1\n"
    tables = {"visits": VISITS | {"unit": "ward", "bed": "bed"}, "moves": MOVES}
    locations = list_locations(ingest_exports(tmp_path, tables, visits=visits, moves=MOVE_ROWS))
    assert locations[:2] == [("Emergency", "E1", None, 0, 1), ("Ward 7", "007", None, 1, 6)]
    assert locations[-1] == ("Radiology", None, None, 24, None)


def test_a_bed_on_which_two_exports_of_a_stay_disagree_is_null(tmp_path):
    rows = [f"a,1,p1,2021-03-20 08:00,,2016-03-20,F,,PICU,{bed}" for bed in (3, 9)]
    visits = "\n".join(["site,visit,mrn,came,left,born,sex,how,ward,bed", *rows])
    ingested = ingest_exports(tmp_path, {"visits": VISITS | {"unit": "ward", "bed": "bed"}}, visits=visits)
    assert list_locations(ingested) == [("PICU", None, None, 0, None)]


def test_the_unit_of_a_result_counts_from_its_report(extract):
    extract.add_stay().add_lab("Sodium", 140, "mmol/L", 1, 2, setting="Pediatrics")
    extract.add_lab("Sodium", 141, "mmol/L", 5, 7, setting="Intensive Care Unit")
    extract.add_lab("Sodium", 142, "mmol/L", 3, 9, setting="Pediatrics")
    extract.add_lab("Sodium", 143, "mmol/L", 23, 26, setting="Pediatrics")
    assert list_locations(extract.ingest()) == [
        ("Pediatrics", None, "ward", 2, 7),
        ("Intensive Care Unit", None, "icu", 7, 24),
    ]


def test_a_table_of_locations_needs_care_or_unit(tmp_path):
    with pytest.raises(BedwatchError, match="give `care`, `unit` or both"):
        ingest_exports(tmp_path, {"moves": MOVES | {"unit": []}}, moves=MOVE_ROWS)


def test_ledger_entries_without_unit_and_bed_are_decoded_with_nulls():
    rows = ROW_SCHEMAS["locations"].to_frame().clear(1).with_columns(file=pl.lit(0, pl.UInt32), name=pl.lit("icu"))
    (staged := StagedRows()).add_rows("locations", rows)
    [stored] = encode_entries(staged, file_ids := pl.Series([5]))
    decoded = decode_entries([stored.drop_columns(["unit", "bed"])], file_ids, []).get_rows("locations")
    assert decoded.select("name", "unit", "bed").rows() == [("icu", None, None)]


@pytest.mark.slow
def test_the_clif_and_meds_presets_name_the_same_intensive_care_units(real_data):
    clif, meds = (
        Ingested(real_data(f"mimic-demo-{preset}"), preset)["locations"].filter(care="icu")
        for preset in ("clif", "meds")
    )
    assert "Medical Intensive Care Unit (MICU)" in set(clif["unit"]) & set(meds["unit"])


def test_the_location_in_a_discharge_export_does_not_apply_from_admission(tmp_path):
    rows = [
        "a,1,p1,2021-03-20 08:00,,2016-03-20,F,,PICU,3",
        "a,1,p1,2021-03-20 08:00,2021-03-22 08:00,2016-03-20,F,home,PICU,9",
    ]
    visits = "\n".join(["site,visit,mrn,came,left,born,sex,how,ward,bed", *rows])
    ingested = ingest_exports(tmp_path, {"visits": VISITS | {"unit": "ward", "bed": "bed"}}, visits=visits)
    assert list_locations(ingested) == [("PICU", None, None, 0, 48)]
