"""Simulated monitor recordings of an infant, one day at a time."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.signal import lfilter

from bedwatch.simulation.nicu_cohort import Infant

_DAY_SECONDS = 86_400
_DIP_SHAPE = np.sin(np.linspace(0, np.pi, 50), dtype=np.float32) ** 2


def _draw_noise(count: int, memory_steps: float, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` steps of AR(1) noise with SD 1 and a time constant of `memory_steps`."""
    decay = np.exp(-1 / memory_steps)
    return lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.standard_normal(count, np.float32), zi=[rng.normal()])[0]


class Monitor:
    def __init__(self, infant: Infant, rng: np.random.Generator) -> None:
        self._infant, self._rng = infant, rng
        hour = np.arange(infant.seconds // 60 + 2) / 60
        self._grid_seconds = hour * 3600
        sepsis = sum((np.exp(-(((hour - onset - 4) / 12) ** 2)) for onset in infant.sepsis_hours), np.zeros_like(hour))
        # Transient deteriorations occur independently of the outcome.
        distress = 0.22 * _draw_noise(len(hour), 240, rng) + 0.1 * infant.frailty + 0.45 * sepsis
        for peak in rng.uniform(0, hour[-1], rng.poisson(hour[-1] / 70)):
            distress += rng.uniform(0.4, 1.2) * np.exp(-(((hour - peak) / rng.uniform(0.7, 2.5)) ** 2))
        if infant.decline_hours:
            distress += rng.uniform(1, 2.2) * np.clip(1 - (infant.seconds / 3600 - hour) / infant.decline_hours, 0, 1)

        def draw_baseline(mean: float, between_sd: float, effect: float | np.ndarray, within_sd: float) -> np.ndarray:
            return rng.normal(mean, between_sd) + effect * distress + within_sd * _draw_noise(len(hour), 40, rng)

        # Each hospital has its own oxygen targets.
        self._baselines = {
            "hr": draw_baseline(157 + 2 * infant.frailty, 7, float(rng.choice([12, 12, -14])), 5) + 10 * sepsis,
            "rr": draw_baseline(50, 7, -8, 5),
            "spo2": draw_baseline(93 + infant.hospital % 3 - 0.6 * infant.frailty, 1.2, -4, 1.2),
            "pressure": draw_baseline(infant.gestation_weeks + 8, 3.5, -5.5, 2) + 3 * np.minimum(hour / 72, 1),
            "pi": np.exp(draw_baseline(0, 0.3, -0.3, 0.2) - 0.3 * sepsis),
            "variability": np.exp(draw_baseline(0, 0.2, -0.4, 0.15) - 0.4 * sepsis),
            "apnoeas_per_hour": np.exp(draw_baseline(0.2 + 0.25 * infant.frailty, 0.4, 0.9, 0.2) + 0.6 * sepsis),
        }
        has_line = rng.random() < 1 / (1 + np.exp(0.4 - 1.2 * infant.frailty))
        self._line_until = has_line * rng.uniform(2, 8) * _DAY_SECONDS
        self._cuff_seconds = 3600 * int(rng.choice([1, 2, 3, 4]))
        self._has_beats = rng.random() < 0.15

    def iter_days(self) -> Iterator[tuple[pl.DataFrame, pl.DataFrame | None]]:
        """Yield each day's 1 Hz numerics, and its beat intervals if this infant has them."""
        for start in range(1, self._infant.seconds + 1, _DAY_SECONDS):
            second = np.arange(start, min(start + _DAY_SECONDS, self._infant.seconds + 1))
            signals = self._simulate_signals(second)
            numerics = self._record_signals(second, signals)
            yield numerics, self._simulate_beats(second, signals["hr"]) if self._has_beats else None

    def _simulate_signals(self, second: np.ndarray) -> dict[str, np.ndarray]:
        rng, count = self._rng, len(second)
        base = {name: np.interp(second, self._grid_seconds, baseline) for name, baseline in self._baselines.items()}
        # An apnoea is followed by bradycardia after 10 s, and by desaturation after 22 s.
        dips = np.zeros((3, count + 100), np.float32)
        for start in np.flatnonzero(rng.random(count) < base["apnoeas_per_hour"] / 3600):
            depth = rng.uniform(0.4, 1)
            for dip, delay in zip(dips, (0, 10, 22), strict=True):
                dip[start + delay : start + delay + 50] = depth * _DIP_SHAPE
        pause, bradycardia, desaturation = dips[:, :count]
        return {
            "hr": (base["hr"] + 4.5 * base["variability"] * _draw_noise(count, 20, rng)) * (1 - 0.5 * bradycardia),
            "rr": np.maximum(base["rr"] + 9 * _draw_noise(count, 12, rng), 5) * (1 - np.minimum(1.6 * pause, 0.96)),
            "spo2": np.clip(base["spo2"] + 1.6 * _draw_noise(count, 45, rng) - 26 * desaturation, 30, 100),
            "pi": base["pi"] * (1 + 0.1 * (breathing := _draw_noise(count, 8, rng))),
            "pressure": np.maximum(base["pressure"] + 1.2 * breathing - 4 * bradycardia, 11),
        }

    def _draw_episodes(self, count: int, daily_rate: float, typical_seconds: float) -> np.ndarray:
        mask = np.zeros(count, bool)
        for start in self._rng.integers(0, count, self._rng.poisson(daily_rate * count / _DAY_SECONDS)):
            mask[start : start + int(min(self._rng.exponential(typical_seconds), 4 * typical_seconds))] = True
        return mask

    def _record_signals(self, second: np.ndarray, signals: dict[str, np.ndarray]) -> pl.DataFrame:
        count = len(second)
        probe_off, leads_off, moving = (self._draw_episodes(count, *rates) for rates in ((12, 90), (4, 120), (30, 15)))
        has_line = second <= self._line_until
        is_cuff_time = ~has_line & (second % self._cuff_seconds == 600)
        is_flush = self._draw_episodes(count, 4, 20)
        rows = pl.DataFrame(
            {
                "time": ((self._infant.admitted + second) * 1000).astype("datetime64[ms]"),
                "hr": ((signals["hr"] + 35 * moving) * ~leads_off).round().astype(np.int16),
                "rr": ((signals["rr"] + 30 * moving) * ~leads_off).round().astype(np.int16),
                "spo2": ((signals["spo2"] - 12 * moving) * ~probe_off).round().astype(np.int16),
                "pi": (signals["pi"] * ~probe_off).round(2).astype(np.float32),
                "art_mean": np.where(is_flush, 300, signals["pressure"]).round().astype(np.int16),
                "nibp_mean": (signals["pressure"] + 2).round().astype(np.int16),
            }
        ).with_columns(pl.when(pl.lit(has_line)).then("art_mean"), pl.when(pl.lit(is_cuff_time)).then("nibp_mean"))
        # Network outages drop rows, and 1 row in 10,000 is duplicated.
        repeat_counts = ~self._draw_episodes(count, 1.5, 200) * (1 + (self._rng.random(count) < 1e-4))
        return rows[np.repeat(np.arange(count), repeat_counts)]

    def _simulate_beats(self, second: np.ndarray, heart_rate: np.ndarray) -> pl.DataFrame:
        beat_count = np.cumsum(heart_rate / 60)
        beat_ms = np.interp(np.arange(np.ceil(beat_count[0]), beat_count[-1]), beat_count, second) * 1000
        beat_ms = np.round(beat_ms + self._rng.normal(0, 2, len(beat_ms))).astype(np.int64)
        time = (self._infant.admitted * 1000 + beat_ms[1:]).astype("datetime64[ms]")
        return pl.DataFrame({"time": time, "rr_ms": np.diff(beat_ms).astype(np.int16)})
