"""Lookups through an extract's dictionary tables."""

from collections.abc import Sequence

import polars as pl

from bedwatch.errors import BedwatchError
from bedwatch.ingest.cells import to_text
from bedwatch.ingest.distinct import encode_distinct
from bedwatch.ingest.drug_classes import DrugClasses
from bedwatch.ingest.file_rows import MALFORMED, read_rows
from bedwatch.ingest.files import DataFile, split_file
from bedwatch.ingest.patterns import map_distinct, match_pattern, with_parts
from bedwatch.ingest.reader import prefix_errors
from bedwatch.ingest.times import parse_times
from bedwatch.study.mapping import MappedSource
from bedwatch.study.tables import ANCESTOR_DEPTH, DrugOrderTable, Lookup

MAX_DICTIONARY_ROWS = 20_000_000
"""Every task holds the dictionaries in memory."""
CODED_DRUG = "_coded_drug"
"""The column with the generic name for an order's `drug_code`."""
_MIN_AGREEING_FRACTION = 0.8
_MAX_ANCESTOR_DEPTH = 20


def read_dictionary(lookup: Lookup, files: Sequence[DataFile], source: MappedSource) -> pl.DataFrame:
    rows = _read_dictionary_rows(lookup, files, source)
    if time_column := lookup.first_by or lookup.last_by:
        with prefix_errors(lookup.table):
            sort_key = parse_times(rows[time_column], source.date_order, source.numeric_dates)
        sort_key = sort_key.select(_when=pl.coalesce("utc", "local").to_physical() * (-1 if lookup.last_by else 1))
        rows = rows.hstack(sort_key).sort("_when", *rows.columns, nulls_last=True).unique(lookup.key, keep="first")
    if lookup.parent:
        rows = _resolve_ancestors(_require_unique_keys(rows, lookup.key, lookup), lookup)
    return _require_unique_keys(
        rows.select(**lookup.columns, _key="_key" if lookup.parent else lookup.key), "_key", lookup
    )


def _read_dictionary_rows(lookup: Lookup, files: Sequence[DataFile], source: MappedSource) -> pl.DataFrame:
    """Return the mapped columns as text, and `_is_selected`. Only a hierarchy retains the rows that fail `only`."""
    code_names = {name for table in source.tables.values() for name in table.list_code_columns()}
    code_columns = [column for name, column in lookup.columns.items() if name in code_names]
    code_columns += [lookup.key] * (lookup.key in code_names)
    columns = lookup.list_mapped_columns()
    splits = [split for file in files for split in split_file(file)]
    if sum(split.row_count for split in splits) > MAX_DICTIONARY_ROWS:
        raise BedwatchError(f"{lookup.table} has over {MAX_DICTIONARY_ROWS:,} rows; export only the cohort's")
    batches = [pl.DataFrame(schema=dict.fromkeys(columns, pl.String) | {"_is_selected": pl.Boolean})]
    for split in splits:
        for rows in read_rows(split, lookup.list_file_columns(), lookup.optional_columns, code_columns):
            if rows[MALFORMED].any():
                cause = "not a JSON record" if split.file.is_json else "more or fewer cells than the header has"
                raise BedwatchError(f"{split.file.name}, row {rows.filter(MALFORMED)['row'][0]}: {cause}")
            rows = with_parts(rows, lookup.parts)
            matches = (match_pattern(rows[name], pattern) for name, pattern in lookup.only.items())
            rows = rows.with_columns(_is_selected=pl.all_horizontal(True, *matches))
            rows = rows if lookup.parent else rows.filter("_is_selected")
            batches.append(pl.DataFrame([*(to_text(rows[name]) for name in columns), rows["_is_selected"]]))
    return pl.concat(batches).drop_nulls(lookup.key)


def _require_unique_keys(rows: pl.DataFrame, key: str, lookup: Lookup) -> pl.DataFrame:
    """Return the distinct `rows`. Raises BedwatchError if two have the same `key`."""
    if (rows := rows.unique())[key].is_duplicated().any():
        raise BedwatchError(
            f"{lookup.table} maps one {lookup.key} to two values; select one with the lookup's `only`, `first_by` or "
            "`last_by`, or use a separate source for each dictionary"
        )
    return rows


