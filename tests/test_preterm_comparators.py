"""Tree inference, CRIB-II and logistic calibration."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from bedwatch.models.common.infants import STATIC_COLUMNS
from bedwatch.models.common.trees import Trees
from bedwatch.models.crib2 import compute_crib2_risk, compute_crib2_score
from bedwatch.models.logistic import calibrated, fitted_line
from bedwatch.models.preterm_forest.inputs import list_features


def test_array_trees_match_scikit_learn_at_full_and_truncated_depth():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(3000, 6)).astype(np.float32)
    outcome = inputs[:, 0] * inputs[:, 1] + inputs[:, 2] > rng.normal(size=3000)
    forest = RandomForestClassifier(20, max_depth=9, random_state=0).fit(inputs, outcome)
    assert Trees.from_estimators(forest.estimators_).predict_mean(inputs, 9) == pytest.approx(
        forest.predict_proba(inputs)[:, 1]
    )
    deep, shallow = (DecisionTreeClassifier(max_depth=depth).fit(inputs, outcome) for depth in (9, 2))
    assert Trees.from_estimators([deep]).predict_mean(inputs, 2) == pytest.approx(shallow.predict_proba(inputs)[:, 1])
    assert len(list_features(STATIC_COLUMNS)) == 34


@pytest.mark.parametrize(
    ("weeks", "grams", "male", "temperature", "base_excess", "score"),
    [
        (22.9, 500, 1, 29.6, -27, 15 + 5 + 7),
        (26, 750, 0, 36.0, -8, 9 + 1 + 3),
        (26, 751, 0, 36.1, -7, 8 + 0 + 2),
        (29, 1300, 1, 37.6, 2, 3 + 1 + 1),
        (32.8, 3000, 0, 37.5, 3, 0),
        (31, 2600, 1, 40.8, -26, 1 + 3 + 6),
        (22, 800, 1, 37, 0, np.nan),
        (33, 1500, 1, 37, 0, np.nan),
        (26, 250, 1, 37, 0, np.nan),
        (26, 800, np.nan, 37, 0, np.nan),
        (26, 800, 1, np.nan, 0, np.nan),
    ],
)
def test_crib2_scores_match_worked_examples(weeks, grams, male, temperature, base_excess, score):
    actual = compute_crib2_score(
        np.array([[weeks, grams, male, 0.0]]), np.array([temperature]), np.array([base_excess])
    )
    np.testing.assert_equal(actual, [score])


def test_crib2_risks_match_the_published_values():
    assert compute_crib2_risk(np.array([5, 11, 20])) == pytest.approx([0.0144, 0.1786, 0.9258], abs=5e-5)


def test_calibration_never_reverses_the_ranking():
    score = np.linspace(-2, 2, 400)
    risk = calibrated(fitted_line(score, score < -1), score)
    assert (np.diff(risk) > 0).all()
    assert risk == pytest.approx(0.25, abs=0.01)
