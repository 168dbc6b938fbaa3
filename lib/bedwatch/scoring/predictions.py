"""Risks for feature rows that come from outside a store."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.features.feature_sets import build_feature_set
from bedwatch.registry.model_files import StoredModel
from bedwatch.schemas import SCORES, STAY_KEY, pad_table
from bedwatch.scoring.eligibility import is_outside_limits
from bedwatch.scoring.rows import Scorer, iter_with_context
from bedwatch.storage.scans import coalesce_batches

PREDICTIONS = pa.schema(map(SCORES.field, [*STAY_KEY, "hours", "risk", "alert"]))
ROW_INDEX = "_row_index"
_ROWS_PER_BATCH = 20_000


def get_input_schema(stored: StoredModel, limits: dict[str, tuple[float, float]]) -> pa.Schema:
    """Return the feature columns that prediction reads. The stay's key and the time column come first."""
    feature_set = build_feature_set(stored.table, stored.load_study())
    columns = dict.fromkeys([*STAY_KEY, feature_set.time_column, *limits, *stored.build_model().columns()])
    return pa.schema(map(feature_set.schema.field, columns))


def get_time_column(input_schema: pa.Schema) -> str:
    return input_schema.names[len(STAY_KEY)]


def predict_rows(
    stored: StoredModel, limits: dict[str, tuple[float, float]], get_device: Callable[[], str | None], rows: pa.Table
) -> pa.Table:
    """Return PREDICTIONS, sorted by the ROW_INDEX in `rows`, which have the input schema and may be in any order."""
    time_column = get_time_column(rows.schema)
    rows = rows.append_column(ROW_INDEX, pa.array(np.arange(len(rows))))
    rows = rows.sort_by([(name, "ascending") for name in (*STAY_KEY, time_column)])
    batches = map(pa.table, rows.to_batches(_ROWS_PER_BATCH if time_column == "hours" else 64))
    schema = PREDICTIONS.append(pa.field(ROW_INDEX, pa.int64()))
    results = (pad_table(batch, schema) for batch in predict_batches(stored, limits, get_device, batches))
    return pa.concat_tables([schema.empty_table(), *results]).sort_by(ROW_INDEX)


def predict_batches(
    stored: StoredModel,
    limits: dict[str, tuple[float, float]],
    get_device: Callable[[], str | None],
    batches: Iterator[pa.Table],
) -> Iterator[pa.Table]:
    """Yield PREDICTIONS, and any ROW_INDEX, for rows in order of stay and time. Outside `limits`, risk is null."""
    scorer, is_excluded = Scorer(stored), is_outside_limits(limits)
    if device := get_device():
        scorer.model.move_to(device)
    context: list[pa.Table] = []
    for batch in coalesce_batches(batches):
        if any(batch[name].null_count for name in STAY_KEY):
            raise BedwatchError("rows of `features` have no `hospital_id` or `stay_id`")
        identifiers = [name for name in (*STAY_KEY, "hours", ROW_INDEX) if name in batch.column_names]
        yield batch.filter(is_excluded).select(identifiers)
        for rows, first_new_row in iter_with_context(scorer.model, context, batch.filter(~is_excluded)):
            scores = scorer.model.scores(rows.select(list(dict.fromkeys(scorer.model.columns()))))
            is_new, risk = scores.row >= first_new_row, scorer.get_risk(scores)
            columns = {name: rows[name].take(scores.row[is_new]) for name in identifiers}
            columns |= {"hours": scores.hours[is_new], "risk": risk[is_new]}
            yield pa.table(columns | {"alert": risk[is_new] >= stored.fit.alert_threshold})
