"""`bedwatch init`: a commented study for a directory of extracts."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import polars as pl
import yaml

from bedwatch.errors import BedwatchError
from bedwatch.ingest.drug_classes import DrugClasses
from bedwatch.ingest.extracts import Extracts
from bedwatch.ingest.files import list_files
from bedwatch.onboarding.fact_guess import EventMapper
from bedwatch.onboarding.guesses import STAY_IDS, InferredMapping, format_list
from bedwatch.onboarding.profiles import Profile, group_files
from bedwatch.onboarding.stay_guess import PATIENT_IDS, infer_stay_mapping
from bedwatch.package import CONF
from bedwatch.storage.paths import StoragePath, parse_path
from bedwatch.study.loading import PLACEHOLDER, load_default_variables, load_study, read_yaml
from bedwatch.study.mapping import MappedSource
from bedwatch.study.variables import Variable

_PRESETS = [
    "fhir",
    "eicu",
    "clif",
    "mimic_iv",
    "meds",
    "omop",
    "picu",
    "ward",
    "nicu",
    "physionet2019",
    "physionet2012",
]
_MAX_TABLES = 200
_QUESTIONS = {
    "date_order": "dmy, mdy or ymd: the dates do not say",
    "numeric_dates": "excel, excel_1904, sas or unix: some dates are numbers",
    "decimal": 'a full stop or ",": the numbers do not say',
}
_HEADER = f"# Drafted by `bedwatch init`. Replace each {PLACEHOLDER}, if any, then run `bedwatch check`."


def draft_study(data: StoragePath | str) -> str:
    """Return the YAML text of a study for the extracts in the directory `data`, a path or a URL.

    The study extends a preset if the files have its layout. Otherwise its mapping is inferred from the first rows, with
    TODO for each value that they do not determine. Raises BedwatchError if no table of stays is recognised.
    """
    data = parse_path(data)
    files = [file for file in list_files(data) if not file.is_wfdb]
    if not any(file.is_readable or file.is_json for file in files):
        raise BedwatchError(f"{data} holds no CSV, Parquet, Delta or xlsx table, and no NDJSON")
    header = [_HEADER, _format_key(0, "name", data.resolve().name), _format_key(0, "data", str(data.resolve()))]
    for preset in _PRESETS:
        try:
            extracts = Extracts(load_study(preset), data)
        except BedwatchError as error:
            if preset == "fhir" and not any(file.is_readable for file in files):
                raise BedwatchError(f"{data} cannot be read as a FHIR export: {error}") from None
            continue
        return "\n".join([*header, *_render_preset(preset, extracts), ""])
    if len(tables := group_files(files)) > _MAX_TABLES:
        raise BedwatchError(f"{data} holds {len(tables):,} tables; put the files of each table in one subdirectory")
    profiles, error_comments = [], []
    for name, table_files in tables.items():
        try:
            profiles.append(Profile.from_files(name, table_files))
        except BedwatchError as error:
            error_comments.append(_format_comment(0, f"Not read: {error}"))
    return "\n".join([*header, *error_comments, *_render_profiles(profiles), ""])


def _render_preset(preset: str, extracts: Extracts) -> Iterator[str]:
    yield _format_key(0, "extends", preset, "the files have this preset's layout")
    for table, files in extracts.files:
        yield _format_comment(0, f"  {table}: {len(files):,} file{'s' * (len(files) > 1)}")
    if extracts.unclaimed_files:
        yield _format_comment(0, f"Not read: {format_list(extracts.unclaimed_files, 10)}")
    name, source = next(iter(load_study(preset).sources.items()))
    if isinstance(source, MappedSource) and any(not table.offsets for table in source.tables.values()):
        yield _format_comment(0, "Times without an offset are taken as UTC. If they are local:")
        yield _format_comment(0, f"sources: {{{name}: {{timezone: America/New_York}}}}")


def _render_profiles(profiles: list[Profile]) -> Iterator[str]:
    def score_stay_table(table: Profile) -> tuple[int, int]:
        return len(table.find_columns("adm|disch|dispo|(^|_)age|sex|gender|outcome|died|death")), -len(table.rows)

    id_columns = [(table, name) for table in profiles for ids in STAY_IDS for name in table.find_columns(ids)]
    # A flat file repeats the stay's columns in each row of results.
    candidates = [(table, name) for table, name in id_columns if table.is_key(name)]
    candidates = candidates or [(table, name) for table, name in id_columns if score_stay_table(table)[0] > 1]
    if not candidates:
        raise BedwatchError("no table has a row for each stay, with a column such as encounter_id or stay_id")
    stays, stay = max(candidates, key=lambda pair: score_stay_table(pair[0]))
    variables = {name: Variable(**fields) for name, fields in load_default_variables().items()}
    mapper = EventMapper(variables, DrugClasses(read_yaml(CONF / "drug_classes.yaml")))
    others = [other for other in profiles if other is not stays]
    stay_columns = {other.name: _find_stay_column(other, stays, stay) for other in others}
    dictionaries = [other for other in others if not stay_columns[other.name]]
    # A table of patients describes the stays, and none of its columns is a result's time or unit.
    code_tables = [table for table in dictionaries if table.find_column(*PATIENT_IDS) != next(iter(table.column_types))]

    mappings: dict[str, InferredMapping] = {}
    mapped_tables: list[Profile] = []
    for table, stay_column in ((stays, stay), *((other, stay_columns[other.name]) for other in others)):
        if stay_column:
            joined, lookups = _join_dictionaries(table, dictionaries if table is stays else code_tables)
            infer_mapping = infer_stay_mapping if table is stays else mapper.infer_mapping
            if mapping := infer_mapping(joined, stay_column):
                mapping.set_key("lookups", _prune_lookups(lookups, mapping))
                mappings[table.name] = mapping
                mapped_tables.append(joined)
    if not stays.is_key(stay) and (mapping := mapper.infer_mapping(stays, stay)):
        mapping.set_key("from_table", stays.name)
        mappings[f"results_in_{stays.name}"] = mapping
    for mapping in mappings.values() if "hospital" not in mappings[stays.name].keys else ():
        mapping.keys.pop("hospital", None)
    lookup_tables = {lookup["table"] for mapping in mappings.values() for lookup in mapping.keys.get("lookups", [])}

    yield from ("sources:", "  extracts:", _format_key(2, "format", "tables"))
    if len(time_forms := {form for table in mapped_tables for form in table.list_time_forms()}) > 1:
        question = "the zone of the times that have no offset, such as America/New_York"
        yield _format_key(2, "timezone", PLACEHOLDER, question)
    elif "local" in time_forms:
        yield _format_comment(2, "Times are taken as UTC. If they are local, set `timezone`, e.g. America/New_York.")
    ambiguous = {setting for table in mapped_tables for setting in table.list_ambiguous_settings()}
    yield from (
        _format_key(2, name, PLACEHOLDER, question) for name, question in _QUESTIONS.items() if name in ambiguous
    )
    if unused := [other.name for other in others if other.name not in {*mappings, *lookup_tables}]:
        yield _format_key(2, "ignore", unused, "nothing in these was recognised")
    yield "    tables:"
    for name, mapping in mappings.items():
        yield f"      {_to_yaml(name)}:"
        for key, value in mapping.keys.items():
            yield from _render_key(key, value, mapping.comments[key])
    names = list(dict.fromkeys(name for mapping in mappings.values() for name in mapping.variables))
    variables_line = _format_key(1, "variables", names or [PLACEHOLDER], "no results were recognised" * (not names))
    yield from ("periods:", "  hours: 6", variables_line, "models:", "  cim: {}")


def _find_stay_column(table: Profile, stays: Profile, stay: str) -> str | None:
    """Return the column of `table` that refers to the column `stay` of `stays`, if any."""
    if stay in table.column_types:
        return stay
    ids = stays.rows[stay].drop_nulls().implode()
    candidates = [name for pattern in STAY_IDS for name in table.find_columns(pattern)]
    return next((name for name in candidates if table.rows[name].is_in(ids).any()), None)


def _join_dictionaries(table: Profile, dictionaries: list[Profile]) -> tuple[Profile, list[dict[str, Any]]]:
    rows, lookups = table.rows, []
    for dictionary in dictionaries:
        key = next(iter(dictionary.column_types))
        by = key if key in table.column_types else _find_foreign_key(table, key, dictionary)
        columns = [name for name in dictionary.column_types if name != key and name not in rows.columns]
        if by and columns and dictionary.is_key(key):
            lookup_rows = dictionary.rows.select(pl.col(key).alias(by), *columns).unique(by, keep="first")
            rows = rows.join(lookup_rows, on=by, how="left", maintain_order="left")
            join_keys = {"key": key} if by == key else {"key": key, "by": by}
            lookups.append({"table": dictionary.name, **join_keys, "columns": columns})
    return replace(table, rows=rows), lookups


def _find_foreign_key(table: Profile, key: str, dictionary: Profile) -> str | None:
    """Return the column of `table` that matches `key` in name and values, as `result_units_id` does `unit_id`."""
    stems, keys = {word[:4] for word in key.split("_")}, dictionary.rows[key].implode()
    names = (name for name in table.column_types if len(stems) > 1 and stems <= {word[:4] for word in name.split("_")})
    return next((name for name in names if table.rows[name].is_in(keys).any()), None)


def _prune_lookups(lookups: list[dict[str, Any]], mapping: InferredMapping) -> list[dict[str, Any]]:
    tokens = set(re.findall(r"\w+", str(mapping.keys)))
    pruned = (lookup | {"columns": [name for name in lookup["columns"] if name in tokens]} for lookup in lookups)
    return [lookup for lookup in pruned if lookup["columns"]]


def _render_key(key: str, value: Any, comment: str) -> Iterator[str]:
    if value is None:
        yield _format_comment(4, comment)
    elif key in ("codes", "columns", "lookups"):
        yield from [_format_comment(4, comment)] * bool(comment)
        yield f"        {key}:"
        for item in value:
            yield f"          - {_to_yaml(item)}" if key == "lookups" else _format_key(5, item, value[item])
    else:
        yield _format_key(4, key, value[0] if isinstance(value, list) and len(value) == 1 else value, comment)


def _to_yaml(value: Any) -> str:
    """Serialize `value` in YAML's flow style, quoted so that text from a file cannot alter the study's structure."""
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=10**9, sort_keys=False)
    return text.strip()[1:-1]


def _format_key(depth: int, key: str, value: Any, comment: str = "") -> str:
    return f"{'  ' * depth}{_to_yaml(key)}: {_to_yaml(value)}" + f"  {_format_comment(0, comment)}" * bool(comment)


def _format_comment(depth: int, text: str) -> str:
    return f"{'  ' * depth}# {''.join(char if char.isprintable() else ' ' for char in text)}"
