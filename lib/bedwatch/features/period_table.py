"""The columns of `period_features`."""

import pyarrow as pa

from bedwatch import schemas
from bedwatch.schemas import make_field

_COMMENTS = {
    "count": "The results that became available in the period",
    "mean": "Their mean; without any, the latest result known",
    "sd": "Their sample SD; 0 below two",
    "min": "Their lowest; without any, the latest result known",
    "max": "Their highest; without any, the latest result known",
    "last": "The latest result known, by its time of observation",
}
STATISTICS = tuple(_COMMENTS)
PERIOD_COLUMNS = [
    schemas.HOSPITAL,
    schemas.PATIENT,
    schemas.STAY,
    schemas.STARTED,
    make_field("period", pa.int32(), "The study's period, from 1"),
    schemas.HOURS,
    make_field("complete", pa.bool_(), "False for a last period that the stay's end cuts short, or that is under way"),
    schemas.IS_PROVISIONAL,
    schemas.HOURS_SINCE_MEASUREMENT,
    *schemas.STATICS,
]
CARE_COLUMNS = [
    make_field("had_icu", pa.bool_(), "Intensive care in this or an earlier period"),
    make_field("had_nicu", pa.bool_(), "Neonatal intensive care in this or an earlier period"),
]


def list_statistic_columns(variables: list[str], statistics: tuple[str, ...] = STATISTICS) -> list[str]:
    return [f"{variable}_{statistic}" for variable in variables for statistic in statistics]


def build_period_schema(variables: list[str]) -> pa.Schema:
    return pa.schema(
        [
            *PERIOD_COLUMNS,
            make_field("ventilated", pa.bool_(), "Positive-pressure ventilation in this or an earlier period"),
            make_field("icu_hours", pa.float32(), "Hours of this period known to be in intensive care"),
            *CARE_COLUMNS,
            *(
                make_field(f"{variable}_{statistic}", pa.float32(), comment)
                for variable in variables
                for statistic, comment in _COMMENTS.items()
            ),
            make_field("drug_classes", pa.list_(schemas.TEXT), "The classes given so far"),
            make_field("drug_hours", pa.list_(pa.float32()), "For each, its drug-hours in this period"),
            make_field("drug_periods", pa.list_(pa.int32()), "For each, the periods exposed so far"),
            make_field("drug_share", pa.list_(pa.float32()), "For each, those periods' share of all so far"),
            make_field(
                "first_variables", pa.list_(schemas.TEXT), "The variables whose first result came in this period"
            ),
            make_field("first_values", pa.list_(pa.float32()), "Those results"),
        ]
    )
