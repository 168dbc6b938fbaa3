"""`simulate picu`: the simulated cohort as tables in the Health Facts layout."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from bedwatch.simulation.extract_writer import open_extract_writer
from bedwatch.simulation.open_stays import OpenStays
from bedwatch.simulation.picu_bedside import ALL_UNITS, EVENT_NAMES, BedsideEvents
from bedwatch.simulation.picu_cohort import Course, Hospitals, Stays
from bedwatch.simulation.picu_drugs import Formulary
from bedwatch.simulation.picu_measurements import LABS, Measurements

_STAYS_PER_BATCH = 2000
_OPEN_STAY_ACUITY = 0.7
"""Added to the mean acuity of open stays, in SD, so that a small census has alerts."""
_WARD, _ICU = 1, 2
_HOME, _TRANSFERRED, _EXPIRED = 1, 2, 3


def simulate_picu(
    output_directory: Path | str,
    stay_count: int,
    seed: int = 0,
    hospital_count: int = 88,
    ward_fraction: float = 0.0,
    file_format: str = "parquet",
    on_progress: Callable[[float], None] = lambda fraction: None,
    *,
    open_stay_count: int = 0,
    open_at: datetime | None = None,
) -> int:
    """Write the extracts of `stay_count` simulated PICU stays to `output_directory`; return the row count.

    `ward_fraction` of the stays have no intensive care. `file_format` is `parquet` or `csv`. `on_progress` receives the
    fraction done. Replaces a previous simulation, and raises BedwatchError if the directory holds only other files.

    `open_stay_count` further stays, with units and beds at the first hospital, are in progress at `open_at`: by default
    the host's time. They change no row of the others.
    """
    rng, open_stays = np.random.default_rng(seed), OpenStays.from_arguments(open_stay_count, open_at)
    hospitals = Hospitals.draw(hospital_count, rng)
    formulary = Formulary(hospitals, rng)
    with open_extract_writer(output_directory, file_format) as writer:
        for table, rows in _build_dictionaries(hospitals, formulary).items():
            writer.append(table, rows)
        for offset in range(0, stay_count, _STAYS_PER_BATCH):
            batch = Stays.draw(offset, min(_STAYS_PER_BATCH, stay_count - offset), hospitals, ward_fraction, rng)
            for table, rows in _simulate_tables(batch, hospitals, formulary, seed, rng).items():
                writer.append(table, rows)
            on_progress((offset + len(batch)) / stay_count)
        if open_stays.count:
            case_mix = hospitals.case_mix + _OPEN_STAY_ACUITY
            first_only = replace(hospitals, stay_fraction=np.eye(1, hospital_count)[0], case_mix=case_mix)
            batch = Stays.draw(stay_count, open_stays.count, first_only, ward_fraction, rng)
            batch = replace(batch, person=batch.encounter, admitted=open_stays.draw_starts(batch.length, rng))
            tables = _simulate_tables(batch, hospitals, formulary, seed, rng) | {"bed_moves": _build_bed_moves(batch)}
            for table, rows in tables.items():
                writer.append(table, open_stays.truncate_rows(rows))
    return writer.row_count


def _simulate_tables(
    stays: Stays, hospitals: Hospitals, formulary: Formulary, seed: int, rng: np.random.Generator
) -> dict[str, pl.DataFrame]:
    offset, course = int(stays.encounter[0]) - 1, Course.draw(stays, rng)
    measurements = Measurements(hospitals, stays, course, rng)
    encounters, events = _build_encounters(stays, rng), list(measurements.iter_charted())
    labs, orders = pl.concat(measurements.iter_labs()), formulary.draw_orders(stays, course, rng)
    # A generator of their own keeps a seed's other values as earlier releases drew them.
    bedside = BedsideEvents(stays, course, np.random.default_rng([seed, offset, 1]))
    events += [*bedside.iter_rounds(), *bedside.iter_admission_facts()]
    events += bedside.iter_order_events(orders, formulary.drugs)
    return {
        "hf_f_encounter": encounters,
        "hf_d_patient": _build_patients(stays),
        "hf_f_clinical_event": _build_events(pl.concat(events), offset),
        "hf_f_lab_procedure": _build_labs(labs, offset),
        "hf_f_medication": _build_medications(orders, offset),
    }


def _build_bed_moves(stays: Stays) -> pl.DataFrame:
    """Return each stay's moves to the ward, to intensive care and back. A stay has one bed number in both units."""
    phases = (("Ward", 0, stays.icu_from), ("PICU", stays.icu_from, stays.icu_until), ("Ward", stays.icu_until, np.inf))
    beds = pl.DataFrame({"encounter_id": stays.encounter, "bed": np.arange(len(stays)) + 1})
    return pl.concat(
        beds.with_columns(
            unit=pl.lit(unit),
            entered_at=_to_timestamp(pl.lit(stays.admitted + np.round(start * 3600).astype(np.int64))),
        ).filter(start < np.minimum(end, stays.length))
        for unit, start, end in phases
    )


def _to_timestamp(seconds: str | pl.Expr) -> pl.Expr:
    return ((pl.col(seconds) if isinstance(seconds, str) else seconds) * 1000).cast(pl.Datetime("ms"))


