"""Spark SQL that registers a store's tables and views in the user's catalogue."""

from bedwatch.notebook.views import build_score_views
from bedwatch.storage.runs import list_scored_models
from bedwatch.storage.spark_frames import quote_identifier, quote_schema_name, quote_string
from bedwatch.storage.tables import TableStore


def build_statements(store: TableStore, schema: str) -> list[str]:
    """Return the DDL for `schema` ([CATALOG.]NAME). Tables outside a catalogue are registered as external tables."""
    tables, prefix, location = store.require_tables(), quote_schema_name(schema), store.location

    def qualify_name(name: str) -> str:
        return f"{prefix}.{quote_identifier(name)}"

    views, qualify_table = {}, location.get_identifier if location.catalog else qualify_name
    if "scores" in tables:
        views = build_score_views(list_scored_models(store), store.get_schema("scores").names, qualify_table)
    return [
        f"CREATE SCHEMA IF NOT EXISTS {prefix}",
        *(
            f"CREATE TABLE IF NOT EXISTS {qualify_name(name)} USING DELTA "
            f"LOCATION {quote_string(location.get_uri(name))}"
            for name in ([] if location.catalog else tables)
        ),
        *(
            f"CREATE OR REPLACE VIEW {qualify_name(name)} COMMENT {quote_string(comment)} AS {' '.join(query.split())}"
            for name, (comment, query) in views.items()
        ),
    ]
