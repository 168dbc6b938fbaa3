"""The columns of `vital_sets`."""

import pyarrow as pa

from bedwatch import schemas
from bedwatch.schemas import make_field

VITAL_SETS = "vital_sets"
VITALS = ["systolic_pressure", "diastolic_pressure", "heart_rate", "respiratory_rate", "temperature", "spo2"]
CHARTED_AS = {name: name for name in VITALS} | {f"cuff_{name}": name for name in VITALS[:2]}
"""Maps each source variable to its vital sign."""

VITAL_SET_SCHEMA = pa.schema(
    [
        schemas.HOSPITAL,
        schemas.PATIENT,
        schemas.STAY,
        schemas.STARTED,
        *schemas.STATICS,
        schemas.HOURS,
        *(
            make_field(name, pa.float32(), "This set's value, or else the last one charted on the ward")
            for name in VITALS
        ),
        make_field("minutes_since_previous", pa.float32(), "Between the two sets' observations; empty for the first"),
    ]
)
