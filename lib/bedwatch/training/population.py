"""Describes the patients on whom a model is fitted."""

import numpy as np
import polars as pl

from bedwatch.evaluation import drift
from bedwatch.models.interface import Population
from bedwatch.registry.population import hash_training_stays, measure_ranges
from bedwatch.schemas import STAY_KEY
from bedwatch.storage.tables import TableStore
from bedwatch.training.rows import TableRows


def describe_population(store: TableStore, rows: TableRows, salt: str) -> Population:
    """Describe the stays that `rows` trains on. The fingerprints cover every stay of the split's training side."""
    study, stays = rows.study, rows.label_tables[0]
    training = pl.DataFrame(stays.filter(rows.is_in_cohort(stays.column_names)))
    training = training.join(rows.sampled_stays.filter("is_typical"), on=STAY_KEY, how="semi").with_row_index("number")
    values = drift.sample_inputs(store, study.get_feature_table(rows.model), study, training)
    reference = drift.build_reference(values | drift.get_static_values(training), np.ones(len(training), bool))
    return Population(measure_ranges(training), reference, hash_training_stays(store, study.split, salt))
