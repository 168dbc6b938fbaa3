"""Drug classification from the raw name and route of a pharmacy order."""

import re

from bedwatch.study.drug_routes import DrugRoutes, RouteRule
from bedwatch.study.patterns import normalize_name


class DrugClasses:
    def __init__(self, classes: dict[str, list[str]]) -> None:
        self._classes = {normalize_name(drug): name for name, drugs in classes.items() for drug in drugs}

    def find_drug(self, raw_name: str) -> tuple[str, str] | None:
        """Return the first listed drug in `raw_name` and its class: `Fentanyl citrate in saline` is fentanyl."""
        tokens = normalize_name(raw_name).split("_")
        for start in range(len(tokens)):
            for end in range(len(tokens), start, -1):
                if (drug := "_".join(tokens[start:end])) in self._classes:
                    return drug.replace("_", " "), self._classes[drug]
        return None


def is_systemic(drug: str, drug_class: str, raw_name: str | None, route: str | None, rules: DrugRoutes) -> bool:
    """Whether an order for `drug` counts for `drug_class`, judging by `raw_name` and `route`."""
    route_text = normalize_name(route or "").replace("_", " ")
    text = f"{normalize_name(raw_name or '').replace('_', ' ')} {route_text}"

    def has_words(pattern: str | None) -> bool:
        return bool(pattern and re.search(rf"\b({pattern})\b", text))

    def is_matched(rule: RouteRule, overruling_words: str) -> bool:
        has_code = bool(rule.codes and re.fullmatch(rule.codes, route_text))
        return has_code or has_words(rule.words) or (has_words(rule.forms) and not has_words(overruling_words))

    def is_listed(rule: RouteRule) -> bool:
        return drug in rule.drugs or drug_class in rule.classes

    systemic_words = f"{rules.injection_words}|{rules.systemic_words}"
    local_routes = [rule for rule in rules.routes.values() if is_matched(rule, systemic_words)]
    if local_routes and not any(map(is_listed, local_routes)):
        return False
    return not any(is_listed(rule) and is_matched(rule, rules.injection_words) for rule in rules.exclusions)
