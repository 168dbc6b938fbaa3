"""The paper's four-fold recipe for DeepPBSMonitor against a plain eager loop, and the rate with large batches.

Give it the output directory of `bedwatch featurize nicu`. Both sides get the same steps on the GPU, the same first
weights, batches and validation, and are timed from building the network to the last validation.
"""

import argparse
import copy
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from bedwatch.models.common.cuda_graphs import copy_to_device
from bedwatch.models.common.training_loop import train_networks
from bedwatch.models.deeppbs import recipe
from bedwatch.models.deeppbs.fitting import CrossValidation
from bedwatch.models.deeppbs.losses import NO_LABEL
from bedwatch.models.deeppbs.model import DeepPBSMonitor
from bedwatch.models.interface import WorkerGroup
from bedwatch.storage.tables import TableStore
from bedwatch.study.loading import load_study
from bedwatch.training.fitting import CUDA_ENVIRONMENT
from bedwatch.training.rows import TableRows


class FusedNorm(nn.BatchNorm1d):
    def forward(self, steps, real):
        return super().forward(steps.flatten(0, 1)).view_as(steps)


def train_eagerly(start, task, steps, label, settings):
    """With PyTorch's fused dropout and normalisation, no checkpoints, and nothing that waits for the GPU."""
    start.drop = nn.Dropout(settings.dropout)
    for layer in start.detector.layers:
        layer.norm = FusedNorm(settings.hidden)
    network, average, best = (copy.deepcopy(start).cuda() for _ in range(3))
    optimiser = torch.optim.Adadelta(network.parameters(), settings.learning_rate, weight_decay=settings.weight_decay)
    pairs = [[t for t in model.state_dict().values() if t.is_floating_point()] for model in (average, network)]
    batches, best_score = list(recipe.iter_batches(task, settings)), 0
    for update, windows in enumerate(batches, 1):
        batch, step = steps.build_batch(windows, "cuda")
        optimiser.zero_grad()
        network.compute_loss(
            batch, copy_to_device(np.where(step < 0, NO_LABEL, label[step]), "cuda"), task.alert_weight
        ).backward()
        nn.utils.clip_grad_norm_(network.parameters(), recipe.CLIP_NORM)
        optimiser.step()
        torch._foreach_lerp_(*pairs, 1 - recipe.get_average_decay(update))
        if update % recipe.VALIDATION_INTERVAL == 0 or update == len(batches):
            alert = steps.predict_log_odds([average], task.validation, "cuda") > 0
            if (
                score := recipe.compute_accuracy_times_recall(alert, label[task.validation.list_scored_steps()])
            ) >= best_score:
                best.load_state_dict(average.state_dict())
                best_score = score
    return best, best_score


def measure_seconds(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return result, time.perf_counter() - start


def compare_recipes(folds, team, settings, causal):
    def train_with_graphs():
        with tempfile.TemporaryDirectory() as checkpoints:
            team.checkpoint_directory = Path(checkpoints)
            trainings = [folds.create_run(settings, fold, causal) for fold in range(settings.folds)]
            train_networks(trainings)
        return trainings

    def train_baseline():
        for run in trainings:
            torch.manual_seed(run.seed)
            yield train_eagerly(
                DeepPBSMonitor.build_network(settings, causal), run.task, run.steps, run.label, settings
            )

    trainings, our_seconds = measure_seconds(train_with_graphs)
    baseline, their_seconds = measure_seconds(lambda: list(train_baseline()))
    lines = []
    for name, seconds, fitted in (
        ("bedwatch", our_seconds, [(run.best, run.best_score) for run in trainings]),
        ("eager", their_seconds, baseline),
    ):
        aurocs = [
            roc_auc_score(
                run.label[(windows := run.task.validation).list_scored_steps()],
                run.steps.predict_log_odds([network], windows, "cuda"),
            )
            for run, (network, _) in zip(trainings, fitted, strict=True)
        ]
        score = np.mean([score for _, score in fitted])
        lines.append(f"  {name:<9}{seconds:6.1f} s, validation AUROC {np.mean(aurocs):.3f}, selection {score:.3f}")
    updates, max_length = sum(run.step_count for run in trainings), trainings[0].task.max_length
    title = f"{updates:,} updates of up to {max_length} steps: {their_seconds / our_seconds:.1f} times as fast"
    return "\n".join([title, *lines])


def measure_throughput(folds, team, settings, batch_size):
    """Return training stays per second on the paper's 80-hour windows, repeating stays to fill every batch."""
    team.checkpoint_directory = None
    run = folds.create_run(settings, 0, False)
    windows = run.task.cases + run.task.controls
    task = replace(run.task, cases=windows[np.arange(20 * batch_size) % len(windows)], controls_per_epoch=0)
    task = replace(task, cases_per_epoch=len(task.cases))
    large = settings.with_value("batch_size", batch_size).with_value("epochs", 10)
    training = recipe.RecipeRun(lambda: copy.deepcopy(run.best), task, run.steps, run.label, large, team.device)
    return training.step_count * batch_size / measure_seconds(lambda: train_networks([training]))[1]


def main(out):
    os.environ.update(CUDA_ENVIRONMENT)
    store, study, team = TableStore(out), load_study("nicu"), WorkerGroup()
    team.device, settings = "cuda", study.models["deeppbs"]
    folds = CrossValidation(DeepPBSMonitor, settings, study, TableRows.from_store(store, "deeppbs", study), team)
    print(torch.cuda.get_device_name())
    compare_recipes(folds, team, settings.with_value("epochs", 1), causal=False)  # imputes, and loads the kernels
    for protocol, causal in 3 * [("published", False), ("prospective", True)]:
        print(f"{protocol}, {compare_recipes(folds, team, settings, causal)}")
    for batch_size in (64, 256, 512):
        print(f"batches of {batch_size}: {measure_throughput(folds, team, settings, batch_size):,.0f} stays a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    main(parser.parse_args().out)