def _build_encounters(stays: Stays, rng: np.random.Generator) -> pl.DataFrame:
    days = pl.col("age") * 365.25
    # Health Facts gives an age in one unit only.
    ages = {
        "years": (days >= 730.5, pl.col("age")),
        "months": (days.is_between(61, 730.5, "left"), pl.col("age") * 12),
        "weeks": (days.is_between(14, 61, "left"), days / 7),
        "days": (days.is_between(2, 14, "left"), days),
        "hours": (days < 2, days * 24),
    }
    disposition = np.where(stays.died, _EXPIRED, np.where(rng.random(len(stays)) < 0.04, _TRANSFERRED, _HOME))
    return pl.DataFrame({"age": stays.age_years, "admitted": stays.admitted, "length": stays.length}).select(
        encounter_id=stays.encounter,
        patient_id=stays.encounter,
        hospital_id=stays.hospital + 1,
        patient_type_id=1,
        admitted_dt_tm=_to_timestamp("admitted"),
        discharged_dt_tm=_to_timestamp(pl.col("admitted") + (pl.col("length") * 3600).round().cast(pl.Int64)),
        discharge_disposition_id=disposition,
        discharge_caresetting_id=np.where(stays.icu_until < stays.length, _WARD, _ICU),
        **{
            f"age_in_{unit}": pl.when(applies).then(age.floor().cast(pl.Int32)) for unit, (applies, age) in ages.items()
        },
    )


def _build_patients(stays: Stays) -> pl.DataFrame:
    sex = np.where(stays.female, "Female", "Male")
    return pl.DataFrame({"patient_id": stays.encounter, "patient_sk": stays.person, "gender": sex, "race": stays.race})


def _build_events(rows: pl.DataFrame, offset: int) -> pl.DataFrame:
    return rows.sort("stay", "observed", maintain_order=True).select(
        encounter_id=pl.col("stay") + offset + 1,
        event_code_id=pl.col("code") + 1,
        result_value_num="value",
        result_units_id=pl.col("unit") + 1,
        event_start_dt_tm=_to_timestamp("observed"),
        event_end_dt_tm=_to_timestamp("observed"),
        performed_dt_tm=_to_timestamp("observed"),
        verified_dt_tm=_to_timestamp("verified"),
    )


def _build_labs(rows: pl.DataFrame, offset: int) -> pl.DataFrame:
    drawn, verified = pl.col("observed"), pl.col("verified")
    steps = {
        "ordered": drawn - 600,
        "drawn": drawn,
        "received": drawn + (verified - drawn) // 240 * 60,
        "performed": verified - (verified - drawn) // 600 * 60,
        "verified": verified,
        "completed": verified,
    }
    return rows.sort("stay", "observed", maintain_order=True).select(
        encounter_id=pl.col("stay") + offset + 1,
        detail_lab_procedure_id=pl.col("code") + 1,
        order_lab_procedure_id=pl.col("panel") + 1001,
        numeric_result="value",
        result_units_id=pl.col("unit") + 1,
        lab_order_caresetting_id=pl.when("in_icu").then(_ICU).otherwise(_WARD),
        **{f"lab_{step}_dt_tm": _to_timestamp(seconds) for step, seconds in steps.items()},
        **{f"lab_{step}_tm_vld_flg": pl.lit(1, pl.Int8) for step in steps},
    )


def _build_medications(rows: pl.DataFrame, offset: int) -> pl.DataFrame:
    order_type = pl.col("kind")
    return rows.sort("stay", "started", maintain_order=True).select(
        encounter_id=pl.col("stay") + offset + 1,
        medication_id=pl.col("drug") + 1,
        med_entered_dt_tm=_to_timestamp("entered"),
        med_started_dt_tm=_to_timestamp("started"),
        med_stopped_dt_tm=pl.when(order_type != "once").then(_to_timestamp("stopped")),
        med_discontinued_dt_tm=pl.lit(None, pl.Datetime("ms")),
        infusion_rate=pl.when(order_type == "infusion").then(5.0),
        frequency_id=pl.when(order_type == "scheduled").then(1),
    )


def _build_dictionaries(hospitals: Hospitals, formulary: Formulary) -> dict[str, pl.DataFrame]:
    def build_table(key: str, **columns: object) -> pl.DataFrame:
        return pl.DataFrame(columns).with_row_index(key, offset=1).cast({key: pl.Int64})

    relative_size = hospitals.stay_fraction * len(hospitals.stay_fraction)
    sizes = np.array(["100-199", "200-299", "500+"])[np.digitize(relative_size, [0.6, 1.5])]
    return {
        "hf_d_hospital": build_table("hospital_id", bed_size_range=sizes),
        "hf_d_patient_type": build_table("patient_type_id", patient_type_desc=["Inpatient"]),
        "hf_d_caresetting": build_table(
            "caresetting_id", caresetting_desc=["Pediatrics", "Intensive Care Unit - Pediatric"]
        ),
        "hf_d_dischg_disp": build_table(
            "dischg_disp_id",
            dischg_disp_code=[1, 2, 20],
            dischg_disp_code_desc=[
                "Discharged to home",
                "Discharged/transferred to another short term hospital",
                "Expired",
            ],
        ),
        "hf_d_unit": build_table("unit_id", unit_display=ALL_UNITS, unit_desc=ALL_UNITS),
        "hf_d_event_code": build_table("event_code_id", event_code_desc=EVENT_NAMES, event_code_category="Vital Sign"),
        "hf_d_lab_procedure": build_table("lab_procedure_id", lab_procedure_name=[test.name for test in LABS]),
        "hf_d_medication": build_table("medication_id", generic_name=formulary.drugs),
    }
