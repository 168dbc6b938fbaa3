"""The paper's eight classifiers: fitted by scikit-learn with its defaults, and stored as arrays without pickle."""

from pkgutil import resolve_name
from typing import Any

import numpy as np
from scipy.special import logit

from bedwatch.models.common.trees import Trees, convert_vote_to_log_odds
from bedwatch.models.sepsis.settings import ClassifierName

_ESTIMATORS = {
    "logistic": "linear_model:LogisticRegression",
    "naive_bayes": "naive_bayes:GaussianNB",
    "tree": "tree:DecisionTreeClassifier",
    "forest": "ensemble:RandomForestClassifier",
    "neighbours": "neighbors:KNeighborsClassifier",
    "svm": "svm:SVC",
    "adaboost": "ensemble:AdaBoostClassifier",
    "boosting": "ensemble:GradientBoostingClassifier",
}
_NEIGHBOURS = 5
_DISTANCES_PER_BATCH = 4_000_000


def fit_classifier(name: ClassifierName, inputs: np.ndarray, label: np.ndarray, seed: int) -> Any:
    estimator = resolve_name(f"sklearn.{_ESTIMATORS[name]}")()
    parameters = {"random_state": seed, "n_neighbors": min(_NEIGHBOURS, len(label))}
    return estimator.set_params(**{key: parameters[key] for key in parameters.keys() & estimator.get_params()}).fit(
        inputs, label
    )


def export_classifier(name: ClassifierName, estimator: Any, inputs: np.ndarray, label: np.ndarray) -> dict[str, Any]:
    """Return the arrays for `predict_log_odds`. Neighbours and the SVM retain training rows, without ids or times."""
    match name:
        case "logistic":
            return {"linear": estimator.coef_[0], "quadratic": 0 * estimator.coef_[0], "offset": estimator.intercept_}
        case "naive_bayes":
            mean, variance = estimator.theta_, np.maximum(estimator.var_, 1e-12)
            constant = np.log(estimator.class_prior_) - (mean**2 / variance + np.log(variance)).sum(1) / 2
            terms = {"linear": mean / variance, "quadratic": -0.5 / variance, "offset": constant[:, None]}
            return {key: term[1] - term[0] for key, term in terms.items()}
        case "neighbours":
            return {"points": inputs, "weights": label.astype(np.float64)}
        case "svm":
            kernel = {"gamma": float(estimator._gamma), "offset": estimator.intercept_}
            return {"points": estimator.support_vectors_, "weights": estimator.dual_coef_[0], **kernel}
    estimators = [estimator] if name == "tree" else np.ravel(estimator.estimators_).tolist()
    trees, depth = vars(Trees.from_estimators(estimators)), max(int(tree.get_depth()) for tree in estimators)
    if name == "adaboost":
        votes = estimator.estimator_weights_[: len(estimators)]
        weight = np.repeat(votes / votes.mean(), np.diff(trees["roots"], append=len(trees["value"])))
        trees["value"] = np.where(trees["value"] > 0.5, 2, -2) * weight
    if name == "boosting":
        trees["value"] = trees["value"] * estimator.learning_rate * len(estimators) + logit(label.mean())
    return trees | {"depth": depth}


def predict_log_odds(name: ClassifierName, arrays: dict[str, Any], inputs: np.ndarray) -> np.ndarray:
    """Return uncalibrated scores that rank as scikit-learn's do, and are positive where it predicts sepsis."""
    if name in ("logistic", "naive_bayes"):
        score = (inputs * (arrays["linear"] + inputs * arrays["quadratic"])).sum(1) + arrays["offset"]
        return np.arcsinh(score) if name == "naive_bayes" else score  # compresses its extreme log odds
    if name in ("neighbours", "svm"):
        parts = np.array_split(inputs, 1 + len(inputs) * len(arrays["points"]) // _DISTANCES_PER_BATCH)
        return np.concatenate([_predict_from_distances(name, arrays, part) for part in parts])
    mean = Trees(**{key: array for key, array in arrays.items() if key != "depth"}).predict_mean(
        inputs, arrays["depth"]
    )
    return convert_vote_to_log_odds(mean) if name in ("tree", "forest") else mean


def _predict_from_distances(name: ClassifierName, arrays: dict[str, Any], inputs: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import cdist

    distances = cdist(inputs, arrays["points"], "sqeuclidean")
    if name == "svm":
        return np.exp(-arrays["gamma"] * distances) @ arrays["weights"] + arrays["offset"]
    count = min(_NEIGHBOURS, distances.shape[1])
    return convert_vote_to_log_odds(arrays["weights"][np.argpartition(distances, count - 1)[:, :count]].mean(1))
