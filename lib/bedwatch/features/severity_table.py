"""The columns of `severity_scores`."""

from typing import get_args

import pyarrow as pa

from bedwatch.clinical.rules import Organ
from bedwatch.features.period_table import CARE_COLUMNS, PERIOD_COLUMNS
from bedwatch.schemas import TEXT, make_field

SEVERITY_SCHEMA = pa.schema(
    [
        make_field("score", TEXT, "The score's name"),
        *PERIOD_COLUMNS,
        *CARE_COLUMNS,
        make_field("points", pa.float64(), "The sum of the organs' points. For `pim3`, the log odds of death"),
        *(
            make_field(f"{organ}_points", pa.float32(), "Its part of `points`; empty where the score has no such part")
            for organ in get_args(Organ)
        ),
        make_field(
            "missing_inputs", pa.list_(TEXT), "The inputs without a value in their window, which score as normal"
        ),
        make_field("input_coverage", pa.float32(), "The share of the score's inputs with a value"),
        make_field("published_risk", pa.float32(), "The risk of death by the equation of `pelod2` or `pim3`"),
    ]
)
