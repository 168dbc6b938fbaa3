"""What each learner returns for a block of stays."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Prediction(NamedTuple):
    log_odds: np.ndarray
    compute_attributions: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    """Maps a mask of time steps to distinct columns, and their attributions as [column, selected time step].

    It reuses the intermediate values of `log_odds`.
    """
