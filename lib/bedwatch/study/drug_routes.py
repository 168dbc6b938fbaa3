"""Rules that distinguish systemic drug orders from local ones. The defaults are in conf/drug_routes.yaml."""

from bedwatch.study.patterns import Pattern
from bedwatch.study.section import Section


class RouteRule(Section):
    words: Pattern | None = None
    """Words of a drug's name or route that indicate this route."""
    forms: Pattern | None = None
    """Dosage forms that indicate this route, unless the name or route also matches a systemic pattern."""
    codes: Pattern | None = None
    """Abbreviations that indicate this route when they match the entire route column."""
    classes: list[str] = []
    drugs: list[str] = []
    """Under `routes`, the classes and drugs that count despite the route; under `exclusions`, those it applies to."""


class DrugRoutes(Section):
    routes: dict[str, RouteRule]
    injection_words: Pattern
    """These override all `forms`."""
    systemic_words: Pattern
    """These override the `forms` of `routes`."""
    exclusions: list[RouteRule] = []