def _resolve_ancestors(rows: pl.DataFrame, lookup: Lookup) -> pl.DataFrame:
    """Return, for each `_key`, the row of its highest ancestor that `_is_selected`, with ANCESTOR_DEPTH.

    A row is its own ancestor at depth 0. Raises BedwatchError if the links to parents have a cycle.
    """
    shared = lookup.parent_shares
    links = rows.select(*shared, _ancestor=lookup.key, _parent=str(lookup.parent)).filter(
        pl.col("_ancestor") != pl.col("_parent")
    )
    links = links.join(rows.select(*shared, _parent=lookup.key), on=["_parent", *shared], how="semi", nulls_equal=True)
    levels = [rows.select(_key=lookup.key, _ancestor=lookup.key)]
    while len(parents := levels[-1].join(links, on="_ancestor").select("_key", _ancestor="_parent")):
        if len(levels) > _MAX_ANCESTOR_DEPTH:
            raise BedwatchError(
                f"in {lookup.table}, {lookup.parent} has a cycle or over {_MAX_ANCESTOR_DEPTH} levels of parents"
            )
        levels.append(parents)
    selected = rows.filter("_is_selected").with_columns(_ancestor=lookup.key)
    ancestors = (
        level.join(selected, on="_ancestor").with_columns(pl.lit(str(depth)).alias(ANCESTOR_DEPTH))
        for depth, level in enumerate(levels)
    )
    return pl.concat(ancestors).unique("_key", keep="last")


def build_drug_dictionary(
    table: DrugOrderTable, files: Sequence[DataFile], drugs: DrugClasses
) -> tuple[Lookup, pl.DataFrame]:
    """Return the lookup from the table's `drug_code` to CODED_DRUG, and its dictionary.

    A code maps to the drug in at least _MIN_AGREEING_FRACTION of its recognised orders; a diluent's code maps to none.
    """
    assert table.drug_code
    code, name_columns = table.drug_code, [name for name in table.drug if name in table.list_file_columns()]
    counts = [pl.DataFrame(schema={"_key": pl.String, CODED_DRUG: pl.String, "len": pl.UInt32})]
    for split in (split for file in files for split in split_file(file)):
        for rows in read_rows(split, [code, *name_columns], table.optional_columns):
            raw_names = rows.select(pl.coalesce(pl.col(name_columns).cast(pl.String))).to_series()
            drug = map_distinct(raw_names, lambda text: (drugs.find_drug(text) or [None])[0])
            counts.append(pl.DataFrame({"_key": to_text(rows[code]), CODED_DRUG: drug}).group_by(pl.all()).len())
    totals = pl.concat(counts).drop_nulls().group_by("_key", CODED_DRUG).sum()
    mapping = totals.filter(pl.col("len") >= _MIN_AGREEING_FRACTION * pl.col("len").sum().over("_key")).drop("len")
    return Lookup.model_construct(table="", key=code, columns={CODED_DRUG: CODED_DRUG}), mapping


def apply_lookup(rows: pl.DataFrame, lookup: Lookup, dictionary: pl.DataFrame) -> pl.DataFrame:
    """Add the columns of `dictionary` as Categorical, each with a `_missing_<column>`: the key of an unmatched row."""
    keys, indices = encode_distinct(rows[lookup.by or lookup.key])
    mapping = to_text(keys).to_frame("_key")
    mapping = mapping.join(dictionary, on="_key", how="left", coalesce=False, maintain_order="left")
    missing = pl.when(pl.col("_key_right").is_null()).then(pl.format("{} {}", pl.lit(keys.name), "_key"))
    if lookup.default_to_key:
        is_absent = pl.col("_key_right").is_null()
        mapping = mapping.with_columns(
            pl.when(is_absent).then("_key").otherwise(name).alias(name) for name in lookup.columns
        )
    mapping = mapping.select(*lookup.columns, *(missing.alias(f"_missing_{name}") for name in lookup.columns))
    # A name that `rows` has already keeps its values.
    rows = rows.hstack(mapping.drop(rows.columns, strict=False).cast(pl.Categorical)[indices])
    for name, dictionary_column in lookup.must_equal.items():
        is_match = (to_text(rows[name]) == to_text(rows[dictionary_column])).fill_null(True)
        rows = rows.with_columns(pl.when(is_match).then(pl.col(*lookup.columns)))
    return rows
