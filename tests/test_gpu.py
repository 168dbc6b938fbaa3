"""Training and scoring on a GPU, against the same on a CPU. None of it needs Java."""

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score

import bedwatch
from bedwatch.models.common.parallel import map_threads
from bedwatch.models.common.training_loop import train_networks
from bedwatch.models.deeppbs import recipe, windows
from bedwatch.models.deeppbs.networks import DeepPbsNetwork
from bedwatch.models.deeppbs.settings import DeepPbsSettings
from bedwatch.models.deeppbs.steps import Steps
from bedwatch.models.ensemble import descending
from bedwatch.models.ensemble.cohort import Cohort
from bedwatch.models.interface import get_model_class
from bedwatch.schemas import STAY_KEY
from bedwatch.study.settings import RaySettings
from bedwatch.training.trainer import Trainer
from extracts import Ingested
from recordings import Streams
from stacks import train_example_stack

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

LENGTHS = np.arange(16) * 3 + 8
STAY = np.repeat(np.arange(16), LENGTHS)
SECOND = np.concatenate([np.arange(1, length + 1) * 300 for length in LENGTHS])
LABEL = (STAY % 2 == 0) & (SECOND > 1800)
VALUES = (torch.randn(len(STAY), 1500, generator=torch.manual_seed(0)) + torch.tensor(LABEL)[:, None]).half()


def create_run(device, fold=0, dropout=0.0, epochs=5, values_on=None, checkpoint=None):
    """Windows of many lengths, and a short last batch in each epoch."""
    all_windows = windows.build_published_windows(STAY, SECOND)
    settings = DeepPbsSettings(hidden=8, epochs=epochs, batch_size=4, dropout=dropout)
    task = recipe.Task(all_windows[0:12:2], all_windows[1:12:2], 6, 4, 2.0, all_windows[12:], (0, fold))
    steps = Steps(VALUES.to(values_on or device), np.zeros((len(STAY), 8), np.float32))
    return recipe.RecipeRun(lambda: DeepPbsNetwork(settings, True), task, steps, LABEL, settings, device, checkpoint)


def train_weights(*trainings, on_progress=lambda fraction: None):
    train_networks(trainings, on_progress)
    return [{name: tensor.cpu() for name, tensor in run.best.state_dict().items()} for run in trainings]


@pytest.mark.parametrize("values_on", ["cuda", "cpu"])
def test_cuda_graph_updates_equal_cpu_updates(values_on):
    on_gpu, on_cpu = train_weights(create_run("cuda", values_on=values_on)), train_weights(create_run("cpu"))
    torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=2e-3)
    assert (
        on_cpu[0]["vitals.weight"] - train_weights(create_run("cpu", epochs=1))[0]["vitals.weight"]
    ).abs().max() > 5e-3


def test_interleaved_folds_equal_sequential_folds_and_a_resumed_run_an_uninterrupted_one(tmp_path):
    options = {"device": "cuda", "dropout": 0.2, "epochs": 30}
    together = train_weights(*(create_run(fold=fold, **options) for fold in range(3)))
    alone = [train_weights(create_run(fold=fold, **options))[0] for fold in range(3)]
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-5)

    with pytest.raises(ZeroDivisionError):
        train_weights(create_run(checkpoint=tmp_path / "fold", **options), on_progress=lambda fraction: fraction / 0)
    resumed = create_run(checkpoint=tmp_path / "fold", **options)
    assert resumed.step == 50
    torch.testing.assert_close(train_weights(resumed)[0], alone[0], rtol=0, atol=1e-5)


def test_a_stack_trains_to_the_cpus_weights():
    """Both devices draw the same dropout masks."""
    torch.testing.assert_close(train_example_stack("cuda:0"), train_example_stack("cpu"), rtol=0, atol=1e-3)


