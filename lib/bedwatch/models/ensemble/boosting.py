"""Trains boosted trees on a sample of time steps."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import lightgbm
import numpy as np
import pyarrow as pa

from bedwatch.models.ensemble.boosted import DEPTH, BoostedTrees, fill_missing_values, list_defaults
from bedwatch.models.ensemble.cohort import Cohort
from bedwatch.models.ensemble.history import ASPECTS
from bedwatch.models.ensemble.scaling import compute_knots
from bedwatch.models.ensemble.settings import EnsembleSettings
from bedwatch.models.interface import ProgressCallback

# Their errors differ: one searches for the best monotone split among few aspects, the other splits any at random.
_BOOSTERS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "trees": (
        ("latest", "since", "count", "mean", "min", "max", "shift", "short_count", "short_min", "short_max"),
        {"learning_rate": 0.035, "feature_fraction": 0.12, "lambda_l2": 30, "bagging_fraction": 0.7},
    ),
    "random_trees": (
        tuple(ASPECTS),
        {
            "learning_rate": 0.06,
            "feature_fraction": 0.08,
            "lambda_l2": 150,
            "bagging_fraction": 0.5,
            "extra_trees": True,
        },
    ),
}
_SHARED = {
    "objective": "cross_entropy",
    "max_depth": DEPTH,
    "max_bin": 31,
    "bin_construct_sample_cnt": 20_000,  # ample for so few bins; all rows would take gigabytes
    "is_enable_sparse": False,  # LightGBM's sparse columns and their bundles are slower on these inputs
    "enable_bundle": False,
    "bagging_freq": 1,
    "num_threads": 1,
    "force_col_wise": True,
    "feature_pre_filter": False,
    "verbose": -1,
}
_STATIC_COPIES = 4
"""Age and elapsed time interact with the other inputs, so copies make column sampling select them more often."""
_EARLY_STOPPING_ROUNDS = 40
_MIN_TREES_PER_ROOT_CASE = 6
"""Times the square root of the number of cases. A fold with few cases would otherwise stop at random."""


class BoostingTrainer:
    def __init__(self, learner_name: str, cohort: Cohort, settings: EnsembleSettings, seed: int) -> None:
        inputs, (aspects, parameters) = cohort.inputs, _BOOSTERS[learner_name]
        rng = np.random.default_rng([seed, list(_BOOSTERS).index(learner_name)])
        weight = cohort.sample_weights(np.arange(len(cohort.time_steps)), settings.most_rows, rng)
        sample, is_sampled = cohort.time_steps.filter(weight > 0), weight > 0
        self._columns = np.append(inputs.get_aspect_columns(aspects), np.repeat(inputs.statics, _STATIC_COPIES))
        self._fold, self._max_trees = sample["fold"].to_numpy(), settings.most_trees
        self._parameters = (
            _SHARED
            | parameters
            | {
                "seed": seed,
                "num_leaves": settings.max_leaves,
                "min_data_in_leaf": int(np.clip(len(sample) / 400, 10, 200)),
            }
        )

        self._min_trees = min(self._max_trees - 1, round(_MIN_TREES_PER_ROOT_CASE * cohort.counts["cases"] ** 0.5))
        direction = cohort.priors.direction * (not parameters.get("extra_trees"))
        # As the lowest value, a missing one would have the highest or lowest risk in a monotone column.
        self._imputed_columns = np.unique(self._columns[direction[self._columns] != 0])
        self._medians = np.zeros(0, np.float32)
        if len(self._imputed_columns):
            values = cohort.sample_matrix(is_sampled, rng)[self._imputed_columns]
            self._medians = compute_knots(values, 3)[:, 1].astype(np.float32)
            self._parameters["monotone_constraints"] = direction[self._columns].tolist()

        design = np.empty((len(self._columns), len(sample)), np.float32)
        defaults = list_defaults(self._columns, self._imputed_columns, self._medians)
        for rows, matrix in cohort.iter_matrices(is_sampled):
            design[:, rows] = fill_missing_values(matrix, self._columns, defaults)
        target, weight = sample["target"].to_numpy(), weight[is_sampled] / sample["weight"].to_numpy().mean()
        table = pa.table({str(index): column for index, column in enumerate(design)})  # binned faster than an array
        self._rows = lightgbm.Dataset(table, target, weight=weight, params=self._parameters).construct()

    def fit_fold(self, fold: int, on_progress: ProgressCallback) -> BoostedTrees:
        """Train without `fold`, and stop early on its loss."""
        training_rows, validation_rows = (
            self._rows.subset(np.flatnonzero(mask).tolist()) for mask in (self._fold != fold, self._fold == fold)
        )
        stop = lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)

        def stop_after_minimum(state: lightgbm.callback.CallbackEnv) -> None:
            if state.iteration >= self._min_trees:
                stop(replace(state, begin_iteration=self._min_trees))

        booster = lightgbm.train(
            self._parameters,
            training_rows,
            self._max_trees,
            [validation_rows],
            callbacks=[stop_after_minimum, _wrap_callback(on_progress)],
        )
        return self._convert_booster(booster, booster.best_iteration)

    def fit_final(self, folds: Iterable[BoostedTrees], on_progress: ProgressCallback) -> BoostedTrees:
        """Train on all folds, with the mean tree count of `folds` scaled up for the additional rows."""
        counts = [len(member.trees.roots) for member in folds]
        count = min(self._max_trees, round(np.mean(counts) * (1 + 1 / len(counts))))
        booster = lightgbm.train(self._parameters, self._rows, count, callbacks=[_wrap_callback(on_progress)])
        return self._convert_booster(booster, count)

    def _convert_booster(self, booster: lightgbm.Booster, tree_count: int) -> BoostedTrees:
        member = BoostedTrees.from_booster(booster, self._columns, tree_count)
        return replace(member, imputed_columns=self._imputed_columns, medians=self._medians)


def _wrap_callback(on_progress: ProgressCallback) -> Callable[[lightgbm.callback.CallbackEnv], None]:
    return lambda state: on_progress(state.iteration / state.end_iteration)
