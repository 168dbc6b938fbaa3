"""The registry of built-in and plugin models. A model's module is imported only when a study uses it."""

import re
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from bedwatch.study.section import format_unknown_name

MODELS = {
    "ensemble": "bedwatch.models.ensemble.model:Ensemble",
    "cim": "bedwatch.models.cim.model:CriticalityIndex",
    "deeppbs": "bedwatch.models.deeppbs.model:DeepPBSMonitor",
    "step_dnn": "bedwatch.models.deeppbs.model:StepDnn",
    "preterm_forest": "bedwatch.models.preterm_forest.model:PretermForest",
    "crib2": "bedwatch.models.crib2:Crib2",
    "static_logistic": "bedwatch.models.baselines:StaticLogistic",
    "clock": "bedwatch.models.baselines:Clock",
    "latest_pressure": "bedwatch.models.latest_pressure:LatestPressure",
    "sepsis": "bedwatch.models.sepsis.model:Sepsis",
    "ward_ann": "bedwatch.models.ward.network:WardAnn",
    "pews": "bedwatch.models.ward.pews:Pews",
    "phoenix": "bedwatch.models.severity:Phoenix",
    "psofa": "bedwatch.models.severity:Psofa",
    "pelod2": "bedwatch.models.severity:Pelod2",
    "pim3": "bedwatch.models.severity:Pim3",
    "nsofa": "bedwatch.models.severity:Nsofa",
    "sofa": "bedwatch.models.severity:Sofa",
    "qsofa": "bedwatch.models.severity:Qsofa",
    "news2": "bedwatch.models.severity:News2",
}


def load_model_class(name: str) -> Any:
    """Import the class that is registered as `name`. Raises ValueError if there is none."""
    import_paths = MODELS if name in MODELS else _discover_plugins() | MODELS
    if name not in import_paths:
        raise ValueError(format_unknown_name("model", name, import_paths))
    return resolve_name(import_paths[name])


def _discover_plugins() -> dict[str, str]:
    """Return the entry points whose names are identifiers: a model's name is used in paths and in SQL."""
    points = entry_points(group="bedwatch.models")
    return {point.name: point.value for point in points if re.fullmatch(r"[a-z][a-z0-9_]*", point.name)}
