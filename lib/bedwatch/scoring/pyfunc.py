"""The loader module of an exported MLflow model. Exports store this module's name, so it must not move.

An input row is a whole stay. Spark gives a UDF arbitrary batches of rows, so with a row for each period, a model that
looks back would silently lose a stay's earlier periods.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bedwatch.errors import BedwatchError
from bedwatch.registry.model_files import Provenance, StoredModel, load_model, save_model
from bedwatch.schemas import STAY_KEY
from bedwatch.scoring.predictions import ROW_INDEX, predict_rows

INPUT_COLUMN, OUTPUT_COLUMNS = "features", ["hours", "risk", "alert"]
_METADATA_FILE, _SCHEMA_FILE = "export.json", "input_schema.arrow"


@dataclass(frozen=True, repr=False)
class StayModel:
    stored: StoredModel
    population_limits: dict[str, tuple[float, float]]
    input_schema: pa.Schema

    def write_files(self, directory: Path) -> None:
        """Write only what prediction needs: no training patient's fingerprint, and none of the study's sources."""
        name, fit = self.stored.name, self.stored.fit
        fit = replace(fit, counts={}, notes=[], figures=[], exhibits={}, population=None)
        study = {"models": {name: self.stored.provenance.study["models"][name]}}
        save_model(directory, name, fit, Provenance("", study, {}, self.stored.provenance.feature_definition))
        (directory / _METADATA_FILE).write_text(json.dumps({"model": name, "limits": self.population_limits}))
        (directory / _SCHEMA_FILE).write_bytes(self.input_schema.serialize().to_pybytes())

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return each input row's arrays of OUTPUT_COLUMNS, in order of time. They are empty outside the population.

        Raises BedwatchError unless each value of INPUT_COLUMN is a list of the feature rows of one stay.
        """
        rows, input_indices = self._flatten_stays(model_input[INPUT_COLUMN])
        # The same stay can be in several input rows, as when it is scored up to several times.
        stay_ids = pa.array(input_indices).cast(pa.string())
        rows = rows.set_column(rows.schema.get_field_index("stay_id"), "stay_id", stay_ids)
        scores = predict_rows(self.stored, self.population_limits, lambda: None, rows).drop_null()
        score_inputs, hours = input_indices[scores[ROW_INDEX].to_numpy()], scores["hours"].to_numpy()
        order, ends = np.lexsort((hours, score_inputs)), np.bincount(score_inputs, minlength=len(model_input)).cumsum()
        columns = {name: np.split(scores[name].to_numpy()[order], ends)[:-1] for name in OUTPUT_COLUMNS}
        lists = {name: [values.tolist() for values in arrays] for name, arrays in columns.items()}
        return pd.DataFrame(lists, model_input.index, dtype=object)

    def _flatten_stays(self, stays: pd.Series) -> tuple[pa.Table, np.ndarray]:
        """Return the feature rows, and the position in `stays` of each."""
        required_columns, lengths = set(self.input_schema.names), []
        rows: list[Mapping[str, Any]] = []
        for stay in stays:
            if not isinstance(stay, list | tuple | np.ndarray) or not all(isinstance(row, Mapping) for row in stay):
                raise BedwatchError(f"each value of `{INPUT_COLUMN}` must be a list of one stay's feature rows")
            for row in stay:
                if missing_columns := required_columns - row.keys():
                    raise BedwatchError(f"rows of `{INPUT_COLUMN}` have no {', '.join(sorted(missing_columns)[:5])}")
            if len({tuple(row[name] for name in STAY_KEY) for row in stay}) > 1:
                raise BedwatchError(f"a value of `{INPUT_COLUMN}` has rows of several stays; group by {STAY_KEY}")
            rows.extend(stay)
            lengths.append(len(stay))
        try:
            structs = pa.array(rows, pa.struct(self.input_schema), from_pandas=True)
        except pa.ArrowException, TypeError:  # the message quotes the value
            raise BedwatchError(f"rows of `{INPUT_COLUMN}` lack the column types of {self.stored.table}") from None
        return pa.Table.from_struct_array(structs), np.repeat(np.arange(len(lengths)), lengths)


def _load_pyfunc(data_path: str) -> StayModel:
    """The function that MLflow calls, with the directory of `StayModel.write_files`."""
    directory = Path(data_path)
    metadata = json.loads((directory / _METADATA_FILE).read_bytes())
    schema = pa.ipc.read_schema(pa.py_buffer((directory / _SCHEMA_FILE).read_bytes()))
    return StayModel(load_model(directory, metadata["model"]), metadata["limits"], schema)
