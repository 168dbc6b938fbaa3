"""The featurize stage. A source row holds all that its features need, so there is no join or shuffle."""

from datetime import datetime

import pyarrow as pa

from bedwatch.backends.interface import Backend
from bedwatch.errors import BedwatchError
from bedwatch.features.feature_sets import FeatureSet, build_feature_set
from bedwatch.schemas import STAY_KEY
from bedwatch.stages.changes import count_changed_stays, record_changes
from bedwatch.stages.context import StageContext, write_table
from bedwatch.stages.staleness import get_run_clock
from bedwatch.storage.runs import Run, get_last_run


def run_featurize(context: StageContext) -> None:
    store, staleness = context.store, context.staleness
    for features in {
        features.name: features for features in map(staleness.get_feature_set, context.model_names)
    }.values():
        stale_stays = None if context.afresh else staleness.find_stale_features(features)
        last_run = staleness.find_current_feature_run(features)
        if (
            stale_stays is not None
            and stale_stays.is_empty()
            and last_run
            and get_as_of(last_run) == context.study.as_of
        ):
            context.reuse_run(last_run)
            continue
        basis, previous_version = staleness.hash_feature_basis(features), store.get_data_version(features.name)
        with context.begin_run("featurize", features.name, staleness.hash_feature_inputs(features)) as transaction:
            if stale_stays is None or len(stale_stays):
                keys = None if stale_stays is None else stale_stays.select(STAY_KEY).unique().to_arrow()
                with context.open_backend() as backend:
                    write_table(
                        transaction,
                        backend,
                        features.name,
                        compute_features(backend, features, keys),
                        features.schema,
                        keys,
                    )
            if stale_stays is not None:
                record_changes(transaction, features.name, previous_version, stale_stays)
            transaction.run.counts = count_changed_stays(stale_stays) | {
                "rows": store.count_rows(features.name),
                "basis": basis,
                "written": staleness.hash_data_versions(features.name),
                "source": store.get_data_version(features.source),
                "clock": staleness.clock.now and staleness.clock.now.isoformat(),
            }


def compute_features[D](backend: Backend[D], features: FeatureSet, stay_keys: pa.Table | None = None) -> D:
    columns = [name for name in backend.store.get_schema(features.source).names if name not in features.unused_columns]
    return backend.map_batches(
        backend.read_table(features.source, columns, stay_keys), features.map_batches, features.schema
    )


def require_features(context: StageContext, model_name: str) -> FeatureSet:
    """Return the model's feature set, with the clock of its table. A study without `as_of` takes that table's.

    Raises BedwatchError if the table is not current.
    """
    features, ingest_run = context.staleness.get_feature_set(model_name), get_last_run(context.store, "ingest")
    is_other_data = context.data_directory and ingest_run and ingest_run.study["data"] != str(context.data_directory)
    feature_run = context.staleness.find_current_feature_run(features)
    if is_other_data or not feature_run or context.study.as_of not in (None, get_as_of(feature_run)):
        raise BedwatchError(
            f"{context.store.output_directory} has no {features.name} for this study and data; "
            "run `bedwatch featurize` first"
        )
    context.study = context.study.model_copy(update={"as_of": get_as_of(feature_run)})
    return build_feature_set(features.name, context.study, get_run_clock(feature_run), model_name)


def get_as_of(run: Run) -> datetime | None:
    return datetime.fromisoformat(as_of) if (as_of := run.study.get("as_of")) else None
