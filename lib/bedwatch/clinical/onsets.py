"""The onsets of sepsis and of kidney injury, as keys from `make_second_keys`.

They are found with hindsight, at the times of observation. So they may be labels, and never features.
"""

import numpy as np

from bedwatch.clinical.inputs import InputSelector
from bedwatch.clinical.rules import load_score_rules
from bedwatch.clinical.scores import compute_score
from bedwatch.clinical.timeline import Queries, Timeline
from bedwatch.labels import make_second_keys, split_second_keys
from bedwatch.study.outcome_definitions import DefinitionSettings, Infection

_SINGLE_DOSE_SECONDS = 3600
_TIMES_PER_BATCH = 1 << 16


def find_stage_times(rule: DefinitionSettings, timeline: Timeline) -> np.ndarray:
    """Return the observations at which KDIGO's stage is at least `rule.min_stage`."""
    assert rule.score_name
    keys = _list_change_times(rule.score_name, timeline)
    return keys[_compute_points(rule.score_name, timeline, keys) >= rule.min_stage]


def find_suspicion_times(
    infection: Infection, tests: np.ndarray, doses: np.ndarray, dose_seconds: np.ndarray
) -> np.ndarray:
    """Pair the keys of `tests` and of antimicrobial orders. `doses` are sorted, and last for `dose_seconds`."""
    if infection.second_dose_within_hours is not None:
        is_repeated, has_next = (
            dose_seconds > _SINGLE_DOSE_SECONDS,
            np.diff(doses) <= infection.second_dose_within_hours * 3600,
        )
        is_repeated[:-1] |= has_next
        is_repeated[1:] |= has_next
        doses = doses[is_repeated]

    def select_followed(first: np.ndarray, second: np.ndarray, hours: float) -> np.ndarray:
        return first[np.searchsorted(second, first + round(hours * 3600), "right") > np.searchsorted(second, first)]

    return np.union1d(
        select_followed(tests, doses, infection.treatment_within_hours),
        select_followed(doses, np.sort(tests), infection.test_within_hours),
    )


def find_sepsis_onsets(rule: DefinitionSettings, timeline: Timeline, suspicions: np.ndarray) -> np.ndarray:
    """Return an onset for each of the sorted `suspicions` that has organ dysfunction in its window."""
    dysfunction = rule.dysfunction
    assert dysfunction  # validated by DefinitionSettings
    starts, ends = (
        suspicions - round(dysfunction.hours_before * 3600),
        suspicions + round(dysfunction.hours_after * 3600),
    )
    keys = _list_change_times(dysfunction.score, timeline)
    # Between observations the points only fall, as results expire, so they are lowest just before the next.
    keys = np.union1d(np.append(keys, keys - 1) if dysfunction.is_rise else keys, starts)
    keys = keys[np.searchsorted(starts, keys, "right") > np.searchsorted(ends, keys)]
    points, onsets = _compute_points(dysfunction.score, timeline, keys), []
    windows = np.searchsorted(keys, starts), np.searchsorted(keys, ends, "right")
    for suspicion, low, high in zip(suspicions, *windows, strict=True):
        baseline = np.minimum.accumulate(points[low:high]) if dysfunction.is_rise else 0
        if len(matches := keys[low:high][points[low:high] - baseline >= dysfunction.min_points]):
            times = {"dysfunction": matches[0], "infection": suspicion}
            times |= {"earlier": min(times.values()), "later": max(times.values())}
            onsets.append(times[str(rule.onset_at)])
    return np.array(onsets, np.int64)


def _list_change_times(score_name: str, timeline: Timeline) -> np.ndarray:
    """Return the sorted keys of the score's observations, and of the starts of the drugs that any score counts."""
    rules = load_score_rules()
    stay, indices = timeline.list_results(rules.list_variables(score_name))
    orders = timeline.list_order_starts([name for names in rules.drugs.values() for name in names])
    return np.union1d(make_second_keys(stay, timeline.observed[indices]), make_second_keys(*orders))


def _compute_points(score_name: str, timeline: Timeline, keys: np.ndarray) -> np.ndarray:
    """Return the points at `keys`; 0 for a patient to whom the score does not apply."""
    points = np.zeros(len(keys))
    for first in range(0, len(keys), _TIMES_PER_BATCH):
        queries = Queries.from_times(*split_second_keys(keys[first : first + _TIMES_PER_BATCH]))
        values = compute_score(score_name, InputSelector(load_score_rules(), timeline, queries))
        points[first : first + _TIMES_PER_BATCH] = values.points * values.is_applicable
    return points