def test_the_ensembles_network_trains_to_the_cpus_weights_on_concurrent_threads(picu_data, tmp_path, monkeypatch):
    """Without dropout, whose masks differ between devices. The learning rate changes at every replayed step."""
    for name in ("_DROPOUT", "_INPUT_DROPOUT"):
        monkeypatch.setattr(descending, name, 0)
    ingested = Ingested(picu_data, "picu", "models.ensemble={epochs: 1, folds: 3, most_rows: 8000}")
    settings = ingested.study.models["ensemble"]
    cohort = Cohort.read(settings, ingested.study, ingested.get_training_rows(tmp_path, "ensemble"))

    def train_folds(device, thread_count):
        trainer = descending.RecurrentTrainer(cohort, settings, 0, device)
        return [network.weights for network in map_threads(trainer.fit_fold, range(3), thread_count)]

    on_gpu = train_folds("cuda:0", 3)
    torch.testing.assert_close(on_gpu, train_folds("cuda:0", 1), rtol=0, atol=0)
    for gpu_weights, cpu_weights in zip(on_gpu, train_folds("cpu", 1), strict=True):
        # The updates move a weight by about 1e-2. Adam amplifies rounding in the few whose gradient is near 0.
        assert max(np.abs(gpu - cpu).mean() for gpu, cpu in zip(gpu_weights, cpu_weights, strict=True)) < 1e-4


def test_the_local_backend_scores_on_the_gpu_unless_the_study_disables_it(nicu_data, tmp_path):
    settings = ["models.deeppbs={hidden: 16, epochs: 12, folds: 2}", "protocols=[prospective]"]
    store, options = bedwatch.TableStore(tmp_path), {"data": nicu_data, "models": ["deeppbs"]}
    for run_stage in (bedwatch.build_features, bedwatch.train_models):
        run_stage(bedwatch.load_study("nicu", settings), store, **options)
    risks, baselines = [], []
    for use_gpu in (False, True):
        allocation_count = torch.cuda.memory_stats()["allocation.all.allocated"]
        bedwatch.score_patients(
            bedwatch.load_study("nicu", [*settings, f"ray.gpu={use_gpu}"]), store, afresh=True, **options
        )
        assert (torch.cuda.memory_stats()["allocation.all.allocated"] > allocation_count) == use_gpu
        risks.append(
            pl.DataFrame(store.load_snapshot().read_table("scores")).sort(*STAY_KEY, "hours")["risk"].to_numpy()
        )
        reasons = pl.DataFrame(store.load_snapshot().read_table("reasons"))
        baselines.append(reasons.filter(input="baseline")["log_odds"].unique().to_list())
    assert risks[1] == pytest.approx(risks[0], rel=1e-4)
    assert baselines[1] == pytest.approx(baselines[0], abs=1e-5)
    assert torch.backends.cudnn.allow_tf32  # the threads restored PyTorch's default


@pytest.fixture(scope="module")
def cohorts(picu_data, nicu_data, ward_data):
    small = ["models.deeppbs={hidden: 16, epochs: 12, folds: 2}", "models.step_dnn={folds: 2}"]
    infants, ward = Streams(nicu_data, "nicu", *small), Ingested(ward_data, "ward", "models.ward_ann.steps=1000")
    return {
        "cim": Ingested(picu_data),
        "ensemble": Ingested(
            picu_data, "picu", "models.ensemble={folds: 2, most_trees: 40, learners: [additive, trees, network]}"
        ),
        "deeppbs": infants,
        "step_dnn": infants,
        "ward_ann": ward,
        "preterm_forest": infants,
    }


@pytest.mark.parametrize("workers", [None, 1, 2])
def test_models_fit_on_the_gpu_and_score_as_on_a_cpu(cohorts, workers, tmp_path):
    """In this process, on one Ray worker, and on two that share the GPU. The forest uses the CPU."""
    with Trainer() as trainer:
        for name, cohort in cohorts.items():
            cohort.study = cohort.study.model_copy(update={"ray": RaySettings(workers=workers)})
            source = cohort.get_training_rows(tmp_path / name, name)
            with trainer.fit_model(source, tmp_path, "test") as fit:
                assert fit.counts["device"] == ("CPU" if name == "preterm_forest" else "GPU")
            model = get_model_class(name).from_parts(fit.parts)
            on_cpu = model.scores(rows := cohort.compute_features(cohort.study.get_feature_table(name)))
            model.move_to("cuda:0")
            assert model.scores(rows).risk == pytest.approx(on_cpu.risk, rel=1e-3)
            scores = pl.DataFrame(rows.select(STAY_KEY))[on_cpu.row].with_columns(hours=on_cpu.hours, risk=on_cpu.risk)
            labelled = source.labels.add_labels(source.labels.join_stays(scores)).drop_nulls("label")
            assert roc_auc_score(labelled["label"], labelled["risk"]) > 0.7
