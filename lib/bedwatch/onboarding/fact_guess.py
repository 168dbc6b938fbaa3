"""Infers the mapping of a table of events: results, drug orders or locations."""

import re
from typing import Any

from bedwatch.ingest.drug_classes import DrugClasses
from bedwatch.ingest.patterns import find_standard_variable
from bedwatch.onboarding.guesses import END_RE, OFFSET_RE, InferredMapping, drop_stay_times, format_list, make_mapping
from bedwatch.onboarding.profiles import Profile
from bedwatch.onboarding.result_guess import ResultMapper
from bedwatch.study.variables import Variable

_ICU = r"\b[a-z]{0,2}icu\b|intensive|critical care|coronary care"


class EventMapper:
    def __init__(self, variables: dict[str, Variable], drugs: DrugClasses) -> None:
        self._variables, self._drugs = variables, drugs
        self._result_mapper = ResultMapper(variables)

    def infer_mapping(self, table: Profile, stay: str) -> InferredMapping | None:
        """Map a table with many rows per stay; None if it has no recognised variable, drug or care setting."""
        value_counts = {name: table.count_values(name) for name in table.find_columns("", "text") if name != stay}

        def select_column(predicate: Any, min_fraction: float) -> str | None:
            match_counts = {
                name: sum(count for value, count in counts.items() if predicate(value))
                for name, counts in value_counts.items()
                if len(counts) < 20_000
            }
            name = max(match_counts, key=match_counts.__getitem__, default=None)
            return name if name and match_counts[name] > min_fraction * sum(value_counts[name].values()) else None

        if not table.find_columns("", "time") and not table.find_columns(OFFSET_RE, "number"):
            return None
        code = select_column(lambda value: find_standard_variable(value, self._variables), 0.02)
        drug = select_column(self._drugs.find_drug, 0.2)
        if code and not (drug and re.search("drug|med", drug)):  # potassium is a result, and a drug too
            return self._result_mapper.map_long_table(table, stay, code)
        if drug:
            return self._map_drug_orders(table, stay, drug)
        if mapping := self._result_mapper.map_wide_table(table, stay):
            return mapping
        if unit := select_column(lambda value: re.search(_ICU, value, re.IGNORECASE), 0):
            mapping, times = make_mapping(table, "locations", stay)
            start = next((name for name in times if not re.search(END_RE, name)), None)
            mapping.require_key("start", start, "when the patient came")
            settings = {
                "nicu": r"\bnicu\b|neonatal",
                "icu": _ICU,
                "other": r"emergency|\b(ed|er|pacu)\b|theatre|operating|recovery|procedur",
                "ward": ".",
            }
            comment = f"the first match counts: {format_list(value_counts[unit])}"
            mapping.set_key("care", {"column": unit, "settings": settings}, comment)
            return mapping
        return None

    def _map_drug_orders(self, table: Profile, stay: str, drug: str) -> InferredMapping:
        mapping, times = make_mapping(table, "drug_orders", stay)
        times = drop_stay_times(times)
        stops = [name for name in times if re.search("stop|end|discontinu", name)]
        entered = [name for name in times if re.search("order|enter|entry|verif|store", name) and name not in stops]
        starts = [name for name in times if name not in stops + entered] or entered[:1]
        starts = [name for name in starts if re.search("start|given|admin", name)] or starts
        mapping.set_key("drug", drug)
        mapping.set_key("route", table.find_columns("route|(^|_)(dose_|dosage_)?form(_description)?$", "text"))
        question = f"which of these says when it was started or given: {format_list(starts)}"
        mapping.require_key("start", len(starts) == 1 and starts, question)
        mapping.set_key("stop", stops)
        mapping.set_key("available", entered and list(dict.fromkeys(entered + starts[:1])))
        if stops:
            comment = "every order runs until its stop; narrow this if some are single doses"
            mapping.set_key("ongoing", {drug: "."}, comment)
        return mapping
