"""A DeepPBSMonitor with random weights, and random monitor features of several blocks for it."""

import numpy as np
import pyarrow as pa
import torch

from bedwatch.features.stream_tables import SEGMENT_SCHEMA
from bedwatch.models.deeppbs.imputers import Imputer
from bedwatch.models.deeppbs.networks import DeepPbsNetwork
from bedwatch.models.deeppbs.settings import DeepPbsSettings
from bedwatch.models.interface import Fit, Parts
from bedwatch.registry.model_files import Provenance, StoredModel
from bedwatch.schemas import pad_table
from bedwatch.study.loading import load_study

SIGNAL_MEANS = np.array([150, 50, 90, 35, 40])
STEPS_PER_BLOCK = 6


def make_segments(block_count=5, seed=0):
    """Return `segments` of two stays. Only the last STEPS_PER_BLOCK steps of each block are monitored."""
    rng, rows = np.random.default_rng(seed), []
    for stay_id, sex, race in (("1", "male", "Black"), ("2", "female", None)):
        statics = {"gestation_weeks": 24.0 + int(stay_id), "birth_weight_g": 700.0, "sex": sex, "race": race}
        for block in range(block_count):
            values = SIGNAL_MEANS[:, None] + rng.normal(0, 5, (STEPS_PER_BLOCK, 5, 1)).repeat(300, 2)
            steps = [300 * (72 * (block + 1) - index) for index in reversed(range(STEPS_PER_BLOCK))]
            identifiers = {"hospital_id": "1", "patient_id": stay_id, "stay_id": stay_id, "block": block}
            rows.append(identifiers | statics | {"steps": steps, "segments": values.astype(np.float16).tobytes()})
    return pad_table(pa.Table.from_pylist(rows), SEGMENT_SCHEMA)


def make_stored_monitor(**settings):
    settings = DeepPbsSettings(**{"hidden": 4, "folds": 3, "imputer": "mean"} | settings)
    arrays = {"usual": np.array([27, 900, 0.5, 0.6]), "race_fractions": np.array([0.5, 0.4, 0.1, 0])}
    parts = Parts({"settings": settings.model_dump(mode="json")}, arrays | {"line": np.array([-3, 2.0])})
    samples = SIGNAL_MEANS + np.random.default_rng(0).normal(0, 5, (40, 5))
    Imputer.fit(settings.imputer, samples, np.zeros((40, 2)), 0).add_to_parts(parts)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for fold in range(settings.folds):
            weights = DeepPbsNetwork(settings, causal=True).state_dict()
            parts.put(f"fold{fold}", **{name: tensor.numpy() for name, tensor in weights.items()})
    provenance = Provenance("", load_study("nicu").model_dump(mode="json"), {}, {})
    return StoredModel("deeppbs", "version", provenance, Fit(parts, 0.5))
