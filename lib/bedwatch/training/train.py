"""Fits and stores a model, and the refits that evaluate it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from bedwatch.fingerprints import compute_fingerprint
from bedwatch.models.interface import Fit, Population
from bedwatch.registry.model_files import (
    ADAPTED_FROM,
    EVALUATED_VERSION,
    LEFT_OUT,
    Provenance,
    StoredModel,
    save_model,
)
from bedwatch.registry.population import merge_populations
from bedwatch.storage.tables import TableStore
from bedwatch.study.settings import Split, Study
from bedwatch.training import holdouts
from bedwatch.training.population import describe_population
from bedwatch.training.refits import Refit, list_fold_refits, list_hospital_refits, replace_split, save_refits
from bedwatch.training.rows import TableRows
from bedwatch.training.trainer import Trainer


def train_model(
    store: TableStore,
    name: str,
    study: Study,
    provenance: Provenance,
    trainer: Trainer,
    on_progress: Callable[[float], None],
    promote: bool = True,
    source: StoredModel | None = None,
    evaluated: StoredModel | None = None,
) -> StoredModel:
    """Fit the model `name` or, given another site's `source` with its population, adapt that.

    Given an `evaluated` version, this is its final fit, which holds nobody out. `provenance.signature` must identify
    all of these inputs, because a fit resumes from the checkpoints with the same one.
    """
    root, signature, stays = store.output_directory, provenance.signature, store.read_table("stays", holdouts.COLUMNS)
    if evaluated:
        study = study.model_copy(update={"split": Split(test_share=0, seed=study.split.seed)})
        provenance = replace_split(provenance, study.split)
    if source:
        measured = sorted({*provenance.measured, *source.provenance.measured})
        provenance = replace(provenance, signature=source.provenance.signature, measured=measured)
    notes = holdouts.validate_split(stays, study.split)
    refits = list_fold_refits(study.split) + list_hospital_refits(stays, study.split)
    rows = replace(TableRows.from_store(store, name, study), source_model=source)

    @contextmanager
    def fit_model(refit: Refit | None) -> Iterator[Fit]:
        index = refits.index(refit) if refit else len(refits)
        with trainer.fit_model(
            _select_refit_rows(rows, refit) if refit else rows,
            root,
            compute_fingerprint(signature, refit.split) if refit else signature,
            lambda fraction: on_progress((index + fraction) / (len(refits) + 1)),
        ) as fit:
            if source:
                fit.counts, fit.population = fit.counts | {ADAPTED_FROM: source.version}, source.fit.population
            yield fit

    refit_versions = save_refits(root, name, provenance, refits, fit_model)
    with fit_model(None) as fit:
        fit.counts |= refit_versions
        if evaluated:
            fit.counts[EVALUATED_VERSION] = evaluated.version
            fit.counts |= {LEFT_OUT: evaluated.fit.counts[LEFT_OUT]} if LEFT_OUT in evaluated.fit.counts else {}
        fit.notes += notes
        population = describe_population(store, rows, provenance.signature)
        fit.population = merge_populations(source.fit.population or Population(), population) if source else population
        return save_model(root, name, fit, provenance, promote)


def _select_refit_rows(rows: TableRows, refit: Refit) -> TableRows:
    """A refit without some hospitals also excludes the study's test patients. None computes its paper's metrics."""
    split = refit.split if refit.split.folds else rows.study.split
    study = rows.study.model_copy(update={"protocols": ["prospective"], "split": split})
    return replace(rows, study=study, left_out=tuple(refit.split.test_hospitals))
