"""`train --from-model`: adapting another site's model to local stays."""

from dataclasses import replace

import pytest

import bedwatch
from bedwatch.errors import BedwatchError
from bedwatch.registry.model_files import load_held_out_models, save_model
from bedwatch.registry.population import match_training_patients
from bedwatch.storage.runs import get_last_run
from sites import Site, get_training_patients, register_probes  # noqa: F401

SOURCE_PATIENTS, LOCAL_PATIENTS = range(1000, 1060), range(2000, 2080)
OTHER_MODELS = "models={rigid_probe: {}, comparator_probe: {}}"


@pytest.fixture(scope="module")
def source(tmp_path_factory, register_probes):  # noqa: F811
    """Its model reads a variable that the local study does not list, and its patients are older."""
    site = Site(tmp_path_factory.mktemp("source")).write_extracts(SOURCE_PATIENTS)
    study = site.load_study("periods.variables=[respiratory_rate]", "split.test_share=0")
    bedwatch.build_features(study, site.store, data=site.directory / "data")
    bedwatch.train_models(study, site.store)
    return site


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, source):
    site = Site(tmp_path_factory.mktemp("adapted")).write_extracts(LOCAL_PATIENTS)
    summary = site.run_stage("train", "--from-model", source.out, OTHER_MODELS)
    return site, summary, site.run_stage("run")


def test_an_adapted_model_has_both_sites_patients_and_stays_in_service(source, adapted):
    (site, training_summary, run_summary), source_model = adapted, source.load_model()
    stored, scores = site.load_model(), site.read_scores()
    local_patients = set(scores.filter(split="train")["patient_id"])
    assert 30 < len(local_patients) < 60
    assert get_training_patients(stored) == get_training_patients(source_model) | local_patients
    assert stored.build_model().columns()[-1] == "respiratory_rate_last"
    assert stored.fit.population.ranges["age_years"] == pytest.approx([1, 16], abs=0.6)
    for each, expected in ((source, get_training_patients(source_model)), (site, local_patients)):
        matches = match_training_patients(each.store, stored.fit.population, stored.provenance.signature)
        assert set(matches.to_pylist()) == expected

    assert f"probe {stored.version}, from {len(local_patients)} stays" in training_summary
    assert f"adapted from {source_model.version} (up to date)" in run_summary
    assert "rows of period_features (up to date)" in run_summary
    assert "use `train --from-model DIR --set split.folds=5`" in run_summary
    assert f"Fitted elsewhere as version {source_model.version}, and adapted on" in site.read_report()


def test_other_models_and_comparators_are_fitted_locally_on_the_studys_variables(adapted):
    site, summary, _ = adapted
    assert summary.count("It cannot be adapted, so it is fitted on local patients only") == 1
    for name in ("rigid_probe", "comparator_probe"):
        stored = site.load_model(name)
        assert get_training_patients(stored) == set(site.read_scores().filter(split="train")["patient_id"])
        assert stored.provenance.study["periods"]["variables"] == ["heart_rate"]


def test_a_patient_of_the_source_who_arrives_later_is_not_a_test_patient(source, adapted, tmp_path):
    site = adapted[0].copy_to(tmp_path / "site").write_extracts([*LOCAL_PATIENTS, *SOURCE_PATIENTS[:20]])
    site.run_stage("run")
    assert set(site.read_scores().filter(split="test")["patient_id"]) == set(
        adapted[0].read_scores().filter(split="test")["patient_id"]
    )
    assert site.read_scores()["patient_id"].n_unique() == 100
    error = site.run_stage("train", "--from-model", source.out, exit_code=1)
    assert "may have learnt from 20 of these patients" in error
    assert site.load_model().version == adapted[0].load_model().version


def test_adaptation_combines_with_cross_validation_and_a_final_fit(source, adapted, tmp_path):
    site, source_patients = adapted[0].copy_to(tmp_path / "site"), get_training_patients(source.load_model())
    assert "so --final needs --from-model" in site.run_stage("train", "--final", exit_code=1)
    bedwatch.train_models(site.load_study(), site.store, final=True, from_model=source.store)
    assert get_training_patients(site.load_model()) == source_patients | {f"p{n}" for n in LOCAL_PATIENTS}

    site.run_stage("train", "--from-model", source.out, "split.folds=2")
    assert "probe on 80 stays in 2-fold cross-validation" in site.run_stage("run", "split.folds=2")
    for refit in load_held_out_models(site.out, site.load_model()):
        fold = set(site.read_scores("held_out_scores").filter(model_version=refit.version)["patient_id"])
        assert get_training_patients(refit) == get_training_patients(site.load_model()) - fold > source_patients


@pytest.mark.slow
def test_retraining_replaces_an_adapted_model_until_a_rollback(source, adapted, tmp_path):
    site = adapted[0].copy_to(tmp_path / "site")
    assert "it is fitted on local patients only; `train --from-model` adapts again" in site.run_stage("train")
    assert (
        get_last_run(site.store, "train", "probe").signature
        != get_last_run(adapted[0].store, "train", "probe").signature
    )
    site.run_stage("run")
    assert "respiratory_rate_last" not in site.store.get_schema("period_features").names
    assert "was not adapted" in site.run_stage("train", "--final", "--from-model", source.out, exit_code=1)
    bedwatch.rollback_model(site.store, "probe")
    site.run_stage("run")
    assert site.read_scores().equals(adapted[0].read_scores())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (OTHER_MODELS, "--model", "rigid_probe"),
            "rigid_probe cannot be adapted with --from-model; `bedwatch recalib",
        ),
        (("models={probe: null, cim: {}}",), "cim cannot be adapted"),
        (("models.probe.horizon_hours=12",), "predicts death, and this study's predicts death within 12 hours"),
        (("periods.hours=12",), "was 6.0 in training and is 12.0 here"),
    ],
)
def test_an_incompatible_model_is_rejected_before_any_work(source, tmp_path, arguments, message):
    site = Site(tmp_path).write_extracts([1])
    assert message in site.run_stage("train", "--from-model", source.out, *arguments, exit_code=1)
    assert not site.store.has_table("stays")


def test_a_missing_model_or_one_with_unknown_patients_is_rejected(source, tmp_path):
    study, store, stored = source.load_study(), bedwatch.TableStore(tmp_path / "out"), source.load_model()
    with pytest.raises(BedwatchError, match="holds no fitted 'probe' model"):
        bedwatch.train_models(study, store, from_model=tmp_path / "old")
    with pytest.raises(BedwatchError, match="the same directory as --out"):
        bedwatch.train_models(study, store, from_model=tmp_path / "out")
    save_model(tmp_path / "old", "probe", replace(stored.fit, population=None), stored.provenance)
    with pytest.raises(BedwatchError, match="its training patients may include these"):
        bedwatch.train_models(study, store, from_model=tmp_path / "old")
