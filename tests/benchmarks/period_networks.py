"""CI-M's networks as one stack, against the same recipe one network at a time in plain PyTorch.

Give it the output directory of `bedwatch featurize picu`. It uses a GPU if there is one. Each side fits a common start
for every fold and then each period's networks, from inputs in host memory, and is evaluated on held-out folds.
"""

import argparse
import copy
import time
from pathlib import Path

import numpy as np
import pyarrow.dataset as ds
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from bedwatch.models.cim.fitting import TrainingData, compute_held_out_index, fit_networks
from bedwatch.models.cim.inputs import Inputs
from bedwatch.models.interface import WorkerGroup
from bedwatch.storage.tables import TableStore
from bedwatch.study.loading import load_study
from bedwatch.training.rows import TableRows


def train_network(start, inputs, died, rows, held_out, steps, rate, decay, settings, checked_rows):
    """Balanced batches, Adam, a running average and early stopping, as in bedwatch. A fold uses part of a batch."""

    def sample_balanced(mask, *shape):
        pools = [torch.from_numpy(rows[mask & (died[rows] == label)]).to(inputs.device) for label in (False, True)]
        samples = [pool[torch.randint(len(pool), shape, device=inputs.device)] for pool in pools]
        return torch.cat(samples, -1), torch.arange(2.0, device=inputs.device).repeat_interleave(shape[-1])

    if any(len(set(died[rows[mask]])) < 2 for mask in (held_out, ~held_out)):
        return start
    network, average, best = copy.deepcopy(start).train(), copy.deepcopy(start).eval(), start
    weights, averaged = list(network.parameters()), list(average.parameters())
    optimiser = torch.optim.Adam(weights, rate, weight_decay=decay, fused=True)
    training_fraction = 1 - 1 / settings.folds
    batches, target = sample_balanced(~held_out, steps, round(settings.batch_size * training_fraction / 2))
    checked, checked_target = sample_balanced(held_out, checked_rows // settings.folds)

    @torch.no_grad()
    def compute_held_out_loss():
        return cross_entropy(average(inputs[checked])[:, 0], checked_target).item()

    best_loss, stale_checks, check_interval = compute_held_out_loss(), 0, max(1, steps // 20)
    for step, batch in enumerate(batches, 1):
        optimiser.zero_grad()
        (training_fraction * cross_entropy(network(inputs[batch])[:, 0], target)).backward()
        optimiser.step()
        with torch.no_grad():
            torch._foreach_lerp_(averaged, weights, max(1 / (2 * check_interval), min(1.0, 4 / step)))
        if step % check_interval == 0:
            if (loss := compute_held_out_loss()) < best_loss:
                best, best_loss, stale_checks = copy.deepcopy(average), loss, 0
            elif (stale_checks := stale_checks + 1) == 6:
                break
    return best


def train_sequentially(data, matrix, deaths, settings, device):
    inputs, died = torch.from_numpy(matrix).to(device), data.targets["death"]
    decay, rate, networks = min(settings.l2 / deaths, 0.06), settings.learning_rate, {}
    periods = data.list_trainable_periods(settings.fewest_deaths, "death")
    for fold in range(settings.folds):
        layers, widths = [nn.Dropout(settings.input_dropout)], [inputs.shape[1], *settings.hidden]
        for width_in, width_out in zip(widths, widths[1:], strict=False):  # noqa: RUF007
            layers += [nn.Linear(width_in, width_out), nn.ReLU(), nn.Dropout(settings.dropout)]
        start, held_out = nn.Sequential(*layers, nn.Linear(widths[-1], 1)).to(device).eval(), data.fold == fold
        all_rows = np.arange(len(died))
        common = train_network(
            start, inputs, died, all_rows, held_out, settings.common_steps, rate, decay, settings, 8192
        )
        for period in np.unique(data.period):
            rows = np.flatnonzero(data.period == period)
            recipe = (settings.period_steps, rate / 2, decay, settings, 512)
            network = (
                train_network(common, inputs, died, rows, held_out[rows], *recipe) if period in periods else common
            )
            networks[fold, period] = network
    return networks


def main(out):
    store, study, team = TableStore(out), load_study("picu"), WorkerGroup()
    team.device, settings = "cuda" if torch.cuda.is_available() else "cpu", study.models["cim"]
    source = TableRows.from_store(store, "cim", study)
    rows = source.read((ds.field("hours") <= settings.last_hour) & ds.field("complete"))
    data = TrainingData.from_rows(rows, Inputs.fit(rows, study.periods.variables, 0), study, settings)
    died, matrix = data.targets["death"], np.hstack([data.inputs, data.drugs.toarray()])
    deaths = int(died[data.period == 1].sum())

    fitted, seconds = {}, {}
    for recipe in (settings.model_copy(update={"common_steps": 5, "period_steps": 3}), settings):  # the first warms up
        for name, fit_model in (
            ("bedwatch", lambda options: fit_networks(data, ["death"], deaths, options, 0, team)[0]),
            ("one by one", lambda options: train_sequentially(data, matrix, deaths, options, team.device)),
        ):
            start = time.perf_counter()
            fitted[name] = fit_model(recipe)
            seconds[name] = time.perf_counter() - start

    our_index = compute_held_out_index(data, fitted["bedwatch"], team)
    their_index = np.zeros(len(died))
    for (fold, period), network in fitted["one by one"].items():
        indices = np.flatnonzero((data.fold == fold) & (data.period == period))
        their_index[indices] = network(torch.from_numpy(matrix[indices]).to(team.device))[:, 0].numpy(force=True)
    print(f"{len(died):,} rows of {matrix.shape[1]} inputs, {len(fitted['one by one'])} networks, {team.device}")
    for name, index in (("bedwatch", our_index), ("one by one", their_index)):
        print(f"{name:<12}{seconds[name]:6.2f} s, left-out AUROC {roc_auc_score(died, index):.3f}")
    print(f"{seconds['one by one'] / seconds['bedwatch']:.1f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    main(parser.parse_args().out)
