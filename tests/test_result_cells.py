"""Bounds, flags, decimal marks, codes, specimens and sums in tables of results."""

import polars as pl
import pytest

from bedwatch.errors import BedwatchError
from bedwatch.ingest.cells import to_text
from exports import LAB_HEADER, LABS, format_labs, ingest_exports


def list_values(result, *variables):
    return [value for variable in variables for value, *_ in result.get_values(variable)]


def test_a_bound_beyond_the_plausible_range_is_censored_at_its_limit(tmp_path):
    labs = format_labs("Creatinine,<0.01,mg/dL", "K,>12.5,mmol/L", "pH,< 6.0,", "K,<500,mmol/L", "Glucose,>500,mmol/L")
    result = ingest_exports(tmp_path, {"labs": LABS}, labs=labs)
    assert list_values(result, "creatinine", "potassium", "ph") == [0.05, 12, 6.3]
    assert result.list_reject_reasons() == ["out_of_range"] * 2


def test_an_abnormal_flag_is_stripped_from_the_value(tmp_path):
    flagged = [f"K,{text},mmol/L" for text in ("2.1 LL", "2.2L", "5.2 H", "5.3 (H)", "5.4*", ">9 critical")]
    result = ingest_exports(
        tmp_path, {"labs": LABS}, labs=format_labs(*flagged, "urine_output,1.5 L,mL", "K,4 hours,mmol/L")
    )
    assert (list_values(result, "potassium"), result.list_reject_reasons()) == (
        [2.1, 2.2, 5.2, 5.3, 5.4, 9],
        ["not_a_number"] * 2,
    )


@pytest.mark.parametrize("separator", ";\t")
def test_a_point_before_three_digits_is_ambiguous_in_a_file_that_could_have_decimal_commas(tmp_path, separator):
    labs = format_labs("Glucose,95,mg/dL", "Platelets,1.100,10^9/L").replace(",", separator)
    with pytest.raises(BedwatchError, match="`decimal`"):
        ingest_exports(tmp_path, {"labs": LABS}, labs=labs)
    results = [ingest_exports(tmp_path, {"labs": LABS}, {"decimal": mark}, labs=labs) for mark in ",."]
    assert [list_values(result, "platelets") for result in results] == [[1100], [1.1]]


@pytest.mark.parametrize(("temperature", "platelets"), [("37,2", 1100), ("37.2", 1.1)])
def test_the_decimal_mark_is_inferred_from_another_column(tmp_path, temperature, platelets):
    columns = {"temp": "temperature", "plt": ["platelets", "10^9/L"]}
    table = {"holds": "measurements", "stay": "visit", "observed": "at", "columns": columns}
    result = ingest_exports(
        tmp_path, {"chart": table}, chart=f"visit;at;temp;plt\n1;2021-03-20 09:00;{temperature};1.100\n"
    )
    assert list_values(result, "temperature", "platelets") == [37.2, platelets]


def test_na_is_sodium_only_where_no_other_code_is_filled(tmp_path):
    labs = format_labs("NA,128,mmol/L,NA", "Chloride,101,mmol/L,NA", "K,NA,NA,", header=f"{LAB_HEADER},loinc")
    result = ingest_exports(tmp_path, {"labs": LABS | {"code": ["loinc", "test"]}}, labs=labs)
    assert (list_values(result, "sodium", "chloride"), result.list_reject_reasons()) == ([128, 101], ["no_value"])


def test_na_is_sodium_in_a_dictionary(tmp_path):
    table = LABS | {"code": "label", "lookups": [{"table": "items", "key": "test", "columns": ["label"]}]}
    result = ingest_exports(tmp_path, {"labs": table}, labs=format_labs("7,128,mmol/L"), items="test,label\n7,NA\n")
    assert list_values(result, "sodium") == [128]


def test_only_blood_specimens_are_mapped(tmp_path):
    rows = ["pH,7.1,,Arterial blood", "pH,7.2,,", "pH,6.5,,Urine", "pH,7.0,,Other Body Fluid", "pH,7.3,,Ser/Plas"]
    rows += ["pH,7.4,,BLDA", "pH,7.5,,WholeBlood", "pH,6.6,,Urine (blood-tinged)"]
    labs = format_labs(*rows, header=f"{LAB_HEADER},fluid")
    result = ingest_exports(tmp_path, {"labs": LABS | {"specimen": "fluid"}}, labs=labs)
    assert (list_values(result, "ph"), result.counts["unmapped"]) == ([7.1, 7.2, 7.3, 7.4, 7.5], 3)


def test_a_sum_needs_every_component_and_is_available_with_the_last(tmp_path):
    rows = [("09", "09", "eye", 4), ("09", "11", "verbal", 5), ("09", "10", "motor", 6), ("12", "12", "eye", 3)]
    lines = [
        f"1,2021-03-20 {observed}:00,2021-03-20 {available}:00,coma_{component},{points},"
        for observed, available, component, points in rows
    ]
    result = ingest_exports(tmp_path, {"labs": LABS}, labs="\n".join([LAB_HEADER, *lines]))
    assert (result.get_values("coma_score"), result.counts["kept"]) == ([(15, 1, 3)], 5)
    assert "coma_score" in result.counts["variables"]


def test_ids_from_decimal_columns_drop_trailing_zeros():
    raw_ids = pl.Series(["-4406053801395356975.0000000000", "10.0000000000", "250.00", "007"])
    assert to_text(raw_ids).to_list() == ["-4406053801395356975", "10", "250.00", "007"]
    assert to_text(raw_ids[:2].cast(pl.Decimal(38, 10))).to_list() == ["-4406053801395356975", "10"]
