"""The choice of a device, and the kernels that a GPU runs, checked on a CPU. test_gpu.py runs them on a GPU."""

import sys
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

from bedwatch.models.ensemble.descending import Recurrence, scan_recurrence
from bedwatch.models.ensemble.recurrent import mark_continuations
from bedwatch.models.interface import get_model_class
from bedwatch.study.loading import load_study
from bedwatch.training import cluster, trainer
from bedwatch.training.fitting import should_use_gpu


@pytest.mark.parametrize("lengths", [[1], [2], [128], [3, 128, 1, 65, 127]])
def test_the_parallel_scan_and_its_gradients_equal_the_sequential_recurrence(lengths):
    generator = torch.Generator().manual_seed(0)
    decay, increment, output_gradient = torch.rand((3, 2, sum(lengths), 4), generator=generator, dtype=torch.float64)
    is_continuation = torch.from_numpy(mark_continuations(np.repeat(np.arange(len(lengths)), lengths)))
    # The decay is near 1, so that the first time step still affects the 128th.
    inputs = (decay**0.01).requires_grad_(), increment.clone().requires_grad_()
    actual, expected = (
        (states, *torch.autograd.grad(states, inputs, output_gradient, materialize_grads=True))
        for states in (
            function(inputs[0] * is_continuation, inputs[1]) for function in (scan_recurrence, Recurrence.apply)
        )
    )
    torch.testing.assert_close(actual, expected)


def test_only_the_segment_networks_score_on_a_gpu():
    names = ["cim", "ensemble", "ward_ann", "preterm_forest", "deeppbs", "step_dnn"]
    assert [name for name in names if get_model_class(name).can_score_on_gpu()] == ["deeppbs", "step_dnn"]


def create_rows(model, *overrides, case_count=100):
    labels = SimpleNamespace(onsets=pl.DataFrame({"stay": range(case_count)}))
    return SimpleNamespace(model=model, study=load_study("picu", overrides), labels=labels)


def test_the_ensemble_uses_a_gpu_only_if_it_trains_its_network():
    assert should_use_gpu(create_rows("ensemble"))
    assert not should_use_gpu(create_rows("ensemble", case_count=10))
    assert should_use_gpu(create_rows("ensemble", "models.ensemble.learners=[network]", case_count=10))


def test_several_gpus_start_ray_for_cim_but_not_for_the_ensemble(monkeypatch):
    monkeypatch.setattr(trainer, "count_gpus", lambda: 2)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert trainer.should_use_ray(create_rows("cim"))
    assert not trainer.should_use_ray(create_rows("cim", "ray.gpu=false"))
    assert not trainer.should_use_ray(create_rows("ensemble"))


@pytest.mark.parametrize(
    ("model", "overrides", "nodes", "expected"),
    [
        ("cim", [], [(16, 2)], (2, {"CPU": 1, "GPU": 1})),
        ("ensemble", [], [(16, 2)], (8, {"CPU": 1, "GPU": 0.25})),
        ("ensemble", [], [(16, 0), (8, 1)], (8, {"CPU": 1, "GPU": 0.12})),
        ("ensemble", [], [(16, 0), (4, 1)], (8, {"CPU": 1})),
        ("ensemble", [], [(2, 1), (16, 1)], (8, {"CPU": 1})),
        ("ensemble", [], [(4, 0)], (4, {"CPU": 1})),
        ("ensemble", ["ray.gpu=false"], [(16, 2)], (8, {"CPU": 1})),
        ("ensemble", ["models.ensemble.learners=[trees]"], [(16, 2)], (8, {"CPU": 1})),
    ],
)
def test_the_ensembles_workers_share_gpus_only_if_the_gpu_nodes_can_hold_them(
    monkeypatch, model, overrides, nodes, expected
):
    """`nodes` has each node's CPU and GPU counts."""
    resources = [{"CPU": cpu_count, "GPU": gpu_count} for cpu_count, gpu_count in nodes]
    mock_ray = SimpleNamespace(
        cluster_resources=lambda: {name: sum(node[name] for node in resources) for name in ("CPU", "GPU")},
        nodes=lambda: [{"Alive": True, "Resources": node} for node in resources],
    )
    monkeypatch.setitem(sys.modules, "ray", mock_ray)
    monkeypatch.setattr(cluster, "_get_autoscaling_limits", dict)
    assert cluster.plan_workers(create_rows(model, *overrides)) == expected
