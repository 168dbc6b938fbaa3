"""Every preterm model that takes race as an input can omit it."""

import polars as pl
import pyarrow as pa
import pytest

from bedwatch.models.common.infants import InfantModel, StaticSettings
from bedwatch.models.interface import WorkerGroup, get_model_class
from bedwatch.registry.model_files import load_model
from bedwatch.study.loading import load_study
from bedwatch.training.rows import TableRows

SMALL_FITS = {
    "deeppbs": "{hidden: 2, epochs: 1, folds: 2, imputer: mean}",
    "step_dnn": "{epochs: 1, folds: 2, imputer: mean}",
    "preterm_forest": "{depths: [8], trees: [5], folds: 2, rows_a_tree: 500}",
    "static_logistic": "{}",
}


def is_affected_by_race(model, features):
    risks = (
        model.scores(features.drop_columns("race").append_column("race", pa.repeat(race, len(features)))).risk
        for race in ("White", "Black")
    )
    return bool((next(risks) != next(risks)).any())


def test_each_preterm_model_has_the_setting_or_ignores_race(nicu):
    for name in nicu.study.models:
        stored = load_model(nicu.store.output_directory, name)
        if isinstance(stored.settings, StaticSettings):
            assert name in SMALL_FITS
        elif issubclass(stored.model_class, InfantModel):
            assert not is_affected_by_race(stored.build_model(), nicu.store.read_table(stored.table))
        else:
            assert "race" not in stored.build_model().columns()
    subgroups = pl.DataFrame(nicu.store.read_table("metrics")).filter(metric="subgroup_observed_over_expected")
    assert set(subgroups.filter(stratum="race Black")["model"]) == set(nicu.study.models)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "step_dnn")) for name in SMALL_FITS]
)
def test_without_race_among_the_statics_it_changes_no_score(nicu, name):
    statics = f"models.{name}.statics=[gestation_weeks, birth_weight_g, sex]"
    study = load_study("nicu", ["protocols=[prospective]", f"models.{name}={SMALL_FITS[name]}", statics])
    rows, model_class = TableRows.from_store(nicu.store, name, study), get_model_class(name)
    fit = model_class.fit(study.models[name], study, rows, WorkerGroup())
    features = rows.features.head(8)
    assert not is_affected_by_race(model_class.from_parts(fit.parts), features)
    if name != "preterm_forest":  # a small forest need not split on race
        assert is_affected_by_race(load_model(nicu.store.output_directory, name).build_model(), features)
