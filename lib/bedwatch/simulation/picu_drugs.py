"""Simulated drug orders in every class of conf/drug_classes.yaml."""

import numpy as np
import polars as pl

from bedwatch.package import CONF
from bedwatch.simulation.picu_cohort import Course, Hospitals, Stays
from bedwatch.study.loading import read_yaml

# Infusions and rescue drugs, which follow severity closely.
_CRITICAL = [
    *("strong_opioids", "benzodiazepines", "catecholamine_vasopressors", "nondepolarising_blockers", "inodilators"),
    *("alpha_2_sedatives", "intravenous_anaesthetics", "alkalinisers", "calcium_salts", "vasopressins", "colloids"),
    *("insulins", "osmotic_agents", "beta_agonist_inotropes", "barbiturates", "pulmonary_vasodilators"),
]
_COMMON = [
    *("paracetamol", "crystalloids", "dextrose", "h2_blockers", "serotonin_antiemetics", "potassium_salts", "heparins"),
    *("nsaids", "short_acting_bronchodilators", "third_generation_cephalosporins", "systemic_corticosteroids"),
    *("loop_diuretics", "glycopeptides", "first_generation_cephalosporins", "proton_pump_inhibitors", "oral_opioids"),
]


class Formulary:
    def __init__(self, hospitals: Hospitals, rng: np.random.Generator) -> None:
        classes = read_yaml(CONF / "drug_classes.yaml")
        self.drugs = [drug for drugs in classes.values() for drug in drugs]
        self._class_sizes = np.array([len(drugs) for drugs in classes.values()])
        critical = np.array([1 / (_CRITICAL.index(name) + 2) if name in _CRITICAL else 0 for name in classes])
        routine = np.array([1 / (_COMMON.index(name) + 3) if name in _COMMON else 0.01 for name in classes])
        preferences = rng.lognormal(0, 0.5, (len(hospitals.stay_fraction), 1, len(classes)))
        cumulative = np.cumsum(preferences * np.stack([routine, critical]), axis=2).reshape(-1, len(classes))
        # Each hospital's routine and critical CDFs are offset and concatenated, so one search samples any of them.
        self._cdf = (cumulative / cumulative[:, -1:] + np.arange(len(cumulative))[:, None]).ravel()

    def draw_orders(self, stays: Stays, course: Course, rng: np.random.Generator) -> pl.DataFrame:
        """Rows with `stay`, `drug` (an index into `drugs`), `kind`, and `entered`, `started`, `stopped` in seconds."""
        arrival_factor = 1 + 20 * course.moved
        rates = np.stack(
            [
                0.12 * np.exp(0.15 * course.severity) * arrival_factor,
                0.02 * np.exp(0.7 * course.severity) * arrival_factor * course.in_icu * (1 + course.on_ventilator),
            ]
        )
        is_critical, indices = np.divmod(np.repeat(np.arange(rates.size), rng.poisson(rates).ravel()), len(course.stay))
        stay, count = course.stay[indices], len(indices)
        quantile = 2 * stays.hospital[stay] + is_critical + rng.random(count)
        drug_class = np.searchsorted(self._cdf, quantile, side="right") % len(self._class_sizes)
        drug = (np.cumsum(self._class_sizes) - self._class_sizes)[drug_class] + (
            rng.random(count) ** 2 * self._class_sizes[drug_class]
        ).astype(int)

        started = course.draw_times(stays, indices, rng)
        discharged = stays.admitted[stay] + np.round(stays.length[stay] * 3600).astype(np.int64)
        stopped = np.minimum(
            started + 60 * np.ceil(rng.lognormal(np.log(20 * 60), 0.9, count)).astype(np.int64), discharged
        )
        order_type = np.where(rng.random(count) < 0.45, "once", np.where(is_critical, "infusion", "scheduled"))
        entered = np.maximum(started - 60 * rng.integers(0, 40, count), stays.admitted[stay])
        return pl.DataFrame(
            {"stay": stay, "drug": drug, "kind": order_type, "entered": entered, "started": started, "stopped": stopped}
        )
