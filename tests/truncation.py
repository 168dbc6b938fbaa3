"""Copies of the simulated extracts as they stood at a cut in each stay, with the outcomes changed."""

import shutil
from datetime import timedelta

import numpy as np
import polars as pl

CUT = pl.col("cut")


def with_cuts(stays, start, hours):
    return stays.head(len(hours)).with_columns(
        cut=pl.col(start) + pl.Series([timedelta(hours=cut_hours) for cut_hours in hours])
    )


def truncate_tables(data, out, stays, key, time_columns):
    """Write the rows available by the cut. `time_columns` has each table's availability time, then its stop times."""
    for name, (available_at, *stops) in time_columns.items():
        rows = pl.read_parquet(data / f"{name}.parquet").join(stays.select(key, "cut"), on=key)
        rows = rows.filter(pl.col(available_at) <= CUT).with_columns(
            pl.when(pl.col(stop) <= CUT).then(stop) for stop in stops
        )
        rows.drop("cut").write_parquet(out / f"{name}.parquet")


def with_changed_outcomes(stays, key, end, disposition, death):
    """Every other stay ends in death at the cut, or a minute after it. The rest are still open."""
    dies, delay = pl.col(key) % 2 == 0, pl.duration(minutes=pl.col(key) % 4 // 2)
    new_end = pl.when(pl.col(end) <= CUT).then(end).when(dies).then(pl.min_horizontal(CUT + delay, end))
    return stays.with_columns(new_end.alias(end), pl.when(dies).then(pl.lit(death)).alias(disposition)).drop("cut")


def truncate_picu(data, out):
    rng = np.random.default_rng(0)
    hours = np.where(rng.random(600) < 0.5, 6 * rng.integers(1, 36, 600), rng.integers(24, 800, 600) / 4)
    for file in data.glob("hf_d_*"):
        shutil.copy(file, out)
    stays = with_cuts(pl.read_parquet(data / "hf_f_encounter.parquet"), "admitted_dt_tm", hours.tolist())
    ended = with_changed_outcomes(stays, "encounter_id", "discharged_dt_tm", "discharge_disposition_id", 3)
    ended.write_parquet(out / "hf_f_encounter.parquet")
    time_columns = {
        "hf_f_clinical_event": ["verified_dt_tm"],
        "hf_f_lab_procedure": ["lab_verified_dt_tm"],
        "hf_f_medication": ["med_started_dt_tm", "med_stopped_dt_tm"],
    }
    truncate_tables(data, out, stays, "encounter_id", time_columns)
    return stays["encounter_id"], hours


def truncate_nicu(data, out):
    """The cuts lie on, just before and just after the blocks' boundaries, and between them."""
    hours = np.repeat([21_600, 21_599, 21_601, 21_900, 43_200, 43_500, 64_800, 2600, 30_123, 55_555], 4) / 3600
    stays = with_cuts(pl.read_parquet(data / "infants.parquet"), "admitted_at", hours.tolist())
    with_changed_outcomes(stays, "stay_id", "discharged_at", "disposition", "Died").write_parquet(
        out / "infants.parquet"
    )
    time_columns = {"observations": ["reported_at"], "medications": ["started_at", "stopped_at"]}
    truncate_tables(data, out, stays, "stay_id", time_columns)
    for stay, cut in stays.select("stay_id", "cut").rows():
        for file in data.glob(f"*/{stay}.parquet"):
            (out / file.parent.name).mkdir(exist_ok=True)
            pl.read_parquet(file).filter(pl.col("time") <= cut).write_parquet(out / file.relative_to(data))
    assert list(out.glob("beats/*"))
    return stays["stay_id"], hours


def truncate_ward(data, out):
    """Half the cuts fall on a set's observation time, which may precede its charting time."""
    stays = pl.read_parquet(data / "admissions.parquet").head(600)
    observations = (
        pl.read_parquet(data / "vitals.parquet")
        .sample(fraction=1, shuffle=True, seed=0)
        .unique("stay_id", keep="first")
    )
    observations = stays.join(observations, on="stay_id", how="left", maintain_order="left")
    hours = (
        (observations["observed_at"] - observations["admitted_at"]).dt.total_seconds().fill_null(0) / 3600
    ).to_numpy()
    hours = hours + np.random.default_rng(0).integers(0, 2, 600) / 4
    stays = with_cuts(stays, "admitted_at", hours.tolist())
    with_changed_outcomes(stays, "stay_id", "discharged_at", "disposition", "Died").write_parquet(
        out / "admissions.parquet"
    )
    truncate_tables(
        data, out, stays, "stay_id", {"vitals": ["charted_at"], "locations": ["entered_at"], "events": ["occurred_at"]}
    )
    return stays["stay_id"], hours
