"""`simulate ward`: admissions, transfers, events, and vital signs that are charted more often in deterioration."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from bedwatch.simulation.extract_writer import open_extract_writer
from bedwatch.simulation.open_stays import OpenStays
from bedwatch.simulation.picu_measurements import AGES, VITALS
from bedwatch.simulation.ward_cohort import Admission

_STAYS_PER_BATCH = 2000
# Each vital's name and unit; its change for one unit of distress; its SD between children and between sets.
_AGE_VITALS = [
    ("Heart rate", "bpm", 0.13, 0.10, 0.09),
    ("Respiratory rate", "/min", 0.2, 0.11, 0.11),
    ("Systolic pressure", "mmHg", -0.05, 0.07, 0.07),
    ("Diastolic pressure", "mmHg", -0.07, 0.09, 0.11),
]
_NAMES = [*(vital[0] for vital in _AGE_VITALS), "Temperature", "SpO2"]
_UNITS = [*(vital[1] for vital in _AGE_VITALS), "degC", "%"]
_MIN_VALUES, _MAX_VALUES = [25, 5, 35, 15, 33, 40], [260, 110, 220, 140, 42, 100]


def simulate_ward(
    output_directory: Path | str,
    stay_count: int,
    seed: int = 0,
    hospital_count: int = 4,
    event_factor: float = 1,
    file_format: str = "parquet",
    on_progress: Callable[[float], None] = lambda fraction: None,
    *,
    open_stay_count: int = 0,
    open_at: datetime | None = None,
) -> int:
    """Write the extracts of `stay_count` simulated ward stays to `output_directory`; return the row count.

    `event_factor` multiplies the rates of critical events of Jeon et al. 2024.
    The other parameters and the errors are those of `simulate_picu`.
    """
    admission, open_stays = None, OpenStays.from_arguments(open_stay_count, open_at)
    with open_extract_writer(output_directory, file_format) as writer:
        for offset in range(0, stay_count, _STAYS_PER_BATCH):
            admissions, sets = [], []
            for number in range(offset + 1, min(offset + _STAYS_PER_BATCH, stay_count) + 1):
                rng = np.random.default_rng([seed, number])
                admissions.append(admission := Admission.draw(number, admission, hospital_count, event_factor, rng))
                sets.append(_simulate_vital_sets(admission, rng))
            for table, rows in _iter_tables(admissions, sets, np.random.default_rng([seed, offset, 0])):
                writer.append(table, _add_beds(rows, stay_count) if open_stays.count and table == "locations" else rows)
            on_progress(number / stay_count)
        if open_stays.count:
            rng, numbers = (
                np.random.default_rng([seed, stay_count, 2]),
                range(stay_count, stay_count + open_stays.count),
            )
            admissions = [_draw_open_admission(number + 1, open_stays, event_factor, rng) for number in numbers]
            for table, rows in _iter_tables(admissions, [_simulate_vital_sets(stay, rng) for stay in admissions], rng):
                rows = open_stays.truncate_rows(rows)
                writer.append(table, _add_beds(rows, stay_count) if table == "locations" else rows)
    return writer.row_count


def _draw_open_admission(
    number: int, open_stays: OpenStays, event_factor: float, rng: np.random.Generator
) -> Admission:
    stay = Admission.draw(number, None, 1, event_factor, rng)
    start = int(open_stays.draw_starts(stay.hours, rng))
    return replace(stay, start=start, child=replace(stay.child, born=stay.child.born + start - stay.start))


def _add_beds(locations: pl.DataFrame, closed_stay_count: int) -> pl.DataFrame:
    """Give each open stay a bed number of its own."""
    bed = pl.col("stay_id") - closed_stay_count
    return locations.with_columns(bed=pl.when(bed > 0).then(bed))


def _simulate_vital_sets(stay: Admission, rng: np.random.Generator) -> np.ndarray:
    """Return a row for each set of vital signs, with the columns (hour, distress, *vitals)."""
    hour = np.arange(0, stay.hours + 0.25, 0.25)
    # Distress falls from admission to discharge. Transient deteriorations occur independently of the outcome.
    distress = rng.gamma(2, 0.22) * (1 - hour / hour[-1])
    for peak in rng.uniform(0, stay.hours, rng.poisson(stay.hours / 110)):
        distress += rng.gamma(3, 0.28) * np.exp(-(((hour - peak) / rng.uniform(1.5, 6)) ** 2))
    if stay.event:
        offset = hour - stay.event_hours
        decline = rng.uniform(1.4, 3.2) * np.clip(1 + offset / stay.decline_hours, 0, 1) if stay.decline_hours else 0
        distress += np.where(offset < 0, decline + 0.3, 3 * np.exp(-np.abs(offset) / 24))

    starts, units = [move[0] for move in stay.moves], np.array([move[1] for move in stay.moves])
    on_ward = units[np.searchsorted(starts, hour, "right") - 1] == "Ward"
    interval = rng.choice([2, 3, 4, 6, 8], p=[0.2, 0.35, 0.3, 0.1, 0.05]) * (1 + 0.15 * (stay.child.hospital % 3 - 1))
    sets_per_hour = np.where(on_ward, np.minimum(np.exp(0.9 * np.maximum(distress - 0.4, 0)) / interval, 1.5), 1)
    expected_sets = np.append(0, np.cumsum(sets_per_hour[:-1]) / 4)
    gaps = rng.gamma(8, 1 / 8, int(expected_sets[-1] * 1.5) + 5)
    times = np.interp(0.02 + np.cumsum(np.append(0, gaps)), expected_sets, hour, right=np.inf)
    if stay.event == "cpr":
        times = np.sort(np.append(times, stay.event_hours + np.array([0.15, 0.3, 0.45])))
    times = np.unique(np.round(times[times < stay.hours - 0.02] * 60)) / 60
    severity = np.interp(times, hour, distress)

    def draw_noise(between_sd: float, within_sd: float) -> np.ndarray:
        return rng.normal(0, between_sd) + rng.normal(0, within_sd, len(times))

    vitals = [
        np.interp(stay.age_years, AGES, test.normal)
        * np.exp(0.04 + effect * rng.uniform(0.3, 1.5) * severity + draw_noise(*spread))
        for test, (_, _, effect, *spread) in zip(VITALS, _AGE_VITALS, strict=False)
    ]
    temperature = 36.7 + rng.uniform(0, 1) * severity + draw_noise(0.2, 0.3)
    spo2 = 98.6 - rng.gamma(2, 0.8) * severity**2 - rng.exponential(8) * (rng.random() < 0.04) + draw_noise(0.7, 1.2)
    values = np.column_stack([*vitals, temperature, spo2]).clip(_MIN_VALUES, _MAX_VALUES)
    return np.column_stack([times, severity, values])


def _iter_tables(
    stays: list[Admission], sets: list[np.ndarray], rng: np.random.Generator
) -> Iterator[tuple[str, pl.DataFrame]]:
    key_rows = [(stay.child.hospital, stay.number, stay.start) for stay in stays]
    keys = pl.DataFrame(key_rows, ["hospital_id", "stay_id", "start"], orient="row")

    def to_timestamp(hours: object) -> pl.Expr:
        seconds = (pl.lit(np.asarray(hours, float)) * 3600).round().cast(pl.Int64)
        return ((pl.col("start") + seconds) * 1000).cast(pl.Datetime("ms"))

    def build_table(indices: object, **columns: pl.Expr | pl.Series) -> pl.DataFrame:
        return keys[np.asarray(indices, np.int64)].with_columns(**columns).drop("start")

    admissions = build_table(
        range(len(stays)),
        patient_id=pl.Series([stay.child.patient for stay in stays]),
        admitted_at=to_timestamp([0]),
        discharged_at=to_timestamp([stay.hours for stay in stays]),
        age_days=pl.Series([int(stay.age_years * 365.25) for stay in stays]),
        sex=pl.Series(["Male" if stay.child.male else "Female" for stay in stays]),
        disposition=pl.Series([stay.disposition for stay in stays]),
    )
    yield "admissions", admissions
    moves = [(index, *move) for index, stay in enumerate(stays) for move in stay.moves]
    indices, hours, unit, planned = zip(*moves, strict=True)
    locations = build_table(indices, entered_at=to_timestamp(hours), unit=pl.Series(unit), planned=pl.Series(planned))
    yield "locations", locations
    arrests = [index for index, stay in enumerate(stays) if stay.event == "cpr"]
    arrest_times = to_timestamp([stays[index].event_hours for index in arrests])
    yield "events", build_table(arrests, occurred_at=arrest_times, event=pl.lit("CPR"))

    all_sets = np.concatenate(sets)
    set_stays = np.repeat(np.arange(len(stays)), [len(stay_sets) for stay_sets in sets])
    # Low distress makes a vital more likely to be skipped, above all pressure and SpO2. Half the sets have no delay.
    skip_probability = np.outer(np.exp(-all_sets[:, 1]), [0.02, 0.04, 0.35, 0.35, 0.05, 0.3])
    is_taken = rng.random((len(all_sets), 5))[:, [0, 1, 2, 2, 3, 4]] > skip_probability
    delay = np.round(rng.exponential(6, len(all_sets)) * (rng.random(len(all_sets)) < 0.5)) / 60
    row, vital = np.nonzero(is_taken)
    vitals = build_table(
        set_stays[row],
        observed_at=to_timestamp(all_sets[row, 0]),
        charted_at=to_timestamp((all_sets[:, 0] + delay)[row]),
        name=pl.Series(_NAMES).gather(vital),
        value=pl.Series(all_sets[row, vital + 2]),
        unit=pl.Series(_UNITS).gather(vital),
    )
    value, is_temperature = pl.col("value"), pl.col("name") == "Temperature"
    in_fahrenheit = is_temperature & (pl.col("hospital_id") % 4 == 3)
    value = pl.when(in_fahrenheit).then(value * 1.8 + 32).otherwise(value)
    value = pl.when(is_temperature).then(value.round(1)).otherwise(value.round())
    yield "vitals", vitals.with_columns(value=value, unit=pl.when(in_fahrenheit).then(pl.lit("degF")).otherwise("unit"))
