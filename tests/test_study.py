import numpy as np
import pyarrow as pa
import pytest

from bedwatch.errors import BedwatchError
from bedwatch.study.loading import load_study
from bedwatch.study.settings import Split
from bedwatch.study.splits import assign_folds, is_test


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("periods.huors=3", "in periods: unknown key 'huors'; did you mean 'hours'"),
        ("cohrot.icu_care=false", "unknown key 'cohrot'; did you mean 'cohort'"),
        ("models.cim.drpout=0.2", "unknown key 'drpout'; did you mean 'dropout'"),
        ("models.cimm.dropout=0.2", "unknown model 'cimm'; did you mean 'cim'"),
        ("sources.ehr.timzone=UTC", "did you mean 'timezone'"),
        ("sources.ehr.tables.hf_f_encounter.patinet=x", "did you mean 'patient'"),
        ("periods.variables=[hart_rate]", "unknown variable 'hart_rate'; did you mean 'heart_rate'"),
        ("split.test_share=lots", "in split.test_share: Input should be a valid number"),
        ("models.cim.dropout=2", "dropout: Input should be less than 1"),
        ("sources.ehr.timezone=Mars/Olympus", "unknown time zone"),
        ("models.deeppbs={}", "deeppbs needs monitor data"),
        ("periods", "--set takes key=value"),
        ("seed=[", "not valid YAML"),
    ],
)
def test_an_invalid_setting_raises_a_one_line_error(override, message):
    with pytest.raises(BedwatchError, match=message) as error:
        load_study("picu", [override])
    assert "\n" not in str(error.value)


def test_a_missing_study_raises_with_its_name():
    with pytest.raises(BedwatchError, match="did you mean 'physionet2012'"):
        load_study("physionet12")
    with pytest.raises(BedwatchError, match=r"no such file: .*mine.yaml"):
        load_study("mine.yaml")


def test_a_file_extends_a_preset_and_its_paths_are_relative_to_it(tmp_path):
    (tmp_path / "classes.yaml").write_text("pressors: [dopamine]")
    (tmp_path / "study.yaml").write_text("""
extends: picu
data: extracts
drug_classes: classes.yaml
sources: {ehr: {hospital_timezones: {007: America/Chicago}}}
variables: {glucose: {range: [10, 900]}}
cohort: {under_years: null}
models:
  cim:
""")
    study = load_study(str(tmp_path / "study.yaml"), ["periods.hours=12", "spark.conf.spark.driver.memory=1g"])
    assert study.data == tmp_path / "extracts"
    assert study.drug_classes == {"pressors": ["dopamine"]}
    assert study.sources["ehr"].hospital_timezones == {"007": "America/Chicago"}
    assert (study.variables["glucose"].range, study.variables["glucose"].unit) == ((10, 900), "mg/dL")
    assert (study.cohort.under_years, study.cohort.icu_care, study.periods.hours) == (None, True, 12)
    assert list(study.models) == ["ensemble", "cim", "phoenix", "psofa", "pelod2", "pim3"]
    assert study.spark.conf == {"spark.driver.memory": "1g"}


def test_the_picu_preset_has_the_papers_variables():
    study = load_study("picu")
    assert (len(study.periods.variables), len(study.drug_classes)) == (6 + 30, 143)


def test_the_physionet_preset_uses_every_parameter():
    study = load_study("physionet2012")
    assert set(study.periods.variables) == set(study.sources["challenge"].list_variables())


def test_the_split_depends_only_on_the_patient_id():
    patients = pa.chunked_array([[str(number) for number in range(20_000)]])
    held_out = is_test(patients, Split())
    assert held_out.mean() == pytest.approx(0.13, abs=0.01)
    assert is_test(patients.take([17, 3, 17]), Split()).tolist() == held_out[[17, 3, 17]].tolist()
    assert np.bincount(assign_folds(patients, Split(), 5)[~held_out]) / (~held_out).sum() == pytest.approx(
        0.2, abs=0.01
    )
    # printf test:0:abc | sha256sum
    fraction = 0xAB1BA577 / 2**32
    patient_id = pa.chunked_array([["abc"]])
    assert [is_test(patient_id, Split(test_share=fraction + epsilon))[0] for epsilon in (-1e-9, 1e-9)] == [False, True]


def test_optional_columns_extend_the_inherited_ones():
    (source,) = load_study("ward").sources
    study = load_study("ward", [f"sources.{source}.tables.locations.optional_columns=[planned]"])
    assert study.sources[source].tables["locations"].optional_columns == ["planned", "bed"]


def test_another_split_rule_drops_an_inherited_test_fold():
    for rule in ("test_share=0.2", "folds=5"):
        assert load_study("ward", ["split={folds: 5, test_fold: 2}", f"split.{rule}"]).split.test_fold is None
