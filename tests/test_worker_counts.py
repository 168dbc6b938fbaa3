"""The number of workers changes only the time of a fit, and the preterm models learn on a CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score

from bedwatch.models.interface import WorkerGroup, get_model_class
from bedwatch.schemas import STAY_KEY
from bedwatch.simulation.nicu import simulate_nicu
from bedwatch.study.settings import RaySettings
from bedwatch.training.fitting import run_fit
from bedwatch.training.trainer import Trainer
from extracts import SMALL_PICU, Ingested
from recordings import Streams


@dataclass(kw_only=True)
class ThreadWorkerGroup(WorkerGroup):
    """Ranks as threads, which distribute a fit's tasks as Ray's workers do without their start-up time."""

    barrier: threading.Barrier
    values: list

    def gather(self, value):
        self.values[self.rank] = value
        self.barrier.wait()
        values = list(self.values)
        self.barrier.wait()
        return values


def fit_on_three_ranks(rows):
    shared_state = {"size": 3, "barrier": threading.Barrier(3, timeout=120), "values": [None] * 3}
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda rank: run_fit(rows, ThreadWorkerGroup(rank=rank, **shared_state)), range(3)))[0]  # noqa: RUF015


def get_torch_state():
    return torch.get_num_threads(), torch.get_rng_state().tolist(), torch.is_grad_enabled()


@pytest.mark.parametrize("use_ray", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_three_workers_fit_the_same_models_as_one_process(picu_data, nicu_data, ward_data, tmp_path, use_ray):
    """Three workers outnumber the two folds. Only rounding, in sums of another order, may differ."""
    infants = Streams(
        nicu_data,
        "nicu",
        "models.deeppbs={hidden: 8, epochs: 3, folds: 2, imputer: mean}",
        "models.step_dnn={epochs: 1, folds: 2, imputer: mean}",
        "models.preterm_forest={depths: [3], trees: [5], folds: 2}",
        "models.sepsis={folds: 2}",
        "protocols=[prospective]",
    )
    children = Ingested(
        picu_data, "picu", *SMALL_PICU, "models.cim={common_steps: 60, period_steps: 20, last_hour: 48}"
    )
    cohorts = dict.fromkeys(["deeppbs", "step_dnn", "preterm_forest", "sepsis"], infants)
    cohorts |= {"cim": children, "ensemble": children}
    cohorts["ward_ann"] = Ingested(ward_data, "ward", "models.ward_ann={steps: 100, folds: 2}")
    with Trainer() as trainer:
        for name, cohort in cohorts.items():
            cohort.study = cohort.study.model_copy(update={"ray": RaySettings(gpu=False)})
            rows, model = cohort.get_training_rows(tmp_path / cohort.study.name, name), get_model_class(name)
            features = rows.features.to_table().slice(0, 20 if cohort is infants else 2000)
            torch_state = get_torch_state()
            with trainer.fit_model(rows, tmp_path, "test") as alone:
                assert get_torch_state() == torch_state
            if use_ray:
                study = cohort.study.model_copy(update={"ray": RaySettings(workers=3, gpu=False)})
                with trainer.fit_model(replace(rows, study=study), tmp_path, "test") as together:
                    assert together.counts["workers"] == 3
            else:
                together = fit_on_three_ranks(rows)
            risks = [model.from_parts(fit.parts).scores(features).risk for fit in (alone, together)]
            assert risks[1] == pytest.approx(risks[0], rel=2e-3), name
            assert together.alert_threshold == pytest.approx(alone.alert_threshold, rel=2e-3), name


@pytest.mark.slow
def test_the_preterm_models_beat_the_clock_on_other_simulated_infants(tmp_path):
    settings = ["models.deeppbs={hidden: 16, epochs: 80, folds: 2, imputer: mean}", "protocols=[prospective]"]
    settings += ["models.preterm_forest={depths: [4], trees: [25], folds: 2}", "split.test_share=0"]
    for seed in (3, 4):
        simulate_nicu(tmp_path / str(seed), 100, seed=seed, hours=24)
    training, test = (Streams(tmp_path / str(seed), "nicu", *settings) for seed in (3, 4))
    aurocs = {}
    for name in ("clock", "deeppbs", "preterm_forest"):
        study, model = training.study, get_model_class(name)
        fit = model.fit(
            study.models[name], study, training.get_training_rows(tmp_path / "training", name), WorkerGroup()
        )
        labels, features = (
            test.get_training_rows(tmp_path / "test", name).labels,
            test.compute_features(study.get_feature_table(name)),
        )
        scores = model.from_parts(fit.parts).scores(features)
        rows = pl.DataFrame(features.select(STAY_KEY))[scores.row].with_columns(hours=scores.hours, risk=scores.risk)
        rows = labels.add_labels(labels.join_stays(rows)).drop_nulls("label")
        aurocs[name] = roc_auc_score(rows["label"], rows["risk"])
    assert min(aurocs["deeppbs"], aurocs["preterm_forest"]) > max(aurocs["clock"] + 0.05, 0.7), aurocs
