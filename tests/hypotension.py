"""The labels of PhysioNet 2009, worked out from its files without bedwatch."""

import numpy as np
import pandas as pd


def compute_labels(file):
    """Return each 5-minute step outside an episode, with whether one starts within 60 minutes.

    An episode is 30 minutes in which at least 27 mean pressures are above 10 and at most 60, from the first such
    pressure to the last. A step whose hour passes the record's end without an onset has no label.
    """
    rows = pd.read_csv(file)
    pressure = rows.set_index(rows["minute"] - rows["minute"].min())["ABPMean"]
    pressure = pressure.reindex(range(pressure.index.max() + 1)).to_numpy()
    is_low = (pressure > 10) & (pressure <= 60)
    is_low[-1] = False  # the stay ends at this row's time
    in_episode = np.zeros(len(is_low), bool)
    for start in range(len(is_low)):
        if len(low_minutes := np.flatnonzero(is_low[start : start + 30])) >= 27:
            in_episode[start + low_minutes[0] : start + low_minutes[-1] + 1] = True
    is_onset = in_episode & ~np.append(False, in_episode[:-1])
    steps = [
        (file.stem, minute, is_case)
        for minute in range(5, len(is_low), 5)
        if not in_episode[minute]
        and ((is_case := is_onset[minute + 1 : minute + 61].any()) or minute + 60 < len(is_low))
    ]
    return pd.DataFrame(steps, columns=["stay_id", "minute", "label"])
