"""`simulate nicu`: clinical tables, and monitor files for each infant."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit

from bedwatch.simulation.extract_writer import open_extract_writer
from bedwatch.simulation.nicu_cohort import TREATMENT_HOURS, Infant
from bedwatch.simulation.nicu_monitor import Monitor
from bedwatch.simulation.open_stays import OpenStays


def simulate_nicu(
    output_directory: Path | str,
    stay_count: int,
    seed: int = 0,
    hospital_count: int = 4,
    hours: float = 80,
    informative: bool = True,
    file_format: str = "parquet",
    on_progress: Callable[[float], None] = lambda fraction: None,
    *,
    open_stay_count: int = 0,
    open_at: datetime | None = None,
) -> int:
    """Write the extracts of `stay_count` simulated preterm infants to `output_directory`; return the row count.

    `hours` is the typical length of stay. Unless `informative`, no vital sign or result predicts death.
    The other parameters and the errors are those of `simulate_picu`.
    """
    open_stays = OpenStays.from_arguments(open_stay_count, open_at)
    clinical: dict[str, list[pl.DataFrame]] = defaultdict(list)
    with open_extract_writer(output_directory, file_format) as writer:
        for number in range(1, stay_count + open_stays.count + 1):
            rng, is_open = np.random.default_rng([seed, number]), number > stay_count
            infant = Infant.draw(number, 1 if is_open else hospital_count, hours, informative, rng)
            if is_open:
                infant = replace(infant, admitted=int(open_stays.draw_starts(infant.seconds / 3600, rng)))
            truncate_rows = open_stays.truncate_rows if is_open else lambda rows: rows
            records = _build_clinical_rows(infant, rng, np.random.default_rng([seed, number, 1]))
            records["infants"][0] |= {"unit": "NICU", "bed": number - stay_count} if is_open else {}
            for table, table_records in records.items():
                clinical[table].append(truncate_rows(pl.DataFrame(table_records, infer_schema_length=None)))
            for numerics, beats in Monitor(infant, rng).iter_days():
                writer.append(f"monitors/{number}", truncate_rows(numerics))
                if beats is not None:
                    writer.append(f"beats/{number}", truncate_rows(beats))
            writer.close_files()
            on_progress(number / (stay_count + open_stays.count))
        for table, frames in clinical.items():
            writer.append(table, pl.concat(frames, how="diagonal_relaxed", rechunk=True))
    return writer.row_count


def _build_clinical_rows(
    infant: Infant, rng: np.random.Generator, support_rng: np.random.Generator
) -> dict[str, list[dict[str, Any]]]:
    """`support_rng` draws the inputs of nSOFA, so that a seed's other values are those of earlier releases."""
    key = {"hospital_id": infant.hospital, "stay_id": infant.number}

    def to_timestamp(hours: float) -> datetime:
        return datetime.fromtimestamp(infant.admitted + round(hours * 3600), UTC).replace(tzinfo=None)

    def make_result(name: str, value: float, unit: str | None, hour: float, delay: float) -> dict[str, Any]:
        times = {"observed_at": to_timestamp(hour), "reported_at": to_timestamp(hour + delay)}
        return key | {"name": name, "value": value, "unit": unit} | times

    stay_hours = infant.seconds / 3600
    stay = {
        "patient_id": infant.number,
        "admitted_at": to_timestamp(0),
        "discharged_at": to_timestamp(stay_hours),
        "age_hours": infant.age_hours,
        "sex": "Male" if infant.male else "Female",
        "race": infant.race,
        "gestation_weeks": round(infant.gestation_weeks, 2),
        "birth_weight_g": infant.birth_weight_g,
        "disposition": "Died" if infant.died else "Transferred" if rng.random() < 0.05 else "Discharged",
    }
    observations = [make_result("Base excess", infant.base_excess, "mmol/L", 0.5, 0.25)]
    if rng.random() < 0.97:
        observations.append(make_result("Temperature", infant.temperature, "degC", 0.1, 0))
    observations += [make_result("Blood culture", 1.0, None, onset, 36) for onset in infant.sepsis_hours]
    observations += [make_result(*result) for result in _iter_support_results(infant, support_rng)]
    courses = [
        ("Caffeine citrate", 0.5, stay_hours),
        *([("Ampicillin", 1, 36)] if infant.age_hours == 0 and rng.random() < 0.5 else []),
        *(("Vancomycin", onset + 0.5, onset + TREATMENT_HOURS) for onset in infant.sepsis_hours),
    ]
    if support_rng.random() < expit(infant.frailty - 2):
        courses.append(("Dopamine", (start := support_rng.uniform(1, 48)), start + 24))
    if infant.decline_hours and support_rng.random() < 0.5:
        courses.append(("Epinephrine", max(stay_hours - infant.decline_hours / 2, 1), stay_hours))
    return {
        "infants": [key | stay],
        "observations": observations,
        "medications": [
            key | {"drug": drug, "started_at": to_timestamp(start), "stopped_at": to_timestamp(min(stop, stay_hours))}
            for drug, start, stop in courses
            if start <= stay_hours
        ],
    }


def _iter_support_results(
    infant: Infant, rng: np.random.Generator
) -> Iterator[tuple[str, float, str | None, float, float]]:
    """Yield the name, value, unit, hour and reporting delay of the respiratory settings and platelet counts."""
    stay_hours, lung_injury = infant.seconds / 3600, rng.normal(infant.frailty, 0.8)
    for index, hour in enumerate(np.arange(0.5, stay_hours, 4).tolist()):
        decline = max(1 - (stay_hours - hour) / infant.decline_hours, 0) if infant.decline_hours else 0
        severity = rng.normal(lung_injury + 2 * decline, 0.2)
        yield "Respiratory support", 3.0 if severity > 0 else 2.0, None, hour, 0
        yield "FiO2", float(round(21 + 79 * expit(severity - 2.5))), "%", hour, 0
        if index % 6 == 0:
            yield "Platelets", float(round(rng.lognormal(5.3 - 0.15 * severity, 0.3))), "10^9/L", hour, 1
