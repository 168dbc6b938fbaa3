"""Infers the mapping of the table of stays."""

import re

from bedwatch.ingest.cells import to_number
from bedwatch.ingest.dispositions import classify_disposition
from bedwatch.onboarding.guesses import END_RE, ID_SUFFIX, InferredMapping, format_list, make_mapping, to_regex
from bedwatch.onboarding.profiles import Profile
from bedwatch.study.loading import PLACEHOLDER

PATIENT_IDS = (f"(patient|pat|person|subject){ID_SUFFIX}", "^mrn$|^(patient|person|subject)$|pid$")
_DEATH = "died|dead|death|deceased|expired"
_AFFIRMED_DEATH = f"(?<!not )(?<!no )({_DEATH})"
_YES, _NO = "^(1|y|yes|true)$", "^(0|n|no|false)$"


def infer_stay_mapping(table: Profile, stay: str) -> InferredMapping:
    mapping, times = make_mapping(table, "stays", stay)
    patient = table.find_column(*PATIENT_IDS)
    mapping.require_key("patient", patient, "the column that is the same in a patient's readmissions")
    stay_times = [name for name in times if not re.search(f"birth|dob|dod|{_DEATH}", name)]
    end = [name for name in stay_times if re.search(END_RE, name)]
    start = [name for name in stay_times if name not in end]
    start = [name for name in start if re.search("adm|start|arriv|in_?time", name)] or start
    end = [name for name in end if "disch" in name] or end
    is_ordered = len(start) != 1 or len(end) != 1 or table.is_ordered(start[0], end[0])
    if "offsets" not in mapping.keys:
        question = f"which of these starts the stay: {format_list(start)}"
        mapping.require_key("start", len(start) == 1 and start[0], question)
    question = f"which of these ends the stay, or []: {format_list(end)}"
    mapping.require_key("end", len(end) == 1 and is_ordered and end[0], question)
    _infer_age(table, mapping)
    for key, pattern in {
        "sex": "sex|gender",
        "race": "^race|^ethnic",
        "gestation_weeks": "^gest|^ga_",
        "birth_weight_g": "birth_?weight",
    }.items():
        mapping.set_key(key, table.find_column(pattern))
    if sex := mapping.keys.get("sex"):
        sexes = table.count_values(sex)
        if not any(re.fullmatch("(?i)f|m|female|male", value) for value in sexes):
            mapping.set_key(
                "sexes", {"female": PLACEHOLDER, "male": PLACEHOLDER}, f"patterns for: {format_list(sexes)}"
            )
    _infer_outcome(table, mapping)
    return mapping


def _infer_age(table: Profile, mapping: InferredMapping) -> None:
    def has_years(column: str) -> bool:
        years = to_number(table.rows[column], ".").drop_nulls()
        return len(years) > 0 and years.is_between(1850, 3600).all()

    candidates = [name for name in table.find_columns("(^|_)age(_|$)", "number") if "gest" not in name]
    units = ("years", "months", "weeks", "days", "hours")
    patterns = {unit: f"(^|_)age_(in_)?({unit}|{unit[0]}|{unit[0]}rs?|{unit[:2]}s?)$" for unit in units}
    names = [name for name in table.column_types if "gest" not in name]
    ages = {unit: name for unit, pattern in patterns.items() for name in names if re.search(pattern, name)}
    birth = table.find_column("birth|dob", types=("time",))
    birth_year = next(filter(has_years, table.find_columns("birth_?y|y(ea)?r_of_birth|^yob$", "number")), None)
    if ages or birth or birth_year:
        mapping.set_key("age", ages)
    elif len(candidates) != 1:
        question = f"its unit and column, as in {{years: age}}, or {{}}: {format_list(candidates)}"
        mapping.set_key("age", PLACEHOLDER, question)
    elif to_number(table.rows[age := candidates[0]], ".").gt(120).any():
        mapping.set_key("age", PLACEHOLDER, f"its unit, as in {{days: {age}}}")
    else:
        mapping.set_key("age", {"years": age}, "taken to be in years")
        year = re.sub("(^|_)age(_|$)", r"\1year\2", age)
        if age != "age" and year in table.column_types and has_years(year):
            mapping.set_key("age_in_year", year, f"{age} is the age in this year")
    mapping.set_key("birth", birth)
    mapping.set_key("birth_year", None if birth else birth_year)


def _infer_outcome(table: Profile, mapping: InferredMapping) -> None:
    mapping.set_key("death_record", table.find_column(f"dod|{_DEATH}", types=("time",)))
    candidates = table.find_columns("disch|dispo|outcome|status|vital", "text")
    candidates = [name for name in candidates if len(table.count_values(name)) < 100]

    def list_values(column: str, category: str | None) -> list[str]:
        return [text for text in table.count_values(column) if classify_disposition(text) == category]

    flag = table.find_column(f"hosp.*({_DEATH}|expire|mortality)", f"^({_DEATH}|mortality)$", types=("number", "text"))
    flag = flag if flag and all(re.fullmatch(f"(?i){_YES}|{_NO}", text) for text in table.count_values(flag)) else None
    death_columns = [name for name in candidates if list_values(name, "death")]
    death_columns.sort(key=lambda name: "hosp" not in name)
    if column := next(iter(death_columns), None):
        deaths, survivals = list_values(column, "death"), list_values(column, None)
        mapping.set_key("disposition", column)
        # A general pattern also matches spellings that occur only after the sampled rows.
        unmatched = [text for text in deaths if not re.search(_AFFIRMED_DEATH, text, re.IGNORECASE)]
        died = {column: f"{_AFFIRMED_DEATH}|{to_regex(unmatched)}" if unmatched else _AFFIRMED_DEATH}
        comment = f"death: {format_list(deaths)}; survival: {format_list(survivals)}"
        mapping.set_key("died", died | ({flag: _YES} if flag else {}), comment)
        if flag and not table.rows[flag].has_nulls():
            mapping.set_key("survived", {flag: _NO}, f"also where {column} is blank")
        transfers = [text for text in survivals if re.search("(?i)transfer|(other|acute|acute care) hospital", text)]
        mapping.set_key("transferred", transfers and {column: to_regex(transfers)})
        unknown = dict.fromkeys(death_columns[1:], _AFFIRMED_DEATH)
        comment = "move a column to `died` if its deaths are in hospital" * bool(unknown)
        unknown |= {column: to_regex(texts)} if (texts := list_values(column, "unknown")) else {}
        mapping.set_key("outcome_unknown", unknown, comment)
    elif flag:
        mapping.set_key("disposition", flag)
        mapping.set_key("died", {flag: _YES})
    elif "death_record" not in mapping.keys:
        column = next(iter(candidates), None) or table.find_column("dispo|outcome")
        mapping.require_key("disposition", column, "the column that says how the stay ended, or null")
        question = column and f"a pattern for death among: {format_list(table.count_values(column))}"
        mapping.set_key("died", {column or PLACEHOLDER: PLACEHOLDER}, question or "its pattern for death")
    still_admitted = {name: to_regex(texts) for name in candidates if (texts := list_values(name, "in_hospital"))}
    mapping.set_key("still_admitted", still_admitted)
