"""Classification of discharge outcomes. A survivor is discharged, with no indication of death or a missing outcome."""

import re

import polars as pl

from bedwatch.ingest.columns import MappedBatch
from bedwatch.ingest.patterns import map_distinct
from bedwatch.study.patterns import normalize_name
from bedwatch.study.tables import StayTable

_DEATH_PATTERN = (
    r"die[ds]?|dead|deaths?|dece(ased?|dent|sso|duto|duta)|decd?|dcd|exp|expired?|expiration|passed away|fatal"
    r"|demise|doa|rip|morgue|mortuary|funeral|coroner|autopsy|medical examiner|mortality|donor|body"
    r"|(organ|posthumous) (don|procure|harvest)\w*|still ?b(irth|orn)"
    r"|(non|not|did not) ?surviv\w*|not alive"
    r"|exitus|mors|(ver|ge)storben|tod|tot|d[ée]c[ée]d[ée]e?|d[ée]c[èe]s|mort[aeo]?|fallecid[oa]|defunci[óo]n|muert[aeo]"
    r"|[óo]bito|overleden|d[øö]d|avliden|kuollut|zgon"
)
_CATEGORIES = {
    "death": rf"(?<!\bnot )(?<!\bno )(?<!\bnon )\b({_DEATH_PATTERN})\b",
    "in_hospital": (
        r"^(active|current|open|admitted|in ?patient|in (the )?(hospital|[np]?icu|ward|unit)|in ?house)$"
        r"|\b(pending|ongoing|not (yet )?discharged)\b|\bstill (a |an |in|admit|patient|hospital)"
        r"|\b(currently|remains) (admitted|in|hospital)"
    ),
    "unknown": (
        r"^(|n [ak]|na|nil|none|null|nan|blank|tbd|tbc)$"
        r"|\b(unk|unkn|unknown|missing|unspecified|undefined|undetermined|unmapped|unavailable|invalid|error)\b"
        r"|\bnot (yet )?(known|recorded|documented|available|specified|stated|mapped|applicable|reported|entered"
        r"|provided|set|listed|defined|determined|given|coded)\b"
        r"|\bno (data|information|matching|value|disposition|entry)|\bunable to determine"
        r"|\b(unbekannt|inconnue?|desconocido|onbekend|ukjent|ukendt|okänd)\b"
    ),
}
_WORD_BOUNDARY = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])|(?<=[A-Za-z])(?=\d)")
"""Splits camel case and digits, as in PatientExpired48h."""


def classify_disposition(text: str) -> str | None:
    """Return `death`, `in_hospital`, `unknown` or None from keywords in `text`, ignoring the mapping's patterns."""
    # A MEDS code has its disposition last.
    tokens = normalize_name(_WORD_BOUNDARY.sub(" ", text.rpartition("//")[2])).replace("_", " ")
    return next((category for category, pattern in _CATEGORIES.items() if re.search(pattern, tokens)), None)


def read_outcomes(batch: MappedBatch, table: StayTable, has_ended: pl.Series) -> pl.DataFrame:
    """Return `died` (null where unknown), `left_alive` and `is_doubtful` for each row of a table of stays.

    `is_doubtful` marks an outcome that is unknown because the row's text suggests a death that `died` does not match.
    """
    names = set(filter(None, (table.disposition, *table.died)))
    categories = {name: map_distinct(batch.get_text(name), classify_disposition) for name in names}
    has_disposition = suggests_death = is_in_hospital = pl.lit(False)
    for name in [table.disposition] if table.disposition else table.died:
        has_disposition |= batch.get_text(name).is_not_null() & categories[name].ne_missing("unknown")
    for name in names:
        # Only a `survived` pattern for the same column overrides its keywords.
        is_overruled = batch.match_condition({name: table.survived[name]} if name in table.survived else {})
        suggests_death |= categories[name].eq_missing("death") & ~is_overruled
        is_in_hospital |= categories[name].eq_missing("in_hospital") & ~is_overruled
    died = pl.lit(batch.match_condition(table.died))
    survived = pl.lit(batch.match_condition(table.survived, match_blanks=True))
    is_excluded = pl.lit(batch.match_condition(table.outcome_unknown) | batch.match_condition(table.still_admitted))
    is_alive = survived if table.survived else has_disposition | bool(table.death_record and not table.disposition)
    is_survivor = is_alive & ~(died | suggests_death | is_in_hospital | is_excluded) & (has_ended | (not table.end))
    return pl.select(
        died=pl.when(died & ~survived).then(True).when(is_survivor).then(False),
        left_alive=is_survivor & bool(table.disposition),
        is_doubtful=(suggests_death & ~died & ~is_excluded) | (died & survived),
    )
