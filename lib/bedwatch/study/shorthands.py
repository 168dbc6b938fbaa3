"""Expands a study's `derived_variables`, and the defaults of its outcomes' definitions, before it is validated."""

from collections.abc import Iterator
from typing import Any

from bedwatch.errors import BedwatchError
from bedwatch.study.outcome_definitions import LIMIT_KEYS, SEPSIS_DEFINITIONS
from bedwatch.study.variables import Derivation

type Tree = dict[str, Any]

_DEFAULT_RANGE = [-1e12, 1e12]


def expand_derived_variables(entries: Any, variables: Tree) -> Tree:
    """Return the changes to `variables` that `entries` stand for. Raises BedwatchError if they are no mapping."""
    if not isinstance(entries, dict):
        raise BedwatchError("`derived_variables` must map each name to an expression, or to settings with `expression`")
    changes = {}
    for name, entry in ((name, entry) for name, entry in entries.items() if entry is not None):
        settings = entry if isinstance(entry, dict) else {"expression": entry}
        defaults = {"label": str(name).replace("_", " ").capitalize(), "unit": "", "range": _DEFAULT_RANGE}
        derivation = {key: value for key, value in settings.items() if key in Derivation.model_fields}
        others = {key: value for key, value in settings.items() if key not in derivation}
        changes[name] = ({} if name in variables else defaults) | others | {"derived": derivation}
    return changes


def build_outcome_defaults(tree: Tree, definitions: Tree) -> Tree:
    """Return the default settings of each of the `outcomes` of `tree` that has a `definition`."""
    outcomes, classes = (
        value if isinstance(value := tree.get(key), dict) else {} for key in ("outcomes", "drug_classes")
    )
    defaults = {}
    for name, rule in outcomes.items():
        if not (isinstance(rule, dict) and isinstance(definition := rule.get("definition"), str)):
            continue
        defaults[name] = settings = {"label": _describe_threshold(rule)} | definitions.get(definition, {})
        if definition in SEPSIS_DEFINITIONS:
            cultures = [event for event in _iter_events(tree.get("sources")) if "culture" in str(event)]
            settings["events"] = list(dict.fromkeys(cultures)) or ["culture"]
            settings["drug_classes"] = [drugs for drugs in settings["drug_classes"] if drugs in classes]
    return defaults


def _describe_threshold(rule: Tree) -> str:
    limits = " and ".join(f"{key} {rule[key]}" for key in LIMIT_KEYS if rule.get(key) is not None)
    return f"{rule.get('variable') or rule.get('signal')} {limits}".replace("_", " ")


def _iter_events(tree: Any) -> Iterator[Any]:
    """Yield the names under each `events` key in `tree`."""
    for key, value in tree.items() if isinstance(tree, dict) else ():
        yield from value if key == "events" and isinstance(value, dict) else ()
        yield from _iter_events(value)
